"""The chain's arithmetic on one parameter. An executor may record it or run it as it stands.

`flags["applies"]` is a bool or an array. It is false for an update that is skipped or not yet due.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

from optiframe.base.ops import NUMPY, Array, Ops, known, known_zero
from optiframe.compiler import program
from optiframe.compiler.graph import NotElementwise
from optiframe.compiler.masking import masked_early
from optiframe.params import ParamInfo
from optiframe.plan.plan import REMAINDER, SAMPLE, SUM, Cohort, Plan
from optiframe.plan.treatment import declared_slots, has_lazy_rows
from optiframe.rules import Scalars, Slot, Slots, is_shipped
from optiframe.schedules.blocks import with_reals
from optiframe.stages import ParamUpdate
from optiframe.stages.base import Flags
from optiframe.state import replacement
from optiframe.state.constraints import Constraint, imposed
from optiframe.state.written import Written
from optiframe.step.scalars import StepScalars

PARAM, GRADIENT = "the parameter", "the gradient"
"""The names of a recording's first two arrays. The slots follow them."""


def update(
    xp: Ops,
    cohort: Cohort,
    info: ParamInfo,
    p: Array,
    g: Array,
    s: Slots,
    k: Scalars,
    flags: Flags,
    constraint: Constraint | None = None,
) -> ParamUpdate:
    """Run the whole chain on a dense gradient."""
    first = fresh_slots(xp, cohort, p, s, flags)
    moves = moving(xp, cohort, info, g, flags["applies"])
    u = descend(xp, cohort, info, p, g, s | first, k, moves)
    if constraint:
        u = imposed(xp, cohort, u, k, flags["applies"], constraint)
    u = after_rule(xp, cohort, dataclasses.replace(u, new=first | u.new), k, flags)
    return settled(xp, cohort, u, p, flags["applies"])


def moving(xp: Ops, cohort: Cohort, info: ParamInfo, g: Array, applies: Array) -> Array:
    """The mask of where the rule acts. A lazy rule acts only in the rows that have a gradient."""
    if not has_lazy_rows(cohort.rule, info):
        return applies
    rows = info.axes[: info.stacked + 1]
    absent = xp.sum(xp.abs(g), tuple(x for x in range(len(info.shape)) if x not in rows)) <= 0
    return xp.both(applies, xp.logical_not(absent))


def begun(xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, s: Slots) -> ParamUpdate:
    """An update that has changed nothing yet."""
    half = cohort.half.name if cohort.half and not cohort.compensated else None
    declared = declared_slots(cohort.rule, info)
    return ParamUpdate(cohort.rule, declared, replacement.exact(xp, cohort, p, s), s, {}, half=half)


def settled(xp: Ops, cohort: Cohort, u: ParamUpdate, p: Array, applies: Array) -> ParamUpdate:
    """Finish an update, so that `u.param` and `u.new` are the parameter and the slots to store."""
    if cohort.compensated and known_zero(u.change):
        u.stored = p
    elif cohort.compensated:
        weight, remainder = cohort.compensated.split(xp, u.param(xp))
        old = u.old[REMAINDER]  # At a tie, splitting even an unchanged sum may move the weight.
        u.new[REMAINDER] = xp.where(applies, xp.cast(remainder, old), old)
        u.settle(xp.where(applies, xp.cast(weight, p), p))
    return u


def fresh_slots(xp: Ops, cohort: Cohort, p: Array, s: Slots, flags: Flags) -> Slots:
    """The slots that start anew if this update is the `first` or finds `replaced` weights."""
    new = replacement.restarted_where(xp, cohort, p, s, flags.get("replaced", False))
    return new | replacement.started(xp, cohort, p, s | new, flags.get("first", False))


def descend(
    xp: Ops,
    cohort: Cohort,
    info: ParamInfo,
    p: Array,
    g: Array,
    s: Slots,
    k: Scalars,
    moves: Array,
    stops_at_rule: bool = False,
) -> ParamUpdate:
    """Run the rule, and the stages that adjust its gradient and its change.

    With `stops_at_rule`, the result's `change` is the gradient that the rule would have got.
    """
    u = begun(xp, cohort, info, p, s)
    u.p = wide = xp.widen(u.stored)
    u.g = xp.cast(g, wide)
    k = {name: xp.cast(value, wide) for name, value in k.items()}
    as_one = _until_rule if stops_at_rule else _descend_as_one
    if cohort.by_slice and 0 not in info.shape:
        _descend_by_slice(xp, cohort, u, info, k, moves, as_one)
    else:
        as_one(xp, cohort, u, info, k, moves)
    return u


def _descend_by_slice(
    xp: Ops,
    cohort: Cohort,
    u: ParamUpdate,
    info: ParamInfo,
    k: Scalars,
    moves: Array,
    as_one: Callable[..., None],
) -> None:
    """Update each slice of a stack as if it were a parameter of its own."""
    one, count, names = info.one_slice(), math.prod(info.stack_shape), list(u.declared)
    declared = cohort.rule.slots(info.slice_shape)
    stack = info.axes[: info.stacked] if info.has_whole_stack else ()
    order = [*stack, *(axis for axis in range(len(info.shape)) if axis not in stack)]
    stacks_first = ParamInfo(info.name, info.shape, "", tuple(order), (count, *one.shape))

    def cut(x: Array, shape: tuple[int, ...] | None = None) -> Array:
        return stacks_first.to_canonical(xp, x) if shape is None else xp.reshape(x, (count, *shape))

    def joined(x: Array, shape: tuple[int, ...] | None = None) -> Array:
        return stacks_first.from_canonical(xp, x) if shape is None else xp.reshape(x, shape)

    def descend_one(xp: Ops, p: Array, g: Array, *slots: Array) -> tuple[Array, ...]:
        old = dict(zip([*names, *read_only], slots, strict=True))
        part = ParamUpdate(u.rule, declared, p, old, {}, p=p, g=g)
        own = {"tensor_norm": xp.norm(g)} if "tensor_norm" in k else {}
        as_one(xp, cohort, part, one, k | own, True)
        return part.change, *(part.new[name] for name in names)

    arrays = [cut(u.p), cut(u.g), *(cut(u.old[name], declared[name].shape) for name in names)]
    read_only = [name for stage in cohort.having("before_rule") for name in stage.slots()]
    read_only = [name for name in read_only if name != SUM]
    arrays += [cut(u.old[name]) for name in read_only]
    at_once = is_shipped(cohort.rule) and not cohort.rule.decomposes
    change, *slots = xp.over_slices(descend_one, arrays, at_once)
    u.change = xp.where(moves, joined(change), 0.0)
    for name, value in zip(names, slots, strict=True):
        u.new[name] = xp.where(moves, joined(value, u.declared[name].shape), u.old[name])


def _until_rule(
    xp: Ops, cohort: Cohort, u: ParamUpdate, info: ParamInfo, k: Scalars, moves: Array
) -> None:
    u.info = info
    for stage in cohort.stages:
        stage.before_rule(xp, u, k)
    if u.new:
        raise TypeError(f"a stage wrote the slots {list(u.new)} before the rule; use after_rule")
    u.change, u.new = u.g, {name: u.old[name] for name in u.declared}


def _descend_as_one(
    xp: Ops, cohort: Cohort, u: ParamUpdate, info: ParamInfo, k: Scalars, moves: Array
) -> None:
    _until_rule(xp, cohort, u, info, k, moves)
    u.change, u.new = _apply_rule(xp, cohort, u, info, k, moves)
    for stage in cohort.stages:
        stage.adjust_change(xp, u, k)
    u.change = xp.where(moves, u.change, 0.0)


def after_rule(xp: Ops, cohort: Cohort, u: ParamUpdate, k: Scalars, flags: Flags) -> ParamUpdate:
    """Run each stage's `after_rule`. Each reads only final values, so XLA copies nothing."""
    for stage in cohort.stages:
        stage.after_rule(xp, u, k, flags)
    return u


def _apply_rule(
    xp: Ops, cohort: Cohort, u: ParamUpdate, info: ParamInfo, k: Scalars, applies: Array
) -> tuple[Array, Slots]:
    rule, declared, p, g = u.rule, u.declared, u.p, u.g
    s = {name: u.old[name] for name in declared}
    if rule.canonical and 0 in info.shape:  # An empty matrix has no mean, and no basis.
        return 0.0 * g, s
    if xp.fuses and not (known(applies) or rule.canonical):
        try:
            return masked_early(xp, functools.partial(_checked_update, cohort), p, g, s, k, applies)
        except NotElementwise:
            pass
    turned = [name for name, slot in declared.items() if rule.canonical and slot.shape is None]
    if rule.canonical:
        p, g = info.to_canonical(xp, p), info.to_canonical(xp, g)
        s |= {name: info.to_canonical(xp, s[name]) for name in turned}
    change, new = _checked_update(cohort, xp, p, g, s, k)
    if rule.canonical:
        change = info.from_canonical(xp, change)
        new = new | {name: info.from_canonical(xp, new[name]) for name in turned}
    old = u.old  # A slot that the rule hands back needs no mask.
    return change, {n: x if x is old[n] else xp.where(applies, x, old[n]) for n, x in new.items()}


def _checked_update(
    cohort: Cohort, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars
) -> tuple[Array, Slots]:
    rule = cohort.rule
    if passed := cohort.sources.passed_on:
        rule = with_reals(rule, [(real, k[f"rule.{real.name}"]) for real in passed])
    change, new = rule.update(xp, p, g, s, k)
    if new.keys() != s.keys():
        raise TypeError(f"{rule.name}.update returned the slots {list(new)}, not {list(s)}")
    return change, new


def record(plan: Plan, cohort: Cohort) -> program.Recording | None:
    """Record a cohort's chain for an update that applies. Return None if it is not element-wise."""
    if cohort.by_slice:
        return None
    slots = {name: x for name, x in plan.slots(plan.cohorts[cohort][0]).items() if name != SAMPLE}
    structure = (cohort.rule, cohort.stages, cohort.half, *slots.items())
    if structure not in plan.recordings:
        plan.recordings[structure] = _record(plan, cohort, slots)
    recording: program.Recording | None = plan.recordings[structure]
    return recording


def _record(plan: Plan, cohort: Cohort, slots: dict[str, Slot]) -> program.Recording | None:
    if cohort.rule.canonical or any(slot.shape is not None for slot in slots.values()):
        return None
    written = [Written({})] * (cohort.host_group + 1)
    step = StepScalars(NUMPY, plan, plan.first_counters(), written, 1.0, True)
    sample = step.of_params(cohort, cohort.first_tallies)
    scalars = [*sample.k, "tensor_norm"] if plan.needs_tensor_norms else [*sample.k]
    flags = [name for name in sample.flags if name not in ("applies", "first")]

    def arithmetic(xp: Ops, arrays: Slots, k: Scalars) -> Callable[[Flags], Slots]:
        descent = descend(
            xp, cohort, cohort.sample, arrays[PARAM], arrays[GRADIENT], arrays, k, True
        )

        def finish(flags: Flags) -> Slots:
            u = dataclasses.replace(descent, new=dict(descent.new))
            after_rule(xp, cohort, u, k, flags | {"applies": True})
            settled(xp, cohort, u, arrays[PARAM], True)
            return {PARAM: u.param(xp)} | u.new

        return finish

    return program.record(
        arithmetic, [PARAM, GRADIENT, *(name for name in slots if name != SUM)], scalars, flags
    )
