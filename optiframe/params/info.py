"""What a backend tells the core about a parameter, and about an ensemble's members."""

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optiframe.base.ops import Array, Ops

ROLES = ("kernel", "bias", "norm", "embedding", "other")
STACKED, OUTPUTS, BY_RANK = "stacked", "outputs", "rank"
"""Doubts: the stacked axes are guessed; a kernel's outputs are guessed; only the rank is known."""

DICT, PYTREE, LAYER = "dict", "pytree", "layer "
"""See `ParamInfo.holder`."""

Shape = tuple[int, ...]
Layout = Sequence[Sequence[int]]
"""For each canonical axis, the stored axes that make it up."""


@dataclasses.dataclass(frozen=True)
class ParamInfo:
    """A parameter's name, role and shape, as `for_param` of a rule or stage gets them.

    `name`, `shape`, `role` and `canonical_shape` are public. The other attributes are for
    optiframe's own use, and may change between releases.

    Attributes:
        name: The parameter's name, such as `"layers.0.weight"`.
        shape: The shape in which the framework stores the parameter.
        role: What the parameter is in its layer: `"kernel"`, `"bias"`, `"norm"`, `"embedding"` or
            `"other"`.
        canonical_shape: The shape in the canonical layout, in which a kernel is (outputs, inputs,
            *window) however its framework stores it. A stack's axes come before those, but
            `for_param` gets the description of one slice.
        axes: The order of the stored axes in the canonical layout. Transposing by `axes` and
            reshaping to `canonical_shape` gives that layout.
        bare: True if no layer tells what the axes mean, so that they stay in their stored order.
        named: False if the name is only a position.
        stacked: The number of leading canonical axes that index a stack's slices.
        doubts: What is only guessed about the role and the layout.
        is_statistic: True for a running mean or variance among the parameters. It is not trained.
        wrapped_name: The name with the levels that wrappers such as DDP add, if there are any.
        holder: The kind of layer or container that the parameter was found in.
        held_as: The name that the holder has for the parameter.
        is_pinned: True if a saved run depends on this role and layout, so that the spec cannot
            change them.
        unpinned: For a pinned parameter, the description that a new run would use, if it is known.
    """

    name: str
    shape: Shape
    role: str
    axes: tuple[int, ...]
    canonical_shape: Shape
    bare: bool = False
    named: bool = True
    stacked: int = 0
    doubts: tuple[str, ...] = ()
    """What is guessed: the other roles that it may have, `STACKED`, `OUTPUTS` and `BY_RANK`."""
    is_statistic: bool = False
    wrapped_name: str = ""
    holder: str = ""
    """What the parameter was found in: `DICT`, `PYTREE`, `LAYER` and a Keras layer's class, or a
    torch module's classes. It is empty for an item of a list."""
    held_as: str = ""
    is_pinned: bool = False
    unpinned: "ParamInfo | None" = None

    @classmethod
    def of_bare(
        cls, name: str, shape: Sequence[int], named: bool = True, stacked: int = 0
    ) -> "ParamInfo":
        """Describe an array that has no layer, with the role that its rank suggests."""
        rank = len(shape) - stacked
        role = ("other", "bias", "kernel")[min(rank, 2)]
        doubts = {1: ("norm",), 2: ("embedding",), 3: (STACKED,)}.get(rank, ())
        if rank < 3 and re.search(r"(^|[./])[wWb]\d*$", name):
            doubts = ()
        info = cls.of_layer(name, shape, role, stacked=stacked, doubts=(BY_RANK, *doubts))
        return dataclasses.replace(info, bare=True, named=named)

    @classmethod
    def of_layer(
        cls,
        name: str,
        shape: Sequence[int],
        role: str,
        layout: Layout | None = None,
        stacked: int = 0,
        doubts: Sequence[str] = (),
    ) -> "ParamInfo":
        """Describe a layer's parameter. `layout` starts with the stacked axes."""
        shape = tuple(shape)
        layout = each_alone(range(len(shape))) if layout is None else layout
        axes = tuple(axis % len(shape) for group in layout for axis in group)
        canonical = tuple(math.prod(shape[axis] for axis in group) for group in layout)
        return cls(name, shape, role, axes, canonical, stacked=stacked, doubts=tuple(doubts))

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "ParamInfo":
        """The inverse of `dataclasses.asdict`."""
        unpinned = data.get("unpinned")
        return cls(**{**data, "unpinned": unpinned and cls(**unpinned)})

    def held_by(self, holder: str, name: str) -> "ParamInfo":
        return dataclasses.replace(self, holder=holder, held_as=name)

    def resized(self, shape: Sequence[int]) -> "ParamInfo":
        """Describe a tensor that has taken this parameter's place, such as a larger table."""
        if (shape := tuple(shape)) == self.shape:
            return self
        if len(shape) != len(self.shape):
            return ParamInfo.of_bare(self.name, shape, self.named)
        return dataclasses.replace(
            self,
            shape=shape,
            canonical_shape=tuple(shape[axis] for axis in self.axes),
            stacked=self.stacked if self.has_whole_stack else 0,
            unpinned=self.unpinned and self.unpinned.resized(shape),
        )

    @property
    def stack_shape(self) -> Shape:
        return self.canonical_shape[: self.stacked]

    @property
    def slice_shape(self) -> Shape:
        """The shape of one slice, in the canonical layout."""
        return self.canonical_shape[self.stacked :]

    @property
    def layout(self) -> tuple[tuple[int, ...], ...]:
        """The `Layout` without axes of length 1. An axis split into slices is in both parts."""

        def spans(shape: Shape) -> list[tuple[int, int]]:
            ends = itertools.accumulate((max(n, 1) for n in shape), operator.mul, initial=1)
            return list(itertools.pairwise(ends))

        stored = list(zip(self.axes, spans(self._turned_shape), strict=True))
        return tuple(
            tuple(axis for axis, (a, b) in stored if max(a, start) < min(b, end))
            for start, end in spans(self.canonical_shape)
        )

    @property
    def has_whole_stack(self) -> bool:
        """Whether the stack is whole stored axes, and not parts of one, as in a fused q, k, v."""
        return self._turned_shape[: self.stacked] == self.stack_shape

    def one_slice(self) -> "ParamInfo":
        """A slice, as it would be described if it were a parameter of its own."""
        if not self.stacked:
            return self
        shape, axes = self.slice_shape, tuple(range(len(self.slice_shape)))
        if self.has_whole_stack:
            kept = sorted(self.axes[self.stacked :])
            shape = tuple(self.shape[axis] for axis in kept)
            axes = tuple(map(kept.index, self.axes[self.stacked :]))
        return dataclasses.replace(
            self, shape=shape, axes=axes, canonical_shape=self.slice_shape, stacked=0
        )

    def in_stack(self, stack: Sequence[int]) -> "ParamInfo":
        """Describe a stack of this parameter, with further leading axes of these lengths."""
        count = len(stack)
        return dataclasses.replace(
            self,
            shape=(*stack, *self.shape),
            axes=(*range(count), *(count + axis for axis in self.axes)),
            canonical_shape=(*stack, *self.canonical_shape),
            stacked=count + self.stacked,
        )

    def in_parts(self, count: int) -> "ParamInfo":
        """Describe the parameter with each slice's first axis cut into `count` equal slices."""
        first, *rest = self.slice_shape
        canonical = (*self.stack_shape, count, first // count, *rest)
        return dataclasses.replace(self, canonical_shape=canonical, stacked=self.stacked + 1)

    @property
    def _turned_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def to_canonical(self, xp: Ops, x: Array, lead: Shape = ()) -> Array:
        """Put `x` in the canonical layout. An ensemble's axis, of shape `lead`, stays in front."""
        if self.axes != tuple(sorted(self.axes)):
            x = xp.transpose(x, _after(lead, self.axes))
        if self._turned_shape != self.canonical_shape:
            x = xp.reshape(x, lead + self.canonical_shape)
        return x

    def from_canonical(self, xp: Ops, x: Array, lead: Shape = ()) -> Array:
        if self._turned_shape != self.canonical_shape:
            x = xp.reshape(x, lead + self._turned_shape)
        if self.axes == tuple(sorted(self.axes)):
            return x
        return xp.transpose(x, _after(lead, [*map(self.axes.index, range(len(self.axes)))]))


class Described(NamedTuple):
    """Arrays that were taken out of their layers, with what the layers told of each leaf."""

    tree: Any
    infos: Sequence[ParamInfo]
    members: int | None = None
    buffers: Any = None
    """For `moving_average.buffers`: a torch module, or the framework's variables by name."""


def each_alone(axes: Sequence[int]) -> list[list[int]]:
    return [[axis] for axis in axes]


def _after(lead: Shape, axes: Sequence[int]) -> list[int]:
    return [*range(len(lead)), *(len(lead) + axis for axis in axes)]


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
        raise ValueError("only an ensemble has members to pick, and this is a single network")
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
