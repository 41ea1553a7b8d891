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
"""A dict from names to numbers that all elements share. `k` and `carried` have this type."""
Slots = dict[str, Array]
"""A dict from the names of one parameter's slots to their arrays. `s` has this type."""
UNSET = -1.0
"""The start of a slot that its first gradient fills. A shared count cannot show which is first."""


class Slot(NamedTuple):
    """The declaration of a slot, which is an array of state that is kept for each parameter.

    The `slots` method of a rule or stage returns these. `Slot()` is an array of zeros with the
    parameter's shape.

    Attributes:
        start: The first value of each element, or `"param"` for a copy of the parameter. Such a
            copy starts again when you replace the weights, and cannot have a `shape` of its own.
        shape: The slot's shape as a tuple, or None for the parameter's shape.
        dtype: Leave this as None, which means the dtype that updates are computed in. optiframe
            sets it for slots that it stores in fewer bits.
        pulls: Whether the slot pulls the parameter towards itself, as lookahead's slow weights do.
            Such a slot starts again from weights that you replace. None means that the slot pulls
            if it starts as `"param"`.
        kind: How `precision.state` may round the slot to [save memory](../memory.md). A `"signed"`
            slot, such as a momentum, may become zero where it is tiny beside its neighbours. A
            `"positive"` slot, such as a second moment, is never rounded to zero, and must hold no
            negative number other than its `start`. With `"exact"` or None, the slot is not rounded.
    """

    start: float | Literal["param", "places"] | Places = 0.0
    """For "places", the plan puts in `Places`, which tell the model's elements apart."""
    shape: tuple[int, ...] | None = None
    dtype: Literal["int16", "int8", "float16", "bfloat16"] | None = None
    pulls: bool | None = None
    kind: Literal["signed", "positive", "exact"] | None = None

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
    """The base class of update rules. A rule turns a gradient into a change of the weights.

    Subclass it with `frozen=True`, define `update`, and decorate the class with `register_rule`.
    The annotated fields of the class are the rule's settings, and become keys of the spec. [Adding
    a rule or a stage](../rules.md) has whole examples.

    The methods must be pure. They may branch in Python on `self` and on shapes, but on arrays and
    scalars only with `xp.where`. A `float` field can be scheduled or written during a run if the
    methods only compute with it. The field may then hold an array.

    Set the attributes below in the class's body without an annotation, or with `ClassVar`.

    Attributes:
        name: The rule's name in specs. `register_rule` sets it.
        default_lr: The learning rate of a spec that gives none. The default is 1e-3.
        default_decay: The weight decay of a spec that gives none. The default is 0.
        decay_mode: The mode that a bare `weight_decay` number has, such as `"decoupled"` or `"l2"`.
            With the default of None, a spec that has a decay must give its mode.
        carried: The scalars that each parameter keeps between updates, with their first values.
            `scalars` gets the old values, and returns the new ones under the same names.
        canonical: If true, `update` sees each kernel as (outputs, inputs, *window) on every
            framework, and the slots of the parameter's shape in the same layout. A kernel that
            optiframe gets without its layer stays as it is stored. The default is False.
        refuses: The stages that make no sense with the rule, as in `{"lookahead": "the reason"}`. A
            spec that has such a stage is a `SpecError`, which gives the reason.
    """

    name: ClassVar[str]
    default_lr: ClassVar[float] = 1e-3
    default_decay: ClassVar[float] = 0.0
    decay_mode: ClassVar[str | None] = None
    own_decay: ClassVar[str | None] = None
    """A decay mode that `update` applies itself, reading `k["weight_decay"]`."""
    masks_own_decay: ClassVar[bool] = False
    """`update` makes that decay cautious if `k` has the name "weight_decay.cautious"."""
    carried: ClassVar[dict[str, float]] = {}
    canonical: ClassVar[bool] = False
    reads_param: ClassVar[bool] = True
    """False if `update` ignores `p`, so that the chain need not decay `p` for it."""
    decomposes: ClassVar[bool] = False
    """`update` decomposes matrices through `xp.lib`. Calls of `xp`'s own are found by probing."""
    lazy: ClassVar[bool] = False
    """Rows without a gradient are left alone."""
    requires: ClassVar[tuple[str, ...]] = ()
    """Chain stages that are part of the rule, and so are on by default."""
    refuses: ClassVar[dict[str, str]] = {}
    start_options: ClassVar[tuple[str, ...]] = ()
    """Real-valued fields that only give a slot's first value, and so cannot move."""
    slot_switches: ClassVar[tuple[str, ...]] = ()
    """Real-valued fields that need a slot unless they are 0."""

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        """Declare the state that is kept for one parameter.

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
            The numbers by name, which `update` gets as `k`. The names must be the same for every
            `t`, and must include each name in `carried`. By default the result is `{"lr": lr}`. No
            name may be `shrink`, which the weight decay uses, or start with a stage's key and a
            dot.
        """
        return {"lr": lr}

    def periodic_scalars(self, xp: Ops, done: Array) -> Scalars:
        """Further scalars from the integer `done` = t - 1. A float32 t is inexact past 2^24."""
        return {}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        """Compute one parameter's change and its new slots. Every rule defines this method.

        Args:
            xp: The array operations.
            p: The parameter's weights, in at least float32. A decoupled or unscaled weight decay
                has already shrunk them, unless that decay is cautious.
            g: The gradient, after the stages that edit it, such as clipping and an `l2` decay.
            s: The parameter's slots from the previous update, by name.
            k: The numbers that `scalars` returned for this update, by name.

        Returns:
            The change and a dict of the new slots. The change has the shape of `p` and is added to
            the weights, so plain SGD returns `-k["lr"] * g, {}`. Leave the weight decay out, since
            optiframe adds it. The dict must have every declared slot, even an unchanged one.
        """
        raise NotImplementedError

    def for_param(self, info: ParamInfo) -> "Rule":
        """Choose the rule for one parameter, for example by its role or its shape.

        Args:
            info: The parameter's name, role and shape. For a stack, such as a layer of experts, it
                describes one slice.

        Returns:
            The rule that updates this parameter. By default it is `self`. To give the parameter
            other settings, return a copy from `msgspec.structs.replace`.
        """
        return self

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        """Tell which part of a parameter's layout a `canonical` rule's numbers depend on.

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

    def evaluation(self, xp: Ops, p: Array, s: Slots) -> Array | None:
        """Compute the weights to evaluate with, if the rule keeps an average of its own.

        `averaged()` puts these weights in place. A rule that defines this method cannot be combined
        with a stage that has a `change`, since the rule's average would not follow that stage.

        Args:
            xp: The array operations.
            p: The weights that training uses.
            s: The parameter's slots, by name.

        Returns:
            An array with the shape of `p`, or None to evaluate with `p` itself.
        """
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
    """A rule that keeps estimates for the whole run, and revises them from sums over the model.

    An update first calls `scalars`, which finds the old estimates in `carried`. It then adds up
    `totals` over all parameters, and `estimate` computes the new estimates from those sums. Last,
    `update` finds each new estimate in `k`, under `"estimated."` and its name.
    """

    shared_options: ClassVar[tuple[str, ...]] = ()
    """The options that the estimates depend on. A host's groups cannot differ in them."""
    running_sums: ClassVar[tuple[str, ...]] = ()
    """The estimates that start again when any parameter's slots do."""

    def estimates(self) -> dict[str, float]:
        """Declare the estimates, which are numbers that the whole run shares.

        A `reset` of all parameters starts the estimates again. Two class attributes, each a tuple
        of names, say more about them. `running_sums` lists the estimates that also start again when
        only some parameters are reset. `shared_options` lists the settings that the estimates
        depend on, in which torch's param groups must not differ.

        Returns:
            The first value of each estimate, by name.
        """
        raise NotImplementedError

    def totals(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> Scalars:
        """Compute what one parameter adds to the sums over the model.

        Args:
            xp: The array operations.
            p: The parameter's weights before this update and its weight decay.
            g: The gradient that `update` will get.
            s: The parameter's slots from the previous update, by name.
            k: The numbers that `scalars` returned for this update, by name.

        Returns:
            One scalar for each sum, by name, such as `{"squares": xp.sum(g * g)}`.
        """
        raise NotImplementedError

    def estimate(self, xp: Ops, old: Scalars, totals: Scalars) -> Scalars:
        """Compute the new estimates, once in each update and before any call of `update`.

        Args:
            xp: The array operations.
            old: The estimates from the previous update, by name.
            totals: The results of the method `totals`, each summed over all parameters.

        Returns:
            The new estimates, by name.
        """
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
    """Make a class decorator that lets specs use a `Rule` under a name.

    A process must run the decorator before it reads a spec or a checkpoint that uses the rule.

    Args:
        name: The rule's `name` in specs. It starts with a lower-case letter, and has only
            lower-case letters, digits and underscores.
        replace: Whether to take the name from a class that already has it. Every spec that is read
            afterwards then gets your class. Running the same definition again, as in a notebook,
            needs no `replace`.

    Returns:
        The decorator, which registers the class and returns it.

    Raises:
        ValueError: The name is malformed, or another class has it in some spelling and `replace` is
            false. It is also raised if a setting has the name of a spec's key or of a stage.
        TypeError: The class is no subclass of `Rule`, has no `update`, or has a method that takes
            the wrong number of arguments.

    Examples:
        >>> import numpy as np, optiframe
        >>> @optiframe.register_rule("tanh_sgd")
        ... class TanhSGD(optiframe.Rule, frozen=True):
        ...     sharpness: optiframe.Positive = 1.0
        ...
        ...     def update(self, xp, p, g, s, k):
        ...         return -k["lr"] * xp.tanh(self.sharpness * g), {}
        >>> spec = {"name": "tanh_sgd", "lr": 0.5, "sharpness": 100}
        >>> optimizer = optiframe.Optimizer(spec, {"w": np.zeros(2)})
        >>> optimizer.step({"w": np.array([3.0, -2.0])})["w"].tolist()
        [-0.5, 0.5]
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
