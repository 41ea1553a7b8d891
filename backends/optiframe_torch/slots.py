"""How a parameter, its gradient and its slots lie in memory. Keeps the slots like the parameter."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.codes import NEAREST, EightBits
from optiframe.plan import compacting
from optiframe.plan.plan import Plan
from optiframe.rules import Slot
from optiframe.state import compact
from optiframe_torch import capture, sharding
from optiframe_torch.ops import TorchOps

PLAIN = (Tensor, torch.nn.Parameter)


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


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.itemsize)

    plain = [
        (i, x) for i, x in enumerate(tensors) if type(x) in PLAIN and x.layout == torch.strided
    ]
    spans = sorted((x.data_ptr(), end(x), i) for i, x in plain if x.numel() and x.data_ptr())
    reaches = itertools.accumulate(((stop, i) for _, stop, i in spans), max)
    pairs = zip(reaches, spans[1:], strict=False)
    return {n for (reach, i), (start, _, j) in pairs if start < reach for n in (i, j)}


def check_gradients(plan: Plan, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
    for index in plan.trained:
        if grads[index] is not None:
            check_gradient(plan.infos[index].name, params[index], grads[index])


def check_gradient(name: str, param: Tensor, grad: Tensor) -> None:
    if param.is_complex():
        raise TypeError(
            f"{name} has dtype {param.dtype}, and complex parameters are not supported; only real "
            "floating point is. Keep it as torch.view_as_real of the numbers."
        )
    if not param.is_floating_point():
        raise TypeError(f"{name} has dtype {param.dtype}; only real floating point is supported")
    if grad.shape != param.shape:
        raise ValueError(
            f"the gradient of {name} has shape {tuple(grad.shape)}, expected {tuple(param.shape)}"
        )
    if param.numel() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so its elements share memory; clone it first")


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


def splits_blocks(plan: Plan, index: int, param: Tensor, members: int | None) -> bool:
    """Whether the parameter's shards cut the blocks of its 8-bit slots, which are then gathered."""
    if not (sharding.is_sharded(param) and (scales := plan.scales(index))):
        return False
    return not sharding.divides_like(
        slot_shape(plan.slots(index)[scales[0]], param, members), param
    )


def _placed(
    plan: Plan, index: int, param: Tensor, name: str, x: Tensor, members: int | None
) -> Tensor:
    """A stored array, sharded like the parameter or whole."""
    if plan.slots(index)[name].shape is None:
        return sharding.placed_like(x, param)
    if name in plan.scales(index):
        is_whole = splits_blocks(plan, index, param, members)
        return sharding.whole(x) if is_whole else sharding.placed_like(x, param)
    return x


def recode(
    plan: Plan, index: int, param: Tensor, entry: dict[str, Any], members: int | None
) -> None:
    """Bring the slots that `entry` has in 8 bits, or should have, into the plan's form.

    A slot of the wrong shape stays as it is, for the caller to report.
    """
    codes = plan.codes(index)
    for name, slot in plan.declared(index).items():
        if slot.kind is None:
            continue
        keys, shape = EightBits.names(name), slot_shape(slot, param, members)
        if isinstance(codes.get(name), EightBits):
            if getattr(entry.get(name), "shape", None) == shape:
                _convert(plan, index, param, entry, members, name, None)
        elif name not in entry and keys[0] in entry:
            old = compacting.code_for(slot, plan.infos[index].shape, "8bit")
            found = [getattr(entry.get(key), "shape", None) for key in keys]
            if isinstance(old, EightBits) and found == [shape, old.shape_of_scales(shape)]:
                _convert(plan, index, param, entry, members, name, old)


def _convert(
    plan: Plan,
    index: int,
    param: Tensor,
    entry: dict[str, Any],
    members: int | None,
    name: str,
    old: EightBits | None,
) -> None:
    """Store a slot anew, which `entry` has in the code `old`, or as numbers."""
    capture.refuse(f"converting the state of {plan.infos[index].name}")
    xp, keys = TorchOps(param.device), old.names(name) if old else (name,)
    with torch.inference_mode(False):
        arrays = [
            sharding.whole(entry[key]).detach().to(param.device, torch.float32) for key in keys
        ]
        values = old.decode(xp, *arrays) if old else arrays[0]
        for key, x in compact.encoded(xp, plan.codes(index), {name: values}, NEAREST).items():
            x = x.to(slot_dtype(plan.slots(index)[key], param))
            entry[key] = _placed(plan, index, param, key, x, members)
    for key in keys:
        del entry[key]


def fitted_slots(
    plan: Plan, index: int, param: Tensor, entry: dict[str, Any], members: int | None
) -> dict[str, Tensor]:
    """The slots in `entry`, created if missing, on the parameter's device and in its precision."""
    slots = {}
    if plan.scales(index) and param.shape[members is not None :] != plan.infos[index].shape:
        raise ValueError(
            f"{plan.infos[index].name} now has shape {tuple(param.shape)}, which does not fit the "
            "blocks of its 8-bit slots; build a new optimizer"
        )
    recode(plan, index, param, entry, members)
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
        slots[name] = _placed(plan, index, param, name, value, members)
    return slots


def lay_out_slots(
    plan: Plan, index: int, param: Tensor, entry: dict[str, Any], members: int | None
) -> None:
    """Put the `fitted_slots` into `entry` as a kernel reads them: like the parameter, or dense."""
    for name, value in fitted_slots(plan, index, param, entry, members).items():
        shard, has_own_shape = sharding.local(value), plan.slots(index)[name].shape is not None
        fits = shard.is_contiguous() if has_own_shape else same_layout(shard, sharding.local(param))
        if not (fits and type(shard) in PLAIN) or shard.is_neg():
            capture.refuse(f"laying out the state of {plan.infos[index].name}")
            like = sharding.local(param).new_empty(value.shape) if has_own_shape else param.detach()
            like = value.contiguous() if has_own_shape and sharding.is_sharded(value) else like
            value = torch.empty_like(like, dtype=value.dtype).copy_(value.detach())
        entry[name] = value
