"""The array interface on torch. No operation here waits for a device."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from optiframe.base.ops import Array, Ops, known
from optiframe_torch import batching, capture, sharding
from optiframe_torch.batching import HOST_BATCH_ELEMENTS, HOST_LEAST_BATCH

_IS_CPU = operator.attrgetter("is_cpu")
_SMALL_PRODUCT = 2**18
"""Below this many multiplications, the CPU is quicker to widen bfloat16 factors to float32."""


def on_host(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether Python can read results without waiting for a device."""
    return all(map(_IS_CPU, tensors))


def device_of(params: Sequence[torch.Tensor]) -> torch.device | None:
    """The device that holds a step's scalars, or None if they are Python numbers."""
    return next((p.device for p in params if not on_host([p])), None)


class TorchOps(Ops):
    lib = torch
    integer = torch.int64

    def __init__(self, device: torch.device, vmapped: bool = False) -> None:
        self.wide = torch.float32 if device.type == "mps" else torch.float64
        self._vmapped = vmapped

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if known(condition):
            return a if condition else b
        if known(a) and known(b):
            a = self.constant(a, self.wide, condition)
        device = (b if known(a) else a).device
        return torch.where(condition.to(device, torch.bool), a, b)

    # These three save passes over memory, which nothing fuses away on this path.
    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        return torch.lerp(a, b, weight)

    def finite_or_zero(self, x: Array) -> Array:
        return torch.nan_to_num(x, 0.0, 0.0, 0.0)

    def add_scaled(self, a: Array, b: Array, scale: Array) -> Array:
        return torch.add(a, b, alpha=scale) if known(scale) else torch.addcmul(a, b, scale)

    def add_scaled_into(self, out: Array | None, a: Array, b: Array, scale: float) -> Array:
        return torch.add(a, b, alpha=scale, out=out)

    def norm(self, x: Array) -> Array:
        square = self.sum_squares(x)
        # On the CPU a Python number is free to read, and far quicker to compute with.
        return self.sqrt(square.item() if not self._vmapped and on_host([x]) else square)

    def sum_squares(self, x: Array) -> Array:
        if self._vmapped:  # `dot` would become a slow product of matrices.
            return (x * x).sum()
        flat = x.reshape(-1)
        return torch.dot(flat, flat)

    def inner(self, a: Array, b: Array) -> Array:
        product = torch.dot(a, b)
        return product.item() if on_host([a]) else product

    def sum(self, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        if axis == ():  # torch would sum over all axes.
            return x
        return x.sum() if axis is None else x.sum(axis, keepdim=True)

    def max(self, x: Array, axes: int | tuple[int, ...] | None = None) -> Array:
        if axes == ():
            return x
        return x.amax() if axes is None else x.amax(axes, keepdim=True)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == shape else x.reshape(tuple(shape))

    def transpose(self, x: Array, axes: Sequence[int] = (1, 0)) -> Array:
        return x.permute(*axes)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return x.index_select(axis, indices)

    def elements(self, x: Array, shape: tuple[int, ...], positions: np.ndarray) -> Array:
        """The elements at flat positions. Flattening would copy a tensor that is not contiguous."""
        x = sharding.whole(x)
        where = np.unravel_index(positions, shape or (1,))
        indices = (self.constant(along, self.integer, x) for along in where)
        return (x if shape else x[..., None])[(..., *indices)]

    def add_product(self, beta: Array, x: Array, alpha: Array, a: Array, b: Array) -> Array:
        if not (known(beta) and known(alpha)):
            return super().add_product(beta, x, alpha, a, b)
        if _is_quicker_widened(a, b):
            return self.add_product(beta, x.float(), alpha, a.float(), b.float()).bfloat16()
        if self._vmapped:  # vmap's own rule takes three operations, and rounds after each.
            fused = functools.partial(torch.baddbmm, beta=beta, alpha=alpha)
            if (result := batching.on_stacks(fused, x, a, b)) is not None:
                return result
        return torch.addmm(x, a, b, beta=beta, alpha=alpha)

    def gram(self, x: Array) -> Array:
        if _is_quicker_widened(x, turned := x.T):
            return self.gram(x.float()).bfloat16()
        return torch.mm(x, turned)

    def quadratic(self, x: Array, a: Array, b: Array, c: Array) -> Array:
        result = self.add_product(b, x, c, x, x)
        result.diagonal().add_(a)
        return result

    def has_exact_products(self, x: Array) -> bool:
        try:
            highest = torch.get_float32_matmul_precision() == "highest"
            return highest and not torch.is_autocast_enabled(x.device.type)
        except RuntimeError:  # The precision was set for one library, or the device is unusual.
            return False

    def eigh(self, x: Array) -> tuple[Array, Array]:
        values, vectors = super().eigh(_decomposable(x))
        return values.to(x.device), vectors.to(x.device)

    def svd(self, x: Array) -> tuple[Array, Array, Array]:
        u, s, vt = (each.to(x.device) for each in super().svd(_decomposable(x)))
        return u, s, vt

    def solve(self, a: Array, b: Array) -> Array:
        # Unlike `solve`, this does not wait for the device to say whether `a` was singular.
        return torch.linalg.solve_ex(_decomposable(a), _decomposable(b)).result.to(a.device)

    def orthonormal(self, x: Array) -> Array:
        if x.is_cpu and not self._vmapped:  # `qr` does the same, and also builds R.
            return torch.linalg.householder_product(*torch.geqrf(x))
        return super().orthonormal(_decomposable(x)).to(x.device)

    def branch(self, flag: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        # Only here do we wait for a device, which costs less than a needless decomposition.
        capture.refuse("a rule that decomposes matrices now and then, as soap does,", "")
        flags = batching.stack_behind(flag) if self._vmapped else flag
        if flags is None or (count := int(flags.count_nonzero())) not in (0, flags.numel()):
            return super().branch(flag, then, otherwise)
        return then() if count else otherwise()

    def over_slices(
        self, function: Callable[..., tuple[Array, ...]], arrays: Sequence[Array], at_once: bool
    ) -> Sequence[Array]:
        first = arrays[0]
        is_small = first.numel() <= HOST_BATCH_ELEMENTS and len(first) >= HOST_LEAST_BATCH
        if self._vmapped or not at_once or (first.is_cpu and not is_small):
            return super().over_slices(function, arrays, at_once)
        xp = TorchOps(first.device, vmapped=True)
        return list(batching.vmap(lambda slices: function(xp, *slices), [arrays]))

    def constant(self, value: Any, dtype: Any, like: Array = None) -> Array:
        device = getattr(like, "device", None)
        if known(value):
            return torch.full((), value, dtype=dtype, device=device)
        capture.refuse("an array from the host, such as a schedule's table or `active`,", "")
        # CUDA takes a copy before it returns. MPS would read the temporary after it is freed.
        takes_copy = device is not None and device.type == "cuda"
        source = torch.tensor(np.array(value), dtype=dtype, device="cpu")
        return source.to(device, non_blocking=takes_copy)

    def astype(self, x: Array, dtype: Any) -> Array:
        return x.to(dtype)

    def bitcast(self, x: Array, dtype: Any) -> Array:
        """Reinterpret the bits. Older versions of torch have no batching rule for this view."""
        whole = torch.is_tensor(x) and batching.on_stacks(lambda s: self.bitcast(s, dtype), x)
        return whole if torch.is_tensor(whole) else x.view(dtype)

    def round_bfloat16(self, x: Array) -> Array:
        return self.widen(self.astype(x, torch.bfloat16))

    def round_float16(self, x: Array) -> Array:
        return self.widen(self.astype(x, torch.float16))

    def dense(self, x: Any) -> Array:
        return x.detach().to_dense()

    def spread(self, values: np.ndarray, like: Array) -> Array:
        return sharding.placed_like(self.convert(values, like), like)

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
        capture.refuse("a schedule that is a Python function", "Use one of the spec's schedules.")
        return self.constant(super().call(function, index.cpu().numpy()), self.wide, index)

    def maximum(self, a: Array, b: Array) -> Array:
        return a.clamp(min=b) if known(b) and not known(a) else super().maximum(a, b)

    def _apply(self, name: str, *args: Array) -> Array:
        return getattr(torch, "pow" if name == "power" else name)(*args)


class Replaying(TorchOps):
    """The operations that compute a graph's nodes, in this dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, vmapped: bool) -> None:
        super().__init__(device, vmapped)
        self._device, self._dtype = device, dtype

    def broadcast(self, number: Array, shape: Sequence[int]) -> Array:
        if known(number):
            number = torch.full((), number, dtype=self._dtype, device=self._device)
        return number.expand(shape)

    def as_number(self, x: Array) -> Array:
        return x if known(x) else x.to(self._dtype)


def without_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    """Turn autocast off, or the step would compute its matrix products in 16 bits."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def _decomposable(x: torch.Tensor) -> torch.Tensor:
    """`x` on a device that can decompose it. MPS lacks the decompositions."""
    return x.cpu() if x.device.type == "mps" else x


def _is_quicker_widened(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether to multiply in float32. The sum is the same, as bfloat16 adds up in float32 too."""
    if a.dtype is not torch.bfloat16 or not a.is_cpu:
        return False
    return _emulates_bfloat16() or a.numel() * b.shape[1] < _SMALL_PRODUCT


@functools.cache
def _emulates_bfloat16() -> bool:
    """Whether the CPU is known to lack bfloat16 products. Older versions of torch do not tell."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features) and not any(has for name, has in features.items() if "bf16" in name)


_OTHER_FLAGS = ("enabled", "benchmark", "benchmark_limit", "deterministic")


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """Make cuDNN compute float32 convolutions in full precision. By default it uses TF32."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        # torch refuses this flag once a program has chosen precisions by its newer interface.
        with contextlib.suppress(RuntimeError):
            kept = {name: getattr(cudnn, name) for name in _OTHER_FLAGS}
            if cudnn.allow_tf32:
                stack.enter_context(cudnn.flags(**kept, allow_tf32=False))
        yield
