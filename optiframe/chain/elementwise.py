"""The chain's arithmetic on one parameter. A backend may trace it or run it as it stands.

`applies` is False, or an array that may be, for an update that is skipped or still accumulating.
"""

from typing import NamedTuple

from optiframe.chain.graph import ARRAY, Graph, NotElementwise
from optiframe.chain.plan import Cohort, first_value
from optiframe.chain.tick import Events
from optiframe.ops import Array, Ops, known, known_zero
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars, Slots
from optiframe.spec import Spec


class Moved(NamedTuple):
    param: Array
    """In the stored dtype."""
    change: Array
    slots: Slots
    """The slots that changed."""


class Descent(NamedTuple):
    """A parameter as it is stored, a change that is yet to be added, and the new slots."""

    stored: Array
    change: Array
    slots: Slots

    def param(self, xp: Ops) -> Array:
        if known_zero(self.change):
            return self.stored
        return xp.cast(xp.widen(self.stored) + self.change, self.stored)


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
    applies: Array,
) -> Moved:
    """The whole chain for a dense gradient."""
    if known_zero(applies):
        return Moved(stored, xp.full(None, 0.0, xp.widen(stored)), {})
    moves = applies
    if has_lazy_rows(cohort, info):
        rows = tuple(range(1, len(info.shape)))
        absent = (xp.sum(xp.abs(g), rows) if rows else xp.abs(g)) <= 0
        moves = xp.both(applies, xp.logical_not(absent))
    descent = descend(xp, cohort, info, stored, g, slots, k, moves)
    return follow(xp, spec, cohort, info, descent, slots, k, events, applies)


def has_lazy_rows(cohort: Cohort, info: ParamInfo) -> bool:
    """Whether all-zero rows of a dense gradient count as absent.

    They do in tables. In a dense layer a zero row is a dead unit, and frameworks disagree on
    which axis holds the rows. In a vector, a zero is a gradient like any other.
    """
    return cohort.rule.lazy and len(info.shape) > 1 and (info.bare or info.role == "embedding")


def descend(
    xp: Ops,
    cohort: Cohort,
    info: ParamInfo,
    stored: Array,
    g: Array,
    slots: Slots,
    k: Scalars,
    applies: Array = True,
) -> Descent:
    """Clip, L2 term, decoupled decay and the rule."""
    p = xp.widen(stored)
    g = xp.cast(g, p)
    k = {name: xp.cast(value, p) for name, value in k.items()}
    if "gradient_scale" in k:
        g = g * k["gradient_scale"]
    if "clip_value" in k:
        g = xp.maximum(xp.minimum(g, k["clip_value"]), -k["clip_value"])
    if not known_zero(k.get("l2_decay", 0)):
        g = xp.add_scaled(g, p, k["l2_decay"])
    if known_zero(k.get("shrink", 0)):
        change, new = _apply_rule(xp, cohort.rule, info, p, g, slots, k, applies)
    else:
        decayed = xp.add_scaled(p, p, k["shrink"]) if cohort.rule.reads_param else p
        change, new = _apply_rule(xp, cohort.rule, info, decayed, g, slots, k, applies)
        change = xp.add_scaled(change, p, k["shrink"])
    return Descent(stored, xp.where(applies, change, 0.0), new)


def _apply_rule(
    xp: Ops,
    rule: Rule,
    info: ParamInfo,
    p: Array,
    g: Array,
    slots: Slots,
    k: Scalars,
    applies: Array,
) -> tuple[Array, Slots]:
    declared = rule.slots(info.canonical_shape)
    own = {name: slots[name] for name in declared}
    if xp.fuses and not (known(applies) or rule.canonical):
        try:
            return _masked_early(xp, rule, p, g, own, k, applies)
        except NotElementwise:
            pass
    turned = [name for name, slot in declared.items() if rule.canonical and slot.shape is None]
    if rule.canonical:
        p, g = info.to_canonical(xp, p), info.to_canonical(xp, g)
        own |= {name: info.to_canonical(xp, own[name]) for name in turned}
    change, new = _checked_update(xp, rule, p, g, own, k)
    if rule.canonical:
        change = info.from_canonical(xp, change)
        new = new | {name: info.from_canonical(xp, new[name]) for name in turned}
    return change, {name: xp.where(applies, value, slots[name]) for name, value in new.items()}


def _checked_update(
    xp: Ops, rule: Rule, p: Array, g: Array, own: Slots, k: Scalars
) -> tuple[Array, Slots]:
    change, new = rule.update(xp, p, g, own, k)
    if new.keys() != own.keys():
        raise TypeError(f"{rule.name}.update returned the slots {list(new)}, not {list(own)}")
    return change, new


def _masked_early(
    xp: Ops, rule: Rule, p: Array, g: Array, own: Slots, k: Scalars, applies: Array
) -> tuple[Array, Slots]:
    """The rule, with the change computed from each slot as it will be stored.

    If the change read the slots' unmasked values, XLA would compute them a second time from the
    old ones, and copy every slot to keep those alive.
    """
    graph = Graph()
    inputs: dict[int, Array] = {}

    def symbol(value: Array) -> Array:
        made = graph.symbol(ARRAY, len(inputs))
        inputs[made.number] = value
        return made

    symbols = [{name: symbol(x) for name, x in table.items()} for table in (own, k)]
    change, new = _checked_update(graph, rule, symbol(p), symbol(g), *symbols)
    if graph.sums:
        raise NotElementwise
    numbers = {name: graph.lift(x).number for name, x in new.items()}
    old = {number: own[name] for name, number in numbers.items()}
    done: dict[int, Array] = {}

    def masked(number: int, value: Array) -> Array:
        if number not in old:
            return value
        done[id(old[number])] = xp.where(applies, value, old[number])
        return done[id(old[number])]

    change, *values = graph.replay(
        xp, inputs, [graph.lift(change).number, *numbers.values()], masked
    )
    # A slot that is an input, or the same node as another slot, is still unmasked.
    return change, {
        name: value if done.get(id(own[name])) is value else xp.where(applies, value, own[name])
        for name, value in zip(numbers, values, strict=True)
    }


def follow(
    xp: Ops,
    spec: Spec,
    cohort: Cohort,
    info: ParamInfo,
    descent: Descent,
    slots: Slots,
    k: Scalars,
    events: Events,
    applies: Array = True,
) -> Moved:
    """Lookahead and the moving average. Each reads only final values, so XLA copies nothing."""
    new = dict(descent.slots)

    def jump(condition: Array, target: Array) -> Descent:
        change = xp.where(condition, target - xp.widen(descent.stored), descent.change)
        return descent._replace(change=change)

    sync = xp.both(events.sync, applies)
    if spec.lookahead and not known_zero(sync):
        gap = xp.widen(descent.param(xp)) - slots["slow"]
        new["slow"] = xp.where(sync, slots["slow"] + spec.lookahead.step_size * gap, slots["slow"])
        descent = jump(sync, new["slow"])
        if spec.lookahead.reset_state:
            for name, slot in cohort.rule.slots(info.canonical_shape).items():
                start = first_value(xp, slot, descent.param(xp))
                new[name] = xp.where(sync, start, new.get(name, slots[name]))
    param = descent.param(xp)
    if spec.moving_average:
        p = xp.widen(param)
        weight = xp.cast(xp.where(applies, k["average_weight"], 0.0), p)
        new["average"] = xp.lerp(slots["average"], p, weight)
        if not known_zero(overwrite := xp.both(events.overwrite, applies)):
            descent = jump(overwrite, new["average"])
            param = descent.param(xp)
    return Moved(param, descent.change, new)
