"""L-BFGS's `History` in the slots of any backend, where each parameter holds its own columns."""

import itertools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optiframe.base.ops import Array, Ops, to_numpy
from optiframe.params import ParamInfo
from optiframe.rules import Slots
from optiframe.solvers.base import Ring, Vector
from optiframe.state.storage import Storage

_NAMES = ("steps", "gradient_changes")
_LEAST_ALONE = 2**17
"""With fewer elements, a parameter's rows are quicker to join with its neighbours'."""
_SPARES: weakref.WeakKeyDictionary[Storage, list[Vector]] = weakref.WeakKeyDictionary()
"""Vectors that are kept between updates, since new memory takes longer to get than to fill."""


class StoredHistory:
    """`spans` has each parameter's place in a vector, in order. Vectors have the type of `like`."""

    def __init__(self, storage: Storage, spans: Mapping[int, tuple[int, int]], like: Array) -> None:
        self._storage, self._xp, self._infos = storage, storage.xp, storage.plan.infos
        self._spans, self._like = spans, like
        self.has_views = not self._xp.fuses and self._xp.has_exact_products(like)
        self.spares = _SPARES.setdefault(storage, []) if storage.in_place else []
        size = max(end for _, end in spans.values())
        self.spares[:] = [
            x for x in self.spares if (len(x), x.dtype, x.device) == (size, like.dtype, like.device)
        ]

    def _groups(self, count: int) -> list[list[int]]:
        """The parameters in order, together where it pays to join `count` rows of them."""

        def key(index: int) -> int | None:
            is_large = count * math.prod(self._infos[index].shape) >= _LEAST_ALONE
            return index if is_large and self.has_views else None

        return [[*group] for _, group in itertools.groupby(self._spans, key)]

    def read(self) -> Ring:
        slots = {index: self._storage.read_slots(index) for index in self._spans}
        # A parameter that was reset, or added, has 0.
        oldest = max(int(to_numpy(x["next_row"]).max()) for x in slots.values())
        shares = (to_numpy(x["products"]) for x in slots.values())
        products = np.concatenate([x.reshape(-1, *x.shape[-2:]) for x in shares]).sum(0, np.float64)
        count = max(np.flatnonzero(products.any(1)).tolist(), default=-1) + 1
        groups = [{i: slots[i] for i in group} for group in self._groups(count)] if count else []
        steps, changes = ([self._matrix(x, name, count) for x in groups] for name in _NAMES)
        return Ring(steps, changes, products[:count], oldest)

    def _matrix(self, group: Mapping[int, Slots], name: str, count: int) -> Array:
        xp, parts = self._xp, []
        for index, slots in group.items():
            info = self._infos[index]
            rows = xp.transpose(_by_slice(xp, info, slots[name])[:, :count], (1, 0, 2))
            parts.append(xp.reshape(xp.cast(rows, self._like), (count, math.prod(info.shape))))
        return xp.concatenate(parts, 1) if len(parts) > 1 else parts[0]

    def write(self, rows: list[int], steps: Sequence[Vector], changes: Sequence[Vector]) -> None:
        vectors = dict(zip(_NAMES, (steps, changes), strict=True))
        for group in self._groups(len(rows)):
            is_direct = self._storage.in_place and len(group) == 1
            put = self._put_each if is_direct else self._put_stacked
            for index, slots in put(group, rows, vectors):
                info, products = self._infos[index], np.array(to_numpy(slots["products"]))
                size, width = products.shape[-2:]
                products[..., rows, :] = band_products(self._xp, info, slots, rows, width)
                following = np.full(info.stack_shape, (rows[-1] + 1.0) % size)
                new = {name: slots[name] for name in _NAMES}
                self._storage.write_slots(
                    index, new | {"products": products, "next_row": following}
                )

    def _put_each(
        self, group: Sequence[int], rows: list[int], vectors: Mapping[str, Sequence[Vector]]
    ) -> Iterator[tuple[int, Slots]]:
        """Each parameter's slots with the new rows, which are copied straight into them."""
        for index in group:
            info, (start, end) = self._infos[index], self._spans[index]
            slots, stack = self._storage.read_slots(index), [slice(None)] * info.stacked
            for name, each in vectors.items():
                for row, x in zip(rows, each, strict=True):
                    slots[name][(*stack, row)] = x[start:end].reshape(info.canonical_shape)
            yield index, slots

    def _put_stacked(
        self, group: Sequence[int], rows: list[int], vectors: Mapping[str, Sequence[Vector]]
    ) -> Iterator[tuple[int, Slots]]:
        """The same in a few operations for each parameter, however many rows there are."""
        xp, first, last = self._xp, self._spans[group[0]][0], self._spans[group[-1]][1]
        if len(group) < len(self._spans):
            vectors = {name: [x[first:last] for x in each] for name, each in vectors.items()}
        matrices = {name: xp.stack(each) for name, each in vectors.items()}
        for index in group:
            info, (start, end) = self._infos[index], self._spans[index]
            slots = dict(self._storage.read_slots(index))
            shape = len(rows), math.prod(info.stack_shape), math.prod(info.slice_shape)
            for name, matrix in matrices.items():
                part = xp.reshape(matrix[:, start - first : end - first], shape)
                part = xp.cast(xp.transpose(part, (1, 0, 2)), slots[name])
                part = xp.reshape(part, (*info.stack_shape, len(rows), *info.slice_shape))
                slots[name] = self._replaced(slots[name], rows, part, info.stacked)
            yield index, slots

    def _replaced(self, slot: Array, rows: list[int], part: Array, axis: int) -> Array:
        if self._storage.in_place:
            slot[(*[slice(None)] * axis, rows)] = part
            return slot
        # The rows are data, since slices would be compiled anew for each place in the ring.
        xp, sources = self._xp, np.arange(slot.shape[axis])
        sources[rows] = len(sources) + np.arange(len(rows))
        both = xp.concatenate([slot, part], axis)
        return xp.take(both, xp.constant(sources, xp.integer, slot), axis)


def _by_slice(xp: Ops, info: ParamInfo, slot: Array) -> Array:
    """A slot of shape (*stack, rows, *slice), as (slices, rows, elements)."""
    shape = math.prod(info.stack_shape), slot.shape[info.stacked], math.prod(info.slice_shape)
    return xp.reshape(slot, shape)


def band_products(
    xp: Ops, info: ParamInfo, slots: Slots, rows: Sequence[int], width: int
) -> np.ndarray:
    """A parameter's share of `Ring.products`, in these successive rows of the ring."""

    def products(a: Array, b: Array) -> np.ndarray:
        return to_numpy(xp.exact_product(a, xp.transpose(b, (0, 2, 1))))

    steps, changes = (_by_slice(xp, info, slots[name]) for name in _NAMES)
    result = np.zeros((steps.shape[0], len(rows), width))
    if xp.fuses:  # Slices would be copied, and compiled for each new shape.
        found = products(xp.take(changes, xp.constant(np.array(rows), xp.integer), 1), steps)
        for at, row in enumerate(rows):
            result[:, at, : row % width + 1] = found[:, at, row - row % width : row + 1]
    else:
        starts = [at for at, row in enumerate(rows) if not (at and row % width)]
        for start, end in itertools.pairwise([*starts, len(rows)]):
            first, stop, lead = rows[start], rows[end - 1] + 1, rows[start] % width
            found = products(changes[:, first:stop], steps[:, first - lead : stop])
            result[:, start:end, : found.shape[2]] = np.tril(found, lead)
    return result.reshape(*info.stack_shape, len(rows), width)
