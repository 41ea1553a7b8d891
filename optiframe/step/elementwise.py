"""The chain's arithmetic on one parameter. An executor may record it or run it as it stands.

`flags["applies"]` is a bool or an array. It is false for an update that is skipped or not yet due.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.compiler.graph import Unrecordable
from optiframe.compiler.masking import masked_early
from optiframe.params import ParamInfo
from optiframe.plan.plan import REMAINDER, SUM, Cohort
from optiframe.plan.treatment import declared_slots, has_lazy_rows
from optiframe.rules import Scalars, Slots, is_shipped
from optiframe.rules.base import EstimatingRule
from optiframe.schedules.blocks import with_reals
from optiframe.stages import ParamUpdate
from optiframe.stages.base import Flags
from optiframe.state import replacement
from optiframe.state.constraints import Constraint, imposed

TOTAL = "total."
"""Starts the name in `k` of a sum over all parameters. The rest is its owner and its number."""
FOR_ESTIMATES = f"{TOTAL}for estimates."
"""Starts the names of the sums that an `EstimatingRule` asks for."""


def form(info: ParamInfo) -> Hashable:
    """All of a parameter's description that the chain's arithmetic may depend on."""
    return info.shape, info.role, info.axes, info.canonical_shape, info.bare, info.stacked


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


def shares(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, s: Slots, k: Scalars, flags: Flags
) -> Scalars:
    """What this parameter adds to each total, from a dry run of the chain.

    A share is right only if `k` has the totals that it depends on.
    """
    found: Scalars = {}
    s = s | fresh_slots(xp, cohort, p, s, flags)
    descend(xp, cohort, info, p, g, s, k, moving(xp, cohort, info, g, True), found)
    return {name: xp.where(flags["applies"], x, 0.0) for name, x in found.items()}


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
    shares: Scalars | None = None,
) -> ParamUpdate:
    """Run the rule, and the stages that adjust its gradient and its change.

    A dry run gives a dict for `shares`, which gets what this parameter adds to each total.
    """
    u = begun(xp, cohort, info, p, s)
    u.p = wide = xp.widen(u.stored)
    u.g, u.shares = xp.cast(g, wide), shares
    k = {name: xp.cast(value, wide) for name, value in k.items()}
    if cohort.by_slice and 0 not in info.shape:
        _descend_by_slice(xp, cohort, u, info, k, moves)
    else:
        _descend_as_one(xp, cohort, u, info, k, moves)
    return u


def _descend_by_slice(
    xp: Ops,
    cohort: Cohort,
    u: ParamUpdate,
    info: ParamInfo,
    k: Scalars,
    moves: Array,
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
        part.shares = None if u.shares is None else {}
        _descend_as_one(xp, cohort, part, one, k, moving(xp, cohort, one, g, True))
        totals[:] = part.shares or ()
        return part.change, *(part.new[name] for name in names), *(part.shares or {}).values()

    totals: list[str] = []
    arrays = [cut(u.p), cut(u.g), *(cut(u.old[name], declared[name].shape) for name in names)]
    read_only = [name for stage in cohort.having("before_rule") for name in stage.slots()]
    read_only = [name for name in read_only if name != SUM]
    arrays += [cut(u.old[name]) for name in read_only]
    at_once = is_shipped(cohort.rule) and not cohort.rule.decomposes
    change, *slots = xp.over_slices(descend_one, arrays, at_once)
    u.change = xp.where(moves, joined(change), 0.0)
    for name, value in zip([*names, *totals], slots, strict=True):
        if u.shares is not None and name in totals:
            u.shares[name] = xp.sum(value)
        else:
            u.new[name] = xp.where(moves, joined(value, u.declared[name].shape), u.old[name])


def _descend_as_one(
    xp: Ops, cohort: Cohort, u: ParamUpdate, info: ParamInfo, k: Scalars, moves: Array
) -> None:
    u.info = info
    for stage in cohort.having("before_rule"):
        stage.before_rule(_with_total(xp, f"{stage.key}.gradient", u, k, moves), u, k)
    if u.new:
        raise TypeError(f"a stage wrote the slots {list(u.new)} before the rule; use after_rule")
    if u.shares is not None and isinstance(u.rule, EstimatingRule):
        asked = u.rule.totals(xp, xp.widen(u.stored), u.g, u.old, k)
        u.shares |= {FOR_ESTIMATES + name: x for name, x in asked.items()}
    u.change, u.new = _apply_rule(xp, cohort, u, info, k, moves)
    for stage in cohort.having("adjust_change"):
        stage.adjust_change(_with_total(xp, f"{stage.key}.change", u, k, moves), u, k)
    u.change = xp.where(moves, u.change, 0.0)


def _with_total(xp: Ops, owner: str, u: ParamUpdate, k: Scalars, moves: Array = True) -> Ops:
    """`xp` for one method. Its `total` answers from `k`, and in a dry run notes the share."""
    if u.shares is None and f"{TOTAL}{owner}.0" not in k:
        return xp
    numbers = itertools.count()

    def total(x: Array) -> Array:
        name = f"{TOTAL}{owner}.{next(numbers)}"
        if u.shares is not None:
            x = xp.constant(x, u.g.dtype, u.g) if known(x) else x
            has_rows = not known(moves) and tuple(x.shape) == tuple(u.g.shape)
            u.shares[name] = xp.sum(xp.where(moves, x, 0.0) if has_rows else x)
        return k[name] if name in k else xp.unknown(name, u.g)

    own = copy.copy(xp)
    own.total = total  # type: ignore[method-assign]
    return own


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
    update = functools.partial(_checked_update, cohort, u)
    if xp.fuses and not (known(applies) or rule.canonical or u.shares is not None):
        try:
            return masked_early(xp, update, p, g, s, k, applies)
        except Unrecordable:
            pass
    turned = [name for name, slot in declared.items() if rule.canonical and slot.shape is None]
    if rule.canonical:
        p, g = info.to_canonical(xp, p), info.to_canonical(xp, g)
        s |= {name: info.to_canonical(xp, s[name]) for name in turned}
    change, new = update(xp, p, g, s, k)
    if rule.canonical:
        change = info.from_canonical(xp, change)
        new = new | {name: info.from_canonical(xp, new[name]) for name in turned}
    old = u.old  # A slot that the rule hands back needs no mask.
    return change, {n: x if x is old[n] else xp.where(applies, x, old[n]) for n, x in new.items()}


def _checked_update(
    cohort: Cohort, u: ParamUpdate, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars
) -> tuple[Array, Slots]:
    rule = cohort.rule
    if passed := cohort.sources.passed_on:
        rule = with_reals(rule, [(real, k[f"rule.{real.name}"]) for real in passed])
    change, new = rule.update(_with_total(xp, f"{rule.name}.update", u, k), p, g, s, k)
    if new.keys() != s.keys():
        raise TypeError(f"{rule.name}.update returned the slots {list(new)}, not {list(s)}")
    return change, new
