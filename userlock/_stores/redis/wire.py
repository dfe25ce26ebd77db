"""Commands as the bytes that Redis reads. redis-py's own packing would cost a third of a hold."""

from functools import lru_cache
from math import ceil

from ..base import Request
from .format import describe
from .lua import Script


def pack(*words: bytes | str | int) -> bytes:
    texts = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"".join([b"$%d\r\n%b\r\n" % (len(text), text) for text in texts])


def number(value: int) -> bytes:
    """`pack(value)`."""
    digits = b"%d" % value
    return b"$%d\r\n%b\r\n" % (len(digits), digits)


def opening(script: Script, words: int, *, with_source: bool = False) -> bytes:
    """The start of a call with so many words after the script."""
    call = pack("EVAL", script.source) if with_source else pack("EVALSHA", script.sha)
    return b"*%d\r\n%b" % (words + 2, call)


@lru_cache(maxsize=1024)  # for the keep-alives and the release that follow an acquire
def keys_and_entry(request: Request) -> bytes:
    """`pack(5, *keys_of(key, token), entry)` in one step."""
    key, token = request.key, request.token
    about = describe(request.scope, request.label, request.pid)
    size = len(key) if key.isascii() else len(key.encode())  # the rest is ASCII
    helper = f"${size + 8}\r\n{{{key}}}:"
    return (
        f"$1\r\n5\r\n${size}\r\n{key}\r\n{helper}queue\r\n{helper}alive\r\n{helper}fence\r\n"
        f"${size + 8 + len(token)}\r\n{{{key}}}:gone:{token}\r\n"
        f"${len(token) + 1 + len(about)}\r\n{token} {about}\r\n"
    ).encode()


def entry_of(request: Request) -> str:
    return f"{request.token} {describe(request.scope, request.label, request.pid)}"


@lru_cache(maxsize=256)
def terms(lease: float, place_ttl: float, max_waiters: int) -> bytes:
    return pack(milliseconds(lease), milliseconds(place_ttl), max_waiters)


def milliseconds(seconds: float) -> int:
    return ceil(seconds * 1000)
