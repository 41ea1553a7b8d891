"""Updates the parameters whose matrices are shared out, so that one rank computes each.

In a round, the ranks run the first section on their shards and send each block to its owner. The
owner runs the middle and sends the results back, and the ranks finish on their shards. Owners keep
nothing between steps, so the state does not depend on the number of ranks.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from optiframe.base.ops import Array, known
from optiframe.plan.plan import Plan
from optiframe.rules import Scalars, Slots
from optiframe.state import compact
from optiframe.step import dealing, sections
from optiframe.step.dealing import ROUND_ELEMENTS, Block, Box, Load, overlap, shape_of
from optiframe.step.recording import APPLIES, PARAM
from optiframe.step.scalars import ParamScalars
from optiframe.step.sections import Arrays, Section, Sections
from optiframe_torch import batching, draws, ops, sharding
from optiframe_torch.batching import DEVICE_BATCH_ELEMENTS, HOST_BATCH_ELEMENTS, grouped
from optiframe_torch.ranks import Grid, split_axis
from optiframe_torch.slots import work_dtype
from optiframe_torch.step.eager import stacks

_Item = TypeVar("_Item")


class Task(NamedTuple):
    """One parameter's update."""

    number: int
    """Its index in the plan."""
    arrays: Slots
    grid: Grid
    scalars: ParamScalars
    row: int
    """Its row in the scalars that differ between parameters."""


def update(plan: Plan, tasks: Sequence[Task]) -> None:
    for each in _rounds(plan, tasks, ()):
        each.store(each.results())


def shares(plan: Plan, tasks: Sequence[Task], names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """What the parameters add to these totals, in parts that are the same on every rank."""
    for each in _rounds(plan, tasks, tuple(names)):
        yield from each.shares(each.results())


def _rounds(plan: Plan, tasks: Sequence[Task], totals: tuple[str, ...]) -> Iterator["_Round"]:
    # The tasks come in an order that a rank's private parameters may change.
    every = [_Param(plan, task, totals) for task in sorted(tasks, key=lambda task: task.number)]
    kinds = {
        at: (x.task.grid, x.like.device, x.like.dtype)
        for at, x in enumerate(every)
        if x.sections.whole or not totals
    }
    for alike in grouped(kinds):
        params, (grid, device, _) = [every[at] for at in alike], kinds[alike[0]]
        loads = tuple(param.load for param in params)
        with ops.without_autocast(device.type):
            for blocks in dealing.rounds(
                loads, grid.replicas.size, grid.shards.size, ROUND_ELEMENTS
            ):
                yield _Round(params, blocks)


class _Param:
    """This rank's part of a parameter and of its state."""

    def __init__(self, plan: Plan, task: Task, totals: tuple[str, ...]) -> None:
        cut, self._codes = sections.of(plan, task.number, totals), plan.codes(task.number)
        self.task, self.sections, param, shards = task, cut, task.arrays[PARAM], task.grid.shards
        self.arrays = {name: sharding.local(x) for name, x in task.arrays.items()}
        self.like = self.arrays[PARAM].new_empty((), dtype=work_dtype(param))
        self._xp = ops.TorchOps(self.like.device)
        axis, count = cut.order[0], math.prod(cut.stack)
        parts = cut.stack[0] if cut.stack and param.shape[axis] % cut.stack[0] == 0 else 1
        self.slices = count // parts
        """How many there are in a block."""
        size = param.numel() // shards.size * max(len(cut.before.writes), 1)
        size += count * sum(map(math.prod, cut.whole.values()))
        self.load = Load(
            tuple(param.shape), axis, parts, self.slices * cut.cost, size, split_axis(param)
        )
        self.shard = self.load.shard(shards.own, shards.size)
        self.shape = tuple(map(len, self.shard))
        self.kind = cut, id(task.scalars), self.load
        """Equal for parameters that can be stacked."""

    def read(self, name: str) -> Tensor:
        codes = {name: self._codes[name]} if name in self._codes else {}
        return compact.decoded(self._xp, codes, self.arrays, self.like)[name].to(self.like.dtype)

    def write(self, new: Slots) -> None:
        if (applies := self.scalar(APPLIES)) is not True:
            new = {name: self._xp.where(applies > 0, x, self.read(name)) for name, x in new.items()}
        if self._codes:
            new = compact.encoded(self._xp, self._codes, new, self.scalar(compact.DITHER))
        for name, x in stacks.set_apart(new, self.arrays).items():
            self.arrays[name].copy_(x)

    def scalar(self, name: str) -> Array:
        x = _scalars_of([self], [name])[name]
        return x if known(x) else x[0]

    def in_slices(self, block: Tensor) -> Tensor:
        return block.permute(self.sections.order).reshape(self.slices, *self.sections.shape)

    def as_block(self, slices: Tensor, box: Box) -> Tensor:
        order = self.sections.order
        turned = slices.reshape([len(box[axis]) for axis in order])
        return turned.permute([*map(order.index, range(len(order)))])


class _Round:
    """Pieces are known by their block and their array's key."""

    def __init__(self, params: Sequence[_Param], blocks: Sequence[Block]) -> None:
        self._params, self._like = params, params[0].like
        self._replicas, self._shards = params[0].task.grid
        self._blocks: dict[int, list[Block]] = {}
        """By each parameter's position."""
        self._owned: list[list[Block]] = [[] for _ in range(params[0].task.grid.size)]
        for block in blocks:
            self._blocks.setdefault(block.position, []).append(block)
            self._owned[block.owner].append(block)
        count = self._shards.size
        self._by_replica = [
            self._owned[at : at + count] for at in range(0, len(self._owned), count)
        ]
        """By replica and shard, the blocks that a rank owns."""
        self._has_branched = False
        """Whether a slot that seldom changes has changed. If none has, none is sent."""

    def _box(self, block: Block) -> Box:
        return self._params[block.position].load.block(block.part)

    def _pieces(self, blocks: Sequence[Block], shard: int, back: bool) -> dict[Any, Any]:
        """The shapes of what travels between these blocks' owner and a shard."""
        found: dict[Any, Any] = {}
        for block in blocks:
            param = self._params[block.position]
            shape = shape_of(self._box(block), param.load.shard(shard, self._shards.size))
            keys = param.sections.returned if back else param.sections.before.writes
            found |= {(block, key): shape for key in keys}
        return found

    def _changing(self, cut: Sections) -> dict[str, tuple[int, ...]]:
        return {n: x for n, x in cut.whole.items() if self._has_branched or n not in cut.seldom}

    def _whole(self, blocks: Sequence[Block]) -> dict[Any, Any]:
        return {
            (block, name): (self._params[block.position].slices, *shape)
            for block in blocks
            for name, shape in self._changing(self._params[block.position].sections).items()
        }

    def results(self) -> dict[Any, Tensor]:
        """For every block, this rank's share of what the middle computes."""
        shards, like, row = self._shards, self._like, self._by_replica[self._replicas.own]
        own, every = row[shards.own], range(shards.size)
        incoming = [self._pieces(own, shard, False) for shard in every]
        done = self._middle(own, shards.swapped(self._before(row), incoming, like))
        if any(self._params[at].sections.seldom for at in self._blocks):
            is_in_row = shards.have_any(self._has_branched, like)
            self._has_branched = self._replicas.have_any(is_in_row, like)

        def piece(block: Block, key: Any, shard: int) -> Tensor:
            box = self._params[block.position].load.shard(shard, shards.size)
            return done[block, key][overlap(self._box(block), box)]

        found = shards.gathered(
            {key: done[key] for key in self._whole(own)}, [*map(self._whole, row)], like
        )
        incoming = [self._pieces(blocks, shards.own, True) for blocks in row]
        if any(incoming):
            keys = incoming[shards.own]
            outgoing = [{(x, key): piece(x, key, shard) for x, key in keys} for shard in every]
            found |= {key: x for key, (x,) in shards.swapped(outgoing, incoming, like).items()}
        by_replica = ([block for blocks in each for block in blocks] for each in self._by_replica)
        incoming = [self._pieces(x, shards.own, True) | self._whole(x) for x in by_replica]
        return self._replicas.gathered(found, incoming, like)

    def _before(self, row: Sequence[Sequence[Block]]) -> list[dict[Any, Tensor]]:
        """For each owner among the shards, the pieces to send to it."""
        sent: dict[int, Arrays] = {}
        for positions in self._stacks_of_shards(
            sorted({x.position for blocks in row for x in blocks})
        ):
            params = [self._params[at] for at in positions]
            section = params[0].sections.before
            given = [{name: x.read(name) for name in section.reads} for x in params]
            sent |= zip(positions, _on_shards(section, params, given), strict=True)
        return [
            {
                (block, key): x[overlap(self._params[block.position].shard, self._box(block))]
                for block in blocks
                for key, x in sent[block.position].items()
            }
            for blocks in row
        ]

    def _middle(self, own: Sequence[Block], pieces: dict[Any, list[Tensor]]) -> dict[Any, Tensor]:
        def read(block: Block, key: Any) -> Tensor:
            param = self._params[block.position]
            if (block, key) in pieces:
                return param.in_slices(_joined(pieces.pop((block, key)), param.load.split))
            slot = param.read(key)
            slot = slot.reshape(-1, param.slices, *slot.shape[len(param.sections.stack) :])
            return slot[block.part]

        done = {}
        for blocks in self._stacks_of_blocks(own):
            params = [self._params[block.position] for block in blocks]
            cut, slices = params[0].sections, params[0].slices
            given = {key: _joined([read(x, key) for x in blocks], 0) for key in cut.middle.reads}
            shapes = dict.fromkeys(cut.returned, cut.shape) | cut.whole
            with contextlib.nullcontext() if cut.is_recorded else draws.refused(self._like.device):
                results = _run(cut.middle, params, slices, given, shapes, False)
            for key, stack in results.items():
                self._has_branched |= key in cut.seldom and not _is_same(stack, given.get(key))
                for block, param, x in zip(blocks, params, stack.split(slices), strict=True):
                    done[block, key] = (
                        x if key in cut.whole else param.as_block(x, self._box(block))
                    )
        return done

    def store(self, found: dict[Any, Tensor]) -> None:
        def read(position: int, key: Any) -> Tensor:
            param, blocks = self._params[position], self._blocks[position]
            if (blocks[0], key) not in found:
                return param.read(key)
            is_whole = key in param.sections.whole
            return _joined([found[x, key] for x in blocks], 0 if is_whole else param.load.axis)

        for positions in self._stacks_of_shards([*self._blocks]):
            params = [self._params[at] for at in positions]
            cut = params[0].sections
            given = [{key: read(at, key) for key in cut.after.reads} for at in positions]
            every = _on_shards(cut.after, params, given)
            for at, param, new in zip(positions, params, every, strict=True):
                for name, shape in self._changing(cut).items():
                    new[name] = read(at, name).reshape(cut.stack + shape)
                param.write(new)

    def shares(self, found: dict[Any, Tensor]) -> Iterator[tuple[str, Tensor]]:
        xp, parts = ops.TorchOps(self._like.device), dict[str, list[Tensor]]()
        for position, blocks in self._blocks.items():
            param = self._params[position]
            for name in param.sections.whole:
                share = _joined([found[block, name] for block in blocks], 0)
                flag = param.scalar(APPLIES) > 0
                parts.setdefault(name, []).append(xp.where(flag, share, torch.zeros_like(share)))
        return ((name, torch.cat(each)) for name, each in parts.items())

    def _stacks_of_shards(self, positions: Sequence[int]) -> Iterator[list[int]]:
        """The positions, in lists of the parameters whose shards run at once."""
        for alike in grouped({at: self._params[at].kind for at in positions}):
            yield from self._in_batches(alike, self._params[alike[0]].shape)

    def _stacks_of_blocks(self, blocks: Sequence[Block]) -> Iterator[list[Block]]:
        """The blocks, in lists of those that run at once. Unrecorded code may not suit `vmap`."""
        params = [self._params[block.position] for block in blocks]
        kinds = {at: x.kind if x.sections.is_recorded else at for at, x in enumerate(params)}
        for alike in grouped(kinds):
            param = params[alike[0]]
            shape = param.slices, *param.sections.shape
            yield from self._in_batches([blocks[at] for at in alike], shape)

    def _in_batches(self, items: list[_Item], shape: Sequence[int]) -> Iterator[list[_Item]]:
        limit = HOST_BATCH_ELEMENTS if self._like.is_cpu else DEVICE_BATCH_ELEMENTS
        most = max(limit // (math.prod(shape) or 1), 1)
        return (items[at : at + most] for at in range(0, len(items), most))


def _is_same(new: Tensor, old: Tensor | None) -> bool:
    return old is not None and new[0].is_set_to(old[0])


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat([*parts], axis) if parts[1:] else parts[0]


def _scalars_of(params: Sequence[_Param], names: Sequence[str] | None = None) -> Scalars:
    """The scalars of parameters of one kind. A tensor has a row for each, or is for all of them."""
    like, found = params[0].like, sections.named(params[0].task.scalars)
    for name in found if names is None else names:
        if not known(x := found[name]):
            x = torch.as_tensor(x).reshape(-1)
            rows = _joined([x[param.task.row, None] for param in params], 0) if len(x) > 1 else x
            found[name] = rows.to(like)
    return found


def _on_shards(section: Section, params: Sequence[_Param], given: Sequence[Arrays]) -> list[Arrays]:
    shape = params[0].shape
    if 0 in shape:
        return [dict.fromkeys(section.writes, x.like.new_empty(shape)) for x in params]
    stacked = {key: _joined([each[key][None] for each in given], 0) for key in section.reads}
    results = _run(section, params, 1, stacked, dict.fromkeys(section.writes, shape), True)
    return [{key: x[at] for key, x in results.items()} for at in range(len(params))]


def _run(
    section: Section,
    params: Sequence[_Param],
    slices: int,
    arrays: Arrays,
    shapes: Mapping[Any, Sequence[int]],
    on_shards: bool,
) -> Arrays:
    """Run a section on arrays whose first axis has `slices` items for each parameter."""
    like, count = params[0].like, len(params) * slices
    xp = (_OnShards if on_shards else ops.Replaying)(like.device, like.dtype, count > 1)
    values = {(True, key): x for key, x in arrays.items()}
    for name, x in _scalars_of(params).items():
        values[False, name] = x if known(x) else x[:, None].expand(len(params), slices).reshape(-1)

    def one(own: dict[Any, Array]) -> Arrays:
        given, k = ({key: x for (of, key), x in own.items() if of is y} for y in (True, False))
        results = section.run(xp, given, k)
        return {key: xp.convert(results[key], like).expand(shape) for key, shape in shapes.items()}

    return dict(batching.over_stacks(one, values, count))


class _OnShards(ops.Replaying):
    def broadcast(self, number: Array, shape: Sequence[int]) -> Array:
        """The graph's shapes are not the shard's, and element-wise operations need none."""
        return super().broadcast(number, ()) if known(number) else number
