"""All that happens to an optimizer's state between steps, on any backend's `Storage`.

`chosen` is True, or has a flag for each member of an ensemble.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import NUMPY, Array
from optiframe.chain import elementwise, progress
from optiframe.chain.plan import STARTED, Plan
from optiframe.chain.storage import Storage
from optiframe.rules import Slots
from optiframe.schedules.clock import INT32_MAX, LIMB


class Snapshot(NamedTuple):
    """The state as NumPy copies, in the framework's own layout. Its counts are whole numbers."""

    counters: dict[str, np.ndarray]
    slots: list[dict[str, np.ndarray]]
    tallies: list[dict[str, np.ndarray]]

    @classmethod
    def first(cls, storage: Storage) -> "Snapshot":
        """The state of a fresh optimizer for the weights as they are."""
        plan, slots = storage.plan, []
        for index, param in enumerate(map(storage.to_numpy, storage.read_params())):
            declared = plan.slots(index).items()
            slots.append({n: x.first_value(NUMPY, param, storage.members) for n, x in declared})
        counters, *tallies = (
            {name: np.full(storage.lead, value) for name, value in values.items()}
            for values in (whole_counters(plan), *map(plan.first_tallies, range(len(slots))))
        )
        return cls(counters, slots, tallies)


def whole_counters(plan: Plan) -> dict[str, Any]:
    """The first values of a snapshot's counters."""
    return {n: x for n, x in plan.first_counters().items() if not n.endswith("_high")}


def require_training_weights(storage: Storage, action: str) -> None:
    if storage.swapped:
        raise RuntimeError(f"{action} cannot be used inside `with optimizer.averaged()`")


def metrics(storage: Storage) -> dict[str, Any]:
    values = progress.metrics(NUMPY, _counters(storage) | {"step_high": 0})
    return {name: progress.to_python(value) for name, value in values.items()}


def advance(storage: Storage, amounts: Mapping[str, Array]) -> None:
    storage.write_counters(progress.advanced(storage.read_counters(), amounts))


def weights(storage: Storage) -> list[Array]:
    """Copies of the parameters."""
    return [storage.xp.copy(param) for param in storage.read_params()]


def averages(storage: Storage) -> list[Array]:
    """Copies of the weights to evaluate with, in at least float32."""
    return [storage.xp.copy(storage.xp.widen(value)) for value in _averages(storage)]


def _averages(storage: Storage) -> Iterator[Array]:
    """The average of a parameter that has had no update is the parameter."""
    plan, xp = storage.plan, storage.xp
    plan.require_average()
    pairs = zip(plan.cohort_of, storage.read_params(), _unstarted(storage), strict=True)
    for index, (cohort, param, unstarted) in enumerate(pairs):
        if cohort and unstarted is not True:
            slots, param = storage.read_slots(index), xp.widen(param)
            of_rule = cohort.rule.evaluation(xp, param, slots)
            value = slots.get("average", param) if of_rule is None else of_rule
            param = xp.select(unstarted, param, value)
        yield param


@contextlib.contextmanager
def averaged(storage: Storage) -> Iterator[None]:
    """Swap the averaged weights in. The training weights come back bit for bit."""
    if storage.swapped:
        yield
        return
    values, training = list(_averages(storage)), weights(storage)
    storage.swapped = True
    try:
        storage.write_params(values)
        del values
        yield
    finally:
        storage.write_params(training)
        storage.swapped = False


def resync(storage: Storage, chosen: Array = True) -> None:
    """Restart the copies and the average from weights that were set from outside."""
    require_training_weights(storage, "resync")
    plan, xp = storage.plan, storage.xp
    pairs = zip(plan.cohort_of, storage.read_params(), _unstarted(storage), strict=True)
    for index, (cohort, param, unstarted) in enumerate(pairs):
        copies = set(cohort.copies if cohort else ())
        names = copies | ({"average"} & plan.slots(index).keys())
        if names := names - copies if unstarted is True else names:  # Its first update takes them.
            old = storage.read_slots(index)
            storage.write_slots(
                index, {n: xp.select(chosen, xp.widen(param), old[n]) for n in names}
            )


def reset(storage: Storage, chosen: Array = True) -> None:
    """Start again from the weights as they are. Written rates stay."""

    def merged(first: Slots, old: Slots) -> Slots:
        return {name: NUMPY.select(chosen, first[name], x) for name, x in old.items()}

    require_training_weights(storage, "reset")
    first, old = Snapshot.first(storage), snapshot(storage)
    slots, tallies = (list(map(merged, *pair)) for pair in zip(first[1:], old[1:], strict=True))
    restore(storage, Snapshot(merged(first.counters, old.counters), slots, tallies))


def snapshot(storage: Storage) -> Snapshot:
    plan, slots = storage.plan, []
    pairs = zip(plan.cohort_of, storage.read_params(), _unstarted(storage), strict=True)
    for index, (cohort, param, unstarted) in enumerate(pairs):
        held = storage.read_slots(index)
        if cohort:  # So that the same history saves the same numbers on every backend.
            held = held | elementwise.started(storage.xp, cohort, param, held, unstarted)
        slots.append({name: storage.to_numpy(held[name]) for name in plan.slots(index)})
    columns = {name: storage.to_numpy(x) for name, x in storage.read_tallies().items()}
    tallies = [
        {n: np.array(columns[n][..., index], type(x)) for n, x in plan.first_tallies(index).items()}
        for index in range(len(slots))
    ]
    return Snapshot(_counters(storage), slots, tallies)


def restore(storage: Storage, saved: Snapshot) -> None:
    """Take over a snapshot that is known to fit the plan."""
    plan, counters, narrow = storage.plan, dict(saved.counters), storage.xp.narrow
    for name in ("step", *plan.units):
        split = counters[name] > (-1 if name != "step" else INT32_MAX if narrow else np.inf)
        high = counters[f"{name}_high"] = np.asarray(counters[name] // LIMB * split)
        counters[name] = np.asarray(counters[name] - high * LIMB)
    columns = {n: np.tile(first, (*storage.lead, 1)) for n, first in plan.first_columns.items()}
    for index, (slots, tallies) in enumerate(zip(saved.slots, saved.tallies, strict=True)):
        storage.write_slots(index, slots)
        for name, value in tallies.items():
            capped = narrow and columns[name].dtype.kind == "i"
            columns[name][..., index] = np.minimum(value, INT32_MAX) if capped else value
    storage.write_counters(counters)
    storage.write_tallies(columns)


def _counters(storage: Storage) -> dict[str, np.ndarray]:
    held = {name: storage.to_numpy(x) for name, x in storage.read_counters().items()}
    counters = {}
    for name, first in whole_counters(storage.plan).items():
        value = counters[name] = np.full(storage.lead, held[name], type(first))
        value += held.get(f"{name}_high", np.array(0)).astype(np.int64) * LIMB
    return counters


def _unstarted(storage: Storage) -> list[Array]:
    """For each parameter, whether it has had no update: a Python bool wherever that is certain."""
    column, plan = storage.read_tallies().get(STARTED, np.zeros(0)), storage.plan
    flags = [
        column[..., index] < 1 if STARTED in plan.first_tallies(index) else False
        for index in range(len(plan.infos))
    ]
    plain = isinstance(column, np.ndarray)
    return [bool(np.all(x)) if plain and np.all(x) == np.any(x) else x for x in flags]
