"""Has the model instances that were loaded before a lock read again under it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

from django.core.signals import request_finished, request_started
from django.db import DatabaseError, router, transaction
from django.db.models import Model, QuerySet
from django.db.models.signals import post_save

from userlock.adapter import UnitOfWork, on_arguments

from .snapshots import IMMUTABLE, is_unchanged, snapshot_of

MOST_INSTANCES = 100

# On an instance's `_state`: the names and values of its fields, as the database last had them.
_STORED = "userlock_stored"
_DELETED = "userlock_deleted"

_instances: ContextVar["_Instances | None"] = ContextVar("userlock.instances", default=None)


class _Instances(UnitOfWork):
    """Those that the caller's next lock reads again."""

    def __init__(self, *, is_collecting: bool) -> None:
        super().__init__()
        self.is_collecting = is_collecting  # all that a request loads, until its first lock
        self.has_passed_limit = False
        self.loaded: WeakValueDictionary[int, Model] = WeakValueDictionary()
        self.arguments: WeakValueDictionary[int, Model] = WeakValueDictionary()

    def refresh(self) -> None:
        self.is_collecting = False
        loaded, arguments = [*self.loaded.values()], [*self.arguments.values()]
        self.loaded.clear()
        self.arguments.clear()
        if self.has_passed_limit and len(loaded) >= MOST_INSTANCES:
            logging.getLogger("userlock").warning(
                "a request has loaded over %d model instances before its lock, and the later ones "
                "are not read again; load them after the lock is taken",
                MOST_INSTANCES,
            )
        _read_again([*{id(each): each for each in (*loaded, *_with_related(arguments))}.values()])


def was_deleted(instance: Model) -> bool:
    """Whether its row was gone when it was last read again."""
    return bool(vars(instance._state).get(_DELETED))


def _with_related(instances: list[Model]) -> list[Model]:
    found = {id(each): each for each in instances}
    limit, unvisited = len(found) + MOST_INSTANCES, [*instances]
    for instance in unvisited:
        for related in instance._state.fields_cache.values():
            if isinstance(related, Model) and id(related) not in found and len(found) < limit:
                unvisited.append(found.setdefault(id(related), related))
    return [*found.values()]


def _read_again(instances: Iterable[Model]) -> None:
    groups: dict[tuple[type[Model], str], list[Model]] = {}
    for each in instances:
        if not each._state.adding and each.pk is not None:
            alias = router.db_for_write(type(each), instance=each)  # a replica may lag
            groups.setdefault((type(each), alias), []).append(each)
    for (model, alias), group in groups.items():
        fields = [
            f for f in model._meta.concrete_fields if any(f.attname in vars(e) for e in group)
        ]
        names = [field.attname for field in fields]
        rows = _rows_of(model, alias, [each.pk for each in group], names)
        for instance in group if rows is not None else ():
            row = rows and rows.get(model._meta.pk.to_python(instance.pk), rows.get(instance.pk))
            vars(instance._state)[_DELETED] = not row
            if row:
                _update(instance, fields, row)


def _rows_of(model: Any, alias: str, keys: list[Any], names: list[str]) -> dict[Any, Any] | None:
    """None for an unmanaged model that has no table, as one that only receives raw() results."""
    is_managed = model._meta.concrete_model._meta.managed
    try:
        with nullcontext() if is_managed else transaction.atomic(alias):
            rows = model._base_manager.db_manager(alias).filter(pk__in=keys).order_by()
            return {key: values for key, *values in rows.values_list("pk", *names)}
    except DatabaseError:
        if is_managed:
            raise
        return None


def _update(instance: Any, fields: Sequence[Any], row: Sequence[Any]) -> None:
    """A field that the application has changed, and not saved, keeps its value."""
    values, stored, cache = vars(instance), _stored_of(instance), instance._state.fields_cache
    updated = []
    for field, value in zip(fields, row, strict=True):
        name = field.attname
        if name in values and (not stored or is_unchanged(values[name], stored.get(name, ()))):
            if field.is_relation and values[name] != value:
                cache.pop(field.name, None)
            _replace(values, name, value)
            updated.append(name)
    _note_stored(instance, updated)
    for name in [name for name, related in cache.items() if related is None]:
        del cache[name]  # the row may exist by now
    for prefetched in values.get("_prefetched_objects_cache", {}).values():
        members = getattr(prefetched, "_result_cache", None)
        if members is not None and not any(map(_has_changes, members)):
            prefetched._result_cache, prefetched._prefetch_done = None, False


def _replace(values: dict[str, Any], name: str, value: object) -> None:
    """A dict or a list is changed in place, as the caller may have it in a variable."""
    old = values[name]
    if type(old) is type(value) is dict:
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    else:
        values[name] = value


def _has_changes(instance: Any) -> bool:
    stored, values = _stored_of(instance), vars(instance)
    return not all(is_unchanged(values[n], each) for n, each in stored.items() if n in values)


def _stored_of(instance: Any) -> dict[str, Any]:
    return dict(zip(*vars(instance._state).get(_STORED, ((), ())), strict=False))


def _note_stored(instance: Any, names: Iterable[str] | None) -> None:
    """These fields have the database's values. None stands for all that are loaded."""
    values, stored, wanted = (
        vars(instance),
        _stored_of(instance),
        None if names is None else {*names},
    )
    for field in instance._meta.concrete_fields:
        is_wanted = wanted is None or field.name in wanted or field.attname in wanted
        if is_wanted and field.attname in values:
            stored[field.attname] = snapshot_of(values[field.attname])
    vars(instance._state)[_STORED] = (tuple(stored), tuple(stored.values()))


def _collect(instance: Model) -> None:
    if (unit := _instances.get()) is not None and unit.is_collecting:
        if len(unit.loaded) < MOST_INSTANCES:
            unit.loaded[id(instance)] = instance
        else:
            unit.has_passed_limit = True


def _wrap_from_db(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def from_db(cls: Any, db: Any, field_names: Any, values: Any, *more: Any, **named: Any) -> Any:
        instance = real(cls, db, field_names, values, *more, **named)
        is_plain = IMMUTABLE.issuperset(map(type, values))
        stored = tuple(values if is_plain else map(snapshot_of, values))
        vars(instance._state)[_STORED] = (field_names, stored)
        _collect(instance)
        return instance

    return classmethod(from_db)


def _wrap_refresh(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def refresh_from_db(self: Any, using: Any = None, fields: Any = None, *a: Any, **k: Any) -> Any:
        names = None if fields is None else [*fields]
        result = real(self, using, names, *a, **k)
        _note_stored(self, names)
        return result

    return refresh_from_db


def _wrap_bulk_create(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def bulk_create(*args: Any, **kwargs: Any) -> Any:
        for instance in (created := real(*args, **kwargs)):
            _note_stored(instance, None)
        return created

    return bulk_create


def _wrap_bulk_update(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def bulk_update(self: Any, objs: Any, fields: Any, *args: Any, **kwargs: Any) -> Any:
        instances = [*objs]
        count = real(self, instances, fields, *args, **kwargs)
        for instance in instances:
            _note_stored(instance, fields)
        return count

    return bulk_update


def _on_save(instance: Model, created: bool, update_fields: Any, **_: object) -> None:
    _note_stored(instance, update_fields)
    if created:
        _collect(instance)


def _on_request_started(**_: object) -> None:
    _instances.set(unit := _Instances(is_collecting=True))
    unit.use()


def _on_request_finished(**_: object) -> None:
    if (unit := _instances.get()) is not None:
        unit.is_collecting = False
        unit.loaded.clear()


def _on_arguments(objects: Sequence[Any]) -> None:
    if found := {id(each): each for each in objects if issubclass(type(each), Model)}:
        if (unit := _instances.get()) is None or not unit.is_collecting:
            _instances.set(unit := _Instances(is_collecting=False))
        unit.arguments.update(found)
        unit.use()


_model: Any = Model
_queryset: Any = QuerySet
_model.from_db = _wrap_from_db(_model.from_db.__func__)
_model.refresh_from_db = _wrap_refresh(_model.refresh_from_db)
_queryset.bulk_create = _wrap_bulk_create(_queryset.bulk_create)
_queryset.bulk_update = _wrap_bulk_update(_queryset.bulk_update)
post_save.connect(_on_save)
request_started.connect(_on_request_started)
request_finished.connect(_on_request_finished)
on_arguments(_on_arguments)
