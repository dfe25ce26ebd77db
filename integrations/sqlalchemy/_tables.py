"""userlock's tables as SQLAlchemy's metadata, for creating them."""

from typing import Any

from sqlalchemy import CHAR, BigInteger, Column, LargeBinary, MetaData, Table
from sqlalchemy.dialects.mysql import LONGBLOB

from userlock.adapter import BaseDatabase

_TYPES: dict[str, Any] = {
    "digest": CHAR(64),
    "number": BigInteger(),
    "bytes": LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb"),
}

metadata = MetaData()

for table, columns in BaseDatabase.tables.items():
    Table(
        table,
        metadata,
        *[
            Column(name, _TYPES[kind], primary_key=name == "id", nullable=kind == "bytes")
            for name, kind in columns
        ],
    )
