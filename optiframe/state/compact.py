"""Turns the arrays that a backend stores into the slots that the chain reads, and back.

A snapshot and the portable file know nothing of blocks. They hold a compact slot *packed*, as the
bits of bfloat16 numbers in uint16, since NumPy has no such type.
"""

from collections.abc import Mapping

import numpy as np

from optiframe.base.codes import NEAREST, Code
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.rules import Slots

Codes = Mapping[str, Code]
"""The code of each of a parameter's compact slots."""
DITHER = "precision.dither"
"""The dither's name in `k`."""
OTHER_PRECISION = (
    "the state was saved under another precision.state, and this way of loading cannot convert 8 "
    "bits. Load it under the saved spec, and move it with optiframe.checkpoint.save and load."
)


def decoded(xp: Ops, codes: Codes, stored: Slots, like: Array) -> Slots:
    """The slots in `stored`. The compact ones get the dtype that `like` is updated in."""
    if not codes:
        return stored
    slots, like = dict(stored), xp.widen(like)
    for name, code in codes.items():
        slots[name] = code.decode(xp, *(xp.cast(slots.pop(x), like) for x in code.names(name)))
    return slots


def encoded(xp: Ops, codes: Codes, new: Slots, dither: Array, old: Slots | None = None) -> Slots:
    """The arrays that hold the slots in `new`. They are real numbers, or have `old`'s dtypes."""
    stored = dict(new)
    for name in (name for name in codes if name in new):
        values = codes[name].encode(xp, stored.pop(name), dither)
        for key, x in zip(codes[name].names(name), values, strict=True):
            stored[key] = x if old is None else xp.cast(x, old[key])
    return stored


def packed(codes: Codes, stored: Slots) -> Slots:
    """One parameter's slots, from its stored arrays in NumPy."""
    slots = dict(stored)
    for name, code in codes.items():
        x = code.decode(NUMPY, *(slots.pop(key).astype(np.float32) for key in code.names(name)))
        slots[name] = np.asarray(np.asarray(x, np.float32).view(np.uint32) >> 16, np.uint16)
    return slots


def unpacked(x: Array) -> Array:
    """A slot in NumPy as real numbers, whether or not it is packed."""
    if getattr(x, "dtype", None) != np.uint16:
        return x
    return np.asarray(x.astype(np.uint32) << 16, np.uint32).view(np.float32)


def to_store(codes: Codes, slots: Slots) -> Slots:
    """The arrays to store for some of a parameter's slots, which are in NumPy and may be packed."""
    values = {name: unpacked(x) for name, x in slots.items()}
    values |= {name: np.asarray(values[name], np.float32) for name in codes if name in values}
    stored = encoded(NUMPY, codes, values, NEAREST)
    return stored | {name: np.asarray(stored[name]) for name in stored if name not in values}
