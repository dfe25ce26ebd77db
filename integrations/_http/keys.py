"""The `Idempotency-Key` header."""

import re

from userlock.adapter import BadKey

# A server joins repeated headers with a comma, so a bare key may have none.
_KEY = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"|([ !#-+\--~]+)')


def idempotency_key(header: str | None) -> str | None:
    """Return the key in the value of an `Idempotency-Key` header, or None if there is no header.

    The value is printable ASCII, with or without double quotes. Any other raises `BadKey`.
    """
    if header is None:
        return None
    if len(header) > 1024 or not (match := _KEY.fullmatch(header.strip(" \t"))):
        raise BadKey("the Idempotency-Key header is malformed")
    return match[2] or re.sub(r"\\(.)", r"\1", match[1])
