"""The query and body of an HTTP request as one digest, read in bounded memory."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from email.message import Message
from functools import partial
from typing import IO, Any
from wsgiref.types import WSGIEnvironment

from userlock.adapter import BadKey

CHUNK = 2**16
IN_MEMORY = 2**20


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def __del__(self) -> None:
        self.close()  # it lives as long as the request, and nothing else closes it


class Fingerprint:
    def __init__(self, environ: WSGIEnvironment) -> None:
        self._environ = environ
        self._hash = hashlib.sha256()
        self._add(environ.get("QUERY_STRING", ""))

    def digest(self) -> bytes:
        return self._hash.digest()

    def add_body(self, read: Callable[[int], bytes]) -> IO[bytes]:
        """Read the body to its end, and return a copy for the view."""
        content_type = Message()
        content_type["Content-Type"] = self._environ.get("CONTENT_TYPE", "")
        # A client chooses a new boundary each time, so a form counts by what is between them.
        boundary = (
            content_type.get_boundary()
            if content_type.get_content_maintype() == "multipart"
            else None
        )
        delimiter = f"--{boundary}".encode("latin-1", "replace") if boundary else b""
        copy, part, rest = _Spool(IN_MEMORY), hashlib.sha256(), b""
        for chunk in iter(partial(read, CHUNK), b""):
            copy.write(chunk)
            *ended, rest = (rest + chunk).split(delimiter) if delimiter else [chunk]
            for piece in ended:
                part.update(piece)
                self._add(part.hexdigest())
                part = hashlib.sha256()
            # The last bytes may be the start of a delimiter, and wait for the next chunk.
            settled = max(len(rest) - len(delimiter), 0)
            part.update(rest[:settled])
            rest = rest[settled:]
        part.update(rest)
        self._add(part.hexdigest())
        # Its answer must not be kept, or the whole request would be taken for another one.
        if copy.tell() < content_length(self._environ):
            raise BadKey("the request's body is shorter than its Content-Length")
        copy.seek(0)
        return copy

    def add_form(
        self, fields: Iterable[tuple[str, list[Any]]], files: Iterable[tuple[str, str, IO[bytes]]]
    ) -> None:
        """For a body that the framework has parsed already, and so no longer has."""
        self._add(*fields)
        for name, filename, file in files:
            position, content = file.tell(), hashlib.sha256()
            file.seek(0)
            for chunk in iter(partial(file.read, CHUNK), b""):
                content.update(chunk)
            file.seek(position)
            self._add(name, filename, content.hexdigest())

    def _add(self, *values: object) -> None:
        self._hash.update(json.dumps(values).encode())


def content_length(environ: WSGIEnvironment) -> int:
    length = str(environ.get("CONTENT_LENGTH", ""))
    return int(length) if length.isascii() and length.isdigit() and len(length) < 20 else 0
