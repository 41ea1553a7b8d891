"""Keeps a parameter's slots in `optimizer.state` on its device, in its precision and shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.plan.plan import Plan
from optiframe.rules import Slot
from optiframe_torch import capture, sharding
from optiframe_torch.ops import TorchOps


def work_dtype(param: Tensor) -> torch.dtype:
    return param.dtype if param.dtype.itemsize >= 4 else torch.float32


def slot_dtype(slot: Slot, param: Tensor) -> torch.dtype:
    return getattr(torch, slot.dtype) if slot.dtype else work_dtype(param)


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one block of memory, each once, in any order of axes."""
    expected = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def same_layout(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(size == 1 or mine == theirs for size, mine, theirs in strides)


def as_tensor(value: Any, like: Tensor, dtype: torch.dtype | None = None) -> Any:
    """An array as a tensor like `like`. A tensor is only detached, and None stays None."""
    if value is None or isinstance(value, Tensor):
        return value if value is None or not value.requires_grad else value.detach()
    copied = torch.from_numpy(np.array(value, order="C"))
    return copied.to(like.device, dtype or like.dtype)


def slot_shape(slot: Slot, param: Tensor, members: int | None) -> tuple[int, ...]:
    if slot.shape is None:
        return tuple(param.shape)
    return slot.shape if members is None else (members, *slot.shape)


def fitted_slots(
    plan: Plan, index: int, param: Tensor, entry: Mapping[str, Any], members: int | None
) -> dict[str, Tensor]:
    """The slots in `entry`, created if missing, on the parameter's device and in its precision."""
    slots = {}
    for name, slot in plan.slots(index).items():
        value, shape = entry.get(name), slot_shape(slot, param, members)
        if value is None:
            capture.refuse(f"the first update of {plan.infos[index].name}")
            with torch.inference_mode(False):  # Or no step could write to it.
                value = slot.first_value(TorchOps(param.device), param.detach(), members)
        elif value.shape != shape:
            raise ValueError(
                f"{plan.infos[index].name} now has shape {tuple(param.shape)}, which does not fit "
                f"its {name} of shape {tuple(value.shape)}; build a new optimizer"
            )
        elif value.dtype != (dtype := slot_dtype(slot, param)) or value.device != param.device:
            capture.refuse(f"moving the state of {plan.infos[index].name}")
            if param.is_cpu and param.is_shared() and value.is_cpu and value.is_shared():
                raise TypeError(
                    f"the {name} of {plan.infos[index].name} is in shared memory as {value.dtype}, "
                    f"and converting it would end the sharing. Make it {dtype}."
                )
            with torch.inference_mode(False):
                value = value.to(param.device, dtype)
        slots[name] = sharding.placed_like(value, param) if slot.shape is None else value
    return slots
