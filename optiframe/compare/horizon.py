"""How far two sides are followed, and which steps are looked at on the way."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.base.traced import holds
from optiframe.compare.settings import flat
from optiframe.compare.sides import Label
from optiframe.schedules import UNITS, Clock, Function, Schedule, Value
from optiframe.schedules.composite import Composite
from optiframe.schedules.composite import Sequence as InTurn
from optiframe.schedules.curves import Piecewise, Spanning
from optiframe.schedules.cycles import Cyclic
from optiframe.spec import Spec

LEAST = 10_000
"""A side that cannot be read makes at least this many steps, without skipping any."""
_EXPLORED, _EXPLORED_SLOWLY = 10**7, 10**5
"""If no schedule tells the run's length, sides that can skip are sampled up to this step."""
_FAR = 10**9
_PERIODS = 3
_FALLEN = 0.01
_NO_COUNTS = ("max_skips", "accumulate", "gradient_noise.seed", "max_precondition_dim")


@dataclasses.dataclass(frozen=True)
class Course:
    """The steps that a verdict covers. All counts are in steps, and an update may take several."""

    required: int
    """The number of steps that the verdict must cover."""
    explored: int
    """The number of steps that the verdict covers if the sides can skip ahead."""
    is_endless: bool
    """Whether both sides are specs without code, so nothing new happens after `explored`."""
    landmarks: frozenset[int]
    """The counts at which something begins or ends on either side."""
    block: int
    """Steps are made and skipped in blocks of this size, so that periods keep their phase."""
    per_update: int
    """The number of steps that an update takes."""
    note: str = ""
    """Why the run ends early, if it does."""

    def samples(self, number: int) -> list[int]:
        """The first steps, those around the landmarks, and about `number` spread over the rest."""
        last = (self.explored - 1) // self.block
        around = (x // self.block + shift for x in self.landmarks for shift in (-2, -1, 0, 1))
        number = max(number // self.block, 30)
        first = range(max(number // 8, 3))
        blocks = {*first, *spread(last, number), *around, last - 1, last}
        return self.steps_of(blocks)

    def steps_of(self, blocks: Iterable[int]) -> list[int]:
        steps = (x * self.block + i for x in sorted({*blocks}) for i in range(self.block))
        return [step for step in steps if 0 <= step < self.explored]


def spread(last: int, number: int) -> list[int]:
    """Counts up to `last`, some evenly spaced and some ever further apart."""
    counts = (np.geomspace(1, max(last, 1), 2 * number // 3), np.linspace(0, last, number // 3))
    return sorted({min(int(x), last) for x in np.concatenate(counts)})


def first_where(is_so: Callable[[int], bool], start: int, stop: int) -> int:
    """The first count at which `is_so` holds, found by samples and bisection; else `stop`."""
    if stop <= start:
        return stop
    low = start - 1
    for high in (start + x for x in spread(stop - start - 1, 300)):
        if is_so(high):
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if is_so(middle) else (middle, high)
            return high
        low = high
    return stop


def paces(labels: Sequence[Label]) -> dict[str, int]:
    """How far each unit moves in a step. The paces differ, so that epochs do not pass for steps."""
    used = {x.unit for label in labels for x in _schedules(label.reading)}
    used |= {"updates" for label in labels if not label.is_whole}
    in_order = enumerate((unit for unit in UNITS if unit in used), 1)
    return {unit: pace for pace, unit in in_order if unit != "updates"}


def planned(labels: Sequence[Label], per_update: int, horizon: int | None) -> Course:
    """The course for two sides. `horizon` is the user's argument to `compare`."""
    specs, pace_of = [x.reading for x in labels if x.reading], paces(labels)

    def in_steps(count: int, unit: str) -> int:
        return count * per_update if unit == "updates" else -(-count // pace_of[unit])

    marks = [
        {in_steps(n, x.unit) for x in _schedules(label.reading) for n in _marks(x, 0)}
        for label in labels
    ]
    known = {*itertools.chain(*marks), *(n * per_update for x in specs for n in _counts(x))}
    required = max(LEAST * per_update, max(known, default=0) + per_update)
    is_endless = all(x.is_whole and not has_code(x.reading) for x in labels)
    if is_endless:
        required = explored = max(_FAR, 4 * required)
    elif any(_tells_the_length(x) for spec in specs for x in _schedules(spec)):
        explored = required
    else:
        is_slow = any(x.skips_slowly and not x.is_whole for x in labels)
        explored = max(required, (_EXPLORED_SLOWLY if is_slow else _EXPLORED) * per_update)
    if horizon is not None:
        required, explored, is_endless = horizon, horizon, False
    note = ""
    for name, label in zip("ab", labels, strict=True):
        valid = _end_of_code(label.reading, explored // per_update)
        if name == "b" and not _has_fallen(label.reading, valid - 1):
            valid = explored  # A port that fails in mid-run does not tell where the run ends.
        end = min(valid * per_update, label.length)
        if end < explored - per_update and (name == "a" or end >= max(marks[0], default=0)):
            explored, required, is_endless = int(end), min(required, int(end)), False
            note = f"{name}'s schedule has no valid value after step {end:,}, so the run ends there"
    for spec in specs:
        known |= {n * per_update for n in _jumps(spec, explored // per_update)}
        known |= {n * per_update for n in _counts(spec, kind=float)}
    periods = [x.lookahead.period for x in specs if x.lookahead and x.lookahead.period <= 50]
    periods += [x.moving_average.every for x in specs if x.moving_average]
    block = per_update * min(math.lcm(*periods), max(periods, default=1), 100)
    return Course(required, explored, is_endless, frozenset(known), block, per_update, note)


def has_code(spec: Spec | None) -> bool:
    return any(holds(x, Function) for x in _schedules(spec))


def _schedules(spec: Spec | None) -> list[Schedule]:
    return [schedule for _, schedule in spec.schedules()] if spec else []


def _marks(value: Value, start: int) -> Iterator[int]:
    """The counts at which a schedule's parts and first periods end, if it begins at `start`."""
    if not isinstance(value, Schedule):
        return
    zero = start - value.offset
    begin = zero + value.warmup_steps
    yield begin
    if isinstance(value, Spanning):
        yield from (zero + value.steps, zero + value.steps - getattr(value, "decay_steps", 0))
    if isinstance(value, Piecewise):
        yield from (zero + boundary for boundary in value.boundaries)
    period = getattr(value, "period", 0)
    if isinstance(value, Cyclic):
        period = value.step_size_up + (value.step_size_down or value.step_size_up)
    lengths = (period * getattr(value, "period_factor", 1) ** i for i in range(_PERIODS))
    yield from (begin + round(x) for x in itertools.accumulate(lengths))
    if isinstance(value, Composite):
        starts = (0, *value.boundaries) if isinstance(value, InTurn) else (0,) * len(value.of)
        for part, within in zip(value.of, starts, strict=True):
            yield from (begin + within, *_marks(part, begin + within))


def _counts(spec: Spec, kind: type[float] = int) -> Iterator[int]:
    """The settings that may be counts, such as a period. ASGD's `t0` is a float."""
    for key, value in flat(spec).items():
        if type(value) is kind and 1 < value <= _FAR and key not in _NO_COUNTS:
            yield int(value)


def _tells_the_length(schedule: Schedule) -> bool:
    """Whether the schedule falls to an end. No run goes past that, and libraries differ there."""
    if not holds(schedule, Spanning) or holds(schedule, Function):
        return False
    return bool(schedule.at(NUMPY, Clock(max(_marks(schedule, 0)))) < 0.999 * schedule.nominal)


def valid_value(schedule: Schedule, count: int) -> float | None:
    """The value, or None once the run has ended, which shows as a failure or a negative value."""
    try:
        value = float(schedule.at(NUMPY, Clock(count)))
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
        return None
    return max(value, 0.0) if value >= -1e-12 * schedule.nominal else None


def _end_of_code(spec: Spec | None, until: int) -> int:
    """The first count at which one of the spec's functions has no valid value."""
    coded = [x for x in _schedules(spec) if holds(x, Function)]
    return first_where(lambda n: any(valid_value(x, n) is None for x in coded), 0, until)


def _has_fallen(spec: Spec | None, count: int) -> bool:
    """Whether a function is near 0 at `count`, relative to its earlier values."""
    for schedule in _schedules(spec):
        if holds(schedule, Function) and count > 0:
            values = [schedule.at(NUMPY, Clock(n)) for n in (*spread(count, 30), count)]
            if values[-1] < _FALLEN * max(values):
                return True
    return False


def _jumps(spec: Spec, until: int) -> Iterator[int]:
    """The first counts at which a function leaves a value that it has held."""
    for schedule in (x for x in _schedules(spec) if holds(x, Function)):
        value = functools.cache(lambda n, x=schedule: x.at(NUMPY, Clock(n)))
        counts = spread(_end_of_code(spec, until) - 1, 300)
        for low, high in itertools.pairwise(counts):
            if high > low + 1 and value(low) == value(low + 1) != value(high):
                yield first_where(lambda n, x=value, at=low: x(n) != x(at), low, high)  # type: ignore[misc]
