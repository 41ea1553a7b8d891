"""The passes that kernels make over one parameter, given how its arrays lie in memory."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from optiframe.compiler.graph import Shape
from optiframe.compiler.lowering import Memory, Unplannable
from optiframe.compiler.planner import Schedule, scheduled
from optiframe.compiler.program import Pass
from optiframe.plan.plan import SAMPLE_SIZE, Plan
from optiframe.step import recording, totals
from optiframe.step.recorded import Row
from optiframe.step.recording import GRADIENT, PARAM, Chain, Work


class Path(NamedTuple):
    chain: Chain
    gradient_dtype: str
    scalars: tuple[str, ...]
    schedules: dict[tuple[str, ...], Schedule]
    """The schedule for each round of totals that the parameter adds to. The update's key is ()."""
    order: tuple[int, ...]
    """The axes of the parameter, with those that hold its slices first."""
    like_param: frozenset[str]
    """The arrays that have its shape and layout."""

    def described(self) -> str:
        """The passes over the whole parameter, with the framework's calls between them."""
        size, graph, parts, count = math.prod(self.chain.info.shape), self.chain.update.graph, [], 0
        for schedule in self.schedules.values():
            for level in schedule.levels:
                if level.calls:
                    parts.append(f"[{', '.join(graph.calls_for(*level.calls))}]")
                is_update = level is self.schedules[()].levels[-1]
                large = [x for x in level.passes if math.prod(x.shape) >= size]
                parts += ["update"] if is_update else map(_described, large)
                count += 1 if is_update else len(large)
        return f"{count} pass{'es' * (count > 1)}: {', '.join(parts)}" if parts[1:] else "one-pass"


def _described(each: Pass) -> str:
    if each.program.is_total or each.axes is None:
        return "total" if each.program.is_total else "element-wise"
    axes = f" over axis {' and '.join(map(str, each.axes))}" * (len(each.axes) < len(each.shape))
    return " and ".join(dict.fromkeys(each.program.reductions)) + axes


def path(
    plan: Plan, index: int, dtype: str, gradient_dtype: str, strides: Shape | None
) -> Path | str:
    """A trained parameter's path, or why it has none. `strides` is None for a rank's shard."""
    if isinstance(chain := recording.chain(plan, index), str):
        return f"its rule or a stage uses {chain}"
    if (key := (chain, dtype, gradient_dtype, strides)) not in plan.recordings:
        try:
            plan.recordings[key] = _planned(plan, index, *key)
        except Unplannable as error:
            plan.recordings[key] = str(error)
    found: Path | str = plan.recordings[key]
    return found


def _planned(
    plan: Plan, index: int, chain: Chain, dtype: str, gradient_dtype: str, strides: Shape | None
) -> Path:
    cohort, info = plan.cohort_of[index], plan.infos[index]
    slots = plan.declared(index) | plan.slots(index)
    assert cohort is not None
    first = info.axes[: info.stacked if info.has_whole_stack else None] if cohort.by_slice else ()
    order = (*first, *(axis for axis in range(len(info.shape)) if axis not in first))
    like_param = Memory.dense(dtype, math.prod(info.shape))  # A shard is planned as the whole.
    if strides is not None:
        like_param = Memory.strided(dtype, [(info.shape[axis], strides[axis]) for axis in order])
    arrays: dict[Hashable, Memory] = {
        PARAM: like_param,
        GRADIENT: like_param._replace(dtype=gradient_dtype),
    }
    for name in chain.slots:
        own = (
            like_param
            if (shape := slots[name].shape) is None
            else Memory.dense("", math.prod(shape))
        )
        arrays[name] = own._replace(dtype=slots[name].dtype or _work(dtype))
    slices, scalars = (
        math.prod(info.stack_shape) if cohort.by_slice else 1,
        Row.of(plan, cohort).names,
    )
    every = {names: chain.totals(names) for names in totals.rounds(plan)} | {(): chain.update}
    schedules = {
        n: scheduled(*x, arrays, scalars, _work(dtype), slices) for n, x in every.items() if x
    }
    if strides is None and (plain := recording.chain(plan, index, coded=False)) is not chain:
        assert isinstance(plain, Chain)  # No block spans two shards, so only the rest decides.
        _planned(plan, index, plain, dtype, gradient_dtype, None)
    elif strides is None:
        has_factors = any(slots[name].shape for name in chain.slots)
        if has_factors or not all(_is_flat(x, info.shape) for x in schedules.values()):
            raise Unplannable("its shards are gathered, since its rule or a stage needs it whole")
    alike = frozenset([PARAM, GRADIENT, *(x for x in chain.slots if slots[x].shape is None)])
    return Path(chain, gradient_dtype, scalars, schedules, order, alike)


def _work(dtype: str) -> str:
    return dtype if dtype == "float64" else "float32"


def _is_flat(schedule: Schedule, shape: tuple[int, ...]) -> bool:
    """Whether each rank can run it on its shard, and need only add up sums with the others."""
    return (
        not schedule.has_calls
        and schedule.slices == 1
        and all(
            x.shape in (shape, ())
            and len(x.sizes) == 1
            and "max" not in x.program.reductions
            and (x.shape == shape or not x.program.is_total)
            for level in schedule.levels
            for x in level.passes
        )
        and all(schedule.graph.nodes[number].shape == () for number in schedule.temporaries)
    )


@functools.cache
def chore(
    work: Callable[..., Work], dtype: str, gradient_dtype: str, *arguments: float
) -> Schedule:
    """The schedule of one of `recording`'s graphs that are the same for every parameter."""
    length, wide = math.prod(recording.ANY_LENGTH), _work(dtype)
    arrays: dict[Hashable, Memory] = {
        GRADIENT: Memory.dense(gradient_dtype, length),
        recording.INCOMING: Memory.dense(dtype, length),
        recording.SAMPLED: Memory.dense(dtype, SAMPLE_SIZE)._replace(is_gathered=True),
        recording.FOUND: Memory.dense("float64", SAMPLE_SIZE),
        recording.PRECISION: Memory.dense(wide, 1),
        **dict.fromkeys(recording.SAMPLE_PARTS, Memory.dense(wide, SAMPLE_SIZE)),
        **dict.fromkeys((recording.REPLACED, recording.ACTIVE), Memory.dense("float64", 1)),
    }
    return scheduled(*work(*arguments), arrays, recording.FLAGS, wide)
