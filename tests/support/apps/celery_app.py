import json

import redis
from celery import Celery
from ledger import URL, credit, locks

from userlock import locking, read_only
from userlock.integrations.celery import UserLockTask


class PlayerTask(UserLockTask):
    locks = locks
    user = "character_id"
    requeue_delay = 0.02


app = Celery(broker=URL, backend=URL, task_cls=PlayerTask)
app.conf.update(
    broker_transport_options={"polling_interval": 0.05}, worker_enable_remote_control=False
)


@app.task(name="locked")
def locked(character_id):
    credit("locked")


@app.task(name="unlocked")
@read_only
def unlocked(character_id):
    credit("unlocked")


@app.task(name="impatient", bind=True, max_retries=1, max_requeues=None)
@locking(wait=0)
def impatient(self, character_id):
    redis.Redis.from_url(URL).rpush("runs", self.request.retries)
    if not self.request.retries:
        raise self.retry(countdown=0)
    # Not as its result: Celery may store the first run's RETRY on top of this run's SUCCESS.
    redis.Redis.from_url(URL).set("headers", json.dumps(self.request.headers), ex=600)


def note_failure(_, error, *__):
    """Not as its result, on top of which Celery may store an earlier run's RETRY."""
    redis.Redis.from_url(URL).set("failure", type(error).__name__, ex=600)


@app.task(name="limited", max_requeues="2", on_failure=note_failure)
@locking(wait=0)
def limited(character_id):
    return "ran"


@app.task(name="half_done")
@locking(wait=0)
def half_done(character_id, then):
    redis.Redis.from_url(URL).rpush("runs", character_id)
    if then:
        half_done(then, None)


@app.task(name="item")
@locking(wait=0)
def item(character_id):
    redis.Redis.from_url(URL).rpush("runs", character_id)
    return character_id


@app.task(name="double", user=lambda number: None)
def double(number):
    return 2 * number
