"""The logger, for faults that would otherwise be logged with every request."""

import logging
from math import inf

from ._runtime.clock import now

log = logging.getLogger("userlock")

QUIET_SECONDS = 60.0

_last_logged: dict[str, float] = {}


def log_sparingly(
    message: str, *arguments: object, exc_info: bool = False, level: int = logging.ERROR
) -> None:
    """Log it, unless the same message was logged in the last minute."""
    if now() > _last_logged.get(message, -inf) + QUIET_SECONDS:
        _last_logged[message] = now()
        log.log(level, f"{message} (logged once a minute at most)", *arguments, exc_info=exc_info)
