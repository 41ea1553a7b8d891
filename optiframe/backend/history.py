"""L-BFGS's `History` in the slots of any backend, where each parameter holds its own columns."""

import itertools
import math
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from optiframe.base.ops import Array, to_numpy
from optiframe.solvers.base import Vector
from optiframe.state.storage import Storage

_NAMES = ("steps", "gradient_changes")
_SCRATCH: weakref.WeakKeyDictionary[Storage, tuple[list[Array], list[Vector]]]
_SCRATCH = weakref.WeakKeyDictionary()
"""Matrices and vectors that are kept between updates, since new memory is slow to get."""


class StoredHistory:
    """`spans` has each parameter's place in a vector, in order. Vectors have the type of `like`."""

    def __init__(self, storage: Storage, spans: Mapping[int, tuple[int, int]], like: Array) -> None:
        self._storage, self._xp, self._infos = storage, storage.xp, storage.plan.infos
        self._spans, self._like, self._size = spans, like, max(end for _, end in spans.values())
        scratch = _SCRATCH.setdefault(storage, ([], [])) if storage.in_place else ([], [])
        for each in scratch:
            kind = self._size, like.dtype, like.device
            each[:] = [x for x in each if (x.shape[-1], x.dtype, x.device) == kind]
        self._matrices, self.spares = scratch

    def _rows(self, index: int, name: str) -> Array:
        """A slot of shape (*stack, rows, *slice), as (slices, rows, elements)."""
        info, slot = self._infos[index], self._storage.read_slots(index)[name]
        shape = math.prod(info.stack_shape), slot.shape[info.stacked], math.prod(info.slice_shape)
        return self._xp.reshape(slot, shape)

    def _count(self) -> int:
        """The number of rows up to the last that is in use. Mostly the very last one is."""
        xp, every = self._xp, [self._rows(index, _NAMES[0]) for index in self._spans]
        if any(to_numpy(xp.sum(xp.abs(x[:, -1]))) for x in every):
            return int(every[0].shape[1])
        sizes = sum(to_numpy(xp.sum(xp.abs(x), (0, 2))).ravel() for x in every)
        return int(max(np.flatnonzero(sizes), default=-1)) + 1

    def read(self) -> list[tuple[Vector, Vector]]:
        xp, count = self._xp, self._count()
        self._used = count
        room = self._rows(next(iter(self._spans)), _NAMES[0]).shape[1]
        if self._storage.in_place and [len(x) for x in self._matrices] != [room] * 2:
            self._matrices.clear()
            self._matrices += [xp.full((room, self._size), 0.0, self._like) for _ in _NAMES]
        for at, name in enumerate(_NAMES if count else ()):
            parts = [xp.transpose(self._rows(i, name)[:, :count], (1, 0, 2)) for i in self._spans]
            if self._storage.in_place:
                for x, (start, end) in zip(parts, self._spans.values(), strict=True):
                    self._matrices[at][:count, start:end] = x.reshape(count, end - start)
            else:
                parts = [xp.reshape(xp.cast(x, self._like), (count, -1)) for x in parts]
                self._matrices.append(xp.concatenate(parts, 1))
        return [(self._matrices[0][row], self._matrices[1][row]) for row in range(count)]

    def write(self, kept: Sequence[int], new: Sequence[Sequence[Vector]]) -> None:
        xp, blank = self._xp, max(self._used - len(kept) - len(new), 0)
        for at, name in enumerate(_NAMES):
            # Successive rows are one block. Those that stay where they are need not be written.
            runs = [[*x] for _, x in itertools.groupby(enumerate(kept), lambda x: x[1] - x[0])]
            for (place, row), *rest in runs:
                if place != row:
                    self._put(name, place, self._matrices[at][row : row + 1 + len(rest)])
            rows = [pair[at] for pair in new]
            rows += [xp.full((self._size,), 0.0, self._like)] * blank if blank else []
            if rows and self._storage.in_place:  # The matrix has served, and can stack the rows.
                for place, x in enumerate(rows):
                    self._matrices[at][place] = x
                self._put(name, len(kept), self._matrices[at][: len(rows)])
            elif rows:
                self._put(name, len(kept), xp.stack(rows))

    def _put(self, name: str, first: int, matrix: Array) -> None:
        xp, count = self._xp, matrix.shape[0]
        for index, (start, end) in self._spans.items():
            info, slot = self._infos[index], self._storage.read_slots(index)[name]
            shape = count, math.prod(info.stack_shape), math.prod(info.slice_shape)
            part = xp.cast(xp.transpose(xp.reshape(matrix[:, start:end], shape), (1, 0, 2)), slot)
            part = xp.reshape(part, (*info.stack_shape, count, *info.slice_shape))
            self._storage.write_slot_rows(index, name, part, info.stacked, first)
