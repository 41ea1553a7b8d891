"""Taking over the state of a framework's own optimizer in mid-run."""

from collections.abc import Container, Mapping

import numpy as np

from optiframe.backend.stock import Stock
from optiframe.base.ops import NUMPY
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.plan.plan import SEEN, SUM, Cohort, Plan
from optiframe.rules import Scalars, Slots, is_original
from optiframe.schedules.clock import LIMB
from optiframe.state import buffers, life
from optiframe.state.storage import Storage

_STAGES = {"slow": "lookahead", "average": "moving_average", SUM: "accumulate"}


def adopt(storage: Storage, stock: Stock, step: int | None) -> None:
    life.require_training_weights(storage, "adopt")
    if storage.members is not None:
        raise CheckpointError("an ensemble cannot adopt the state of one stock optimizer")
    plan = storage.plan
    counted = counted_units(storage)
    step = run_count(plan, stock, step, "Pass the number of updates so far as step=.", counted)
    if stock.pending >= plan.spec.accumulate:
        raise CheckpointError(
            f"{stock.name} has summed {stock.pending} gradients for its next update, but the "
            f"spec has accumulate: {plan.spec.accumulate}"
        )
    state = life.Snapshot.first(storage)
    given = {"step": step, "skipped": stock.skipped, "pending": stock.pending} | stock.estimates
    given |= _units_passed(storage)
    state.counters.update(
        {name: np.array(x) for name, x in given.items() if name in state.counters}
    )
    adopted: list[Slots] = [{} for _ in plan.infos]
    for index, cohort in enumerate(plan.cohort_of):
        if cohort:
            adopted[index], tallies = taken(plan, index, cohort, stock, step)
            state.tallies[index] |= {name: np.asarray(x) for name, x in tallies.items()}
    pairs = zip(state.slots, adopted, strict=True)
    slots = (first | {name: np.asarray(x) for name, x in own.items()} for first, own in pairs)
    life.restore(storage, state._replace(slots=slots))
    buffers.restart(storage)


def counted_units(storage: Storage) -> list[str]:
    """The units, such as epochs, whose count the program has given, even by an `advance` of 0."""
    passed, waiting = _units_passed(storage), storage.watch.units.waiting
    return [unit for unit, count in passed.items() if count or unit not in waiting]


def _units_passed(storage: Storage) -> dict[str, int]:
    held = storage.read_counters()
    return {x: int(held[x]) + int(held.get(f"{x}_high", 0)) * LIMB for x in storage.plan.units}


def taken(plan: Plan, index: int, cohort: Cohort, stock: Stock, step: int) -> tuple[Slots, Scalars]:
    """A parameter's slots and counts, as far as a stock optimizer at `step` gives them."""
    slots, held = _checked_slots(plan, index, cohort, stock), stock.held[index]
    tallies = cohort.counts_after(NUMPY, step if held is None or held.step is None else held.step)
    tallies |= {tally: slots.pop(name) for name, tally in cohort.carried.items() if name in slots}
    return slots, tallies | ({SEEN: float(stock.pending)} if SUM in slots else {})


def run_count(
    plan: Plan, stock: Stock, given: int | None, hint: str, counted: Container[str] = ()
) -> int:
    """The run's updates so far. `hint` says how to give them where `stock` does not tell.

    `counted` has the units, such as epochs, whose count the program has given.
    """
    if given is not None:
        is_whole = isinstance(given, int | np.integer) and not isinstance(given, bool)
        if not (is_whole and 0 <= given < 2**31):
            raise ValueError(f"step: got {given!r}, expected a whole number >= 0")
        step = int(given)
    elif len(stock.steps) > 1 and (follower := _follower(plan, stock)):
        raise CheckpointError(
            f"{stock.name} has made between {min(stock.steps)} and {max(stock.steps)} updates, "
            f"depending on the parameter, but {follower} needs one count for all. {hint}"
        )
    elif stock.steps:
        step = max(stock.steps)
    elif scheduled := [path for path, s in plan.spec.schedules() if s.unit == "updates"]:
        raise CheckpointError(
            f"{stock.name} does not count its updates, but {scheduled[0]} is scheduled. {hint}"
        )
    else:  # Only whether the run has begun matters, and where it is in a lookahead period.
        step = stock.since_sync or int(any(held and held.slots for held in stock.held))
        if stock.since_sync == 0 and plan.spec.lookahead:
            step = plan.spec.lookahead.period
    if step and (unknown := [unit for unit in plan.units if unit not in counted]):
        raise CheckpointError(
            f"the spec has a schedule over {unknown[0]}, which {stock.name} does not count, so it "
            f"would be back at its start. Call advance({unknown[0]}=...) with those so far, and "
            "then adopt the stock optimizer."
        )
    lookahead = plan.spec.lookahead
    if lookahead and stock.since_sync not in (None, step % lookahead.period):
        raise CheckpointError(
            f"{stock.name} is {stock.since_sync} updates past a lookahead sync, which does not "
            f"fit {step} updates with a period of {lookahead.period}. {hint}"
        )
    return step


def _follower(plan: Plan, stock: Stock) -> str | None:
    """The name of a part of the spec that needs one count for the whole run, or None."""
    if plan.spec.count == "shared" or all(held is None or held.step is None for held in stock.held):
        return "the spec"
    scheduled = [path for path, schedule in plan.spec.schedules() if schedule.unit == "updates"]
    return next(iter(scheduled), "lookahead" if plan.spec.lookahead else None)


def _checked_slots(plan: Plan, index: int, cohort: Cohort, stock: Stock) -> Slots:
    info, rule, held = plan.infos[index], cohort.rule, stock.held[index]
    if held is None:
        raise CheckpointError(
            f"{stock.name} does not optimize {info.name}; freeze it in the spec, or leave it out"
        )
    if held.slots and not is_original(rule):
        raise CheckpointError(
            f"{info.name} has this program's own {rule.name}, whose slots are not known"
        )
    for stage in cohort.stages:
        if not is_original(stage) and stage.key in map(_STAGES.get, held.slots):
            raise CheckpointError(
                f"{info.name} has this program's own {stage.key}, whose slots are not known"
            )
    if rule.name not in held.rules:
        raise CheckpointError(
            f"{stock.name} holds the state of {held.rules[0]}, but {info.name} has {rule.name} here"
        )
    slots = held.slots | _canonical_factors(info, held.factors)
    for axis, vector in held.maxima.items():
        at, rank = info.axes.index(axis), len(info.shape)
        slots[f"max_{at}"] = vector.reshape([-1 if each == at else 1 for each in range(rank)])
    kept = [*rule.slots(info.slice_shape), *rule.carried]
    shapes = {
        n: info.shape if x.shape is None else x.shape for n, x in plan.declared(index).items()
    }
    for name, value in slots.items():
        if name not in shapes and name not in kept:
            remedy = f"add {_STAGES[name]} to it" if name in _STAGES else "match its options"
            raise CheckpointError(
                f"{stock.name} keeps {name} for {info.name}, which the spec would lose; {remedy}"
            )
        if (shape := tuple(np.shape(value))) != shapes.get(name, ()):
            raise CheckpointError(
                f"the {name} of {info.name} has shape {shape} in {stock.name}, "
                f"but here it has {shapes.get(name, ())}"
            )
    if slots and (missing := [name for name in kept if name not in slots]):
        raise CheckpointError(
            f"the spec keeps {missing[0]} for {info.name}, but {stock.name} does not; "
            "match its options"
        )
    for option, value in held.options.items():
        if getattr(rule, option) != value:
            raise CheckpointError(f"the state of {stock.name} needs a spec with {option}: {value}")
    return slots


def _canonical_factors(info: ParamInfo, factors: Mapping[int, np.ndarray]) -> dict[str, np.ndarray]:
    axes = sorted(factors, key=lambda axis: info.axes.index(axis % len(info.shape)))
    turned = [np.expand_dims(factors[axis], axis).transpose(info.axes) for axis in axes]
    return dict(zip(("col_var", "row_var"), turned, strict=False))
