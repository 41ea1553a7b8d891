"""The chain's arithmetic on one parameter. An executor may record it or run it as it stands.

`flags["applies"]` is a bool or an array. It is false for an update that is skipped or not yet due.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.compiler.graph import Unrecordable
from optiframe.compiler.masking import masked_early
from optiframe.compiler.uniform import Run
from optiframe.errors import MethodError
from optiframe.params import ParamInfo
from optiframe.plan.plan import REMAINDER, RULE, Cohort, passed_name
from optiframe.plan.treatment import declared_slots, has_lazy_rows
from optiframe.rules import Scalars, Slot, Slots
from optiframe.rules.base import EstimatingRule
from optiframe.schedules.blocks import with_reals
from optiframe.stages import ParamUpdate, Stage
from optiframe.stages.base import Flags, defines, stored_name
from optiframe.state import compact, replacement
from optiframe.state.constraints import Constraint, imposed
from optiframe.step import calling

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
    """Run the whole chain on a dense gradient. `s` and the new slots are as they are stored."""
    codes, stored = cohort.codes(info), s
    s = compact.decoded(xp, codes, stored, p)
    first = fresh_slots(xp, cohort, p, s, flags)
    moves = moving(xp, cohort, info, g, flags["applies"])
    u = descend(xp, cohort, info, p, g, s | first, k, moves)
    if constraint:
        u = imposed(xp, cohort, u, k, flags["applies"], constraint)
    u = after_rule(xp, cohort, dataclasses.replace(u, new=first | u.new), k, flags)
    return encoded(xp, codes, settled(xp, cohort, u, p, flags["applies"]), k, stored)


def encoded(xp: Ops, codes: compact.Codes, u: ParamUpdate, k: Scalars, old: Slots) -> ParamUpdate:
    """Put the arrays to store in the place of a finished update's compact slots."""
    if codes:  # A skipped update needs no mask here, since the old values encode to themselves.
        u.new = compact.encoded(xp, codes, u.new, k[compact.DITHER], old)
    return u


def shares(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, s: Slots, k: Scalars, flags: Flags
) -> Scalars:
    """What this parameter adds to each total, from a dry run of the chain.

    A share is right only if `k` has the totals that it depends on.
    """
    found: Scalars = {}
    s = compact.decoded(xp, cohort.codes(info), s, p)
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
    declared, stored = declared_slots(cohort.rule, info), replacement.exact(xp, cohort, p, s)
    return ParamUpdate(cohort.rule, declared, stored, s, {}, _of_stages(cohort, info), half=half)


def _of_stages(cohort: Cohort, info: ParamInfo) -> dict[str, Slot]:
    return {n: x for stage in cohort.inner_stages for n, x in declared_slots(stage, info).items()}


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
    one, count = info.one_slice(), math.prod(info.stack_shape)
    of_rule, of_stages = declared_slots(cohort.rule, one), _of_stages(cohort, one)
    declared = of_rule | of_stages
    for stage in cohort.having("before_rule") + cohort.having("adjust_change"):
        declared |= declared_slots(stage, one)
    stack = info.axes[: info.stacked] if info.has_whole_stack else ()
    order = [*stack, *(axis for axis in range(len(info.shape)) if axis not in stack)]
    stacks_first = ParamInfo(info.name, info.shape, "", tuple(order), (count, *one.shape))

    def cut(x: Array, shape: tuple[int, ...] | None = None) -> Array:
        return stacks_first.to_canonical(xp, x) if shape is None else xp.reshape(x, (count, *shape))

    def joined(x: Array, shape: tuple[int, ...] | None = None) -> Array:
        return stacks_first.from_canonical(xp, x) if shape is None else xp.reshape(x, shape)

    def descend_one(xp: Ops, p: Array, g: Array, *slots: Array) -> tuple[Array, ...]:
        old = dict(zip(declared, slots, strict=True))
        part = ParamUpdate(u.rule, of_rule, p, old, {}, of_stages, p=p, g=g)
        part.shares = None if u.shares is None else {}
        _descend_as_one(xp, cohort, part, one, k, moving(xp, cohort, one, g, True))
        names[:], totals[:] = part.new, part.shares or ()
        return part.change, *part.new.values(), *(part.shares or {}).values()

    names: list[str] = []
    totals: list[str] = []
    arrays = [cut(u.p), cut(u.g), *(cut(u.old[name], x.shape) for name, x in declared.items())]
    change, *slots = xp.over_slices(descend_one, arrays, cohort.records and not cohort.decomposes)
    u.change, whole = xp.where(moves, joined(change), 0.0), u.declared | u.of_stages
    for name, value in zip([*names, *totals], slots, strict=True):
        if u.shares is not None and name in totals:
            u.shares[name] = xp.sum(value)
        else:
            slot = whole[name]
            u.new[name] = _masked(xp, moves, slot, joined(value, slot.shape), u.old[name])


def _descend_as_one(
    xp: Ops, cohort: Cohort, u: ParamUpdate, info: ParamInfo, k: Scalars, moves: Array
) -> None:
    written: Slots = {}  # The stages' new slots, which are stored only where the update moves.
    for stage in cohort.stages:
        if defines(stage, "gradient"):
            u.g = _apply_stage(xp, cohort, stage, "gradient", u, info, k, written)
        if defines(stage, "before_rule"):
            _apply_hook(xp, stage, "before_rule", u, k)
    if u.shares is not None and isinstance(u.rule, EstimatingRule):
        owner = f"{u.rule.name}.totals"
        asked = _called(cohort, RULE, owner, xp, [xp.widen(u.stored), u.g], u.old, k, k)
        u.shares |= {FOR_ESTIMATES + name: x for name, x in asked.items()}
    u.change, new = _apply_rule(xp, cohort, u, info, k, moves)
    for stage in cohort.stages:
        if defines(stage, "change"):
            if has_lazy_rows(cohort.rule, info):  # A norm must not count rows that stay.
                u.change = xp.where(moves, u.change, xp.full(None, 0.0, u.change))
            u.change = _apply_stage(xp, cohort, stage, "change", u, info, k, written)
        if defines(stage, "adjust_change"):
            _apply_hook(xp, stage, "adjust_change", u, k)
    for name, value in written.items():
        if value is not u.old[name]:
            new[name] = _masked(xp, moves, u.of_stages[name], value, u.old[name])
    u.change, u.new = xp.where(moves, u.change, 0.0), new


def _masked(xp: Ops, moves: Array, slot: Slot, new: Array, old: Array) -> Array:
    """A slot after the update. One with a shape of its own has no rows, and moves if any does."""
    if slot.shape is not None and not known(moves) and len(moves.shape):
        moves = xp.sum(xp.where(moves, xp.full(moves.shape, 1.0, old), 0.0)) > 0
    return xp.where(moves, new, old)


def _apply_hook(xp: Ops, stage: Stage, method: str, u: ParamUpdate, k: Scalars) -> None:
    owner = f"{stage.key}.{method}"
    getattr(stage, method)(_with_total(xp, owner, u, k), u, k)
    if u.new:
        raise MethodError(f"{owner} wrote the slots {list(u.new)}. Write them in after_rule.")


def _apply_stage(
    xp: Ops,
    cohort: Cohort,
    stage: Stage,
    method: str,
    u: ParamUpdate,
    info: ParamInfo,
    k: Scalars,
    written: Slots,
) -> Array:
    """Run `gradient` or `change` on the stage's own slots and scalars, in its own layout."""
    owner, prefix = f"{stage.key}.{method}", f"{stage.key}."
    arrays = [xp.widen(u.stored), u.g, u.change][: 3 if method == "change" else 2]
    if stage.canonical and 0 in info.shape:
        return arrays[-1]
    declared = stage.slots(info.slice_shape)
    stored = {name: stored_name(stage, name) for name in declared}
    s = {name: written.get(key, u.old[key]) for name, key in stored.items()}
    turned = [name for name, slot in declared.items() if stage.canonical and slot.shape is None]
    if stage.canonical:
        arrays = [info.to_canonical(xp, x) for x in arrays]
        s |= {name: info.to_canonical(xp, s[name]) for name in turned}
    own = {name.removeprefix(prefix): x for name, x in k.items() if name.startswith(prefix)}
    result = _called(cohort, stage.key, owner, _with_total(xp, owner, u, k), arrays, s, own, k)
    result, new = calling.checked(xp, owner, result, arrays[0], s, needs_all=False)
    for name, value in new.items():
        if value is s[name]:
            written.setdefault(stored[name], u.old[stored[name]])
        else:
            written[stored[name]] = info.from_canonical(xp, value) if name in turned else value
    is_last = not defines(stage, "after_rule", *(["change"] if method == "gradient" else []))
    if is_last and not all(key in written for key in stored.values()):
        raise calling.wrong_slots(owner, new, s)
    return info.from_canonical(xp, result) if stage.canonical else result


def _with_settings(cohort: Cohort, key: str, k: Scalars) -> Any:
    """The rule or stage, with the values in force for the settings that it reads from `self`."""
    _, part, use = cohort.bindings[key]
    if not use.passed_on:
        return part
    return with_reals(part, [(real, k[passed_name(key, real)]) for real in use.passed_on])


def _called(
    cohort: Cohort,
    key: str,
    owner: str,
    xp: Ops,
    arrays: list[Array],
    s: Slots,
    own: Scalars,
    k: Scalars,
) -> Any:
    """Call the method that `owner` names. It gets `own` of the chain's scalars `k`."""
    use, name = cohort.bindings[key].use, owner.rpartition(".")[2]
    hidden = calling.of_decay(cohort.rule) if key == RULE else ()
    if name in use.wrapped:
        run = Run(owner, xp, arrays[0])
        method = getattr(_with_settings(cohort, key, run.wrapped(k)), name)
        arrays, s, own = run.wrapped((arrays, s, own))
        with calling.beyond_the_interface(xp, run):
            result = calling.called(owner, method, run.xp, *arrays, s=s, k=own, hidden=hidden)
        return run.unwrapped(result)
    if use.works_in_place:  # A dry run or a skip must leave the originals.
        arrays, s = [*map(xp.copy, arrays)], {slot: xp.copy(x) for slot, x in s.items()}
    method = getattr(_with_settings(cohort, key, k), name)
    return calling.called(owner, method, xp, *arrays, s=s, k=own, hidden=hidden)


def _with_total(xp: Ops, owner: str, u: ParamUpdate, k: Scalars) -> Ops:
    """`xp` for one method. Its `total` answers from `k`, and in a dry run notes the share."""
    if u.shares is None and f"{TOTAL}{owner}.0" not in k:
        return xp
    numbers = itertools.count()

    def total(x: Array) -> Array:
        name = f"{TOTAL}{owner}.{next(numbers)}"
        if u.shares is not None:
            u.shares[name] = xp.sum(xp.constant(x, u.g.dtype, u.g) if known(x) else x)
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
    is_plain = not (known(applies) or rule.canonical or u.shares is not None)
    if xp.fuses and is_plain and cohort.bindings[RULE].use.records:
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
    return change, {
        name: x if x is old[name] else _masked(xp, applies, declared[name], x, old[name])
        for name, x in new.items()
    }


def _checked_update(
    cohort: Cohort, u: ParamUpdate, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars
) -> tuple[Array, Slots]:
    owner = f"{cohort.rule.name}.update"
    result = _called(cohort, RULE, owner, _with_total(xp, owner, u, k), [p, g], s, k, k)
    return calling.checked(xp, owner, result, p, s)
