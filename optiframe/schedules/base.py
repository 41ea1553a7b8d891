"""What all schedules share, and the reading of a setting that is a number or a schedule."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeVar, cast

from msgspec.structs import replace

from optiframe.base.fields import (
    Count,
    Fraction,
    Options,
    PositiveCount,
    SettingError,
    choose,
    invalid,
    join,
    read,
    read_options,
    rename,
)
from optiframe.base.ops import Array, Ops
from optiframe.base.traced import Traced, of_array
from optiframe.errors import SpecError
from optiframe.schedules import auto_steps
from optiframe.schedules.clock import LIMB, Clock

UNITS = ("updates", "timesteps", "episodes", "tokens", "epochs")
LEVELS = ("peak", "start", "base", "end", "warmup_start", "min", "max")
"""The keys that are values of the setting itself. They scale with it, and may be traced."""


class Schedule(Options, frozen=True, kw_only=True):
    """A curve over a count n = 0, 1, ..., after a linear warm-up and within bounds."""

    kind: ClassVar[str]
    aliases: ClassVar[dict[str, str]] = {"start": "peak", "value": "peak"}
    ratios: ClassVar[dict[str, str]] = {"warmup_ratio": "warmup_steps"}
    """Keys that give a count as a share of `steps`, each with the key of that count."""

    warmup_steps: Count = 0
    warmup_start: float = 0.0
    offset: Count = 0
    min: float | None = None
    max: float | None = None
    unit: Literal["updates", "timesteps", "episodes", "tokens", "epochs"] = "updates"

    def curve(self, xp: Ops, n: Array, clock: Clock) -> Array:
        """The value `n` counts after the warm-up; `clock` is the exact count, warm-up included."""
        raise NotImplementedError

    @property
    def nominal(self) -> float:
        """The reference value, usually the peak. A rate that a host writes replaces it."""
        raise NotImplementedError

    def levels(self) -> Iterator[float]:
        """Values that the curve is told to reach, for range checks."""
        yield self.nominal

    def ramp(self, xp: Ops, x: Array) -> Array:
        """The warm-up's shape, from 0 at x = 0 to 1 at x = 1."""
        return x

    def after_warmup(self, xp: Ops, clock: Clock) -> Clock:
        """The `n` that `curve` gets, as an exact count."""
        return clock.since(xp, self.warmup_steps - self.offset)

    def at(self, xp: Ops, clock: Clock) -> Array:
        n, warmup = clock.value(xp) + float(self.offset), float(self.warmup_steps)
        if warmup:
            value = self.curve(xp, xp.maximum(n - warmup, 0.0), clock)
            ramp = self.warmup_start + (value - self.warmup_start) * self.ramp(xp, n / warmup)
            value = xp.where(n < warmup, ramp, value)
        else:
            value = self.curve(xp, n, clock)
        if self.min is not None:
            value = xp.maximum(value, self.min)
        return value if self.max is None else xp.minimum(value, self.max)

    @classmethod
    def read(cls, data: dict[str, Any], path: str, **ready: Any) -> "Schedule":
        """Read this kind of schedule. `ready` holds the fields that a subclass has read itself."""
        data, owner = cls._without_ratios(data, path), f"the {cls.kind} schedule"
        ready |= {key: x for key in LEVELS if isinstance(x := data.get(key), Traced)}
        return read_options(cls, data, path, owner, **ready)

    @classmethod
    def _without_ratios(cls, given: dict[str, Any], path: str) -> dict[str, Any]:
        data = dict(given)
        for ratio in filter(given.__contains__, cls.ratios):
            count, where = cls.ratios[ratio], join(path, ratio)
            if count in given:
                raise SpecError(f"{where}: give it or {count}, not both.")
            if "steps" not in given:
                raise SpecError(f"{where}: it is a share of steps, which is missing.")
            steps = read(given["steps"], PositiveCount, join(path, "steps"))
            data[count] = math.ceil(steps * read(data.pop(ratio), Fraction, where))
            if "steps" not in cls.__struct_fields__:
                data.pop("steps", None)
        return data

    def check(self) -> None:
        if isinstance(self.min, float) and isinstance(self.max, float) and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.warmup_start and not self.warmup_steps:
            raise ValueError("warmup_start needs warmup_steps")

    def to_data(self) -> dict[str, Any]:
        data = super().to_data()
        shared = {key: data.pop(key) for key in Schedule.__struct_fields__}
        return {"schedule": self.kind, **data, **shared}


KINDS: dict[str, type[Schedule]] = {}
S = TypeVar("S", bound=type[Schedule])


def kind(name: str) -> Callable[[S], S]:
    def register(cls: S) -> S:
        cls.kind = name
        KINDS[name] = cls
        return cls

    return register


class Function(Schedule, frozen=True, kw_only=True):
    """A Python callable of the update count."""

    kind: ClassVar[str] = "callable"

    function: Callable[[Any], Any]
    path: str
    first: float | None = None
    """The value at count 0. It is taken on reading, since inside a trace it would be no number."""
    traced_first: Any = None
    """The value at count 0 if the callable closes over a traced number. `first` is then None."""

    def at(self, xp: Ops, clock: Clock) -> Array:
        return xp.call(self.function, clock.low + clock.high * LIMB)

    @property
    def nominal(self) -> float:
        if isinstance(traced := self.traced_first, Traced):
            return cast(float, traced)
        if traced is not None:  # It is the bare array. As below, 0 counts as 1.
            return cast(float, traced + (traced == 0))
        first = float(self.function(0)) if self.first is None else self.first
        return first if first and math.isfinite(first) else 1.0

    def to_data(self) -> dict[str, Any]:
        raise SpecError(
            f"{self.path}: a Python callable cannot be saved, because specs and checkpoints are "
            f"data. Use a schedule instead: {', '.join(KINDS)}."
        )


class Auto(Schedule, frozen=True, kw_only=True):
    """A schedule with `steps: auto`. Its data keeps that word once it has a `length`."""

    kind: ClassVar[str] = "steps: auto"

    template: str
    """The schedule's data as JSON."""
    path: str
    sized: Schedule
    """The schedule for a run of `length`, or an endless one while that is None."""
    length: int | None = None

    def of(self, length: int) -> "Auto":
        sized = read_value(auto_steps.filled(self.to_data(), length), float, self.path)
        return replace(self, sized=sized, length=length)

    def at(self, xp: Ops, clock: Clock) -> Array:
        return self.sized.at(xp, clock)

    @property
    def nominal(self) -> float:
        return self.sized.nominal

    def levels(self) -> Iterator[float]:
        return self.sized.levels()

    def to_data(self) -> dict[str, Any]:
        return dict(json.loads(self.template))


def needs_length(path: str) -> SpecError:
    return SpecError(
        f"{path}: steps is auto, and nothing has given this run's length. Write the number, or "
        "train through the adapter of transformers, Lightning, Stable-Baselines3 or Keras's fit, "
        "or through the fit of an Approximator or a DecisionTransformer."
    )


Value = float | Schedule

_SHORTHANDS: dict[str, tuple[str, dict[str, Any]]] = {
    "staircase": ("exponential", {"staircase": True})
}


def read_value(data: Any, limits: Any, path: str, levels: Any = None) -> Value:
    """Read a number of the annotated type `limits`, a schedule or a callable.

    A schedule's stated values must fit `levels`, which defaults to `limits`.
    """
    if isinstance(data, (Schedule, Traced)):
        return cast(Value, data)  # The code that takes a `Value` checks for a `Traced`.
    if callable(data):
        first = data(0)
        if hasattr(first, "aval") and isinstance(value := of_array(first.reshape(())), Traced):
            return Function(function=data, path=path, traced_first=value)
        return Function(function=data, path=path, first=float(first))
    if not isinstance(data, Mapping):
        return float(read(data, limits, path))
    if "schedule" not in data:
        raise invalid(path, data, f"a number, or a dict with 'schedule': {', '.join(KINDS)}")
    if auto_steps.is_in(data):
        sized = cast(Schedule, read_value(auto_steps.endless(data), limits, path, levels))
        template = json.dumps(auto_steps.template(sized.to_data(), data))
        return Auto(template=template, path=path, sized=sized, unit=sized.unit)
    options = dict(data)
    name = choose(options.pop("schedule"), [*KINDS, *_SHORTHANDS], join(path, "schedule"))
    name, implied = _SHORTHANDS.get(name, (name, {}))
    schedule = KINDS[name].read(rename(implied | options, KINDS[name].aliases, path), path)
    stated = list(schedule.levels())
    if schedule.warmup_steps:
        stated.append(schedule.warmup_start)
    for level in (x for x in stated if not isinstance(x, Traced)):
        level = max(level, schedule.min) if isinstance(schedule.min, float) else level
        level = min(level, schedule.max) if isinstance(schedule.max, float) else level
        try:
            read(level, levels or limits, path)
        except SettingError as error:
            problem = f"{error.problem} The schedule reaches that value."
            raise SettingError(error.path, problem) from None
    return schedule


def nominal(value: Value) -> float:
    return value.nominal if isinstance(value, Schedule) else value


def evaluate(xp: Ops, value: Value, clock: Callable[[str], Clock]) -> Array:
    """The current value of a setting that cannot be negative; `clock` gives a unit's count."""
    if isinstance(value, float):
        return value
    return xp.maximum(value.at(xp, clock(value.unit)), 0.0)
