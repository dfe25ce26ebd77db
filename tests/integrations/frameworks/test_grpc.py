import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode
from sqlalchemy import create_engine

from tests.support import OTHER, PATIENCE, is_free, until, until_queued
from tests.support.actors import Holder, visit
from userlock import locking, read_only
from userlock.integrations.grpc import UserLockInterceptor

ME = StringValue(value="1024")


@pytest.fixture
def serve(locks):
    """Serves one method, and gives the client's end of it."""
    with ExitStack() as stack:

        def start(method, shape="unary_unary", locks=locks, **settings):
            settings.setdefault("user", lambda request, context: ("KR", request.value))
            handler = getattr(grpc, f"{shape}_rpc_method_handler")(method, StringValue.FromString)
            server = grpc.server(
                stack.enter_context(ThreadPoolExecutor(1)),
                [grpc.method_handlers_generic_handler("Shop", {"Buy": handler})],
                interceptors=[UserLockInterceptor(locks, **settings)],
            )
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            stack.callback(lambda: server.stop(None).wait())
            channel = stack.enter_context(grpc.insecure_channel(address))
            grpc.channel_ready_future(channel).result(PATIENCE)
            return getattr(channel, shape)("/Shop/Buy", StringValue.SerializeToString)

        yield start


def status_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        list(call())
    assert "1024" not in failure.value.details() and "Redis" not in failure.value.details()
    return failure.value.code()


def test_a_call_runs_under_the_lock(serve, locks):
    call = serve(
        lambda request, context: locks.inspect(locks.current().user).holders[0].label.encode()
    )
    assert call(ME) == b"/Shop/Buy"
    assert is_free(locks)


@pytest.mark.parametrize("shape", ["unary_stream", "stream_unary", "stream_stream"])
def test_streams(serve, locks, shape):
    def echo(request, context):
        for message in request if shape.startswith("stream") else [request] * 2:
            assert locks.current().locked
            yield message.value.encode()

    method = echo if shape.endswith("stream") else lambda *call: b"".join(echo(*call))
    result = serve(method, shape)(iter([ME, ME]) if shape.startswith("stream") else ME)
    assert (b"".join(result) if shape.endswith("stream") else result) == b"10241024"
    assert is_free(locks)


def test_a_stream_is_not_read_unless_the_user_is_in_it(serve, locks):
    greeted = threading.Event()

    def listen_first():
        greeted.wait(PATIENCE)
        yield ME

    call = serve(lambda *_: iter([b"hello"]), "stream_stream", user=lambda *_: OTHER)
    assert next(call(listen_first(), timeout=PATIENCE / 2)) == b"hello"
    greeted.set()
    call = serve(lambda *_: b"", "stream_unary")
    assert status_of(lambda: call(iter([]))) == StatusCode.INVALID_ARGUMENT


def test_a_stream_that_is_cancelled_releases(serve, locks):
    responses = serve(lambda *_: iter(lambda: b"more", None), "unary_stream")(ME)
    assert next(responses) and not is_free(locks)
    responses.cancel()
    until(lambda: is_free(locks))


def test_a_call_waits_for_what_the_last_call_on_its_thread_has_not_committed(serve, tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (item)")

    @locking(wait=0)
    def order(request, context):
        connection.exec_driver_sql("INSERT INTO orders VALUES ('sword')")
        return b"ordered"

    call = serve(order)
    with engine.connect() as connection:
        assert call(ME) == b"ordered"
        assert status_of(lambda: call(ME)) == StatusCode.RESOURCE_EXHAUSTED
        connection.commit()
        assert call(ME) == b"ordered"
    engine.dispose()


def test_the_wait_ends_with_the_deadline(serve, locks):
    call = serve(locking(wait=10 * PATIENCE)(lambda *_: b"ran"))
    with Holder(locks):
        waiting = call.future(ME, timeout=1)
        until_queued(locks)
        assert waiting.code() == StatusCode.DEADLINE_EXCEEDED
        until_queued(locks, 0)


def test_a_call_whose_client_has_gone_never_runs(serve, locks):
    runs, contexts = [], []

    def user(request, context):
        contexts.append(context)
        return ("KR", request.value)

    call = serve(locking(wait=PATIENCE)(lambda r, _: runs.append(r.value) or b""), user=user)
    with Holder(locks):
        waiting = call.future(ME)
        until_queued(locks)
        waiting.cancel()
        until(lambda: not contexts[0].is_active())
    call(StringValue(value="next"))  # the server has one thread, so this runs after it
    assert runs == ["next"] and is_free(locks)


@pytest.mark.parametrize("shape", ["unary_unary", "unary_stream"])
def test_statuses(serve, locks, shape, own_server, connect):
    def stream(request, context):
        yield visit(locks, OTHER)

    method = stream if shape == "unary_stream" else lambda *call: next(stream(*call))
    call = serve(method, shape)
    with Holder(locks):
        assert status_of(lambda: call(ME)) == StatusCode.RESOURCE_EXHAUSTED
    with Holder(locks, OTHER):
        assert status_of(lambda: call(ME)) == StatusCode.INTERNAL
    assert status_of(lambda: call(StringValue(value=""))) == StatusCode.INTERNAL
    own_server.stop()
    down = serve(method, shape, connect(own_server.url))
    assert status_of(lambda: down(ME)) == StatusCode.UNAVAILABLE


def test_the_handlers_abort_and_the_hooks_pass(serve, locks):
    call = serve(
        lambda request, context: context.abort(StatusCode.NOT_FOUND, "no such item"),
        on_refusal=lambda request, context, error: context.abort(StatusCode.ABORTED, "busy"),
    )
    assert status_of(lambda: call(ME)) == StatusCode.NOT_FOUND
    with Holder(locks):
        assert status_of(lambda: call(ME)) == StatusCode.ABORTED


def test_markers_on_the_servicer_and_its_methods(serve, locks):
    @read_only
    class Servicer:
        def look(self, request, context):
            return b"ran"

        @locking(also=lambda request, context: [OTHER])
        def gift(self, request, context):
            return b"ran"

    with Holder(locks):
        assert serve(Servicer().look)(ME) == b"ran"
    with Holder(locks, OTHER):
        assert status_of(lambda: serve(Servicer().gift)(ME)) == StatusCode.RESOURCE_EXHAUSTED


def test_a_non_blocking_method_is_refused_when_enforcing(serve, connect):
    def method(request, context, send):
        send(None)

    method.experimental_non_blocking = True
    assert status_of(lambda: serve(method, "unary_stream")(ME)) == StatusCode.INTERNAL
    assert list(serve(method, "unary_stream", connect("memory://", mode="observe"))(ME)) == []


def test_a_rule_marks_a_method_by_its_name(serve, locks):
    buy = serve(lambda request, context: b"ok", rules={"/Shop/B*": read_only})
    with Holder(locks):
        assert buy(ME) == b"ok"


def test_the_deadline_includes_a_new_primarys_grace(serve, own_server, connect):
    own_server.restart()
    locks = connect(own_server.url, grace=5 * PATIENCE)
    call = serve(
        lambda *_: b"ran", locks=locks, user=lambda request, _: OTHER if request.value else None
    )
    assert call.future(ME, timeout=0.5).code() == StatusCode.DEADLINE_EXCEEDED
    assert call(StringValue(), timeout=PATIENCE) == b"ran"  # so the server's one thread is free
