"""Gathers and shards DTensors. A plain tensor passes through.

FSDP2's `CPUOffloadPolicy` keeps the shards on the CPU, though their mesh exchanges only what is on
its GPUs. So whatever is exchanged goes to the mesh's device, and the result comes back.
"""

import sys
from typing import Any

from torch import Tensor


def module() -> Any:
    return sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if in use.


def is_sharded(x: Any) -> bool:
    return type(x) is not Tensor and isinstance(x, getattr(module(), "DTensor", ()))


def local(x: Tensor) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def layout(x: Any) -> tuple[Any, Any] | None:
    return (x.device_mesh, x.placements) if is_sharded(x) else None


def _on_mesh(x: Tensor) -> Tensor:
    if x.device.type == x.device_mesh.device_type:
        return x
    size = {"shape": x.shape, "stride": x.stride()}  # The shards may be uneven.
    from_local = module().DTensor.from_local  # It moves the shard to the mesh's device.
    return from_local(x.to_local(), x.device_mesh, x.placements, run_check=False, **size)


def whole(x: Tensor) -> Tensor:
    return _on_mesh(x).full_tensor().to(x.device) if is_sharded(x) else x


def placed_like(x: Tensor, like: Tensor) -> Tensor:
    """`x`, a DTensor or a tensor that is whole on every rank, sharded as `like` is."""
    if not is_sharded(like):
        return whole(x)
    if not is_sharded(x):
        replicated = [module().Replicate()] * like.device_mesh.ndim
        x = module().DTensor.from_local(x, like.device_mesh, replicated, run_check=False)
    if x.placements != like.placements:
        x = _on_mesh(x).redistribute(placements=like.placements)
    return x if x.device == like.device else x.to(like.device)
