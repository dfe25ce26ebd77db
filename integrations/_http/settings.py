"""The arguments that every HTTP adapter takes."""

from wsgiref.types import WSGIEnvironment

from userlock import LockUsageError, User, UserLock

from .._checks import check_once


class Settings:
    def __init__(self, locks: UserLock, once: object, guest_cookie: object) -> None:
        is_name = isinstance(guest_cookie, str) and set(guest_cookie).isdisjoint("=; ")
        if guest_cookie is not None and not (is_name and guest_cookie):
            raise LockUsageError(f"guest_cookie must be the name of a cookie, not {guest_cookie!r}")
        self.locks = locks
        self.once = check_once(locks, once)
        self._is_header_only = once is True  # a `Once` may have a key of its own
        self._guest_cookie = guest_cookie

    def may_have_key(self, environ: WSGIEnvironment) -> bool:
        return "HTTP_IDEMPOTENCY_KEY" in environ if self._is_header_only else self.once is not None

    def guest_of(self, environ: WSGIEnvironment) -> User | None:
        """Whom a request without a user is locked as, if it has the cookie."""
        if self._guest_cookie is None:
            return None
        # Not http.cookies, which drops every cookie if one of them breaks its grammar.
        pairs = [each.strip().partition("=") for each in environ.get("HTTP_COOKIE", "").split(";")]
        value = next((each[2] for each in pairs if each[0] == self._guest_cookie), "").strip('"')
        return self.locks.guest(value) if value else None
