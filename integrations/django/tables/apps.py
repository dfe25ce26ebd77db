from django.apps import AppConfig


class TablesConfig(AppConfig):
    name = "userlock.integrations.django.tables"
    label = "userlock_tables"
