"""Has the model instances that were loaded before a lock read again under it."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from copy import deepcopy
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

from django.core.signals import request_finished, request_started
from django.db import DatabaseError, connections, router, transaction
from django.db.models import Model, QuerySet
from django.db.models.lookups import Exact
from django.db.models.signals import post_save

from userlock.adapter import UnitOfWork, on_arguments

from . import django_fields as stored

MOST_INSTANCES = 100

_DELETED = "userlock_deleted"  # on an instance's `_state`

_instances: ContextVar["_Instances | None"] = ContextVar("userlock.instances", default=None)
# Under ASGI, `request_started` comes on the thread of a blocking view, but in another context.
_asgi_thread = threading.local()
_read_from: dict[str, type[Model]] = {}  # each alias that a router has chosen, and for which model


class _Instances(UnitOfWork):
    """Those that the caller's next lock reads again."""

    def __init__(self, *, is_collecting: bool) -> None:
        super().__init__()
        self.is_collecting = is_collecting  # all that a request loads, until its first lock
        self.loaded: WeakValueDictionary[int, Model] = WeakValueDictionary()
        self.arguments: WeakValueDictionary[int, Model] = WeakValueDictionary()
        self.read_again: WeakValueDictionary[int, Model] = WeakValueDictionary()  # by the last lock

    def refresh(self) -> None:
        self.is_collecting = False
        loaded, arguments = [*self.loaded.values()], [*self.arguments.values()]
        self.loaded.clear()
        self.arguments.clear()
        if len(loaded) > MOST_INSTANCES:
            logging.getLogger("userlock").warning(
                "a request has loaded over %d model instances before its lock, and the later ones "
                "are not read again; load them after the lock is taken",
                MOST_INSTANCES,
            )
        found = (*loaded[:MOST_INSTANCES], *_with_related(arguments))
        self.read_again = WeakValueDictionary({id(each): each for each in found})
        _read_again([*self.read_again.values()])


def _unit() -> _Instances | None:
    unit, of_thread = _instances.get(), vars(_asgi_thread).get("unit")
    if isinstance(of_thread, _Instances) and of_thread.is_collecting and unit is not of_thread:
        _instances.set(unit := of_thread)
        of_thread.use()
    return unit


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
            groups.setdefault((type(each), _primary_of(each)), []).append(each)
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
                # Two instances of one row must not share a value that can be changed in place.
                stored.update(instance, fields, deepcopy(row) if group[1:] else row)


def _primary_of(instance: Any) -> str:
    """A replica may lag. But a database that the application has named may have other rows."""
    alias: str = instance._state.db
    is_replica = (
        alias is None
        or connections[alias].settings_dict["TEST"]["MIRROR"]
        or (alias in _read_from and router.db_for_write(_read_from[alias]) != alias)
    )
    return router.db_for_write(type(instance), instance=instance) if is_replica else alias


def _rows_of(model: Any, alias: str, keys: list[Any], names: list[str]) -> dict[Any, Any] | None:
    """None in a broken transaction, and for a model that has no table, as one for raw() results."""
    if connections[alias].needs_rollback:
        return None
    is_managed = model._meta.concrete_model._meta.managed
    try:
        with nullcontext() if is_managed else transaction.atomic(alias):
            rows = model._base_manager.db_manager(alias).filter(pk__in=keys).order_by()
            return {key: values for key, *values in rows.values_list("pk", *names)}
    except DatabaseError:
        if is_managed:
            raise
        return None


def _collect(instance: Model) -> None:
    if (unit := _unit()) is not None and unit.is_collecting:
        unit.loaded[id(instance)] = instance


def _wrap_from_db(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def from_db(cls: Any, db: Any, field_names: Any, values: Any, *more: Any, **named: Any) -> Any:
        instance = real(cls, db, field_names, values, *more, **named)
        stored.note_loaded(instance, field_names, values)
        _collect(instance)
        return instance

    return classmethod(from_db)


def _wrap_refresh(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def refresh_from_db(self: Any, using: Any = None, fields: Any = None, *a: Any, **k: Any) -> Any:
        names = None if fields is None else [*fields]
        result = real(self, using, names, *a, **k)
        stored.note_saved(self, names, is_loaded=True)
        return result

    return refresh_from_db


def _wrap_bulk_create(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def bulk_create(*args: Any, **kwargs: Any) -> Any:
        for instance in (created := real(*args, **kwargs)):
            stored.note_saved(instance, None)
        return created

    return bulk_create


def _wrap_bulk_update(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def bulk_update(self: Any, objs: Any, fields: Any, *args: Any, **kwargs: Any) -> Any:
        instances = [*objs]
        count = real(self, instances, fields, *args, **kwargs)
        for instance in instances:
            stored.note_saved(instance, fields)
        return count

    return bulk_update


def _on_save(instance: Model, created: bool, update_fields: Any, **_: object) -> None:
    stored.note_saved(instance, update_fields)
    if created:
        _collect(instance)


def _wrap_update(real: Callable[..., Any]) -> Any:
    @wraps(real)
    def update(self: Any, **values: Any) -> Any:
        count = real(self, **values)
        if count and (unit := _unit()) is not None and unit.read_again:
            table, key = self.model._meta.concrete_model, self.model._meta.pk
            conditions = [each for each in self.query.where.children if isinstance(each, Exact)]
            keys = [each.rhs for each in conditions if getattr(each.lhs, "target", None) == key]
            for instance in [*unit.read_again.values()]:
                if isinstance(instance, table) and instance.pk in keys:
                    stored.note_updated(instance, values)
        return count

    return update


def _wrap_db_for_read(real: Callable[..., str]) -> Any:
    @wraps(real)
    def db_for_read(model: type[Model], **hints: Any) -> str:
        alias = real(model, **hints)
        if "instance" not in hints:  # else it may only have followed that instance
            _read_from[alias] = model
        return alias

    return db_for_read


def _on_request_started(scope: object = None, **_: object) -> None:
    _instances.set(unit := _Instances(is_collecting=True))
    unit.use()
    if scope is not None:
        _asgi_thread.unit = unit


def _on_request_finished(**_: object) -> None:
    if (unit := _unit()) is not None:
        unit.is_collecting = False
        unit.loaded.clear()


def _on_arguments(objects: Sequence[Any]) -> list[UnitOfWork]:
    """Instances belong to no session, so they join the caller's own unit."""
    if found := {id(each): each for each in objects if issubclass(type(each), Model)}:
        if (unit := _unit()) is None or not unit.is_collecting:
            _instances.set(unit := _Instances(is_collecting=False))
        unit.arguments.update(found)
        unit.use()
    return []


_model: Any = Model
_queryset: Any = QuerySet
_model.from_db = _wrap_from_db(_model.from_db.__func__)
_model.refresh_from_db = _wrap_refresh(_model.refresh_from_db)
_queryset.bulk_create = _wrap_bulk_create(_queryset.bulk_create)
_queryset.bulk_update = _wrap_bulk_update(_queryset.bulk_update)
_queryset.update = _wrap_update(_queryset.update)
vars(router)["db_for_read"] = _wrap_db_for_read(router.db_for_read)
post_save.connect(_on_save)
request_started.connect(_on_request_started)
request_finished.connect(_on_request_finished)
on_arguments(_on_arguments)
