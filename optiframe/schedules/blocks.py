"""A block of options in which each real number may be a schedule, or traced."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from msgspec import inspect, structs

from optiframe.base.fields import Options, fields_of, join, member_for, read, read_options, type_of
from optiframe.base.traced import ArrayZero, Traced, holds
from optiframe.schedules.base import Schedule, Value, read_value

T = TypeVar("T", bound=Options)


class Real(NamedTuple):
    """One real-valued setting of a block: a field, or an item of one."""

    field: str
    item: int | None
    kind: inspect.FloatType

    @property
    def name(self) -> str:
        return self.field if self.item is None else f"{self.field}[{self.item}]"

    def of(self, block: Any) -> Any:
        value = getattr(block, self.field)
        return value if self.item is None else value[self.item]


@functools.cache
def _kinds(cls: type[Options]) -> dict[str, inspect.Type]:
    """Each field's type. A field that is annotated as a `Value` has it in `value_ranges`."""
    limits = getattr(cls, "value_ranges", {})
    return {field.name: type_of(limits.get(field.name, field.type)) for field in fields_of(cls)}


def real_settings(cls: type[Options], values: Mapping[str, Any]) -> Iterator[Real]:
    for name, kind in _kinds(cls).items():
        value = values.get(name)
        kind = member_for(value, kind) if isinstance(kind, inspect.UnionType) else kind
        items = getattr(kind, "item_types", ())
        if isinstance(kind, inspect.FloatType) and value is not None:
            yield Real(name, None, kind)
        elif isinstance(value, (list, tuple)):
            items = [kind.item_type] * len(value) if hasattr(kind, "item_type") else items
            for index, item in enumerate(
                map(member_for, value, items) if len(items) == len(value) else ()
            ):
                if isinstance(item, inspect.FloatType):
                    yield Real(name, index, item)


def reals(block: Options) -> list[Real]:
    """The block's real-valued settings that are not null."""
    return list(real_settings(type(block), structs.asdict(block)))


def with_reals(block: T, values: Iterable[tuple[Real, Any]]) -> T:
    """A copy of the block with these values, which may be arrays."""
    changes: dict[str, Any] = {}
    for (field, item, _), value in values:
        if item is not None:
            items = changes.get(field) or getattr(block, field)
            value = (*items[:item], value, *items[item + 1 :])
        changes[field] = value
    return structs.replace(block, **changes)


def stand_in(value: Value, default: Any = None) -> float:
    """A plain number that stands for a setting in checks. It is 0 only if the setting always is."""
    if holds(value, (Traced, ArrayZero)):
        return default if isinstance(default, float) and default else 0.5
    if isinstance(value, Schedule):
        return next(filter(None, value.levels()), 0.0)
    return value


def read_block(cls: type[T], data: Any, path: str, owner: str = "", **ready: Any) -> T:
    """`read_options`, where the block's own `check` sees a number for each setting that moves."""
    if not isinstance(data, Mapping):
        return read_options(cls, data, path, owner, **ready)
    data, moving = {k: list(x) if isinstance(x, (list, tuple)) else x for k, x in data.items()}, []
    defaults = {field.name: field.default for field in fields_of(cls)}
    for real in real_settings(cls, {key: x for key, x in data.items() if key not in ready}):
        holder, at = (data, real.field) if real.item is None else (data[real.field], real.item)
        given, where = holder[at], join(path, real.name)
        if isinstance(given, ArrayZero):
            read(given, real.kind, where)
        elif isinstance(given, (Mapping, Schedule, Traced)) or callable(given):
            given = read_value(given, real.kind, where)
        else:
            continue
        default = defaults[real.field]
        if real.item is not None and isinstance(default, tuple) and len(default) > real.item:
            default = default[real.item]
        holder[at] = _within(stand_in(given, default), real.kind)
        moving.append((real, given))
    return with_reals(read_options(cls, data, path, owner, **ready), moving)


def bounds(kind: inspect.FloatType) -> tuple[float | None, float | None]:
    """The least and greatest allowed values. An open end moves inwards by a float32 step."""

    def inside(end: float | None, sign: int) -> float | None:
        return None if end is None else end + sign * max(abs(end) * 2.0**-23, 1e-30)

    low = inside(kind.gt, 1) if kind.ge is None else kind.ge
    high = inside(kind.lt, -1) if kind.le is None else kind.le
    return None if low is None else float(low), None if high is None else float(high)


def _within(value: float, kind: inspect.FloatType) -> float:
    low, high = bounds(kind)
    value = value if low is None else max(value, low)
    return value if high is None else min(value, high)
