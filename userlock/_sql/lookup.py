"""What has become of a key, for support staff."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from .._once import key_text
from .._user import User
from .database import BaseDatabase
from .keys import scope_of
from .receipts import found_in
from .run_receipts import look_up
from .versions import row_id


@dataclass(frozen=True, slots=True)
class ReceiptStatus:
    """A key's receipt, as `UserLock.receipt` gives it."""

    state: Literal["answered", "unanswered"]
    """Whether the request has left an answer. If not, it has taken effect or is still running."""
    expires_at: datetime
    """When the key will count as new again."""


def status_of(
    database: BaseDatabase, user: User, user_key: str, key: object, labels: tuple[str, ...]
) -> ReceiptStatus | None:
    receipt_id = row_id(user_key, *scope_of(labels), key_text(key))
    found = found_in(look_up(database, database.locate(user), [receipt_id]), receipt_id)
    if found is None:
        return None
    expires_at = datetime.fromtimestamp(found.row.expires_at, UTC)
    return ReceiptStatus("unanswered" if found.row.answer is None else "answered", expires_at)
