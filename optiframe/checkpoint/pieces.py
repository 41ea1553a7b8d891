"""Cuts parameters into the layers that they stand for, when two models group theirs differently.

A stack becomes its slices, a fused attention kernel its query, key and value, and a custom module's
`w1` and `b1` a layer of their own. Each piece gets a name, so that `names.match` can pair them.
"""

import collections
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.checkpoint.names import Param, Side, split_leaf
from optiframe.params.infer import words
from optiframe.params.info import Shape

_RECURRENT = {"ih", "hh", "i", "h", "recurrent", "depthwise", "pointwise"}
"""Frameworks order a recurrent layer's gates differently, which no shape shows."""


class Piece(NamedTuple):
    """A part of a parameter. `at` indexes the parameter's canonical layout."""

    param: str
    at: tuple[int | slice, ...] = ()

    @property
    def is_third(self) -> bool:
        """Whether it is the query, key or value rows of a fused tensor, which share its factors."""
        return bool(self.at) and isinstance(self.at[-1], slice) and self.at[-1] != slice(None)


class Cut(NamedTuple):
    side: Side
    pieces: dict[str, Piece]


class _Part(NamedTuple):
    """A piece of a parameter before its stack is cut: the same part of every slice."""

    param: str
    layer: str
    leaf: str
    stack: Shape
    form: Param
    at: tuple[int | slice, ...]


def uncut(side: Side) -> Cut:
    return Cut(side, {name: Piece(name) for name in side.params})


def cut(saved: Side, ours: Side, whole: tuple[Container[str], Container[str]]) -> tuple[Cut, Cut]:
    """Cut both sides, except the parameters to keep `whole` and the stacks that both have."""
    every = [
        [part for name in side.params if name not in kept for part in _parts(name, side)]
        for side, kept in zip((saved, ours), whole, strict=True)
    ]
    first, second = (
        _unstacked(side, parts, kept)
        for side, parts, kept in zip((saved, ours), every, _common_stacks(every), strict=True)
    )
    return first, second


def _parts(name: str, side: Side) -> Iterator[_Part]:
    param, (layer, leaf) = side.params[name], split_leaf(name)
    stack, shape = param.shape[: param.stacked], param.shape[param.stacked :]
    form = param._replace(shape=shape, stacked=0)
    usual = "bias" if param.role == "bias" else "weight"
    if leaf.startswith("in_proj") and stack[-1:] == (3,):  # torch's MultiheadAttention.
        for position, meaning in enumerate(words.QKV):
            yield _Part(name, f"{layer}/{meaning}", usual, stack[:-1], form, (position,))
    elif param.role in ("kernel", "bias") and (size := _third(layer, side)):
        form, above = form._replace(shape=(size, *shape[1:])), split_leaf(layer)[0]
        for position, meaning in enumerate(words.QKV):
            rows = slice(position * size, (position + 1) * size)
            yield _Part(name, f"{above}/{meaning}", usual, stack, form, (rows,))
    elif param.bare or not (stem := words.stem(leaf)) or _is_of_layer(leaf, param):
        yield _Part(name, layer, leaf, stack, form, ())
    else:
        yield _Part(name, f"{layer}/{stem}", usual, stack, form, ())


def _is_of_layer(leaf: str, param: Param) -> bool:
    return (
        param.role in ("norm", "other")
        or leaf in ("embedding", "embeddings")
        or bool(words.words(leaf) & _RECURRENT)
    )


def _third(layer: str, side: Side) -> int:
    """The width of a dense layer that computes query, key and value at once; else 0."""
    own = split_leaf(layer)[1]
    if words.in_attention(own) != words.FUSED and own != "c_attn":
        return 0
    for name, param in side.params.items():
        if split_leaf(name)[0] == layer and param.role == "kernel" and not param.bare:
            outputs, *inputs = param.shape[param.stacked :]
            return inputs[0] if len(inputs) == 1 and outputs == 3 * inputs[0] else 0
    return 0


def _common_stacks(every: list[list[_Part]]) -> list[dict[str, int]]:
    """For each layer of each side, how many of its innermost stacked axes the other has too."""
    stacks: list[dict[str, Shape]] = []
    kinds: list[dict[str, frozenset]] = []
    for parts in every:
        stacks.append({})
        kinds.append({})
        for part in parts:
            stacks[-1][part.layer] = min(
                stacks[-1].get(part.layer, part.stack), part.stack, key=len
            )
            kinds[-1][part.layer] = kinds[-1].get(part.layer, frozenset()) | {part.form[:2]}
    kept: list[dict[str, int]] = [{}, {}]
    for depth in range(max((len(x) for each in stacks for x in each.values()), default=0), 0, -1):
        keys = [
            {n: (kind[n], x[-depth:]) for n, x in each.items() if len(x) >= depth and n not in done}
            for each, kind, done in zip(stacks, kinds, kept, strict=True)
        ]
        counts = [collections.Counter[object](), collections.Counter[object]()]
        for count, key, each in zip(counts, keys, stacks, strict=True):
            for layer in key:
                count[key[layer]] += math.prod(each[layer][:-depth])
        for done, key in zip(kept, keys, strict=True):
            done |= {layer: depth for layer, x in key.items() if counts[0][x] == counts[1][x]}
    return kept


def _unstacked(side: Side, parts: list[_Part], kept: Mapping[str, int]) -> Cut:
    taken = {part.param for part in parts}
    params = {name: param for name, param in side.params.items() if name not in taken}
    pieces = {name: Piece(name) for name in params}
    stacks: dict[tuple[str, ...], set[Shape]] = collections.defaultdict(set)
    for part in parts:
        path = words.parts(part.layer)
        for end in range(len(path) + 1):
            stacks[tuple(path[:end])].add(part.stack)
    placed = []
    first: dict[tuple[str, ...], int] = {}
    for position, part in enumerate(parts):
        count = len(part.stack) - kept.get(part.layer, 0)
        form = part.form._replace(shape=part.stack[count:] + part.form.shape)
        path = words.parts(part.layer)
        owners = [_owner(path, part.stack[: axis + 1], stacks) for axis in range(count)]
        starts = [first.setdefault(tuple(path[:end]), position) for end in owners]
        for index in np.ndindex(part.stack[:count]):
            named = [*path, part.leaf]
            for end, number in reversed(list(zip(owners, index, strict=True))):
                named.insert(end, f"[{number}]")
            order = [x for pair in zip(starts, index, strict=True) for x in pair] + [position]
            at = (*index, *[slice(None)] * (len(part.stack) - count), *part.at)
            placed.append((order, "/".join(filter(None, named)), form, Piece(part.param, at)))
    for _, name, form, piece in sorted(placed, key=lambda x: x[0]):  # As if it were unrolled.
        params[name], pieces[name] = form, piece
    return Cut(side._replace(params=params), pieces)


def _owner(path: Sequence[str], stack: Shape, stacks: Mapping[tuple[str, ...], set[Shape]]) -> int:
    """The length of the shortest path under which everything is in this stack."""
    for end in range(len(path)):
        if all(x[: len(stack)] == stack for x in stacks[tuple(path[:end])]):
            return end
    return len(path)
