"""Which of an object's attributes a hold may expire, and what it must remember of them for that."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import PickleType, TypeDecorator
from sqlalchemy.orm import InstanceState
from sqlalchemy.types import Indexable

from .snapshots import as_loaded, snapshot_after_save, snapshot_of

# On the object's state, which leaves them out of its pickle.
_SNAPSHOTS = "_userlock_snapshots"
_FILTERED = "_userlock_filtered"

_NEVER_LOADED = ("dynamic", "write_only", "noload", None)


class Attributes(NamedTuple):
    columns: frozenset[str]  # less the primary key, and what only its own query can compute
    containers: frozenset[str]  # the columns whose values may be changed in place, as JSON's
    relationships: frozenset[str]
    collections: frozenset[str]  # the relationships that have several members
    version: str | None


@lru_cache(maxsize=1024)
def attributes_of(mapper: Any) -> Attributes:
    key = {mapper.get_property_by_column(each).key for each in mapper.primary_key}
    columns = {
        each.key: each.columns[0].type
        for each in mapper.column_attrs
        if each.key not in key and ("query_expression", True) not in each.strategy_key
    }
    kinds = (Indexable, PickleType, TypeDecorator)
    related = {r.key: r.uselist for r in mapper.relationships if r.lazy not in _NEVER_LOADED}
    version = mapper.version_id_col
    return Attributes(
        frozenset(columns),
        frozenset([name for name, kind in columns.items() if isinstance(kind, kinds)]),
        frozenset(related),
        frozenset([name for name, is_list in related.items() if is_list]),
        None if version is None else mapper.get_property_by_column(version).key,
    )


def snapshots_in(state: InstanceState[Any]) -> dict[str, Any]:
    """Its containers as the database last had them."""
    snapshots: dict[str, Any] = vars(state).setdefault(_SNAPSHOTS, {})
    return snapshots


def filtered_in(state: InstanceState[Any]) -> frozenset[str]:
    """The relationships that a query has loaded only in part. Read again, they would be whole."""
    filtered: frozenset[str] = vars(state).get(_FILTERED, frozenset())
    return filtered


def note_loaded(state: InstanceState[Any], context: Any, keys: Iterable[str]) -> None:
    """A query has loaded the object, and these containers of its."""
    for key in keys:
        if key in state.dict:
            snapshots_in(state)[key] = snapshot_of(state.dict[key], is_loaded=True)
    if options := getattr(getattr(context, "query", None), "_with_options", ()):
        if _FILTERED not in context.attributes:
            context.attributes[_FILTERED] = _filtered_by(options)
        if filtered := context.attributes[_FILTERED]:
            vars(state)[_FILTERED] = filtered_in(state) | filtered


def note_expiring(state: InstanceState[Any], key: str) -> None:
    snapshots, value = snapshots_in(state), state.dict[key]
    if key not in snapshots:
        snapshots[key] = snapshot_of(value)
    elif hasattr(value, "_parents"):  # the Mutable extension has made it from the loaded value
        snapshots[key] = as_loaded(value, snapshots[key])


def note_saved(state: InstanceState[Any]) -> None:
    for key in attributes_of(state.mapper).containers & state.committed_state.keys():
        if key in state.dict:
            snapshots = snapshots_in(state)
            snapshots[key] = snapshot_after_save(state.dict[key], snapshots.get(key))


def _filtered_by(options: Iterable[Any]) -> frozenset[str]:
    """The keys that `and_`, `contains_eager` or `noload` has narrowed."""
    steps = [step for option in options for step in getattr(option, "context", ())]
    return frozenset(
        step.path.natural_path[-2].key
        for step in steps
        if getattr(step, "_extra_criteria", ())
        or "eager_from_alias" in step.local_opts
        or step.strategy == (("lazy", "noload"),)
        if len(step.path.natural_path) > 1 and hasattr(step.path.natural_path[-2], "key")
    )
