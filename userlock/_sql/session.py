"""A session of a SQL library, which writes its changes later than the handler makes them."""

from abc import ABC, abstractmethod
from typing import Any

from .._leases.lease import Lease
from .._leases.units import UnitOfWork
from .._log import log
from .connection import BaseConnection


class BaseSession(UnitOfWork, ABC):
    """A `UnitOfWork` whose changes reach a SQL database when it flushes."""

    @abstractmethod
    def connections(self) -> list[BaseConnection]:
        """Return the connections of its open transaction."""

    @abstractmethod
    def connection_for_changes(self, location: Any) -> BaseConnection | None:
        """Return the connection on which it will flush to this database, opening it if need be.

        `location` is from `BaseDatabase.locate`, and may be another library's. Return None if the
        session has no changes for that database.
        """

    def _may_write(self) -> bool:
        written = [each.transaction.has_written for each in self.connections()]
        return True in written or self.has_changes()

    def _expect_flush(self, leases: list[Lease]) -> None:
        checked = [each._versions for each in leases if each._versions is not None]
        for versions in {each.source: each for each in checked}.values():
            try:
                if (connection := self.connection_for_changes(versions.location)) is not None:
                    connection._call(connection.transaction.expect_write)
            except Exception as error:  # the handler's own result or error is the one to give
                if not versions.is_own_error(error):
                    raise
                log.warning("unsaved changes will not be checked: %r", error)
