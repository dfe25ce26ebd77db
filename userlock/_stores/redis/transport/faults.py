"""Which of redis-py's errors are outages. Anything unknown is not, and so never fails open."""

import errno
import re
import ssl

from redis import exceptions

from ...._errors import LockUsageError
from ...base import StoreDown, StoreError, Unconfirmed
from .hooks import HookFailed
from .server import Server


class TurnedAway(exceptions.ConnectionError):
    """The server accepted the connection and hung up before we could ask why."""


class TooFewReplicas(exceptions.RedisError):
    """The primary has a write that its replicas did not confirm in time."""


_OUTAGES = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
    exceptions.ClusterDownError,
    TooFewReplicas,
)
# These have no class of their own, and Redis 6.2 wraps a script's errors in more text.
_OUTAGE_CODES = re.compile(r"(^|: +-?)(BUSY|MASTERDOWN|MISCONF|NOREPLICAS|OOM|READONLY) ")
# What a script is told under cluster-allow-reads-when-down.
_CLUSTER_IS_DOWN = "while the cluster is down"
# What Envoy and twemproxy answer in Redis's place when they can't reach it.
_PROXY_ERRORS = re.compile(
    r"no upstream host|upstream failure|Broken pipe|Host is down|No route to host|Timed out"
    r"|Network is unreachable|Connection (refused|reset by peer|timed out)"
)
_REFUSALS = (exceptions.AuthenticationError, exceptions.AuthorizationError)
_BROKEN_TLS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def is_outage(reply: object, server: Server) -> bool:
    if not isinstance(reply, exceptions.RedisError):
        return False
    return isinstance(fault_from(reply, server), StoreDown)


def is_from_proxy(reply: exceptions.RedisError) -> bool:
    return type(reply) is exceptions.ResponseError and bool(_PROXY_ERRORS.match(str(reply)))


def is_hang_up(error: exceptions.RedisError) -> bool:
    return "closed by server" in str(error) or isinstance(underlying(error), ConnectionResetError)


def needs_new_connection(reply: exceptions.RedisError, server: Server) -> bool:
    """Whether another connection may get a better reply, as the name may lead elsewhere by now."""
    if isinstance(reply, exceptions.MovedError):
        return not server.is_routed
    if isinstance(reply, exceptions.ConnectionError | exceptions.MasterDownError):
        return True
    return "read only replica" in str(reply)


def fault_from(error: exceptions.RedisError, server: Server) -> StoreError | LockUsageError:
    """The error to raise for `error`, with that as its cause."""
    # A server that doesn't know AUTH quotes the password back.
    text, quoted, _ = str(error).partition(", with args beginning with")
    if quoted:
        error.args = (text,)

    fault: StoreError | LockUsageError
    below = underlying(error)
    is_full = "max number of clients" in text or isinstance(error, TurnedAway)
    if isinstance(error, exceptions.MovedError) and not server.is_routed:
        fault = LockUsageError(
            f"{server.description} is a node of a cluster: give a RedisCluster client, "
            "or a URL that starts with redis+cluster://"
        )
    elif text.startswith("NOTIME"):
        fault = LockUsageError(
            f"{server.description} refuses TIME in scripts, and the lock needs the server's "
            f"clock; allow it, or use a server that does: {text.removeprefix('NOTIME ')}"
        )
    elif isinstance(error, HookFailed):
        fault = LockUsageError(f"could not log in to {server.description}: {text}")
    elif is_full or getattr(below, "errno", None) in _OUT_OF_SOCKETS:
        fault = StoreError(f"no connection to {server.description} is to be had: {text}")
    elif isinstance(error, exceptions.AskError | exceptions.TryAgainError):
        fault = StoreError(f"{server.description} is handing this key's slot to another node")
    elif _says_down(error) and not _is_bad_set_up(below, server):
        kind = Unconfirmed if isinstance(error, TooFewReplicas) else StoreDown
        fault = kind(f"{server.description} is unavailable: {text}")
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
    return below


def detach(error: BaseException, being_handled: BaseException | None) -> None:
    """Cut off `error`'s chain where the caller's own begins, lest that be taken for a cause."""
    while error.__context__ is not None and error.__context__ is not being_handled:
        error = error.__context__
    error.__context__ = None


def callers_own_error(error: Exception, *, timeout_passed: bool) -> OSError | None:
    """What redis-py took for a socket's error, as from `gevent.Timeout(1, TimeoutError)`."""
    below = None if isinstance(error, HookFailed) else underlying(error)
    if not isinstance(below, OSError) or below.errno or type(below) in (OSError, ssl.SSLError):
        return None
    from_socket = timeout_passed and type(below) is TimeoutError and "timed out" in str(below)
    return None if from_socket else below


def _says_down(error: exceptions.RedisError) -> bool:
    if isinstance(error, _REFUSALS):
        return False
    has_code = bool(_OUTAGE_CODES.search(str(error))) or _CLUSTER_IS_DOWN in str(error)
    return isinstance(error, _OUTAGES) or has_code or is_from_proxy(error)


def _is_bad_set_up(below: BaseException | None, server: Server) -> bool:
    """redis-py reports all of these as a ConnectionError."""
    if isinstance(below, ssl.SSLError):
        return not isinstance(below, _BROKEN_TLS)
    if isinstance(below, FileNotFoundError):
        return not server.is_unix  # a certificate's file; a missing socket is a stopped server
    return getattr(below, "errno", None) in (errno.EACCES, errno.EISDIR)
