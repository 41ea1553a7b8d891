"""The chain's arithmetic on one parameter. An executor may record it or run it as it stands.

`flags["applies"]` is False, or an array that may be, for an update that is skipped or not yet due.
"""

import dataclasses
import functools
from collections.abc import Callable

from optiframe.base.ops import NUMPY, Array, Ops, known, known_zero
from optiframe.chain.plan import SUM, Cohort, Plan
from optiframe.chain.scalars import StepScalars
from optiframe.compiler import program
from optiframe.compiler.graph import NotElementwise
from optiframe.compiler.masking import masked_early
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars, Slots
from optiframe.stages import ParamUpdate
from optiframe.stages.base import Flags

PARAM, GRADIENT = "the parameter", "the gradient"
"""In a recording, the first two arrays. The slots follow."""


def update(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, s: Slots, k: Scalars, flags: Flags
) -> ParamUpdate:
    """The whole chain for a dense gradient."""
    first, moves = started(xp, cohort, p, s, flags.get("first", False)), flags["applies"]
    if has_lazy_rows(cohort, info):
        absent = xp.sum(xp.abs(g), tuple(range(1, len(info.shape)))) <= 0
        moves = xp.both(moves, xp.logical_not(absent))
    u = descend(xp, cohort, info, p, g, s | first, k, moves)
    return after_rule(xp, cohort, dataclasses.replace(u, new=first | u.new), k, flags)


def started(xp: Ops, cohort: Cohort, p: Array, s: Slots, first: Array) -> Slots:
    """The copies, taken anew from the weights that a parameter's first update finds.

    Hosts build optimizers before they load weights, and layers may join a run late.
    """
    if known_zero(first):
        return {}
    return {name: xp.select(first, xp.widen(p), s[name]) for name in cohort.copies}


def has_lazy_rows(cohort: Cohort, info: ParamInfo) -> bool:
    """Whether all-zero rows of a dense gradient count as absent.

    They do in tables. In a dense layer a zero row is a dead unit, and frameworks disagree on
    which axis holds the rows. In a vector, a zero is a gradient like any other.
    """
    return cohort.rule.lazy and len(info.shape) > 1 and (info.bare or info.role == "embedding")


def descend(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, s: Slots, k: Scalars, moves: Array
) -> ParamUpdate:
    """The rule, and what the stages do to its gradient and its change."""
    wide = xp.widen(p)
    u = ParamUpdate(
        cohort.rule, cohort.rule.slots(info.canonical_shape), p, s, {}, wide, xp.cast(g, wide)
    )
    k = {name: xp.cast(value, wide) for name, value in k.items()}
    for stage in cohort.stages:
        stage.before_rule(xp, u, k)
    if u.new:
        raise TypeError(f"a stage wrote the slots {list(u.new)} before the rule; use after_rule")
    u.change, u.new = _apply_rule(xp, u, info, k, moves)
    for stage in cohort.stages:
        stage.adjust_change(xp, u, k)
    u.change = xp.where(moves, u.change, 0.0)
    return u


def after_rule(xp: Ops, cohort: Cohort, u: ParamUpdate, k: Scalars, flags: Flags) -> ParamUpdate:
    """The stages that follow. Each reads only final values, so XLA copies nothing."""
    for stage in cohort.stages:
        stage.after_rule(xp, u, k, flags)
    return u


def _apply_rule(
    xp: Ops, u: ParamUpdate, info: ParamInfo, k: Scalars, applies: Array
) -> tuple[Array, Slots]:
    rule, declared, p, g = u.rule, u.declared, u.p, u.g
    s = {name: u.old[name] for name in declared}
    if xp.fuses and not (known(applies) or rule.canonical):
        try:
            return masked_early(xp, functools.partial(_checked_update, rule), p, g, s, k, applies)
        except NotElementwise:
            pass
    turned = [name for name, slot in declared.items() if rule.canonical and slot.shape is None]
    if rule.canonical:
        p, g = info.to_canonical(xp, p), info.to_canonical(xp, g)
        s |= {name: info.to_canonical(xp, s[name]) for name in turned}
    change, new = _checked_update(rule, xp, p, g, s, k)
    if rule.canonical:
        change = info.from_canonical(xp, change)
        new = new | {name: info.from_canonical(xp, new[name]) for name in turned}
    return change, {name: xp.where(applies, value, u.old[name]) for name, value in new.items()}


def _checked_update(
    rule: Rule, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars
) -> tuple[Array, Slots]:
    change, new = rule.update(xp, p, g, s, k)
    if new.keys() != s.keys():
        raise TypeError(f"{rule.name}.update returned the slots {list(new)}, not {list(s)}")
    return change, new


@functools.lru_cache(maxsize=256)
def record(plan: Plan, cohort: Cohort) -> program.Recording | None:
    """The cohort's whole chain, for an update that applies; None if it is not element-wise."""
    index = plan.cohorts[cohort][0]
    info, slots = plan.infos[index], plan.slots(index)
    if cohort.rule.canonical or any(slot.shape is not None for slot in slots.values()):
        return None
    step = StepScalars(
        NUMPY, plan, plan.first_counters(), [1.0] * (cohort.host_group + 1), 1.0, True
    )
    sample = step.of_params(cohort, cohort.first_tallies)
    scalars = [*sample.k, *["tensor_norm"] * plan.needs_tensor_norms]
    flags = [name for name in sample.flags if name not in ("applies", "first")]

    def arithmetic(xp: Ops, arrays: Slots, k: Scalars) -> Callable[[Flags], Slots]:
        descent = descend(xp, cohort, info, arrays[PARAM], arrays[GRADIENT], arrays, k, True)

        def finish(flags: Flags) -> Slots:
            u = dataclasses.replace(descent, new=dict(descent.new))
            after_rule(xp, cohort, u, k, flags | {"applies": True})
            return {PARAM: u.param(xp)} | u.new

        return finish

    return program.record(
        arithmetic, [PARAM, GRADIENT, *(name for name in slots if name != SUM)], scalars, flags
    )
