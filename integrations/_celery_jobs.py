"""The message that a Celery worker is running: how long it may wait, and how it is sent again."""

import logging
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from math import inf
from typing import Any

from celery import signals
from celery.exceptions import Retry

from userlock import UserLockError
from userlock.adapter import Turn

log = logging.getLogger("userlock")

_REQUEUES = "userlock_requeues"  # a header
_RESULTS = "userlock_results"  # an option of a map's signature
_WORKER_LIMITS = "userlock_worker_time_limits"  # a setting of the app
# RabbitMQ before 4.0.1 takes these for a dead-letter cycle, and drops a delayed job that has them.
_DEATH_HEADER = re.compile(r"x-death|x-(first|last)-death-\w+")

map_job: ContextVar["Job | None"] = ContextVar("userlock.map_job", default=None)
"""The job of the `map` or `starmap` whose item is about to be called."""


@signals.worker_init.connect
def _note_time_limits(sender: Any, **_: object) -> None:
    """A worker's `--time-limit` is in no request. Its processes do get the app's settings."""
    sender.app.conf[_WORKER_LIMITS] = [sender.time_limit, sender.soft_time_limit]


class Job:
    """The present call of `task`. Unless `is_queued`, it has no queue to go back to."""

    def __init__(self, task: Any, *, is_queued: bool) -> None:
        self._task = task
        self._started = time.monotonic()
        self.is_queued = is_queued
        self.requeues = int((task.request.headers or {}).get(_REQUEUES, 0))
        self.rest: Callable[[], dict[str, Any]] | None = None  # the arguments for what is left

    def time_to_wait(self) -> float:
        """A time limit that struck during the wait would drop the job, and not requeue it."""
        task = self._task
        limits = [*(task.request.timelimit or ()), task.soft_time_limit, task.time_limit]
        limits += task.app.conf.get(_WORKER_LIMITS, ())
        limit: float = min([each for each in limits if each], default=inf)
        return max(self._started + limit / 2 - time.monotonic(), 0)

    def requeue_or_sleep(self, refusal: UserLockError, delay: float) -> None:
        # Not task.retry(), which spends the task's own budget and drops a job that it can't send.
        self.requeues += 1
        given = self._task.request.headers or {}
        headers = {name: each for name, each in given.items() if not _DEATH_HEADER.fullmatch(name)}
        arguments = {"args": (), "kwargs": self.rest()} if self.rest else {}
        again = self._task.signature_from_request(
            **arguments, countdown=delay, headers={**headers, _REQUEUES: self.requeues}
        )
        try:
            again.apply_async()
        except Exception:
            # The broker may be the very Redis that is down, and then this is the job's only copy.
            name = self._task.name
            log.warning("could not requeue %s, so its worker keeps it", name, exc_info=True)
            time.sleep(delay)
        else:
            raise Retry(exc=refusal, when=delay)  # type: ignore[arg-type]


def is_from_queue(task: Any) -> bool:
    return not (task.request.called_directly or task.request.is_eager)


def make_maps_resumable(app: Any, locked_kind: type) -> None:
    """Celery's own `map` and `starmap`, and so `chunks`, would end at the first refused item."""
    for name in ("celery.map", "celery.starmap"):
        mapper = app.tasks.get(name)
        if mapper is not None and not isinstance(mapper.run, _ResumableMap):
            mapper.run = _ResumableMap(mapper, locked_kind)


class _ResumableMap:
    """Requeues a refused item with those after it. The results so far travel with them."""

    def __init__(self, mapper: Any, locked_kind: type) -> None:
        self._mapper = mapper
        self._run = mapper.run
        self._locked_kind = locked_kind

    def __call__(self, task: Any, it: Any) -> Any:
        if not isinstance(self._mapper.app.tasks.get(task["task"]), self._locked_kind):
            return self._run(task, it)
        options = task.get("options") or {}
        items, results, position = [*it], [*options.get(_RESULTS, ())], 0
        job = Job(self._mapper, is_queued=is_from_queue(self._mapper))
        job.rest = lambda: {
            "task": {**task, "options": {**options, _RESULTS: results}},
            "it": items[position:],
        }
        outer = map_job.set(job)
        try:
            with Turn(is_new_request=job.is_queued):
                for item in items:
                    results += self._run(task, [item])
                    position, job.requeues = position + 1, 0
        except Exception as error:
            if not isinstance(error, Retry):
                message = (
                    f"{task['task']} failed at the item {items[position]!r}, "
                    f"and did not run for the items {items[position + 1 :]!r}"
                )
                log.error("%s", message)
                if isinstance(error, UserLockError):  # a result backend keeps only the arguments
                    error.args = (f"{error}; {message}",)
            raise
        finally:
            map_job.reset(outer)
        return results
