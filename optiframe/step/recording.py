"""The chain of one parameter as a graph, which the compiler can cut into passes."""

import dataclasses
import itertools
from typing import NamedTuple

from optiframe.base.ops import NUMPY
from optiframe.compiler.graph import SCALAR, Graph, KernelGraph
from optiframe.params import ParamInfo
from optiframe.plan.plan import SAMPLE, SUM, Cohort, Plan
from optiframe.rules import Slots
from optiframe.stages.base import Flags
from optiframe.state.written import Written
from optiframe.step import elementwise
from optiframe.step.scalars import ParamScalars, StepScalars

PARAM, GRADIENT = "the parameter", "the gradient"
"""The names of a chain's first two arrays. The slots follow them."""
FLAGS = REPLACED, CLEARS, APPLIES, FIRST = [
    f"flag {name}" for name in ("replaced", "clears", "applies", "first")
]
"""The first scalars of every chain. `CLEARS` says that the sum of gradients starts again."""


class Case(NamedTuple):
    """What an update stores if the flags have these values."""

    flags: dict[str, bool]
    stores: dict[str, int]
    """For each array that changes, the node of its new value."""


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    graph: Graph
    info: ParamInfo
    """The parameter, or one slice of it if the chain runs on each slice."""
    arrays: tuple[str, ...]
    scalars: tuple[str, ...]
    """The `FLAGS`, then the stages' flags with the same prefix, then the names in `k`."""
    cases: tuple[Case, ...]
    """The first that fits is the one to run. The last fits any update that applies."""
    shares: dict[str, int]
    """For each total, the node that this parameter adds to it."""


def chain(plan: Plan, index: int) -> Chain | str:
    """A trained parameter's chain, or what keeps it from being recorded."""
    cohort, info = plan.cohort_of[index], plan.infos[index]
    assert cohort is not None
    if (key := (cohort, elementwise.form(info))) not in plan.recordings:
        parts = (cohort.rule, cohort.stages, cohort.passed_on)
        structure = (*parts, cohort.half, cohort.by_slice, key[1])
        if structure not in plan.recordings:
            try:
                plan.recordings[structure] = _record(plan, cohort, index)
            except Exception as error:  # A user's code may raise anything for a symbol.
                plan.recordings[structure] = str(error)
        plan.recordings[key] = plan.recordings[structure]
    found: Chain | str = plan.recordings[key]
    return found


def first_scalars(plan: Plan, cohort: Cohort) -> ParamScalars:
    """The scalars of a run's first update, without any total."""
    written = [Written({})] * (cohort.host_group + 1)
    step = StepScalars(NUMPY, plan, plan.first_counters(), written, 1.0, True)
    return step.of_params(cohort, cohort.first_tallies)


def _record(plan: Plan, cohort: Cohort, index: int) -> Chain:
    info, xp = plan.infos[index], KernelGraph()
    sliced = info.stacked if cohort.by_slice else 0
    info = info.one_slice() if sliced else info
    p, g = xp.array(PARAM, info.shape), xp.array(GRADIENT, info.shape)
    # A slot with a shape of its own is kept once for each slice.
    s: Slots = {
        name: xp.array(name, info.shape if slot.shape is None else slot.shape[sliced:])
        for name, slot in plan.slots(index).items()
        if name not in (SUM, SAMPLE)
    }
    sample = first_scalars(plan, cohort)
    k = {name: xp.scalar(name) for name in sample.k}
    of_stages = [name for name in sample.flags if name not in ("applies", "first")]
    starts = {"first": FIRST} if cohort.copies else {}
    starts |= {"replaced": REPLACED} if cohort.is_sampled else {}

    cohort, shares = dataclasses.replace(cohort, by_slice=False), Slots()
    fresh = elementwise.fresh_slots(xp, cohort, p, s, {n: xp.scalar(x) for n, x in starts.items()})
    moves = elementwise.moving(xp, cohort, info, g, True)
    descent = elementwise.descend(xp, cohort, info, p, g, s | fresh, k, moves, shares)

    def stores(flags: Flags) -> dict[str, int]:
        u = dataclasses.replace(descent, new=fresh | descent.new)
        elementwise.after_rule(xp, cohort, u, k, flags | {"applies": True})
        elementwise.settled(xp, cohort, u, p, True)
        return {name: xp.lift(x).number for name, x in ({PARAM: u.param(xp)} | u.new).items()}

    cases, usual = [], {APPLIES: True} | dict.fromkeys(starts.values(), False)
    for values in itertools.product((False, True), repeat=len(of_stages)):
        flags = dict(zip(of_stages, values, strict=True))
        cases.append(Case(usual | {f"flag {n}": x for n, x in flags.items()}, stores(flags)))
    if starts:
        cases.append(Case({APPLIES: True}, stores({n: xp.scalar(f"flag {n}") for n in of_stages})))
    numbers = {name: xp.lift(x).number for name, x in shares.items()}
    totals = [node.detail for node in xp.nodes if node.op == SCALAR and node.detail in shares]
    scalars = (*FLAGS, *(f"flag {name}" for name in of_stages), *k, *totals)
    return Chain(xp, info, (PARAM, GRADIENT, *s), scalars, tuple(cases), numbers)
