"""What a backend tells the core about a parameter, and how specs select parameters."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optiframe.base.fields import invalid, read
from optiframe.base.ops import Array, Ops

ROLES = ("kernel", "bias", "norm", "embedding", "other")


@dataclass(frozen=True)
class ParamInfo:
    """A parameter's name, role and layout.

    Transposing by `axes` and reshaping to `canonical_shape` gives the canonical layout, in which
    a kernel is (outputs, inputs, *window) whichever way its framework stores it.
    """

    name: str
    shape: tuple[int, ...]
    role: str
    axes: tuple[int, ...]
    canonical_shape: tuple[int, ...]
    bare: bool = False
    """No layer is known, so the role is a guess from the rank."""
    named: bool = True
    """False if the name is only a position."""

    @classmethod
    def of_bare(cls, name: str, shape: Sequence[int], named: bool = True) -> "ParamInfo":
        shape = tuple(shape)
        role = ("other", "bias", "kernel")[min(len(shape), 2)]
        return cls(name, shape, role, tuple(range(len(shape))), shape, bare=True, named=named)

    @classmethod
    def of_layer(
        cls,
        name: str,
        shape: Sequence[int],
        role: str,
        layout: Sequence[Sequence[int]] | None = None,
    ) -> "ParamInfo":
        """`layout` lists, for each canonical axis, the stored axes that make it up."""
        shape = tuple(shape)
        layout = [[axis] for axis in range(len(shape))] if layout is None else layout
        axes = tuple(axis % len(shape) for group in layout for axis in group)
        canonical = tuple(math.prod(shape[axis] for axis in group) for group in layout)
        return cls(name, shape, role, axes, canonical)

    @property
    def _turned_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    def to_canonical(self, xp: Ops, x: Array) -> Array:
        if self.axes != tuple(sorted(self.axes)):
            x = xp.transpose(x, self.axes)
        return (
            x if self._turned_shape == self.canonical_shape else xp.reshape(x, self.canonical_shape)
        )

    def from_canonical(self, xp: Ops, x: Array) -> Array:
        if self._turned_shape != self.canonical_shape:
            x = xp.reshape(x, self._turned_shape)
        if self.axes == tuple(sorted(self.axes)):
            return x
        return xp.transpose(x, [self.axes.index(axis) for axis in range(len(self.axes))])


class Described(NamedTuple):
    """Arrays that were taken out of their layers, with what the layers told of each leaf."""

    tree: Any
    infos: Sequence[ParamInfo]
    members: int | None = None


_ATTENTION_INPUTS = ("query", "key", "value")
_ATTENTION_OUTPUTS = ("out", "attention_output")


def describe_by_name(name: str, shape: Sequence[int], layer_type: str = "") -> ParamInfo:
    """Describe a parameter that is named as Keras, flax and haiku name theirs.

    Their kernels are stored as (*window, inputs, outputs). `layer_type` is the owning layer's
    class name; without it the layer's own name, which defaults to its class's, stands in.
    """
    *parents, leaf = name.split("/")
    parent = parents[-1].lower() if parents else ""
    kind = (layer_type or parent).lower()
    rank = len(shape)
    if leaf in ("gamma", "beta", "scale", "offset") or (leaf == "bias" and "norm" in kind):
        return ParamInfo.of_layer(name, shape, "norm")
    if leaf in ("embedding", "embeddings"):
        return ParamInfo.of_layer(name, shape, "embedding")
    if leaf == "bias":
        heads = rank == 2 and parent in _ATTENTION_INPUTS
        return ParamInfo.of_layer(name, shape, "bias", [[0, 1]] if heads else None)
    if not leaf.endswith("kernel") or rank < 2:
        return ParamInfo.of_bare(name, shape, named=not name.isdigit())
    window = [[axis] for axis in range(rank - 2)]
    if rank == 3 and parent in _ATTENTION_INPUTS:
        layout = [[1, 2], [0]]
    elif rank == 3 and parent in _ATTENTION_OUTPUTS and "conv" not in kind:
        layout = [[2], [0, 1]]
    elif "depthwise" in kind or leaf == "depthwise_kernel":
        layout = [[-2, -1], [], *window]
    elif re.search(r"conv\dd_?transpose", kind):  # Keras; flax's ConvTranspose is stored as Conv.
        layout = [[-2], [-1], *window]
    else:
        layout = [[-1], [-2], *window]
    return ParamInfo.of_layer(name, shape, "kernel", layout)


def member_shape(name: str, shape: Sequence[int], members: int | None) -> tuple[int, ...]:
    """One member's shape, given a parameter that may be stacked for an ensemble."""
    shape = tuple(shape)
    if members is None:
        return shape
    if shape[:1] != (members,):
        raise ValueError(f"{name} has shape {shape}, but {members} members need that leading axis")
    return shape[1:]


def member_index(idx: Any, members: int | None) -> int:
    """A member's number, which may count from the end."""
    if members is None:
        raise ValueError("idx picks a member of an Ensemble, but this is a single network")
    idx = idx.tolist() if hasattr(idx, "tolist") else idx
    if type(idx) is not int or idx < -members:
        raise ValueError(f"idx: got {idx!r}, expected a whole number >= {-members}")
    if idx >= members:
        raise IndexError(f"idx: got {idx}, but there are {members} members")
    return idx % members


def member_indices(idx: Any, members: int | None) -> list[int]:
    """The same for one member or a list of them."""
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


def describe_leaves(leaves: Mapping[str, Any], members: int | None) -> list[ParamInfo]:
    shapes = {
        name: member_shape(name, getattr(x, "shape", ()), members) for name, x in leaves.items()
    }
    return [describe_by_name(name, shape) for name, shape in shapes.items()]


def read_selectors(data: Any, path: str) -> tuple[str, ...]:
    selectors: tuple[str, ...] = read(
        [data] if isinstance(data, str) else data, tuple[str, ...], path
    )
    for selector in selectors:
        if selector.startswith("re:"):
            try:
                re.compile(selector[3:])
            except re.error as error:
                raise invalid(path, selector, f"a regular expression ({error})") from None
        elif "," in selector or not selector.strip():
            raise invalid(path, selector, "one role or name pattern", " List several in [ ].")
    return selectors


def selects(selector: str, info: ParamInfo) -> bool:
    """Match a role, a `re:` regular expression, or a glob on whole parts of the name."""
    if selector in ROLES:
        return info.role == selector
    if selector.startswith("re:"):
        return re.search(selector[3:], info.name) is not None
    name, pattern = info.name.replace("/", "."), selector.replace("/", ".")
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
