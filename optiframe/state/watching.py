"""What one step did to each parameter: the rows of `watch`, and the arithmetic for them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import tables
from optiframe.base.ops import NUMPY, Array, Ops, to_numpy
from optiframe.errors import suggestion
from optiframe.plan.plan import STEP, Counters, Plan
from optiframe.spec.settings import Values
from optiframe.state import life, progress, rates
from optiframe.state.storage import Storage


class Row(NamedTuple):
    """What one step did to one parameter.

    In an ensemble, each number is an array with one value for each member.

    Attributes:
        name: The parameter's name.
        lr: The learning rate that the parameter got, after schedules, groups and layer decay. It
            is 0 if the spec freezes the parameter.
        weight_decay: The weight decay that the parameter got. It is 0 if the spec excludes the
            parameter from decay or freezes it.
        count: The number of updates that the parameter has had, including this one.
        grad_norm: The norm of the gradient before clipping. It is None if the parameter had no
            gradient, or if a compiled step hid the gradient.
        weight_norm: The norm of the weights before the step.
        update_norm: The norm of the change in the weights. It is 0 if the update was skipped, or
            if the step only accumulated gradients.
    """

    name: str
    lr: Any
    weight_decay: Any
    count: Any
    grad_norm: Any
    weight_norm: Any
    update_norm: Any


class Rows(Sequence[Row]):
    """The result of `watch`: a sequence with one `Row` for each parameter.

    Get a row by its position, as in `rows[0]`, or by the parameter's name, as in
    `rows["head.weight"]`. An unknown name raises `KeyError`. The rows print as a table.

    `watch` fills the rows when its `with` block ends. Reading them earlier raises `RuntimeError`.
    """

    def __init__(self, rows: list[Row] | None = None) -> None:
        self._rows = rows

    @property
    def _every(self) -> list[Row]:
        if self._rows is None:
            raise RuntimeError("the rows are filled when the `with` block ends; read them after it")
        return self._rows

    def __len__(self) -> int:
        return len(self._every)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._every[key]
        by_name = {row.name: row for row in self._every}
        if key not in by_name:
            raise KeyError(f"no parameter is named {key!r}.{suggestion(key, by_name)}")
        return by_name[key]

    def scalars(self) -> dict[str, float]:
        """Turn the rows into a flat dict, for TensorBoard or any other logger.

        Returns:
            Each number under a tag made of its column and its parameter, such as
            `grad_norm/head.weight`. In an ensemble, the member's index follows, as in
            `grad_norm/head.weight/0`. A `grad_norm` of None is left out.

        Raises:
            RuntimeError: The `with` block of `watch` has not ended yet.

        Examples:
            >>> import optiframe, torch
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = optiframe.to_torch("adam", model)
            >>> model(torch.ones(4)).sum().backward()
            >>> with optiframe.watch(optimizer) as rows:
            ...     optimizer.step()
            >>> rows.scalars()["grad_norm/weight"]
            2.0
        """
        found = {}
        for row in self:
            for column, value in zip(Row._fields[1:], row[1:], strict=True):
                if value is None:
                    continue
                for index, x in np.ndenumerate(to_numpy(value)):
                    found["/".join([column, row.name, *map(str, index)])] = float(x)
        return found

    def _table(self) -> tuple[Any, ...]:
        cells = [(row.name, *map(_text, row[1:])) for row in self]
        return Row._fields, cells, Row._fields[1:]

    def __repr__(self) -> str:
        if self._rows is None:
            return "<rows that are filled when the `with` block ends>"
        return "\n".join(tables.as_text(*self._table()))

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


def _text(value: Any) -> str:
    if value is None:
        return "-"
    numbers = to_numpy(value).ravel().tolist()
    return " ".join(str(x) if isinstance(x, int) else f"{x:.3g}" for x in numbers)


def rate_and_decay(plan: Plan, index: int, values: Values) -> tuple[Array, Array]:
    """A parameter's rate and weight decay under these settings."""
    if (cohort := plan.cohort_of[index]) is None:
        return 0.0, 0.0
    keys = (x.prefix for x in cohort.sources.stages if x.options is cohort.decay)
    key = next(keys, None)
    decay = 0.0 if key is None else values.get(key, plan.nominals[key])
    return cohort.sources.rate_under(values, plan.nominals), decay


def norm(xp: Ops, x: Array, lead: tuple[int, ...] = ()) -> Array:
    """The norm of an array, or of each member's."""
    x = xp.widen(x)
    return xp.sqrt(xp.reshape(xp.sum(x * x, tuple(range(len(lead), len(x.shape)))), lead))


class _Watcher:
    """The weights before the block, and the gradients and settings of its last step."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._before = life.weights(storage)
        self._grad_norms: list[Any] = []
        self._updates = life.read_whole_counters(storage)["step"]
        self._take_settings()

    def _take_settings(self) -> None:
        groups = range(len(self._storage.plan.host_rules))
        self._values = [life.in_force(self._storage, group) for group in groups]

    def _take_applied(self, counters: Counters) -> None:
        """For a compiled step that went by unseen."""
        storage, plain = self._storage, {n: progress.to_python(x) for n, x in counters.items()}
        self._values[0] = rates.of_last_call(NUMPY, storage.plan, plain, storage.last_settings()[0])

    def _norm(self, x: Array) -> Any:
        storage = self._storage
        return progress.to_python(storage.to_numpy(norm(storage.xp, x, storage.lead)))

    def see(self, grads: Sequence[Array]) -> None:
        storage, xp = self._storage, self._storage.xp
        if storage.traced_settings():
            return
        self._before = self._before or life.weights(storage)  # Keras builds in its first step.
        self._take_settings()
        pairs = zip(grads, self._before, strict=True)
        self._grad_norms = [
            None if g is None else self._norm(xp.convert(xp.dense(g), xp.widen(p)))
            for g, p in pairs
        ]

    def rows(self) -> list[Row]:
        storage, plan, widen = self._storage, self._storage.plan, self._storage.xp.widen
        if not self._before:
            return []
        counters = life.read_whole_counters(storage)
        if not self._grad_norms and np.any(counters["step"] != self._updates):
            self._take_applied(counters)
        counts, rows = storage.to_numpy(storage.read_tallies()[STEP]).astype(int), []
        for index, (old, new) in enumerate(zip(self._before, storage.read_params(), strict=True)):
            values = self._values[plan.host_group_of[index]]
            lr, decay, count = (
                progress.to_python(np.broadcast_to(x, storage.lead))
                for x in (*rate_and_decay(plan, index, values), counts[..., index])
            )
            grad_norm = self._grad_norms[index] if self._grad_norms else None
            norms = self._norm(old), self._norm(widen(new) - widen(old))
            rows.append(Row(plan.infos[index].name, lr, decay, count, grad_norm, *norms))
        return rows


@contextlib.contextmanager
def watched(storage: Storage) -> Iterator[Rows]:
    """Fill the rows from the step that is made inside the block."""
    life.require_training_weights(storage, "watch")
    with storage.in_sight():
        if storage.traced_settings():
            raise RuntimeError("watch goes around the call of a compiled step, and not inside it")
        watcher, rows = _Watcher(storage), Rows()
        storage.observers = (*storage.observers, watcher.see)
        try:
            yield rows
        finally:
            storage.observers = tuple(x for x in storage.observers if x != watcher.see)
    rows._rows = watcher.rows()
