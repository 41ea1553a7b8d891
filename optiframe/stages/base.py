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

    def norm_for(self, stage: "Stage") -> Array | None:
        """The norm of the summed gradients, for a stage that has `needs_norm`.

        It is None if the stage lacks some parameters, or an earlier stage changes the gradients.
        """

    def counter(self, name: str) -> Array:
        """One of a solver's `counters`."""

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
    of_stages: dict[str, Slot] = dataclasses.field(default_factory=dict)
    """The slots of the stages that have a `gradient` or a `change`."""
    p: Array = None
    """The parameter as the rule will see it."""
    g: Array = None
    change: Array = 0.0
    half: str | None = None
    """The dtype of `stored`, if it has 16 bits."""
    constraint: Callable[[Array], Array] | None = None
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

    A stage defines `gradient`, `change` or both. All else that it needs is as in a `Rule`: the
    methods are pure, and branch on their arguments only with `xp.where`. The names of its slots and
    scalars are its own, so they may be those of the rule or of another stage.

    The methods from `read` on are for a stage that needs more, as the decay and lookahead do. They
    work on the whole chain's slots and scalars, and see the settings in force only through `k`.
    """

    key: ClassVar[str]
    """The stage's key in the spec, which `register_stage` sets."""
    canonical: ClassVar[bool] = False
    """`gradient` and `change` see kernels as (outputs, inputs, *window) on every framework."""
    carried: ClassVar[dict[str, float]] = {}
    """Scalars kept between updates, with first values. `scalars` gets and returns them by name."""

    has_shorthand: ClassVar[bool] = True
    """Whether a bare number or schedule in the spec stands for `value`, or the first setting."""
    shorthands: ClassVar[tuple[str, ...]] = ()
    """Further keys that `read` looks at."""
    value_ranges: ClassVar[dict[str, Any]] = {}
    """The range of each field that is annotated as a `Value`."""
    slot_prefix: ClassVar[str | None] = None
    """What the slots' names start with in the state. None means the key and an underscore."""
    takes_rows: ClassVar[bool] = False
    """Whether `gradient` and `change` may be given only the rows of a sparse gradient."""
    governs_step: ClassVar[bool] = False
    """Whether the stage decides how the whole step runs, so that no group can turn it off."""

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        """The state for a parameter of this canonical shape."""
        return {}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        """The numbers that all elements share at update t = 1, 2, ..."""
        return {"lr": lr}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        """The gradient to hand on to the rule, and the new slots."""
        return g, s

    def change(
        self, xp: Ops, p: Array, g: Array, change: Array, s: Slots, k: Scalars
    ) -> tuple[Array, Slots]:
        """The change to add to `p`, and the new slots. `g` is the gradient that the rule saw."""
        return change, s

    def for_param(self, info: ParamInfo) -> "Stage | None":
        """The stage for a parameter or a slice; None to leave it out."""
        return self

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        """The part of a layout that a `canonical` stage's numbers depend on."""
        return layout

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Stage | None":
        """Read the stage from the whole spec's data. None means that it is off."""
        return read_stage(cls, data)

    def step_scalars(self, step: Step) -> Scalars:
        """Scalars for the whole chain, which all parameters share.

        This takes the place of the default `scalars`. A name `<key>.x` is `x` in the stage's `k`.
        """
        return {}

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        """Like `step_scalars`, for parameters with this rule and rate, after `done` updates."""
        return {}

    def needs_norm(self) -> bool:
        """Whether `step_scalars` calls `step.norm_for`."""
        return False

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        """Change `u.g` or `u.p`, but no slot. For a sparse gradient, they hold only its rows."""

    def adjust_change(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        """Adjust the rule's `u.change`, but no slot."""

    def flags(self, step: Step) -> Flags:
        """Flags for what happens in some updates only. The kernel has code for each combination."""
        return {}

    def param_flags(self, xp: Ops, done: Array, of_run: Array, missed: Array) -> Flags:
        """Further flags for parameters that have had `done` of the run's `of_run` updates.

        `missed` is the number of the latest updates in which they had no gradient.
        """
        return {}

    def after_rule(self, xp: Ops, u: ParamUpdate, k: Scalars, flags: Flags) -> None:
        """Follow or move the whole parameter. Nothing may change unless `flags["applies"]`."""

    def restart_period(self) -> int | None:
        """The number of updates after which the rule's count and the rate's schedule restart."""
        return None


def defines(stage: Stage | type[Stage], *methods: str) -> bool:
    """Whether the stage overrides any of these methods of `Stage`."""
    cls = stage if isinstance(stage, type) else type(stage)
    return any(getattr(cls, method) is not getattr(Stage, method) for method in methods)


def is_like_a_rule(stage: Stage) -> bool:
    """Whether the stage has a `gradient` or a `change`."""
    cls = type(stage)
    return cls.gradient is not Stage.gradient or cls.change is not Stage.change


def stored_name(stage: Stage, name: str) -> str:
    """The name that a stage's slot has in the state, and so in `u.old` and `u.new`."""
    return f"{stage.key}_{name}" if stage.slot_prefix is None else stage.slot_prefix + name


S = TypeVar("S", bound=Stage)


def read_stage(cls: type[S], data: Mapping[str, Any], **ready: Any) -> S | None:
    """Read a stage that is off, `true`, a dict, or a bare `value` or first setting."""
    given = data.get(cls.key)
    is_switch = isinstance(given, bool) or str(given).strip().lower() in ("true", "false")
    is_block = isinstance(given, Mapping) and "schedule" not in given
    if not (given is None or is_switch or is_block) and (field := bare_field(cls)):
        given = {field: given}
    block = read_switch(given, cls.key)
    return None if block is None else read_block(cls, block, cls.key, **ready)


def bare_field(cls: type[Stage]) -> str | None:
    """The setting that a bare number or schedule stands for, if there is one."""
    fields = cls.__struct_fields__ if cls.has_shorthand else ()
    return "value" if "value" in fields else next(iter(fields), None)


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
