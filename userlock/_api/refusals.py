"""Answers a refused request through the application's `on_refusal`."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from .._errors import LockBusy, LockUnavailable
from .._log import log_sparingly

T = TypeVar("T")


def answer_refusal(refusal: LockBusy | LockUnavailable, on_refusal: Callable[[Any], T]) -> T:
    is_answered = True
    try:
        return on_refusal(refusal)
    except BaseException as error:
        is_answered = error is not refusal  # one that is raised again is the caller's to log
        raise
    finally:
        if is_answered:
            message = f"a request was refused with {type(refusal).__name__}: %r of %r: %s"
            about = (refusal.label, str(refusal.user), refusal)
            log_sparingly(message, *about, level=logging.WARNING)
