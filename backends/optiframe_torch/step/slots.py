"""Keeping a parameter's entry in `optimizer.state` fit for the parameter as it is now."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain import Plan
from optiframe.rules import Slot
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import sharding


def work_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def same_layout(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(size == 1 or mine == theirs for size, mine, theirs in strides)


def as_tensor(value: Any, like: Tensor, dtype: torch.dtype | None = None) -> Any:
    """A tensor, or None, stays as it is, apart from leaving the graph."""
    if value is None or isinstance(value, Tensor):
        return value if value is None or not value.requires_grad else value.detach()
    return torch.tensor(np.array(value, order="C"), dtype=dtype or like.dtype, device=like.device)


def slot_shape(slot: Slot, param: Tensor, members: int | None) -> tuple[int, ...]:
    if slot.shape is None:
        return tuple(param.shape)
    return slot.shape if members is None else (members, *slot.shape)


def fitted_slots(
    plan: Plan, index: int, param: Tensor, entry: Mapping[str, Any], members: int | None
) -> dict[str, Tensor]:
    """The slots in `entry`, created if missing, on the parameter's device and in its precision."""
    dtype, slots = work_dtype(param), {}
    for name, slot in plan.slots(index).items():
        value, shape = entry.get(name), slot_shape(slot, param, members)
        if value is None:
            value = slot.first_value(TorchOps(param.device), param.detach(), members)
        elif value.shape != shape:
            raise ValueError(
                f"{plan.infos[index].name} now has shape {tuple(param.shape)}, which does not fit "
                f"its {name} of shape {tuple(value.shape)}; build a new optimizer"
            )
        elif value.dtype != dtype or value.device != param.device:
            value = value.to(param.device, dtype)
        slots[name] = sharding.placed_like(value, param) if slot.shape is None else value
    return slots
