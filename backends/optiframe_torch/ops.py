"""The array interface on torch. No operation here waits for a device."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from optiframe.base.ops import NUMPY, Array, Ops, known

_IS_CPU = operator.attrgetter("is_cpu")


def on_host(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether Python can read results without waiting for a device."""
    return all(map(_IS_CPU, tensors))


def scalar_ops(params: Sequence[torch.Tensor]) -> Ops:
    """Scalars are Python numbers on the CPU, and stay on the device elsewhere."""
    device = next((p.device for p in params if not on_host([p])), None)
    return NUMPY if device is None else TorchOps(device)


class TorchOps(Ops):
    lib = torch
    integer = torch.int64

    def __init__(self, device: torch.device, vmapped: bool = False) -> None:
        self.wide = torch.float32 if device.type == "mps" else torch.float64
        self._vmapped = vmapped
        self._eager_cpu = device.type == "cpu" and not vmapped

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if known(condition):
            return a if condition else b
        if known(a) and known(b):
            a = self.constant(a, self.wide, condition)
        device = (b if known(a) else a).device
        return torch.where(condition.to(device, torch.bool), a, b)

    # These two save passes over memory, which nothing fuses away on this path.
    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        return torch.lerp(a, b, weight)

    def add_scaled(self, a: Array, b: Array, scale: Array) -> Array:
        return torch.add(a, b, alpha=scale) if known(scale) else torch.addcmul(a, b, scale)

    def norm(self, x: Array) -> Array:
        square = self.sum_squares(x)
        # On the CPU a Python number is free to read, and far quicker to compute with.
        return self.sqrt(square.item() if self._eager_cpu else square)

    def sum_squares(self, x: Array) -> Array:
        flat = x.reshape(-1)
        return torch.dot(flat, flat)

    def sum(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        return x.sum() if axis is None else x.sum(axis, keepdim=True)

    def mean(self, x: Array, axis: int) -> Array:
        return x.mean(axis, keepdim=True)

    def transpose(self, x: Array, axes: Sequence[int] = (1, 0)) -> Array:
        return x.permute(*axes)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return x.index_select(axis, indices)

    def add_product(self, beta: float, x: Array, alpha: float, a: Array, b: Array) -> Array:
        return torch.addmm(x, a, b, beta=beta, alpha=alpha)

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        # The one exception: asking the device is cheaper than a needless matrix decomposition.
        if self._vmapped:
            return super().branch(flag, then, otherwise)
        return then() if flag else otherwise()

    def constant(self, value: Any, dtype: Any, like: Array = None) -> Array:
        device = getattr(like, "device", None)
        if known(value):
            return torch.full((), value, dtype=dtype, device=device)
        return torch.tensor(np.array(value), dtype=dtype).to(device, non_blocking=True)

    def astype(self, x: Array, dtype: Any) -> Array:
        return x.to(dtype)

    def cast(self, x: Array, like: Array) -> Array:
        return x if known(x) else x.to(like.device, like.dtype)

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        if shape is None:
            return torch.full_like(like, value)
        return torch.full(tuple(shape), value, dtype=like.dtype, device=like.device)

    def copy(self, x: Array) -> Array:
        return x.detach().clone()

    def call(self, function: Callable[[Any], Any], index: Array) -> Array:
        if known(index):
            return float(function(index))
        return self.constant(super().call(function, index.cpu().numpy()), self.wide, index)

    def maximum(self, a: Array, b: Array) -> Array:
        return a.clamp(min=b) if known(b) and not known(a) else super().maximum(a, b)

    def _apply(self, name: str, *args: Array) -> Array:
        return getattr(torch, "pow" if name == "power" else name)(*args)
