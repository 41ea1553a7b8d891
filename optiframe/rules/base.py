"""What an update rule is, and the registry of rules."""

import inspect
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
    """An array of state that a rule or stage keeps for each parameter."""

    start: float | Literal["param", "places"] | Places = 0.0
    """Each element's first value, or "param" for a copy of the parameter. For "places", the plan
    puts in `Places`, which tell the model's elements apart."""
    shape: tuple[int, ...] | None = None
    """None for the parameter's shape."""
    dtype: Literal["int16", "int8", "float16", "bfloat16"] | None = None
    """None for the dtype that updates are computed in. Only the plan gives a slot another."""
    pulls: bool | None = None
    """Whether the slot pulls the parameter to it, and so starts again from weights that a user
    replaces. None means that it does if it starts as "param"."""
    kind: Literal["signed", "positive", "exact"] | None = None
    """How `precision.state` may round the slot. A `signed` one, such as a momentum, may become zero
    where it is tiny beside its neighbours. A `positive` one, such as a second moment, never does,
    and holds no negative number but its `start`. An `exact` one is not rounded, and nor is one that
    declares nothing."""

    @property
    def is_exact(self) -> bool:
        """Whether the slot is known to need all its digits, as a copy of the weights does."""
        return self.kind == "exact" or self.start == "param" or bool(self.pulls)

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
        if self.dtype == "bfloat16":
            return xp.to_bfloat16(value)
        return xp.astype(value, getattr(xp.lib, self.dtype)) if self.dtype else value


SIGNED, POSITIVE, EXACT = Slot(kind="signed"), Slot(kind="positive"), Slot(kind="exact")


class Rule(Options, frozen=True):
    """An update rule: its annotated fields are its spec keys, and its methods are pure.

    `scalars` runs once per update and `update` once per parameter. Either may branch in Python on
    `self`, but only with `xp.where` on its arguments, which may be traced.

    A real-valued field may move during a run, and then holds an array. `spec.probing` finds out
    which fields can.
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
    """`update` decomposes matrices through `xp.lib`. Calls of `xp`'s own are found by probing."""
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

    @property
    def has_sums(self) -> bool:
        """Whether the rule derives the parameter from sums of its own, as FTRL does."""
        return type(self).after_replacement is not Rule.after_replacement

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
STAGES: dict[str, Any] = {}
"""`stages.registry` fills this. It is here since a rule's options share a dict with its keys."""
R = TypeVar("R", bound=type[Rule])

SPEC_KEYS = {
    *("name", "dialect", "format", "extends", "params", "lr", "learning_rate", "groups"),
    *("decoupled_weight_decay", "layer_decay", "parameters", "precision", "on_nonfinite", "count"),
    *("tensors", "max_skips"),
}
"""The keys, other than the stages', that stand beside a rule's options in a spec or a param group.
A test ties them to `spec.chain_keys()`."""

_FIRST: dict[tuple[bool, str], type] = {}
"""The first class that each name had, by whether it is a rule's name and its squashed form."""


def is_original(part: Any) -> bool:
    """Whether a rule or stage, or its class, is what its name first stood for.

    Presets and the tables of other libraries were written for that class. The variants that its
    `for_param` gives are in its module, and count as the same.
    """
    cls = part if isinstance(part, type) else type(part)
    is_rule = issubclass(cls, Rule)
    first = _FIRST.get((is_rule, squash(getattr(cls, "name" if is_rule else "key"))))
    return first is not None and issubclass(cls, first) and cls.__module__ == first.__module__


def claim(registry: dict[str, Any], name: str, cls: type, replace: bool) -> str | None:
    """Check that a class may take a name. Return the spelling under which it is taken, if it is."""
    is_rule = issubclass(cls, Rule)
    taken = next((known for known in registry if squash(known) == squash(name)), None)
    if taken is not None:
        other = registry[taken]
        # A notebook cell that runs again defines its class a second time.
        is_rerun = (other.__module__, other.__qualname__) == (cls.__module__, cls.__qualname__)
        if not (replace or is_rerun):
            raise ValueError(
                f"the {'rule' if is_rule else 'stage'} name {name!r} is taken by "
                f"{other.__qualname__}. Choose another name, or pass replace=True to use your "
                "class in its place."
            )
    _FIRST.setdefault((is_rule, squash(name)), cls)
    return taken


def check_signatures(cls: type, base: type, methods: tuple[str, ...]) -> None:
    """Refuse a class whose methods cannot be called as those of `base` are."""
    for method in methods:
        if (own := getattr(cls, method)) is getattr(base, method):
            continue
        code = getattr(base, method).__code__
        names = code.co_varnames[: code.co_argcount]
        is_plain = inspect.isfunction(inspect.getattr_static(cls, method))
        if is_plain and own.__code__.co_argcount != len(names):
            try:
                inspect.signature(own).bind(*names)
            except TypeError:
                expected = ", ".join(names)
                raise TypeError(f"{cls.__name__}.{method} must take ({expected})") from None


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
        check_signatures(cls, Rule, ("update", "slots", "scalars", "for_param"))
        if clashes := {*SPEC_KEYS, *STAGES}.intersection(cls.__struct_fields__):
            raise ValueError(f"the option names {sorted(clashes)} belong to the chain")
        own = vars(cls).get("name", name)
        is_second_name = own != name and cls in (RULES.get(own), _FIRST.get((True, squash(own))))
        if is_second_name and (RULES.get(own) is not cls or rule_named(name) not in (None, cls)):
            raise ValueError(f"{cls.name} keeps its name; register a subclass of it as {name!r}")
        if taken := claim(RULES, name, cls, replace):
            del RULES[taken]
        if not is_second_name:
            cls.name = name
        RULES[name] = cls
        return cls

    return register


def either_way_round(layout: tuple[tuple[int, ...], ...]) -> Hashable:
    """The `layout_key` of a rule that treats a matrix and its transpose alike."""
    return frozenset(map(frozenset, layout)) if len(layout) == 2 else layout
