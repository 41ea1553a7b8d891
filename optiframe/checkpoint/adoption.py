"""Taking over the state of a framework's own optimizer in mid-run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.chain import Cohort, Plan
from optiframe.driver import Driver, Snapshot
from optiframe.errors import CheckpointError
from optiframe.ops import NUMPY
from optiframe.params import ParamInfo

ADAM = ("adam", "adamw", "lazyadam")
SGD = ("sgd", "sgdw")
RADAM = ("radam", "ranger")

_STAGES = {"slow": "lookahead", "average": "moving_average", "accumulated": "accumulate"}


@dataclasses.dataclass
class Held:
    """What a stock optimizer holds for one parameter, under our names for it."""

    rules: tuple[str, ...]
    """The rules that can continue from it."""
    slots: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """With the scalars that the rule carries. Empty if the parameter was never updated."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values that the rule's options need for these slots to mean the same."""
    factors: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    """Adafactor's two means, by the stored axis that each is taken over, and so lacks."""


@dataclasses.dataclass
class Stock:
    """A stock optimizer's state. Each backend's `adopt.read_stock` makes one."""

    name: str
    held: list[Held | None]
    """In the order of the plan; None for a parameter that the stock optimizer does not have."""
    steps: set[int]
    """Every count of updates that it keeps: none, or several that should agree."""
    pending: int = 0
    skipped: int = 0
    since_sync: int | None = None


def adopt(driver: Driver, stock: Stock, step: int | None) -> None:
    if driver.members is not None:
        raise CheckpointError("an ensemble cannot adopt the state of one stock optimizer")
    plan = driver.plan
    step = _step(plan, stock, step)
    if stock.pending >= plan.spec.accumulate:
        raise CheckpointError(
            f"{stock.name} has summed {stock.pending} gradients for its next update, but the "
            f"spec has accumulate: {plan.spec.accumulate}"
        )
    counters = plan.first_counters() | {"step": step, "skipped": stock.skipped}
    if "pending" in counters:
        counters["pending"] = stock.pending
    all_slots = []
    for index, (array, cohort) in enumerate(zip(driver.arrays(), plan.cohort_of, strict=True)):
        slots = plan.first_slots(NUMPY, index, driver.to_numpy(array).astype(np.float64))
        if cohort:
            taken = _checked_slots(plan, index, cohort, stock, slots)
            for name in taken.keys() & cohort.rule.carried.keys():
                counters[f"{name}@{cohort.key}"] = float(taken.pop(name))
            if "accumulated" in taken:
                taken["seen"] = np.array(float(stock.pending))
            slots |= taken
        all_slots.append({name: np.asarray(x) for name, x in slots.items()})
    driver.restore(Snapshot({name: np.asarray(x) for name, x in counters.items()}, all_slots))


def _step(plan: Plan, stock: Stock, given: int | None) -> int:
    hint = "Pass the number of updates so far as step=."
    if given is not None:
        if (
            isinstance(given, bool)
            or not isinstance(given, int | np.integer)
            or not 0 <= given < 2**31
        ):
            raise ValueError(f"step: got {given!r}, expected a whole number >= 0")
        step = int(given)
    elif len(stock.steps) > 1:
        raise CheckpointError(
            f"{stock.name} has made between {min(stock.steps)} and {max(stock.steps)} updates, "
            f"depending on the parameter, but optiframe keeps one count for all. {hint}"
        )
    elif stock.steps:
        (step,) = stock.steps
    elif scheduled := [path for path, s in plan.spec.schedules() if s.unit == "updates"]:
        raise CheckpointError(
            f"{stock.name} does not count its updates, but {scheduled[0]} is scheduled. {hint}"
        )
    else:  # Only whether the run has begun matters, and where it is in a lookahead period.
        step = stock.since_sync or int(any(held and held.slots for held in stock.held))
        if stock.since_sync == 0 and plan.spec.lookahead:
            step = plan.spec.lookahead.period
    lookahead = plan.spec.lookahead
    if lookahead and stock.since_sync not in (None, step % lookahead.period):
        raise CheckpointError(
            f"{stock.name} is {stock.since_sync} updates past a lookahead sync, which does not "
            f"fit {step} updates with a period of {lookahead.period}. {hint}"
        )
    return step


def _checked_slots(
    plan: Plan, index: int, cohort: Cohort, stock: Stock, fresh: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    info, rule, held = plan.infos[index], cohort.rule, stock.held[index]
    if held is None:
        raise CheckpointError(
            f"{stock.name} does not optimize {info.name}; freeze it in the spec, or leave it out"
        )
    if rule.name not in held.rules:
        raise CheckpointError(
            f"{stock.name} holds the state of {held.rules[0]}, but {info.name} has {rule.name} here"
        )
    slots = held.slots | _canonical_factors(info, held.factors)
    own = [*rule.slots(info.canonical_shape), *rule.carried]
    for name, value in slots.items():
        if name not in fresh and name not in own:
            remedy = f"add {_STAGES[name]} to it" if name in _STAGES else "match its options"
            raise CheckpointError(
                f"{stock.name} keeps {name} for {info.name}, which the spec would lose; {remedy}"
            )
        if np.shape(value) != np.shape(fresh.get(name, 0.0)):
            raise CheckpointError(
                f"the {name} of {info.name} has shape {np.shape(value)} in {stock.name}, "
                f"but here it has {np.shape(fresh.get(name, 0.0))}"
            )
    if slots and (missing := [name for name in own if name not in slots]):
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


def counterparts(
    ours: Sequence[Any],
    theirs: Sequence[Any],
    key: Callable[[Any], Any],
    value: Callable[[Any], np.ndarray],
    name: str,
) -> list[Any]:
    """For each of our parameters the stock optimizer's, or None: itself, or else an exact copy."""
    by_key = {key(param): param for param in theirs}
    if any(key(param) in by_key for param in ours):
        return [by_key.get(key(param)) for param in ours]
    if len(ours) == len(theirs) and all(
        np.array_equal(value(a), value(b)) for a, b in zip(ours, theirs, strict=True)
    ):
        return list(theirs)
    raise CheckpointError(
        f"{name} optimizes other parameters. Adopt it for the same model, or for an exact copy."
    )
