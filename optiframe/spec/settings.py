"""A spec's real-valued settings by their keys. They can change without a new plan or kernel."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from msgspec import inspect

from optiframe.base.fields import NonNegative, Options, join, type_of
from optiframe.base.ops import Array, Ops
from optiframe.base.traced import Traced, holds, unwrapped
from optiframe.params import ParamInfo
from optiframe.rules import Rule
from optiframe.schedules import Clock, Function, Schedule, Value, nominal
from optiframe.schedules.base import Auto
from optiframe.schedules.blocks import Real, bounds, reals, stand_in, with_reals
from optiframe.spec import probing
from optiframe.spec.groups import Group
from optiframe.spec.spec import Spec
from optiframe.stages.decay import WeightDecay

Values = Mapping[str, Array]
"""Values of settings by their keys. A setting that is missing has its value from the spec."""


class Block:
    """A rule, stage or group, with the key of each of its settings that can move."""

    def __init__(self, options: Any, prefix: str, fixed: dict[str, str] | None = None) -> None:
        self.options, self.prefix = options, prefix
        self.fixed = probing.fixed(options) if fixed is None else fixed
        bare = None if isinstance(options, Rule) else "value"  # `value` has the stage's key.
        self.places = {
            prefix if real.name == bare else join(prefix, real.name): real
            for real in reals(options)
            if real.field not in self.fixed
        }
        self.keys = frozenset(self.places)

    @functools.cached_property
    def _symbolic(self) -> Any:
        fields = {real.field for real in self.places.values()}
        return probing.symbolic(self.options, fields) if probing.tells_apart(self.options) else None

    def variant(self, info: ParamInfo) -> Hashable:
        """A key that two parameters share only if `for_param` treats them alike for any values."""
        try:
            found: Hashable = self._symbolic and self._symbolic.for_param(info)
        except Exception:  # It needs a setting as a Python number for this parameter.
            return info
        return found

    def bound(self, values: Values) -> Any:
        """A copy of the options in which the settings have these values."""
        if self.keys.isdisjoint(values):
            return self.options
        return with_reals(
            self.options, [(x, values[k]) for k, x in self.places.items() if k in values]
        )


@dataclasses.dataclass(eq=False)
class Setting:
    key: str
    value: Value
    """The number or schedule in the spec."""
    real: Real
    block: Block | None = None

    def __post_init__(self) -> None:
        self.is_rate = self.block is None or self._is(Group, "lr")
        self.is_scheduled = isinstance(self.value, Schedule)
        self.is_auto = isinstance(self.value, Auto)
        self.unit: str = getattr(self.value, "unit", "updates")
        self.is_traced = holds(self.value, Traced)
        self.is_unchecked = holds(self.value, (Traced, Function))
        """Whether the value is traced or a callable, and so may not be finite."""
        self.keeps_shape = self.is_scheduled and (self.is_rate or self._is(WeightDecay, "value"))
        """Whether a written number replaces only the schedule's peak, and not the schedule."""
        self.nominal = stand_in(self.value) if self.is_traced else float(nominal(self.value))
        low, high = bounds(self.real.kind)
        self._safe = -1e300 if low is None else low, 1e300 if high is None else high
        if self.block and self.real.field in getattr(self.block.options, "value_ranges", ()):
            low = 0.0  # A schedule may take a clipping limit to 0, though a number may not be 0.
        self._low, self._high = low, high
        self.is_fraction = high is not None and 0 < high <= 1

    def admits(self, value: float) -> bool:
        """A quick range check. It may refuse a valid number that is very near a bound."""
        low, high = self._safe
        return low <= value <= high

    def _is(self, kind: type, field: str) -> bool:
        return self.real.field == field and isinstance(self.block and self.block.options, kind)

    def peak(self, xp: Ops) -> Array:
        """`nominal`, or the traced array that it stands in for."""
        return xp.real(nominal(unwrapped(self.value))) if self.is_traced else self.nominal

    def at(self, xp: Ops, clock: Clock) -> Array:
        """The spec's value, held within the setting's range."""
        value: Array = unwrapped(self.value) if self.is_traced else self.value
        if not self.is_scheduled:
            return xp.real(value)
        value = value.at(xp, clock)
        if type(value) is float and self._safe[0] <= value <= self._safe[1]:
            return value
        value = xp.real(value)
        value = value if self._low is None else xp.where(value < self._low, self._low, value)
        return value if self._high is None else xp.where(value > self._high, self._high, value)


def blocks(spec: Spec) -> Iterator[Block]:
    yield Block(spec.rule, "")
    parts: list[tuple[Options | None, str]] = [(stage, stage.key) for stage in spec.stages()]
    for position, group in enumerate(spec.groups):
        path = f"groups[{position}]"
        parts += [(group, path), (group.rule, f"{path}.rule")]
        parts += [(group.weight_decay, f"{path}.weight_decay")]
    for options, prefix in [*parts, (spec.layer_decay, "layer_decay")]:
        if options is not None:
            yield Block(options, prefix)


def settings(spec: Spec, parts: Iterable[Block]) -> dict[str, Setting]:
    """The rate and then the settings of `parts`, which are the spec's `blocks`."""
    kind = type_of(NonNegative)
    assert isinstance(kind, inspect.FloatType)
    found = {"lr": Setting("lr", spec.lr, Real("lr", None, kind))}
    for block in parts:
        for key, real in block.places.items():
            found[key] = Setting(key, real.of(block.options), real, block)
    return found
