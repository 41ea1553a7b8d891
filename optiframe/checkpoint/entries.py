"""A saved parameter's entry and the run's counters, checked against a plan."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.halves import HALVES, Half
from optiframe.base.ops import NUMPY
from optiframe.checkpoint import samples
from optiframe.checkpoint.fitting import Entry, numbers
from optiframe.checkpoint.names import mismatch
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.params.info import Shape
from optiframe.plan.plan import OPTIONAL_SLOTS, REMAINDER, SAMPLE, STEP, Plan, run_counters
from optiframe.schedules import UNITS
from optiframe.state import life


class Read(NamedTuple):
    """A saved parameter's state, in the layout that the parameter has here."""

    value: np.ndarray | None
    slots: dict[str, np.ndarray]
    tallies: dict[str, np.ndarray]


def read(
    plan: Plan,
    index: int,
    info: ParamInfo,
    entry: Entry,
    lead: Shape,
    has_value: bool,
    sample: Any = None,
) -> Read:
    """Check a `Fitting`'s entry against the plan. `sample` is None unless it was saved whole."""

    def stored(what: str, x: Any) -> np.ndarray:
        return info.from_canonical(NUMPY, numbers(what, x, lead + info.canonical_shape), lead)

    cohort, declared = plan.cohort_of[index], plan.declared(index)
    rule = cohort and cohort.rule.name
    if entry["rule"] != rule:
        raise CheckpointError(
            f"{info.name} was saved with the rule {entry['rule'] or 'frozen'}, "
            f"but this optimizer has {rule or 'frozen'}"
        )
    saved, held = dict(entry["slots"]), None
    marks = saved.pop(SAMPLE, None)
    if "remainder_of" in entry:
        bits = stored(f"the remainder of {info.name}", saved.pop(REMAINDER))
        held = _checked_remainder(info.name, entry["remainder_of"], bits)
    required = [name for name in declared if name not in OPTIONAL_SLOTS]
    reals = [name for name, x in plan.first_tallies(index).items() if isinstance(x, float)]
    _same_names(f"the slots of {info.name}", saved, [*required, *reals])
    slots = {}
    for name, x in saved.items():
        what = f"the slot {name} of {info.name}"
        shape = declared[name].shape if name in declared else ()
        slots[name] = stored(what, x) if shape is None else numbers(what, x, lead + shape)
    counts = {n: _count(f"the {n} of {info.name}", x, lead) for n, x in entry["counts"].items()}
    # A count that the saved spec had no use for follows from the parameter's updates.
    derived = cohort.counts_after(NUMPY, counts[STEP]) if cohort else {}
    tallies: dict[str, Any] = {name: counts.get(name, x) for name, x in derived.items()}
    tallies |= {name: slots.pop(name) for name in reals}
    value = stored(info.name, entry["value"]) if has_value else None
    value, remainder = _fitted_weight(value, held, plan.compensated(index), lead + info.shape)
    if SAMPLE in declared:
        marks = None if marks is None else stored(info.name, marks)
        slots[SAMPLE] = samples.fitted(plan.infos[index], sample, marks, value, lead)
    return Read(value, slots if remainder is None else slots | {REMAINDER: remainder}, tallies)


def fresh(plan: Plan, index: int, value: np.ndarray) -> Read:
    """The first state of a weight that was frozen in the saved run."""
    slots = {name: x.first_value(NUMPY, value, None) for name, x in plan.declared(index).items()}
    return Read(value, slots, {name: np.array(x) for name, x in plan.first_tallies(index).items()})


def counters(plan: Plan, saved: Mapping[str, Any], lead: Shape) -> dict[str, np.ndarray]:
    first = life.whole_counters(plan)
    # Either spec may have `steps: auto` where the other has a number.
    of_run = {name: np.zeros(lead) for unit in UNITS for name in run_counters(unit)}
    saved = {n: x for n, x in {**of_run, **saved}.items() if n in first or n not in of_run}
    _same_names("the counters", saved, list(first))
    found = {}
    for name, start in first.items():
        what, limit = f"the counter {name}", plan.spec.accumulate if name == "pending" else 2**60
        found[name] = (
            _count(what, saved[name], lead, limit)
            if isinstance(start, int)
            else numbers(what, saved[name], lead)
        )
    return found


def _count(what: str, saved: Any, shape: Shape, limit: int = 2**60) -> np.ndarray:
    value = numbers(what, saved, shape)
    if not np.all((value >= 0) & (value < limit) & (value % 1 == 0)):
        raise CheckpointError(f"{what} is {saved}, not in 0..{limit - 1}")
    return value.astype(np.int64)


def _same_names(what: str, saved: Mapping[str, Any], expected: list[str]) -> None:
    missing = [name for name in expected if name not in saved]
    extra = sorted(set(saved) - set(expected))
    if missing or extra:
        raise CheckpointError(f"{what} differ: {mismatch(missing, extra, str)}")


_Remainder = tuple[Half, np.ndarray]
"""A remainder, with the dtype of the weight that it belongs to."""


def _checked_remainder(name: str, dtype: str, remainder: np.ndarray) -> _Remainder:
    if dtype not in HALVES:
        raise CheckpointError(f"the remainder of {name} is for {dtype!r}, not for {list(HALVES)}")
    with np.errstate(invalid="ignore"):
        whole = remainder.astype(np.int16)
    if not np.array_equal(whole, remainder):
        raise CheckpointError(f"the remainder of {name} does not hold 16-bit whole numbers")
    return HALVES[dtype], whole


@np.errstate(all="ignore")
def _fitted_weight(
    value: np.ndarray | None, saved: _Remainder | None, half: Half | None, shape: tuple[int, ...]
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Fit a saved weight and its remainder to the precision that the parameter has here.

    The weight is None if none was saved, and the remainder is None unless `half` is given.
    """
    if saved and saved[0] == half:
        return value, saved[1]
    if value is None:
        return None, half and np.zeros(shape, np.int16)
    if saved:
        value = np.asarray(saved[0].joined(NUMPY, value.astype(np.float32), saved[1]))
    if half is None:
        return value, None
    value, remainder = half.split(NUMPY, value.astype(np.float32))
    return np.asarray(value), np.asarray(remainder, np.int16)
