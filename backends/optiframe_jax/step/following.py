"""Gives a result the sharding of the array that it replaces, where a trace cannot see that one.

JAX 0.11 has no function for this, so the compiler is asked directly, with a sharding group.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from optiframe.base.ops import Array

_grouped = Primitive("optiframe_grouped")
_groups = itertools.count(2**32)  # In JAX's earlier versions, `shard_alike` counts from 0.


def following(new: Array, old: Array) -> Array:
    """`new`, which on automatic axes XLA will shard like `old`.

    The selection, which compiles to nothing, hands on the axes that `old` is split over.
    The group keeps out further ones, but only if `old` is an argument of the program.
    """
    return _grouped.bind(jnp.where(old < old, old.astype(new.dtype), new), old)


def _lowered(context: Any, new: Any, old: Any) -> list[Any]:
    if jax.config.jax_use_shardy_partitioner:
        group = next(_groups)
        for member in (new, old):
            sdy.sharding_group(member, group)
    return [new]


_grouped.def_impl(lambda new, old: new)
_grouped.def_abstract_eval(lambda new, old: new)
# A mapped or differentiated step has no owners, whose sharding could spread to its results.
batching.primitive_batchers[_grouped] = lambda arrays, axes: (arrays[0], axes[0])
ad.primitive_jvps[_grouped] = lambda arrays, tangents: (arrays[0], tangents[0])
mlir.register_lowering(_grouped, _lowered, cacheable=False)
