"""What one open transaction has done so far, as far as its statements tell."""

from .dialects import MYSQL, POSTGRESQL, SQLITE
from .driver import Driver
from .questions import ANY_FUNCTION, has_stored_function_on_mysql, status_on_postgresql
from .statements import Kind, Lifetime, Statement


class Work:
    def __init__(self) -> None:
        self.is_open = False  # a statement has run
        self.is_alone = False  # its one statement has committed by itself
        self.is_plain = True  # ending it would undo or release nothing
        self.has_used_data = False  # so it may have a snapshot
        self.has_written = False
        self.functions: set[str] = set()  # that it has called, and that may have written
        self.is_checked = False  # and it has written nothing since
        self.is_checked_ahead = False  # of its last write, which may have committed itself
        self.is_read_only = False
        self.began_with = ""  # the BEGIN statement, if it had one
        self.may_have_ended = False  # by itself, as after an error or in a procedure
        self.outermost_savepoint: str | None = None  # on SQLite, if that savepoint began it
        self.keeps_snapshot: bool | None = None  # None until the server has been asked
        self.changes_before = 0  # SQLite's count of changed rows, less those that are its own

    @property
    def may_have_written(self) -> bool:
        return self.has_written or bool(self.functions)

    def open(self, driver: Driver) -> None:
        if not self.is_open:
            self.is_open = True
            self.is_read_only = driver.is_set_read_only()
            if driver.dialect is SQLITE:
                self.changes_before = driver.connection.total_changes

    def note(self, statement: Statement, driver: Driver) -> None:
        """Call it before the statement is sent."""
        if not self.is_open and driver.is_in_transaction():
            self.is_plain = False  # something that userlock did not see has opened it
        self.open(driver)
        kind = statement.kind
        self.is_plain &= statement.state is Lifetime.NONE and kind in (Kind.READ, Kind.BEGIN)
        self.has_used_data |= kind not in (Kind.SETTING, Kind.BEGIN)
        self.functions |= statement.functions
        if statement.may_write:
            self.is_checked = self.is_checked_ahead = False
        if kind is Kind.PROCEDURE and driver.dialect is POSTGRESQL:
            self.functions.add(ANY_FUNCTION)
        elif kind >= Kind.WRITE:
            self.has_written = True
        self.is_read_only |= statement.makes_read_only and not self.has_written

    def has_begun(self, driver: Driver) -> bool:
        """On a connection in autocommit, whether a BEGIN statement's transaction is open."""
        if (is_in_transaction := driver.is_in_transaction()) is not None:
            return is_in_transaction
        if self.began_with and self.may_have_ended and driver.dialect is MYSQL:
            self.began_with = "" if driver.is_idle_on_mysql() else self.began_with
            self.may_have_ended = False
        return bool(self.began_with)

    def settle(self, driver: Driver) -> bool:
        """Whether it has written. The database is asked if the statements leave that in doubt."""
        if driver.dialect is POSTGRESQL and self.may_have_written:
            # A read-only transaction may write temporary tables, and must not meet our own write.
            if self.is_read_only or not self.has_written or "SET_CONFIG" in self.functions:
                if not driver.is_usable():
                    return self.has_written
                status = status_on_postgresql(driver)
                self.is_read_only = status.is_read_only
                self.has_written = status.has_written and not status.is_read_only
        elif self.functions and not self.has_written:
            if driver.dialect is MYSQL:
                self.has_written = has_stored_function_on_mysql(driver, self.functions)
            else:
                self.has_written = self.has_changed_sqlite(driver)
        self.functions &= {ANY_FUNCTION}  # code that has the driver's connection may write again
        return self.has_written

    def has_changed_sqlite(self, driver: Driver) -> bool:
        return driver.dialect is SQLITE and driver.connection.total_changes != self.changes_before
