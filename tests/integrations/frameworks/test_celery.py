import json
from functools import partial

import celery
import pytest
from celery import Celery
from celery.app.trace import build_tracer

from tests.support import OTHER, PATIENCE, USER, is_free, until, until_queued
from tests.support.actors import Holder, Task
from tests.support.decorators import passing_through
from tests.support.web import CREDITS
from userlock import LockTimeout, LockUsageError, locking
from userlock.integrations.celery import UserLockTask


@pytest.fixture
def send(request, python, server):
    """Starts a worker, and gives a function that sends it a job."""
    options = ["--concurrency", 3, *getattr(request, "param", ())]
    python("-m", "celery", "--quiet", "--app", "celery_app", "worker", *options)
    with Celery(broker=server.url, set_as_current=False) as client:

        def send(name, *arguments, **options):
            key = f"celery-task-meta-{client.send_task(name, arguments, **options).id}"
            return lambda: json.loads(server.client.get(key) or "{}")

        yield send
    server.client.delete(*server.client.keys("_kombu*"), "runs", "unacked", "unacked_index")


def outcome(job, status="SUCCESS"):
    until(lambda: job().get("status") in (status, "SUCCESS", "FAILURE"), 3 * PATIENCE)
    assert job()["status"] == status, job()
    return job()["result"]


def test_concurrent_jobs_lose_no_update(send, server):
    for name in ("locked", "unlocked"):
        for job in [send(name, 1024) for _ in range(CREDITS)]:
            outcome(job)
    assert int(server.client.get("locked")) == CREDITS
    assert 0 < int(server.client.get("unlocked")) < CREDITS


def test_a_busy_job_is_requeued_on_a_budget_of_its_own(send, server, locks):
    with Holder(locks):
        job = send("impatient", 1024, headers={"trace": "kept"})
        assert outcome(job, "RETRY")["exc_type"] == "LockTimeout"
        send("limited", 1024)
        assert until(lambda: server.client.get("failure"), 3 * PATIENCE) == b"LockTimeout"
        assert outcome(send("double", 21)) == 42
    headers = json.loads(until(lambda: server.client.get("headers"), 3 * PATIENCE))
    assert headers["trace"] == "kept" and headers["userlock_requeues"] >= 1
    assert server.client.lrange("runs", 0, -1) == [b"0", b"1"]


def test_a_refused_item_is_requeued_with_the_items_after_it(send, server, locks):
    item = {"task": "item"}
    with Holder(locks, OTHER):
        jobs = [
            send("celery.map", item, [1024, 2048, 1]),
            send("celery.starmap", item, [[2], [2048], [3]]),
        ]
        for job in jobs:
            assert outcome(job, "RETRY")["exc_type"] == "LockTimeout"
        failure = outcome(send("celery.map", {"task": "limited"}, [4, 2048, 5, 6]), "FAILURE")
        assert "at the item 2048, and did not run for the items [5, 6]" in failure["exc_message"][0]
        failure = outcome(send("celery.starmap", {"task": "half_done"}, [[1000, 2048]]), "FAILURE")
        assert failure["exc_type"] == "LockTimeout"
    assert [outcome(job) for job in jobs] == [[1024, 2048, 1], [2, 2048, 3]]
    assert sorted(map(int, server.client.lrange("runs", 0, -1))) == [
        1,
        2,
        3,
        1000,
        1024,
        2048,
        2048,
    ]


@pytest.mark.parametrize("send", [["--time-limit", 2]], indirect=True)
def test_the_wait_ends_before_the_workers_time_limit(send, locks):
    with Holder(locks):
        job = send("locked", 1024)
        assert outcome(job, "RETRY")["exc_type"] == "LockTimeout"
    outcome(job)


def test_a_busy_error_from_inside_fails_the_job(send, server, locks):
    with Holder(locks, OTHER):
        assert outcome(send("half_done", 1024, 2048), "FAILURE")["exc_type"] == "LockTimeout"
    assert server.client.lrange("runs", 0, -1) == [b"1024"]


def test_a_job_outlives_an_outage_of_the_lock_and_the_broker(own_server, connect, caplog):
    locks = connect(own_server.url)
    app = Celery(broker=own_server.url, set_as_current=False)
    app.conf.update(task_publish_retry=False, broker_transport_options={"max_retries": 0})
    settings = {"base": UserLockTask, "locks": locks, "requeue_delay": 0.01, "shared": False}

    @app.task(user=lambda: USER, **settings)
    def task():
        return locks.current().locked

    run_as_a_worker_does = build_tracer(task.name, app.tasks[task.name], app=app)

    own_server.stop()
    job = Task(run_as_a_worker_does, "id", [], {}, {"id": "id"})
    until(lambda: "its worker keeps it" in caplog.text)
    own_server.start()
    assert job.result().retval is True or own_server.client.llen("celery") == 1


def requeued(locks, headers=None):
    """Runs a job as a worker does, and gives the headers with which it went back to its queue."""
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(base=UserLockTask, locks=locks, user="buyer", shared=False)
    def task(buyer):
        pass

    request = {"id": "id", "headers": headers}
    done = build_tracer(task.name, app.tasks[task.name], app=app)("id", [USER], {}, request)
    assert done.info.state == "RETRY"
    with app.connection() as connection, connection.SimpleQueue("celery", no_ack=True) as queue:
        return queue.get(timeout=PATIENCE).headers


def test_a_requeued_job_loses_rabbitmqs_record_of_its_delays(locks):
    deaths = {"x-death": [{"count": 1}], "x-first-death-queue": "a", "x-last-death-reason": "b"}
    with Holder(locks):
        headers = requeued(locks, {**deaths, "x-trace": "kept"})
    assert [name for name in headers if name.startswith("x-")] == ["x-trace"]


def test_a_job_that_close_turns_away_is_requeued(connect, server):
    locks = connect(server.url, wait=PATIENCE)
    with Holder(connect(server.url)):
        waiting = Task(requeued, locks)
        until_queued(locks)
        locks.close()
        assert waiting.result()["userlock_requeues"] == 1
    assert requeued(locks)["userlock_requeues"] == 1


@pytest.fixture
def task(locks):
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.update(task_always_eager=True, task_eager_propagates=True)
    return partial(app.task, base=UserLockTask, locks=locks, shared=False)


def test_eager_and_direct_calls_raise(task, locks):
    @task(user="buyer", bind=True)
    def buy(self, item, buyer):
        return locks.current().locked, self.request.id

    assert buy("sword", USER) == (True, None)
    assert buy.apply(["sword"], {"buyer": USER}, task_id="id").get() == (True, "id")
    with Holder(locks):
        for call in (buy, buy.delay):
            with pytest.raises(LockTimeout):
                call("sword", USER)
    assert is_free(locks)


def test_user_as_a_method_and_also_as_a_parameter(task, locks):
    class Base(UserLockTask):
        def user(self, giver, takers):
            return ("KR", giver)

    @task(base=Base)
    @locking(also="takers")
    def gift(giver, takers):
        return locks.require(USER).locked and locks.require(OTHER).locked

    assert gift.delay(1024, [OTHER]).get()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs locks="),
        ({"user": "buyer", "locks": None}, "needs locks="),
        ({"user": "seller"}, "without a value for 'seller'"),
        ({"user": "nobody"}, "None"),
        ({"user": 7}, "user must be"),
        ({"user": "buyer", "max_requeues": "many"}, "max_requeues"),
        ({"user": "buyer", "requeue_delay": 0}, "requeue_delay"),
    ],
)
def test_mistakes_are_named(task, options, message):
    @task(**options)
    def buy(buyer, nobody):
        pass

    with pytest.raises(LockUsageError, match=message):
        buy(USER, nobody=None)


def test_another_bases_call_runs_inside_the_lock(task, locks):
    class StraightToRun(celery.Task):
        def __call__(self, *arguments):
            return self.run(*arguments)

    @task(base=type("Both", (StraightToRun, UserLockTask), {}), user="buyer")
    def buy(buyer):
        return locks.require(USER).locked

    assert buy(USER) and buy.delay(USER).get()


def test_the_wait_ends_before_the_time_limit(task, locks):
    @task(user="buyer", soft_time_limit=0.1)
    @locking(wait=600)
    def buy(buyer):
        pass

    with Holder(locks), pytest.raises(LockTimeout):
        Task(buy, USER).result()


def test_a_guard_above_the_tasks_decorator_is_refused(locks):
    @Celery(set_as_current=False).task(shared=False)
    def buy(buyer):
        pass

    for handler in (buy, passing_through(buy)):
        with pytest.raises(LockUsageError, match="put @guard below"):
            locks.guard(handler, user="buyer")


def test_the_time_limit_includes_a_new_primarys_grace(task, own_server, connect):
    own_server.restart()

    @task(locks=connect(own_server.url, grace=5 * PATIENCE), user="buyer", soft_time_limit=0.5)
    def buy(buyer):
        pass

    with pytest.raises(LockTimeout):
        Task(buy, USER).result()


def test_an_eager_map_names_the_items_that_did_not_run(task, locks, caplog):
    @task(user="buyer")
    def buy(buyer):
        return 1 // (tuple(buyer) != USER)

    others = [["KR", 1], ["KR", 2]]
    assert buy.map(others).apply_async().get() == [1, 1]
    with Holder(locks, OTHER), pytest.raises(LockTimeout, match=r"items \[\['KR', 2\]\]"):
        buy.map([others[0], [*OTHER], others[1]]).apply_async()
    with pytest.raises(ZeroDivisionError):
        buy.map([[*USER], *others]).apply_async()
    assert "at the item ['KR', 1024], and did not run for the items [['KR', 1], " in caplog.text
