"""Decides each parameter's path: the passes that the kernels run, or why it falls back."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from optiframe.plan.plan import Plan
from optiframe.step.paths import Path, path
from optiframe.step.sections import needs_whole, works_on_matrices
from optiframe_torch import draws, ops, sharding
from optiframe_torch.ranks import Grid
from optiframe_torch.replicas import Replicas
from optiframe_torch.slots import (
    PLAIN,
    is_dense,
    overlapping,
    same_layout,
    splits_blocks,
    work_dtype,
)
from optiframe_torch.step import kernels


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
        if not reason and splits_blocks(plan, i, param, None):
            reason = "its shards are gathered, since they cut the blocks of its 8-bit slots"
        dtype = usual.get(param.dtype, param.dtype) if grad is None else grad.dtype
        dtype = work_dtype(param) if plan.spec.accumulate > 1 else dtype
        if not reason:
            strides = None if sharding.is_split(param) else sharding.local(param).stride()[stacked:]
        found[i] = reason or path(plan, i, name_of(param.dtype), name_of(dtype), strides)
    return found


def owned(
    plan: Plan,
    params: Sequence[Tensor],
    found: Mapping[int, Path | str],
    stacked: bool,
    replicas: Replicas | None,
) -> dict[int, Grid]:
    """The parameters that get owners in place of the paths `found`, each with its ranks.

    An owner saves replicas only products, and saves shards any gathering.
    """
    grids: dict[int, Grid] = {}
    if stacked or not (replicas or any(map(sharding.is_sharded, params))):
        return grids
    shared = overlapping(params)
    for i, own in found.items():
        param = params[i]
        if i in shared or not (param.ndim and param.numel()) or param.shape != plan.infos[i].shape:
            continue
        if splits_blocks(plan, i, param, None):
            continue
        if sharding.is_sharded(param):
            grid = Grid.of(param)
        else:
            grid = replicas.grid(param) if replicas and type(param) in PLAIN else Grid()
        is_gathered = grid.shards.size > 1 and isinstance(own, str) and needs_whole(plan, i)
        gains = is_gathered or (grid.size > 1 and works_on_matrices(plan, i))
        if gains and not draws.may_draw(plan, i, param):
            grids[i] = grid
    return grids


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


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
