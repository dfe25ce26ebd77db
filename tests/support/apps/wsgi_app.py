from ledger import credit, endless, locks

from userlock.integrations.wsgi import UserLockMiddleware


def shop(environ, start_response):
    start_response("200 OK", [])
    if environ["PATH_INFO"] == "/stream":
        yield from endless()
    credit(environ["PATH_INFO"].lstrip("/"))
    yield b"ok"


app = UserLockMiddleware(
    shop, locks, user=lambda _: 1024, read_only=lambda environ: environ["PATH_INFO"] == "/unlocked"
)
