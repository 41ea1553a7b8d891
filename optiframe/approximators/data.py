"""Reading the arrays and numbers that a user passes, with errors that name the cause."""

import math
import numbers
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import to_numpy
from optiframe.errors import is_count, suggestion

InputShapes = tuple[tuple[int | None, ...], ...]


class Data(NamedTuple):
    inputs: tuple[np.ndarray, ...]
    targets: tuple[np.ndarray, ...]
    weights: np.ndarray | None
    own: tuple[bool, ...] = ()
    """Whether each target, and then the weights, has a second axis with an entry per member."""

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    def rows(self, chosen: slice | np.ndarray) -> "Data":
        """The chosen rows. Row numbers shaped (members, batch) give each member its own rows."""

        def pick(x: Any, is_own: bool = False) -> Any:
            if x is None or isinstance(chosen, slice):
                return None if x is None else x[chosen]
            return x[chosen, np.arange(len(chosen))[:, None]] if is_own else x.take(chosen, 0)

        *targets, weights = map(pick, (*self.targets, self.weights), self.own or repeat(False))
        own = self.own if isinstance(chosen, slice) else ()
        return Data(tuple(map(pick, self.inputs)), tuple(targets), weights, own)

    def of_member(self, member: int) -> "Data":
        if not self.own:
            return self
        arrays: Any = zip((*self.targets, self.weights), self.own, strict=True)
        *targets, weights = (x[:, member] if is_own else x for x, is_own in arrays)
        return Data(self.inputs, tuple(targets), weights)

    def split(self, share: float) -> tuple["Data", "Data | None"]:
        """The first rows for training, and the last `share` of them for validation."""
        size = math.ceil(round(self.size * (1 - share), 6))
        if share and size in (0, self.size):
            raise ValueError(
                f"validation_split={share} of {self.size} samples leaves none for "
                + ("validation" if size else "training")
            )
        parts = (self.rows(slice(size)), self.rows(slice(size, None))) if share else (self, None)
        for name, part in zip(("training", "validation"), parts, strict=True):
            if part is not None and part.weights is not None and not part.weights.any():
                raise ValueError(f"the weights of the {name} samples are all 0")
        return parts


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


def finite(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(
            f"{name} holds {array[tuple(where)]} at {where}; every value must be finite "
            f"as {array.dtype}"
        )
    return array


def check_lengths(named: dict[str, Any]) -> None:
    for name, array in named.items():
        if len(array.shape) == 0:
            raise ValueError(f"{name} is a scalar, but it needs an axis of samples")
    lengths = {name: array.shape[0] for name, array in named.items()}
    if len(set(lengths.values()) - {None}) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the numbers of samples differ: {listed}")
    if 0 in lengths.values():
        raise ValueError("the data are empty")


def read_data(
    arrays: Sequence[Any],
    n_targets: int,
    weights: Any,
    members: int | None,
    per_member: bool | None,
) -> Data:
    """`fit`'s arrays, checked. `per_member` says whether the targets have an axis of members."""
    if len(arrays) <= n_targets:
        raise TypeError(
            f"fit takes at least one input and then {n_targets} target(s), "
            f"but got {len(arrays)} array(s)"
        )
    n_inputs = len(arrays) - n_targets
    names = [f"input {i}" for i in range(n_inputs)] + [f"target {i}" for i in range(n_targets)]
    named = {name: numeric(name, x) for name, x in zip(names, arrays, strict=True)}
    if weights is not None:
        named["weights"] = numeric("weights", weights).astype(np.float64)
    size, own = named["input 0"].shape[:1], []
    for name in [*names[n_inputs:], "weights"]:
        fits = name in named and named[name].shape[:2] == (members, *size)
        if per_member and not fits and name != "weights":
            shape, lead = named[name].shape, (members, *size)
            raise ValueError(f"per_member: {name} has the shape {shape}, expected {lead} first")
        guessed = fits and (size != (members,) or (name == "weights" and members != 1))
        own.append(guessed if per_member is None or name == "weights" else per_member)
        if own[-1]:
            named[name] = named[name].swapaxes(0, 1)
    check_lengths(named)
    if (weights := named.pop("weights", None)) is not None:
        lead = weights.shape[: 1 + own[-1]]
        if weights.shape[len(lead) :] not in ((), (1,)):
            raise ValueError(f"weights need one number per sample, got the shape {weights.shape}")
        weights = finite("weights", weights.reshape(lead))
        if weights.min() < 0:
            row = np.argwhere(weights == weights.min())[0, 0]
            raise ValueError(f"weights must not be negative, but row {row} is")
    values = tuple(named.values())
    return Data(values[:n_inputs], values[n_inputs:], weights, tuple(own) if any(own) else ())


def cast_data(data: Data, dtype: np.dtype) -> Data:
    inputs = [finite(f"input {i}", as_dtype(x, dtype)) for i, x in enumerate(data.inputs)]
    targets = [finite(f"target {i}", as_dtype(y, dtype)) for i, y in enumerate(data.targets)]
    return data._replace(inputs=tuple(inputs), targets=tuple(targets))


def read_input_shapes(value: Any) -> InputShapes:
    """One shape for each input. `value` is one sample's shape, or a list of such shapes."""
    if isinstance(value, (list, tuple)):
        several = bool(value) and all(isinstance(item, (list, tuple)) for item in value)
        shapes = value if several else [value]
        if all(n is None or is_count(n) for shape in shapes for n in shape):
            return tuple(tuple(n if n is None else int(n) for n in shape) for shape in shapes)
    raise ValueError(
        f"input_shape: got {value!r}, expected one sample's shape, such as (17,), or a list of "
        "them for several inputs"
    )


def check_input_shapes(inputs: Sequence[Any], expected: InputShapes) -> None:
    """Check only the inputs that are given, since a network's later ones may be optional."""
    for number, (x, shape) in enumerate(zip(inputs, expected, strict=False)):
        sample = tuple(x.shape[1:])
        if len(sample) != len(shape) or any(
            a != b and None not in (a, b) for a, b in zip(sample, shape, strict=True)
        ):
            raise ValueError(
                f"input {number} has samples shaped {sample}, but input_shape says {shape}"
            )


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
