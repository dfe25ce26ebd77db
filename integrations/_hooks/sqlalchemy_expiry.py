"""Expires one object for a hold, more gently than `Session.expire` does.

Code that worked on the loaded object must go on working. So reading the object again flushes
nothing, loads also what may not be loaded lazily, and gives way to the old values if the object
leaves its session first.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy.orm import InstanceState, LoaderCallableStatus, PassiveFlag, Session
from sqlalchemy.orm.attributes import set_committed_value

# In the object's own dictionary, so that related objects are not kept alive for longer than it.
# Serializers that read that dictionary skip the names that start with "_sa".
_OLD_VALUES = "_sa_values_before_hold"


class _Attributes(NamedTuple):
    columns: frozenset[str]  # less the primary key, and what only its own query can compute
    relationships: frozenset[str]
    version: str | None


@lru_cache(maxsize=1024)
def _attributes_of(mapper: Any) -> _Attributes:
    key = {mapper.get_property_by_column(each).key for each in mapper.primary_key}
    columns = {
        each.key
        for each in mapper.column_attrs
        if each.key not in key and ("query_expression", True) not in each.strategy_key
    }
    related = {r.key for r in mapper.relationships if r.lazy not in ("dynamic", "write_only")}
    version = mapper.version_id_col
    version = None if version is None else mapper.get_property_by_column(version).key
    return _Attributes(frozenset(columns), frozenset(related), version)


def expire(session: Session, state: InstanceState[Any], on_load: Callable[[Any], None]) -> None:
    """Unsaved changes stay. `on_load(state)` is called when one of its relationships is loaded."""
    if (instance := state.obj()) is None:
        return
    attributes, values = _attributes_of(state.mapper), state.dict
    keys = ((attributes.columns | attributes.relationships) & values.keys()) - {
        *state.committed_state
    }
    if state.modified:  # its changes were made to this version, and the flush must still see that
        keys -= {attributes.version}
    old = values.pop(_OLD_VALUES, {}) | {key: values[key] for key in keys}
    if keys:
        session.expire(instance, keys)
        state.expired_attributes -= keys
    callables: dict[str, Any] = dict(state.callables)
    for key in keys & attributes.columns:
        callables[key] = _load_columns
    for key in attributes.relationships - values.keys():
        if key in keys or not isinstance(callables.get(key), _LoadRelationship):
            callables[key] = _LoadRelationship(key, key in keys, callables.get(key), on_load)
    state.callables = callables
    if old:
        values[_OLD_VALUES] = old


def forget_old_values(state: InstanceState[Any], keys: Iterable[str] | None) -> None:
    """These attributes have been read again, or expired by something else. None stands for all."""
    if (old := state.dict.get(_OLD_VALUES)) is not None:
        for key in [*old] if keys is None else keys:
            old.pop(key, None)
        if not old:
            del state.dict[_OLD_VALUES]


def restore(_: Session | None, state: InstanceState[Any]) -> None:
    """The object can no longer be read again, as it is detached or its row is deleted."""
    if (old := state.dict.pop(_OLD_VALUES, None)) is not None:
        for key in old.keys() - state.dict.keys():
            set_committed_value(state.obj(), key, old[key])


def _is_copy(state: InstanceState[Any]) -> bool:
    """An object that was pickled or deep-copied has left its session without any event."""
    return state.session is None and _OLD_VALUES in state.dict


def _load_columns(state: InstanceState[Any], passive: PassiveFlag) -> Any:
    if not passive & PassiveFlag.SQL_OK:
        return LoaderCallableStatus.PASSIVE_NO_RESULT
    if _is_copy(state):
        restore(None, state)
        return LoaderCallableStatus.ATTR_WAS_SET
    keys = {key for key, each in state.callables.items() if each is _load_columns}
    keys -= {*state.dict, *state.committed_state}
    state.manager.expired_attribute_loader(state, keys, passive | PassiveFlag.NO_AUTOFLUSH)
    return LoaderCallableStatus.ATTR_WAS_SET


class _LoadRelationship(NamedTuple):
    key: str
    was_loaded: bool
    earlier: Any  # the loader that a query's option gave it
    on_load: Callable[[Any], None]

    def __call__(self, state: Any, passive: PassiveFlag) -> Any:
        if self.was_loaded and _is_copy(state):
            restore(None, state)
            return LoaderCallableStatus.ATTR_WAS_SET
        self.on_load(state)
        if not self.was_loaded:
            return (self.earlier or state.manager[self.key].impl.callable_)(state, passive)
        loader = state.mapper.relationships[self.key]._get_strategy((("lazy", "select"),))
        return loader._load_for_state(state, passive | PassiveFlag.NO_AUTOFLUSH)
