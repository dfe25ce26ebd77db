"""Once over HTTP: the `Idempotency-Key` header, which answers are kept, and how they are sent."""

import json
import re
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from wsgiref.types import WSGIEnvironment

from userlock import AnswerLost, KeyReused, Once
from userlock.adapter import BadKey, Run, Transport, Turn

from ._fingerprint import Fingerprint
from ._http import problem

MAX_BODY = 2**20

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_TRY_AGAIN = (401, 403, 408, 409, 429)
# A server joins repeated headers with a comma, so a bare key may have none.
_KEY = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"|([ !#-+\--~]+)')
_PROBLEMS: dict[type, tuple[HTTPStatus, str]] = {
    AnswerLost: (
        HTTPStatus.CONFLICT,
        "A request with this key has taken effect, but its answer is not available.",
    ),
    KeyReused: (HTTPStatus.UNPROCESSABLE_ENTITY, "This key was used for a different request."),
}


class Answer(NamedTuple):
    """A whole response."""

    status: str  # as in "200 OK"
    headers: list[tuple[str, str]]
    body: bytes

    @property
    def code(self) -> int:
        return int(self.status[:3])


class _Codec:
    def dumps(self, answer: Answer) -> bytes:
        headers = [each for each in answer.headers if each[0].lower() != "set-cookie"]
        return b"%b\n%b" % (json.dumps([answer.status, headers]).encode(), answer.body)

    def loads(self, encoded: bytes) -> Answer:
        head, body = encoded.split(b"\n", 1)
        status, headers = json.loads(head)
        return Answer(status, [*map(tuple, headers), ("Idempotent-Replayed", "true")], body)


def start(
    turn: Turn, once: Once | None, environ: WSGIEnvironment, add_body: Callable[[Fingerprint], None]
) -> tuple[Run | None, Answer | None]:
    """The request's run if it has a key, and the answer to send if its view must not run."""

    def payload() -> bytes:
        add_body(fingerprint := Fingerprint(environ))
        return fingerprint.digest()

    is_safe = environ.get("REQUEST_METHOD") in _SAFE_METHODS
    target = "".join(
        [environ.get(each, "") for each in ("REQUEST_METHOD", "SCRIPT_NAME", "PATH_INFO")]
    )
    key = partial(_key_in, None if is_safe else environ.get("HTTP_IDEMPOTENCY_KEY"))
    try:
        run = turn.start_run(Transport(once, target, key, payload, _Codec(), is_safe))
    except (BadKey, AnswerLost, KeyReused) as error:
        bad_request = (HTTPStatus.BAD_REQUEST, f"{str(error)[0].upper()}{str(error)[1:]}.")
        status, headers, body = problem(*_PROBLEMS.get(type(error), bad_request))
        return None, Answer(f"{status.value} {status.phrase}", [*headers.items()], body)
    return run, run.answer if run else None


def keep(run: Run, answer: Answer | None) -> None:
    """`answer` is None if the response is a stream."""
    if answer is None:
        run.keep_nothing("it is a stream")
    elif answer.code >= 500:
        run.end()
    elif len(answer.body) > MAX_BODY:
        run.keep_nothing(f"its body has over {MAX_BODY:,} bytes")
    else:
        run.keep(answer, only_if_committed=answer.code in _TRY_AGAIN)


def _key_in(header: str | None) -> str | None:
    if header is None:
        return None
    if len(header) > 1024 or not (match := _KEY.fullmatch(header.strip(" \t"))):
        raise BadKey("the Idempotency-Key header is malformed")
    return match[2] or re.sub(r"\\(.)", r"\1", match[1])
