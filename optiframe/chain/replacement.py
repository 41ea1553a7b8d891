"""Telling weights that were replaced between two updates from weights that were only edited.

Slow weights, a schedule-free iterate and their like move the weight. After a load or a new draw
they must start again from it, and after a clamp or a projection they must go on. So a parameter
with such slots keeps a `SAMPLE`: a few of its elements as the last update found them, the same
elements as it left them, and the precision that they were stored in. A projection lands within
about one step of both, and a load does not.

The sample is state, so a run that loads its weights and its optimizer, in either order, sees no
change. A sample of zeros has not been taken yet.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optiframe.base.halves import half_of
from optiframe.base.ops import Array, Ops
from optiframe.chain.plan import REMAINDER, SAMPLE, SAMPLE_SIZE, Cohort
from optiframe.params import ParamInfo
from optiframe.rules import Slots

BEFORE, LEFT = slice(0, SAMPLE_SIZE), slice(SAMPLE_SIZE, 2 * SAMPLE_SIZE)
PRECISION = 2 * SAMPLE_SIZE
"""The parts of a sample, along its last axis."""

_REACH = 2.0
"""In steps. A projection onto a convex set stays within one, and the rest allows for sampling."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def canonical_positions(size: int) -> np.ndarray:
    """Spread by the golden ratio, so that they favour no row and no column."""
    numbers = np.arange(SAMPLE_SIZE)
    if size <= SAMPLE_SIZE:
        return numbers % size
    return ((numbers + 0.5) * _GOLDEN % 1 * size).astype(np.int64)


def positions(info: ParamInfo) -> np.ndarray:
    """In the flattened parameter. They are the same elements in every framework's layout."""
    return _positions(info.shape, info.axes)


@functools.lru_cache(1024)
def _positions(shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    canonical = canonical_positions(math.prod(shape))
    if axes == tuple(range(len(shape))):
        return canonical
    turned = np.unravel_index(canonical, [shape[axis] for axis in axes])
    return np.asarray(np.ravel_multi_index([turned[axes.index(x)] for x in sorted(axes)], shape))


def elements(xp: Ops, info: ParamInfo, param: Array) -> Array:
    """The sampled elements, in at least float32. An ensemble's axis stays in front."""
    return xp.widen(xp.elements(xp.detached(param), info.shape, positions(info)))


def precision(dtype: Any) -> float:
    """How far rounding may move a weight, as a share of its size."""
    half = half_of(dtype)
    return half.epsilon if half else 2.0**-22


def taken(xp: Ops, before: Array, left: Array, dtype: Any) -> Array:
    """The sample of a parameter of this dtype, from its `elements` around an update."""
    last = xp.full(None, precision(dtype), left[..., :1])
    return xp.concatenate([before, left, last], -1)


def is_far(
    xp: Ops, now: Array, before: Array, left: Array, rounding: Array, norm: Callable[[Array], Array]
) -> Array:
    """Whether the elements are further from the last update than an edit would take them.

    Apart from `norm` this is element-wise, so that a kernel can be written from it.
    """
    now, before, left = (xp.where(xp.abs(x) < math.inf, x, 0.0) for x in (now, before, left))
    reach = _REACH * norm(left - before) + rounding * norm(left)
    return xp.maximum(norm(now - left), norm(now - before)) > reach


def is_replaced(xp: Ops, sample: Array, now: Array, rounding: Array) -> Array:
    """From a parameter's sample, its `elements` now and their `precision`. Leading axes stay."""

    def norm(x: Array) -> Array:
        return xp.sqrt(xp.sum(x * x, -1))

    sample = xp.cast(sample, now)
    saved = sample[..., PRECISION:]
    far = is_far(xp, now, sample[..., BEFORE], sample[..., LEFT], xp.maximum(saved, rounding), norm)
    return xp.both(saved > 0, far)[..., 0]


def was_replaced(xp: Ops, info: ParamInfo, param: Array, slots: Slots) -> Array:
    """`is_replaced` between steps. It is a Python bool wherever that is certain."""
    if SAMPLE not in slots:
        return False
    flags = is_replaced(xp, slots[SAMPLE], elements(xp, info, param), precision(param.dtype))
    readable = xp.readable(flags)
    if readable is not None and readable.all() == readable.any():
        return bool(readable.all())
    return flags


def restarted(xp: Ops, cohort: Cohort, param: Array, slots: Slots) -> Slots:
    """The slots that move the weight, as they start again from `param`."""
    wide = xp.widen(param)
    new = dict.fromkeys(cohort.moving_copies, wide) | cohort.rule.after_replacement(xp, wide, slots)
    if cohort.compensated:
        new[REMAINDER] = xp.full(None, 0, slots[REMAINDER])
    return new


def restarted_where(xp: Ops, cohort: Cohort, param: Array, slots: Slots, flags: Array) -> Slots:
    """`restarted` where the flag is set, which may differ between an ensemble's members."""
    if flags is False:
        return {}
    new = restarted(xp, cohort, param, slots).items()
    return {name: xp.select(flags, value, slots[name]) for name, value in new}
