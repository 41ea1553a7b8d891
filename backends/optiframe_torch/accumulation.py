"""Gradient accumulation in place. The chain divides the sums by their count as it reads them."""

from typing import Any

import torch
from torch import Tensor

from optiframe.chain import Plan
from optiframe.ops import known
from optiframe_torch import route, sharding
from optiframe_torch.slots import fitted_slots


@torch.no_grad()
def add(
    plan: Plan, params: list[Tensor], grads: list[Any], state: Any, members: int | None, active: Any
) -> list[Tensor | None]:
    """Add the gradients to their sums in place, and return the sums that hold any."""
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if grad is not None and plan.cohort_of[i] is not None:
            route.check_gradient(plan.infos[i].name, param, grad)
    sums: list[Tensor | None] = []
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if grad is not None and plan.cohort_of[i] is not None:
            entry = state[param]
            entry.update(fitted_slots(plan, i, param, entry, members))
            grad = sharding.placed_like(grad, param)
            entry["accumulated"].add_(
                grad if known(active) else grad.where(_rowwise(active, grad), 0)
            )
            entry["seen"] = entry.get("seen", 0.0) + 1
        entry = state.get(param, {})
        sums.append(entry["accumulated"] if entry.get("seen") else None)
    return sums


def clear(params: list[Tensor], state: Any, due: Any) -> None:
    for entry in (state.get(param, {}) for param in params):
        if entry.get("seen") and known(due):
            entry["accumulated"].zero_()
            entry["seen"] = 0.0
        elif entry.get("seen"):
            entry["accumulated"].masked_fill_(_rowwise(due, entry["accumulated"]), 0)


def _rowwise(flags: Any, stacked: Tensor) -> Tensor:
    return torch.as_tensor(flags, device=stacked.device).reshape(-1, *[1] * (stacked.ndim - 1))
