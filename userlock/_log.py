"""The logger, and a limit for faults that would otherwise be logged with every request."""

import logging
import sys
from math import inf
from typing import Any

from ._runtime import native
from ._runtime.clock import now


class Log(logging.LoggerAdapter[logging.Logger]):
    """Under gevent our threads leave their lines to the hub; `_runtime/application.py` says why."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if (hub := native.application_hub()) is None:
            self.logger.log(level, msg, *args, stacklevel=2, **options)
        else:
            error = sys.exception() if options.get("exc_info") else None
            native.spawn_in(hub, lambda: self.logger.log(level, msg, *args, exc_info=error))


log = Log(logging.getLogger("userlock"))

QUIET_SECONDS = 60.0

_last_logged: dict[str, float] = {}


def log_sparingly(
    message: str, *arguments: object, exc_info: bool = False, level: int = logging.ERROR
) -> None:
    """Log it, unless the same message was logged in the last minute."""
    if now() > _last_logged.get(message, -inf) + QUIET_SECONDS:
        _last_logged[message] = now()
        log.log(level, f"{message} (logged once a minute at most)", *arguments, exc_info=exc_info)
