"""The lock around every view of a Flask application or blueprint."""

from ._extension import FlaskUserLock
from ._routes import audit

__all__ = ["FlaskUserLock", "audit"]
