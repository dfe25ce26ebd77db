"""Expires one object for a hold, more gently than `Session.expire` does.

Code that worked on the loaded object must go on working. So reading the object again flushes
nothing, and loads also what may not be loaded lazily. A collection or a JSON value stays the same
object. If the object leaves its session first, it gets its old values back.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple

from sqlalchemy.orm import InstanceState, LoaderCallableStatus, PassiveFlag, Session
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.collections import CollectionAdapter, collection_adapter

from .snapshots import IMMUTABLE, merged, snapshot_of
from .sqlalchemy_attributes import attributes_of, filtered_in, note_expiring, snapshots_in

# In the object's own dictionary, so that related objects are not kept alive for longer than it.
# Serializers that read that dictionary skip the names that start with "_sa".
_OLD_VALUES = "_sa_values_before_hold"


def is_expired(state: InstanceState[Any]) -> bool:
    """Whether a hold has expired some of its values, and they have not been read again."""
    return _OLD_VALUES in state.dict


def expire(session: Session, state: InstanceState[Any], on_load: Callable[[Any], None]) -> None:
    """Unsaved changes stay. `on_load(state)` is called when one of its relationships is loaded."""
    if (instance := state.obj()) is None:
        return
    attributes, values = attributes_of(state.mapper), state.dict
    relationships = attributes.relationships - filtered_in(state)
    keys = {*(attributes.columns | relationships) & values.keys()}
    if state.modified:
        keys -= {k for k, was in state.committed_state.items() if _is_changed(values.get(k), was)}
        keys -= {attributes.version}  # its changes were made to this version, as the flush must see
    for key in keys & attributes.containers:
        note_expiring(state, key)
    old = values.pop(_OLD_VALUES, {}) | {key: values[key] for key in keys}
    if keys:
        session.expire(instance, keys)
        state.expired_attributes -= keys
    callables: dict[str, Any] = dict(state.callables)
    for key in keys & attributes.columns:
        callables[key] = _LoadColumn(key)
    for key in relationships - values.keys():
        if key in keys or not isinstance(callables.get(key), _LoadRelationship):
            callables[key] = _LoadRelationship(key, key in keys, callables.get(key), on_load)
    state.callables = callables
    if old:
        values[_OLD_VALUES] = old


def load_columns(state: Any, passive: PassiveFlag = PassiveFlag.PASSIVE_OFF) -> None:
    """Read again those that a hold has expired. Raises `ObjectDeletedError` if the row is gone."""
    keys = {key for key, each in state.callables.items() if type(each) is _LoadColumn}
    if keys := keys - {*state.dict, *state.committed_state}:
        state.manager.expired_attribute_loader(state, keys, passive | PassiveFlag.NO_AUTOFLUSH)


def leave_out_loaders(_: object, pickled: dict[str, Any]) -> None:
    """Another program may read the pickle, so it names userlock only while values are expired."""
    callables = {
        key: each.earlier if isinstance(each, _LoadRelationship) and not each.was_loaded else each
        for key, each in pickled.get("callables", {}).items()
    }
    if callables:
        pickled["callables"] = {key: each for key, each in callables.items() if each is not None}


def note_read_again(state: InstanceState[Any], keys: Iterable[str] | None) -> set[str]:
    """Move the new values of these attributes into the old containers. None stands for all.

    Returns the columns that it has merged, whose snapshots are up to date.
    """
    old, values = state.dict.get(_OLD_VALUES, {}), state.dict
    attributes, keys = attributes_of(state.mapper), [*(old if keys is None else keys)]
    loaded = old.keys() & values.keys() & {*keys}
    for key in loaded & attributes.collections:
        _refill(state, key, old[key])
    columns: set[str] = loaded & attributes.containers
    for key in columns:
        snapshots = snapshots_in(state)
        earlier = snapshots.get(key) or snapshot_of(old[key])
        values[key], snapshots[key] = merged(old[key], earlier, values[key])
    forget_old_values(state, keys)
    return columns


def note_updated(state: InstanceState[Any], keys: Iterable[str]) -> None:
    """An UPDATE statement has changed these columns. SQLAlchemy sets only those that are loaded."""
    expired = state.dict.get(_OLD_VALUES, {}).keys() & {*keys}
    if expired and state.session is not None and not state.session.expire_on_commit:
        load_columns(state)  # the application may count on them after the session has closed
    forget_old_values(state, expired)


def note_flush(state: InstanceState[Any]) -> None:
    """The other side of a relationship may have changed a collection that is expired."""
    old = state.dict.get(_OLD_VALUES, {})
    for key, pending in vars(state).get("_pending_mutations", {}).items():
        if key in old:
            adapter: Any = collection_adapter(old[key])
            members = [each for each in adapter if each not in pending.deleted_items]
            adapter.clear_without_event()
            adapter.append_multiple_without_event(
                [*members, *pending.added_items.difference(members)]
            )


def forget_old_values(state: InstanceState[Any], keys: Iterable[str] | None) -> None:
    """These attributes have been read again, or expired by something else. None stands for all."""
    if (old := state.dict.get(_OLD_VALUES)) is not None:
        for key in [*old] if keys is None else keys:
            old.pop(key, None)
        if not old:
            del state.dict[_OLD_VALUES]


def restore(state: InstanceState[Any], keys: Iterable[str] | None = None) -> None:
    """Put the old values back, for those of these attributes that have not been read again."""
    old = state.dict.get(_OLD_VALUES, {})
    for key in (keys := [*(old if keys is None else keys)]):
        if key not in state.dict:
            if key in attributes_of(state.mapper).collections:
                set_committed_value(state.obj(), key, [*collection_adapter(old[key])])
                _refill(state, key, old[key])
            else:
                set_committed_value(state.obj(), key, old[key])
    forget_old_values(state, keys)


def _is_changed(value: object, was: object) -> bool:
    """Setting an attribute to the value that it has is no change, and the flush would skip it."""
    return type(value) not in IMMUTABLE or type(was) is not type(value) or value != was


def _refill(state: InstanceState[Any], key: str, collection: Any) -> None:
    """Use the old collection in place of the one that was just loaded, with that one's members."""
    adapter: Any = collection_adapter(collection)
    if (fresh := state.dict[key]) is not collection and adapter.owner_state is state:
        members = [*collection_adapter(fresh)]
        if [*map(id, members)] != [*map(id, adapter)]:
            adapter.clear_without_event()
            adapter.append_multiple_without_event(members)
        adapter.invalidated, state.dict[key] = False, collection


class _LoadColumn(NamedTuple):
    key: str

    def __call__(self, state: Any, passive: PassiveFlag) -> Any:
        if not passive & PassiveFlag.SQL_OK:
            return LoaderCallableStatus.PASSIVE_NO_RESULT
        if state.session is None:  # it is a copy, or its session was dropped without any event
            restore(state)
        if self.key not in state.dict:
            load_columns(state, passive)
        return state.dict[self.key]  # and not ATTR_WAS_SET, as a shallow copy has its own dict


class _LoadRelationship(NamedTuple):
    key: str
    was_loaded: bool
    earlier: Any  # the loader that a query's option gave it
    on_load: Callable[[Any], None]

    def __call__(self, state: Any, passive: PassiveFlag) -> Any:
        has_old_value = self.key in state.dict.get(_OLD_VALUES, ())
        if has_old_value and state.session is None:
            restore(state)
            return LoaderCallableStatus.ATTR_WAS_SET
        is_set = passive & PassiveFlag.NO_RAISE and not passive & PassiveFlag.SQL_OK
        if is_set and is_expired(state) and state.session is not None and _can_query(state):
            # The object that it replaces must be found, or would keep this one in its collection.
            load_columns(state)
            passive |= PassiveFlag.SQL_OK if has_old_value else 0
        self.on_load(state)
        if not self.was_loaded:
            return (self.earlier or state.manager[self.key].impl.callable_)(state, passive)
        loader = state.mapper.relationships[self.key]._get_strategy((("lazy", "select"),))
        value = loader._load_for_state(state, passive | PassiveFlag.NO_AUTOFLUSH)
        if not has_old_value or isinstance(value, LoaderCallableStatus):
            return value
        set_committed_value(state.obj(), self.key, value)
        note_read_again(state, [self.key])
        return LoaderCallableStatus.ATTR_WAS_SET


def _loading_first(real: Callable[..., None]) -> Callable[..., None]:
    """A change needs the value that it replaces: for its history, or to be merged with that."""

    @wraps(real)
    def modified_event(
        state: Any, values: Any, attribute: Any, previous: Any, *more: Any, **named: Any
    ) -> None:
        if _OLD_VALUES in values and attribute is not None and _needs_load(state, attribute.key):
            value = state.callables[attribute.key](state, PassiveFlag.PASSIVE_OFF)
            previous = previous if named.get("is_userland") else value
        real(state, values, attribute, previous, *more, **named)

    return modified_event


def _needs_load(state: Any, key: str) -> bool:
    is_missing = key not in state.dict and key not in state.committed_state
    return is_missing and type(state.callables.get(key)) is _LoadColumn and _can_query(state)


def _can_query(state: Any) -> bool:
    return (session := state.session) is None or (session.is_active and not session._flushing)


def _restoring(real: Callable[[Any], None]) -> Callable[[Any], None]:
    """SQLAlchemy calls this just before a change to a collection that has been expired."""

    @wraps(real)
    def warn_invalidated(adapter: Any) -> None:
        state, key = adapter.owner_state, adapter._key
        if key not in state.dict and state.dict.get(_OLD_VALUES, {}).get(key) is adapter.data:
            restore(state, [key])
        else:
            real(adapter)

    return warn_invalidated


_state_class: Any = InstanceState
_adapter_class: Any = CollectionAdapter
_state_class._modified_event = _loading_first(_state_class._modified_event)
_adapter_class._warn_invalidated = _restoring(_adapter_class._warn_invalidated)
