"""Tells a model instance's unsaved changes from what it has loaded, which Django does not."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from django.core.exceptions import ValidationError
from django.core.files import File

from .snapshots import IMMUTABLE, is_unchanged, merged, snapshot_after_save, snapshot_of

# On an instance's `_state`: the names of its fields, and their snapshots as last loaded or saved.
_STORED = "userlock_stored"
_UPDATED = (None,)  # in place of a snapshot


def note_loaded(instance: Any, names: Sequence[str], values: Sequence[object]) -> None:
    if not IMMUTABLE.issuperset(map(type, values)):
        values = [snapshot_of(each, is_loaded=True) for each in values]
    vars(instance._state)[_STORED] = (names, tuple(values))


def note_saved(instance: Any, names: Iterable[str] | None, *, is_loaded: bool = False) -> None:
    """These fields have the database's values. None stands for all that are loaded."""
    values, snapshots = vars(instance), _snapshots_of(instance)
    for name in _attributes_named(instance, names):
        value = values[name].name if isinstance(values[name], File) else values[name]
        if is_loaded:
            snapshots[name] = snapshot_of(value, is_loaded=True)
        else:
            snapshots[name] = snapshot_after_save(value, snapshots.get(name))
    _set_snapshots(instance, snapshots)


def note_updated(instance: Any, names: Iterable[str]) -> None:
    """`update()` has changed these fields in its row.

    The application often makes the same change to the instance, which is then no unsaved one.
    """
    updated = dict.fromkeys(_attributes_named(instance, names), _UPDATED)
    _set_snapshots(instance, _snapshots_of(instance) | updated)


def update(instance: Any, fields: Sequence[Any], row: Sequence[Any]) -> None:
    """A field that the application has changed, and not saved, keeps its value."""
    values, snapshots, cache = vars(instance), _snapshots_of(instance), instance._state.fields_cache
    # An instance that comes from another program's cache has no snapshots, and is read whole.
    snapshots = snapshots or {each.attname: _UPDATED for each in fields if each.attname in values}
    for field, fresh in zip(fields, row, strict=True):
        name = field.attname
        if name not in values or name not in snapshots:
            continue  # it is deferred, and may have been assigned since
        old, snapshot = values[name], snapshots[name]
        if snapshot == _UPDATED or _only_wraps(field, old, snapshot):
            values[name], snapshots[name] = fresh, snapshot_of(fresh, is_loaded=True)
        elif not isinstance(old, File):  # else it is an upload that has yet to be stored
            values[name], snapshots[name] = merged(old, snapshot, fresh)
            is_plain = {type(old), type(fresh)} <= IMMUTABLE
            if is_plain and fresh not in (snapshot, values[name]):
                logging.getLogger("userlock").warning(
                    "%s.%s was changed before the lock, and will overwrite another request's "
                    "change; make the change after the lock is taken",
                    instance._meta.label,
                    name,
                )
        if field.is_relation and values[name] != old:
            cache.pop(field.name, None)
    _set_snapshots(instance, snapshots)
    for name in [name for name, related in cache.items() if related is None]:
        del cache[name]  # the row may exist by now
    for prefetched in values.get("_prefetched_objects_cache", {}).values():
        members = getattr(prefetched, "_result_cache", None)
        if members is not None and not any(map(_has_changes, members)):
            prefetched._result_cache, prefetched._prefetch_done = None, False


def _only_wraps(field: Any, value: Any, snapshot: object) -> bool:
    """Whether a field has made an object, such as a file or an amount, of the value it loaded."""
    if type(snapshot) is tuple or type(value) in IMMUTABLE:
        return False
    if isinstance(value, File):
        return getattr(value, "_committed", False) and value.name == snapshot
    with suppress(TypeError, ValueError, ValidationError):  # it is an expression, or is not valid
        return is_unchanged(field.get_prep_value(value), field.get_prep_value(snapshot))
    return False


def _has_changes(instance: Any) -> bool:
    values = vars(instance)
    known = [(n, each) for n, each in _snapshots_of(instance).items() if each != _UPDATED]
    return not all(is_unchanged(values[name], each) for name, each in known if name in values)


def _attributes_named(instance: Any, names: Iterable[str] | None) -> list[str]:
    """Those of its loaded fields that have these names. None stands for all."""
    wanted = None if names is None else {*names}
    fields = [each for each in instance._meta.concrete_fields if each.attname in vars(instance)]
    return [f.attname for f in fields if wanted is None or wanted & {f.name, f.attname}]


def _snapshots_of(instance: Any) -> dict[str, Any]:
    return dict(zip(*vars(instance._state).get(_STORED, ((), ())), strict=False))


def _set_snapshots(instance: Any, snapshots: dict[str, Any]) -> None:
    vars(instance._state)[_STORED] = (tuple(snapshots), tuple(snapshots.values()))
