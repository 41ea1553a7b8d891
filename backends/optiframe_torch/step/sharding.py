"""DTensor parameters: local shards for element-wise work, whole tensors for the rest."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe_torch.ops import TorchOps


def _dtensor() -> Any:
    return sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if in use.


def is_sharded(x: Any) -> bool:
    return type(x) is not Tensor and isinstance(x, getattr(_dtensor(), "DTensor", ()))


def local(x: Tensor) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def whole(x: Tensor) -> Tensor:
    return x.full_tensor() if is_sharded(x) else x


def placed_like(x: Tensor, like: Tensor) -> Tensor:
    """`x`, a DTensor or a tensor that is whole on every rank, sharded as `like` is."""
    if not is_sharded(like):
        return whole(x)
    if not is_sharded(x):
        replicated = [_dtensor().Replicate()] * like.device_mesh.ndim
        x = _dtensor().DTensor.from_local(x, like.device_mesh, replicated, run_check=False)
    return x if x.placements == like.placements else x.redistribute(placements=like.placements)


def fsdp_modules(model: Any) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [module for module in modules if isinstance(module, kind)]


def reshard(modules: Sequence[Any]) -> None:
    """After a forward pass, FSDP2 may go on using gathered weights although the shards changed."""
    for module in modules:
        module.reshard()


def summed_over_shards(values: Sequence[Tensor], owners: Sequence[Tensor]) -> list[Tensor]:
    """Turn a sum over each owner's local shard into its global sum, one collective per layout."""
    totals = list(values)
    layouts: dict[Any, list[int]] = {}
    for position, owner in enumerate(owners):
        if is_sharded(owner):
            layouts.setdefault((owner.device_mesh, owner.placements), []).append(position)
    for (mesh, placements), positions in layouts.items():
        partial = [p if p.is_replicate() else _dtensor().Partial() for p in placements]
        stacked = torch.stack([values[position] for position in positions])
        summed = (
            _dtensor().DTensor.from_local(stacked, mesh, partial, run_check=False).full_tensor()
        )
        for position, total in zip(positions, summed, strict=True):
            totals[position] = total
    return totals


class ShardOps(TorchOps):
    """Operations on the local shards of one parameter, whose norms are those of the whole."""

    def __init__(self, param: Tensor) -> None:
        super().__init__(param.device)
        self._param = param

    def sum_squares(self, x: Tensor) -> Tensor:
        return summed_over_shards([super().sum_squares(x)], [self._param])[0]

    def rms(self, x: Tensor) -> Tensor:
        return self.norm(x) / math.sqrt(self._param.numel())
