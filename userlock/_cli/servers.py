"""Plain commands to one server, for the verbs that need more than the lock's scripts."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from redis import RedisError, ResponseError
from redis.exceptions import MovedError

from .._stores.redis.transport.connection import Connection
from .._stores.redis.transport.faults import fault_from
from .._stores.redis.transport.greeting import Greet, Primary, Question
from .._stores.redis.transport.server import Server
from .._stores.redis.transport.wire import error_from


@contextmanager
def connection_to(server: Server) -> Iterator[Any]:
    try:
        with closing(Connection(server)) as ours:
            connection = ours.connected()
            if not server.is_routed and _is_one_of_several_shards(server, connection):
                raise MovedError(f"0 {server.endpoint}")
            yield connection
    except RedisError as error:
        raise fault_from(error, server) from error


def _is_one_of_several_shards(server: Server, connection: Any) -> bool:
    """Such a node would answer for its own keys alone."""
    if server.hangs_up_on_info:
        return False
    if b"cluster_enabled:1" not in ask_if_allowed(connection, "INFO", "cluster"):
        return False
    return b"cluster_size:1\r" not in ask_if_allowed(connection, "CLUSTER", "INFO")


def primary_on(connection: Any, greet: Greet) -> Primary:
    """Greet the server as a lock's own connection does, which starts its grace if it is new."""
    step: Question | Primary = greet()
    while isinstance(step, Question):
        connection.send_packed_command([step.command])
        try:
            reply = connection.read_response()
        except ResponseError as error:
            reply = error_from(str(error)) if type(error) is ResponseError else error
        step = step.then(reply)
    return step


def ask(connection: Any, *command: object) -> Any:
    connection.send_command(*command)
    return connection.read_response()


def ask_if_allowed(connection: Any, *command: object) -> Any:
    try:
        return ask(connection, *command)
    except ResponseError:
        return b""
