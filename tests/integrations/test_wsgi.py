import json
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest

from tests.support import OTHER, USER, is_free
from tests.support.actors import Holder, Task, visit
from userlock import LockTimeout, LockUsageError, locking, read_only
from userlock.integrations.wsgi import UserLockMiddleware


class Call:
    """A request whose body is not read yet."""

    def __init__(self, app, **environ):
        environ = {"QUERY_STRING": "", "SCRIPT_NAME": "", "PATH_INFO": "/", **environ}
        setup_testing_defaults(environ)
        self.body = app(environ, self._start)

    def _start(self, status, headers):
        self.status, self.headers = status, dict(headers)

    def read(self):
        try:
            return b"".join(self.body)
        finally:
            getattr(self.body, "close", list)()


class Body:
    """Notes whether it owns the lock at each step."""

    def __init__(self, locks, chunks):
        self._locks, self._chunks, self.steps = locks, chunks, []

    def __iter__(self):
        for chunk in self._chunks:
            self.steps.append(("chunk", self._locks.require(USER).locked))
            yield chunk() if callable(chunk) else chunk

    def close(self):
        self.steps.append(("close", self._locks.require(USER).locked))


@pytest.fixture
def locks(url, connect):
    return connect(url, wait=0)


def wrap(locks, make_body, marker=lambda app: app, **settings):
    @marker
    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        return make_body()

    return UserLockMiddleware(
        app, locks, user=lambda environ: environ.get("user", USER), **settings
    )


@pytest.mark.parametrize("count", [0, 2])
def test_the_lock_covers_every_chunk_and_one_close(locks, count):
    body = Body(locks, [b"x"] * count)
    assert Call(validator(wrap(locks, lambda: body))).read() == b"x" * count
    assert body.steps == [("chunk", True)] * count + [("close", True)]
    assert is_free(locks)


@pytest.mark.parametrize("read", [0, 1])
@pytest.mark.parametrize("how", ["closed", "closed by another thread", "dropped"])
def test_a_body_that_is_cut_short(locks, read, how):
    body = Body(locks, [b"x", b"y"])
    call = Call(wrap(locks, lambda: body))
    for _ in range(read):
        next(call.body)
    assert not is_free(locks)
    if how == "closed":
        call.body.close()
    elif how == "dropped":
        del call.body
    else:
        Task(call.body.close).result()
    assert body.steps == [("chunk", True)] * read + [("close", True)]
    assert is_free(locks)


def test_an_error_in_the_app_the_body_or_its_close_releases(locks):
    def fail():
        raise ZeroDivisionError

    bad_close = Body(locks, [])
    bad_close.close = fail
    for make_body in (fail, lambda: Body(locks, [fail]), lambda: bad_close):
        with pytest.raises(ZeroDivisionError) as kept_alive:
            Call(wrap(locks, make_body)).read()
        assert is_free(locks), kept_alive


def test_the_next_request_on_the_thread_is_a_stranger(locks):
    app = wrap(locks, lambda: [b"ok"])
    unread = Call(app)
    assert locks.current() is None
    assert Call(app).status == "429 Too Many Requests"
    unread.read()
    assert Call(app).read() == b"ok"


def test_a_stream_can_release_early(locks):
    def stream():
        locks.current().release()
        yield b"first"
        yield b"second"

    call = Call(wrap(locks, stream))
    next(call.body)
    with Holder(locks) as next_request:
        assert call.read() == b"second"
        assert next_request.lease.locked and not is_free(locks)


def test_busy_and_unavailable_are_problem_documents(locks, own_server, connect):
    own_server.stop()
    with Holder(locks):
        for source, status in [(locks, 429), (connect(own_server.url), 503)]:
            app = validator(wrap(source, lambda: 1 / 0))
            call = Call(app)
            body = call.read()
            assert call.status.startswith(str(status))
            assert call.headers["Content-Type"] == "application/problem+json"
            assert int(call.headers["Retry-After"]) > 0
            assert int(call.headers["Content-Length"]) == len(body)
            assert json.loads(body)["status"] == status
            assert b"1024" not in body and b"127.0.0.1" not in body
            assert Call(app, REQUEST_METHOD="HEAD").read() == b""


def test_the_refusal_can_be_replaced(locks):
    def conflict(environ, start_response):
        start_response("409 Conflict", [])
        return []

    app = wrap(locks, list, on_refusal=lambda environ, error: environ.get("answer"))
    with Holder(locks):
        assert Call(app, answer=conflict).status == "409 Conflict"
        assert Call(app).status == "429 Too Many Requests"


def test_a_busy_error_from_inside_is_the_apps_own(locks):
    with Holder(locks, OTHER), pytest.raises(LockTimeout):
        Call(wrap(locks, lambda: visit(locks, OTHER)))


def test_anonymous_and_read_only_requests_pass_untouched(locks):
    body = [b"ok"]
    with Holder(locks):
        assert Call(wrap(locks, lambda: body), user=None).body is body
        assert Call(wrap(locks, lambda: body, read_only=lambda environ: True)).body is body
        assert Call(wrap(locks, lambda: body, marker=read_only)).body is body


def test_the_apps_marker_counts(locks):
    app = wrap(locks, list, marker=locking(also=lambda environ: [environ["to"]]))
    with Holder(locks, OTHER):
        assert Call(app, to=OTHER).status == "429 Too Many Requests"


def test_bad_arguments(locks):
    with pytest.raises(LockUsageError, match="locks must be a UserLock"):
        wrap("memory://", list)
    with pytest.raises(LockUsageError, match="read_only must be a blocking callable"):
        wrap(locks, list, read_only=True)


def test_a_refused_request_never_runs_whatever_its_refusal_returns(connect):
    locks, ran = connect("memory://", wait=0), []
    hooks = {"user": lambda _: USER, "on_refusal": lambda *_: lambda *_: None}
    with Holder(locks):
        assert UserLockMiddleware(lambda *call: ran.append(call), locks, **hooks)({}, print) == []
    assert ran == []


@pytest.mark.parametrize("starts_first", [False, True])
def test_an_app_that_is_a_generator_may_name_its_user(locks, starts_first):
    def app(environ, start_response):
        if starts_first:
            start_response("200 OK", [("Content-Type", "text/plain")])
        locks.lock_request(USER)
        if not starts_first:
            start_response("200 OK", [("Content-Type", "text/plain")])
        yield from Body(locks, [b"o", b"k"])

    locked = validator(UserLockMiddleware(app, locks, user=lambda environ: None))
    assert Call(locked).read() == b"ok" and is_free(locks)
    with Holder(locks):
        call = Call(locked)
        assert (call.status[:3], json.loads(call.read())["type"]) == ("429", "urn:userlock:busy")
