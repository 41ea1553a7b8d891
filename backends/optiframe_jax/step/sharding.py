"""Parameters on a mesh. Element-wise work follows their sharding by itself; the rest is here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from optiframe.base.ops import Array
from optiframe_jax import ops

_LEAST_SHARDED = 2**16
"""A slot with fewer elements weighs little, and sharding it would add a collective."""


def explicit_mesh(arrays: Sequence[Array]) -> Any:
    """The mesh that any of `arrays` is split over by its type, or None."""
    shardings = (jax.typeof(x).sharding for x in arrays)
    return next((s.mesh for s in shardings if any(s.spec)), None)


def whole_mesh(arrays: Sequence[Array]) -> Any:
    """The mesh of several devices for which `arrays` are being compiled, or None.

    Under `pmap` and `shard_map` there is none, since each device may have a model of its own.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.size < 2 or mesh.manual_axes:
        return None
    if mesh.explicit_axes and not _is_free(mesh):
        return None
    return mesh if explicit_mesh(arrays) or ops.is_compiling() else None


def _is_free(mesh: Any) -> bool:
    """Whether no `vmap` around us maps over an explicit axis. Only `shard_map` tells."""
    split = PartitionSpec(mesh.axis_names)
    try:
        jax.eval_shape(jax.shard_map(lambda: jnp.zeros(1), mesh=mesh, in_specs=(), out_specs=split))
    except ValueError:
        return False
    return True


def as_automatic(mesh: Any) -> Any:
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def automatic(function: Callable[..., Any], mesh: Any, like: Any) -> Callable[..., Any]:
    """`function` with shardings left to the compiler. Its results are sharded as `like` is.

    On explicit axes, JAX refuses to choose how a matrix product is sharded.
    """

    def sharding(x: Array) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*jax.typeof(x).sharding.spec))

    def call(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=jax.tree.map(sharding, like))(
                *args
            )

    return jax.jit(call)


def by_blocks(scales: Array, param: Array) -> Array:
    """The scales of an 8-bit slot, sharded like its parameter as far as the blocks divide."""
    is_traced = isinstance(param, jax.core.Tracer)
    placed = jax.typeof(param).sharding if is_traced else param.sharding
    if not (isinstance(placed, NamedSharding) and any(placed.spec)):
        return scales
    spec = [*placed.spec, *[None] * param.ndim][: scales.ndim]
    last = [spec[-1]] if isinstance(spec[-1], str) else spec[-1] or ()
    if scales.shape[-1] % math.prod(placed.mesh.shape[axis] for axis in last):
        spec[-1] = None
    wanted = placed.update(spec=PartitionSpec(*spec))
    return jax.sharding.reshard(scales, wanted) if is_traced else jax.device_put(scales, wanted)


def spread_like(slot: Array, param: Array) -> Array:
    """A large matrix with a shape of its own, split over up to two of its parameter's mesh axes.

    Explicit axes are left out: `reset` would give the slot another type, which a `scan` refuses.
    """
    placed = None if isinstance(param, jax.core.Tracer) else param.sharding
    if not isinstance(placed, NamedSharding) or placed.mesh.explicit_axes:
        return slot
    if slot.ndim != 2 or slot.size < _LEAST_SHARDED:
        return slot
    used, sizes = jax.tree.leaves(tuple(placed.spec)), placed.mesh.shape
    pairs = zip((x for x in sizes if x in used and sizes[x] > 1), slot.shape, strict=False)
    spec = [None if length % sizes[axis] else axis for axis, length in pairs]
    return jax.device_put(slot, placed.update(spec=PartitionSpec(*spec))) if any(spec) else slot


def _varying_axes(x: Array) -> frozenset[Any]:
    """The axes of a `shard_map` along which the type of `x` lets it differ."""
    kind: Any = jax.typeof(x)
    # JAX renamed `vma` to `mat.varying`.
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def may_differ_between_devices(x: Array) -> bool:
    """Under `pmap`, or a `shard_map` that checks no types, any array may differ."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if not axes:
        return False
    is_checked = _varying_axes(jax.lax.axis_index(axes[0]))
    return not (is_checked and _varying_axes(x).isdisjoint(axes))


def varying_like(tree: Any, arrays: Sequence[Array]) -> Any:
    """Inside `shard_map`, `tree` with types that differ between devices as any of `arrays` does."""
    if not (axes := frozenset().union(*map(_varying_axes, arrays))):
        return tree
    lax: Any = jax.lax
    vary = functools.partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary
    return jax.tree.map(lambda x: vary(x, tuple(axes - _varying_axes(x))), tree)


def beside(state: Any, params: Sequence[Array]) -> Any:
    """`state` with its unplaced arrays replicated on the parameters' mesh, if they have one.

    Left to itself, XLA may split such an array, and then cannot reuse its memory for the result.
    """
    shardings = (x.sharding for x in params if not isinstance(x, jax.core.Tracer))
    mesh = next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
    if mesh is None:
        return state
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: x if x.committed else jax.device_put(x, everywhere), state)
