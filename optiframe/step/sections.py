"""A parameter's chain in three sections: on the shards, at the owner, and on the shards again."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops, known
from optiframe.compiler import owners
from optiframe.compiler.graph import ARRAY, SCALAR, Graph, Shape, needed
from optiframe.params import ParamInfo
from optiframe.plan.plan import SAMPLE, SUM, Cohort, Plan
from optiframe.rules import Scalars
from optiframe.step import elementwise, recording
from optiframe.step.recording import APPLIES, GRADIENT, PARAM, Chain
from optiframe.step.scalars import ParamScalars

Arrays = dict[Any, Array]
"""The parameter, the gradient and the slots by name, and what travels by a key of its own."""
_FLAG = "flag "


class Section(NamedTuple):
    """`run(xp, arrays, scalars)` takes the arrays in `reads`, and returns those in `writes`.

    All are decoded, and in the dtype of the arithmetic. A result may still have to be broadcast.
    """

    reads: tuple[Any, ...]
    writes: tuple[Any, ...]
    run: Callable[[Ops, Arrays, Scalars], Arrays]


@dataclasses.dataclass(frozen=True, eq=False)
class Sections:
    before: Section
    middle: Section
    """It takes one slice, of this `shape`. The other two take shards of the parameter as stored."""
    after: Section
    shape: Shape
    stack: Shape
    order: tuple[int, ...]
    """The axes of the parameter, with those that hold its slices first."""
    whole: dict[str, Shape]
    """One slice's results that every rank gets whole: slots of other shapes, or totals' shares."""
    seldom: frozenset[str]
    """Those of them that a branch gives, and so may leave as they are."""
    cost: int
    """About how many multiplications a slice takes."""
    is_recorded: bool = True

    @property
    def returned(self) -> list[Any]:
        """The middle's results that go back to the shards."""
        return [key for key in self.middle.writes if key not in self.whole]


def named(scalars: ParamScalars) -> Scalars:
    """The scalars and the flags, by the names that sections read."""
    return scalars.k | {_FLAG + name: x for name, x in scalars.flags.items()}


def works_on_matrices(plan: Plan, index: int) -> bool:
    """Whether a chain has products. If it cannot be recorded, what it declares must tell."""
    chain, cohort = recording.chain(plan, index, coded=False), plan.cohort_of[index]
    assert cohort is not None
    if isinstance(chain, str):
        return (cohort.canonical or cohort.decomposes) and len(plan.infos[index].slice_shape) > 1
    return owners.has_products(chain.update.graph)


def needs_whole(plan: Plan, index: int) -> bool:
    chain = recording.chain(plan, index, coded=False)
    return isinstance(chain, str) or not chain.update.graph.is_elementwise


def of(plan: Plan, index: int, totals: tuple[str, ...] = ()) -> Sections:
    """The sections of a parameter's update, or of the dry run for a round of `totals`."""
    chain, cohort, info = (
        recording.chain(plan, index, coded=False),
        plan.cohort_of[index],
        plan.infos[index],
    )
    assert cohort is not None
    key = Sections, totals, (cohort, elementwise.form(info)) if isinstance(chain, str) else chain
    if key not in plan.recordings:
        slots = {n: x.shape for n, x in plan.declared(index).items() if n not in (SUM, SAMPLE)}
        shapes = {PARAM: None, GRADIENT: None} | slots
        if isinstance(chain, str):
            plan.recordings[key] = _uncut(cohort, info, shapes, totals)
        else:
            plan.recordings[key] = _cut(chain, cohort, info, shapes, totals)
    found: Sections = plan.recordings[key]
    return found


def _cut(
    chain: Chain,
    cohort: Cohort,
    info: ParamInfo,
    shapes: Mapping[str, Shape | None],
    totals: tuple[str, ...],
) -> Sections:
    graph, shape = chain.update.graph, chain.info.shape
    like_param = {name for name in shapes if shapes[name] is None}
    results = (
        {n: chain.shares[n] for n in totals if n in chain.shares} if totals else _stores(chain)
    )
    on_shards = {name: number for name, number in results.items() if name in like_param}
    at_owner = {name: number for name, number in results.items() if name not in like_param}
    sent, returned = owners.cut(graph, shape, like_param, on_shards.values(), at_owner.values())
    of_middle: dict[Any, int] = {number: number for number in returned}
    stack = info.stack_shape if cohort.by_slice else ()
    first = info.axes[: info.stacked if info.has_whole_stack else None] if stack else ()
    return Sections(
        _replay(graph, (), {number: number for number in sent}),
        _replay(graph, sent, of_middle | at_owner),
        _replay(graph, returned, on_shards),
        shape,
        stack,
        (*first, *(axis for axis in range(len(info.shape)) if axis not in first)),
        {name: (shapes.get(name) or ())[len(stack) :] for name in at_owner},
        frozenset(
            name for name in at_owner if name in shapes and _is_branch(graph, at_owner[name])
        ),
        owners.multiplications(graph, results.values()) + math.prod(shape),
    )


def _is_branch(graph: Graph, number: int) -> bool:
    is_item = graph.name_of(number) == "item"
    return is_item and graph.name_of(graph.nodes[number].operands[0]) == "cond"


def _stores(chain: Chain) -> dict[str, int]:
    """The node of each array that changes, whatever the flags are."""
    graph, (*others, last) = chain.update
    old = {x.detail: number for number, x in enumerate(graph.nodes) if x.op == ARRAY}
    stores: dict[Any, int] = old | dict(last.nodes)
    for case in () if last.is_rare else others:  # The rare case covers all others.
        fits: Array = True
        for name, value in case.flags.items():
            if name != APPLIES:
                fits = graph.both(fits, graph.scalar(name) if value else ~graph.scalar(name))
        for name, number in (old | dict(case.nodes)).items():
            if number != stores[name]:
                sides = (graph.symbol(graph.nodes[n]) for n in (number, stores[name]))
                stores[name] = graph.where(fits, *sides).number
    return {name: number for name, number in stores.items() if number != old[name]}


def _replay(graph: Graph, given: Collection[int], results: Mapping[Any, int]) -> Section:
    nodes, order = graph.nodes, needed(graph.nodes, results.values(), given)
    keys = {n: nodes[n].detail for n in order if nodes[n].op == ARRAY}
    keys |= {n: n for n in order if n in given}
    names = {n: nodes[n].detail for n in order if nodes[n].op == SCALAR}

    def run(xp: Ops, arrays: Arrays, scalars: Scalars) -> Arrays:
        def in_full(number: int, x: Array) -> Array:
            """On a known flag, `where` hands back one side as it is."""
            if nodes[number].op != "where":
                return x
            x = xp.as_number(x)
            return xp.broadcast(x, nodes[number].shape) if nodes[number].shape else x

        inputs = {number: arrays[key] for number, key in keys.items()}
        for number, name in names.items():
            x = scalars.get(name, False) if name.startswith(_FLAG) else scalars[name]
            inputs[number] = float(x) if known(x) else x
        return dict(
            zip(results, graph.replay(xp, inputs, [*results.values()], in_full), strict=True)
        )

    return Section((*keys.values(),), (*results,), run)


def _uncut(
    cohort: Cohort, info: ParamInfo, shapes: Mapping[str, Shape | None], totals: tuple[str, ...]
) -> Sections:
    """Without a graph, the owner gets every array, and runs all of the chain."""
    cohort = dataclasses.replace(cohort, precision="float32")  # The shards decode and encode.
    sent = {name: (name,) for name in shapes if shapes[name] is None}
    returned = {} if totals else {name: key for name, key in sent.items() if name != GRADIENT}
    own = {name: shape for name, shape in shapes.items() if shape is not None}
    whole: dict[str, Shape] = dict.fromkeys(totals, ()) if totals else own

    def middle(xp: Ops, arrays: Arrays, scalars: Scalars) -> Arrays:
        s = {name: arrays[sent.get(name, name)] for name in shapes}
        p, g = s.pop(PARAM), s.pop(GRADIENT)
        p = xp.astype(p, getattr(xp.lib, cohort.half.name)) if cohort.half else p
        k = {name: x for name, x in scalars.items() if not name.startswith(_FLAG)}
        flags = {n.removeprefix(_FLAG): x > 0 for n, x in scalars.items() if n not in k}
        if totals:
            shares = elementwise.shares(xp, cohort, info, p, g, s, k, flags)
            return {name: shares.get(name, 0.0) for name in totals}
        u = elementwise.update(xp, cohort, info, p, g, s, k, flags)
        return {sent.get(name, name): x for name, x in (s | u.new | {PARAM: u.param(xp)}).items()}

    return Sections(
        _renaming(sent),
        Section((*sent.values(), *own), (*returned.values(), *whole), middle),
        _renaming({key: name for name, key in returned.items()}),
        info.shape,
        (),
        tuple(range(len(info.shape))),
        whole,
        frozenset(),
        math.prod(info.shape) * min(info.slice_shape, default=1),
        is_recorded=False,
    )


def _renaming(keys: Mapping[Any, Any]) -> Section:
    def run(xp: Ops, arrays: Arrays, scalars: Scalars) -> Arrays:
        return {new: arrays[old] for old, new in keys.items()}

    return Section((*keys,), (*keys.values(),), run)
