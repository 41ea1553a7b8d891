"""Counts in tensors that someone else holds too, as the workers of A3C do.

Such a tensor stays in its entry. A step runs on our own tables, and exchanges numbers with it
before and after.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.state import progress

_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_SUMS = ("step", "skipped")
"""Each holder adds its own share to these, so updates that overlap in time all count."""


def can_hold(value: Any, ours: Tensor) -> bool:
    """Whether `value` is a tensor that can hold the count in `ours`."""
    return (
        isinstance(value, Tensor)
        and value.dtype in _DTYPES
        and value.numel() == ours.numel()
        and not (value.is_meta or value.is_inference())
        and (value.device == ours.device or is_shared(value))
    )


def is_shared(tensor: Tensor) -> bool:
    """Whether other processes share the tensor. torch's `is_shared` is true of any on a GPU."""
    return bool(tensor.is_shared() if tensor.is_cpu else getattr(tensor, "was_sent", False))


class Link:
    """Ties one of our counts to a shared tensor. `index` is its parameter, or None for the run."""

    def __init__(self, index: int | None, name: str, tensor: Tensor, ours: Any) -> None:
        self.index, self.name, self.tensor = index, name, tensor
        self._shape = np.shape(ours)
        self._agree(ours)

    def _agree(self, value: Any) -> None:
        self._rounded = torch.tensor(np.array(value, float), device="cpu").to(self.tensor.dtype)
        self._agreed = np.array(value, float)

    def theirs(self) -> np.ndarray:
        return np.reshape(progress.to_python(self.tensor), self._shape)

    def overwrite(self, value: Any) -> None:
        self._agree(value)
        self.tensor.detach().copy_(self._rounded.reshape(self.tensor.shape))

    def exchange(self, ours: Any) -> np.ndarray | None:
        """Write our change to the tensor. Return the new value if someone else has changed it."""
        theirs = self.theirs()
        is_news = not _same(theirs, self._rounded.numpy())
        if _same(ours, self._agreed):
            if is_news:
                self._agree(theirs)
        elif self.name in _SUMS:
            share = ours - self._agreed
            self._agree(theirs + share)
            self.tensor.detach().add_(self.tensor.new_tensor(share).reshape(self.tensor.shape))
        else:
            self.overwrite(ours)
            return None
        return self._agreed if is_news else None


def _same(a: Any, b: Any) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
