"""A short check starts near the end of a long warm-up, where the rate is large enough to learn."""

from collections.abc import Mapping

from msgspec.structs import replace

from optiframe.dialects import curves, outgoing
from optiframe.schedules import Schedule
from optiframe.schedules.composite import Sequence
from optiframe.spec import Spec


def skipped(spec: Spec, steps: int, per_step: Mapping[str, int]) -> tuple[Spec, list[str]]:
    """The spec, with a warm-up that ends after a quarter of the steps, and a note if it moved."""
    rate = spec.lr
    if not isinstance(rate, Schedule):
        return spec, []
    counts = steps * per_step[rate.unit] if rate.unit in per_step else steps // spec.accumulate
    length = _length(rate)
    if length < counts or not length:
        return spec, []
    start = length - counts // 4
    note = (
        f"The rate's schedule starts at {start} {rate.unit}, to get past its warm-up of {length}."
    )
    return outgoing.changed(spec, lr=replace(rate, offset=rate.offset + start)), [note]


def _length(rate: Schedule) -> int:
    """Libraries write a warm-up as the first part of a sequence."""
    first = rate.boundaries[0] if isinstance(rate, Sequence) and rate.boundaries else 0
    length = max((rate.warmup_steps or first) - rate.offset, 0)
    return length if curves.value_at(rate, 0) < curves.value_at(rate, length) else 0
