"""How a call of the step moves the averages of a model's buffers. All of it can be traced."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.plan.plan import ORIGIN, STEP, Counters, Plan
from optiframe.schedules.clock import LIMB
from optiframe.stages.average import MovingAverage
from optiframe.stages.base import PREVIEW
from optiframe.state.buffer_storage import Named, is_real
from optiframe.state.progress import clock, updates_done
from optiframe.state.written import Written, in_force, scheduled

_DECAY = f"{MovingAverage.key}.decay"


class Moment(NamedTuple):
    """Where the run stands, before or after a call of the step."""

    counters: Counters
    counts: Array | None
    """For each buffer, the updates that its layer has had. None if the average reads no count."""

    @classmethod
    def of(
        cls,
        xp: Ops,
        plan: Plan,
        counters: Counters,
        tally: Callable[[str, int], Array],
        leaders: Sequence[int],
    ) -> "Moment":
        """`leaders` has, for each buffer, the parameter whose tallies stand for its layer's."""
        if not leaders:
            return cls(counters, None)
        name = ORIGIN if ORIGIN in plan.first_columns else STEP
        counts = xp.count(xp.stack([tally(name, index) for index in leaders]))
        return cls(counters, updates_done(xp, counters) - counts if name == ORIGIN else counts)


class Move(NamedTuple):
    """What one call does. In an ensemble, each of the arrays has an axis of members."""

    due: Array
    weight: Array
    overwrites: Array
    is_per_buffer: bool = False
    """Whether `due` and `weight` start with an axis of buffers."""

    @property
    def is_still(self) -> bool:
        """Whether it is certain that nothing changes."""
        return _is_never(self.due) and not self.may_overwrite

    @property
    def may_overwrite(self) -> bool:
        return not _is_never(self.overwrites)

    def of_buffer(self, position: int) -> "Move":
        if not self.is_per_buffer:
            return self
        return Move(self.due[position], self.weight[position], self.overwrites)


def _is_never(flags: Array) -> bool:
    return not flags.any() if isinstance(flags, (np.ndarray, np.bool_)) else known_zero(flags)


def move_between(xp: Ops, plan: Plan, before: Moment, after: Moment, written: Written) -> Move:
    counters = before.counters
    applies = (after.counters["step"] - counters["step"]) % LIMB > 0
    if PREVIEW in counters:  # A line search takes this update back.
        applies = xp.both(applies, counters[PREVIEW] < 1)
    if known_zero(applies):
        return Move(False, 0.0, False)
    average = _in_force(xp, plan, counters, written)
    done = of_run = updates_done(xp, counters)
    if before.counts is not None:  # The statistics of a layer without a gradient move too.
        done = xp.where(after.counts > before.counts, before.counts, of_run)
    due = xp.both(applies, average.is_due(done, of_run, 0))
    weight, overwrites = average.weight(xp, done), False
    if period := average.overwrite_every:
        overwrites = xp.both(applies, clock(xp, counters, "updates", period).low >= period - 1)
    if before.counts is None:
        return Move(due, weight, overwrites)
    return Move((done >= 0) & due, 0 * xp.real(done) + weight, overwrites, True)


def _in_force(xp: Ops, plan: Plan, counters: Counters, written: Written) -> MovingAverage:
    now = {}
    if any(setting.key == _DECAY for setting in plan.moving):
        now = {_DECAY: scheduled(xp, plan, counters)[_DECAY]}
    own = Written(*({key: x for key, x in each.items() if key == _DECAY} for each in written))
    average: MovingAverage = plan.blocks[MovingAverage.key].bound(in_force(xp, plan, now, own))
    return average


def moved(xp: Ops, move: Move, average: Array, buffer: Array) -> tuple[Array, Array]:
    """One buffer's new average, and the buffer itself after any overwriting."""
    due, weight, overwrites = (_beside(xp, x, average) for x in move[:3])
    new = buffer
    if is_real(buffer):
        new = xp.widen(buffer)
        mixed = MovingAverage.mixed(xp, average, new, weight)
        # A constant keeps its bits, and an average that is not finite would never recover.
        is_copied = (new == average) | xp.logical_not(xp.abs(average) < np.inf) | (weight >= 1)
        new = xp.where(is_copied, new, mixed)
    average = xp.where(due, new, average)
    if known_zero(overwrites):
        return average, buffer
    return average, xp.where(overwrites, xp.cast(average, buffer), buffer)


def all_moved(xp: Ops, move: Move, averages: Named, buffers: Named) -> tuple[Named, Named]:
    """`moved` for every buffer. `buffers` is in the order of the leaders."""
    pairs = {
        name: moved(xp, move.of_buffer(position), averages[name], buffer)
        for position, (name, buffer) in enumerate(buffers.items())
    }
    return {name: x for name, (x, _) in pairs.items()}, {name: x for name, (_, x) in pairs.items()}


def _beside(xp: Ops, value: Array, like: Array) -> Array:
    """A number or flag, which may differ between members, in a shape that broadcasts to `like`."""
    if isinstance(value, (np.ndarray, np.generic)):
        if value.min() == value.max():
            return value.flat[0].item()
        value = xp.constant(value, None if value.dtype == bool else xp.wide, like)
    if known(value) or not len(value.shape):
        return value
    return xp.reshape(value, (*value.shape, *[1] * (len(like.shape) - len(value.shape))))
