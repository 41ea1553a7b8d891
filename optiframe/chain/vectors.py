"""A model's arrays as one vector, in a layout and an order that every framework shares."""

import itertools
import math
from collections.abc import Iterable, Sequence

from optiframe.base.ops import Array
from optiframe.chain.storage import Storage
from optiframe.params import places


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
                    xp, xp.convert(arrays[index], self._like)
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

    def read_slot(self, name: str) -> Array:
        """A vector, or for a slot with a leading axis of its own, a matrix of them."""
        xp, held = self._xp, {i: self._storage.read_slots(i)[name] for i in self.indices}
        if (rows := self._rows(name)) is None:
            return self.joined([*map(held.get, range(len(self._infos)))])
        parts = []
        for index, (start, end) in self._spans.items():
            by_slice = xp.reshape(xp.cast(held[index], self._like), self._by_slice(index, rows))
            parts.append(xp.reshape(xp.transpose(by_slice, (1, 0, 2)), (rows, end - start)))
        return xp.concatenate(parts, 1)

    def write_slot(self, name: str, x: Array) -> None:
        xp, rows = self._xp, self._rows(name)
        values = self.parts(x) if rows is None else {}
        for index, (start, end) in self._spans.items():
            if rows is not None:
                info, (slices, _, size) = self._infos[index], self._by_slice(index, rows)
                part = xp.transpose(xp.reshape(x[:, start:end], (rows, slices, size)), (1, 0, 2))
                values[index] = xp.reshape(part, (*info.stack_shape, rows, *info.slice_shape))
            self._storage.write_slots(index, {name: values[index]})

    def _rows(self, name: str) -> int | None:
        index = self.indices[0]
        shape = self._storage.plan.slots(index)[name].shape
        return None if shape is None else shape[self._infos[index].stacked]

    def _by_slice(self, index: int, rows: int) -> tuple[int, int, int]:
        info = self._infos[index]
        return math.prod(info.stack_shape), rows, math.prod(info.slice_shape)
