"""The other ranks, where `ZeroRedundancyOptimizer` gives this optimizer only some parameters."""

import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optiframe.params import ParamInfo
from optiframe.params.infer.trees import without_settled_doubts
from optiframe.spec import Spec
from optiframe.step import totals


class Peers:
    """Collective operations over ZeRO's ranks. Every rank must make the same calls."""

    def __init__(self, whole: Any) -> None:
        self._whole = weakref.proxy(whole)

    @classmethod
    def of_caller(cls, spec: Spec) -> "Peers | None":
        """Find the ZeRO optimizer on the call stack, since it passes no reference to itself."""
        module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
        frames = (frame for frame, _ in traceback.walk_stack(None)) if module else ()
        whole = next((f.f_locals["self"] for f in frames if f.f_globals is vars(module)), None)
        if whole is None or whole.world_size == 1:
            return None
        peers = cls(whole)
        if spec.accumulate > 1 and len(peers.described()) < whole.world_size:
            raise ValueError("accumulate needs at least one parameter tensor for each rank")
        if totals.are_likely(spec) or spec.gradient_noise or spec.needs_loss:
            raise ValueError(
                "prodigy, gradient_noise, clip_update by the global norm, xp.total and the solvers "
                "need all parameters, and ZeroRedundancyOptimizer gives each rank only some"
            )
        return peers

    def described(self) -> dict[Tensor, ParamInfo]:
        """All ranks' parameters, so that a position means the same on each."""
        found: dict[Tensor, ParamInfo] = {}
        for group in self._whole.param_groups:
            names = group.get("param_names")
            for position, param in enumerate(group["params"]):
                name = names[position] if names else str(len(found))
                found.setdefault(param, ParamInfo.of_bare(name, param.shape, named=bool(names)))
        return dict(zip(found, without_settled_doubts([*found.values()]), strict=True))

    def summed(self, value: Any) -> Any:
        """The sum over all ranks: a tensor if `value` is one, and otherwise Python numbers."""
        device = self._whole.param_groups[0]["params"][0].device
        is_tensor = isinstance(value, Tensor)
        total = torch.as_tensor(value, dtype=torch.float64, device=device).clone()
        dist.all_reduce(total, group=self._whole.process_group)
        return total.to(value) if is_tensor else total.tolist()

    def share(self, own: Sequence[Tensor]) -> None:
        """Give all ranks the values that each has written to its own parameters."""
        every, mine, group = self.described(), set(own), self._whole.process_group
        owners = self.summed([self._whole.rank * (param in mine) for param in every])
        for param, owner in zip(every, owners, strict=True):
            dist.broadcast(param.detach(), dist.get_global_rank(group, int(owner)), group)
