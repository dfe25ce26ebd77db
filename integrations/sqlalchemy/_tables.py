"""Format 1 of the tables, for creating them. userlock itself reads and writes them in plain SQL."""

from sqlalchemy import CHAR, BigInteger, Column, LargeBinary, MetaData, Table
from sqlalchemy.dialects.mysql import LONGBLOB

metadata = MetaData()

Table(
    "userlock_versions",
    metadata,
    Column("id", CHAR(64), primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("whole_version", BigInteger, nullable=False),
    Column("previous_version", BigInteger, nullable=False),
    Column("previous_whole_version", BigInteger, nullable=False),
    Column("written_at", BigInteger, nullable=False),
)

Table(
    "userlock_receipts",
    metadata,
    Column("id", CHAR(64), primary_key=True),
    Column("run", BigInteger, nullable=False),
    Column("payload", CHAR(64), nullable=False),
    Column("answer", LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")),
    Column("expires_at", BigInteger, nullable=False),
)
