"""Who a lock is for, and the Redis key that stands for them."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias
from uuid import UUID

from ._errors import LockUsageError

Name: TypeAlias = str | int | UUID | Enum

MAX_NAME_LENGTH = 256
MAX_USERS = 100  # of one hold
MOST_USERS_READ = 10_000  # with repeats; an iterable may be endless
_TOO_LONG = 10**MAX_NAME_LENGTH
# A brace would move the helper keys to another cluster slot than the key's own.
_ID_ESCAPES = str.maketrans({"%": "%25", "{": "%7B", "}": "%7D"})


@dataclass(frozen=True, slots=True, init=False)
class User:
    """One person: an id within a region. Both are kept as text, so 1024 equals "1024".

    Each may be a str, an int, a UUID or an Enum, of 1 to 256 characters, and a region may not hold
    ":", "{" or "}". Anything else raises `LockUsageError`.
    """

    region: str
    """The shard, realm or tenant in which `id` is unique."""
    id: str
    """The user's id, as text."""

    def __init__(self, region: Name, id: Name) -> None:
        object.__setattr__(self, "region", region_text(region))
        object.__setattr__(self, "id", name_text(id, "a user's id"))

    def __str__(self) -> str:
        return f"{self.region}:{self.id}"


class Guest(User):
    """A visitor who is known by a cookie alone. Its id starts with `GUEST`."""

    __slots__ = ()


GUEST = "%guest-"  # a real user's key can't hold this, as there each "%" becomes "%25"

UserLike: TypeAlias = User | tuple[Name, Name] | Name
"""A `User`, a `(region, id)` tuple, or a bare id if the `UserLock` has a `region`."""


def quoted(value: object) -> str:
    """A wrong value, for an error's message. `repr` raises a ValueError on a huge number."""
    try:
        return f"{value!r:.200}"
    except ValueError:
        return f"a huge {type(value).__name__}"


def name_text(value: object, what: str) -> str:
    """The one spelling of a region, an id or a resource."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        text = str.__str__(value)  # a subclass may print as something other than it holds
    elif isinstance(value, UUID):
        text = str(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        # Spelling out a huge number takes seconds, and this one is just too long.
        text = int.__repr__(min(max(int(value), -_TOO_LONG), _TOO_LONG))
    else:
        found = "None" if value is None else type(value).__name__
        raise LockUsageError(f"{what} must be a str, an int, a UUID or an Enum, not {found}")
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise LockUsageError(f"{what} must have 1 to {MAX_NAME_LENGTH} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LockUsageError(f"{what} must be valid Unicode, and {text!r} is not") from None
    return text


def region_text(value: object) -> str:
    text = name_text(value, "a region")
    if ":" in text or "{" in text or "}" in text:
        raise LockUsageError(f"a region may not hold ':', '{{' or '}}', as {text!r} does")
    return text


def prefix_text(value: object) -> str:
    if not isinstance(value, str) or "{" in value or "}" in value:
        raise LockUsageError(f"prefix must be a str without '{{' or '}}', not {quoted(value)}")
    return name_text(value, "prefix")


def to_user(value: object, default_region: str | None) -> User:
    if isinstance(value, User):
        return value
    if isinstance(value, tuple) and len(value) == 2:
        return User(*value)
    if value is None:
        raise LockUsageError("a user is needed here, and None is not one")
    if not isinstance(value, Name):
        raise LockUsageError(
            f"a user must be a User, a (region, id) tuple or an id, not this {type(value).__name__}"
        )
    if default_region is None:
        id_text = name_text(value, "a user's id")
        raise LockUsageError(
            f"the id {id_text!r} has no region: pass (region, id), or give UserLock a region="
        )
    return User(default_region, value)


def guest_with(cookie: str, region: str | None) -> Guest:
    """The cookie may be a secret, so keys and logs get only a digest of it."""
    digest = hashlib.sha256(cookie.encode(errors="surrogatepass")).hexdigest()
    # This region sorts before those of real users, so a guest's login may wait for its user.
    return Guest(region or "0-guest", GUEST + digest[:32])


def key_of(prefix: str, user: User) -> str:
    id_text = user.id if isinstance(user, Guest) else user.id.translate(_ID_ESCAPES)
    return f"{prefix}:{user.region}:{id_text}"


def keys_to_take(key: str, user: User) -> list[str]:
    """The keys of a user's lock. The first is the one under which all its spellings queue.

    A database finds the same row for "022" as for 22, so "022" also takes the key of 22.
    It keeps its own key too, which other services know it by.
    """
    text = user.id
    if len(text) < 32 and text.isascii() and text.isdigit() and text[0] != "0":
        return [key]  # a number in its plain spelling
    spellings = []
    with suppress(ValueError):
        spellings.append(str(int(text)))
    for long in [each for each in (*spellings, text) if len(each) >= 32]:
        with suppress(ValueError):
            spellings.append(str(UUID(long)))
    start = key.removesuffix(text.translate(_ID_ESCAPES))
    return [*dict.fromkeys([*[start + each for each in spellings], key])]


def by_key(given: Iterable[object], prefix: str, default_region: str | None) -> dict[str, User]:
    """The users of one hold. It reads no further than the limits."""
    users: dict[str, User] = {}
    for count, each in enumerate(given):
        user = to_user(each, default_region)
        users[key_of(prefix, user)] = user
        if len(users) > MAX_USERS or count >= MOST_USERS_READ:
            raise LockUsageError(
                f"one hold takes at most {MAX_USERS} users, from a list of at most "
                f"{MOST_USERS_READ:,} entries, and this has more"
            )
    return users
