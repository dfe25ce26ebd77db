"""Once for a Django view: reading its body, keeping its response, and rebuilding that."""

import io
from functools import partial
from typing import Any

from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from userlock.adapter import Run, Turn

from .. import _idempotency
from .._fingerprint import Fingerprint
from .._idempotency import Answer
from ._settings import configuration
from ._views import View, with_handler

_RUN = "_userlock_run"


def start(
    request: HttpRequest, turn: Turn, view: View, args: Any, kwargs: Any
) -> HttpResponseBase | None:
    """The response, unless the view is to run."""
    add_body = partial(_add_body, request)
    run, answer = _idempotency.start(turn, configuration().once, request.META, add_body)
    if answer is not None:
        return _response_from(answer)
    vars(request)[_RUN] = run
    if run is None or run.recover is None:
        return None
    recover = with_handler(view, request.method or "", run.recover)
    response: HttpResponseBase = BaseHandler().make_view_atomic(recover)(request, *args, **kwargs)
    return response


def keep(request: HttpRequest, response: HttpResponseBase) -> None:
    run: Run | None = vars(request).pop(_RUN, None)
    if run is not None:
        status, answer = f"{response.status_code} {response.reason_phrase}", None
        if isinstance(response, HttpResponse):
            answer = Answer(status, [*response.items()], response.content)
        _idempotency.keep(run, answer)


def _add_body(request: Any, fingerprint: Fingerprint) -> None:
    if hasattr(request, "_body"):
        fingerprint.add_body(io.BytesIO(request.body).read).close()
    elif request._read_started:  # as by the CSRF check, which has parsed a multipart form
        files = [(name, each.name, each) for name, some in request.FILES.lists() for each in some]
        fingerprint.add_form(request.POST.lists(), files)
    else:
        request._stream = fingerprint.add_body(request._stream.read)


def _response_from(answer: Answer) -> HttpResponse:
    response = HttpResponse(answer.body, status=answer.code, reason=answer.status[4:])
    del response["Content-Type"]
    for name, value in answer.headers:
        response[name] = value
    # Middleware further out may set a cookie on every response.
    vars(response)["set_cookie"] = lambda *_, **__: None
    return response
