"""Settings that are a number or a schedule."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from optiframe.base.fields import choose, invalid, join, read, rename
from optiframe.base.ops import Array, Ops
from optiframe.base.traced import Traced, of_array
from optiframe.errors import SpecError
from optiframe.schedules.base import KINDS, Function, Schedule
from optiframe.schedules.clock import Clock

Value = float | Schedule

_SHORTHANDS: dict[str, tuple[str, dict[str, Any]]] = {
    "staircase": ("exponential", {"staircase": True})
}


def read_value(data: Any, limits: Any, path: str, levels: Any = None) -> Value:
    """Read a number of the annotated type `limits`, a schedule or a callable.

    A schedule's stated values must fit `levels`, which defaults to `limits`.
    """
    if isinstance(data, (Schedule, Traced)):
        return cast(Value, data)  # Code that meets a `Traced` knows that it may.
    if callable(data):
        first = data(0)
        if hasattr(first, "aval") and isinstance(value := of_array(first.reshape(())), Traced):
            return Function(function=data, path=path, traced_first=value)
        return Function(function=data, path=path, first=float(first))
    if not isinstance(data, Mapping):
        return float(read(data, limits, path))
    if "schedule" not in data:
        raise invalid(path, data, f"a number, or a dict with 'schedule': {', '.join(KINDS)}")
    options = dict(data)
    name = choose(options.pop("schedule"), [*KINDS, *_SHORTHANDS], join(path, "schedule"))
    name, implied = _SHORTHANDS.get(name, (name, {}))
    schedule = KINDS[name].read(rename(implied | options, KINDS[name].aliases, path), path)
    stated = (*schedule.levels(), *[schedule.warmup_start] * (schedule.warmup_steps > 0))
    for level in (x for x in stated if not isinstance(x, Traced)):
        level = max(level, schedule.min) if isinstance(schedule.min, float) else level
        level = min(level, schedule.max) if isinstance(schedule.max, float) else level
        try:
            read(level, levels or limits, path)
        except SpecError as error:
            raise SpecError(f"{error} The schedule reaches that value.") from None
    return schedule


def nominal(value: Value) -> float:
    return value.nominal if isinstance(value, Schedule) else value


def evaluate(xp: Ops, value: Value, clock: Callable[[str], Clock]) -> Array:
    """The current value of a setting that cannot be negative; `clock` gives a unit's count."""
    if isinstance(value, float):
        return value
    return xp.maximum(value.at(xp, clock(value.unit)), 0.0)
