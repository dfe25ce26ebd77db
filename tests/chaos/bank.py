"""The application under test. It reads and then writes, with no row lock and no unique key.

So only userlock keeps it from losing an update, or from applying a request twice.
"""

import psycopg  # noqa: F401  (before the fork, so that each new worker need not load it)
from sqlalchemy import create_engine, text
from sqlalchemy.exc import OperationalError

from userlock import LockBusy, LockLost, LockUnavailable, Once, UserLock
from userlock.integrations.sqlalchemy import Database

from .settings import ACCOUNTS, OPENING_GOLD

READ = text("SELECT id, gold FROM accounts WHERE id IN (:source, :target) ORDER BY id")
WRITE = text("UPDATE accounts SET gold = :gold WHERE id = :id")
RECORD = text(
    "INSERT INTO ledger (key, source, target, amount) "
    "VALUES (:key, :source, :target, :amount) RETURNING line"
)
FIND = text("SELECT min(line) FROM ledger WHERE key = :key")


def create_tables(url):
    engine = create_engine(url)
    Database(engine).create_tables()
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE accounts (id INT PRIMARY KEY, gold BIGINT NOT NULL);"
            "CREATE TABLE ledger (line SERIAL, key TEXT, source INT, target INT, amount INT);"
            f"INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS - 1}), {OPENING_GOLD}"
        )
    engine.dispose()


def new_handler(target, settings, url):
    """The handler's answer is the line of the ledger that has its transfer."""
    engine = create_engine(url, pool_size=8, max_overflow=-1)
    locks = UserLock(target, database=Database(engine), **settings)

    def recover(attempt):
        attempt.outcome = "recovered"
        with engine.connect() as connection:
            return connection.scalar(FIND, attempt.transfer)

    @locks.guard(
        user=lambda attempt: attempt.users[0],
        also=lambda attempt: attempt.users[1:],
        once=Once(lambda a: a.transfer["key"], payload=lambda a: a.transfer, recover=recover),
    )
    def move_gold(attempt):
        transfer = attempt.transfer
        change = {transfer["source"]: -transfer["amount"], transfer["target"]: transfer["amount"]}
        with attempt.inside([locks.require(user) for user in attempt.users]):
            with engine.begin() as connection:
                accounts = connection.execute(READ, transfer).all()
                attempt.linger("before_commit")
                for account, gold in accounts:
                    connection.execute(WRITE, {"id": account, "gold": gold + change[account]})
                line = connection.scalar(RECORD, transfer)
            attempt.outcome = "committed"
            attempt.linger("after_commit")
        return line

    def handle(attempt):
        attempt.outcome = "replayed"  # unless the handler or `recover` runs
        try:
            return move_gold(attempt)
        except (LockBusy, LockLost, LockUnavailable, OperationalError) as error:
            attempt.outcome = type(error).__name__
            return None

    return handle
