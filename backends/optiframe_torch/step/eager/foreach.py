"""Many tensors as one array, so that each operation of the chain is one `torch._foreach_*` call.

Beside `Many`, a value is a Python number, a tensor of shape () or (members,) for all the tensors,
or one of shape (tensors, members or 1).
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.compiler.graph import VIEWS
from optiframe.plan.plan import Plan
from optiframe.rules import Scalars
from optiframe.step import elementwise, recording
from optiframe.step.recorded import Row
from optiframe_torch import sharding
from optiframe_torch.ops import TorchOps
from optiframe_torch.slots import is_dense, work_dtype

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGEST_FLOAT32 = 0x7F7FFFFF
"""The bits of the largest finite float32."""
_TAKE_A_TENSOR = ("add", "mul", "div")


class Many:
    """Tensors of one dtype and device. A comparison gives ones and zeros of that dtype."""

    __array_ufunc__ = None

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.dtype, self.device = list(tensors), tensors[0].dtype, tensors[0].device

    def apply(self, name: str, *others: Array, **options: Any) -> "Many":
        operands = (self._operand(x, name in _TAKE_A_TENSOR) for x in others)
        return Many(getattr(torch, f"_foreach_{name}")(self.tensors, *operands, **options))

    def _operand(self, x: Array, may_be_a_tensor: bool) -> Any:
        if known(x) or isinstance(x, Many):
            return x if known(x) else x.tensors
        x = x.to(self.device, self.dtype)
        if not x.ndim:  # Where torch expects a number, it would wait for the device to read it.
            return x if may_be_a_tensor else [x] * len(self.tensors)
        rows = x.expand(len(self.tensors), x.shape[-1])
        if x.shape[-1] == 1:
            return rows[:, 0].unbind()
        pairs = zip(rows, self.tensors, strict=True)
        return [row.view(-1, *[1] * (tensor.ndim - 1)) for row, tensor in pairs]

    def view(self, dtype: torch.dtype) -> "Many":
        return Many([x.resolve_neg().view(dtype) for x in self.tensors])

    def to(self, dtype: torch.dtype) -> "Many":
        if dtype == self.dtype:
            return self
        # One allocation. Each piece is aligned and laid out as its source, for the fast kernels.
        *starts, size = itertools.accumulate(
            (-(-x.numel() // 8) * 8 for x in self.tensors), initial=0
        )
        memory = torch.empty(size, dtype=dtype, device=self.device)
        pieces = [
            memory.as_strided(x.shape, x.stride(), start)
            if is_dense(x)
            else memory[start : start + x.numel()].view(x.shape)
            for x, start in zip(self.tensors, starts, strict=True)
        ]
        torch._foreach_copy_(pieces, self.tensors)
        return Many(pieces)

    def clone(self) -> "Many":
        return self * 1

    def filled(self, value: Array) -> "Many":
        zeros = (self.view(_INTEGERS[self.dtype.itemsize]) * 0).view(self.dtype)
        return zeros if known_zero(value) else zeros + value

    def __add__(self, other: Array) -> "Many":
        # Without `alpha`, torch takes a single tensor for a number, and waits to read it.
        return self.apply("add", other, **{"alpha": 1} if isinstance(other, Tensor) else {})

    def __mul__(self, other: Array) -> "Many":
        return self.apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Array) -> "Many":
        return self.apply("sub", other) if isinstance(other, Many) else self + -other

    def __rsub__(self, other: Array) -> "Many":
        return -self + other

    def __truediv__(self, other: Array) -> "Many":
        return self.apply("div", other)

    def __rtruediv__(self, other: Array) -> "Many":
        return self.filled(other) / self

    def __pow__(self, exponent: Array) -> "Many":
        return self.apply("pow", exponent)

    def __neg__(self) -> "Many":
        return self.apply("neg")

    def __abs__(self) -> "Many":
        return self.apply("abs")

    def __gt__(self, other: Array) -> "Many":
        return _is_positive(self - other)

    def __lt__(self, other: Array) -> "Many":
        return _is_positive(other - self)

    def __ge__(self, other: Array) -> "Many":
        return self._is_comparable(other) - (self < other)

    def __le__(self, other: Array) -> "Many":
        return self._is_comparable(other) - (self > other)

    def _is_comparable(self, other: Array) -> "Many":
        return _is_positive(abs(self) + (abs(other) + 1))


def _is_positive(x: Many) -> Many:
    return x.apply("sign").apply("clamp_min", 0)  # torch's sign of a NaN is 0.


def sums_of_squares(tensors: Sequence[Tensor], members: int | None) -> Tensor:
    """The sums of squares of tensors of one dtype and device, shaped (tensors, members or 1)."""
    parts = [part for x in tensors for part in x.unbind()] if members else tensors
    # The CPU's norm adds in order, and would lose digits on long vectors.
    dtype = torch.float64 if tensors[0].is_cpu else work_dtype(tensors[0])
    return torch.stack(torch._foreach_norm(parts, 2, dtype)).square().view(len(tensors), -1)


def picked(values: Scalars, positions: Sequence[int]) -> Scalars:
    """`values`, where each that has a row per tensor keeps only the rows at `positions`."""
    return {
        name: torch.stack([*map(x.unbind().__getitem__, positions)])
        if isinstance(x, Tensor) and x.ndim == 2 and len(x) != len(positions)
        else x
        for name, x in values.items()
    }


def takes(plan: Plan, index: int) -> bool:
    """Whether a parameter's chain needs no more than `Many` has. A run on scratch tensors tells."""
    cohort, info = plan.cohort_of[index], plan.infos[index]
    assert cohort is not None
    if (key := (takes, chain := recording.chain(plan, index))) not in plan.recordings:
        if isinstance(chain, str):
            return False
        x, first = Many([torch.ones(2, device="cpu")]), recording.first_scalars(plan, cohort)
        k, slots = dict.fromkeys(Row.of(plan, cohort).k, 1.0) | first.k, plan.slots(index)
        has_shapes = any(slots[name].shape is not None for name in chain.slots)
        has_views = any(node.op in VIEWS[:2] for node in chain.update.graph.nodes)
        plan.recordings[key] = False
        with contextlib.suppress(Exception):  # What `Many` lacks raises all kinds.
            s = dict.fromkeys(chain.slots, x)
            elementwise.update(ForeachOps(x.tensors, None), cohort, info, x, x, s, k, first.flags)
            plan.recordings[key] = not (has_shapes or has_views or cohort.by_slice)
    return bool(plan.recordings[key])


class ForeachOps(TorchOps):
    """Operations on `Many`, for the local shards of `params`. A norm covers the whole tensor."""

    def __init__(self, params: Sequence[Tensor], members: int | None) -> None:
        super().__init__(params[0].device)
        self._params, self._members, self._device = params, members, params[0].device

    def on_device(self, values: Scalars) -> Scalars:
        def moved(x: Array) -> Array:
            if isinstance(x, Tensor):
                return x.to(self._device)
            return x if known(x) else torch.tensor(np.array(x), device=self._device)

        return {name: moved(x) for name, x in values.items()}

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """Multiply the bits by 0 or 1, which is exact even beside a NaN. torch has no such call."""
        like = next((x for x in (a, b, condition) if isinstance(x, Many)), None)
        if like is None or known(condition):
            return super().where(condition, a, b)
        dtype = like.dtype
        integer = _INTEGERS[dtype.itemsize]

        def bits(x: Array) -> Array:
            if known(x):
                x = self.constant(x, dtype, like)
            return x.to(dtype).view(integer)

        if isinstance(condition, Many):
            chosen = _is_positive(abs(condition)).to(integer)
        else:
            chosen = (condition != 0).to(integer)
        if known_zero(b):
            return (bits(a) * chosen).view(dtype)
        return (bits(a) * chosen + bits(b) * (1 - chosen)).view(dtype)

    def select(self, flags: Array, a: Array, b: Array) -> Array:
        return self.where(flags, a, b)

    def lerp(self, a: Array, b: Array, weight: Array) -> Array:
        if isinstance(a, Many) and isinstance(b, Many) and known(weight):
            return a.apply("lerp", b, weight)
        return Ops.lerp(self, a, b, weight)

    def finite_or_zero(self, x: Array) -> Array:
        integer = _INTEGERS[x.dtype.itemsize]
        is_finite = (x - x + 1).apply("sign")  # torch's sign of a NaN is 0.
        return (x.view(integer) * is_finite.to(integer)).view(x.dtype)

    def add_scaled(self, a: Array, b: Array, scale: Array) -> Array:
        if isinstance(a, Many) and isinstance(b, Many) and known(scale):
            return a.apply("add", b, alpha=scale)
        return Ops.add_scaled(self, a, b, scale)

    def sum_squares(self, x: Array) -> Array:
        sums = sums_of_squares(x.tensors, self._members)
        if any(map(sharding.is_sharded, self._params)):
            sums = torch.stack(sharding.summed_over_shards(sums.unbind(), self._params))
        return sums.to(x.dtype)

    def norm(self, x: Array) -> Array:
        return self.sqrt(self.sum_squares(x))

    def rms(self, x: Array) -> Array:
        return self.sqrt(self.sum_squares(x) / self.sum_squares(x.filled(1.0)))

    def binade(self, x: Array) -> Array:
        """The power of two at or below |x|, without a mask on the bits. It is exact above 2^-102.

        Rump 2009, "unit in the first place".
        """
        finite = abs(x).view(torch.int32).apply("clamp_max", _LARGEST_FLOAT32)  # Even for a NaN.
        size = finite.view(torch.float32) * 2.0**-24
        above = size * (2.0**23 + 1)
        return (above - above * (1 - 2.0**-24)) * 2.0**24

    def cast(self, x: Array, like: Array) -> Array:
        return x.to(like.dtype) if isinstance(x, Many) else super().cast(x, like)

    def full(self, shape: Sequence[int] | None, value: float, like: Array) -> Array:
        return like.filled(value) if isinstance(like, Many) else super().full(shape, value, like)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def maximum(self, a: Array, b: Array) -> Array:
        return Ops.maximum(self, a, b)

    def _lift_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        return (a, b) if isinstance(a, Many) or isinstance(b, Many) else super()._lift_pair(a, b)

    def _apply(self, name: str, *args: Array) -> Array:
        many = next((x for x in args if isinstance(x, Many)), None)
        if many is None:
            return super()._apply(name, *args)
        if name == "logical_not":
            return 1 - many
        if name == "logical_and":
            return operator.mul(*args)
        if name == "power":
            return (args[0] if args[0] is many else many.filled(args[0])) ** args[1]
        return many.apply(name, *(args[1:] if args[0] is many else args[:1]))
