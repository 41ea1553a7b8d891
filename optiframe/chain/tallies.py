"""The numbers that each parameter keeps, as a step reads and writes them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from optiframe.base.ops import Array, Ops, known
from optiframe.rules import Scalars

Columns = dict[str, Array]
"""For each tally, a vector over the parameters. An ensemble adds a leading axis of members."""


class Tallies(Protocol):
    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        """The parameters in groups whose scalars are computed at once, each with its tallies."""

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        """Set some tallies of one of those groups."""

    def columns(self) -> Columns: ...


class Table:
    """Tallies that Python can read. Equal ones are grouped, and given as plain numbers."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.positions = {name: position for position, name in enumerate(columns)}
        self.rows: Any = np.stack([x.T for x in columns.values()], 1).astype(np.float64)
        """(parameter, tally), and in an ensemble a last axis of members."""

    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        if not indices:
            return ()
        rows = self.rows[self.place(indices)].tolist()
        if rows.count(rows[0]) == len(rows):
            return ((indices, self._named(rows[0])),)
        alike: dict[str, tuple[list[int], list[Any]]] = {}
        for index, row in zip(indices, rows, strict=True):
            alike.setdefault(repr(row), ([], row))[0].append(index)
        return [(group, self._named(row)) for group, row in alike.values()]

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        place = self.place(indices)
        for name, value in values.items():
            self.rows[place, self.positions[name]] = value

    def columns(self) -> Columns:
        return {name: self.rows[:, position].T for name, position in self.positions.items()}

    def place(self, indices: Sequence[int]) -> Any:
        """What picks these rows, which are in order. A slice is the quicker."""
        first, last = indices[0], indices[-1]
        return slice(first, last + 1) if last - first == len(indices) - 1 else np.array(indices)

    def _named(self, row: list[Any]) -> Scalars:
        values = row if self.rows.ndim == 2 else np.array(row)
        return dict(zip(self.positions, values, strict=False))


class Vectors:
    """Tallies that are traced. A cohort's scalars are computed once, as vectors over it."""

    def __init__(self, xp: Ops, columns: Columns) -> None:
        self._xp, self._columns = xp, dict(columns)

    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        picked = {name: self._take(x, indices) for name, x in self._columns.items() if indices}
        return ((indices, picked),) if indices else ()

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        xp = self._xp
        for name, value in values.items():
            old = self._columns[name]
            chosen = np.isin(np.arange(old.shape[0]), indices)
            if is_vector(value):
                source = np.zeros(len(chosen), int)
                source[list(indices)] = range(len(indices))
                value = self._take(value, source.tolist())
            if not (is_vector(value) and chosen.all()):
                value = xp.where(xp.constant(chosen, None, old), xp.cast(value, old), old)
            self._columns[name] = xp.cast(value, old)

    def columns(self) -> Columns:
        return self._columns

    def _take(self, x: Array, indices: Sequence[int]) -> Array:
        if list(indices) == list(range(x.shape[0])):
            return x
        return self._xp.take(x, self._xp.constant(np.array(indices), self._xp.integer, x))


def is_vector(value: Array) -> bool:
    return not known(value) and len(value.shape) > 0
