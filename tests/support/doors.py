"""Every entry point that takes `once`, behind one call: `send(key, item, user)`.

A door runs `handler(item)` for that user. It returns the result as a client would get it, and
raises the error that the client's status stands for.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

import celery
import flask
import grpc
import werkzeug

from userlock import AnswerLost, KeyReused, LockUsageError, Once, locking
from userlock.integrations.celery import UserLockTask
from userlock.integrations.flask import FlaskUserLock
from userlock.integrations.grpc import UserLockInterceptor
from userlock.integrations.wsgi import UserLockMiddleware
from userlock.pipeline import LockBehavior, Pipeline

from . import PATIENCE


class HandlerFailed(Exception):
    """A 500."""


def once_with(key=None, payload=None, recover=None, wrap=None, **options):
    return Once(key, payload=payload, recover=recover and wrap(recover), **options)


@contextmanager
def guard(locks, handler, **options):
    def wrap(function):
        return lambda key, item, user: function(item)

    once = once_with("key", "item", wrap=wrap, **options)
    guarded = locks.guard(wrap(handler), user="user", once=once)
    yield lambda key, item="sword", user=1024: guarded(key, item, user)


@contextmanager
def pipeline(locks, handler, **options):
    @dataclass
    class Buy:
        key: object
        item: str
        user: int

    def wrap(function):
        return lambda command: function(command.item)

    once = once_with(lambda c: c.key, lambda c: c.item, wrap=wrap, **options)
    commands = Pipeline([LockBehavior(locks, user=lambda command: command.user)])
    commands.handler(Buy)(locking(once=once)(wrap(handler)))
    yield lambda key, item="sword", user=1024: commands.send(Buy(key, item, user))


@contextmanager
def celery_task(locks, handler, **options):
    def wrap(function):
        def buy(key, item, user):
            return function(item)

        return buy

    jobs = celery.Celery(broker="memory://", set_as_current=False, fixups=[])
    marked = locking(once=once_with("key", "item", wrap=wrap, **options))(wrap(handler))
    task = jobs.task(name="buy", base=UserLockTask, locks=locks, user="user", shared=False)(marked)
    jobs.finalize()  # as a worker does; threads that are first to use a task would race to build it
    yield lambda key, item="sword", user=1024: task.apply([key, item, user]).get()


@contextmanager
def grpc_server(interceptor, **methods):
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, interceptors=[interceptor])
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Shop", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()


@contextmanager
def grpc_method(locks, handler, **options):
    def wrap(function):
        return lambda request, context: function(request.decode())

    def user(request, context):
        return dict(context.invocation_metadata())["user"]

    def send(key, item="sword", user=1024):
        metadata = [("user", str(user)), *[("idempotency-key", str(key))] * (key is not None)]
        try:
            return json.loads(buy(item.encode(), metadata=metadata, timeout=PATIENCE))
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise (KeyReused if "different" in error.details() else LockUsageError) from error
            is_lost = error.code() is grpc.StatusCode.ALREADY_EXISTS
            raise (AnswerLost if is_lost else HandlerFailed) from error

    interceptor = UserLockInterceptor(locks, user=user, once=once_with(wrap=wrap, **options))
    method = grpc.unary_unary_rpc_method_handler(
        wrap(handler), response_serializer=lambda reply: json.dumps(reply).encode()
    )
    with grpc_server(interceptor, Buy=method) as port:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            buy = channel.unary_unary("/Shop/Buy")
            yield send


def over_http(app):
    def send(key, item="sword", user=1024):
        headers = {"User": user} | ({} if key is None else {"Idempotency-Key": key})
        response = werkzeug.Client(app).post("/", data=item, headers=headers, buffered=True)
        errors = {400: LockUsageError, 409: AnswerLost, 422: KeyReused, 500: HandlerFailed}
        if response.status_code in errors:
            assert response.status_code == 500 or response.mimetype == "application/problem+json"
            raise errors[response.status_code]
        return json.loads(response.data)

    return send


def flask_app(locks, view, once=True):
    app = flask.Flask(__name__)
    FlaskUserLock(locks, user=lambda: flask.request.headers.get("User"), once=once).init_app(app)
    app.add_url_rule("/", "buy", view, methods=["GET", "POST", "PUT"])
    return app


@contextmanager
def flask_view(locks, handler, **options):
    def wrap(function):
        return lambda: json.dumps(function(flask.request.get_data(as_text=True)))

    yield over_http(flask_app(locks, wrap(handler), once_with(wrap=wrap, **options)))


def wsgi_app(locks, app, once=True):
    return UserLockMiddleware(app, locks, user=lambda environ: environ.get("HTTP_USER"), once=once)


@contextmanager
def wsgi(locks, handler, **options):
    def wrap(function):
        respond = lambda request: werkzeug.Response(json.dumps(function(request.data.decode())))  # noqa: E731
        return werkzeug.Request.application(respond)

    yield over_http(wsgi_app(locks, wrap(handler), once_with(wrap=wrap, **options)))


def user_of_request(request):
    return request.headers.get("User")


@contextmanager
def django_app(view, **settings):
    from django.core.handlers.wsgi import WSGIHandler
    from django.test import override_settings
    from django.urls import path

    urls = ModuleType("urls")
    urls.urlpatterns = [path("", view)]
    with override_settings(ROOT_URLCONF=urls, **settings):
        yield WSGIHandler()


@contextmanager
def django_view(locks, handler, **options):
    from django.http import JsonResponse

    def wrap(function):
        return lambda request: JsonResponse(function(request.body.decode()), safe=False)

    with django_app(locking(once=once_with(wrap=wrap, **options))(wrap(handler))) as app:
        yield over_http(app)


@contextmanager
def rest_framework_view(locks, handler, **options):
    from rest_framework.decorators import api_view
    from rest_framework.response import Response

    def wrap(function):
        return lambda request: Response(function(request.stream.read().decode()))

    view = api_view(["POST"])(locking(once=once_with(wrap=wrap, **options))(wrap(handler)))
    with django_app(view) as app:
        yield over_http(app)


DOORS = {
    "sqlalchemy": [guard, pipeline, celery_task, grpc_method, flask_view, wsgi],
    "django": [guard, django_view, rest_framework_view],
}
