"""Keys on gRPC's streams."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode
from sqlalchemy import create_engine, text

from tests.support import PATIENCE, USER, is_free, until
from userlock import Once
from userlock.integrations.grpc import UserLockInterceptor
from userlock.integrations.sqlalchemy import Database


@pytest.fixture
def engine(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE uploads (letters TEXT)"))
    yield engine
    engine.dispose()


@pytest.fixture
def locks(server, connect, engine):
    database = Database(engine)
    database.create_tables()
    return connect(server.url, database=database)


@pytest.fixture
def serve(locks):
    """Serves one method, and gives the client's end of it."""
    with ExitStack() as stack:

        def start(method, shape="stream_unary", once=True):
            handler = getattr(grpc, f"{shape}_rpc_method_handler")(method, StringValue.FromString)
            user = lambda request, context: request.value and USER  # noqa: E731
            server = grpc.server(
                stack.enter_context(ThreadPoolExecutor(2)),
                [grpc.method_handlers_generic_handler("Shop", {"Upload": handler})],
                interceptors=[UserLockInterceptor(locks, user=user, once=once)],
            )
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            stack.callback(lambda: server.stop(None).wait())
            channel = stack.enter_context(grpc.insecure_channel(address))
            return getattr(channel, shape)("/Shop/Upload", StringValue.SerializeToString)

        yield start


def keyed(key):
    return {"metadata": [("idempotency-key", str(key))], "timeout": PATIENCE}


def upload(call, letters, key="k"):
    sent = call.future((StringValue(value=each) for each in letters), **keyed(key))
    return sent.result().decode() if sent.code() is StatusCode.OK else sent.code()


def store(engine, messages):
    letters = "".join(each.value for each in messages)
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO uploads VALUES (:letters)"), {"letters": letters})
    return letters.encode()


def stored(engine):
    with engine.connect() as connection:
        return connection.scalars(text("SELECT letters FROM uploads")).all()


def test_a_repeat_must_have_the_same_messages(serve, engine):
    call = serve(lambda messages, context: store(engine, messages))
    assert [upload(call, "abc"), upload(call, "abc")] == ["abc", "abc"]
    for other in ("ab", "abcd", "abd", ["ab", "c"]):
        assert upload(call, other) is StatusCode.INVALID_ARGUMENT
    assert stored(engine) == ["abc"]


def test_only_what_the_method_read_is_compared(serve, engine):
    call = serve(lambda messages, context: store(engine, [next(messages)]))
    assert [upload(call, each) for each in ("ab", "ax", "x")] == [
        "a",
        "a",
        StatusCode.INVALID_ARGUMENT,
    ]


def test_a_payload_takes_the_place_of_the_messages(serve, engine):
    call = serve(lambda messages, context: store(engine, messages), once=Once(payload=False))
    assert [upload(call, "abc"), upload(call, "x")] == ["abc", "abc"]


def test_recover_gets_the_messages_that_were_compared(serve, engine):
    def fail_after_two(messages, context):
        store(engine, [next(messages), next(messages)])
        context.abort(StatusCode.INTERNAL, "failed")

    recover = lambda messages, context: "".join(each.value for each in messages).encode()  # noqa: E731
    call = serve(fail_after_two, once=Once(recover=recover))
    assert upload(call, "abc") is StatusCode.INTERNAL
    assert [upload(call, "abc"), upload(call, "abc")] == ["abc", "abc"]
    assert stored(engine) == ["ab"]


def test_the_retry_of_a_cut_upload_never_gets_the_parts_answer(serve, engine, locks):
    has_read, is_cut = threading.Semaphore(0), threading.Semaphore(0)

    def method(messages, context):
        first = next(messages)
        has_read.release()
        return store(engine, [first, *messages])

    def stalling():
        yield StringValue(value="a")
        is_cut.acquire(timeout=PATIENCE)

    call, answers = serve(method), []
    for key in range(30):
        cut = call.future(stalling(), **keyed(key))
        assert has_read.acquire(timeout=PATIENCE)
        cut.cancel()
        is_cut.release()
        until(lambda: is_free(locks))
        answers.append(upload(call, "abc", key))
        has_read.acquire(blocking=False)
    assert set(answers) <= {"abc", StatusCode.INVALID_ARGUMENT} and "abc" in answers
    assert answers.count(StatusCode.INVALID_ARGUMENT) == stored(engine).count("a")


def test_a_stream_that_ends_with_an_error_status_may_run_again(serve):
    statuses = iter([StatusCode.UNAVAILABLE, StatusCode.OK])

    def method(request, context):
        yield b"part"
        context.set_code(next(statuses))

    call = serve(method, "unary_stream")
    for expected in (StatusCode.UNAVAILABLE, StatusCode.OK, StatusCode.ALREADY_EXISTS):
        replies = call(StringValue(value="a"), **keyed("k"))
        with suppress(grpc.RpcError):
            list(replies)
        assert replies.code() is expected


def test_a_reply_that_says_try_again_is_not_replayed(serve):
    replies = iter([b"try again", b"bought", b"bought twice"])
    once = Once(retry_if=lambda reply: reply == b"try again")
    call = serve(lambda *_: next(replies), "unary_unary", once)
    answers = [call(StringValue(value="a"), **keyed("k")) for _ in range(3)]
    assert answers == [b"try again", b"bought", b"bought"]
