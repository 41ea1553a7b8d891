"""What happens to an optimizer's state between steps, on any backend's `Storage`.

`chosen` is True, or has a flag for each member of an ensemble.
"""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import trees
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.errors import SpecError
from optiframe.plan.plan import REMAINDER, SAMPLE, STARTED, STEP, Plan
from optiframe.rules import Slots
from optiframe.schedules.clock import INT32_MAX, LIMB
from optiframe.spec.settings import Values
from optiframe.state import buffers, compact, progress, rates, replacement, written
from optiframe.state.storage import Storage

_WAIT_SECONDS = 60
"""How long to wait for another thread to leave `averaged()`, since it may be waiting for us."""


class Snapshot(NamedTuple):
    """The state as NumPy copies, in the framework's own layout. Its counts are whole numbers.

    Its slots are the `declared` ones, and those that are compact are packed.
    """

    counters: dict[str, np.ndarray]
    slots: Iterable[dict[str, np.ndarray]]
    """An iterator holds only one parameter's at a time."""
    tallies: list[dict[str, np.ndarray]]

    @classmethod
    def first(cls, storage: Storage) -> "Snapshot":
        """The state of a fresh optimizer for the weights as they are. It can be restored once."""
        plan = storage.plan

        def slots(index: int, param: Array) -> Slots:
            param, stored = storage.to_numpy(param), plan.slots(index).items()
            first = {name: x.first_value(NUMPY, param, storage.members) for name, x in stored}
            return compact.packed(plan.codes(index), first)

        every = range(len(plan.infos))
        counters, *tallies = (
            {name: np.full(storage.lead, value) for name, value in values.items()}
            for values in (whole_counters(plan), *map(plan.first_tallies, every))
        )
        return cls(counters, map(slots, every, storage.read_params()), tallies)


def whole_counters(plan: Plan) -> dict[str, Any]:
    """The first values of a snapshot's counters."""
    return {n: x for n, x in plan.first_counters().items() if not n.endswith("_high")}


def require_training_weights(storage: Storage, action: str) -> None:
    if storage.swapped:
        raise RuntimeError(f"{action} cannot be used {storage.while_swapped}")


def wait_for_training_weights(storage: Storage, action: str) -> None:
    """Wait out another thread's `averaged()`, then require training weights. The lock is held."""
    if storage.swapped_by not in (None, threading.get_ident()):
        storage.swap_ended.wait_for(lambda: storage.swapped_by is None, _WAIT_SECONDS)
        if storage.swapped_by is not None:
            raise RuntimeError(
                f"{action} has waited {_WAIT_SECONDS} s for another thread to leave averaged(). "
                "To evaluate while training goes on, read optimizer.average instead."
            )
    require_training_weights(storage, action)


def needs_minimize(plan: Plan) -> SpecError:
    return SpecError(
        f"{plan.needs_loss} needs the loss, and was given only gradients. Call "
        "optiframe.Optimizer's minimize(loss_fn, *batch). A torch optimizer's step(closure) and "
        "optax's update(..., value_fn=) also do, where no batch or divergence is needed."
    )


def require_solver(storage: Storage) -> None:
    """Refuse a step on given gradients if the spec needs the loss and no solver is running."""
    if storage.plan.needs_loss and not storage.is_solving:
        raise needs_minimize(storage.plan)


def metrics(storage: Storage) -> dict[str, Any]:
    counters: dict[str, Any] = read_whole_counters(storage)
    storage.watch.look(counters, raises=False)
    counters["step_high"] = 0
    values = progress.metrics(NUMPY, counters)
    if storage.plan.spec.groups or len(storage.plan.host_rules) > 1:
        plain = {name: progress.to_python(x) for name, x in counters.items()}
        values |= rates.of_groups(NUMPY, storage.plan, plain, storage.last_settings())
    return {name: progress.to_python(value) for name, value in values.items()}


def advance(storage: Storage, amounts: Mapping[str, Array]) -> None:
    storage.write_counters(progress.advanced(storage.read_counters(), amounts))
    storage.watch.units.advanced(amounts)


def watch(storage: Storage, now: bool = False, raises: bool = True) -> None:
    """Report a run that does not train. Call it after a step, or with `now` after compiled ones."""
    storage.watch.countdown -= 1
    if (now or storage.watch.countdown < 1) and not storage.traced_settings():
        storage.watch.look(read_whole_counters(storage), raises)


def _as_scheduled(storage: Storage, group: int) -> tuple[Ops, Plan, Values, written.Written]:
    plan, traced = storage.plan, storage.traced_settings()
    xp: Ops = storage.xp if traced else NUMPY
    now: Values = {}
    if traced and plan.moving:
        now = written.scheduled(xp, plan, storage.read_counters())
    elif plan.moving:
        counters = {name: progress.to_python(x) for name, x in read_whole_counters(storage).items()}
        now = written.scheduled(xp, plan, counters)
    return xp, plan, now, traced or written.Written(storage.read_settings()[group])


def settings(storage: Storage, group: int = 0) -> dict[str, Array]:
    """A host group's settings for the next update. A scheduled rate or decay gives its peak."""
    return written.as_read(*_as_scheduled(storage, group))


def in_force(storage: Storage, group: int = 0) -> Values:
    """A host group's settings that may differ from the spec's, with every schedule applied."""
    return written.in_force(*_as_scheduled(storage, group))


def next_rate(storage: Storage, group: int = 0) -> float:
    """The rate of one model's next update, with its schedule."""
    plan = storage.plan
    counters = {name: progress.to_python(x) for name, x in read_whole_counters(storage).items()}
    now, held = written.scheduled(NUMPY, plan, counters), storage.read_settings()[group]
    return float(
        written.in_force(NUMPY, plan, now, written.Written(held)).get("lr", plan.nominal_lr)
    )


def weights(storage: Storage) -> list[Array]:
    """Copies of the parameters."""
    return [storage.xp.copy(param) for param in storage.read_params()]


def resync(storage: Storage, chosen: Array = True) -> None:
    """Restart the average, and each slot that moves the weights, from the current weights."""
    require_training_weights(storage, "resync")
    buffers.resync(storage, None, chosen)
    plan, xp, counts = storage.plan, storage.xp, storage.read_tallies()[STEP]
    pairs = zip(plan.cohort_of, storage.read_params(), unstarted_flags(storage), strict=True)
    for index, (cohort, param, unstarted) in enumerate(pairs):
        if cohort is None or not (cohort.is_sampled or "average" in plan.slots(index)):
            continue
        old = storage.read_slots(index)
        new = {"average": xp.widen(param)} if "average" in old else {}
        if storage.has_slots(index):
            new |= replacement.restarted(xp, cohort, param, old)
            new |= _sample_ending_at(storage, index, param, old, stands_still=True)
        for name in new.keys() - {*cohort.copies, "average", REMAINDER, SAMPLE}:
            # A rule's sums have nothing to undo before its first update.
            new[name] = xp.select(counts[..., index] > 0, new[name], old[name])
        if unstarted is True:  # The parameter's first update takes the copies.
            new = {name: x for name, x in new.items() if name not in cohort.copies}
        if new:
            storage.write_slots(index, {n: xp.select(chosen, x, old[n]) for n, x in new.items()})


def end_step_here(storage: Storage, indices: Iterable[int]) -> None:
    """Count a write to these parameters as part of their last update, and not as a replacement."""
    params = storage.read_params()
    for index in filter(storage.has_slots, indices):
        if new := _sample_ending_at(storage, index, params[index], storage.read_slots(index)):
            storage.write_slots(index, new)


def _sample_ending_at(
    storage: Storage, index: int, param: Array, slots: Slots, stands_still: bool = False
) -> Slots:
    """The sample as if the last update had left `param`. An untaken sample stays untaken."""
    if (old := slots.get(SAMPLE)) is None:
        return {}
    xp = storage.xp
    left = replacement.elements(xp, storage.plan.infos[index], param)
    before = left if stands_still else xp.cast(old[..., replacement.BEFORE], left)
    earlier = left if stands_still else old[..., replacement.EARLIER]
    new = xp.cast(replacement.taken(xp, earlier, before, left, param.dtype), old)
    return {SAMPLE: xp.where(old[..., replacement.PRECISION :] > 0, new, old)}


def copy_member(storage: Storage, source: int, target: int) -> None:
    """Make one member of an ensemble the same as another: weights, state and settings."""

    def copied(x: Any) -> Any:
        if np.ndim(x):  # A setting may be one number for all.
            x = np.array(x)
            x[target] = x[source]
        return x

    require_training_weights(storage, "copy_member")
    params = [copied(storage.to_numpy(param)) for param in storage.read_params()]
    state, (old,) = trees.mapped(copied, snapshot(storage)), storage.read_settings()
    buffers.copy_member(storage, copied)
    storage.write_params(params)
    restore(storage, state)
    storage.write_settings([{key: written.simplest(copied(x)) for key, x in old.items()}])


def restart(storage: Storage, chosen: Array = True) -> None:
    """Start a new run from the weights as they are. Written settings stay."""

    def merged(first: Slots, old: Slots) -> Slots:
        return {name: NUMPY.select(chosen, first[name], x) for name, x in old.items()}

    require_training_weights(storage, "reinitialize")
    first, old = Snapshot.first(storage), snapshot(storage)
    slots, tallies = (list(map(merged, *pair)) for pair in zip(first[1:], old[1:], strict=True))
    restore(storage, Snapshot(merged(first.counters, old.counters), slots, tallies))
    buffers.restart(storage, None, chosen)


def snapshot(storage: Storage) -> Snapshot:
    plan, slots = storage.plan, []
    pairs = zip(plan.cohort_of, storage.read_params(), unstarted_flags(storage), strict=True)
    for index, (cohort, param, unstarted) in enumerate(pairs):
        held = storage.read_slots(index)
        if cohort:  # Take pending copies, so that every backend saves the same numbers.
            held = held | replacement.started(storage.xp, cohort, param, held, unstarted)
        stored = {name: storage.to_numpy(held[name]) for name in plan.slots(index)}
        slots.append(compact.packed(plan.codes(index), stored))
    columns = {name: storage.to_numpy(x) for name, x in storage.read_tallies().items()}
    tallies = [
        {n: np.array(columns[n][..., index], type(x)) for n, x in plan.first_tallies(index).items()}
        for index in range(len(slots))
    ]
    return Snapshot(read_whole_counters(storage), slots, tallies)


def restore(storage: Storage, saved: Snapshot) -> None:
    """Write a snapshot into the storage. The caller has checked that it fits the plan."""
    plan, counters, narrow = storage.plan, dict(saved.counters), storage.xp.narrow
    step_limit = INT32_MAX if narrow else np.inf
    for name in ("step", *plan.clocks):
        split = counters[name] > (step_limit if name == "step" else -1)
        high = counters[f"{name}_high"] = np.asarray(counters[name] // LIMB * split)
        counters[name] = np.asarray(counters[name] - high * LIMB)
    columns = {n: np.tile(first, (*storage.lead, 1)) for n, first in plan.first_columns.items()}
    for index, (slots, tallies) in enumerate(zip(saved.slots, saved.tallies, strict=True)):
        storage.write_slots(index, compact.to_store(plan.codes(index), slots))
        for name, value in tallies.items():
            capped = narrow and columns[name].dtype.kind == "i"
            columns[name][..., index] = np.minimum(value, INT32_MAX) if capped else value
    storage.write_counters(counters)
    storage.write_tallies(columns)
    storage.watch.countdown = 1  # The run may have been saved just short of an alarm.


def read_whole_counters(storage: Storage) -> dict[str, np.ndarray]:
    held = {name: storage.to_numpy(x) for name, x in storage.read_counters().items()}
    counters = {}
    for name, first in whole_counters(storage.plan).items():
        value = counters[name] = np.full(storage.lead, held[name], type(first))
        value += held.get(f"{name}_high", np.array(0)).astype(np.int64) * LIMB
    return counters


def unstarted_flags(storage: Storage) -> list[Array]:
    """For each parameter, whether it has had no update: a Python bool wherever that is certain."""
    column, plan = storage.read_tallies().get(STARTED, np.zeros(0)), storage.plan
    if not isinstance(column, np.ndarray) and (readable := storage.xp.readable(column)) is not None:
        column = readable
    flags = [
        column[..., index] < 1 if STARTED in plan.first_tallies(index) else False
        for index in range(len(plan.infos))
    ]
    plain = isinstance(column, np.ndarray)
    return [bool(np.all(x)) if plain and np.all(x) == np.any(x) else x for x in flags]
