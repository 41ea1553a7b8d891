"""The numbers that each parameter keeps, as a step reads and writes them.

Where Python can read the tallies, parameters with equal tallies share one computation of the
scalars. Where the tallies are traced, a cohort's scalars are computed once, as vectors.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from optiframe.base.ops import Array, Ops, known, to_numpy
from optiframe.plan.plan import Counters, Plan
from optiframe.rules import Scalars
from optiframe.state.progress import updates_done

Columns = dict[str, Array]
"""For each tally, a vector over the parameters. An ensemble adds a leading axis of members."""

STAMP = "as_of"
"""On Keras and optax, the counter that holds the run's count as of the last write of the tallies.

People set the run's count directly there, as with `iterations.assign(n)`. The stamp then differs
from it, and each parameter takes the new count."""

_CELL = struct.Struct("d")


class Tallies(Protocol):
    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        """The parameters in groups whose scalars are computed at once, each with its tallies."""

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        """Set some tallies of one group that `groups` returned."""

    def columns(self) -> Columns: ...


class Table:
    """Tallies that Python can read. Equal ones are grouped, and given as plain numbers.

    Neighbours in `order` are read and written as bytes, which speeds up a small model's step.
    """

    def __init__(self, columns: Mapping[str, np.ndarray], order: Sequence[int] = ()) -> None:
        stacked = np.stack([x.T for x in columns.values()]).astype(np.float64)
        order = [*order, *sorted({*range(stacked.shape[1])} - {*order})]
        self.positions = {name: position for position, name in enumerate(columns)}
        self.places = np.argsort(order)
        self._places, self._stacked = self.places.tolist(), stacked.ndim > 2
        self._bytes = bytearray(stacked[:, order].tobytes())
        self.array: Any = np.frombuffer(self._bytes).reshape(stacked.shape)
        """The axes are the tally, the parameter's place and, in an ensemble, the member."""
        self._spans: dict[tuple[int, ...], dict[str, slice]] = {}

    def groups(self, indices: Sequence[int]) -> Sequence[tuple[Sequence[int], Scalars]]:
        if spans := self._spans.get(key := tuple(indices)) or self._find_spans(key):
            values = {}
            for name, span in spans.items():
                cells = self._bytes[span]
                if not cells.startswith(cells[8:]):  # Some cell differs from the next one.
                    break
                (values[name],) = _CELL.unpack_from(cells)
            else:
                return ((indices, values),)
        alike: dict[Any, tuple[list[int], Any]] = {}
        rows = self.array[:, self.places[[*key]]].swapaxes(0, 1)
        for index, row in zip(key, rows if self._stacked else rows.tolist(), strict=True):
            content = row.tobytes() if self._stacked else tuple(row)
            alike.setdefault(content, ([], row))[0].append(index)
        return [
            (indices if len(alike) == 1 else group, dict(zip(self.positions, row, strict=True)))
            for group, row in alike.values()
        ]

    def write(self, indices: Sequence[int], values: Scalars) -> None:
        spans = self._spans.get(tuple(indices))
        for name, value in values.items():
            if spans:
                self._bytes[spans[name]] = _CELL.pack(value) * len(indices)
            elif self._stacked:
                self.array[self.positions[name], self.places[[*indices]]] = value
            else:
                start = self.positions[name] * len(self.places)
                for index in indices:
                    _CELL.pack_into(self._bytes, 8 * (start + self._places[index]), value)

    def saved(self) -> bytearray:
        """A copy for `restore`, with which a step that was cut short is taken back."""
        return self._bytes[:]

    def restore(self, saved: bytearray) -> None:
        self._bytes[:] = saved

    def columns(self) -> Columns:
        array = to_numpy(self.array)
        return {name: array[at, self.places].T for name, at in self.positions.items()}

    def _find_spans(self, indices: tuple[int, ...]) -> dict[str, slice]:
        """For each tally, its bytes for these parameters; none unless they are neighbours."""
        places = self.places[[*indices]]
        if not indices or self._stacked or np.ptp(places) >= len(indices):
            return {}
        starts = {
            n: 8 * (at * len(self.places) + int(places.min())) for n, at in self.positions.items()
        }
        self._spans[indices] = {n: slice(x, x + 8 * len(indices)) for n, x in starts.items()}
        return self._spans[indices]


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


def following_the_run(
    xp: Ops, plan: Plan, counters: Counters, columns: Columns, follows: Array
) -> Columns:
    """`columns`, with the run's count for each parameter where `follows` is true."""
    done = updates_done(xp, counters)
    counts: dict[str, tuple[Array, list[int]]] = {}  # All cohorts that keep a count agree on it.
    for cohort, indices in plan.cohorts.items():
        for name, value in cohort.counts_after(xp, done).items():
            counts.setdefault(name, (value, []))[1].extend(indices)
    columns = dict(columns)
    for name, (value, indices) in counts.items():
        old, keeps_it = columns[name], np.isin(np.arange(len(plan.infos)), indices)
        chosen = follows if keeps_it.all() else follows & xp.constant(keeps_it, None, old)
        columns[name] = xp.where(chosen, xp.convert(value, old)[..., None], old)
    return columns


def is_vector(value: Array) -> bool:
    return not known(value) and len(value.shape) > 0
