"""`guest_cookie`: a request with no user is locked under the cookie that it has."""

from wsgiref.types import WSGIEnvironment

from userlock import LockUsageError, UserLike, UserLock


def check_cookie_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name and set(name).isdisjoint("=; ")):
        raise LockUsageError(f"guest_cookie must be the name of a cookie, not {name!r}")


def user_or_guest(
    user: UserLike | None, locks: UserLock, name: str | None, environ: WSGIEnvironment
) -> UserLike | None:
    if user is not None or name is None:
        return user
    # Not http.cookies, which drops every cookie if one of them breaks its grammar.
    pairs = [each.strip().partition("=") for each in environ.get("HTTP_COOKIE", "").split(";")]
    value = next((value for each, _, value in pairs if each == name), "").strip('"')
    return locks.guest(value) if value else None
