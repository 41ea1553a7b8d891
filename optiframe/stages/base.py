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
    """The base class of stages. A stage edits the gradient before the rule, or the change after it.

    Subclass it with `frozen=True`, define `gradient`, `change` or both, and decorate the class with
    `register_stage`. The annotated fields of the class are the stage's settings. [Adding a rule or
    a stage](../rules.md#a-stage) has whole examples.

    The methods must be pure. They may branch in Python on `self` and on shapes, but on arrays and
    scalars only with `xp.where`. A stage's slots and scalars are its own, so they may have the same
    names as those of the rule or of another stage.

    The methods from `read` on are for a stage that needs more, as the weight decay and lookahead
    do. Those methods may change between releases. They work on the slots and scalars of the rule
    and of all stages. Those that work on arrays see a moving setting's value only through `k`.

    Set the attributes below in the class's body without an annotation, or with `ClassVar`.

    Attributes:
        key: The stage's key in specs. `register_stage` sets it.
        canonical: If true, `gradient` and `change` see each kernel as (outputs, inputs, *window) on
            every framework, and the slots of the parameter's shape in the same layout. A kernel
            that optiframe gets without its layer stays as it is stored. The default is False.
        carried: The scalars that each parameter keeps between updates, with their first values.
            `scalars` gets the old values, and returns the new ones under the same names.
    """

    key: ClassVar[str]
    canonical: ClassVar[bool] = False
    carried: ClassVar[dict[str, float]] = {}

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
        """Declare the state that is kept for one parameter.

        In the optimizer's state, a slot's name starts with the stage's key. So the slot `m` of the
        stage `damp` is saved as `damp_m`.

        Args:
            shape: The parameter's `canonical_shape`, in which a kernel is (outputs, inputs,
                *window). For a stack, such as a layer of experts, it is the shape of one slice.

        Returns:
            A `Slot` for each name. By default there are none.
        """
        return {}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        """Compute the numbers that all elements share in one update, such as a bias correction.

        The method runs in float64 where the framework has it. Parameters that have had equally many
        updates share one call.

        `t` and `lr` are Python numbers only on NumPy and on torch's CPU, outside an ensemble.
        Elsewhere they are arrays, and `t` may be a vector over the parameters. So write
        `xp.where(t > 1, a, b)` and `xp.sqrt(t)`, which work everywhere.

        Args:
            xp: The array operations.
            t: The number of this update for the parameter, counted from 1.
            lr: The parameter's learning rate in this update, after its schedule and its group.
            carried: The values that the previous update returned for the names in the class
                attribute `carried`. The first update gets their first values.

        Returns:
            The numbers by name, which `gradient` and `change` get as `k`. The names must be the
            same for every `t`, and must include each name in `carried`. By default the result is
            `{"lr": lr}`.
        """
        return {"lr": lr}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        """Edit one parameter's gradient before the rule gets it.

        Args:
            xp: The array operations.
            p: The parameter's weights before this update, in at least float32.
            g: The gradient, as the earlier stages left it.
            s: This stage's slots for the parameter, by name.
            k: The numbers that this stage's `scalars` returned for this update, by name.

        Returns:
            The gradient to hand on, with the shape of `g`, and a dict of the new slots. Every
            declared slot must be returned by this method or by `change`.
        """
        return g, s

    def change(
        self, xp: Ops, p: Array, g: Array, change: Array, s: Slots, k: Scalars
    ) -> tuple[Array, Slots]:
        """Edit one parameter's change after the rule has computed it.

        Args:
            xp: The array operations.
            p: The parameter's weights before this update, in at least float32.
            g: The gradient that the rule saw.
            change: What would be added to `p`, as the rule and the earlier stages left it. It
                already has the learning rate and the minus sign, so under plain SGD it is `-lr *
                g`.
            s: This stage's slots for the parameter, by name. If the stage also has a `gradient`,
                the slots are as that method left them.
            k: The numbers that this stage's `scalars` returned for this update, by name.

        Returns:
            The change to hand on, with the shape of `p`, and a dict of the new slots. Every
            declared slot must be returned by this method or by `gradient`.
        """
        return change, s

    def for_param(self, info: ParamInfo) -> "Stage | None":
        """Choose the stage's settings for one parameter, or leave the parameter out.

        Args:
            info: The parameter's name, role and shape. For a stack, such as a layer of experts, it
                describes one slice.

        Returns:
            `self`, which is the default, or a copy with other settings from
            `msgspec.structs.replace`. None turns the stage off for this parameter.
        """
        return self

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        """Tell which part of a parameter's layout a `canonical` stage's numbers depend on.

        optiframe has to guess the layout of a kernel that it gets without its layer. It warns of
        that guess if this method gives different keys for a matrix and its transpose.

        Args:
            layout: For each canonical axis, the stored axes that make it up. A matrix that is
                stored as (inputs, outputs) has the layout `((1,), (0,))`.

        Returns:
            A value that is equal for all layouts that give the same numbers. By default it is the
            whole layout. Return `frozenset(layout)` if the order of the axes does not matter.
        """
        return layout

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "Stage | None":
        """Build the stage from a spec. Override this to accept a form of your own.

        By default, the stage's key takes `true`, `false`, a dict of settings, or a bare number or
        schedule. This method may change between releases.

        Args:
            data: The whole spec as plain data. The stage's own part is under `cls.key`.
            rule: The spec's rule.

        Returns:
            The stage, or None if the spec does not turn it on.

        Raises:
            SpecError: A setting is unknown, missing or out of its range.
        """
        return read_stage(cls, data)

    def step_scalars(self, step: Step) -> Scalars:
        """Compute scalars that all parameters share, and that the rule and all stages can read.

        A stage that defines this method or `param_scalars` does not get the default `scalars`. This
        method may change between releases.

        Args:
            step: The [update in progress](../rules.md#stages-that-need-more).

        Returns:
            The numbers by name. This stage's `gradient` and `change` find the name `<key>.x` as
            `k["x"]`, where `<key>` is the stage's key.
        """
        return {}

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        """Compute scalars that depend on a parameter's rule, learning rate or count of updates.

        This method may change between releases.

        Args:
            step: The [update in progress](../rules.md#stages-that-need-more).
            rule: The parameter's rule.
            lr: The parameter's learning rate in this update.
            done: The number of updates that the parameter has had before this one, as an integer.

        Returns:
            The numbers, named as in `step_scalars`.
        """
        return {}

    def needs_norm(self) -> bool:
        """Tell whether the stage needs the norm of all gradients.

        This method may change between releases.

        Returns:
            True if `step_scalars` calls `step.norm_for`. The default is False.
        """
        return False

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        """Change the gradient or the weights that the rule sees, by assigning `u.g` or `u.p`.

        The method must not write a slot. For a sparse gradient, `u.g` and `u.p` hold only the
        gradient's rows. This method may change between releases.

        Args:
            xp: The array operations.
            u: The [parameter that is being updated](../rules.md#stages-that-need-more).
            k: The scalars of the rule and of all stages, by their full names.
        """

    def adjust_change(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        """Edit the rule's change, by assigning `u.change`.

        The method must not write a slot. This method may change between releases.

        Args:
            xp: The array operations.
            u: The [parameter that is being updated](../rules.md#stages-that-need-more).
            k: The scalars of the rule and of all stages, by their full names.
        """

    def flags(self, step: Step) -> Flags:
        """Compute flags for work that `after_rule` does in some updates only.

        On torch, optiframe compiles code for each combination of flags. This method may change
        between releases.

        Args:
            step: The [update in progress](../rules.md#stages-that-need-more).

        Returns:
            The flags by name, such as `step.ends_period(6)` for every sixth update. Each is a
            Python bool, or an array in a traced step.
        """
        return {}

    def param_flags(self, xp: Ops, done: Array, of_run: Array, missed: Array) -> Flags:
        """Compute further flags for `after_rule`, which depend on a parameter's own counts.

        This method may change between releases.

        Args:
            xp: The array operations.
            done: The number of updates that the parameter has had before this one.
            of_run: The number of updates that the run has had before this one.
            missed: The number of the latest updates in which the parameter had no gradient.

        Returns:
            The flags by name, as in `flags`.
        """
        return {}

    def after_rule(self, xp: Ops, u: ParamUpdate, k: Scalars, flags: Flags) -> None:
        """Follow the finished weights, as the moving average does, or move them, as lookahead does.

        The method sees the whole parameter, and writes new slots into `u.new`. It also runs in an
        update that is skipped, so it must change nothing unless `flags["applies"]` is true. This
        method may change between releases.

        Args:
            xp: The array operations.
            u: The [parameter that is being updated](../rules.md#stages-that-need-more).
            k: The scalars of the rule and of all stages, by their full names.
            flags: The results of every stage's `flags` and `param_flags`, and `"applies"`.
        """

    def restart_period(self) -> int | None:
        """Tell how often the rule's count and the learning rate's schedule start again.

        Lookahead uses this for `reset_state`. This method may change between releases.

        Returns:
            The number of updates between restarts, or None for no restarts, which is the default.
        """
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
