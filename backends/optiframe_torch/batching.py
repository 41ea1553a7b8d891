"""A leaner `torch.vmap`. The overhead of torch's own is a third of a small ensemble's step.

This uses the private functions that `torch.vmap` is made of. Without them, it is `torch.vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base.trees import mapped

HOST_BATCH_ELEMENTS, DEVICE_BATCH_ELEMENTS = 2**16, 2**24
"""A batch's temporaries have this size at most. On the host, larger ones leave the cache."""
HOST_LEAST_BATCH = 5
"""On the host, fewer parameters than this do not repay the stacking."""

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


def grouped(kinds: dict[int, Any]) -> list[list[int]]:
    """The keys of `kinds`, in one list for each kind. Both keep their order."""
    alike: dict[Any, list[int]] = {}
    for position, kind in kinds.items():
        alike.setdefault(kind, []).append(position)
    return list(alike.values())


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


def over_stacks(
    function: Callable[[dict[Any, Any]], Any], values: dict[Any, Any], count: int
) -> Any:
    """`function` of each of `count` items, which are the first axis of the tensors in `values`."""
    stacks = {key: x for key, x in values.items() if isinstance(x, Tensor)}
    if count == 1 or not stacks:
        results = function(values | {key: x[0] for key, x in stacks.items()})
        return mapped(lambda x: x.expand(count, *x.shape), results)
    return vmap(
        lambda own: function(values | dict(zip(stacks, own, strict=True))), [[*stacks.values()]]
    )


def stack_behind(x: Tensor) -> Tensor | None:
    """Inside `vmap`, all the items that a tensor stands for. None if that cannot be known."""
    while DIRECT and (level := _functorch.maybe_get_level(x)) > 0:
        x = _functorch._unwrap_batched(x, level)[0]
    return x if DIRECT else None


def on_stacks(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor | None:
    """Inside `vmap`, `function` of the whole stacks behind these tensors; None if there are none.

    This reaches batched operations that `vmap` would compute in several steps.
    """
    level = _functorch.maybe_get_level(tensors[0]) if DIRECT else 0
    if level <= 0:
        return None
    stacks, axes = zip(*[_functorch._unwrap_batched(x, level) for x in tensors], strict=True)
    if any(axis != 0 for axis in axes):
        return None
    return _functorch._add_batch_dim(function(*stacks), 0, level)
