"""What an update rule is, and the registry of rules."""

import re
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from optiframe.base.fields import Options, squash
from optiframe.base.ops import Array, Ops
from optiframe.base.traced import Traced
from optiframe.params import ParamInfo
from optiframe.params.places import Places

Scalars = dict[str, Array]
Slots = dict[str, Array]
UNSET = -1.0
"""The start of a slot that its first gradient fills. A shared count cannot show which is first."""


class Slot(NamedTuple):
    """An array of state that a rule keeps for each parameter."""

    start: float | Literal["param"] | Places = 0.0
    """Each element's first value, "param" for a copy of the parameter, or the elements'
    `Places`."""
    shape: tuple[int, ...] | None = None
    """None for the parameter's shape."""
    dtype: Literal["int16"] | None = None
    """None for the dtype that updates are computed in. Only the remainder's slot has another."""

    def first_value(self, xp: Ops, param: Array, members: int | None = None) -> Array:
        """A new array with the slot's first value. `param` may be stacked for an ensemble."""
        param = xp.widen(param)
        if self.start == "param":
            return xp.copy(param)
        shape = self.shape if self.shape is None or members is None else (members, *self.shape)
        if isinstance(self.start, Places):
            return xp.full(None, 0.0, param) + xp.spread(self.start.values(), param)
        if isinstance(self.start, Traced):
            return xp.full(shape, 0.0, param) + xp.cast(self.start.array, param)
        value = xp.full(shape, float(self.start), param)
        return xp.astype(value, getattr(xp.lib, self.dtype)) if self.dtype else value


class Rule(Options, frozen=True):
    """An update rule: its annotated fields are its spec keys, and its methods are pure.

    `scalars` runs once per update and `update` once per parameter. Either may branch in Python on
    `self`, but only with `xp.where` on its arguments, which may be traced.

    A real-valued field may move during a run, and then holds an array. The shipped rules read such
    fields only in `scalars`. For any other rule, `spec.probing` finds out which fields can move.
    """

    name: ClassVar[str]
    default_lr: ClassVar[float] = 1e-3
    default_decay: ClassVar[float] = 0.0
    decay_mode: ClassVar[str | None] = None
    """What a bare `weight_decay` number means; None if libraries disagree."""
    own_decay: ClassVar[str | None] = None
    """A decay mode that `update` applies itself, reading `k["weight_decay"]`."""
    masks_own_decay: ClassVar[bool] = False
    """`update` makes that decay cautious if `k` has the name "weight_decay.cautious"."""
    carried: ClassVar[dict[str, float]] = {}
    """Scalars kept between updates, with first values. `scalars` gets and returns them by name."""
    canonical: ClassVar[bool] = False
    """`update` sees kernels as (outputs, inputs, *window) on every framework."""
    reads_param: ClassVar[bool] = True
    """False if `update` ignores `p`, so that the chain need not decay `p` for it."""
    decomposes: ClassVar[bool] = False
    """`update` calls `xp.eigh`, which TensorFlow's XLA only approximates."""
    lazy: ClassVar[bool] = False
    """Rows without a gradient are left alone."""
    requires: ClassVar[tuple[str, ...]] = ()
    """Chain stages that are part of the rule, and so are on by default."""
    refuses: ClassVar[dict[str, str]] = {}
    """Chain stages that make no sense with the rule, each with the reason."""
    start_options: ClassVar[tuple[str, ...]] = ()
    """Real-valued fields that only give a slot's first value, and so cannot move."""
    slot_switches: ClassVar[tuple[str, ...]] = ()
    """Real-valued fields that need a slot unless they are 0."""

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        """The state for a parameter of this canonical shape."""
        return {}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        """The numbers that all elements share at update t = 1, 2, ..."""
        return {"lr": lr}

    def periodic_scalars(self, xp: Ops, done: Array) -> Scalars:
        """Further scalars from the integer `done` = t - 1. A float32 t is inexact past 2^24."""
        return {}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        """The change to add to `p` and the new slots, from the gradient, slots and scalars."""
        raise NotImplementedError

    def for_param(self, info: ParamInfo) -> "Rule":
        """The rule that updates this parameter."""
        return self

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        """The part of a layout that a `canonical` rule's numbers depend on.

        A layout lists the stored axes that make up each canonical axis.
        """
        return layout

    def evaluation(self, xp: Ops, p: Array, s: Slots) -> Array | None:
        """The weights to evaluate with, if the rule keeps an average of its own."""
        return None

    def after_replacement(self, xp: Ops, p: Array, s: Slots) -> Slots:
        """New values for the slots that would pull the weights back after a user sets them to `p`.

        Slots that start as a copy of the parameter become `p` in any case.
        """
        return {}

    @property
    def keeps_average(self) -> bool:
        return type(self).evaluation is not Rule.evaluation

    def to_data(self) -> dict[str, Any]:
        return {"name": self.name, **super().to_data()}


ESTIMATED = "estimated."
"""The prefix in `k` of an estimate that this update has revised."""


class EstimatingRule(Rule, frozen=True):
    """A rule with estimates for the whole run, which each update revises from sums over the model.

    `scalars` finds the old estimates in `carried`, and `update` finds the new ones in `k`.
    """

    shared_options: ClassVar[tuple[str, ...]] = ()
    """The options that the estimates depend on. A host's groups cannot differ in them."""
    running_sums: ClassVar[tuple[str, ...]] = ()
    """The estimates that start again when any parameter's slots do."""

    def estimates(self) -> dict[str, float]:
        """The estimates' first values, by name."""
        raise NotImplementedError

    def totals(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> Scalars:
        """One parameter's share of the sums."""
        raise NotImplementedError

    def estimate(self, xp: Ops, old: Scalars, totals: Scalars) -> Scalars:
        raise NotImplementedError


RULES: dict[str, type[Rule]] = {}
R = TypeVar("R", bound=type[Rule])

SPEC_KEYS = {
    *("name", "dialect", "format", "extends", "params", "lr", "learning_rate", "accumulate"),
    *("maximize", "clip_norm", "clip_value", "adaptive_clip", "centralize", "gradient_noise"),
    *("cautious", "weight_decay", "decoupled_weight_decay", "clip_update", "lookahead"),
    *("moving_average", "sam", "line_search", "subsample", "multi_step", "groups", "layer_decay"),
    *("parameters", "precision", "on_nonfinite", "count", "tensors", "max_skips"),
}
"""The keys that stand beside a rule's options in a spec or a param group. The stages import this
module, so the list cannot come from them; a test ties it to `spec.chain_keys()`."""


def is_shipped(rule: Rule | type[Rule]) -> bool:
    """Whether optiframe defines this rule's class. A user's subclass is not shipped."""
    return rule.__module__.startswith("optiframe.")


def rule_named(name: object) -> type[Rule] | None:
    """The registered rule of this name in any spelling, or None."""
    return next((cls for known, cls in RULES.items() if squash(known) == squash(str(name))), None)


def register_rule(name: str, *, replace: bool = False) -> Callable[[R], R]:
    """Class decorator that makes a `Rule` available to specs as `name`.

    A name that another class has taken is an error, unless `replace` is true.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"register_rule takes a lower-case name such as 'my_rule', got {name!r}")

    def register(cls: R) -> R:
        if not (isinstance(cls, type) and issubclass(cls, Rule)) or cls.update is Rule.update:
            raise TypeError(f"{cls!r} must subclass optiframe.Rule and define update()")
        if clashes := SPEC_KEYS.intersection(cls.__struct_fields__):
            raise ValueError(f"the option names {sorted(clashes)} belong to the chain")
        if is_shipped(cls) and vars(cls).get("name", name) != name:
            raise ValueError(f"{cls.name} keeps its name; register a subclass of it as {name!r}")
        for taken in [x for x in RULES if squash(x) == squash(name)]:
            other = RULES[taken]
            # A notebook cell that runs again defines its class a second time.
            is_rerun = (other.__module__, other.__qualname__) == (cls.__module__, cls.__qualname__)
            if not (replace or is_rerun):
                raise ValueError(
                    f"the rule name {name!r} is taken by {other.__qualname__}. Choose another "
                    "name, or pass replace=True to use your class in its place."
                )
            del RULES[taken]
        cls.name = name
        RULES[name] = cls
        return cls

    return register


def either_way_round(layout: tuple[tuple[int, ...], ...]) -> Hashable:
    """The `layout_key` of a rule that treats a matrix and its transpose alike."""
    return frozenset(map(frozenset, layout)) if len(layout) == 2 else layout
