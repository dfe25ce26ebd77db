"""A request's body, whose digest can be asked for before, while or after the view reads it."""

import io
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

from userlock.adapter import BadKey

from . import fingerprint

IN_MEMORY = 2**20


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def __del__(self) -> None:
        self.close()  # it lives as long as the request, and nothing else closes it


class Body(io.IOBase):
    """Stands in for the stream `source`, and adds whatever is read from it to a digest.

    It stores nothing until `digest` is called, so a request without a user fills no disk.
    """

    def __init__(self, source: Any, environ: WSGIEnvironment, *, has_own_end: bool = False) -> None:
        self._length = 0
        with suppress(ValueError):
            self._length = max(int(environ.get("CONTENT_LENGTH") or 0), 0)
        # Reading a bare connection past the length would wait for its next request.
        has_own_end = has_own_end or bool(environ.get("wsgi.input_terminated"))
        self._end = sys.maxsize if has_own_end else self._length
        self._source = source
        self._size = 0  # of what has come from the source
        self._digest = fingerprint.BodyDigest(environ)
        self._unread: _Spool | None = None  # what `digest` has taken ahead of the view

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        if self._unread is not None:
            return self._unread.read(
                self._size if size is None or size < 0 else min(size, self._size)
            )
        if size is None or size < 0:
            return b"".join(iter(self._next_chunk, b""))
        return self._take(self._source.read, size)

    def readline(self, size: int | None = -1, /) -> bytes:
        limit = sys.maxsize if size is None or size < 0 else size
        if self._unread is not None:
            return self._unread.readline(min(limit, self._size))
        pieces = [self._take(self._source.readline, min(limit, fingerprint.CHUNK))]
        while pieces[-1] and not pieces[-1].endswith(b"\n") and (limit := limit - len(pieces[-1])):
            pieces.append(self._take(self._source.readline, min(limit, fingerprint.CHUNK)))
        return b"".join(pieces)

    def digest(self, check_size: Callable[[int], object] = bool) -> bytes:
        """Read the rest, and keep it for the view. `check_size` raises if the body is too large."""
        if self._unread is None:
            check_size(self._length)
            unread = _Spool(IN_MEMORY)
            while chunk := self._next_chunk_or_refuse():
                check_size(self._size)
                unread.write(chunk)
            unread.seek(0)
            self._unread = unread
        # Its answer must not be kept, or the whole request would be taken for another one.
        if self._size < self._length:
            raise BadKey("the request's body is shorter than its Content-Length")
        return self._digest.digest()

    def _next_chunk_or_refuse(self) -> bytes:
        try:
            return self._next_chunk()
        except OSError as error:  # the client has gone, or has sent a malformed chunk
            raise BadKey("the request's body could not be read to its end") from error

    def _next_chunk(self) -> bytes:
        return self._take(self._source.read, fingerprint.CHUNK)

    def _take(self, read: Callable[[int], bytes], size: int) -> bytes:
        size = min(size, self._end - self._size)
        chunk = read(size) if size else b""
        self._size += len(chunk)
        self._digest.update(chunk)
        return chunk
