"""The ranks that share a parameter's matrices out, and what passes between them."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optiframe_torch import sharding

Pieces = Mapping[Any, Tensor]
Shapes = Mapping[Any, Sequence[int]]
"""What a rank expects of another, in the order in which that one lists its pieces."""
_ARRIVALS = "optiframe/arrivals"


class Ranks(NamedTuple):
    """A process group, with this rank's place in it. The default is a rank on its own."""

    group: Any = None
    size: int = 1
    own: int = 0
    device_type: str | None = None
    """Where the group exchanges, if that may differ from where the tensors are."""

    @classmethod
    def of(cls, group: Any, device_type: str | None = None) -> "Ranks":
        return cls(group, dist.get_world_size(group), dist.get_rank(group), device_type)

    def swapped(
        self, outgoing: Sequence[Pieces], incoming: Sequence[Shapes], like: Tensor
    ) -> dict[Any, list[Tensor]]:
        """Give each rank its pieces, in one all-to-all. Returns what came, by key and by rank."""
        arrived = outgoing
        if self.size > 1:
            sent = self._packed([x for pieces in outgoing for x in pieces.values()], like)
            sizes = [*map(_size, incoming)]
            received = sent.new_empty(sum(sizes))
            counts = [sum(map(Tensor.numel, pieces.values())) for pieces in outgoing]
            dist.all_to_all_single(received, sent, sizes, counts, self.group)
            arrived = [*map(_unpacked, received.to(like.device).split(sizes), incoming)]
        found: dict[Any, list[Tensor]] = {}
        for pieces in arrived:
            for key, x in pieces.items():
                found.setdefault(key, []).append(x)
        return found

    def gathered(self, own: Pieces, incoming: Sequence[Shapes], like: Tensor) -> dict[Any, Tensor]:
        """The pieces of all ranks, from one all-gather, which is at most half padding."""
        if self.size == 1 or not any(incoming):
            return dict(own)
        sizes, pieces = [*map(_size, incoming)], [*map(own.__getitem__, incoming[self.own])]
        if self.size * (length := max(sizes)) > 2 * sum(sizes):
            length = -(-sum(sizes) // self.size)
            sent = self._evened(self._packed(pieces, like), sizes, length)
            starts = [*itertools.accumulate(sizes[:-1], initial=0)]
        else:
            sent = self._packed([*pieces, like.new_zeros(length - sizes[self.own])], like)
            starts = [rank * length for rank in range(self.size)]
        received = sent.new_empty(self.size * length)
        if length:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(received, sent, self.group)
        received = received.to(like.device)
        rows = map(_unpacked, (received[start:] for start in starts), incoming)
        return {key: x for pieces in rows for key, x in pieces.items()}

    def _evened(self, flat: Tensor, sizes: Sequence[int], length: int) -> Tensor:
        """This rank's `length` elements of all ranks' vectors laid end to end."""
        starts = [*itertools.accumulate(sizes, initial=0)]

        def count(source: int, target: int) -> int:
            stop = min(starts[source + 1], (target + 1) * length)
            return max(stop - max(starts[source], target * length), 0)

        incoming = [count(rank, self.own) for rank in range(self.size)]
        outgoing = [count(self.own, rank) for rank in range(self.size)]
        received = flat.new_zeros(length)
        dist.all_to_all_single(received[: sum(incoming)], flat, incoming, outgoing, self.group)
        return received

    def all_arrive(self) -> bool:
        """Wait for all ranks to call this. If one is too late, every rank gets False.

        They meet in the group's store. A collective would pair with whichever one a missing rank
        starts next, and a group of our own could not be made without all processes taking part.
        """
        if dist.get_backend(self.group) in ("fake", "mpi"):  # These have no working store.
            return True
        store: Any = dist.distributed_c10d._get_process_group_store(self.group)
        meeting, earlier = divmod(store.add(_ARRIVALS, 1) - 1, self.size)
        key, is_last = f"{_ARRIVALS}/{meeting}", earlier == self.size - 1
        if not is_last:
            # Half the time, so that this ends before the missing rank's own collective does.
            with contextlib.suppress(RuntimeError):
                store.wait([key], store.timeout / 2)
        # The first word stands, so a rank that comes just too late agrees with the others.
        are_all_here = store.compare_set(key, "", "all" if is_last else "some") == b"all"
        if is_last and are_all_here:
            store.delete_key(f"{_ARRIVALS}/{meeting - 1}")
        return bool(are_all_here)

    def contrasted(
        self, numbers: Sequence[int], flags: Sequence[bool], device: torch.device
    ) -> list[bool]:
        """Whether each number differs between the ranks, then whether any has set each flag."""
        both = torch.tensor([*numbers, *(-x for x in numbers), *flags], device=device)
        dist.all_reduce(both, dist.ReduceOp.MAX, self.group)
        found, count = both.tolist(), len(numbers)
        differ = [found[at] != -found[count + at] for at in range(count)]
        return [*differ, *map(bool, found[2 * count :])]

    def have_any(self, flag: bool, like: Tensor) -> bool:
        """Whether the flag is set on any rank. This waits for the device."""
        if self.size == 1:
            return flag
        dist.all_reduce(count := self._packed([like.new_full((), flag)], like), group=self.group)
        return bool(count)

    def _packed(self, pieces: Sequence[Tensor], like: Tensor) -> Tensor:
        flat = torch.cat([like.new_empty(0), *(x.reshape(-1) for x in pieces)])
        return flat if self.device_type in (None, like.device.type) else flat.to(self.device_type)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _unpacked(flat: Tensor, shapes: Shapes) -> Pieces:
    sizes = [*map(math.prod, shapes.values())]
    parts = flat[: sum(sizes)].split(sizes)
    return {key: x.view(shape) for (key, shape), x in zip(shapes.items(), parts, strict=True)}


class Grid(NamedTuple):
    """FSDP2 has only shards, DDP only replicas, and HSDP both."""

    replicas: Ranks = Ranks()
    shards: Ranks = Ranks()

    @property
    def size(self) -> int:
        return self.replicas.size * self.shards.size

    @classmethod
    def of(cls, param: Any) -> "Grid":
        """That of a DTensor. It has one rank if the shards are not plain runs along one axis."""
        mesh, replicas, shards = param.device_mesh, [Ranks()], list[Ranks]()
        for at, placement in enumerate(param.placements):
            if mesh.size(at) > 1:
                if not placement.is_replicate() and (shards or not sharding.is_plain(placement)):
                    return cls()
                ranks = Ranks.of(mesh.get_group(at), mesh.device_type)
                (replicas if placement.is_replicate() else shards).append(ranks)
        return cls(max(replicas, key=lambda ranks: ranks.size), *shards)


def split_axis(param: Any) -> int:
    """The axis along which a grid's shards lie."""
    if not sharding.is_sharded(param):
        return 0
    pairs = zip(param.device_mesh.shape, param.placements, strict=True)
    return next((x.dim % param.ndim for size, x in pairs if size > 1 and x.is_shard()), 0)
