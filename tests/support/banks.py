"""One small bank on each SQL library, behind the same few methods.

So each scenario is written once. A bank's handlers know nothing of checked commits.
"""

from contextlib import contextmanager
from functools import partial

import sqlalchemy
from sqlalchemy import BigInteger, create_engine, make_url, text
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column

from userlock import UserLock
from userlock.integrations.sqlalchemy import Database

from .bank import Bank
from .plain_banks import DRIVERS, DbApiBank, PeeweeBank


class Base(DeclarativeBase):
    pass


class Wallet(Base):
    __tablename__ = "wallets"
    id = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    gold = mapped_column(BigInteger)


def new_engine(url, isolation=None, **options):
    arguments = {"timeout": 30} if url.startswith("sqlite") else {}
    if url.startswith("postgresql+psycopg:"):
        arguments["prepare_threshold"] = None  # as PgBouncer before 1.21 needs
    if isolation:
        options["isolation_level"] = isolation
    return create_engine(url, connect_args=arguments, **options)


class SqlAlchemyBank(Bank):
    errors = sqlalchemy.exc

    def __init__(self, url, isolation, lock_url, **settings):
        self.engine = new_engine(url, isolation)
        self.database = Database(self.engine)
        self.locks = UserLock(lock_url, region="KR", database=self.database, **settings)

    def __exit__(self, *_):
        self.locks.close()
        self.engine.dispose()

    @contextmanager
    def transaction(self):
        with Session(self.engine) as session, session.begin():
            yield SqlAlchemyTransaction(session)

    def prune(self):
        return self.database.prune(self.engine)

    def leave_thread(self):
        """Its connections are in the pool."""


class SqlAlchemyTransaction:
    def __init__(self, session):
        self.session = session
        self.savepoint = session.begin_nested

    def load(self, number, *, for_update=False):
        return self.session.get(Wallet, number, with_for_update=for_update or None)

    def save(self, wallet):
        self.session.flush()

    def sql(self, statement):
        result = self.session.execute(text(statement))
        return [tuple(row) for row in result] if result.returns_rows else None

    def on_commit(self, callback):
        sqlalchemy.event.listen(self.session, "after_commit", lambda _: callback())


def django_database(url, isolation):
    url = make_url(url)
    vendor = url.get_backend_name()
    options = {"timeout": 30} if vendor == "sqlite" else {}
    if isolation and vendor == "mysql":
        options["isolation_level"] = isolation.lower()
    elif isolation and vendor == "postgresql":
        options["options"] = "-c default_transaction_isolation=" + isolation.replace(" ", r"\ ")
    return {
        "ENGINE": f"django.db.backends.{'sqlite3' if vendor == 'sqlite' else vendor}",
        "NAME": url.database,
        "USER": url.username or "",
        "HOST": url.host or "",
        "PORT": url.port or "",
        "OPTIONS": options,
    }


class DjangoBank(Bank):
    """It points the default alias at its database, so a process has one at a time."""

    begins_at_once = True

    def __init__(self, url, isolation, lock_url, *, django={}, **settings):  # noqa: B006
        from . import django_bank

        self.errors = django_bank.db
        self._configured = django_bank.configured(django_database(url, isolation), **django)
        self._userlock = {name.upper(): value for name, value in settings.items()}
        self._lock_url = lock_url
        self._django = django_bank

    def __enter__(self):
        self._configured.__enter__()
        userlock = {"URL": self._lock_url, "REGION": "KR", "DATABASE": "default", **self._userlock}
        self._settings = self._django.override_settings(USERLOCK=userlock)
        self._settings.enable()
        self.locks = self._django.get_locks()
        return self

    def __exit__(self, *_):
        self._settings.disable()
        self._configured.__exit__(None, None, None)

    @contextmanager
    def transaction(self):
        with self._django.db.transaction.atomic():
            yield self._django.DjangoTransaction()

    def prune(self):
        return self._django.prune()

    def end_request(self):
        connection = self._django.db.connection
        if connection.connection is not None and not connection.get_autocommit():
            connection.close()  # as close_old_connections does with a persistent one

    def leave_thread(self):
        self._django.db.connections.close_all()


BANKS = {"sqlalchemy": SqlAlchemyBank, "django": DjangoBank, "peewee": PeeweeBank}
BANKS |= {driver: partial(DbApiBank, driver) for driver in DRIVERS}
