"""Limited-memory BFGS."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from optiframe.base import interrupts
from optiframe.base.fields import NonNegative, Period
from optiframe.base.ops import Array, Ops, known, to_numpy
from optiframe.errors import SpecError
from optiframe.rules import Slot, register_rule
from optiframe.solvers.base import (
    Gradient,
    LossRule,
    NotFinite,
    Problem,
    Proposal,
    Ring,
    Vector,
    dot,
)

_LEAST_CURVATURE = 1e-10
_DECREASE, _FLATNESS = 1e-4, 0.9
"""The constants c1 and c2 of the Wolfe conditions."""
_NARROWEST = 1e-9
_LONG = 2**15
_BAND = 128
"""The greatest width of `Ring.products`, which would otherwise grow with the history's square."""


def usual_max_eval(max_iter: int) -> int:
    """What torch fills in for a `max_eval` of None."""
    return max_iter * 5 // 4


class _Point(NamedTuple):
    length: float
    loss: float
    gradient: Vector
    slope: float = 0.0


class _Pair(NamedTuple):
    """One step of the history. `back` and `forth` are the two loops, and may overwrite `q`."""

    step: Vector
    change: Vector
    """The gradient's change over the step."""
    curvature: float
    """The inner product of `step` and `change`."""

    def back(self, problem: Problem, q: Vector) -> tuple[Vector, float]:
        share = dot(problem, self.step, q) / self.curvature
        return problem.xp.add_scaled_into(q, q, self.change, -share), share

    def forth(self, problem: Problem, q: Vector, share: float) -> Vector:
        rest = share - dot(problem, self.change, q) / self.curvature
        return problem.xp.add_scaled_into(q, q, self.step, rest)

    def scale(self, problem: Problem) -> float:
        return float(self.curvature / dot(problem, self.change, self.change))


class _Run(NamedTuple):
    """Pairs in successive rows of the slots, for which a loop is two products with a matrix.

    The rows are in pieces, as in a `Ring`.
    """

    steps: Sequence[Array]
    changes: Sequence[Array]
    products: np.ndarray
    """At [j, i], for i <= j, the inner product of change j and step i. These tell what each pair
    would have done to the inner products that follow it in the loop."""

    def without_first(self) -> "_Run":
        steps, changes = ([x[1:] for x in each] for each in (self.steps, self.changes))
        return _Run(steps, changes, self.products[1:, 1:])

    def back(self, problem: Problem, q: Vector) -> tuple[Vector, np.ndarray]:
        pieces, shares = self._pieces(q), np.zeros(len(self.products))
        along = _inner_products(problem.xp, self.steps, pieces)
        for at in reversed(_curved(self.products)):
            column = self.products[:, at]
            shares[at] = (along[at] - column.dot(shares)) / column[at]
        _add_rows(problem.xp, pieces, -shares, self.changes)
        return q, shares

    def forth(self, problem: Problem, q: Vector, shares: np.ndarray) -> Vector:
        pieces, rests = self._pieces(q), np.zeros(len(self.products))
        along = _inner_products(problem.xp, self.changes, pieces)
        for at in _curved(self.products):
            row = self.products[at]
            rests[at] = shares[at] - (along[at] + row.dot(rests)) / row[at]
        _add_rows(problem.xp, pieces, rests, self.steps)
        return q

    def scale(self, problem: Problem) -> float:
        at = _curved(self.products)[-1]
        square = sum(dot(problem, x[at], x[at]) for x in self.changes)
        return float(self.products[at, at] / square)

    def _pieces(self, q: Vector) -> list[Vector]:
        ends = itertools.accumulate((x.shape[1] for x in self.steps), initial=0)
        return [q[start:end] for start, end in itertools.pairwise(ends)]


def _curved(products: np.ndarray) -> list[int]:
    """The rows that count. The others are empty, or a reset has taken their curvature."""
    return [*np.flatnonzero(products.diagonal() > _LEAST_CURVATURE).tolist()]


def _inner_products(xp: Ops, rows: Sequence[Array], pieces: Sequence[Vector]) -> np.ndarray:
    shares = xp.stack([matrix @ x for matrix, x in zip(rows, pieces, strict=True)])
    return np.asarray(to_numpy(shares).sum(0, np.float64))


def _add_rows(xp: Ops, pieces: Sequence[Vector], factors: Array, rows: Sequence[Array]) -> None:
    factors = xp.convert(factors, pieces[0])
    for matrix, x in zip(rows, pieces, strict=True):
        xp.add_rows_to(x, factors, matrix)


def _pairs(ring: Ring) -> dict[int, _Pair | _Run]:
    curvatures = (float(row[at % _BAND]) for at, row in enumerate(ring.products))
    return {
        at: _Pair(ring.steps[0][at], ring.changes[0][at], curvature)
        for at, curvature in enumerate(curvatures)
        if curvature > _LEAST_CURVATURE
    }


def _runs(ring: Ring) -> dict[int, _Pair | _Run]:
    """By their first rows. A run ends with its band, and at the latest pair."""
    runs: dict[int, _Pair | _Run] = {}
    count = len(ring.products)
    bounds = {*range(0, count, _BAND), min(ring.next_row, count), count}
    for start, end in itertools.pairwise(sorted(bounds)):
        steps, changes = ([x[start:end] for x in each] for each in (ring.steps, ring.changes))
        products = ring.products[start:end, start % _BAND :][:, : end - start]
        if _curved(products):
            runs[start] = _Run(steps, changes, products)
    return runs


class _Memory:
    """The history, read from the slots alone, so that a loaded run goes on bit for bit.

    New pairs stay apart until `write`, since the update may fail.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        self._problem, self._size, self._history = problem, size, problem.history()
        ring = self._history.read()
        self._next, self._spares = ring.next_row, self._history.spares
        parts = _runs(ring) if self._history.has_views else _pairs(ring)
        self._stored = sorted(parts.items(), key=lambda part: (part[0] - self._next) % size)
        """From the oldest on, each with its first row."""
        self._new: list[_Pair] = []
        self.step, self.gradient = map(problem.read_slot, ("last_step", "last_gradient"))
        self.is_new = _is_within(problem, self.gradient, 0.0)

    def _add(self, pair: _Pair) -> None:
        row = (self._next + len(self._new)) % self._size
        if self._stored and self._stored[0][0] == row:
            _, oldest = self._stored.pop(0)
            if isinstance(oldest, _Run) and _curved(oldest.products[1:, 1:]):
                self._stored.insert(0, (row + 1, oldest.without_first()))
        if len(self._new) == self._size:
            self._spares += self._new.pop(0)[:2]
        self._new.append(pair)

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
        history: list[Any] = [*(part for _, part in self._stored), *self._new]
        q, shares = self._difference(g, g, 2.0), []  # This is exactly -g.
        for part in reversed(history):
            q, share = part.back(problem, q)
            shares.append(share)
        if history:
            q *= history[-1].scale(problem)
        for part in history:
            q = part.forth(problem, q, shares.pop())
        return q

    @interrupts.deferred()
    def write(self, proposed: Vector) -> None:
        """Store the history. The last step includes how far the chain deviated from `proposed`."""
        problem, new = self._problem, self._new
        if new:
            rows = [(self._next + at) % self._size for at in range(len(new))]
            steps, changes, _ = zip(*new, strict=True)
            self._history.write(rows, steps, changes)
            self._spares += [*steps, *changes]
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

    @property
    def band_width(self) -> int:
        return min(self.history_size, _BAND)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        size = self.history_size
        return {
            "steps": Slot(shape=(size, *shape)),
            "gradient_changes": Slot(shape=(size, *shape)),
            "last_step": Slot(),
            "last_gradient": Slot(),
            "products": Slot(shape=(size, self.band_width)),
            "next_row": Slot(shape=()),
        }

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
