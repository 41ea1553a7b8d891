"""The arrays of one fit: reading them, and cutting them into parts and batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.approximators import checks, masks, member_axis, nesting

Named = Mapping[str, np.ndarray]
"""Arrays by the names that errors call them."""


class Data(NamedTuple):
    """Every array has its rows first."""

    inputs: tuple[np.ndarray, ...]
    targets: tuple[np.ndarray, ...]
    weights: np.ndarray | None
    mask: np.ndarray | None
    own: tuple[bool, ...] = ()
    """Whether each array, in the order above, has a second axis with an entry per member.

    It is empty if none has.
    """

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    def _mapped(self, function: Callable[[np.ndarray, bool], np.ndarray]) -> "Data":
        """Apply `function` to each array and its flag in `own`. The result has no such flags."""
        arrays = (*self.inputs, *self.targets, self.weights, self.mask)
        pairs = zip(arrays, self.own or [False] * len(arrays), strict=True)
        new: list[Any] = [None if x is None else function(x, is_own) for x, is_own in pairs]
        count = len(self.inputs)
        return Data(tuple(new[:count]), tuple(new[count:-2]), new[-2], new[-1])

    def rows(self, chosen: slice | np.ndarray) -> "Data":
        """The chosen rows. Row numbers shaped (members, batch) give each member its own rows."""
        if isinstance(chosen, slice):
            return self._mapped(lambda x, _: x[chosen])._replace(own=self.own)

        def pick(x: np.ndarray, is_own: bool) -> np.ndarray:
            return x[chosen, np.arange(len(chosen))[:, None]] if is_own else x.take(chosen, 0)

        return self._mapped(pick)

    def of_member(self, member: int) -> "Data":
        if not self.own:
            return self
        return self._mapped(lambda x, is_own: x[:, member] if is_own else x)

    def shares(self, dtype: np.dtype) -> tuple[tuple[np.ndarray, ...], np.ndarray | None]:
        """A batch's `Batch.weights`, and each member's total weight, if there are any weights."""
        if (weights := self._step_weights()) is None:
            return (), None
        mass = weights.sum(-1 if self.mask is None else (-2, -1), keepdims=True)
        return ((weights / np.where(mass > 0, mass, 1)).astype(dtype),), mass.reshape(-1)

    def _step_weights(self) -> np.ndarray | None:
        if self.mask is None:
            return self.weights
        return self.mask if self.weights is None else self.weights[..., None] * self.mask

    def split(self, share: float, chosen: np.ndarray) -> tuple["Data", "Data | None"]:
        """The first rows for training, and the last `share` of them for validation.

        `chosen` has a flag for each member, which says whether it trains.
        """
        size = math.ceil(round(self.size * (1 - share), 6))
        if share and size in (0, self.size):
            raise ValueError(
                f"validation_split={share} of {self.size} samples leaves none for "
                + ("validation" if size else "training")
            )
        parts = (self.rows(slice(size)), self.rows(slice(size, None))) if share else (self, None)
        for name, part in zip(("training", "validation"), parts, strict=True):
            if part is not None:
                part._require_weight(name, chosen)
        return parts

    def _require_weight(self, part: str, chosen: np.ndarray) -> None:
        if self.weights is not None and not self.weights.any():
            raise ValueError(f"the weights of the {part} samples are all 0")
        if self.mask is None:
            return
        if not self.mask.any():
            raise ValueError(f"mask leaves no step of the {part} samples: one must be True")
        each = {member: self.of_member(member) for member in np.flatnonzero(chosen).tolist()}
        for member, data in each.items():
            if not np.any(data.mask):
                raise ValueError(
                    f"mask leaves member {member} no step of the {part} samples: give it one, or "
                    "leave the member out with idx"
                )
        if not any(np.any(data._step_weights()) for data in each.values()):
            raise ValueError(f"the weights of the {part} samples that have real steps are all 0")


def read_arrays(
    arrays: Sequence[Any], n_targets: int, weights: Any, mask: Any
) -> tuple[Sequence[Any], dict[str, np.ndarray]]:
    """`fit`'s inputs as they were given, and its labels: the targets, weights and mask."""
    if len(arrays) <= n_targets:
        raise TypeError(
            f"fit takes at least one input and then {n_targets} target(s), "
            f"but got {len(arrays)} array(s)"
        )
    targets = {f"target {i}": y for i, y in enumerate(arrays[-n_targets:])}
    labels = {name: checks.numeric(name, y) for name, y in targets.items()}
    if weights is not None:
        labels["weights"] = checks.numeric("weights", weights).astype(np.float64)
    if mask is not None:
        labels["mask"] = masks.read(checks.numeric("mask", mask))
    return arrays[:-n_targets], labels


def read_own(inputs: Named, labels: Named, members: int, listed: Sequence[int]) -> Data:
    """The data of a fit in which every array starts with the members' axis."""
    named = {**inputs, **labels}
    if member_axis.follows_idx(named, members, listed):
        if len(set(listed)) < len(listed):
            raise ValueError(f"idx={list(listed)} gives a member two sets of data: list it once")
        places = np.zeros(members, int)  # The other members run too, but do not learn.
        places[list(listed)] = range(len(listed))
        named = {name: x[places] for name, x in named.items()}
    for name, x in named.items():
        if x.ndim < 2:
            raise ValueError(
                f"with own_inputs=True, every array starts with (members, rows), but {name} has "
                "only one axis"
            )
    return _checked(named, len(inputs), set(named))


def read_shared(inputs: Named, labels: Named, members: int | None, per_member: bool | None) -> Data:
    """The data of a fit with shared inputs. `per_member` says whether the targets are shared."""
    size, own = next(iter(inputs.values())).shape[:1], set()
    lead = (members, *size)
    for name, x in labels.items():
        fits = x.shape[:2] == lead
        if name == "mask":
            is_own = fits and x.ndim == 3
        elif name == "weights":
            is_own = fits and lead != (1, 1)
        elif per_member is None:
            is_own = fits and size != (members,)
        elif per_member and not fits:
            raise ValueError(f"per_member: {name} has the shape {x.shape}, expected {lead} first")
        else:
            is_own = per_member
        if is_own:
            own.add(name)
    return _checked({**inputs, **labels}, len(inputs), own)


def _checked(given: Named, n_inputs: int, own: set[str]) -> Data:
    if "mask" in given and given["mask"].ndim != (3 if "mask" in own else 2):
        raise ValueError(
            f"mask has the shape {given['mask'].shape}, expected (rows, steps), or (members, rows, "
            "steps) where each member of an ensemble has its own"
        )
    named = {name: x.swapaxes(0, 1) if name in own else x for name, x in given.items()}
    checks.check_lengths({name: x.shape for name, x in named.items()})
    weights, mask = named.pop("weights", None), named.pop("mask", None)
    if weights is not None:
        weights = _read_weights(weights, "weights" in own)
    if mask is not None:
        for name in list(named)[n_inputs:]:
            named[name] = masks.cleared(name, named[name], mask, name in own)
    values = tuple(named.values())
    flags = tuple(name in own for name in (*named, "weights", "mask")) if own else ()
    return Data(values[:n_inputs], values[n_inputs:], weights, mask, flags)


def _read_weights(weights: np.ndarray, is_own: bool) -> np.ndarray:
    lead = weights.shape[: 2 if is_own else 1]
    if weights.shape[len(lead) :] not in ((), (1,)):
        raise ValueError(
            f"weights need one number per sample, got {weights.shape[len(lead) :]} for each. "
            "To leave out steps of sequences, pass mask."
        )
    weights = checks.finite("weights", weights.reshape(lead))
    if weights.min() < 0:
        row = np.argwhere(weights == weights.min())[0, 0]
        raise ValueError(f"weights must not be negative, but row {row} is")
    return weights


def cast_data(data: Data, paths: Sequence[nesting.Path], dtype: np.dtype) -> Data:
    """The data with its floats in this dtype, in which they must be finite."""
    names = [*map(nesting.name, paths), *(f"target {i}" for i in range(len(data.targets)))]
    arrays = [checks.as_dtype(x, dtype) for x in (*data.inputs, *data.targets)]
    for number, (name, x) in enumerate(zip(names, arrays, strict=True)):
        remedy = ""
        if data.mask is not None and number < len(paths):
            remedy = ". The network also sees the masked steps, so pad its inputs with 0."
        as_given = x.swapaxes(0, 1) if data.own and data.own[number] else x
        checks.finite(name, as_given, remedy)
    return data._replace(inputs=tuple(arrays[: len(paths)]), targets=tuple(arrays[len(paths) :]))
