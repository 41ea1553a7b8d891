"""Gathers, shards and sums DTensors. A plain tensor passes through.

FSDP2's `CPUOffloadPolicy` keeps the shards on the CPU, though their mesh exchanges only what is on
its GPUs. So whatever is exchanged goes to the mesh's device, and the result comes back.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _dtensor() -> Any:
    return sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if in use.


def is_sharded(x: Any) -> bool:
    return type(x) is not Tensor and isinstance(x, getattr(_dtensor(), "DTensor", ()))


def is_split(x: Any) -> bool:
    """Whether the ranks hold different parts of `x`."""
    return is_sharded(x) and not all(placement.is_replicate() for placement in x.placements)


def is_plain(placement: Any) -> bool:
    """Whether a placement gives each rank one run of positions along an axis."""
    return type(placement) is _dtensor().Shard


def local(x: Tensor) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def layout(x: Any) -> tuple[Any, Any] | None:
    return (x.device_mesh, x.placements) if is_sharded(x) else None


def divides_like(shape: Sequence[int], like: Any) -> bool:
    """Whether an array whose last axis counts blocks of `like` can be sharded as `like` is."""
    last, parts = len(shape) - 1, 1
    for size, placement in zip(like.device_mesh.shape, like.placements, strict=True):
        if (axis := getattr(placement, "dim", -1)) > last:
            return False
        parts *= size if axis == last else 1
    return shape[last] % parts == 0


def _on_mesh(x: Tensor) -> Tensor:
    if x.device.type == x.device_mesh.device_type:
        return x
    size = {"shape": x.shape, "stride": x.stride()}  # The shards may be uneven.
    from_local = _dtensor().DTensor.from_local  # It moves the shard to the mesh's device.
    return from_local(x.to_local(), x.device_mesh, x.placements, run_check=False, **size)


def whole(x: Tensor) -> Tensor:
    if is_sharded(x) and x.dtype == torch.int16:  # Neither NCCL nor gloo can send a remainder.
        return whole(x.int()).short()
    return _on_mesh(x).full_tensor().to(x.device) if is_sharded(x) else x


def placed_like(x: Tensor, like: Tensor) -> Tensor:
    """`x`, a DTensor or a tensor that is whole on every rank, sharded as `like` is."""
    if not is_sharded(like):
        return whole(x)
    if not is_sharded(x):
        replicated = [_dtensor().Replicate()] * like.device_mesh.ndim
        x = _dtensor().DTensor.from_local(x, like.device_mesh, replicated, run_check=False)
    if x.placements != like.placements:
        x = _on_mesh(x).redistribute(placements=like.placements)
    return x if x.device == like.device else x.to(like.device)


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
        placements = [p if dim == axis else _dtensor().Replicate() for p, dim in pairs]
        positions = torch.arange(x.shape[axis], device=x.device).view(shape)
        distribute = _dtensor().distribute_tensor
        own = distribute(positions, x.device_mesh, placements, src_data_rank=None)
        held[axis] = own.to_local().flatten().tolist()
    return held


def summed(values: Tensor, of: tuple[Any, Any]) -> Tensor:
    """Turn sums over the local shards of tensors of this layout into the whole tensors' sums."""
    mesh, placements = of
    partial = [p if p.is_replicate() else _dtensor().Partial() for p in placements]
    shares = _dtensor().DTensor.from_local(values, mesh, partial, run_check=False)
    return shares.full_tensor().to(values.device)
