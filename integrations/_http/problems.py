"""The HTTP answer to each error that stops a request before its view (RFC 9457)."""

import json
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

from userlock import AnswerLost, KeyReused, LockBusy, LockUnavailable, LockUsageError
from userlock.adapter import BadKey

Refusal: TypeAlias = LockBusy | LockUnavailable


class Problem(NamedTuple):
    """A whole response, whose body is a JSON problem document."""

    status: HTTPStatus
    """The status, which is also an int."""
    headers: dict[str, str]
    """The headers, among them `Content-Type`, and `Retry-After` if trying again can help."""
    body: bytes
    """The document, with the members `type`, `title`, `status` and `detail`."""


class _Kind(NamedTuple):
    name: str
    status: HTTPStatus
    detail: str = ""  # never a refusal's own text, which names keys and servers
    retry_after: int = 0


_KINDS: dict[type[Exception], _Kind] = {
    LockBusy: _Kind(
        "busy",
        HTTPStatus.TOO_MANY_REQUESTS,
        "Another request is in progress for this user. This one did not run; try again.",
        retry_after=1,
    ),
    LockUnavailable: _Kind(
        "unavailable",
        HTTPStatus.SERVICE_UNAVAILABLE,
        "The service is unavailable for now. This request did not run; try again.",
        retry_after=2,
    ),
    BadKey: _Kind("bad-key", HTTPStatus.BAD_REQUEST),
    AnswerLost: _Kind(
        "answer-lost",
        HTTPStatus.CONFLICT,
        "A request with this key has taken effect, but its answer is not available.",
    ),
    KeyReused: _Kind(
        "key-reused", HTTPStatus.UNPROCESSABLE_ENTITY, "This key was used for a different request."
    ),
}

ERRORS = tuple(_KINDS)
"""The errors that `problem_for` takes, for registering a framework's error handlers."""


def problem_for(error: Exception) -> Problem:
    """Return the response that the HTTP adapters send for one of `ERRORS`.

    Those are `LockBusy` (429), `LockUnavailable` (503), `BadKey` (400), `AnswerLost` (409) and
    `KeyReused` (422). Any other error raises `LockUsageError`.
    """
    kind = next((each for base, each in _KINDS.items() if isinstance(error, base)), None)
    if kind is None:
        raise LockUsageError(f"a {type(error).__name__} has no problem document") from error
    members = {
        "type": f"urn:userlock:{kind.name}",
        "title": kind.status.phrase,
        "status": kind.status,
        "detail": kind.detail or f"{str(error)[:1].upper()}{str(error)[1:]}.",
    }
    body = json.dumps(members).encode()
    headers = {
        "Content-Type": "application/problem+json",
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
    }
    if kind.retry_after:
        headers["Retry-After"] = str(kind.retry_after)
    return Problem(kind.status, headers, body)
