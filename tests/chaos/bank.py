"""The application under test. It reads and then writes, with no row lock and no unique key.

So only userlock keeps it from losing an update, or from applying a request twice. Each request
also charges a card, at a provider that takes no idempotency key and gives no refund.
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
    "INSERT INTO ledger (key, source, target, amount, attempt, source_had, target_had) "
    "VALUES (:key, :source, :target, :amount, :attempt, :source_had, :target_had) RETURNING line"
)
FIND = text("SELECT min(line) FROM ledger WHERE key = :key")

USERS_OF_ATTEMPT = {"user": lambda a: a.users[0], "also": lambda a: a.users[1:]}


def create_tables(url, is_checked):
    engine = create_engine(url)
    if is_checked:
        Database(engine).create_tables()
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE accounts (id INT PRIMARY KEY, gold BIGINT NOT NULL);"
            "CREATE TABLE ledger (line SERIAL, key TEXT, source INT, target INT, amount INT, "
            "attempt TEXT, source_had BIGINT, target_had BIGINT);"
            f"INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS - 1}), {OPENING_GOLD}"
        )
    engine.dispose()


class Bank:
    """Each handler's answer is the line of the ledger that has its transfer."""

    def __init__(self, target, settings, url, *, is_checked, has_claims):
        self._engine = create_engine(url, pool_size=8, max_overflow=-1)
        database = Database(self._engine) if is_checked else None
        locks = self._locks = UserLock(target, database=database, **settings)

        def once(**options):
            return Once(lambda a: a.transfer["key"], payload=lambda a: a.transfer, **options)

        # Without `once`, the handler has to recognize a repeat itself.
        @locks.guard(**USERS_OF_ATTEMPT, once=once(recover=self._find) if is_checked else None)
        def pay(attempt):
            return self._transfer(attempt, unless_done=not is_checked)

        self._handlers = {"plain": pay}
        if has_claims:

            @locks.guard(**USERS_OF_ATTEMPT, once=once(recover=self._finish, claim_first=True))
            def claim_and_pay(attempt):
                return self._transfer(attempt, unless_done=True)

            self._handlers["claim_first"] = claim_and_pay

    def handle(self, attempt):
        try:
            return self._handlers[attempt.transfer["payment"]](attempt)
        except (LockBusy, LockLost, LockUnavailable, OperationalError) as error:
            attempt.outcome = type(error).__name__
            return None

    def _transfer(self, attempt, *, unless_done, charges=True):
        transfer = attempt.transfer
        with attempt.inside([self._locks.require(user) for user in attempt.users]):
            with self._engine.begin() as connection:
                had = dict(connection.execute(READ, transfer).all())
                if unless_done and (line := connection.scalar(FIND, transfer)):
                    return line
                if charges:
                    attempt.charge()
                attempt.linger("before_commit")
                for account, gold in had.items():
                    change = transfer["amount"] * (1 if account == transfer["target"] else -1)
                    connection.execute(WRITE, {"id": account, "gold": gold + change})
                # The updates have locked both rows, so an account's lines are in order of commit.
                read = {f"{side}_had": had[transfer[side]] for side in ("source", "target")}
                line = connection.scalar(RECORD, {**transfer, **read, "attempt": attempt.name})
            attempt.outcome = "committed"
            attempt.linger("after_commit")
        return line

    def _find(self, attempt):
        attempt.outcome = "recovered"
        with self._engine.connect() as connection:
            return connection.scalar(FIND, attempt.transfer)

    def _finish(self, attempt):
        """The card may have been charged, so it only moves the gold."""
        attempt.outcome = "recovered"
        return self._transfer(attempt, unless_done=True, charges=False)
