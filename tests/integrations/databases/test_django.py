"""What is particular to Django."""

import io
import sqlite3
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import pytest

from tests.support import django_bank
from tests.support.banks import django_database
from tests.support.databases import PSYCOPG
from tests.support.django_bank import Wallet, get_locks, override_settings

# isort: split
from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection, transaction
from django.db.models import F
from django.http import HttpResponse, StreamingHttpResponse
from django.test import Client
from django.urls import path
from sqlalchemy import inspect

from userlock import LockLost, LockUsageError, locking
from userlock.testing import lose, rival_commit

pytestmark = pytest.mark.only("django")
EACH = pytest.mark.only("postgresql", "mysql-rc", "sqlite")


@contextmanager
def serving(view):
    urls = ModuleType("urls")
    urls.urlpatterns = [path("", view)]
    with override_settings(ROOT_URLCONF=urls):
        yield Client()


def add_one():
    Wallet.objects.filter(id=1024).update(gold=F("gold") + 1)


def write_after_a_rival(bank, rival):
    bank.gold()
    rival()
    add_one()


@EACH
def test_in_autocommit_each_write_is_checked_by_itself(bank, rival):
    with bank.locks.hold(1024):
        add_one()
        rival()
        with pytest.raises(LockLost):
            add_one()
        with bank.locks.unchecked():
            add_one()
    add_one()
    assert (bank.gold(), connection.get_autocommit()) == (103, True)


@pytest.mark.only("postgresql", "sqlite")
def test_a_write_in_autocommit_still_returns_its_rows(bank):
    with bank.locks.hold(1024), connection.cursor() as cursor:
        cursor.execute("INSERT INTO wallets VALUES (1, 5), (2, 6), (3, 7) RETURNING gold")
        assert (cursor.fetchone(), cursor.fetchmany(1), list(cursor)) == ((5,), [(6,)], [(7,)])
        cursor.execute("SELECT count(*) FROM wallets")
        assert cursor.fetchall() == [(5,)]
        cursor.executemany("INSERT INTO wallets VALUES (%s, 0)", [[4], [5]])
        assert cursor.rowcount == 2


@pytest.mark.only("postgresql")
def test_ddl_in_autocommit_stays_outside_a_transaction(bank, db):
    db.sql("CREATE TABLE scratch (a INTEGER)")
    with bank.locks.hold(1024), connection.cursor() as cursor:
        cursor.execute("CREATE INDEX CONCURRENTLY by_a ON scratch (a)")
    assert [index["name"] for index in inspect(db.admin).get_indexes("scratch")] == ["by_a"]


@EACH
@pytest.mark.parametrize("style", ["text", "set_autocommit"])
def test_a_transaction_that_is_managed_by_hand(bank, rival, style):
    def two_writes(end):
        with connection.cursor() as cursor:
            cursor.execute("BEGIN") if style == "text" else transaction.set_autocommit(False)
            try:
                add_one()
                add_one()
                cursor.execute(end) if style == "text" else getattr(transaction, end.lower())()
            finally:
                transaction.set_autocommit(True)

    with bank.locks.hold(1024):
        two_writes("ROLLBACK")
        two_writes("COMMIT")
        rival()
        with pytest.raises(LockLost):
            two_writes("COMMIT")
    assert bank.gold() == 102


@EACH
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_view_whose_lease_is_forgotten_commits_unless_a_rival_has(open_bank, rival, has_rival):
    bank = open_bank(user=lambda request: 1024, django={"ATOMIC_REQUESTS": True})

    def view(request):
        lose(bank.locks, 1024)
        if has_rival:
            transaction.savepoint()  # the block's first statement, which takes no snapshot
            rival(wallet=2048)
        add_one()
        return HttpResponse()

    with serving(view) as client:
        client.raise_request_exception = False
        assert client.get("/").status_code == (500 if has_rival else 200)
    assert bank.gold() == (0 if has_rival else 1)


@pytest.mark.only("sqlite")
def test_another_alias_still_gets_no_commit_once_the_lease_is_lost(open_bank, db):
    bank = open_bank(user=lambda request: 1024)

    def view(request):
        lose(bank.locks, 1024)
        with transaction.atomic("other"):
            Wallet.objects.using("other").update(gold=7)

    with django_bank.configured(django_database(db.url, None), "other"):
        with serving(view) as client, pytest.raises(LockLost):
            client.get("/")
    assert bank.gold() == 0


@pytest.mark.only("postgresql")
def test_a_streamed_body_and_a_management_command_are_checked(open_bank, rival):
    bank = open_bank(user=lambda request: 1024)

    class Command(BaseCommand):
        def handle(self, **_):
            with get_locks().hold(1024):
                write_after_a_rival(bank, rival)

    with serving(
        lambda _: StreamingHttpResponse(write_after_a_rival(bank, rival) for _ in "1")
    ) as client:
        with pytest.raises(LockLost):
            client.get("/").getvalue()
    with pytest.raises(LockLost):
        call_command(Command())
    assert bank.gold() == 200


@EACH
def test_a_sessions_save_is_not_checked(bank, rival):
    with connection.schema_editor() as editor:
        editor.create_model(Session)
    try:
        with bank.locks.hold(1024, shared=True):
            session = SessionStore()
            session.create()
            rival()
            session["cart"] = "sword"
            session.save()
            session.cycle_key()
        assert SessionStore(session.session_key)["cart"] == "sword"
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(Session)


@pytest.mark.only("sqlite")
def test_on_locked_runs_between_the_lock_and_the_view(open_bank):
    steps = []

    def on_locked(request):
        steps.append((request.path, get_locks().require(2048).locked))

    open_bank(user=lambda request: request.GET.get("user"), on_locked=on_locked)
    view = locking(also=lambda request: [2048])(lambda _: steps.append("view") or HttpResponse())
    with serving(view) as client:
        client.get("/?user=1024")
        client.get("/")
    assert steps == [("/", True), "view", "view"]


@pytest.mark.only("sqlite")
def test_the_alias_can_depend_on_the_user(open_bank, rival):
    bank = open_bank(database=lambda user: {"KR": "default", "US": "other"}.get(user.region, "eu"))
    with bank.locks.hold(("US", 1024)):
        bank.gold()
        rival(("US", 1024))
        add_one()
    with bank.locks.hold(1024), pytest.raises(LockLost):
        write_after_a_rival(bank, rival)
    with (
        pytest.raises(LockUsageError, match=r"'eu'.*'default', 'other'"),
        bank.locks.hold(("EU", 1)),
    ):
        pass
    with pytest.raises(CommandError, match="--database"):
        call_command("userlock_prune")


@pytest.mark.parametrize(
    ("alias", "apps", "words"),
    [("defualt", None, "'defualt'"), (7, None, "7"), ("default", [], "INSTALLED_APPS")],
)
def test_a_wrong_set_up_is_refused(alias, apps, words):
    more = {} if apps is None else {"INSTALLED_APPS": apps}
    with override_settings(
        USERLOCK={"URL": "memory://", "REGION": "KR", "DATABASE": alias}, **more
    ):
        with pytest.raises(ImproperlyConfigured, match=words):
            get_locks()


@EACH
def test_the_migration_makes_the_same_tables_as_sqlalchemy(bank, db):
    def described():
        tables = inspect(db.admin)
        return {
            table: (
                [
                    (c["name"], str(c["type"]).lower(), c["nullable"])
                    for c in tables.get_columns(table)
                ],
                tables.get_pk_constraint(table)["constrained_columns"],
                tables.get_indexes(table),
            )
            for table in ("userlock_versions", "userlock_receipts")
        }

    by_sqlalchemy, quiet = described(), {"stdout": io.StringIO()}
    call_command("makemigrations", "userlock_tables", check=True, dry_run=True, **quiet)
    call_command("migrate", "userlock_tables", fake_initial=True, **quiet)
    call_command("migrate", "userlock_tables", "zero", **quiet)
    assert not inspect(db.admin).has_table("userlock_versions")
    call_command("migrate", "userlock_tables", **quiet)
    assert described() == by_sqlalchemy


@EACH
def test_a_listener_may_use_the_database_when_it_hears_of_a_refusal(open_bank, rival):
    def audit(event):
        if event.kind == "lost":
            with get_locks().unchecked():
                Wallet.objects.filter(id=2048).update(gold=7)

    bank = open_bank(on_event=audit)
    with pytest.raises(LockLost), bank.locks.hold(1024):
        write_after_a_rival(bank, rival)
    assert (bank.gold(2048), connection.get_autocommit()) == (7, True)


@pytest.mark.only("mysql-rc", "sqlite")
def test_with_autocommit_off_each_transaction_is_judged_by_itself(bank, rival):
    with bank.locks.hold(1024):
        bank.gold()
        rival()
        transaction.set_autocommit(False)
        transaction.commit()
        for _ in range(2):
            with bank.locks.unchecked():
                add_one()
                transaction.commit()
            add_one()
            with pytest.raises(LockLost):
                transaction.commit()
        add_one()
        with pytest.raises(LockLost):
            transaction.set_autocommit(True)  # which commits
    assert (bank.gold(), connection.get_autocommit()) == (102, True)


@pytest.mark.only("sqlite")
def test_a_begin_that_failed_does_not_end_the_checks(bank, rival):
    other = sqlite3.connect(connection.settings_dict["NAME"], isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    with connection.cursor() as cursor, pytest.raises(bank.errors.OperationalError):
        cursor.execute("PRAGMA busy_timeout = 0")
        cursor.execute("BEGIN IMMEDIATE")
    other.close()
    with bank.locks.hold(1024), pytest.raises(LockLost):
        Wallet.objects.count()
        rival()
        add_one()


@pytest.mark.only("mysql-rc")
@pytest.mark.parametrize("driver_can_tell", [True, False], ids=["PyMySQL", "as mysqlclient"])
def test_a_stored_procedure(bank, db, monkeypatch, driver_can_tell):
    if not driver_can_tell:
        monkeypatch.setattr("userlock._sql.driver.Driver.is_in_transaction", lambda _: None)
    db.sql("DROP PROCEDURE IF EXISTS pay")
    db.sql(
        "CREATE PROCEDURE pay() BEGIN UPDATE wallets SET gold = gold + 1; SELECT 1; SELECT 2; END"
    )
    with bank.locks.hold(1024), pytest.raises(ZeroDivisionError), transaction.atomic():
        with connection.cursor() as cursor:
            cursor.callproc("pay")
        raise ZeroDivisionError(Wallet.objects.count())
    with bank.locks.hold(1024), connection.cursor() as cursor:
        bank.credit()
        cursor.execute("CALL pay()")
        assert (cursor.fetchone(), cursor.nextset(), cursor.fetchone()) == ((1,), True, (2,))
    assert bank.gold() == 2
    with pytest.raises(LockLost), rival_commit(bank.locks, 1024), bank.locks.hold(1024):
        with connection.cursor() as cursor:
            cursor.callproc("pay")
    assert bank.gold() == 2


@pytest.mark.only("postgresql")
def test_a_composed_select_is_a_read(bank, statements):
    with bank.locks.hold(1024), connection.cursor() as cursor:
        cursor.execute(import_module(f"{PSYCOPG}.sql").SQL("SELECT 1"))
    assert statements == ["SELECT"]


@pytest.mark.only("sqlite")
def test_the_checks_warn_of_views_that_are_not_atomic(bank, monkeypatch):
    for is_atomic in (False, True):
        monkeypatch.setitem(settings.DATABASES["default"], "ATOMIC_REQUESTS", is_atomic)
        found = {each.id for each in run_checks(tags=["userlock"])}
        assert ("userlock.W004" in found) != is_atomic
