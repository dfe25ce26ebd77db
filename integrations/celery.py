"""A Celery task that takes the same lock as its user's requests."""

import inspect
import random
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import celery

from userlock import LockUsageError, UserLock
from userlock.adapter import Rule, Turn

from ._celery_jobs import Job, is_from_queue, make_maps_resumable, map_job
from ._checks import check_arguments
from ._http import Refusal

__all__ = ["UserLockTask"]

_LONGEST_DELAY = 60.0

# A job that calls its own task directly sees the worker's request there too.
_running: ContextVar[tuple[object, ...]] = ContextVar("userlock.tasks", default=())
_wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class UserLockTask(celery.Task):  # type: ignore[type-arg]  # generic in its stubs only
    """A base class for Celery tasks that run under their user's lock.

    Set `locks` and `user` in a subclass, or in `@app.task(base=UserLockTask, ...)`. Without them, a
    call raises `LockUsageError`. If the user is busy or Redis is down, the job goes back to its
    queue without spending the task's own retries. So does an item of `chunks`, `map` or `starmap`,
    with the items after it. A direct or eager call raises the `LockBusy` or `LockUnavailable`.
    """

    locks: UserLock | None = None
    """The `UserLock` that the user's requests take too."""
    user: Any = None
    """The name of the parameter that has the user, or a function of the task's arguments."""
    max_requeues: int | str | None = 100
    """How often a refused job goes back to its queue before it fails. None sets no limit."""
    requeue_delay: float | str = 1.0
    """The seconds before a refused job is tried again.

    It doubles each time, up to a minute, and each delay is cut by up to half at random.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """Another base's `__call__` may come first and go straight to `run`, as Flask's does."""
        super().__init_subclass__(**options)
        inner: Any = cls.__call__
        if inner is not UserLockTask.__call__ and inner not in _wrappers:

            def call(self: UserLockTask, *args: Any, **kwargs: Any) -> Any:
                return self._call_locked(partial(inner, self), args, kwargs)

            _wrappers.add(call)
            cls.__call__ = call  # type: ignore[method-assign]

    @classmethod
    def bind(cls, app: Any) -> Any:
        """Celery calls this for each task, at the latest when the app has its built-in tasks."""
        if app.finalized:
            make_maps_resumable(app, UserLockTask)
        return super().bind(app)

    def __getattr__(self, name: str) -> Any:
        """Naming a base class drops the app's own, which in Django has `delay_on_commit`."""
        found: Any = (
            None if name.startswith("_") else inspect.getattr_static(self.app.Task, name, None)
        )
        if not hasattr(found, "__get__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return found.__get__(self, type(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_locked(super().__call__, args, kwargs)

    def _call_locked(
        self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.name.startswith("celery."):  # a built-in task, of an app whose `task_cls` this is
            return call(*args, **kwargs)
        is_message = is_from_queue(self) and self not in _running.get()
        job = map_job.get() or Job(self, is_queued=is_message)
        budget, first_delay = self._requeue_settings()

        def requeue(refusal: Refusal) -> None:
            if not job.is_queued or job.requeues >= budget:
                raise refusal
            delay = min(first_delay * 2 ** min(job.requeues, 32), max(_LONGEST_DELAY, first_delay))
            job.requeue_or_sleep(refusal, delay * random.uniform(0.5, 1))

        while True:
            with Turn(is_new_request=is_message) as turn:
                self._take(turn, args, kwargs, job.time_to_wait(), requeue)
                if turn.refused:  # and the broker is down too, so this worker tries again
                    continue
                outer, outer_map = _running.set((*_running.get(), self)), map_job.set(None)
                try:
                    return turn.call(partial(call, *args, **kwargs))
                finally:
                    map_job.reset(outer_map)
                    _running.reset(outer)

    def _take(
        self,
        turn: Turn,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        within: float,
        refuse: Callable[[Refusal], None],
    ) -> None:
        rule = Rule(self.name, type(self), self, self.run)
        user = self._user_source()
        if not isinstance(self.locks, UserLock) or user is None:
            raise LockUsageError(f"the task {self.name!r} needs locks= (a UserLock) and user=")
        if not isinstance(user, str):
            check_arguments(self.locks, user)
            user = partial(user, *args, **kwargs)
        turn.take(self.locks, rule, user, args, kwargs, within=within, on_refusal=refuse)

    def _user_source(self) -> Any:
        # Celery makes an option a class attribute, and Python would then bind a plain function.
        user = self.user
        is_bound = inspect.ismethod(user) and user.__self__ is self
        if is_bound and "self" not in inspect.signature(user.__func__).parameters:
            return user.__func__
        return user

    def _requeue_settings(self) -> tuple[float, float]:
        try:
            budget = float("inf") if self.max_requeues is None else int(self.max_requeues)
            if budget >= 0 and 0 < (delay := float(self.requeue_delay)) < float("inf"):
                return budget, delay
        except (TypeError, ValueError):
            pass
        raise LockUsageError(
            f"the task {self.name!r} needs a max_requeues of 0 or more (or None) and a "
            f"requeue_delay above 0 seconds, not {self.max_requeues!r} and {self.requeue_delay!r}"
        )
