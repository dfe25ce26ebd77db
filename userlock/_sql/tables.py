"""Format 1 of the tables. Every integration makes them from this definition."""

from types import MappingProxyType

from .._errors import LockUsageError
from .dialects import Dialect, is_database_error, is_missing_table
from .driver import Driver

TABLES = MappingProxyType(
    {
        "userlock_versions": (
            ("id", "digest"),
            ("version", "number"),
            ("whole_version", "number"),
            ("previous_version", "number"),
            ("previous_whole_version", "number"),
            ("written_at", "number"),
        ),
        "userlock_receipts": (
            ("id", "digest"),
            ("run", "number"),
            ("payload", "digest"),
            ("answer", "bytes"),
            ("expires_at", "number"),
        ),
    }
)


def schema_for(dialect: Dialect) -> dict[str, str]:
    """The statement that creates each table."""
    types = {"digest": "CHAR(64) NOT NULL", "number": "BIGINT NOT NULL", "bytes": dialect.blob}
    return {
        table: f"CREATE TABLE IF NOT EXISTS {table} (\n"
        + "".join([f"    {name} {types[kind]},\n" for name, kind in columns])
        + "    PRIMARY KEY (id)\n)"
        for table, columns in TABLES.items()
    }


def create_tables(driver: Driver) -> None:
    for table, statement in schema_for(driver.dialect).items():
        try:
            driver.change(statement)
            driver.commit()
        except Exception as error:
            # Another process may have created it just now, and a driver may raise MySQL's note
            # that it exists.
            driver.roll_back()
            if not is_database_error(error) or not _exists(driver, table):
                raise


def _exists(driver: Driver, table: str) -> bool:
    try:
        driver.query_apart(f"SELECT 1 FROM {table} WHERE 1 = 0")
    except Exception as error:
        if not is_database_error(error):
            raise
        return False
    return True


class NamingMissingTables:
    """Turns the driver's error for a missing table into one that names the fix."""

    def __init__(self, set_up: str) -> None:
        self._set_up = set_up

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and is_missing_table(error):
            raise LockUsageError(f"userlock's tables are missing: {self._set_up}") from error
