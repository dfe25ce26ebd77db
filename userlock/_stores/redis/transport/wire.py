"""Commands and replies as bytes. redis-py's own packing would cost a third of a hold."""

from functools import lru_cache
from typing import Any, NamedTuple

from redis import InvalidResponse, RedisError, exceptions
from redis.connection import DefaultParser

# redis-py 5 gives these their classes only on the connections of a RedisCluster.
_CLUSTER_ERRORS: dict[str, type[RedisError]] = {
    "ASK": exceptions.AskError,
    "MOVED": exceptions.MovedError,
    "TRYAGAIN": exceptions.TryAgainError,
    "CLUSTERDOWN": exceptions.ClusterDownError,
    "MASTERDOWN": exceptions.MasterDownError,
}
_parser: Any = DefaultParser


class Script(NamedTuple):
    source: bytes
    sha: bytes


def pack(*words: bytes | str | int) -> bytes:
    return b"".join(map(_packed, words))


@lru_cache(maxsize=1024)  # most words recur, and a release has those of its acquire
def _packed(word: bytes | str | int) -> bytes:
    text = word if isinstance(word, bytes) else str(word).encode()
    return b"$%d\r\n%b\r\n" % (len(text), text)


def command(*words: bytes | str | int) -> bytes:
    return b"*%d\r\n%b" % (len(words), pack(*words))


@lru_cache(maxsize=256)
def opening(script: Script, words: int, *, with_source: bool = False) -> bytes:
    """The start of a call with so many words after the script."""
    call = pack("EVAL", script.source) if with_source else pack("EVALSHA", script.sha)
    return b"*%d\r\n%b" % (words + 2, call)


def error_from(line: str) -> RedisError:
    code, _, text = line.partition(" ")
    kind = _CLUSTER_ERRORS.get(code)
    error: RedisError = kind(text) if kind else _parser.parse_error(line)
    return error


def parse(data: bytes) -> tuple[list[Any], bytes]:
    """The complete RESP2 replies in `data`, and the rest. An error reply is a `RedisError`."""
    replies, position = [], 0
    try:
        while position < len(data):
            reply, position = _reply_at(data, position)
            replies.append(reply)
    except EOFError:
        pass
    except ValueError:
        raise InvalidResponse(f"this is no reply of Redis: {data[position:][:40]!r}") from None
    return replies, data[position:]


def _reply_at(data: bytes, position: int) -> tuple[Any, int]:
    if (end := data.find(b"\r\n", position)) < 0:
        raise EOFError
    kind, line, position = data[position : position + 1], data[position + 1 : end], end + 2
    if kind == b":":
        return int(line), position
    if kind == b"+":
        return line, position
    if kind == b"-":
        return error_from(line.decode(errors="replace")), position
    if kind not in (b"$", b"*"):
        raise ValueError
    if (size := int(line)) < 0:
        return None, position
    if kind == b"$":
        if position + size + 2 > len(data):
            raise EOFError
        return data[position : position + size], position + size + 2
    items = []
    for _ in range(size):
        item, position = _reply_at(data, position)
        items.append(item)
    return items, position
