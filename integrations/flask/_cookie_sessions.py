"""Carries what a request has changed in Flask's cookie session over to the request's replay.

On a double click the browser drops the first response, and with it the new cookie. A session that
is kept on the server needs none of this.
"""

import hashlib
import json
from contextlib import suppress
from typing import Any

from flask.sessions import SecureCookieSession, session_json_serializer


def digests(session: Any) -> dict[str, str]:
    return {key: _digest(text) for key, text in _texts(session).items()}


def changes(session: Any, before: dict[str, str]) -> str:
    """For each changed key, the digest of its old value, and its new one. None means absent."""
    texts, after = _texts(session), digests(session)
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return (
        json.dumps([[key, before.get(key), texts.get(key)] for key in changed]) if changed else ""
    )


def apply(session: Any, changed: str) -> None:
    """A key that has another value by now is left alone, or a late retry would undo newer work."""
    if changed and isinstance(session, SecureCookieSession):
        now = digests(session)
        for key, before, text in json.loads(changed):
            if now.get(key) == before and text is None:
                del session[key]
            elif now.get(key) == before:
                session[key] = session_json_serializer.loads(text)


def _texts(session: Any) -> dict[str, str]:
    texts = {}
    for key, value in dict.items(session) if isinstance(session, SecureCookieSession) else ():
        with suppress(TypeError, ValueError):  # only the application's own serializer can store it
            texts[key] = session_json_serializer.dumps(value)
    return texts


def _digest(text: str) -> str:
    """The cookie's own serializer sorts keys, so a value's text may differ between requests."""
    return hashlib.sha256(json.dumps(json.loads(text), sort_keys=True).encode()).hexdigest()
