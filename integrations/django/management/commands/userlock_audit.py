from django.core.management.base import BaseCommand

from ..._audit import audit


class Command(BaseCommand):
    help = "List how each view is locked."

    def handle(self, *args: object, **options: object) -> None:
        for name, kind in audit():
            self.stdout.write(f"{kind:<10} {name}")
