"""What the Flask, Django and WSGI adapters share. Start reading at `exchange.py`."""

from .answers import MAX_BODY, Answer
from .audit import METHODS, audit_lines
from .body import Body
from .exchange import Exchange
from .fingerprint import digest_of_bytes, digest_of_form
from .problems import Refusal
from .settings import Settings

__all__ = [
    "MAX_BODY",
    "METHODS",
    "Answer",
    "Body",
    "Exchange",
    "Refusal",
    "Settings",
    "audit_lines",
    "digest_of_bytes",
    "digest_of_form",
]
