"""What a step does to one parameter's arrays, as graphs that the planner can cut into passes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from optiframe.base.codes import Code, EightBits
from optiframe.base.ops import NUMPY
from optiframe.compiler.graph import Graph, KernelGraph, Unrecordable
from optiframe.compiler.planner import Stores
from optiframe.compiler.program import Total
from optiframe.params import ParamInfo
from optiframe.plan.plan import SAMPLE, SAMPLE_SIZE, SUM, Cohort, Plan
from optiframe.rules import Slots
from optiframe.stages.base import Flags
from optiframe.state import compact, replacement
from optiframe.step import elementwise
from optiframe.step.scalars import ParamScalars, StepScalars

PARAM, GRADIENT = "the parameter", "the gradient"
"""The names of a chain's first two arrays. The slots follow them."""
FLAGS = REPLACED, CLEARS, APPLIES, FIRST = [
    f"flag {name}" for name in ("replaced", "clears", "applies", "first")
]
"""The first scalars of every parameter. `CLEARS` says that the sum of gradients starts again."""
INCOMING, ACTIVE = "the incoming gradient", "active"
"""A gradient that is still to be added to the sum, and whether the member takes part."""
SAMPLED, FOUND, PRECISION = "the sampled elements", "the elements as found", "the precision"
SAMPLE_PARTS = dict(zip(("as before", "as left", "as earlier"), replacement.PARTS, strict=True))
"""The arrays of `look` and `take`. `look` also writes the scalar `REPLACED`."""
SQUARES = Total("squares")
ANY_LENGTH = (2,)
"""The shape in a graph that serves arrays of any length."""


class Work(NamedTuple):
    graph: Graph
    cases: tuple[Stores, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    update: Work
    info: ParamInfo
    """The parameter, or one slice of it if the chain runs on each slice."""
    slots: tuple[str, ...]
    shares: dict[str, int]
    """For each total, the node that this parameter adds to it."""

    def totals(self, names: tuple[str, ...]) -> Work | None:
        """The work of finding this parameter's shares of these totals, if it has any."""
        nodes: dict[Hashable, int] = {Total(n): self.shares[n] for n in names if n in self.shares}
        return Work(self.update.graph, (Stores({APPLIES: True}, nodes),)) if nodes else None


def chain(plan: Plan, index: int, coded: bool = True) -> Chain | str:
    """A trained parameter's chain, or what keeps it from being recorded.

    Unless it is `coded`, it leaves the decoding and encoding of compact slots to the caller.
    """
    cohort, info = plan.cohort_of[index], plan.infos[index]
    assert cohort is not None
    coded = coded and cohort.precision != "float32"
    if (key := (cohort, elementwise.form(info), coded)) not in plan.recordings:
        parts = (cohort.rule, cohort.stages, cohort.passed_on, cohort.precision)
        structure = (*parts, cohort.half, cohort.by_slice, *key[1:])
        if structure not in plan.recordings:
            try:
                plan.recordings[structure] = _record(plan, cohort, index, coded)
            except Unrecordable as error:
                plan.recordings[structure] = str(error)
            except Exception:  # A user's code may raise anything for a symbol.
                plan.recordings[structure] = "code beyond the array interface"
        plan.recordings[key] = plan.recordings[structure]
    found: Chain | str = plan.recordings[key]
    return found


def first_scalars(plan: Plan, cohort: Cohort) -> ParamScalars:
    """The scalars of a first update at the nominal settings, without any total."""
    values = {setting.key: setting.nominal for setting in plan.moving}
    step = StepScalars(NUMPY, plan, plan.first_counters(), (), 1.0, True, values)
    return step.of_params(cohort, cohort.first_tallies)


def _record(plan: Plan, cohort: Cohort, index: int, coded: bool) -> Chain:
    info, xp = plan.infos[index], KernelGraph()
    sliced = info.stacked if cohort.by_slice else 0
    info = info.one_slice() if sliced else info
    p, g = xp.array(PARAM, info.shape), xp.array(GRADIENT, info.shape)
    # A slot with a shape of its own is kept once for each slice.
    shapes = {
        name: info.shape if slot.shape is None else slot.shape[sliced:]
        for name, slot in plan.declared(index).items()
        if name not in (SUM, SAMPLE)
    }
    codes = dict(plan.codes(index)) if coded else {}
    arrays: Slots = {}
    for name, shape in shapes.items():
        of_arrays = {name: shape}
        if isinstance(code := codes.get(name), EightBits):
            is_like_param = plan.declared(index)[name].shape is None
            codes[name] = _flat(
                code, shape, plan.infos[index] if sliced and is_like_param else None
            )
            both = shape, (math.prod(shape) // code.size,)
            of_arrays = dict(zip(code.names(name), both, strict=True))
        arrays |= {key: xp.array(key, x) for key, x in of_arrays.items()}
    s = compact.decoded(xp, codes, arrays, p)
    sample = first_scalars(plan, cohort)
    k = {name: xp.scalar(name) for name in sample.k}
    of_stages = [name for name in sample.flags if name not in ("applies", "first")]
    starts = {"first": FIRST} if cohort.copies else {}
    starts |= {"replaced": REPLACED} if cohort.is_sampled else {}

    cohort, shares = (cohort.of_one_slice if sliced else cohort), Slots()
    fresh = elementwise.fresh_slots(xp, cohort, p, s, {n: xp.scalar(x) for n, x in starts.items()})
    moves = elementwise.moving(xp, cohort, info, g, True)
    descent = elementwise.descend(xp, cohort, info, p, g, s | fresh, k, moves, shares)

    @functools.cache  # The cases share each block's maximum.
    def stored(name: str, number: int) -> Slots:
        return compact.encoded(
            xp, codes, {name: xp.symbol(xp.nodes[number])}, k.get(compact.DITHER)
        )

    def stores(flags: Flags) -> dict[Hashable, int]:
        u = dataclasses.replace(descent, new=fresh | descent.new)
        elementwise.after_rule(xp, cohort, u, k, flags | {"applies": True})
        elementwise.settled(xp, cohort, u, p, True)
        new = ({PARAM: u.param(xp)} | u.new).items()
        return {
            key: x.number for name, y in new for key, x in stored(name, xp.lift(y).number).items()
        }

    cases, usual = [], dict[Hashable, bool].fromkeys(starts.values(), False) | {APPLIES: True}
    for values in itertools.product((False, True), repeat=len(of_stages)):
        flags = dict(zip(of_stages, values, strict=True))
        cases.append(Stores(usual | {f"flag {n}": x for n, x in flags.items()}, stores(flags)))
    if starts:
        any_flags = {name: xp.scalar(f"flag {name}") for name in of_stages}
        cases.append(Stores({APPLIES: True}, stores(any_flags), is_rare=True))
    numbers = {name: xp.lift(x).number for name, x in shares.items()}
    return Chain(Work(xp, tuple(cases)), info, tuple(arrays), numbers)


def _flat(code: EightBits, shape: tuple[int, ...], stack: ParamInfo | None) -> Code:
    """The same code with its blocks in one row, for an array that may be a slice of a `stack`."""
    is_apart = True
    if stack:
        first = stack.axes[: stack.stacked if stack.has_whole_stack else None]
        is_apart = first == tuple(range(len(first)))
    if not is_apart or math.prod(shape) % code.size:
        raise Unrecordable("slices of a stack that cut across the blocks of its 8-bit slots")
    return dataclasses.replace(code, axes=len(shape))


@functools.cache
def squares() -> Work:
    xp = KernelGraph()
    return Work(xp, (Stores({}, {SQUARES: xp.sum_squares(xp.array(GRADIENT, ANY_LENGTH)).number}),))


@functools.cache
def add() -> Work:
    """Under `accumulate`, the sum of gradients stands in the place of the gradient."""
    xp = KernelGraph()
    total, incoming = (xp.array(name, ANY_LENGTH) for name in (GRADIENT, INCOMING))
    new = xp.where(xp.array(ACTIVE, ()), total + incoming, total)
    return Work(xp, (Stores({}, {GRADIENT: new.number}),))


@functools.cache
def clear() -> Work:
    xp = KernelGraph()
    zeros = xp.full(None, 0.0, xp.array(GRADIENT, ANY_LENGTH))
    return Work(xp, (Stores({CLEARS: True}, {GRADIENT: zeros.number}),))


@functools.cache
def look(rounding: float) -> Work:
    """Find out whether the weights were replaced, as `replacement.is_replaced` does."""
    xp = KernelGraph()
    now, _, *parts = (xp.array(name, (SAMPLE_SIZE,)) for name in (SAMPLED, FOUND, *SAMPLE_PARTS))
    saved, _ = xp.array(PRECISION, ()), xp.array(REPLACED, ())
    is_far = replacement.is_far(xp, now, parts, xp.maximum(saved, rounding), xp.norm)
    nodes: dict[Hashable, int] = {FOUND: now.number, REPLACED: xp.both(saved > 0, is_far).number}
    return Work(xp, (Stores({APPLIES: True}, nodes),))


@functools.cache
def take(rounding: float) -> Work:
    """Take the sample after an update, as `replacement.taken` does."""
    xp = KernelGraph()
    now, found, _, left, _ = (xp.array(x, (SAMPLE_SIZE,)) for x in (SAMPLED, FOUND, *SAMPLE_PARTS))
    new = [found, now, left, xp.full(None, rounding, xp.array(PRECISION, ()))]
    pairs = zip([*SAMPLE_PARTS, PRECISION], new, strict=True)
    return Work(xp, (Stores({APPLIES: True}, {name: x.number for name, x in pairs}),))
