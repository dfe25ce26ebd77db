"""Takes a lock while it is imported, so that a server's master has background threads."""

from ledger import locks
from wsgi_app import app

with locks.hold(("KR", 0)):
    pass

__all__ = ["app"]
