"""The ranks of a `DistributedDataParallel` model, for as long as they make the same update.

One rank's result stands for all only if they have the same gradients, and DDP does not promise
that: `no_sync`, a communication hook or an ignored parameter leaves each rank its own. So they
compare a checksum in each step, and from the first difference on each does all of its work.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optiframe.plan.plan import Plan
from optiframe.step import sections
from optiframe_torch import capture, sharding
from optiframe_torch.batching import grouped
from optiframe_torch.ranks import Grid, Ranks
from optiframe_torch.slots import work_dtype


class Replicas:
    def __init__(self, wrappers: Sequence[Any]) -> None:
        self._ranks = Ranks.of(wrappers[0].process_group)
        self._wrappers = [*map(weakref.ref, wrappers)]
        self._params = {
            param
            for wrapper in wrappers
            for name, param in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        self._is_apart = False
        self._all_know = False
        """Whether every rank has learnt that they are apart, so that they need not compare."""

    @classmethod
    def of(cls, model: Any) -> "Replicas | None":
        """Those of a model that is or holds DDP's wrapper, as `torch.compile`'s result does."""
        modules = model.modules() if isinstance(model, nn.Module) else ()
        wrappers = [x for x in modules if isinstance(x, nn.parallel.DistributedDataParallel)]
        groups = {wrapper.process_group for wrapper in wrappers}
        is_one = len(groups) == 1 and _is_alive(*groups) and dist.get_world_size(*groups) > 1
        return cls(wrappers) if is_one else None

    def grid(self, param: Tensor) -> Grid:
        return Grid(self._ranks) if param in self._params and not self._is_apart else Grid()

    def part_now(self, plan: Plan, params: Sequence[Tensor], grads: Sequence[Any]) -> bool:
        """Whether this is the first step that each rank must make on its own."""
        if self._all_know or not _has_products(plan) or capture.is_capturing():
            return False
        was_apart, wrappers = self._is_apart, filter(None, (x() for x in self._wrappers))
        if not _is_alive(self._ranks.group) or any(map(_may_step_alone, wrappers)):
            self._is_apart = True
        else:
            sums = _checksums([grads[index] for index in plan.trained], params[0].device)
            both = torch.cat([sums, -sums, sums.new_full((1,), was_apart)])
            dist.all_reduce(both, dist.ReduceOp.MAX, self._ranks.group)
            *found, is_any_apart = both.tolist()
            differ = found[: len(sums)] != [-x for x in found[len(sums) :]]
            self._is_apart = self._all_know = bool(is_any_apart or differ)
        return self._is_apart and not was_apart


def _has_products(plan: Plan) -> bool:
    if Replicas not in plan.recordings:
        plan.recordings[Replicas] = any(sections.has_products(plan, i) for i in plan.trained)
    return bool(plan.recordings[Replicas])


def _is_alive(group: Any) -> bool:
    try:
        return bool(dist.get_backend(group))
    except ValueError:  # The group was destroyed.
        return False


def _may_step_alone(wrapper: Any) -> bool:
    """Under `join`, a rank that has run out of data makes no step, and would not answer."""
    joins = getattr(getattr(wrapper, "_join_config", None), "enable", False)
    return joins or not wrapper.require_backward_grad_sync


@torch.no_grad()
def _checksums(grads: Sequence[Any], device: torch.device) -> Tensor:
    """Which gradients are present, their sums and their norms, each as one number."""
    present = {at: _values(grad) for at, grad in enumerate(grads) if grad is not None}
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    sums[0] = hash(tuple(present)) % 2**52
    for alike in grouped({at: (x.device, x.dtype) for at, x in present.items()}):
        values = [present[at] for at in alike]
        dtype = work_dtype(values[0])
        each = [*(x.sum(dtype=dtype) for x in values), *torch._foreach_norm(values, 2, dtype)]
        # An overflow that all ranks have is no difference. The factors tell the gradients apart.
        found = torch.stack(each).nan_to_num(-1.0, -2.0, -3.0).to(sums).view(2, -1)
        sums[1:] += (found * torch.linspace(1, 2, len(alike), device=device)).sum(1)
    return sums


def _values(grad: Tensor) -> Tensor:
    if grad.layout == torch.strided:
        return sharding.local(grad)
    return (grad.coalesce() if grad.is_sparse else grad).values()
