"""The Idempotency-Key header, in Flask, Django and WSGI alike."""

import gzip
import hashlib
import io
import tracemalloc
import zlib
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import flask
import pytest
import werkzeug

from tests.support import doors
from userlock import LockUsageError, Once, UserLock, locking
from userlock.integrations._http import fingerprint

pytestmark = pytest.mark.parametrize(
    ("set_up", "framework", "server_kind"),
    [
        ("sqlite", "sqlalchemy", "flask"),
        ("sqlite", "sqlalchemy", "wsgi"),
        ("sqlite", "django", "django"),
    ],
)
KEY = {"User": "1024", "Idempotency-Key": "k"}


class Reply(NamedTuple):
    body: object = b"ok"
    status: int = 200
    headers: tuple = ()


@pytest.fixture
def serve(open_bank, server_kind):
    """`view(read)` gives a Reply. `early` reads the form before the lock, as a CSRF check does."""
    is_django = server_kind == "django"
    bank = open_bank(**{"user": doors.user_of_request, "once": True} if is_django else {})

    def serve(view, *, early=False, own=None):
        marked = locking(once=own) if own else lambda handler: handler
        if is_django:
            from django.http import HttpResponse, StreamingHttpResponse

            def django_view(request):
                body, status, headers = view(request.read)
                kind = HttpResponse if isinstance(body, bytes) else StreamingHttpResponse
                response = kind(body, status=status, headers=dict(headers))
                response.set_cookie("first", "1")
                return response

            middleware = [f"{__name__}.{name}" for name in ["set_a_cookie", *["read_form"] * early]]
            middleware.append("userlock.integrations.django.UserLockMiddleware")
            app = stack.enter_context(doors.django_app(marked(django_view), MIDDLEWARE=middleware))
        elif server_kind == "flask":
            app = doors.flask_app(bank.locks, marked(lambda: respond(view, flask.request)))
            app.before_request(lambda: (early and flask.request.form and None) or None)
            app.after_request(lambda response: response.set_cookie("every", "1") or response)
        else:
            inner = werkzeug.Request.application(lambda request: respond(view, request))
            app = doors.wsgi_app(bank.locks, marked(inner))
        client = werkzeug.Client(app, use_cookies=False)
        return lambda method="POST", path="/", headers=KEY, **more: client.open(
            path, method=method, headers=headers, buffered=True, **more
        )

    with ExitStack() as stack:
        serve.bank = bank
        yield serve


def respond(view, request):
    body, status, headers = view(request.stream.read)
    response = flask.Response(body, status, list(headers))
    response.set_cookie("first", "1")
    return response


def set_a_cookie(get_response):
    def middleware(request):
        (response := get_response(request)).set_cookie("every", "1")
        return response

    return middleware


def read_form(get_response):
    return lambda request: (request.POST and None) or get_response(request)


def counting(reply=None, write=lambda: None):
    def view(read):
        view.calls += 1
        write()
        return reply or Reply(b"%d" % view.calls)

    view.calls = 0
    return view


def test_a_replay_is_the_same_response_without_a_cookie(serve, server_kind):
    headers = [("Content-Encoding", "gzip"), ("Content-Type", "image/png"), ("Link", "<é>")]
    headers += [("Link", "<b>")] * (server_kind != "django")  # which keeps one of each
    send = serve(view := counting(Reply(gzip.compress(b"\x00\xff\n" * 9), 201, headers)))
    first, again = [send(headers={**KEY, "Accept-Encoding": "br, gzip"}) for _ in range(2)]
    assert (again.status, again.data, view.calls) == ("201 " + first.status[4:], first.data, 1)
    assert "Set-Cookie" in first.headers and "Idempotent-Replayed" not in first.headers
    kept = [each for each in first.headers if each[0] != "Set-Cookie"]
    assert list(again.headers) == [*kept, ("Idempotent-Replayed", "true")]


@pytest.mark.parametrize("has_committed", [False, True])
def test_which_statuses_are_kept(serve, has_committed):
    for status in (200, 302, 307, 308, 400, 401, 402, 403, 404, 408, 409, 422, 429, 500, 503):
        view = counting(Reply(status=status), serve.bank.credit if has_committed else bool)
        send, headers = serve(view), {**KEY, "Idempotency-Key": status}
        assert send(headers=headers).status_code == status
        again = send(headers=headers)
        outcome = (view.calls, again.status_code, "Idempotent-Replayed" in again.headers)
        if status >= 500 and has_committed:
            assert outcome == (1, 409, False)
        elif status in (307, 308, 401, 403, 408, 409, 429, 500, 503) and not has_committed:
            assert outcome == (2, status, False)
        else:
            assert outcome == (1, status, True)


def test_a_stream_is_not_kept_and_its_writes_commit_once(serve):
    send = serve(lambda read: Reply(serve.bank.credit() or b"late" for _ in "1"))
    assert (send().data, send().status_code, serve.bank.gold()) == (b"late", 409, 1)


def test_the_key_may_be_quoted_and_counts_on_unsafe_methods_alone(serve):
    send = serve(counting())
    keys = ['"a\\\\b c"', " a\\b c ", '"a,\\"b"', '"a,\\"b"']
    assert [send("PUT", headers={**KEY, "Idempotency-Key": k}).text for k in keys] == [*"1122"]
    assert [send("GET", headers={**KEY, "Idempotency-Key": '"'}).text for _ in "12"] == [*"34"]


def test_a_malformed_key_is_a_400(serve):
    send = serve(view := counting())
    for keys in ([""], ['""'], ['"a'], ['a"'], ["é"], ["a\tb"], ["k" * 256], ["k" * 9999], [*"ab"]):
        response = send(headers=[("User", "1024"), *[("Idempotency-Key", key) for key in keys]])
        assert (response.status_code, response.json["status"], view.calls) == (400, 400, 0)


def test_nobody_else_gets_a_users_answer(serve):
    send = serve(counting())
    anonymous, other = {"Idempotency-Key": "k"}, {**KEY, "User": "2048"}
    assert [send(headers=h).text for h in (KEY, anonymous, anonymous, other, KEY)] == [*"12341"]


def test_the_payload_is_the_method_path_query_and_body(serve):
    send = serve(counting())
    assert send(path="/?a", data="b").text == send(path="/?a", data="b").text == "1"
    for other in ({"method": "PUT"}, {"path": "/?c"}, {"data": "c"}, {"data": ""}):
        assert send(**{"path": "/?a", "data": "b", **other}).status_code == 422


@pytest.mark.parametrize("early", [False, True])
def test_a_multipart_form_matches_whatever_its_boundary(serve, early, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHUNK", 7)
    send = serve(counting(), early=early)

    def post(item="sword", content=b"\x00--" * 50):
        return send(data={"item": item, "photo": (io.BytesIO(content), "photo.png")})

    first, again = post(), post()
    assert first.request.content_type != again.request.content_type
    assert (first.text, again.text) == ("1", "1")
    assert (post(item="shield").status_code, post(content=b"other").status_code) == (422, 422)


class Zeros(io.RawIOBase):
    def __init__(self, size):
        self.left = size

    def readinto(self, buffer):
        count = min(len(buffer), self.left)
        buffer[:count], self.left = bytes(count), self.left - count
        return count


def body_of(size, claimed=None):
    environ = {"wsgi.input": Zeros(size), "CONTENT_LENGTH": str(claimed or size)}
    return {"environ_overrides": environ, "content_type": "application/octet-stream"}


def test_a_body_of_100_mb_takes_little_memory_and_reaches_the_view(serve):
    def view(read):
        digest = hashlib.sha256()
        while chunk := read(2**16):
            digest.update(chunk)
        return Reply(digest.digest())

    send = serve(view)
    send(headers={**KEY, "Idempotency-Key": "imports"})
    tracemalloc.start()
    first, again = send(**body_of(10**8)), send(**body_of(10**8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.data == again.data == hashlib.sha256(bytes(10**8)).digest()
    assert ("Idempotent-Replayed" in again.headers, peak < 5 * 2**20) == (True, True)


def test_a_body_that_is_cut_short_does_not_use_up_its_key(serve):
    send = serve(counting())
    assert (send(**body_of(5, claimed=10)).status_code, send(**body_of(10)).text) == (400, "1")


def test_a_views_own_key_replaces_the_header(serve):
    keys = iter(["a", "a", "b", None, None])
    send = serve(counting(), own=Once(lambda *_: next(keys), required=True))
    responses = [send(), send(headers={"User": "1024"}), send(), send(), send("GET")]
    assert [each.status_code for each in responses] == [200, 200, 200, 400, 200]
    assert [each.text for each in responses[:3]] == [*"112"]


def test_a_once_without_a_key_sets_the_headers_options(serve):
    send = serve(counting(), own=Once(required=True, payload=lambda *_: "the same"))
    assert send(headers={"User": "1024"}).status_code == 400
    assert (send(data="a").text, send(data="b").text) == ("1", "1")
    assert send("PUT").status_code == 422


def test_flask_hooks_and_limits_work_as_without_a_key(serve):
    def view():
        if flask.request.args:
            flask.request.max_content_length = 2
        return flask.request.get_data() or flask.request.form["item"]

    app = doors.flask_app(serve.bank.locks, view)
    app.before_request(
        lambda: (flask.request.method == "PUT" and flask.request.data and None) or None
    )
    client = app.test_client()
    assert client.put("/", data={"item": "sword"}, headers=KEY).text == "sword"
    other = {**KEY, "Idempotency-Key": "other"}
    assert client.post("/?small", data="large", headers=other).status_code == 413


def test_each_problem_has_a_type_of_its_own(serve):
    send = serve(lambda read: Reply(iter([b"a stream"])))
    send()
    responses = [send(), send(data="other"), send(headers={**KEY, "Idempotency-Key": '"'})]
    assert [(each.status_code, each.json["type"]) for each in responses] == [
        (409, "urn:userlock:answer-lost"),
        (422, "urn:userlock:key-reused"),
        (400, "urn:userlock:bad-key"),
    ]


def test_a_stream_uses_up_its_key_only_if_it_ends_well(serve):
    def chunks():
        yield b"half"
        yield b"%d" % (1 // next(divisors))

    divisors, statuses = iter([1, 0, 1]), iter([500, 200, 200])
    send = serve(lambda read: Reply(chunks(), next(statuses)))
    assert send().status_code == 500
    with pytest.raises(ZeroDivisionError):
        send()
    assert (send().data, send().status_code) == (b"half1", 409)


def test_a_body_too_large_to_keep_uses_up_its_key(serve):
    send = serve(view := counting(Reply(bytes(2**20 + 1))))
    assert (len(send().data), send().status_code, view.calls) == (2**20 + 1, 409, 1)


@pytest.mark.parametrize("has_committed", [False, True])
def test_retry_if_gets_the_frameworks_response(serve, server_kind, has_committed):
    body_of = {"flask": lambda r: r.get_data(), "django": lambda r: r.content}
    is_error = lambda response: body_of.get(server_kind, lambda r: r.body)(response) == b"1"  # noqa: E731
    view = counting(write=serve.bank.credit if has_committed else bool)
    send = serve(view, own=Once(retry_if=is_error))
    assert [send().text for _ in range(3)] == ([*"111"] if has_committed else [*"122"])


def test_a_claim_outlasts_an_error_but_not_an_invitation_to_try_again(serve):
    for status, outcome in [(500, (409, 1)), (429, (429, 2)), (307, (307, 2)), (200, (200, 1))]:
        send = serve(view := counting(Reply(status=status)), own=Once(claim_first=True))
        headers = {**KEY, "Idempotency-Key": status}
        assert send(headers=headers).status_code == status
        assert (send(headers=headers).status_code, view.calls) == outcome


def test_without_a_payload_a_repeat_still_needs_the_method_and_path(serve):
    send = serve(counting(), own=Once(payload=False))
    assert [send(data=f"attempt={n}", path=f"/?{n}").text for n in (1, 2)] == [*"11"]
    assert send("PUT").status_code == 422


@pytest.mark.parametrize(
    ("coding", "encode"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("br", bytes)]
)
def test_a_replay_has_no_encoding_that_the_repeat_does_not_accept(serve, coding, encode):
    headers = [("Content-Encoding", coding), ("ETag", '"encoded"')]
    send = serve(view := counting(Reply(body := encode(b"sword"), 200, headers)))
    for accepted in (coding, "*", f"identity, {coding.upper()};q=0.5"):
        assert send(headers={**KEY, "Accept-Encoding": accepted}).data == body
    for accepted in ("", "zstd", f"*, {coding}; q=0.0"):
        again = send(headers={**KEY, "Accept-Encoding": accepted})
        if coding == "br":
            assert again.status_code == 409
        else:
            assert (again.data, again.content_length) == (b"sword", 5)
            assert {"Content-Encoding", "ETag"}.isdisjoint(again.headers.keys())
    assert view.calls == 1


def test_tiny_parts_cost_no_digest_each(serve, monkeypatch):
    def post(boundary, last=b"end"):
        data = b"--%b\r\n" % boundary * 500_000 + last
        return send(data=data, content_type=f"multipart/mixed; boundary={boundary.decode()}")

    digests, encoded = [], fingerprint._encoded
    monkeypatch.setattr(fingerprint, "_encoded", lambda *v: digests.append(1) or encoded(*v))
    send = serve(counting())
    assert post(b"a").text == "1" and len(digests) < 2 * fingerprint.MOST_PARTS
    assert (post(b"longer").text, post(b"a", b"other").status_code) == ("1", 422)


def test_odd_headers_and_payloads_are_no_500(serve, server_kind):
    send = serve(counting())
    odd = [
        "; boundary*0=a; boundary*=b",
        '; boundary="' + ";" * 9999,
        "; boundary=é",
        "; boundary=",
    ]
    for number, each in enumerate(odd[server_kind == "django" :]):  # it fails on the first itself
        headers = {**KEY, "Idempotency-Key": number}
        response = send(headers=headers, data=b"--", content_type=f"multipart/mixed{each}")
        assert response.status_code == 200
    deep = []
    for _ in range(100_000):
        deep = [deep]
    assert serve(counting(), own=Once(payload=lambda *_: deep))().status_code == 400


def test_the_digests_are_those_of_the_release_before(set_up, framework, server_kind):
    form = {"CONTENT_TYPE": 'multipart/form-data; boundary="b c"'}
    digests = [
        fingerprint.digest_of_bytes({"QUERY_STRING": "a=1"}, b'{"item": "sword"}'),
        fingerprint.digest_of_bytes(form, b"--b c\r\none\r\n--b c\r\ntwo\r\n--b c--"),
        fingerprint.digest_of_form(
            {}, [("item", ["sword"])], [("photo", "p.png", io.BytesIO(b"x"))]
        ),
    ]
    starts = ["79a0f756420f696e", "e415dff530e7d83e", "6ef17a83900af222"]
    assert [each.hex()[:16] for each in digests] == starts


def test_the_adapters_own_key_needs_no_header(open_bank, server_kind):
    once = Once(lambda *_: "k")
    with ExitStack() as stack:
        if server_kind == "django":
            from django.http import HttpResponse

            open_bank(user=doors.user_of_request, once=once)
            app = stack.enter_context(doors.django_app(lambda request: HttpResponse()))
        elif server_kind == "flask":
            app = doors.flask_app(open_bank().locks, lambda: "ok", once)
        else:
            app = doors.wsgi_app(open_bank().locks, werkzeug.Response(), once)
        post = partial(werkzeug.Client(app).post, headers={"User": "1024"}, buffered=True)
        assert [post(data=body).status_code for body in "aab"] == [200, 200, 422]


def test_once_needs_a_database(set_up, framework, server_kind):
    locks = UserLock("memory://")
    for once, words in [(True, "database"), ("true", "True, False or a Once")]:
        with pytest.raises(LockUsageError, match=words):
            (doors.flask_app if server_kind == "flask" else doors.wsgi_app)(locks, print, once)
