from django.apps import AppConfig


class UserLockConfig(AppConfig):
    name = "userlock.integrations.django"
    label = "userlock"
