"""Saving and loading the samples by which a step notices that the weights were replaced.

A sample holds only for the elements that it was taken at, and a load may cut, join or reorder a
parameter. So marks at those elements go through the load as a slot would, and the sample is kept
if they arrive at the elements that are sampled here.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.checkpoint.fitting import Entry, numbers
from optiframe.params import ParamInfo
from optiframe.params.info import Shape
from optiframe.plan.plan import SAMPLE, SAMPLE_LENGTH, SAMPLE_SIZE, Plan
from optiframe.state import replacement


def exported(plan: Plan, index: int, info: ParamInfo, sample: Any) -> dict[str, Any]:
    """The sample for a parameter's entry, if the file's `info` has the plan's layout."""
    is_canonical = sample is not None and info.axes == plan.infos[index].axes
    return {SAMPLE: sample} if is_canonical else {}


def _marks(lead: Shape, shape: Shape, positions: np.ndarray) -> np.ndarray:
    marks = np.zeros(math.prod(shape), np.int8)
    marks[positions] = np.arange(SAMPLE_SIZE) + 1
    return np.broadcast_to(marks.reshape(shape), lead + shape)


class _Marks:
    """Marks that are made only when read, so that a load holds one parameter's at a time."""

    def __init__(self, lead: Shape, shape: Shape) -> None:
        self._lead, self._shape = lead, shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        size = math.prod(self._shape)
        if not size:
            return np.zeros(self._lead + self._shape, np.int8)
        return _marks(self._lead, self._shape, replacement.canonical_positions(size))


def with_marks(entries: Mapping[str, Entry], lead: Shape) -> dict[str, Entry]:
    """The entries for a `Fitting`, with marks among the slots in place of their samples."""
    if not any(SAMPLE in entry for entry in entries.values()):
        return dict(entries)
    return {
        name: {key: x for key, x in entry.items() if key != SAMPLE}
        | {"slots": {**entry["slots"], SAMPLE: _Marks(lead, tuple(entry["shape"]))}}
        for name, entry in entries.items()
    }


def fitted(
    info: ParamInfo, saved: Any, marks: np.ndarray | None, value: np.ndarray | None, lead: Shape
) -> np.ndarray:
    """The sample for a parameter that the plan describes by `info`.

    `marks` and `value` are in its stored layout. `saved` is None unless the parameter is whole.
    """
    shape = (*lead, SAMPLE_LENGTH)
    if saved is not None and marks is not None:
        sample = numbers(f"the sample of {info.name}", saved, shape)
        if np.array_equal(marks, _marks(lead, info.shape, replacement.positions(info))):
            return sample
    if value is None:
        return np.zeros(shape)
    found = replacement.elements(NUMPY, info, value)
    return replacement.taken(NUMPY, found, found, found, value.dtype)
