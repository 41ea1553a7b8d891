"""DTensor parameters: local shards for element-wise work, whole tensors for the rest."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe_torch import dtensors
from optiframe_torch.dtensors import is_sharded as is_sharded
from optiframe_torch.dtensors import layout as layout
from optiframe_torch.dtensors import local as local
from optiframe_torch.dtensors import placed_like as placed_like
from optiframe_torch.dtensors import whole as whole


def fsdp_modules(model: Any) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [module for module in modules if isinstance(module, kind)]


def reshard(modules: Sequence[Any]) -> None:
    """Make FSDP2 drop its gathered weights, which it may go on using after the shards changed."""
    for module in modules:
        module.reshard()


def numbers_in_shard(x: Tensor) -> list[Sequence[int]]:
    """For each axis of `x`, the positions along it that this rank holds, in their local order."""
    held: list[Sequence[int]] = [range(size) for size in x.shape]
    axes = [getattr(placement, "dim", None) for placement in x.placements] if is_sharded(x) else []
    for axis in sorted({axis for axis in axes if axis is not None}):
        # Sharding the positions as torch shards the axis holds for uneven and strided shards too.
        shape = [size if other == axis else 1 for other, size in enumerate(x.shape)]
        pairs = zip(x.placements, axes, strict=True)
        placements = [p if dim == axis else dtensors.module().Replicate() for p, dim in pairs]
        positions = torch.arange(x.shape[axis], device=x.device).view(shape)
        distribute = dtensors.module().distribute_tensor
        own = distribute(positions, x.device_mesh, placements, src_data_rank=None)
        held[axis] = own.to_local().flatten().tolist()
    return held


def mean_size(x: Tensor) -> int:
    """The mean size of the shards. Unlike a shard's own size, it is the same on every rank."""
    placements = enumerate(x.placements if is_sharded(x) else ())
    shards = math.prod(x.device_mesh.size(axis) for axis, p in placements if not p.is_replicate())
    return int(-(-x.numel() // shards))


def summed(values: Tensor, of: tuple[Any, Any]) -> Tensor:
    """Turn sums over the local shards of tensors of this layout into the whole tensors' sums."""
    mesh, placements = of
    partial = [p if p.is_replicate() else dtensors.module().Partial() for p in placements]
    shares = dtensors.module().DTensor.from_local(values, mesh, partial, run_check=False)
    return shares.full_tensor().to(values.device)


def summed_over_shards(values: Sequence[Tensor], owners: Sequence[Tensor]) -> list[Tensor]:
    """Turn a sum over each owner's local shard into its global sum, one collective per layout."""
    totals = list(values)
    layouts: dict[Any, list[int]] = {}
    for position, owner in enumerate(owners):
        if is_sharded(owner):
            layouts.setdefault(layout(owner), []).append(position)
    for of, positions in layouts.items():
        whole_sums = summed(torch.stack([values[position] for position in positions]), of)
        for position, total in zip(positions, whole_sums, strict=True):
            totals[position] = total
    return totals
