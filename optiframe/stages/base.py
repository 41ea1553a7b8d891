"""What a stage is."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from optiframe.base.fields import Options, invalid, read
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.errors import SpecError
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars, Slot, Slots
from optiframe.schedules.blocks import read_block

Flags = dict[str, Array]
"""By name, whether something happens in this update: Python bools, or arrays if traced."""

PREVIEW = "is_preview"
"""A counter for line searches. While it is 1, no period ends, so no stage makes the weights
jump."""


class Step(Protocol):
    """What a stage may ask of the update in progress."""

    xp: Ops
    summed: int
    """How many calls' gradients the update has added up."""
    norm: Array
    """The norm of the summed gradients over all parameters, for a stage that has `needs_norm`."""

    def counter(self, name: str) -> Array:
        """One of a stage's `counters`."""

    def ends_period(self, period: int) -> Array:
        """Whether the number of this update in the run is a multiple of `period`."""


@dataclasses.dataclass(slots=True)
class ParamUpdate:
    """One parameter on its way through the chain. Stages rebind the fields."""

    rule: Rule
    declared: dict[str, Slot]
    """The rule's slots."""
    stored: Array
    """The parameter before the update: in its own dtype, or with its remainder in float32."""
    old: Slots
    new: Slots
    """The slots that change."""
    p: Array = None
    """The parameter as the rule will see it."""
    g: Array = None
    change: Array = 0.0
    half: str | None = None
    """The dtype of `stored`, if it has 16 bits."""
    constraint: Callable[[Array], Array] | None = None
    info: Any = None
    """The parameter's or slice's `ParamInfo`. It is set in `before_rule` and `adjust_change`."""
    shares: Scalars | None = None
    """In a dry run, what this parameter adds to each `xp.total`."""
    _sum: tuple[Array, Array] = (None, None)

    def param(self, xp: Ops) -> Array:
        """The parameter with the change so far, as it would be stored."""
        if known_zero(self.change):
            return self.stored
        if self._sum[0] is not self.change:
            total = xp.widen(self.stored) + self.change
            self._sum = self.change, xp.as_stored(total, self.stored, self.half)
        return self._sum[1]

    def allowed(self, value: Array) -> Array:
        """A stage's new value for the parameter, after the parameter's constraint if it has one."""
        return self.constraint(value) if self.constraint else value

    def settle(self, param: Array) -> None:
        """Fix the value that `param` returns. Call this only after the last stage."""
        self._sum = self.change, param

    def jump(self, xp: Ops, condition: Array, target: Array) -> None:
        distance = xp.finite_or_zero(target - xp.widen(self.stored))  # An infinite weight stays.
        self.change = xp.where(condition, distance, self.change)


class Stage(Options, frozen=True):
    """A part of the chain around the rule: its annotated fields are its settings.

    As in a rule, the methods are pure, and branch on their arguments only with `xp.where`. Names in
    `k` and in the flags begin with the stage's key, since the rule's scalars share those dicts.

    Real-valued fields may move. `scalars` and `param_scalars` see the values in force, and hand the
    other methods what those need through `k`.
    """

    key: ClassVar[str]
    """The stage's key in the spec."""
    shorthands: ClassVar[tuple[str, ...]] = ()
    """Further keys that `read` looks at."""
    value_ranges: ClassVar[dict[str, Any]] = {}
    """The range of each field that is annotated as a `Value`."""
    takes_rows: ClassVar[bool] = True
    """Whether it gives the same result when it runs on only the rows of a sparse gradient."""
    edits_change: ClassVar[bool] = False
    """Whether the parameter may end up elsewhere than the rule sends it."""

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> Any:
        """Read the spec's attribute for this stage from the whole spec's data."""
        raise NotImplementedError

    @classmethod
    def of(cls, attribute: Any) -> "Stage | None":
        """The stage that the spec's attribute stands for, or None if it is off."""
        return attribute

    def for_param(self, info: ParamInfo) -> "Stage | None":
        """The stage for a parameter or a slice; None to leave it out."""
        return self

    def layout_key(self, info: ParamInfo) -> Hashable:
        """The part of `u.info` that the stage's numbers depend on."""
        return ()

    def counters(self) -> dict[str, float]:
        """Numbers of the run that are set between steps, with their first values."""
        return {}

    def slots(self) -> dict[str, Slot]:
        """The state for each parameter."""
        return {}

    def moving_copies(self) -> tuple[str, ...]:
        """The slots that pull the parameter to them. They start again if a user replaces it."""
        return ()

    def needs_norm(self) -> bool:
        """Whether `scalars` reads `step.norm`."""
        return False

    def restart_period(self) -> int | None:
        """The number of updates after which the rule's count and the rate's schedule restart."""
        return None

    def scalars(self, step: Step) -> Scalars:
        """The numbers that all parameters share."""
        return {}

    def flags(self, step: Step) -> Flags:
        """Flags for what happens in some updates only. The kernel has code for each combination."""
        return {}

    def param_flags(self, xp: Ops, done: Array, of_run: Array, missed: Array) -> Flags:
        """Further flags for parameters that have had `done` of the run's `of_run` updates.

        `missed` is the number of the latest updates in which they had no gradient.
        """
        return {}

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        """The numbers for parameters with this rule and rate, after `done` updates."""
        return {}

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        """Change `u.g` or `u.p`. Slots may change only in `after_rule`, which knows of skips."""

    def adjust_change(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        """Adjust the rule's `u.change`. For a sparse gradient, it holds only those rows."""

    def after_rule(self, xp: Ops, u: ParamUpdate, k: Scalars, flags: Flags) -> None:
        """Follow or move the whole parameter. Nothing may change unless `flags["applies"]`."""


S = TypeVar("S", bound=Stage)


def read_stage(
    cls: type[S], data: Mapping[str, Any], has_shorthand: bool = True, **ready: Any
) -> S | None:
    """Read a stage that is off, `true`, a dict, or a bare `value` or first setting."""
    given = data.get(cls.key)
    is_switch = isinstance(given, bool) or str(given).strip().lower() in ("true", "false")
    is_block = isinstance(given, Mapping) and "schedule" not in given
    if has_shorthand and not (given is None or is_switch or is_block):
        fields = cls.__struct_fields__
        given = {"value" if "value" in fields else fields[0]: given}
    block = read_switch(given, cls.key)
    return None if block is None else read_block(cls, block, cls.key, **ready)


def is_off(data: Any) -> bool:
    return data is None or data is False


def as_block(data: Any) -> Mapping[str, Any]:
    """The data as a dict of settings. A bare number or schedule stands for {value: ...}."""
    return data if isinstance(data, Mapping) and "schedule" not in data else {"value": data}


def read_switch(data: Any, path: str) -> Mapping[str, Any] | None:
    """The settings of a stage that `true` turns on with its defaults; None if it is off."""
    if isinstance(data, Mapping):
        return data
    try:
        return {} if data is not None and read(data, bool, path) else None
    except SpecError:
        raise invalid(path, data, "true, false or a dict") from None
