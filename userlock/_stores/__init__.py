"""Where locks are kept."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from .base import Store
from .memory import memory_store
from .redis.server import Server
from .redis.store import RedisStore

_MEMORY = "memory://"


class Backend(NamedTuple):
    """A store that is not open yet."""

    address: Hashable  # equal for backends that reach the same locks
    description: str  # safe to show
    open: Callable[[], Store]


def is_memory(url: str) -> bool:
    return url.strip().lower().startswith(_MEMORY)


def backend_for(target: object, timeout: float) -> Backend:
    if isinstance(target, str):
        target = target.strip()
        if is_memory(target):
            name = target[len(_MEMORY) :]
            return Backend(_MEMORY + name, _MEMORY + name, partial(memory_store, name))
    server = Server(target, timeout)
    return Backend(server.address, server.description, partial(RedisStore, server))
