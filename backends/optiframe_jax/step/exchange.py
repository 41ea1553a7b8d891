"""Sends each matrix to one device of a mesh, runs its matrix operations there, and returns them.

All that is asked of XLA is to move a stack between two shardings. That takes an all-to-all for
sharded parameters. For replicated ones it takes nothing on the way out, and an all-gather back.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optiframe.base.ops import Array
from optiframe_jax.step.cutting import Cut

Arrays = list[list[list[Array]]]
"""For each batch and each of its parameters, the arrays that the middle takes or returns."""
_NONE = -1


class Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    cut: Cut
    spec: Hashable
    """What is known of their sharding."""
    has_split_slices: bool
    """Whether they are stacks whose slices lie on different devices, as experts may."""


class _Batch(NamedTuple):
    """Parameters of one `Kind`, as a stack of shape (rows, columns, ...). Devices own columns."""

    cut: Cut
    params: int
    has_split_slices: bool
    places: np.ndarray
    """The number of the matrix at each place in the stack, or `_NONE`."""

    @property
    def has_a_stack_in_each_row(self) -> bool:
        return self.places.shape == (self.params, self.cut.slices)

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.places.ravel(), np.arange(self.places.size))


def by_owners(mesh: Any, kinds: Sequence[Kind], sent: Arrays) -> Arrays:
    """Each kind's middle for each of its parameters, computed once on the whole mesh."""
    batches, cuts = _shared_out(kinds, list(map(len, sent)), mesh.size), [x.cut for x in kinds]

    def plain(sent: Arrays) -> Arrays:
        return [[_in_place(cut, x) for x in each] for cut, each in zip(cuts, sent, strict=True)]

    return _unless_transformed(functools.partial(_exchanged, mesh, batches), plain)(sent)


def _in_place(cut: Cut, arrays: list[Array]) -> list[Array]:
    return jax.lax.map(lambda x: cut.middle(*x), arrays) if cut.slices else cut.middle(*arrays)


def _unless_transformed(
    shared: Callable[[Arrays], Arrays], plain: Callable[[Arrays], Arrays]
) -> Callable[[Arrays], Arrays]:
    """`shared`, which turns into `plain` under `vmap` and autodiff.

    The members of an ensemble may already be spread over the devices. A trace cannot tell, since
    `vmap` may come later, around a `scan` or a `jit`.
    """
    mappable = jax.custom_batching.custom_vmap(shared)

    @mappable.def_vmap
    def _(size: int, are_mapped: Any, sent: Arrays) -> Any:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(are_mapped))
        returned = jax.vmap(plain, axes)(sent)
        return returned, jax.tree.map(lambda _: True, returned)

    function = jax.custom_jvp(lambda sent: mappable(sent))
    function.defjvp(functools.partial(jax.jvp, plain))
    return function


def _shared_out(kinds: Sequence[Kind], counts: Sequence[int], devices: int) -> list[_Batch]:
    """Deal each batch out evenly. What is left over goes to the devices with the least work."""
    work, batches = np.zeros(devices), {}
    for at in sorted(range(len(kinds)), key=lambda at: -kinds[at].cut.cost):
        cut, count = kinds[at].cut, counts[at]
        numbers = np.arange(count * (cut.slices or 1))
        if cut.slices and cut.slices % devices == 0:  # The slices may be with their owners already.
            places = numbers.reshape(count, cut.slices)
        else:
            rounds, left = divmod(numbers.size, devices)
            last = np.full(devices if left else 0, _NONE)
            chosen = np.sort(np.argsort(work, kind="stable")[:left])
            last[chosen] = numbers[rounds * devices :]
            work[chosen] += cut.cost
            places = np.concatenate([numbers[: rounds * devices], last]).reshape(-1, devices)
        batches[at] = _Batch(cut, count, kinds[at].has_split_slices, places)
    return [batches[at] for at in range(len(kinds))]


def _exchanged(mesh: Any, batches: Sequence[_Batch], sent: Arrays) -> Arrays:
    axes = tuple(axis for axis in mesh.axis_names if mesh.shape[axis] > 1)
    # XLA finds an all-to-all only if one axis of the mesh moves at a time.
    stages = [axes[:count] for count in range(len(axes) + 1)]

    def moved(x: Array, stages: Sequence[tuple[str, ...]]) -> Array:
        for split in stages:
            rest = [None if split == axes else PartitionSpec.UNCONSTRAINED] * (x.ndim - 2)
            spec = PartitionSpec(None, split or None, *rest)
            x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return x

    def stages_of(batch: _Batch) -> list[tuple[str, ...]]:
        """The first stage keeps XLA from sending each matrix by itself, but joins split slices."""
        return stages[-1:] if batch.has_split_slices and batch.has_a_stack_in_each_row else stages

    def owned(stacks: Any, are_real: Any) -> Any:
        # Without the barriers, each shape's exchange could wait for its slowest device.
        stacks = jax.lax.optimization_barrier(stacks)
        return jax.lax.optimization_barrier(list(map(_own_work, batches, stacks, are_real)))

    stacks = [
        [moved(_stacked(batch, arrays), stages_of(batch)) for arrays in zip(*each, strict=True)]
        for batch, each in zip(batches, sent, strict=True)
    ]
    spec, are_real = PartitionSpec(None, axes), [batch.places != _NONE for batch in batches]
    run = jax.shard_map(owned, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    returned = []
    for batch, each in zip(batches, run(stacks, are_real), strict=True):
        parts = [_unstacked(batch, moved(x, stages_of(batch)[::-1])) for x in each]
        returned.append(list(map(list, zip(*parts, strict=True))))
    return returned


def _own_work(batch: _Batch, stacks: list[Array], is_real: Array) -> list[Array]:
    """One device's matrices, one after another, so that a branch stays a branch."""

    def nothing(*_: Array) -> list[Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in batch.cut.returns]

    def one(arrays: list[Array]) -> Any:
        is_real, *sent = arrays
        if _NONE not in batch.places:
            return batch.cut.middle(*sent)
        return jax.lax.cond(is_real, batch.cut.middle, nothing, *sent)

    results = jax.lax.map(one, [jax.lax.collapse(x, 0, 2) for x in (is_real, *stacks)])
    return [x.reshape(*is_real.shape, *x.shape[1:]) for x in results]


def _stacked(batch: _Batch, arrays: Sequence[Array]) -> Array:
    """An empty place gets a copy of the first matrix."""
    numbers = np.maximum(batch.places.ravel(), 0)
    if not batch.cut.slices:
        stack = jnp.stack([arrays[number] for number in numbers])
    elif batch.has_a_stack_in_each_row:
        return jnp.stack(arrays)
    else:
        stack = jnp.concatenate(arrays)
        stack = stack if batch.is_in_order else stack[numbers]
    return stack.reshape(*batch.places.shape, *stack.shape[1:])


def _unstacked(batch: _Batch, stack: Array) -> Sequence[Array]:
    if batch.has_a_stack_in_each_row:
        return jnp.unstack(stack)
    stack, real = jax.lax.collapse(stack, 0, 2), np.flatnonzero(batch.places != _NONE)
    if not batch.cut.slices:
        return [jax.lax.index_in_dim(stack, at, keepdims=False) for at in real.tolist()]
    return jnp.split(stack if batch.is_in_order else stack[real], batch.params)
