"""What the HTTP adapters share: their problem documents (RFC 9457), and their audits' lines."""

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


def audit_lines(route: str, kinds: dict[str, str]) -> list[tuple[str, str]]:
    """`kinds` says how each method is locked, and under "*" how any other is.

    A method gets no line if the reader can infer it: HEAD from GET, and any method from "*".
    """
    inferred = dict.fromkeys(METHODS, kinds.get("*")) | {"HEAD": kinds.get("GET")}
    return [(f"{m} {route}", kind) for m, kind in kinds.items() if kind != inferred.get(m)]
