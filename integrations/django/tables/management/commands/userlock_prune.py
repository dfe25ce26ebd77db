from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from userlock import LockUsageError

from ....._hooks.django_connections import follow
from ...._database import Database
from ...._settings import configuration


class Command(BaseCommand):
    help = "Delete expired receipts, and versions that were not written for seven days."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--database",
            choices=tuple(connections),
            help="the alias to prune (default: USERLOCK's DATABASE, if that is one alias)",
        )

    def handle(self, *args: object, **options: Any) -> None:
        database = configuration().database
        if not (alias := options["database"] or (database and database.only_alias)):
            raise CommandError("USERLOCK's DATABASE is not one alias, so give --database")
        connection: Any = connections[alias]
        connection.validate_no_atomic_block()  # it commits as it goes
        try:
            with follow(connection).lend() as (transaction, raw):
                count = transaction.prune(raw, Database.set_up)
        except LockUsageError as error:
            raise CommandError(str(error)) from error
        self.stdout.write(f"Deleted {count} rows from {alias!r}.")
