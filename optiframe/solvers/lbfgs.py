"""Limited-memory BFGS."""

import dataclasses
import functools
import math
from typing import ClassVar, Literal, NamedTuple

from optiframe.base import interrupts
from optiframe.base.fields import NonNegative, Period
from optiframe.base.ops import known
from optiframe.errors import SpecError
from optiframe.rules import Slot, register_rule
from optiframe.solvers.base import (
    Gradient,
    LossRule,
    NotFinite,
    Problem,
    Proposal,
    Vector,
    dot,
)

_LEAST_CURVATURE = 1e-10
_DECREASE, _FLATNESS = 1e-4, 0.9
"""The constants c1 and c2 of the Wolfe conditions."""
_NARROWEST = 1e-9
_LONG = 2**15


def usual_max_eval(max_iter: int) -> int:
    """What torch fills in for a `max_eval` of None."""
    return max_iter * 5 // 4


class _Point(NamedTuple):
    length: float
    loss: float
    gradient: Vector
    slope: float = 0.0


class _Pair(NamedTuple):
    step: Vector
    change: Vector
    """The gradient's change over the step."""
    curvature: float
    """The inner product of `step` and `change`."""
    row: int | None = None
    """Its position in the stored history, or None if it is new."""


class _Memory:
    """The history, read from the slots alone, so that a loaded run goes on bit for bit.

    New pairs stay apart until `write`, since the update may fail.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        self._problem, self._size, self._history = problem, size, problem.history()
        self._spares, stored = self._history.spares, enumerate(self._history.read())
        pairs = (_Pair(*pair, dot(problem, *pair), row) for row, pair in stored)
        self._pairs = [pair for pair in pairs if pair.curvature > _LEAST_CURVATURE]
        self.step, self.gradient = map(problem.read_slot, ("last_step", "last_gradient"))
        self.is_new = _is_within(problem, self.gradient, 0.0)

    def _add(self, pair: _Pair) -> None:
        if len(self._pairs) == self._size and (oldest := self._pairs.pop(0)).row is None:
            self._spares += oldest[:2]
        self._pairs.append(pair)

    def _difference(self, a: Vector, b: Vector, scale: float = 1.0) -> Vector:
        """a - scale b, in a spare vector if there is one."""
        spare = self._spares.pop() if self._spares else None
        return self._problem.xp.add_scaled_into(spare, a, b, -scale)

    def direction(self, g: Vector) -> Vector:
        """Learn from the last step, and multiply -g by the inverse Hessian."""
        problem, change = self._problem, self._difference(g, self.gradient)
        if (curvature := dot(problem, change, self.step)) > _LEAST_CURVATURE:
            self._add(_Pair(self.step, change, curvature))
        self.gradient, self.is_new = g, False
        q, shares = self._difference(g, g, 2.0), []  # This is exactly -g.
        for pair in reversed(self._pairs):
            shares.append(dot(problem, pair.step, q) / pair.curvature)
            q = problem.xp.add_scaled_into(q, q, pair.change, -shares[-1])
        if self._pairs:
            latest = self._pairs[-1]
            q *= latest.curvature / dot(problem, latest.change, latest.change)
        for pair in self._pairs:
            rest = shares.pop() - dot(problem, pair.change, q) / pair.curvature
            q = problem.xp.add_scaled_into(q, q, pair.step, rest)
        return q

    @interrupts.deferred()
    def write(self, proposed: Vector) -> None:
        """Store the history. The last step includes how far the chain deviated from `proposed`."""
        problem, new = self._problem, [pair[:2] for pair in self._pairs if pair.row is None]
        self._history.write([pair.row for pair in self._pairs if pair.row is not None], new)
        self._spares += [vector for pair in new for vector in pair]
        if not self.is_new:
            step = problem.weights()
            step -= proposed
            step += self.step
            problem.write_slot("last_step", step)
            problem.write_slot("last_gradient", self.gradient)


@register_rule("lbfgs")
class LBFGS(LossRule, frozen=True):
    """Up to `max_iter` times in an update: p -= lr H g, with H from the last `history_size` steps.

    The run's first step is at most lr g / |g|_1. `line_search_fn` starts from that length. An
    update ends after `max_eval` losses, by default 5/4 of `max_iter`, or when no element of g is
    above `tolerance_grad`, or when the step or the loss changes by less than `tolerance_change`.
    Nocedal and Wright 2006, "Numerical Optimization", algorithms 7.4 and 7.5; as torch has them.
    """

    default_lr: ClassVar = 1.0
    canonical: ClassVar = True

    max_iter: Period = 20
    max_eval: Period | None = None
    tolerance_grad: NonNegative = 1e-7
    tolerance_change: NonNegative = 1e-9
    history_size: Period = 100
    line_search_fn: Literal["strong_wolfe"] | None = None

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        history = dict.fromkeys(
            ("steps", "gradient_changes"), Slot(shape=(self.history_size, *shape), kind="exact")
        )
        return history | dict.fromkeys(("last_step", "last_gradient"), Slot(kind="exact"))

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> None:
        return None

    def propose(self, problem: Problem, gradient: Gradient, lr: float) -> Proposal:
        def finite_gradient(x: Vector | None) -> tuple[float, Vector]:
            value, g = gradient(x)
            if not (known(value) and known(square := dot(problem, g, g))):
                raise SpecError(
                    "lbfgs decides in Python how long to go on, so it cannot be traced."
                )
            if not (math.isfinite(value) and math.isfinite(square)):
                raise NotFinite
            return value, g

        try:
            loss, g = finite_gradient(None)
            memory = _Memory(problem, self.history_size)
            end = self._iterate(problem, finite_gradient, lr, memory, _Point(0.0, loss, g))
        except NotFinite:
            return Proposal(math.nan, 0.0 * problem.weights())
        start = problem.weights()
        move = problem.xp.add_scaled_into(start, end, start, -1.0)
        return Proposal(loss, move, remember=lambda: memory.write(end))

    def _iterate(
        self, problem: Problem, gradient: Gradient, lr: float, memory: _Memory, here: _Point
    ) -> Vector:
        xp, left = problem.xp, (self.max_eval or usual_max_eval(self.max_iter)) - 1
        x, trial = problem.weights(), None
        for iteration in range(1, self.max_iter + 1):
            g, loss = here.gradient, here.loss
            if _is_within(problem, g, self.tolerance_grad):
                break
            length = lr * min(1.0, 1 / problem.number(xp.sum(xp.abs(g)))) if memory.is_new else lr
            direction = memory.direction(g)
            if (slope := dot(problem, g, direction)) > -self.tolerance_change:
                memory.step = length * direction
                break
            if self.line_search_fn:
                line = _Line(problem, gradient, x, direction, trial)
                here = _wolfe_search(line, _Point(0.0, loss, g, slope), length, left)
                length, left, trial = here.length, left - line.evaluations, line.trial
            x = xp.add_scaled_into(x, x, direction, length)
            direction *= length
            memory.step = direction
            if iteration == self.max_iter:
                break
            if not self.line_search_fn:
                here, left = _Point(length, *gradient(x)), left - 1
            is_still = _is_within(problem, memory.step, self.tolerance_change)
            if left <= 0 or is_still or abs(here.loss - loss) < self.tolerance_change:
                break
        return x


def _largest(problem: Problem, x: Vector) -> float:
    return float(problem.number(problem.xp.max(problem.xp.abs(x))))


def _is_within(problem: Problem, x: Vector, limit: float) -> bool:
    """Whether no element is larger than `limit`. In a long vector, a few mostly settle it."""
    size = x.shape[0]
    if size > _LONG and _largest(problem, x[:: size // 128]) > limit:
        return False
    return _largest(problem, x) <= limit


@dataclasses.dataclass
class _Line:
    problem: Problem
    gradient: Gradient
    start: Vector
    direction: Vector
    trial: Vector | None
    """The last weights that were tried. The next take their memory."""
    evaluations: int = 0

    @functools.cached_property
    def reach(self) -> float:
        return _largest(self.problem, self.direction)

    def at(self, length: float) -> _Point:
        self.evaluations += 1
        self.trial = self.problem.xp.add_scaled_into(self.trial, self.start, self.direction, length)
        try:
            loss, g = self.gradient(self.trial)
        except NotFinite:  # An infinite loss makes the search go back.
            return _Point(length, math.inf, None)
        return _Point(length, loss, g, dot(self.problem, g, self.direction))


def _wolfe_search(line: _Line, origin: _Point, length: float, budget: int) -> _Point:
    """A step that meets the strong Wolfe conditions, found in at most 1 + `budget` trials.

    Nocedal and Wright 2006, algorithms 3.5 and 3.6, with the constants and safeguards of torch's
    LBFGS, so that the two take the same steps.
    """
    before, point = origin, line.at(length)
    while line.evaluations <= budget:
        if _is_too_high(origin, point) or (line.evaluations > 2 and point.loss >= before.loss):
            return _narrow(line, origin, before, point, budget)
        if _is_flat(origin, point):
            return point
        if point.slope >= 0:
            return _narrow(line, origin, before, point, budget)
        least = point.length + 0.01 * (point.length - before.length)
        before, point = point, line.at(_lowest_of_cubic(before, point, least, 10 * point.length))
    return origin if origin.loss <= point.loss else point


def _narrow(line: _Line, origin: _Point, a: _Point, b: _Point, budget: int) -> _Point:
    low, high = (a, b) if a.loss <= b.loss else (b, a)
    was_near_end = False
    while line.evaluations <= budget:
        left, right = sorted((low.length, high.length))
        if (right - left) * line.reach < _NARROWEST:
            break
        length, margin = _lowest_of_cubic(low, high, left, right), 0.1 * (right - left)
        is_near_end = min(right - length, length - left) < margin
        if is_near_end and (was_near_end or length in (left, right)):
            length = right - margin if right - length < length - left else left + margin
            is_near_end = False
        was_near_end, point = is_near_end, line.at(length)
        if _is_too_high(origin, point) or point.loss >= low.loss:
            low, high = (low, point) if low.loss <= point.loss else (point, low)
        elif _is_flat(origin, point):
            return point
        else:
            has_passed = point.slope * (high.length - low.length) >= 0
            low, high = point, low if has_passed else high
    return low


def _is_too_high(origin: _Point, point: _Point) -> bool:
    return point.loss > origin.loss + _DECREASE * point.length * origin.slope


def _is_flat(origin: _Point, point: _Point) -> bool:
    return abs(point.slope) <= -_FLATNESS * origin.slope


def _lowest_of_cubic(a: _Point, b: _Point, least: float, most: float) -> float:
    """The minimum of the cubic through both points (equation 3.59), or else the range's middle."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.length - a.length)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        back = (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        back = math.nan
    if math.isnan(back):
        return (least + most) / 2
    return min(max(b.length - (b.length - a.length) * back, least), most)
