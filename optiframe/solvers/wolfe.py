"""A step length that meets the strong Wolfe conditions.

Nocedal and Wright 2006, "Numerical Optimization", algorithms 3.5 and 3.6, with the constants and
safeguards of torch's LBFGS, so that the two take the same steps.
"""

import dataclasses
import math
from typing import NamedTuple

from optiframe.solvers.base import Gradient, NotFinite, Problem, Vector, dot

_DECREASE, _FLATNESS = 1e-4, 0.9
_NARROWEST = 1e-9


class Point(NamedTuple):
    length: float
    loss: float
    gradient: Vector
    slope: float = 0.0


@dataclasses.dataclass
class Line:
    problem: Problem
    gradient: Gradient
    start: Vector
    direction: Vector
    reach: float
    """The direction's largest element."""
    evaluations: int = 0

    def at(self, length: float) -> Point:
        self.evaluations += 1
        try:
            loss, g = self.gradient(self.start + length * self.direction)
        except NotFinite:  # Too high, so the search goes back.
            return Point(length, math.inf, None)
        return Point(length, loss, g, dot(self.problem, g, self.direction))


def search(line: Line, origin: Point, length: float, budget: int) -> Point:
    """Lengthen the step until two points enclose an answer, in at most 1 + `budget` trials."""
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


def _narrow(line: Line, origin: Point, a: Point, b: Point, budget: int) -> Point:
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


def _is_too_high(origin: Point, point: Point) -> bool:
    return point.loss > origin.loss + _DECREASE * point.length * origin.slope


def _is_flat(origin: Point, point: Point) -> bool:
    return abs(point.slope) <= -_FLATNESS * origin.slope


def _lowest_of_cubic(a: Point, b: Point, least: float, most: float) -> float:
    """Of the cubic with both points' losses and slopes (equation 3.59); else the range's middle."""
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
