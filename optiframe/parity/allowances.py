"""What rounding alone does to the reference, by which a rule that amplifies it is judged."""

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
"""A backend rounds in more places than `jittered` does."""
MOST = 1e-3
"""Where rounding alone moves the reference by more, a check would prove little."""


def jittered(array: Any, dtype: str, random: np.random.Generator) -> np.ndarray:
    """In float64, with each element off by about one rounding of `dtype`."""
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
    """The spec, with a warm-up that ends after a quarter of the steps, and a note if it moved."""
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
    """Libraries write a warm-up as the first part of a sequence."""
    first = rate.boundaries[0] if isinstance(rate, Sequence) and rate.boundaries else 0
    length = max((rate.warmup_steps or first) - rate.offset, 0)
    return length if curves.value_at(rate, 0) < curves.value_at(rate, length) else 0
