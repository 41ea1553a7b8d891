"""Reading the arrays and numbers that a user passes, with errors that name the cause."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.ops import to_numpy
from optiframe.errors import suggestion


def numeric(name: str, value: Any) -> np.ndarray:
    """`value` as an array, without a copy where that can be done."""
    try:
        array = to_numpy(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from error
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be an array of real numbers, got {type(value).__name__}")
    return array


def as_dtype(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats take the network's dtype. Integers stay, as they may be indices or pixels."""
    if array.dtype.kind != "f" or array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def finite(name: str, array: np.ndarray, remedy: str = "") -> np.ndarray:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(
            f"{name} holds {array[tuple(where)]} at {where}; every value must be finite "
            f"as {array.dtype}{remedy}"
        )
    return array


def check_lengths(shapes: Mapping[str, Sequence[int | None]]) -> None:
    for name, shape in shapes.items():
        if len(shape) == 0:
            raise ValueError(f"{name} is a scalar, but it needs an axis of samples")
    lengths = {name: shape[0] for name, shape in shapes.items()}
    if len(set(lengths.values()) - {None}) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the numbers of samples differ: {listed}")
    if 0 in lengths.values():
        raise ValueError("the data are empty")


def below(name: str, value: Any, limit: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        raise ValueError(f"{name}: got {value!r}, expected a number >= 0 and below {limit}")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(
            f"{name}: got {value!r}, expected one of {', '.join(choices)}."
            + suggestion(value, choices)
        )
    return str(value)
