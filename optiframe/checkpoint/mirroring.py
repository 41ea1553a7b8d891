"""Transposed convolutions, whose windows the frameworks store in opposite directions.

torch and Keras store the kernel of the convolution whose gradient the layer computes. flax, Haiku
and Equinox store the kernel that slides over the stretched input, which is its mirror image. With
`transpose_kernel=True`, flax stores what Keras does.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.checkpoint.names import split_leaf
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo

_TRANSPOSED = re.compile(r"transpos|deconv|upconv", re.IGNORECASE)


class Kernel(NamedTuple):
    """One slice of a convolution's kernel."""

    name: str
    shape: tuple[int, ...]
    """The slice's shape in the canonical layout."""
    axes: tuple[int, ...]

    @classmethod
    def of(cls, name: str, form: Mapping[str, Any]) -> "Kernel | None":
        stacked = form.get("stacked", 0)
        shape, axes = tuple(form["shape"][stacked:]), tuple(form["axes"] or ())[stacked:]
        if form["role"] != "kernel" or len(shape) < 3 or len(axes) != len(shape):
            return None
        return cls(name, shape, tuple(map(sorted(axes).index, axes)))

    def is_of_gradient(self, other: "Kernel") -> bool:
        """Whether it is laid out as in torch's or Keras's transposed convolution."""
        rank = len(self.shape)
        if self.axes == (1, 0, *range(2, rank)):
            return True
        if self.axes != (rank - 2, rank - 1, *range(rank - 2)) or split_leaf(self.name)[1] == "w":
            return False
        # A depthwise kernel has the same axes, and one input channel.
        is_named = any(_TRANSPOSED.search(x.name) for x in (self, other))
        return self.shape[1] > 1 or is_named or other.axes[:2] == (1, 0)

    @property
    def may_be_either(self) -> bool:
        """Whether its shape would be the same under flax's `transpose_kernel`."""
        rank = len(self.shape)
        is_flaxs = self.axes == (rank - 1, rank - 2, *range(rank - 2))
        return is_flaxs and self.shape[0] == self.shape[1]


def mirrored(what: str, x: np.ndarray, info: ParamInfo, lead: tuple[int, ...]) -> np.ndarray:
    """Flip the window. A factor can be flipped only if it has all of the kernel's axes."""
    if x.ndim != len(lead) + len(info.canonical_shape):
        raise CheckpointError(
            f"{what} cannot be mirrored, as a transposed convolution needs between these frameworks"
        )
    return np.flip(x, tuple(range(2 - len(info.slice_shape), 0)))
