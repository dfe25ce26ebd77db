"""URLs of one server, and of several. No message quotes one: it could show the password."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import redis

from ...._errors import LockUsageError

SENTINEL_PORT = 26379

_SEVERAL = re.compile(
    r"(?P<scheme>rediss?|valkeys?)\+(?P<kind>sentinel|cluster|quorum)://(?P<login>[^/?#]*@)?"
    r"(?P<hosts>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)",
    re.IGNORECASE | re.DOTALL,
)


class Several(NamedTuple):
    """A URL such as redis+sentinel://a,b/name, taken apart."""

    kind: str
    urls: list[str]  # one for each host, with the login, db and options of all
    service: str


def several_in(url: str) -> Several | None:
    if not (match := _SEVERAL.fullmatch(url)):
        return None
    kind, path, service = match["kind"].lower(), match["path"], ""
    if re.search("@.*,.*@", match["login"] or ""):
        raise LockUsageError("the login comes once, before the first host, and serves for all")
    hosts = [host.strip() for host in match["hosts"].split(",")]
    if kind == "sentinel":
        service, _, db = path.removeprefix("/").partition("/")
        if not service:
            raise LockUsageError("a Sentinel URL names its service: redis+sentinel://host/service")
        if "@" in service:
            raise _malformed()
        hosts = [each if re.search(r":\d+$", each) else f"{each}:{SENTINEL_PORT}" for each in hosts]
        path = f"/{db}"
    start = f"{match['scheme']}://{match['login'] or ''}"
    return Several(kind, [start + host + path + match["query"] for host in hosts], unquote(service))


def pool_from(url: str) -> redis.ConnectionPool:
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower().replace("valkey", "redis")
    if scheme not in ("redis", "rediss", "unix") or not rest:
        raise LockUsageError(
            "the URL must be redis://host:port/db, rediss://host:port/db, unix://path or "
            "memory://, or start with redis+sentinel://, redis+cluster:// or redis+quorum://; "
            "valkey may stand for redis"
        )
    try:
        parts = urlsplit(url)
        # redis-py would read a path that is no number as db 0, and no host as localhost.
        addressed = parts.hostname and re.fullmatch(r"(/\d*/?)?", parts.path)
        cut_password = parts.fragment or "@" in re.sub(r"password=[^&]*", "", parts.query)
        if (parts.path if scheme == "unix" else addressed) and not cut_password:
            return redis.ConnectionPool.from_url(f"{scheme}://{rest}")
    except (TypeError, ValueError, redis.RedisError):
        pass
    raise _malformed()


def _malformed() -> LockUsageError:
    return LockUsageError(
        "the Redis URL is malformed: check its host, port, db number and options, "
        "and percent-escape any '/', '?' or '#' in the password"
    )
