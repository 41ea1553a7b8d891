"""Fitting a saved weight and its remainder to the dtype and the precision that it has here."""

import numpy as np

from optiframe.base.halves import HALVES, Half
from optiframe.base.ops import NUMPY
from optiframe.errors import CheckpointError

Saved = tuple[Half, np.ndarray]
"""A remainder, with the dtype of the weight that it belongs to."""


def checked(name: str, dtype: str, remainder: np.ndarray) -> Saved:
    if dtype not in HALVES:
        raise CheckpointError(f"the remainder of {name} is for {dtype!r}, not for {list(HALVES)}")
    with np.errstate(invalid="ignore"):
        whole = remainder.astype(np.int16)
    if not np.array_equal(whole, remainder):
        raise CheckpointError(f"the remainder of {name} does not hold 16-bit whole numbers")
    return HALVES[dtype], whole


@np.errstate(all="ignore")
def fitted(
    value: np.ndarray | None, saved: Saved | None, half: Half | None, shape: tuple[int, ...]
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The weight to set, if one was saved, and its remainder, if it keeps one of `half`."""
    if saved and saved[0] == half:
        return value, saved[1]
    if value is None:
        return None, half and np.zeros(shape, np.int16)
    if saved:
        value = np.asarray(saved[0].joined(NUMPY, value.astype(np.float32), saved[1]))
    if half is None:
        return value, None
    value, remainder = half.split(NUMPY, value.astype(np.float32))
    return np.asarray(value), np.asarray(remainder, np.int16)
