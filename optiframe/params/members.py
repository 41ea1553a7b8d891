"""The leading axis of an ensemble's parameters."""

from collections.abc import Sequence
from typing import Any

from optiframe.params.info import ParamInfo


def member_shape(name: str, shape: Sequence[int], members: int | None) -> tuple[int, ...]:
    """One member's shape, given a parameter that may be stacked for an ensemble."""
    shape = tuple(shape)
    if members is None:
        return shape
    if shape[:1] != (members,):
        raise ValueError(f"{name} has shape {shape}, but {members} members need that leading axis")
    return shape[1:]


def member_index(idx: Any, members: int | None) -> int:
    """Check a member's index, which may count from the end, and return it counted from 0."""
    if members is None:
        raise ValueError("idx picks a member of an Ensemble, but this is a single network")
    idx = idx.tolist() if hasattr(idx, "tolist") else idx
    if type(idx) is not int or idx < -members:
        raise ValueError(f"idx: got {idx!r}, expected a whole number >= {-members}")
    if idx >= members:
        raise IndexError(f"idx: got {idx}, but there are {members} members")
    return idx % members


def member_indices(idx: Any, members: int | None) -> list[int]:
    """`member_index` for one index or a list of them."""
    given = idx.tolist() if hasattr(idx, "tolist") else idx
    given = given if isinstance(given, (list, tuple, range)) else [given]
    if not given:
        raise ValueError("idx: the list names no member")
    return [member_index(one, members) for one in given]


def check_shape(info: ParamInfo, shape: Sequence[Any], members: int | None, what: str) -> None:
    expected = info.shape if members is None else (members, *info.shape)
    shape = tuple(shape)
    if len(shape) != len(expected) or any(
        a not in (None, b) for a, b in zip(shape, expected, strict=True)
    ):
        raise ValueError(f"the {what} of {info.name} has shape {shape}, expected {expected}")
