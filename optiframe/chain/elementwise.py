"""The chain's arithmetic on one parameter. A backend may trace it or run it as it stands."""

from typing import NamedTuple

from optiframe.chain.plan import Cohort, first_value
from optiframe.chain.tick import Events
from optiframe.ops import Array, Ops, known, known_zero
from optiframe.params import ParamInfo
from optiframe.rules import Scalars, Slots
from optiframe.spec import Spec


class Moved(NamedTuple):
    param: Array
    """The new value, in the stored dtype."""
    change: Array
    """What was added before rounding, for optax."""
    slots: Slots
    """The slots that changed."""


def update(
    xp: Ops,
    spec: Spec,
    cohort: Cohort,
    info: ParamInfo,
    stored: Array,
    g: Array,
    slots: Slots,
    k: Scalars,
    events: Events,
) -> Moved:
    """The whole chain for a dense gradient."""
    moved = descend(xp, cohort, info, stored, g, slots, k)
    if has_lazy_rows(cohort, info):
        rows = tuple(range(1, len(info.shape)))
        absent = (xp.sum(xp.abs(g), rows) if rows else xp.abs(g)) <= 0
        moved = only_if(xp, xp.logical_not(absent), moved, stored, slots)
    return follow(xp, spec, cohort, info, moved, slots, k, events)


def has_lazy_rows(cohort: Cohort, info: ParamInfo) -> bool:
    """Whether all-zero rows of a dense gradient count as absent.

    They do in tables. In a dense layer a zero row is a dead unit, and frameworks disagree on
    which axis holds the rows.
    """
    return cohort.rule.lazy and bool(info.shape) and (info.bare or info.role == "embedding")


def descend(
    xp: Ops, cohort: Cohort, info: ParamInfo, stored: Array, g: Array, slots: Slots, k: Scalars
) -> Moved:
    """Clip, L2 term, decoupled decay and the rule."""
    p = xp.widen(stored)
    g = xp.cast(g, p)
    k = {name: xp.cast(value, p) for name, value in k.items()}
    if "gradient_scale" in k:
        g = g * k["gradient_scale"]
    if "clip_value" in k:
        g = xp.maximum(xp.minimum(g, k["clip_value"]), -k["clip_value"])
    if not known_zero(k.get("l2_decay", 0)):
        g = g + k["l2_decay"] * p
    if known_zero(k.get("shrink", 0)):
        change, new = _apply_rule(xp, cohort, info, p, g, slots, k)
    else:
        decay = k["shrink"] * p
        change, new = _apply_rule(xp, cohort, info, p + decay, g, slots, k)
        change = change + decay
    return Moved(xp.cast(p + change, stored), change, new)


def _apply_rule(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, slots: Slots, k: Scalars
) -> tuple[Array, Slots]:
    rule = cohort.rule
    declared = rule.slots(info.canonical_shape)
    own = {name: slots[name] for name in declared}
    turned = [name for name, slot in declared.items() if rule.canonical and slot.shape is None]
    if rule.canonical:
        p, g = info.to_canonical(xp, p), info.to_canonical(xp, g)
        own |= {name: info.to_canonical(xp, own[name]) for name in turned}
    change, new = rule.update(xp, p, g, own, k)
    if new.keys() != declared.keys():
        raise TypeError(f"{rule.name}.update returned the slots {list(new)}, not {list(declared)}")
    if rule.canonical:
        change = info.from_canonical(xp, change)
        new = new | {name: info.from_canonical(xp, new[name]) for name in turned}
    return change, new


def follow(
    xp: Ops,
    spec: Spec,
    cohort: Cohort,
    info: ParamInfo,
    moved: Moved,
    slots: Slots,
    k: Scalars,
    events: Events,
) -> Moved:
    """Lookahead and the moving average."""
    stored, change, new = moved.param, moved.change, dict(moved.slots)

    def jump(condition: Array, target: Array) -> tuple[Array, Array]:
        return (
            xp.where(condition, xp.cast(target, stored), stored),
            xp.where(condition, change + (target - xp.widen(stored)), change),
        )

    if spec.lookahead and not known_zero(events.sync):
        slow = slots["slow"] + spec.lookahead.step_size * (xp.widen(stored) - slots["slow"])
        new["slow"] = xp.where(events.sync, slow, slots["slow"])
        stored, change = jump(events.sync, slow)
        if spec.lookahead.reset_state:
            for name, slot in cohort.rule.slots(info.canonical_shape).items():
                start = first_value(xp, slot, stored)
                new[name] = xp.where(events.sync, start, new.get(name, slots[name]))
    if spec.moving_average:
        p = xp.widen(stored)
        weight = xp.cast(k["average_weight"], p)
        new["average"] = slots["average"] + weight * (p - slots["average"])
        if not known_zero(events.overwrite):
            stored, change = jump(events.overwrite, new["average"])
    return Moved(stored, change, new)


def only_if(xp: Ops, condition: Array, moved: Moved, stored: Array, slots: Slots) -> Moved:
    """`moved` where the condition holds, and no change elsewhere."""
    if known(condition):
        return moved if condition else Moved(stored, xp.full(None, 0.0, moved.change), {})
    return Moved(
        xp.where(condition, moved.param, stored),
        xp.where(condition, moved.change, 0.0),
        {name: xp.where(condition, value, slots[name]) for name, value in moved.slots.items()},
    )
