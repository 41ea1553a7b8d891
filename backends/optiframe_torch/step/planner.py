"""Decides each parameter's path: the passes that the kernels run, or why it falls back."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optiframe.compiler.lowering import Memory, Unplannable
from optiframe.compiler.planner import Schedule, scheduled
from optiframe.compiler.program import Pass
from optiframe.plan.plan import Plan
from optiframe.step import recording, totals
from optiframe.step.recorded import Row
from optiframe.step.recording import GRADIENT, PARAM, Chain
from optiframe_torch import ops, sharding
from optiframe_torch.slots import is_dense, same_layout, slot_dtype, work_dtype
from optiframe_torch.step import kernels

PLAIN = (Tensor, torch.nn.Parameter)


class Path(NamedTuple):
    chain: Chain
    gradient_dtype: torch.dtype
    scalars: tuple[str, ...]
    schedules: dict[tuple[str, ...], Schedule]
    """The schedule for each round of totals that the parameter adds to. The update's key is ()."""
    turned: dict[Hashable, tuple[int, ...]]
    """For the arrays that are not dense in C order, their axes with the stacked ones first."""

    def by_slice(self, name: str, x: Tensor) -> Tensor:
        """An array with its slices in front, after the members if there are any."""
        order = self.turned.get(name, ())
        lead = x.ndim - len(order)
        return x.permute([*range(lead), *(lead + axis for axis in order)])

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


def paths(
    plan: Plan, params: Sequence[Tensor], grads: Sequence[Tensor | None], stacked: bool
) -> dict[int, Path | str]:
    """For each parameter that is not frozen, its path, or why it falls back."""
    found: dict[int, Path | str] = {}
    device, shared = ops.device_of(params), overlapping(params)
    # A gradient that is absent will probably be like the others.
    usual = {p.dtype: g.dtype for p, g in zip(params, grads, strict=True) if g is not None}
    for i in itertools.chain(*plan.cohorts.values()):
        param, grad = params[i], grads[i]
        reason = obstacle(param, grad, stacked)
        if not reason and param.shape[stacked:] != plan.infos[i].shape:
            reason = "its shape has changed"
        if device and param.device != device:
            reason = reason or f"other parameters are on {device}"
        if not (reason or device or kernels.cpu_module()):
            reason = "llvmlite is not installed"
        if i in shared:
            reason = reason or "it shares memory with another parameter"
        dtype = usual.get(param.dtype, param.dtype) if grad is None else grad.dtype
        dtype = work_dtype(param) if plan.spec.accumulate > 1 else dtype
        found[i] = reason or _path(plan, i, param, dtype, stacked)
    return found


def obstacle(param: Tensor, grad: Tensor | None, stacked: bool) -> str | None:
    """Why no kernel can take these tensors, or None if one can."""
    if not ops.on_host([param]) and (reason := kernels.gpu_obstacle(param.device)):
        return reason
    if grad is not None and sharding.layout(grad) != sharding.layout(param):
        return "the gradient is sharded unlike the parameter"
    if stacked and sharding.is_sharded(param):
        return "a sharded ensemble"
    is_empty = not param.numel()  # A rank whose shard alone is empty must take part in the sums.
    param, grad = sharding.local(param), grad if grad is None else sharding.local(grad)
    for x in (param,) if grad is None else (param, grad):
        if type(x) not in PLAIN:
            return f"{type(x).__name__} has no plain memory"
        if x.device != param.device:
            return f"the gradient is on {x.device}"
        if x.layout != torch.strided:
            return "sparse gradient"
        if x.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            return f"dtype {x.dtype}"
        if x.is_neg():
            return "a negative view"
        if is_empty or (x.numel() and not x.data_ptr()):
            return "no elements in memory"
    if not (param.is_contiguous() if stacked else is_dense(param)):
        return "the parameter is strided or expanded"
    if grad is not None and not same_layout(grad, param):
        return "the gradient is laid out unlike the parameter"
    return None


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.itemsize)

    plain = [
        (i, x) for i, x in enumerate(tensors) if type(x) in PLAIN and x.layout == torch.strided
    ]
    spans = sorted((x.data_ptr(), end(x), i) for i, x in plain if x.numel() and x.data_ptr())
    reaches = itertools.accumulate(((stop, i) for _, stop, i in spans), max)
    pairs = zip(reaches, spans[1:], strict=False)
    return {n for (reach, i), (start, _, j) in pairs if start < reach for n in (i, j)}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _path(plan: Plan, index: int, param: Tensor, dtype: torch.dtype, stacked: bool) -> Path | str:
    if isinstance(chain := recording.chain(plan, index), str):
        return f"its rule or a stage uses {chain}"
    strides = None if sharding.is_split(param) else sharding.local(param).stride()[stacked:]
    if (key := (chain, param.dtype, dtype, strides)) not in plan.recordings:
        try:
            plan.recordings[key] = _planned(plan, index, chain, param, dtype, strides)
        except Unplannable as error:
            plan.recordings[key] = str(error)
    found: Path | str = plan.recordings[key]
    return found


def _planned(
    plan: Plan, index: int, chain: Chain, param: Tensor, dtype: torch.dtype, strides: Any
) -> Path:
    """`strides` is None for a shard, which is planned as if it were the whole dense tensor."""
    cohort, info, slots = plan.cohort_of[index], plan.infos[index], plan.slots(index)
    assert cohort is not None
    stack = info.axes[: info.stacked] if cohort.by_slice and info.has_whole_stack else ()
    order = (*stack, *(axis for axis in range(len(info.shape)) if axis not in stack))
    if cohort.by_slice and not info.has_whole_stack:
        order = info.axes
    dtypes = {PARAM: param.dtype, GRADIENT: dtype}
    dtypes |= {name: slot_dtype(slots[name], param) for name in chain.slots}
    arrays: dict[Hashable, Memory] = {}
    turned: dict[Hashable, tuple[int, ...]] = {}
    for name, of_array in dtypes.items():
        own = slots[name].shape if name in slots else None
        arrays[name] = Memory.dense(
            name_of(of_array), math.prod(info.shape if own is None else own)
        )
        if own is None and strides is not None:
            shape, steps = (tuple(x[axis] for axis in order) for x in (info.shape, strides))
            if order != tuple(sorted(order)) or not sharding.local(param).is_contiguous():
                arrays[name], turned[name] = Memory(name_of(of_array), shape, steps), order
    slices = math.prod(info.stack_shape) if cohort.by_slice else 1
    scalars, work = Row.of(plan, cohort).names, name_of(work_dtype(param))
    every = {names: chain.totals(names) for names in totals.rounds(plan)} | {(): chain.update}
    schedules = {n: scheduled(*x, arrays, scalars, work, slices) for n, x in every.items() if x}
    has_factors = any(slots[name].shape for name in chain.slots)
    if strides is None and (
        has_factors or not all(_is_flat(x, info.shape) for x in schedules.values())
    ):
        raise Unplannable("its shards are gathered, since the rule or a stage needs all of it")
    return Path(chain, dtype, scalars, schedules, turned)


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
