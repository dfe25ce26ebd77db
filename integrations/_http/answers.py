"""The response that is kept for a repeat: how it is stored, and made to suit the repeat."""

import json
import re
import zlib
from typing import NamedTuple
from wsgiref.types import WSGIEnvironment

from .problems import problem_for

MAX_BODY = 2**20
_MAX_DECODED = 64 * MAX_BODY
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # which tell zlib the format
_REPLAYED = ("Idempotent-Replayed", "true")
_IS_REFUSED = re.compile(r"q=0(\.0*)?")


class Answer(NamedTuple):
    """A whole response."""

    status: str  # as in "200 OK"
    headers: list[tuple[str, str]]
    body: bytes
    session: str = ""  # what the request has changed in a session that lives in a cookie

    @property
    def code(self) -> int:
        return int(self.status[:3])

    @property
    def is_replay(self) -> bool:
        return _REPLAYED in self.headers


def answer_for(error: Exception) -> Answer:
    status, headers, body = problem_for(error)
    return Answer(f"{status.value} {status.phrase}", [*headers.items()], body)


class Codec:
    """Stores a line of JSON and then the body. It loads an answer for the request `environ`."""

    def __init__(self, environ: WSGIEnvironment) -> None:
        self._accept_encoding: str = environ.get("HTTP_ACCEPT_ENCODING", "")

    def dumps(self, answer: Answer) -> bytes:
        head = [answer.status, _without(answer.headers, "set-cookie", "idempotent-replayed")]
        # The release 0.2 reads only a pair, and takes anything else for a lost answer.
        head += [answer.session] if answer.session else []
        return b"%b\n%b" % (json.dumps(head).encode(), answer.body)

    def loads(self, encoded: bytes) -> Answer:
        head, body = encoded.split(b"\n", 1)
        status, pairs, *session = json.loads(head)
        headers = [*map(tuple, pairs), _REPLAYED]
        named = ",".join([value for name, value in headers if name.lower() == "content-encoding"])
        codings = [each for each in re.findall(r"[^\s,]+", named.lower()) if each != "identity"]
        if body and not all(map(self._accepts, codings)):
            for coding in reversed(codings):
                body = _decoded(body, coding)
            headers = _without(headers, "content-encoding", "content-length", "etag")
            headers.append(("Content-Length", str(len(body))))
        return Answer(status, headers, body, *session)

    def _accepts(self, coding: str) -> bool:
        offers = self._accept_encoding.lower().replace(" ", "").split(",")
        weights = {name: weight for name, _, weight in [each.partition(";") for each in offers]}
        return not _IS_REFUSED.fullmatch(weights.get(coding, weights.get("*", "q=0")))


def _decoded(body: bytes, coding: str) -> bytes:
    """Its `ValueError` makes the answer count as lost."""
    if coding not in _WINDOW_BITS:
        raise ValueError(f"the repeat does not accept its encoding, {coding!r}")
    pieces, room = [], _MAX_DECODED
    while body:  # gzip may have several members
        decoder = zlib.decompressobj(_WINDOW_BITS[coding])
        try:
            pieces.append(decoder.decompress(body, max(room, 1)))
        except zlib.error as error:
            raise ValueError(f"its body is not valid {coding}") from error
        if not decoder.eof:
            raise ValueError(f"its body is cut short, or decodes to over {_MAX_DECODED:,} bytes")
        body, room = decoder.unused_data, room - len(pieces[-1])
    return b"".join(pieces)


def _without(headers: list[tuple[str, str]], *names: str) -> list[tuple[str, str]]:
    return [each for each in headers if each[0].lower() not in names]
