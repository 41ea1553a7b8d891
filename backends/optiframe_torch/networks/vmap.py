"""`torch.vmap` with less overhead, which is a third of a small ensemble's step.

This uses the private functions that `torch.vmap` is made of. Without them, it is `torch.vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optiframe.base.trees import mapped

_NAMES = (
    "_add_batch_dim",
    "_remove_batch_dim",
    "_unwrap_batched",
    "_vmap_increment_nesting",
    "_vmap_decrement_nesting",
    "maybe_get_level",
)
_functorch: Any = getattr(torch._C, "_functorch", None)
DIRECT = all(hasattr(_functorch, name) for name in _NAMES)


def vmap(function: Callable[..., Any], groups: Sequence[Sequence[Tensor]]) -> Any:
    """`function(*groups)` over the leading axis of all tensors. Each member draws its own noise."""
    if not DIRECT:
        return torch.vmap(function, randomness="different")(*groups)
    size = groups[0][0].shape[0]
    level = _functorch._vmap_increment_nesting(size, "different")
    try:
        add = _functorch._add_batch_dim
        outputs = function(*[[add(x, 0, level) for x in group] for group in groups])
        return mapped(lambda x: _functorch._remove_batch_dim(x, level, size, 0), outputs)
    finally:
        _functorch._vmap_decrement_nesting()


def add_shortcuts(template: nn.Module) -> list[nn.Module]:
    """Change the linear layers of the module that stands in for all members, and list them."""
    torch.vmap(torch.neg)(torch.zeros(1))  # The first call registers some of vmap's rules.
    layers = [x for x in template.modules() if type(x) is nn.Linear and "forward" not in vars(x)]
    for layer in layers if DIRECT else ():
        layer.forward = functools.partial(_stacked_linear, layer)
    return layers if DIRECT else []


def _stacked_linear(layer: nn.Linear, input: Tensor) -> Tensor:
    """One batched product, turned so that the kernel's gradient needs no transposing copy.

    The result is not contiguous, which `view` may refuse.
    """
    weight, bias = layer.weight, layer.bias
    level = _functorch.maybe_get_level(weight)
    if level > 0 and bias is not None and input.ndim == 2:
        unwrap = _functorch._unwrap_batched
        (x, a), (w, b), (shift, c) = [unwrap(each, level) for each in (input, weight, bias)]
        if a == b == c == 0:
            return _functorch._add_batch_dim(shift.unsqueeze(2).baddbmm(w, x.mT).mT, 0, level)
    return nn.functional.linear(input, weight, bias)
