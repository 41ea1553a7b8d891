"""Sends each matrix to one device of a mesh, runs its matrix operations there, and returns them.

All that is asked of XLA is to move a stack between two shardings. That takes an all-to-all for
sharded parameters. For replicated ones it takes nothing on the way out, and an all-gather back.
"""

import functools
import itertools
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
Family = tuple[Hashable, ...]
"""Ever narrower classes of parameters. Those of one class are likely to be sharded alike."""
_Results = tuple[Arrays, Array]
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
    families: Sequence[Family]
    has_split_slices: bool
    places: np.ndarray
    """The number of the matrix at each place in the stack, or `_NONE`."""

    @property
    def params(self) -> int:
        return len(self.families)

    @property
    def has_a_stack_in_each_row(self) -> bool:
        return self.places.shape == (self.params, self.cut.slices)

    @property
    def is_in_order(self) -> bool:
        return np.array_equal(self.places.ravel(), np.arange(self.places.size))


def by_owners(
    mesh: Any, kinds: Sequence[Kind], families: Sequence[Sequence[Family]], sent: Arrays
) -> _Results:
    """Each kind's middle for each of its parameters, computed once on the whole mesh.

    The parameters of each kind must be sorted by their `families`. The second result is a flag
    that is always false, and that a device has once it has done its share.
    """
    batches, cuts = _shared_out(kinds, families, mesh.size), [x.cut for x in kinds]

    def plain(sent: Arrays) -> _Results:
        pairs = zip(cuts, sent, strict=True)
        return [[_in_place(cut, x) for x in each] for cut, each in pairs], jnp.zeros((), bool)

    return _unless_transformed(functools.partial(_exchanged, mesh, batches), plain)(sent)


def _in_place(cut: Cut, arrays: list[Array]) -> list[Array]:
    return jax.lax.map(lambda x: cut.middle(*x), arrays) if cut.slices else cut.middle(*arrays)


def _unless_transformed(
    shared: Callable[[Arrays], _Results], plain: Callable[[Arrays], _Results]
) -> Callable[[Arrays], _Results]:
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


def _shared_out(
    kinds: Sequence[Kind], families: Sequence[Sequence[Family]], devices: int
) -> list[_Batch]:
    """Deal each batch out evenly. What is left over goes to the devices with the least work."""
    work, batches = np.zeros(devices), {}
    for at in sorted(range(len(kinds)), key=lambda at: -kinds[at].cut.cost):
        cut, count = kinds[at].cut, len(families[at])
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
        batches[at] = _Batch(cut, families[at], kinds[at].has_split_slices, places)
    return [batches[at] for at in range(len(kinds))]


def _exchanged(mesh: Any, batches: Sequence[_Batch], sent: Arrays) -> _Results:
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
        done = jax.lax.optimization_barrier(list(map(_own_work, batches, stacks, are_real)))
        corners = [x[(slice(1),) * x.ndim].real for x in jax.tree.leaves(done)]
        total = sum(jnp.sum(x, dtype=jnp.float32) for x in corners)
        return done, jnp.less(total, total)  # For a real number, XLA does not see the answer.

    stacks = [
        [moved(_stacked(batch, arrays), stages_of(batch)) for arrays in zip(*each, strict=True)]
        for batch, each in zip(batches, sent, strict=True)
    ]
    spec, are_real = PartitionSpec(None, axes), [batch.places != _NONE for batch in batches]
    specs = spec, PartitionSpec()
    run = jax.shard_map(owned, mesh=mesh, in_specs=spec, out_specs=specs, check_vma=False)
    returned, (done, never) = [], run(stacks, are_real)
    for batch, each in zip(batches, done, strict=True):
        parts = [_unstacked(batch, moved(x, stages_of(batch)[::-1])) for x in each]
        returned.append(list(map(list, zip(*parts, strict=True))))
    return returned, never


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
    stack = _joined(batch.families, arrays)
    if batch.has_a_stack_in_each_row:
        return stack
    stack = jax.lax.collapse(stack, 0, 2) if batch.cut.slices else stack
    stack = stack if batch.is_in_order else stack[np.maximum(batch.places.ravel(), 0)]
    return stack.reshape(*batch.places.shape, *stack.shape[1:])


def _unstacked(batch: _Batch, stack: Array) -> Sequence[Array]:
    if not batch.has_a_stack_in_each_row:
        stack = jax.lax.collapse(stack, 0, 2)
        stack = stack if batch.is_in_order else stack[np.flatnonzero(batch.places != _NONE)]
        stack = stack.reshape(batch.params, -1, *stack.shape[1:]) if batch.cut.slices else stack
    return _parted(batch.families, stack)


def _classes(families: Sequence[Family]) -> list[list[Family]]:
    """The runs that share their widest class, with the narrower classes of each member."""
    return [[x[1:] for x in run] for _, run in itertools.groupby(families, lambda x: x[0])]


def _joined(families: Sequence[Family], arrays: Sequence[Array]) -> Array:
    """`jnp.stack`, class by class, since XLA reshards the operands that differ one by one."""
    if not families[0]:
        return jnp.stack(arrays)
    rest = iter(arrays)
    parts = [_joined(x, [next(rest) for _ in x]) for x in _classes(families)]
    return jnp.concatenate(_kept_apart(parts))


def _parted(families: Sequence[Family], stack: Array) -> list[Array]:
    if not families[0]:
        return list(jnp.unstack(stack))
    classes = _classes(families)
    parts = _kept_apart(jax.lax.split(stack, list(map(len, classes))))
    return [x for each in zip(classes, parts, strict=True) for x in _parted(*each)]


def _kept_apart(parts: Sequence[Array]) -> Sequence[Array]:
    """`parts`, each of which gets the sharding of its own parameters and not that of a neighbour.

    XLA hands shardings forward through a broadcast last of all, and then drops the unread copy.
    """
    return [jax.lax.broadcast(x, (2,))[0] for x in parts] if len(parts) > 1 else parts
