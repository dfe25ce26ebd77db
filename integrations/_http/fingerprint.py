"""The query and body of an HTTP request as one digest, in bounded memory and linear time.

The digests are in receipts that other releases read too, so their recipe must not change.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import partial
from typing import IO, Any
from wsgiref.types import WSGIEnvironment

CHUNK = 2**16
MOST_PARTS = 10_000  # of a form that get a digest each; all the rest share one

_BOUNDARY = re.compile(r';\s*boundary\s*=\s*"?([^";]{1,256})', re.IGNORECASE)
_BETWEEN_PARTS = bytes.fromhex("ff00c1f59e03d7b8")  # stands for any boundary


class BodyDigest:
    """A client chooses a new boundary each time, so a form counts by what is between them."""

    def __init__(self, environ: WSGIEnvironment) -> None:
        content_type = environ.get("CONTENT_TYPE", "")
        is_form = content_type.lstrip().lower().startswith("multipart/")
        boundary = _BOUNDARY.search(content_type) if is_form else None
        text = f"--{boundary[1].rstrip()}" if boundary else ""
        self._delimiter = text.encode("latin-1", "replace")
        self._whole = _starting_with_query(environ)
        self._part, self._parts = hashlib.sha256(), 0
        self._rest = b""  # may be the start of a delimiter, and so waits for the next chunk

    def update(self, chunk: bytes) -> None:
        *ended, rest = (self._rest + chunk).split(self._delimiter) if self._delimiter else [chunk]
        room = MOST_PARTS - self._parts
        for piece in ended[:room]:
            self._part.update(piece)
            self._whole.update(_encoded(self._part.hexdigest()))
            self._part, self._parts = hashlib.sha256(), self._parts + 1
        self._part.update(_BETWEEN_PARTS.join([*ended[room:], b""]))
        settled = max(len(rest) - len(self._delimiter), 0)
        self._part.update(rest[:settled])
        self._rest = rest[settled:]

    def digest(self) -> bytes:
        whole, part = self._whole.copy(), self._part.copy()
        part.update(self._rest)
        whole.update(_encoded(part.hexdigest()))
        return whole.digest()


def digest_of_bytes(environ: WSGIEnvironment, body: bytes) -> bytes:
    """For a body that the framework has in memory."""
    digest = BodyDigest(environ)
    for start in range(0, len(body), CHUNK):
        digest.update(body[start : start + CHUNK])
    return digest.digest()


def digest_of_form(
    environ: WSGIEnvironment,
    fields: Iterable[tuple[str, list[Any]]],
    files: Iterable[tuple[str, str, IO[bytes]]],
) -> bytes:
    """For a form that the framework has parsed already."""
    whole = _starting_with_query(environ)
    whole.update(_encoded(*fields))
    for name, filename, file in files:
        position, content = file.tell(), hashlib.sha256()
        file.seek(0)
        for chunk in iter(partial(file.read, CHUNK), b""):
            content.update(chunk)
        file.seek(position)
        whole.update(_encoded(name, filename, content.hexdigest()))
    return whole.digest()


def _starting_with_query(environ: WSGIEnvironment) -> "hashlib._Hash":
    return hashlib.sha256(_encoded(environ.get("QUERY_STRING", "")))


def _encoded(*values: object) -> bytes:
    return json.dumps(values).encode()
