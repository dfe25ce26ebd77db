"""Protobuf messages, handled without importing protobuf."""

import hashlib
import json
from functools import lru_cache
from typing import Any

from .errors import Unsupported
from .names import find_imported

_LABEL_REPEATED = 3


def serialize(message: Any) -> bytes:
    try:
        return bytes(message.SerializePartialToString(deterministic=True))
    except find_imported("google.protobuf.message", "Error"):
        raise Unsupported("a protobuf message can't be serialized") from None


def parse(name: str, schema: str, serialized: bytes) -> Any:
    cls = _find_message_class(name)
    if schema != _digest_of_schema(cls.DESCRIPTOR):
        raise Unsupported(f"the fields of {name} have changed")
    try:
        return cls.FromString(serialized)
    except find_imported("google.protobuf.message", "Error"):
        raise Unsupported("a protobuf message can't be parsed") from None


def identify(cls: Any) -> tuple[str, str]:
    """The name and the schema's digest that `parse` needs."""
    name = cls.DESCRIPTOR.full_name
    if _find_message_class(name) is not cls:
        raise Unsupported(f"the message {name} can't be found by its name")
    return name, _digest_of_schema(cls.DESCRIPTOR)


def _find_message_class(name: str) -> Any:
    # A generated class's `__module__` follows the path of its .proto file, and often names no
    # module. Importing the real one registers the class in protobuf's default pool.
    default_pool = find_imported("google.protobuf.descriptor_pool", "Default")
    try:
        return default_pool().FindMessageTypeByName(name)._concrete_class
    except (AttributeError, KeyError, TypeError):
        raise Unsupported("a protobuf message can't be found by its name") from None


@lru_cache(maxsize=512)
def _digest_of_schema(descriptor: Any) -> str:
    """Covers every message that this one can contain, as any bytes may parse under new fields."""
    schema: dict[str, list[Any]] = {}
    pending = [descriptor]
    while pending:
        message = pending.pop()
        if message.full_name not in schema:
            schema[message.full_name] = sorted(map(_describe, message.fields))
            pending += [field.message_type for field in message.fields if field.message_type]
    return hashlib.sha256(json.dumps(schema, sort_keys=True).encode()).hexdigest()[:16]


def _describe(field: Any) -> list[Any]:
    return [
        field.number,
        field.name,
        field.type,
        # Protobuf 6 added `is_repeated`, and protobuf 7 removed `label`.
        field.is_repeated if hasattr(field, "is_repeated") else field.label == _LABEL_REPEATED,
        field.containing_oneof and field.containing_oneof.name,
        field.message_type and field.message_type.full_name,
        field.enum_type and sorted((each.name, each.number) for each in field.enum_type.values),
        repr(field.default_value) if field.has_default_value else None,
    ]
