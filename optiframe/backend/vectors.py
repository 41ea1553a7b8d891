"""A model's arrays as one vector, in a layout and an order that every framework shares."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from optiframe.base.ops import Array, to_numpy
from optiframe.params import places
from optiframe.state.storage import Storage


class Space:
    """Of some parameters. Its vectors have the widest of their dtypes, and at least float32."""

    def __init__(self, storage: Storage, indices: Iterable[int]) -> None:
        self._storage, self._xp, self._infos = storage, storage.xp, storage.plan.infos
        self.indices = places.in_order(self._infos, indices)
        if not self.indices:
            raise ValueError("there are no parameters to optimize")
        ends = itertools.accumulate(
            (math.prod(self._infos[i].shape) for i in self.indices), initial=0
        )
        self._spans = dict(zip(self.indices, itertools.pairwise(ends), strict=True))
        xp, params = self._xp, storage.read_params()
        self._likes = {
            i: xp.widen(xp.constant(0.0, params[i].dtype, params[i])) for i in self.indices
        }
        self._like = next(
            (x for x in self._likes.values() if "float64" in str(x.dtype)),
            self._likes[self.indices[0]],
        )

    def joined(self, arrays: Sequence[Array | None]) -> Array:
        """From one array for each parameter of the plan. None stands for zeros."""
        xp, parts = self._xp, []
        for index, (start, end) in self._spans.items():
            if arrays[index] is None:
                parts.append(xp.full((end - start,), 0.0, self._like))
            else:
                canonical = self._infos[index].to_canonical(
                    xp, xp.convert(xp.dense(arrays[index]), self._like)
                )
                parts.append(xp.reshape(canonical, (end - start,)))
        return xp.concatenate(parts)

    def parts(self, x: Array) -> dict[int, Array]:
        """The inverse of `joined`, by the parameters' indices."""
        xp, found = self._xp, {}
        for index, (start, end) in self._spans.items():
            info = self._infos[index]
            part = info.from_canonical(xp, xp.reshape(x[start:end], info.canonical_shape))
            found[index] = xp.cast(part, self._likes[index])
        return found

    def _rows(self, index: int, name: str) -> Array:
        """A slot of shape (*stack, rows, *slice), as (slices, rows, elements)."""
        info, slot = self._infos[index], self._storage.read_slots(index)[name]
        shape = math.prod(info.stack_shape), slot.shape[info.stacked], math.prod(info.slice_shape)
        return self._xp.reshape(slot, shape)

    def row_products(self, a: str, b: str) -> list[float]:
        """Of two such slots, each row of which is a vector."""
        pairs = ((self._rows(index, a), self._rows(index, b)) for index in self.indices)
        # Autocast, a GPU or a TPU would round a matrix product.
        shares = [to_numpy(self._xp.sum(x * y, (0, 2))).ravel() for x, y in pairs]
        return [*map(float, np.array(shares, np.float64).sum(0))]

    def read_rows(self, name: str, count: int) -> list[Array]:
        if not count:
            return []
        xp, parts = self._xp, []
        for index, (start, end) in self._spans.items():
            rows = xp.transpose(self._rows(index, name)[:, :count], (1, 0, 2))
            parts.append(xp.reshape(xp.cast(rows, self._like), (count, end - start)))
        matrix = xp.concatenate(parts, 1)
        return [matrix[at] for at in range(count)]

    def write_rows(self, name: str, rows: Sequence[Array]) -> None:
        """The first ones. The others stay."""
        xp, matrix, count = self._xp, self._xp.stack(rows), len(rows)
        for index, (start, end) in self._spans.items():
            info, old = self._infos[index], self._rows(index, name)
            part = xp.reshape(matrix[:, start:end], (count, old.shape[0], old.shape[2]))
            first = xp.cast(xp.transpose(part, (1, 0, 2)), old)
            shape = (*info.stack_shape, count, *info.slice_shape)
            self._storage.write_slot_start(index, name, xp.reshape(first, shape), info.stacked)
