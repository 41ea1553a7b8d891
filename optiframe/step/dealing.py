"""Deals matrices out to their owners. Each rank works this out for itself, with the same result."""

import collections
import functools
import heapq
from collections.abc import Sequence
from typing import NamedTuple

ROUND_ELEMENTS = 2**27
"""About how many elements a rank or device exchanges in one round. It bounds the temporaries, and
is large enough to keep the links busy."""
Box = tuple[range, ...]
"""The positions that a block of a tensor has along each axis."""


class Load(NamedTuple):
    """A parameter, as `parts` equal blocks along `axis`. Each block may have another owner."""

    shape: tuple[int, ...]
    axis: int
    parts: int
    cost: int
    """That of one block."""
    size: int
    """The elements that a rank holds of the parameter during an exchange."""
    split: int
    """The axis along which it is sharded."""

    def block(self, part: int) -> Box:
        length = self.shape[self.axis] // self.parts
        return self._box(self.axis, part * length, (part + 1) * length)

    def shard(self, number: int, count: int) -> Box:
        """The shards have one length, apart from the last ones, which may be short or empty."""
        length = -(-self.shape[self.split] // count)
        return self._box(self.split, number * length, (number + 1) * length)

    def _box(self, axis: int, start: int, stop: int) -> Box:
        every = enumerate(map(range, self.shape))
        return tuple(along[start:stop] if at == axis else along for at, along in every)


class Block(NamedTuple):
    position: int
    """That of its parameter among the loads."""
    part: int
    owner: int


def overlap(a: Box, b: Box) -> tuple[slice, ...]:
    """The index of the part of `a` that lies in `b`."""
    pairs = zip(a, b, strict=True)
    return tuple(slice(max(y.start - x.start, 0), max(y.stop - x.start, 0)) for x, y in pairs)


def shape_of(a: Box, b: Box) -> tuple[int, ...]:
    """The shape of their overlap."""
    return tuple(len(along[index]) for along, index in zip(a, overlap(a, b), strict=True))


@functools.lru_cache(16)
def rounds(loads: tuple[Load, ...], replicas: int, shards: int, limit: int) -> list[list[Block]]:
    """The blocks that are exchanged together. Rank r holds shard `r % shards`.

    A round takes all shapes, since every rank waits for the slowest. It ends once it has `limit`
    elements and each rank has as many blocks, or twice as many elements and each rank has one.
    """
    ranks, found, chosen, size, count = replicas * shards, [], [], 0, 0
    for position in sorted(range(len(loads)), key=lambda at: -loads[at].cost):
        chosen.append(position)
        size, count = size + loads[position].size, count + loads[position].parts
        if count >= ranks and size >= (2 * limit if count % ranks else limit):
            found.append(chosen)
            chosen, size, count = [], 0, 0
    return [_dealt(loads, each, ranks, shards) for each in (*found, chosen) if each]


def _dealt(loads: Sequence[Load], chosen: list[int], ranks: int, shards: int) -> list[Block]:
    """The costliest blocks go first, each to the rank that has the least to do."""
    work, blocks = [(0, rank) for rank in range(ranks)], []
    for position in chosen:
        load, places = loads[position], collections.Counter[int]()
        for _ in range(load.parts):
            done, rank = work[0]
            heapq.heapreplace(work, (done + load.cost, rank))
            places[rank] += 1
        # A slice stays with a rank that holds its first row, if that rank has a place for it.
        owners, length = dict[int, int](), len(load.shard(0, shards)[load.split])
        for part in range(load.parts):
            holders = range(load.block(part)[load.split].start // length, ranks, shards)
            if free := [rank for rank in holders if places[rank]]:
                owners[part] = free[0]
                places[free[0]] -= 1
        others = places.elements()
        for part in range(load.parts):
            blocks.append(Block(position, part, owners[part] if part in owners else next(others)))
    return blocks
