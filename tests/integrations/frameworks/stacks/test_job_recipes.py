"""The recipes for RQ, Huey and Django's tasks work as pasted, on two workers each."""

import json
import re
from importlib.util import find_spec

import pytest

from tests.support import PATIENCE, USER, until
from tests.support.examples import sql
from tests.support.recipes import SET_UPS, assert_three_are_sold, save

# Each defines `send(order)`, and `answer(job)`, which is None until the job has run.
RQ = """
from rq_jobs import buy, queue
send = lambda order: queue.enqueue(buy, 1024, order_id=order)
answer = lambda job: job.return_value(refresh=True) if job.get_status() == "finished" else None
"""
HUEY = """
from huey.exceptions import TaskException
from huey_jobs import buy
send = lambda order: buy(1024, order_id=order)

def answer(job):
    job.reset()
    try:
        return job.get(preserve=True)
    except TaskException as error:
        assert "RetryTask" in str(error)
"""
DJANGO = """
import django, os
os.environ["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
django.setup()
from django.contrib.auth.models import User
from shop.tasks import Wallet, buy
Wallet.objects.get_or_create(user=User.objects.get_or_create(pk=1024)[0])
send = lambda order: buy.enqueue(1024, order_id=order)

def answer(job):
    job.refresh()
    if job.is_finished:
        again = job.return_value.get("requeued_as")
        return answer(buy.get_result(again)) if again else job.return_value
"""
SEND_AND_WAIT = """
import json, time
jobs, deadline = [send(order) for order in range(20)], time.monotonic() + 50
while None in (answers := [answer(job) for job in jobs]) and time.monotonic() < deadline:
    time.sleep(0.2)
print(json.dumps(answers))
"""


@pytest.fixture
def trial(python, run_python, own_server, connect, tmp_path):
    def run(client, worker, set_up):
        logs = [tmp_path / f"worker{number}.log" for number in range(2)]
        with connect(own_server.url).hold(USER), (tmp_path / "answers").open("w") as answers:
            run_python("-c", client)
            for log in logs:
                with log.open("w") as output:
                    python(*worker, cwd=tmp_path, stdout=output, stderr=output)
            sender = python("-c", client + SEND_AND_WAIT, cwd=tmp_path, stdout=answers)
            until(lambda: all("refused with LockTimeout" in log.read_text() for log in logs), 40)
        assert sender.wait(3 * PATIENCE) == 0
        first = json.loads((tmp_path / "answers").read_text())
        assert_three_are_sold(first)
        if set_up != SET_UPS[0]:
            assert json.loads(run_python("-c", client + SEND_AND_WAIT)) == first

    return run


@pytest.mark.timeout(180)
@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("queue", ["rq", "huey"])
def test_rq_and_huey(queue, set_up, trial, run_python, own_server, tmp_path):
    save("jobs.md", tmp_path, own_server.url, set_up)
    run_python("players.py")
    if queue == "rq":
        trial(RQ, ["-m", "rq.cli", "worker", "--with-scheduler", "--url", own_server.url], set_up)
    else:
        trial(HUEY, ["-m", "huey.bin.huey_consumer", "huey_jobs.huey"], set_up)
    assert sql(tmp_path / "game.db", "SELECT gold, swords FROM players") == [(10, 3)]


@pytest.mark.timeout(180)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_djangos_tasks(set_up, trial, paste, run_python, server, own_server, tmp_path):
    run_python("-m", "django", "startproject", "mysite", ".")
    run_python("manage.py", "startapp", "shop")
    paste("django.md", "mysite/", "shop/")
    paste("jobs.md", "mysite/", "shop/")
    settings, tasks = tmp_path / "mysite/settings.py", tmp_path / "shop/tasks.py"
    settings.write_text(settings.read_text().replace(server.url, own_server.url))
    if set_up == SET_UPS[0]:
        settings.write_text(re.sub(r' +"(DATABASE|ONCE)": .*\n', "", settings.read_text()))
        tasks.write_text(tasks.read_text().replace('once="order_id", ', ""))
    if not find_spec("django.tasks"):
        tasks.write_text(tasks.read_text().replace("django.tasks", "django_tasks"))
    run_python("manage.py", "makemigrations", "shop")
    run_python("manage.py", "migrate")
    trial(DJANGO, ["manage.py", "db_worker", "--no-reload"], set_up)
    assert sql(tmp_path / "db.sqlite3", "SELECT gold FROM shop_wallet") == [(10,)]


ABOVE = """
import celery, django, huey, redis, rq.decorators
from django.conf import settings
settings.configure()
django.setup()
from {tasks} import task
from userlock import LockUsageError, UserLock

locks = UserLock("memory://", region="KR")

def buy(who):
    return locks.require(who).locked

for decorator in (task, huey.MemoryHuey().task(), celery.shared_task):
    try:
        locks.guard(decorator(buy), user="who")
    except LockUsageError as error:
        print(error)

# RQ's worker finds the function by its name, and so gets the guard.
buy = locks.guard(rq.decorators.job("default", connection=redis.from_url({url!r}))(buy), user="who")
print(rq.job.Job.fetch(buy.delay(7).id, redis.from_url({url!r})).func(7))
"""


def test_a_guard_above_a_queues_decorator_is_refused_or_locks(run_python, own_server):
    tasks = "django.tasks" if find_spec("django.tasks") else "django_tasks"
    *refusals, last = run_python("-c", ABOVE.format(tasks=tasks, url=own_server.url)).splitlines()
    assert ["put @guard below" in each for each in refusals] == [True] * 3
    assert last == "True"
