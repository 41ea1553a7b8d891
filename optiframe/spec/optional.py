"""The key `optional`, which lets the patterns of an entry match nothing. It changes no number."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from optiframe.params.selectors import is_pattern
from optiframe.spec.groups import Group
from optiframe.spec.layers import LayerDecay
from optiframe.spec.parameters import Statement
from optiframe.stages.decay import WeightDecay
from optiframe.stages.units import UnitStage

Entry = Group | WeightDecay | UnitStage | Statement | LayerDecay
"""A part of a spec that selects parameters."""
Fields = Mapping[str, Any]
"""A spec's attributes by key, or its data."""
S = TypeVar("S")


def _keys(fields: Fields) -> tuple[str, ...]:
    """The keys of a spec's attributes that may hold entries."""
    of_units = (key for key, value in fields.items() if isinstance(value, UnitStage))
    return ("groups", "weight_decay", *of_units, "parameters", "layer_decay")


def entries(fields: Fields) -> Iterator[tuple[str, Entry]]:
    """Each entry of a spec, with its path."""
    for key in _keys(fields):
        if isinstance(fields[key], tuple):
            for position, entry in enumerate(fields[key]):
                yield f"{key}[{position}]", entry
        elif fields[key] is not None:
            yield key, fields[key]
    for position, group in enumerate(fields["groups"]):
        if decay := group.weight_decay:
            is_optional = decay.optional or group.optional
            yield f"groups[{position}].weight_decay", replace(decay, optional=is_optional)


def selectors_of(entry: Entry) -> tuple[str, ...]:
    if isinstance(entry, LayerDecay):
        return entry.before or ()
    if isinstance(entry, Group | Statement):
        return entry.match or ()
    return entry.exclude


def patterns_of(entry: Entry) -> list[str]:
    """An entry's selectors without the roles and ranks, since any model may lack those."""
    return [selector for selector in selectors_of(entry) if is_pattern(selector)]


def marked(spec: S, is_optional: Callable[[Entry], bool]) -> S:
    """A copy of a `Spec` with each entry's `optional` set to what the function says of it."""

    def mark(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(mark, value))
        if isinstance(value, Group):
            value = replace(value, weight_decay=mark(value.weight_decay))
        return value and replace(value, optional=is_optional(value))

    result, fields = object.__new__(type(spec)), vars(spec)
    vars(result).update(fields, **{key: mark(fields[key]) for key in _keys(fields)})
    return result


def ignored(spec: S) -> S:
    """A copy of a `Spec` in which nothing is optional, to compare it with another."""
    return marked(spec, lambda entry: False)


def everywhere(spec: S) -> S:
    """A copy of a `Spec` in which every entry is optional."""
    return marked(spec, lambda entry: True)


def with_key(fields: Fields, data: Fields) -> dict[str, Any]:
    """The fields' plain data, with `optional: true` in each entry that has it."""

    def added(value: Any, plain: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(added, value, plain))
        if isinstance(value, Group):
            plain = plain | {"weight_decay": added(value.weight_decay, plain["weight_decay"])}
        return plain | {"optional": True} if value and value.optional else plain

    return {**data, **{key: added(fields[key], data[key]) for key in _keys(fields)}}
