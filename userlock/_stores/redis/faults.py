"""Which of redis-py's errors are outages. Anything unknown is not, and so never fails open."""

import errno
import re
import ssl

from redis import exceptions

from ..._errors import LockUsageError
from ..base import StoreDown, StoreError
from .server import Server

_OUTAGES = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
    exceptions.ClusterDownError,
    exceptions.TryAgainError,
)
# These have no class of their own, and Redis 6.2 wraps a script's errors in more text.
_OUTAGE_CODES = re.compile(r"(^|: +-?)(BUSY|MASTERDOWN|MISCONF|NOREPLICAS|OOM|READONLY) ")
_REFUSALS = (exceptions.AuthenticationError, exceptions.AuthorizationError)
_BROKEN_TLS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def fault_from(error: exceptions.RedisError, server: Server) -> StoreError | LockUsageError:
    """The error to raise for `error`, with that as its cause."""
    # A server that doesn't know AUTH quotes the password back.
    text, quoted, _ = str(error).partition(", with args beginning with")
    if quoted:
        error.args = (text,)

    fault: StoreError | LockUsageError
    below = underlying(error)
    if "max number of clients" in text or getattr(below, "errno", None) in _OUT_OF_SOCKETS:
        fault = StoreError(f"no connection to {server.description} is to be had: {text}")
    elif _is_outage(error) and not _is_bad_set_up(below, server):
        fault = StoreDown(f"{server.description} is unavailable: {text}")
    else:
        fault = LockUsageError(
            f"{server.description} refused the lock; check the address, password, TLS settings "
            f"and ACL: {type(error).__name__}: {text}"
        )
    fault.__cause__ = error
    return fault


def underlying(error: BaseException) -> BaseException | None:
    """The exception that redis-py wrapped in `error`."""
    below = error.__context__
    while isinstance(below, exceptions.RedisError):
        below = below.__context__
    # One that was merely being handled further up the stack was caught outside redis-py.
    if below is None or below.__traceback__ is None:
        return None
    caught_in = below.__traceback__.tb_frame.f_globals.get("__name__", "")
    return below if caught_in.startswith("redis.") else None


def _is_outage(error: exceptions.RedisError) -> bool:
    if isinstance(error, _REFUSALS):
        return False
    return isinstance(error, _OUTAGES) or bool(_OUTAGE_CODES.search(str(error)))


def _is_bad_set_up(below: BaseException | None, server: Server) -> bool:
    """redis-py reports all of these as a ConnectionError."""
    if isinstance(below, ssl.SSLError):
        return not isinstance(below, _BROKEN_TLS)
    if isinstance(below, FileNotFoundError):
        return not server.is_unix  # a certificate's file; a missing socket is a stopped server
    return getattr(below, "errno", None) in (errno.EACCES, errno.EISDIR)
