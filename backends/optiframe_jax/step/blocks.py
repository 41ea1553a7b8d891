"""The blocks of 8-bit slots on a mesh, where a block may lie across several shards."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from optiframe.base.ops import Array
from optiframe_jax.ops import JaxOps


class MeshOps(JaxOps):
    """Leaves a slot in its own shape. To give each block an axis, XLA might gather the slot."""

    def __init__(self, devices: int) -> None:
        super().__init__()
        self._devices = devices

    def in_blocks(self, x: Array, shape: Sequence[int]) -> Array:
        return x

    def block_max(self, blocks: Array, shape: Sequence[int]) -> Array:
        """First within pieces that no shard can cut, so that only their maxima travel."""
        *lead, count = shape
        x = jnp.max(blocks, tuple(range(len(shape), blocks.ndim)))
        length = x.shape[-1]
        piece = math.gcd(length // count, length // math.gcd(length, self._devices))
        x = jnp.max(x.reshape(*lead, -1, piece), -1)
        return jnp.max(x.reshape(*shape, -1), -1, keepdims=True)

    def over_blocks(self, values: Array, blocks: Array) -> Array:
        axes = values.ndim - 1
        x = jnp.repeat(values[..., 0], blocks.shape[axes - 1] // values.shape[-2], -1)
        return jnp.expand_dims(x, range(axes, blocks.ndim))
