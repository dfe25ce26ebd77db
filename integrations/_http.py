"""How every HTTP adapter answers in a view's place: a problem document as in RFC 9457."""

import json
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

from userlock import LockBusy, LockUnavailable

METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")

Refusal: TypeAlias = LockBusy | LockUnavailable


class Problem(NamedTuple):
    status: HTTPStatus
    headers: dict[str, str]
    body: bytes


def problem_for(refusal: Refusal) -> Problem:
    # Never the error's own text, which names keys and servers.
    if isinstance(refusal, LockBusy):
        status, seconds = HTTPStatus.TOO_MANY_REQUESTS, 1
        detail = "Another request is in progress for this user. This one did not run; try again."
    else:
        status, seconds = HTTPStatus.SERVICE_UNAVAILABLE, 2
        detail = "The service is unavailable for now. This request did not run; try again."
    return problem(status, detail, {"Retry-After": str(seconds)})


def problem(status: HTTPStatus, detail: str, more_headers: dict[str, str] | None = None) -> Problem:
    members = {"type": "about:blank", "title": status.phrase, "status": status, "detail": detail}
    body = json.dumps(members).encode()
    headers = {
        "Content-Type": "application/problem+json",
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
        **(more_headers or {}),
    }
    return Problem(status, headers, body)
