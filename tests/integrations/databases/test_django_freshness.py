"""What Django's ORM loaded before the lock is read again under it, and its commits come first."""

import contextvars
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
from django import db as django_db
from django.core.files.base import ContentFile
from django.core.signals import request_finished, request_started
from django.db import models, transaction
from django.db.models import F
from django.test import TestCase, override_settings

from tests.support import is_free, until, until_queued
from tests.support.actors import Holder, Task, visit
from tests.support.django_bank import Wallet, configured
from userlock import LockTimeout, LockUsageError
from userlock.integrations._hooks.django_models import _read_from
from userlock.testing import rival_commit

pytestmark = pytest.mark.only("django")
ONE = pytest.mark.only("sqlite")


class Bag(models.Model):
    id = models.IntegerField(primary_key=True)
    wallet = models.ForeignKey(Wallet, models.DO_NOTHING, db_constraint=False)
    contents = models.JSONField(default=dict)

    class Meta:
        app_label = "bank"
        db_table = "scratch"


class Portrait(models.Model):
    id = models.IntegerField(primary_key=True)
    image = models.FileField()

    class Meta:
        app_label = "bank"
        db_table = "scratch"


@pytest.fixture
def bags(bank):
    with django_db.connection.schema_editor() as editor:
        editor.create_model(Bag)
    Bag.objects.create(id=1, wallet_id=1024, contents={"sword": 1})


@contextmanager
def a_request():
    request_started.send(None)
    try:
        yield
    finally:
        request_finished.send(None)


def connections_in(db):
    others = "FROM pg_stat_activity WHERE application_name = 'waiter'"
    return db.sql(f"SELECT count(*) {others}")[0][0]


@pytest.mark.only("postgresql-rr", "mysql-rr", "sqlite")
def test_a_requests_first_lock_reads_its_instances_again(locks, rival, db):
    with a_request(), transaction.atomic():
        mine, changed = Wallet.objects.get(id=1024), Wallet.objects.get(id=2048)
        changed.gold = 5
        rival()
        with locks.hold(1024):
            assert (mine.gold, changed.gold) == (100, 5)
            mine.gold += 1
            mine.save()
    assert db.gold() == 101


@ONE
def test_later_locks_and_jobs_read_only_a_guards_arguments_again(locks, rival):
    read = locks.guard(lambda job: job.wallets[0].gold, user=lambda job: 1024)
    given, other = Wallet.objects.get(id=1024), Wallet.objects.get(id=1024)
    for gold in (100, 200):
        rival()
        assert (read(SimpleNamespace(wallets=[given])), other.gold) == (gold, 0)


@ONE
def test_past_a_hundred_instances_it_is_logged(locks, db, caplog):
    Wallet.objects.bulk_create([Wallet(id=n, gold=0) for n in range(118)])
    with a_request():
        wallets = [*Wallet.objects.all()]
        db.sql("UPDATE wallets SET gold = 1")
        with locks.hold(1024):
            assert sum(each.gold for each in wallets) == 100
    assert "over 100 model instances" in caplog.text


@ONE
def test_a_deleted_row_an_expression_and_a_deferred_field_are_left_alone(locks, db):
    with a_request():
        gone, counted = Wallet.objects.get(id=2048), Wallet.objects.get(id=1024)
        bare = Wallet.objects.only("id").get(id=1024)
        counted.gold = F("gold") + 1
        db.sql("DELETE FROM wallets WHERE id = 2048")
        db.sql("UPDATE wallets SET gold = 7")
        with locks.hold(1024):
            counted.save()
            assert (gone.gold, bare.get_deferred_fields(), bare.gold) == (0, {"gold"}, 8)


@ONE
def test_json_that_was_changed_in_place_stays_and_other_json_is_read_again(locks, db, bags):
    with a_request():
        changed, kept = Bag.objects.get(), Bag.objects.get()
        changed.contents["bow"], contents = 1, kept.contents
        db.sql("""UPDATE scratch SET contents = '{"sword": 0}'""")
        with locks.hold(1024):
            assert (changed.contents, contents) == ({"sword": 0, "bow": 1}, {"sword": 0})


@ONE
def test_related_and_prefetched_rows_are_read_again(locks, db, bags, rival):
    bag = Bag.objects.select_related("wallet").get()
    wallet = Wallet.objects.prefetch_related("bag_set").get(id=1024)
    rival()
    db.sql("INSERT INTO scratch (id, wallet_id, contents) VALUES (2, 1024, '{}')")
    read = locks.guard(lambda b, w: (b.wallet.gold, len(w.bag_set.all())), user=lambda *_: 1024)
    assert read(bag, wallet) == (100, 2)


@ONE
def test_the_release_comes_before_the_callbacks_of_the_commit(locks):
    seen = []
    with transaction.atomic(), locks.hold(1024):
        transaction.on_commit(lambda: seen.append(is_free(locks)))
        Wallet.objects.update(gold=1)
    assert seen == [True]


@pytest.mark.only("postgresql", "sqlite")
def test_the_transaction_of_a_test_case_keeps_nobody_and_is_never_ended(bank, locks, db):
    atomics = TestCase._enter_atomics()
    try:
        with locks.hold(1024):
            bank.credit()
        assert is_free(locks)
        with Holder(locks, 1024), pytest.raises(LockTimeout):
            visit(locks, 1024, wait=0.02)
        assert bank.gold() == 1
        with pytest.raises(LockUsageError, match="TransactionTestCase"):
            rival_commit(bank.locks, 1024).__enter__()
    finally:
        TestCase._rollback_atomics(atomics)
    assert db.gold() == 0


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_waiter_has_no_connection(open_bank, db, is_atomic):
    bank = open_bank(django={"OPTIONS": {"application_name": "waiter"}})

    def request():
        with a_request(), transaction.atomic() if is_atomic else nullcontext():
            wallet = Wallet.objects.get(id=1024)
            with bank.locks.hold(1024):
                wallet.gold += 1
                wallet.save()

    with Holder(bank.locks, 1024):
        waiters = [Task(request) for _ in range(5)]
        until_queued(bank.locks, 5)
        until(lambda: connections_in(db) == 0)
    assert ([each.result() for each in waiters], db.gold()) == ([None] * 5, 5)


@pytest.mark.only("postgresql", "mysql-rr", "sqlite")
def test_a_job_that_streams_rows_keeps_its_cursor_through_a_wait(bank, locks, db):
    Wallet.objects.bulk_create([Wallet(id=n, gold=0) for n in range(1, 9)])

    def job():
        try:
            for wallet in Wallet.objects.order_by("id").iterator(chunk_size=2):
                with locks.hold(wallet.id):
                    Wallet.objects.filter(id=wallet.id).update(gold=F("gold") + 1)
        finally:
            bank.leave_thread()

    with Holder(locks, 3):
        task = Task(job)
        until_queued(locks, user=3)
    task.result()
    assert db.sql("SELECT count(*), sum(gold) FROM wallets") == [(10, 10)]


@ONE
def test_an_update_that_is_mirrored_on_the_instance_is_no_unsaved_change(locks, db):
    @locks.guard(user=lambda wallet: 1024)
    def buy(wallet):
        if is_bought := wallet.gold >= 30:
            Wallet.objects.filter(pk=wallet.pk).update(gold=F("gold") - 30)
            wallet.gold -= 30
        return is_bought

    db.sql("UPDATE wallets SET gold = 100")
    wallets = [Wallet.objects.get(id=1024) for _ in range(2)]
    assert (sum(map(buy, wallets * 3)), db.gold()) == (3, 10)


@ONE
def test_nested_json_stays_the_same_object_and_the_callers_own_is_not_touched(locks, db, bags):
    with a_request():
        given = Bag.objects.create(id=2, wallet_id=1024, contents=(prices := {"items": [1]}))
        items = (loaded := Bag.objects.get(id=2)).contents["items"]
        db.sql("""UPDATE scratch SET contents = '{"items": [2]}'""")
        with locks.hold(1024):
            items.append(3)
            assert [loaded.contents, given.contents, prices] == [
                {"items": n} for n in ([2, 3], [2], [1])
            ]


@ONE
@pytest.mark.parametrize("is_replica", [False, True])
def test_a_replicas_row_is_read_from_the_primary_and_an_archives_is_not(
    locks, db, tmp_path, is_replica
):
    _read_from.clear()  # which an application, whose routers never change, need not do

    class Router:
        def db_for_read(self, model, **_):
            return "other" if is_replica else None

        def db_for_write(self, model, **_):
            return "default"

    with configured({"NAME": tmp_path / "other.db"}, "other"):
        with django_db.connections["other"].schema_editor() as editor:
            editor.create_model(Wallet)
        Wallet.objects.using("other").create(id=1024, gold=5)
        with override_settings(DATABASE_ROUTERS=[Router()]), a_request():
            wallet = Wallet.objects.using(None if is_replica else "other").get(id=1024)
            with locks.hold(1024):
                assert wallet.gold == (0 if is_replica else 5)


@ONE
def test_a_blocking_view_under_asgi(locks, rival):
    contextvars.Context().run(request_started.send, None, scope={})
    try:
        wallet = Wallet.objects.get(id=1024)
        rival()
        with locks.hold(1024):
            assert wallet.gold == 100
    finally:
        request_finished.send(None)


@ONE
def test_a_file_is_read_again_unless_it_is_an_upload(locks, db):
    db.sql("CREATE TABLE scratch AS SELECT 1 AS id, 'old.png' AS image")
    with a_request():
        shown, replaced = Portrait.objects.get(), Portrait.objects.get()
        replaced.image = upload = ContentFile(b"", name=shown.image.name)
        db.sql("UPDATE scratch SET image = 'new.png'")
        with locks.hold(1024):
            assert (shown.image.name, replaced.image.file) == ("new.png", upload)
