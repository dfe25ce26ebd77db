"""Checked commits on a plain DB-API driver: `UserLock(url, database=Database(connect))`."""

from ._database import Database

__all__ = ["Database"]
