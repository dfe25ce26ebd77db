"""Format 1 of the tables, for migrations. userlock itself reads and writes them in plain SQL."""

from typing import Any

from django.db import models


class DigestField(models.Field):
    """A CharField would get a second index on PostgreSQL."""

    def db_type(self, connection: Any) -> str:
        return "char(64)"


class Version(models.Model):
    id = DigestField(primary_key=True)
    version = models.BigIntegerField()
    whole_version = models.BigIntegerField()
    previous_version = models.BigIntegerField()
    previous_whole_version = models.BigIntegerField()
    written_at = models.BigIntegerField()

    class Meta:
        db_table = "userlock_versions"
        default_permissions = ()


class Receipt(models.Model):
    id = DigestField(primary_key=True)
    run = models.BigIntegerField()
    payload = DigestField()
    answer = models.BinaryField(null=True)
    expires_at = models.BigIntegerField()

    class Meta:
        db_table = "userlock_receipts"
        default_permissions = ()
