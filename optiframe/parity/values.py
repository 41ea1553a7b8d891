"""Compares two networks' arrays, whose axes may be in different orders."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.backend.observing import Value

_MOST_AXES = 6


class Match(NamedTuple):
    gap: float
    first: Value
    second: Value
    """In the layout of the first."""

    @property
    def gradient_gap(self) -> float | None:
        """None unless both gradients were seen."""
        if self.first.gradient is None or self.second.gradient is None:
            return None
        return gap(self.first.gradient, self.second.gradient)


def gap(first: np.ndarray, second: np.ndarray) -> float:
    """Their distance over the larger one's length. Equal infinities, as in a mask, do not count."""
    a, b = np.asarray(first, float), np.asarray(second, float)
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not is_finite.all():
        if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
            return math.inf
        a, b = a[is_finite], b[is_finite]
    distance = np.linalg.norm(a - b)
    return float(distance and distance / max(np.linalg.norm(a), np.linalg.norm(b)))


def changed(value: Value, function: Callable[[np.ndarray], np.ndarray]) -> Value:
    gradient = None if value.gradient is None else function(value.gradient)
    return Value(function(value.array), gradient)


def _layouts(value: Value, shape: tuple[int, ...]) -> Iterator[Value]:
    """With its axes in each order that gives the shape, or with some of them split or joined."""
    own, wanted = ([n for n in x if n != 1] for x in (value.array.shape, shape))
    if sorted(own) == sorted(wanted) and len(own) <= _MOST_AXES:
        for axes in itertools.permutations(range(len(own))):
            if [own[axis] for axis in axes] == wanted:
                yield changed(value, lambda x: x.reshape(own).transpose(axes).reshape(shape))  # noqa: B023
    elif math.prod(own) == math.prod(wanted):
        shared = min(len(own), len(wanted)) - 1
        has_heads = own[:shared] == wanted[:shared]  # The last axis is split on one side.
        if has_heads or own[-1:] == wanted[-1:]:
            yield changed(value, lambda x: x.reshape(shape))


def _match(first: Value, second: Value) -> Match:
    """Elements that neither loss depends on, such as padding's, may hold anything."""
    a, b = first.array, second.array
    if first.gradient is not None and second.gradient is not None:
        counts = (first.gradient != 0) | (second.gradient != 0)
        if first.gradient.any() and second.gradient.any():
            a, b = a[counts], b[counts]
    return Match(gap(a, b), first, second)


def matches(firsts: Sequence[Value], seconds: Sequence[Value]) -> list[Match]:
    """Each array with its nearest counterpart. One side may pass or return more of them."""
    options = [
        (_match(first, turned), i, j)
        for (i, first), (j, second) in itertools.product(enumerate(firsts), enumerate(seconds))
        if bool not in (first.array.dtype, second.array.dtype)
        for turned in _layouts(second, first.array.shape)
    ]
    found: dict[tuple[int, int], Match] = {}
    for match, i, j in sorted(options, key=lambda option: option[0].gap):
        if not any(i == x or j == y for x, y in found):
            found[i, j] = match
    return [found[key] for key in sorted(found)]


def widest(found: Sequence[Match]) -> float:
    """Infinite if no shapes correspond."""
    return max((match.gap for match in found), default=math.inf)
