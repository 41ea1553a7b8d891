"""Sums over all parameters that an update needs before any of them changes.

They come from a dry run of the chain, which writes nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optiframe.base.ops import Array, Ops
from optiframe.compiler.program import Recording, record_sums
from optiframe.params import ParamInfo
from optiframe.plan.plan import Cohort
from optiframe.rules import Scalars, Slots
from optiframe.rules.base import EstimatingRule
from optiframe.stages.base import Flags
from optiframe.step import elementwise
from optiframe.step.scalars import ParamScalars

Measure = Callable[[Ops, Cohort, ParamInfo, Array, Array, Slots, Scalars, Flags], Scalars]
"""Computes one parameter's share of the sums, from the arguments of `elementwise.update`."""


class Job(NamedTuple):
    cohort: Cohort
    indices: Sequence[int]
    scalars: ParamScalars


def of_rule(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, s: Slots, k: Scalars, flags: Flags
) -> Scalars:
    """One parameter's share of the totals that an `EstimatingRule` asks for."""
    if not isinstance(cohort.rule, EstimatingRule):
        return {}
    s = s | elementwise.fresh_slots(xp, cohort, p, s, flags)
    u = elementwise.descend(xp, cohort, info, p, g, s, k, True, stops_at_rule=True)
    k = {name: xp.cast(value, u.p) for name, value in k.items()}
    totals = cohort.rule.totals(xp, xp.widen(u.stored), u.change, s, k)
    return {name: xp.where(flags["applies"], x, 0.0) for name, x in totals.items()}


def of_change(
    xp: Ops, cohort: Cohort, info: ParamInfo, p: Array, g: Array, s: Slots, k: Scalars, flags: Flags
) -> Scalars:
    s = s | elementwise.fresh_slots(xp, cohort, p, s, flags)
    last = next(at for at, stage in enumerate(cohort.stages) if stage.needs_change_norm())
    cohort = dataclasses.replace(cohort, stages=cohort.stages[: last + 1])
    moves = elementwise.moving(xp, cohort, info, g, flags["applies"])
    u = elementwise.descend(xp, cohort, info, p, g, s, k, moves)
    return {"square": xp.sum_squares(u.change)}


def record(
    measure: Measure, cohort: Cohort, of_update: Recording
) -> tuple[Recording, list[str]] | None:
    """Record `measure` for an update that applies, and whose copies are already taken."""

    def sums(xp: Ops, arrays: Slots, k: Scalars) -> Scalars:
        p, g = arrays[elementwise.PARAM], arrays[elementwise.GRADIENT]
        return measure(xp, cohort, cohort.sample, p, g, arrays, k, {"applies": True})

    return record_sums(sums, of_update)


def added(totals: Scalars, share: Scalars) -> Scalars:
    return totals | {name: totals.get(name, 0.0) + x for name, x in share.items()}
