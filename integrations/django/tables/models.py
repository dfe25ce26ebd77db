"""userlock's tables as models, for migrations. userlock reads and writes them in plain SQL."""

from typing import Any

from django.db import models

from userlock.adapter import BaseDatabase


class DigestField(models.Field):
    """A CharField would get a second index on PostgreSQL."""

    def db_type(self, connection: Any) -> str:
        return "char(64)"


_FIELDS = {"digest": DigestField, "number": models.BigIntegerField, "bytes": models.BinaryField}


def _model(name: str, table: str) -> type:
    fields = {
        column: _FIELDS[kind](primary_key=column == "id", null=kind == "bytes")
        for column, kind in BaseDatabase.tables[table]
    }
    options = type("Meta", (), {"db_table": table, "default_permissions": ()})
    return type(name, (models.Model,), {**fields, "Meta": options, "__module__": __name__})


Version = _model("Version", "userlock_versions")
Receipt = _model("Receipt", "userlock_receipts")
