from django.apps import AppConfig
from django.db import connections
from django.db.backends.signals import connection_created

from .._hooks import install


class TablesConfig(AppConfig):
    name = "userlock.integrations.django.tables"
    label = "userlock_tables"

    def ready(self) -> None:
        connection_created.connect(install)
        for connection in connections.all(initialized_only=True):
            install(connection)
