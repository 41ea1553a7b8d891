"""Telling weights that were replaced between two updates from weights that were only edited.

Slots such as slow weights and a schedule-free iterate move the weight. After a load or a new draw
they must start again from the weight, and after a clamp or a projection they must go on. So a
parameter with such slots keeps a `SAMPLE` of a few elements: as the last update found them
(`BEFORE`), as it left them (`LEFT`) and as the update before left them (`EARLIER`), with their
`PRECISION`. A projection lands within about one step of the first two, and a load does not. An edit
that is larger than the step, such as a decay by hand, recurs, and a load does not.

The sample is state, so a run that loads its weights and its optimizer, in either order, sees no
change. A sample of zeros has not been taken yet.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from optiframe.base.halves import half_of
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.params import ParamInfo
from optiframe.plan.plan import REMAINDER, SAMPLE, SAMPLE_LENGTH, SAMPLE_SIZE, Cohort
from optiframe.rules import Slots

PARTS = BEFORE, LEFT, EARLIER = [slice(n * SAMPLE_SIZE, (n + 1) * SAMPLE_SIZE) for n in range(3)]
PRECISION = SAMPLE_LENGTH - 1
"""The parts of a sample, along its last axis."""

_REACH = 2.0
"""How many steps away an edit may land. A convex projection needs 1; the rest is for sampling."""
_HABIT, _SMALL = 4.0, 1 / 16
"""An edit may be `_HABIT` times the last edit. Unless it only shrinks the weights, as a first clamp
does, it must also be under `_SMALL` of their norm, since a host may load after each update."""
_EARLY = 4
"""The number of sampled elements near the start, where a table has its most used rows."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def canonical_positions(size: int) -> np.ndarray:
    """The positions to sample. Most are spread by the golden ratio, to favour no row or column."""
    if size <= SAMPLE_SIZE:
        return np.arange(SAMPLE_SIZE) % size
    early = (round(size ** ((n + 1) / (_EARLY + 1))) for n in range(_EARLY))
    spread = (int((n + 0.5) * _GOLDEN % 1 * size) for n in range(2 * SAMPLE_SIZE))
    return np.array([*dict.fromkeys([*early, *spread, *range(SAMPLE_SIZE)])][:SAMPLE_SIZE])


def positions(info: ParamInfo) -> np.ndarray:
    """The sampled positions in the flat parameter. Every layout samples the same elements."""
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


def taken(xp: Ops, earlier: Array, before: Array, left: Array, dtype: Any) -> Array:
    """The sample of a parameter of this dtype, from its `elements` around an update."""
    last = xp.full(None, precision(dtype), left[..., :1])
    return xp.concatenate([before, left, xp.cast(earlier, left), last], -1)


def resampled(xp: Ops, info: ParamInfo, param: Array, sample: Array, flags: Array) -> Array:
    """The sample as if the elements with a flag above 0 had always had their present values."""
    now, is_new = elements(xp, info, param), elements(xp, info, flags) > 0
    is_new = xp.both(is_new, sample[..., PRECISION:] > 0)
    parts = [xp.where(is_new, xp.cast(now, sample), sample[..., part]) for part in PARTS]
    return xp.concatenate([*parts, sample[..., PRECISION:]], -1)


def is_far(
    xp: Ops, now: Array, parts: Iterable[Array], rounding: Array, norm: Callable[[Array], Array]
) -> Array:
    """Whether the elements are further from a sample's `parts` than an edit would take them.

    Apart from `norm` this is element-wise, so that a kernel can be written from it.
    """
    now, before, left, earlier = map(xp.finite_or_zero, (now, *parts))
    size, habit = norm(left), _HABIT * norm(before - earlier)
    reach = _REACH * norm(left - before) + rounding * size
    distance = xp.maximum(norm(now - left), norm(now - before))
    growth = norm(xp.where(has_shrunk(xp, now, left), 0.0, now - left))
    # If all elements have one sign, as a scalar does, shrinking may well come from a load.
    positive = norm(xp.maximum(left, 0.0))
    growth = xp.where(xp.both(positive > 0.0, positive < 0.99 * size), growth, distance)
    return xp.maximum(distance - habit, growth - xp.minimum(habit, _SMALL * size)) > reach


def has_shrunk(xp: Ops, now: Array, was: Array) -> Array:
    """For each element, whether it lies between 0 and its old value."""
    return xp.both(now >= xp.minimum(was, 0.0), now <= xp.maximum(was, 0.0))


def is_replaced(xp: Ops, sample: Array, now: Array, rounding: Array) -> Array:
    """Whether the elements `now`, of precision `rounding`, were replaced. Leading axes stay."""

    def norm(x: Array) -> Array:
        return xp.sqrt(xp.sum(x * x, -1))

    sample = xp.cast(sample, now)
    saved = sample[..., PRECISION:]
    far = is_far(xp, now, (sample[..., part] for part in PARTS), xp.maximum(saved, rounding), norm)
    return xp.both(saved > 0, far)[..., 0]


def was_replaced(xp: Ops, info: ParamInfo, param: Array, slots: Slots) -> Array:
    """`is_replaced` for use between steps. The result is a Python bool wherever it is certain."""
    if SAMPLE not in slots:
        return False
    flags = is_replaced(xp, slots[SAMPLE], elements(xp, info, param), precision(param.dtype))
    readable = xp.readable(flags)
    if readable is not None and readable.all() == readable.any():
        return bool(readable.all())
    return flags


def exact(xp: Ops, cohort: Cohort, param: Array, slots: Slots) -> Array:
    """The parameter with its remainder, if it has one."""
    return cohort.compensated.joined(xp, param, slots[REMAINDER]) if cohort.compensated else param


def started(xp: Ops, cohort: Cohort, param: Array, slots: Slots, first: Array) -> Slots:
    """The copies, taken anew from the weights that a parameter's first update finds.

    Hosts build optimizers before they load weights, and layers may join a run late.
    """
    if known_zero(first) or not cohort.copies:
        return {}
    wide = xp.widen(exact(xp, cohort, param, slots))
    return {name: xp.select(first, wide, slots[name]) for name in cohort.copies}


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
