"""The registry of stages, which is also their order."""

import re
from collections.abc import Callable
from typing import TypeVar

from optiframe.base.fields import choose, squash
from optiframe.rules import base as rules
from optiframe.stages.base import Stage, defines

STAGES: dict[str, type[Stage]] = rules.STAGES
"""The stages by their keys, in the order in which they run."""
S = TypeVar("S", bound=type[Stage])

RESERVED = {
    *("rule", "load", "save", "to_dict", "stages", "schedules", "needs_loss", "tries_steps"),
    *("is_traced", "dialects", "warns_of_idle_patterns", "match", "lr_scale", "frozen", "optional"),
    *("switches", "require_lengths"),
}
"""The attributes of a spec or a group that are no key of a spec. A test ties the list to them."""

_BUILT_IN = ("accumulate", "maximize", "weight_decay")
"""The step and the hosts' own options stand for these stages, so no other class would be run."""
_READ_FROM_OUTSIDE = ("clip_norm", "lookahead", "moving_average")
"""Hosts and checkpoints read the settings and slots of these stages."""


def register_stage(
    name: str, *, before: str | None = None, after: str | None = None, replace: bool = False
) -> Callable[[S], S]:
    """Make a class decorator that lets specs use a `Stage` under a key.

    By default, a stage with only a `gradient` runs after the clipping and the noise, and before the
    weight decay. Any other stage runs after the decay and `clip_update`, and before lookahead. The
    manual lists [the whole order](../rules.md#the-order-of-the-stages).

    A process must run the decorator before it reads a spec or a checkpoint that uses the stage.

    Args:
        name: The stage's key in specs. It starts with a lower-case letter, and has only lower-case
            letters, digits and underscores.
        before: The key of a stage that this one runs directly before. It cannot be `accumulate`.
        after: The key of a stage that this one runs directly after.
        replace: Whether to take the name from a class that already has it. Your class then takes
            that class's place in the order too, unless you give `before` or `after`. Running the
            same definition again, as in a notebook, needs no `replace`.

    Returns:
        The decorator, which registers the class and returns it.

    Raises:
        ValueError: The name is malformed, is a spec's key or a rule's setting, or belongs to
            another stage that it may not replace. It is also raised if both `before` and `after`
            are given, if either names no stage, or if a setting has the name of an attribute of
            `Stage`.
        TypeError: The class is no subclass of `Stage`, has no method that acts on an update, or has
            a method that takes the wrong number of arguments.

    Examples:
        >>> import numpy as np, optiframe
        >>> @optiframe.register_stage("floor_at")
        ... class FloorAt(optiframe.Stage, frozen=True):
        ...     value: float = 0.0
        ...
        ...     def change(self, xp, p, g, change, s, k):
        ...         return xp.maximum(change, self.value - p), {}
        >>> spec = {"name": "sgd", "lr": 1, "floor_at": 0.5}
        >>> optimizer = optiframe.Optimizer(spec, {"w": np.ones(2)})
        >>> optimizer.step({"w": np.array([3.0, -1.0])})["w"].tolist()
        [0.5, 2.0]
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"register_stage takes a lower-case name such as 'my_stage', got {name!r}")
    if before is not None and after is not None:
        raise ValueError("register_stage takes before or after, not both")

    def register(cls: S) -> S:
        _check_class(name, cls)
        _check_name(name, cls)
        position = _position(name, cls, before, after)
        taken = rules.claim(STAGES, name, cls, replace)
        cls.key = name
        entries = [(key, other) for key, other in STAGES.items() if key != taken]
        entries.insert(position, (name, cls))
        STAGES.clear()
        STAGES.update(entries)
        return cls

    return register


def _check_class(name: str, cls: type[Stage]) -> None:
    is_stage = isinstance(cls, type) and issubclass(cls, Stage)
    acting = ("gradient", "change", "before_rule", "adjust_change", "after_rule")
    if not (is_stage and (cls.governs_step or defines(cls, *acting))):
        raise TypeError(f"{cls!r} must subclass optiframe.Stage and define gradient() or change()")
    if clashes := [x for x in cls.__struct_fields__ if x in ("key", "schedule", *dir(Stage))]:
        raise ValueError(f"the setting names {clashes} belong to every stage; choose others")
    rules.check_signatures(cls, Stage, ("gradient", "change", "slots", "scalars", "for_param"))
    if vars(cls).get("key", name) != name:
        raise ValueError(f"{cls.key} keeps its name; register a subclass of it as {name!r}")


def _check_name(name: str, cls: type[Stage]) -> None:
    if name in rules.SPEC_KEYS or name in RESERVED:
        raise ValueError(f"the name {name!r} belongs to the spec or its groups. Choose another.")
    for rule in rules.RULES.values():
        if name in rule.__struct_fields__:
            raise ValueError(f"the name {name!r} is an option of {rule.name}. Choose another.")
    for key, other in STAGES.items():
        if squash(key) != squash(name) or other is cls:
            continue
        if key != name:
            raise ValueError(f"the stage name {name!r} is taken, as {key!r}. Choose another.")
        if key in _BUILT_IN or other.governs_step:
            raise ValueError(
                f"the stage name {name!r} is taken, and the step itself depends on that stage. "
                "Choose another name."
            )
        first = next(base for base in other.__mro__[::-1] if vars(base).get("key") == key)
        if key in _READ_FROM_OUTSIDE and not issubclass(cls, first):
            raise ValueError(
                f"the stage name {name!r} is taken. Hosts read that stage's settings, so only a "
                f"subclass of {first.__module__}.{first.__name__} can have it, with replace=True."
            )


def _position(name: str, cls: type[Stage], before: str | None, after: str | None) -> int:
    """Where the stage goes among the other stages."""
    others = [key for key in STAGES if key != name]
    if after is not None:
        return others.index(choose(after, others, "after")) + 1
    if before is not None:
        if (key := choose(before, others, "before")) == "accumulate":
            raise ValueError("before: the step adds up the gradients before it runs any stage.")
        return others.index(key)
    if name in STAGES:
        return [*STAGES].index(name)
    follower = "lookahead" if defines(cls, "change", "adjust_change", "after_rule") else "cautious"
    return others.index(follower) if follower in others else len(others)


def append(*stages: type[Stage]) -> None:
    """Register classes under their own keys, at the end of the chain."""
    for cls in stages:
        register_stage(cls.key, after=next(reversed(STAGES), None))(cls)
