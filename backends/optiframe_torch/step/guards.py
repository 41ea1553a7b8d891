"""Whether tensors still have the type, device, dtype, shape, strides and sign that they had."""

import contextlib
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_PROPERTIES = operator.attrgetter("__class__", "device", "layout", "dtype", "shape")
increment_version = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function that takes such tensors as its arguments, and says whether they are like these."""
    with contextlib.suppress(AttributeError, TypeError):
        # torch.compile's own check is private, but takes a fifth of the time.
        guards = torch._C._dynamo.guards.TensorGuards
        check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if check(*tensors):  # It refuses a list that has a tensor twice.
            return check
    expected = _signature(*tensors)
    return lambda *tensors: _signature(*tensors) == expected


def _signature(*tensors: Tensor) -> list[object]:
    plain = (isinstance(x, Tensor) and x.layout == torch.strided for x in tensors)
    return [
        ok and (_PROPERTIES(x), x.stride(), x.is_neg())
        for ok, x in zip(plain, tensors, strict=True)
    ]
