"""Checked commits for SQLAlchemy 2.0 and later: `UserLock(url, database=Database(engine))`."""

from ._database import Database

__all__ = ["Database"]
