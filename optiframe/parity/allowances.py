"""What a short check allows for: a rule that amplifies rounding, and a long warm-up."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from optiframe.dialects import curves, outgoing
from optiframe.schedules import Schedule
from optiframe.schedules.composite import Sequence
from optiframe.spec import Spec

TOLERANCES = {"float64": 1e-8, "float32": 1e-3}
MARGIN = 10
"""The tolerance is this many times the effect of `jittered`, since a backend rounds more often."""
MOST = 1e-3
"""If rounding alone moves the reference by more than this, a check would prove little."""


def jittered(array: Any, dtype: str, random: np.random.Generator) -> np.ndarray:
    """The array in float64, with each element off by about one rounding of `dtype`."""
    array = np.asarray(array, np.float64)
    return array * (1 + float(np.finfo(dtype).eps) * random.uniform(-1, 1, array.shape))


def widened(tolerance: float, gap: float) -> tuple[float, list[str]]:
    """The tolerance for a run whose reference rounding moves by `gap`, and a note if it grew."""
    if not MARGIN * gap > tolerance:
        return tolerance, []
    said = f"Rounding alone moves this spec's reference by {gap:.1e}"
    if not gap <= MOST:
        return tolerance, [f"{said}, which is too much to judge by. Check it in float64."]
    return MARGIN * gap, [f"{said}, so the tolerance is {MARGIN} times that."]


def past_warmup(spec: Spec, steps: int, per_step: Mapping[str, int]) -> tuple[Spec, list[str]]:
    """Shifts a long warm-up to end after a quarter of the steps, so that the check learns.

    Returns the spec, and a note if it was shifted.
    """
    rate = spec.lr
    if not isinstance(rate, Schedule):
        return spec, []
    counts = steps * per_step[rate.unit] if rate.unit in per_step else steps // spec.accumulate
    length = _warmup_length(rate)
    if length < counts or not length:
        return spec, []
    start = length - counts // 4
    note = (
        f"The rate's schedule starts at {start} {rate.unit}, to get past its warm-up of {length}."
    )
    return outgoing.changed(spec, lr=replace(rate, offset=rate.offset + start)), [note]


def _warmup_length(rate: Schedule) -> int:
    """The length of the rate's warm-up. Libraries write one as the first part of a sequence."""
    first = rate.boundaries[0] if isinstance(rate, Sequence) and rate.boundaries else 0
    length = max((rate.warmup_steps or first) - rate.offset, 0)
    return length if curves.value_at(rate, 0) < curves.value_at(rate, length) else 0
