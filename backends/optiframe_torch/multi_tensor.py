"""The chain as torch operations, for every device and for whatever the kernel cannot take.

Small tensors are packed into one vector, so a step launches a few operations per bucket rather
than per tensor, and temporaries stay the size of a bucket or of one large tensor.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain import Cohort, Plan, Rows, Tick, elementwise
from optiframe.chain.elementwise import Moved
from optiframe.chain.step import takes_rows, update_rows, with_own_clip
from optiframe.chain.tick import Events
from optiframe.ops import NUMPY, Array, Ops, known
from optiframe.rules import Scalars, Slots
from optiframe_torch import fused, sharding
from optiframe_torch.ops import TorchOps
from optiframe_torch.route import traced_chain
from optiframe_torch.slots import fitted_slots, work_dtype

BUCKET_ELEMENTS = {"cpu": 2**17}
DEVICE_BUCKET_ELEMENTS = 2**24


def _usable_gradient(
    plan: Plan, index: int, param: Tensor, grad: Tensor, stacked: bool
) -> Tensor | Rows:
    if grad.layout == torch.strided:
        return sharding.placed_like(grad, param)
    if grad.is_sparse and grad.sparse_dim() == 1 and takes_rows(plan, index) and not stacked:
        grad = grad.coalesce()
        return Rows(grad.indices()[0], grad.values())
    return grad.to_dense()


def _square_sums(grads: Sequence[Tensor | Rows], stacked: bool) -> list[Tensor]:
    """Each gradient's sum of squares, over all shards; one for each member if stacked."""
    values = [g.values if isinstance(g, Rows) else g for g in grads]
    shards = [sharding.local(g) for g in values]
    if stacked:
        return [g.to(work_dtype(g)).reshape(len(g), -1).square().sum(1) for g in shards]
    if all(g.dtype == shards[0].dtype and not g.is_cpu for g in shards):
        norms = torch._foreach_norm(shards, 2, work_dtype(shards[0]))
        return sharding.summed_over_shards(torch._foreach_mul(norms, norms), values)
    xp = TorchOps(
        shards[0].device
    )  # The CPU's norm adds in order, and loses digits on long vectors.
    return sharding.summed_over_shards([xp.sum_squares(xp.widen(g)) for g in shards], values)


class MultiTensor:
    """One step's updates. It is also the `Store` through which sparse rows are written."""

    @torch.no_grad()
    def __init__(
        self,
        plan: Plan,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        indices: Sequence[int],
        state: Any,
        members: int | None,
        scalar_ops: Ops,
    ) -> None:
        self.plan, self.params, self.members, self._state = plan, params, members, state
        stacked = members is not None
        self.grads = {i: _usable_gradient(plan, i, params[i], grads[i], stacked) for i in indices}
        self.slots: dict[int, Slots] = {}
        for i in indices:
            entry = state[params[i]]
            entry.update(fitted := fitted_slots(plan, i, params[i], entry, members))
            self.slots[i] = {name: x for name, x in fitted.items() if name != "accumulated"}
        self.square_sum: Array = 0.0
        self._squares: dict[int, Array] = {}
        if plan.needs_norm:
            sums = _square_sums(list(self.grads.values()), stacked)
            device = next((x.device for x in sums if not x.is_cpu), sums[0].device)
            every = torch.stack([x.to(device) for x in sums]).to(TorchOps(device).wide)
            if scalar_ops is NUMPY:
                every = every.numpy() if stacked else every.tolist()
            self.square_sum = sum(every) if isinstance(every, list) else every.sum(0)
            self._squares = dict(zip(indices, every, strict=True))

    @torch.no_grad()
    def update(
        self, cohort: Cohort, indices: list[int], tick: Tick, k: Scalars, overlapping: set[int]
    ) -> None:
        plan = self.plan
        traced = traced_chain(plan, indices[0])
        local = traced is not None and not traced.program.sums and self.members is None
        per_tensor = plan.spec.clip_norm is not None and plan.spec.clip_norm.per_tensor
        packable: dict[Any, list[int]] = {}
        for i in indices:
            param, grad = self.params[i], self.grads[i]
            own = with_own_clip(plan, tick, k, self._squares.get(i))
            if isinstance(grad, Rows):
                update_rows(TorchOps(param.device), plan, cohort, i, self, grad, own, tick)
            elif i in overlapping:  # In a bucket, the last write would undo the others.
                self._update_whole(cohort, i, tick, own)
            elif not local or per_tensor or elementwise.has_lazy_rows(cohort, plan.infos[i]):
                by_shard = traced is not None and self.members is None and not cohort.rule.lazy
                if by_shard and sharding.is_sharded(param):
                    self._update_shard(cohort, i, tick, own)
                else:
                    self._update_whole(cohort, i, tick, own)
            else:
                packable.setdefault((param.device, param.dtype, grad.dtype), []).append(i)
        for alike in packable.values():
            params, grads, slots = self._shards(alike)
            if not fused.update(plan.spec, cohort, tick, params, grads, slots):
                for bucket in _buckets(params):
                    chosen = {name: column[bucket] for name, column in slots.items()}
                    self._update_packed(
                        cohort, alike[0], tick, k, params[bucket], grads[bucket], chosen
                    )

    def _shards(
        self, indices: list[int]
    ) -> tuple[list[Tensor], list[Tensor], dict[str, list[Tensor]]]:
        local = sharding.local
        slots = {
            name: [local(self.slots[i][name]) for i in indices] for name in self.slots[indices[0]]
        }
        return (
            [local(self.params[i]) for i in indices],
            [local(self.grads[i]) for i in indices],
            slots,
        )

    def _moved(
        self,
        xp: TorchOps,
        cohort: Cohort,
        index: int,
        arrays: tuple[Tensor, Tensor, Slots],
        k: Scalars,
        flags: Sequence[Array],
    ) -> tuple[Tensor, Slots]:
        applies, *events = flags
        moved = elementwise.update(
            xp, self.plan.spec, cohort, self.plan.infos[index], *arrays, k, Events(*events), applies
        )
        return moved.param, moved.slots

    def _update_packed(
        self,
        cohort: Cohort,
        index: int,
        tick: Tick,
        k: Scalars,
        params: list[Tensor],
        grads: list[Tensor],
        slots: dict[str, list[Tensor]],
    ) -> None:
        arrays = (_pack(params), _pack(grads), {name: _pack(x) for name, x in slots.items()})
        xp = TorchOps(params[0].device)
        param, new = self._moved(xp, cohort, index, arrays, k, (tick.applies, *tick.events))
        results = [(slots[name], value) for name, value in new.items()] + [(params, param)]
        for targets, packed in _unaliased(results, [arrays[0], *arrays[2].values()]):
            pieces = [packed] if len(targets) == 1 else packed.split([x.numel() for x in targets])
            torch._foreach_copy_(
                targets, [x.view_as(t) for x, t in zip(pieces, targets, strict=True)]
            )

    def _update_shard(self, cohort: Cohort, index: int, tick: Tick, k: Scalars) -> None:
        """For a rule that needs only norms of the whole tensor, so that nothing is gathered."""
        target, grad = sharding.local(self.params[index]), sharding.local(self.grads[index])
        slots = {name: sharding.local(x) for name, x in self.slots[index].items()}
        xp, flags = sharding.ShardOps(self.params[index]), (tick.applies, *tick.events)
        param, new = self._moved(xp, cohort, index, (target, grad, slots), k, flags)
        results = [(slots[name], value) for name, value in new.items()] + [(target, param)]
        for place, value in _unaliased(results, [target, *slots.values()]):
            place.copy_(value)

    def _update_whole(self, cohort: Cohort, index: int, tick: Tick, k: Scalars) -> None:
        target, slots = self.params[index], self.slots[index]
        arrays = (target, self.grads[index], slots)
        spec, plain = self.plan.spec, self.members is None and not sharding.is_sharded(target)
        if plain and not (spec.lookahead or spec.moving_average or cohort.rule.lazy):
            xp, info = TorchOps(target.device), self.plan.infos[index]
            _, change, new = elementwise.descend(xp, cohort, info, *arrays, k, tick.applies)
            # Taking a fresh tensor as the slot spares a copy. Anything else may alias an input.
            inputs = set(map(id, (target, arrays[1], *slots.values())))
            for name, x in new.items():
                fresh = x is slots[name] or (id(x) not in inputs and not x._is_view())
                self._state[target][name] = x if fresh else x.clone()
                inputs.add(id(x))
            target.add_(change)
            return
        if sharded := sharding.is_sharded(target):
            whole = sharding.whole
            arrays = (whole(target), whole(arrays[1]), {n: whole(x) for n, x in slots.items()})
        if self.members is None:
            flags = (tick.applies, *tick.events)
            param, new = self._moved(TorchOps(target.device), cohort, index, arrays, k, flags)
        else:
            param, new = self._moved_members(cohort, index, arrays, k, tick)
        results = [(slots[name], x) for name, x in new.items() if x is not slots[name]]
        for place, value in _unaliased([*results, (target, param)], [target, *slots.values()]):
            place.copy_(sharding.placed_like(value, place) if sharded else value)

    def _moved_members(
        self,
        cohort: Cohort,
        index: int,
        arrays: tuple[Tensor, Tensor, Slots],
        k: Scalars,
        tick: Tick,
    ) -> tuple[Tensor, Slots]:
        xp = TorchOps(arrays[0].device, vmapped=True)
        values: dict[Any, Array] = dict(enumerate((tick.applies, *tick.events)))
        values.update(k)
        varying = {n: _per_member(x, arrays[0], xp) for n, x in values.items() if not known(x)}

        def one(arrays: Any, varying: dict[Any, Tensor]) -> tuple[Tensor, Slots]:
            own = values | varying
            flags = [own[position] for position in range(3)]
            return self._moved(xp, cohort, index, arrays, {n: own[n] for n in k}, flags)

        return torch.func.vmap(one)(arrays, varying)

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        param, slots = self.params[index], self.slots[index]
        if rows is None:
            return param, slots
        return param.index_select(0, rows), {n: x.index_select(0, rows) for n, x in slots.items()}

    def write(self, index: int, moved: Moved, rows: Array = None) -> None:
        pairs = [(self.slots[index][name], value) for name, value in moved.slots.items()]
        for place, value in [*pairs, (self.params[index], moved.param)]:
            if rows is None:
                place.copy_(value)
            else:
                place.index_copy_(0, rows, value)


def _unaliased(results: list[tuple[Any, Tensor]], inputs: list[Tensor]) -> list[tuple[Any, Tensor]]:
    """A rule may return one of its inputs as another slot, which an earlier write would spoil."""
    taken = set(map(id, inputs))
    return [(place, x.clone() if id(x) in taken and x is not place else x) for place, x in results]


def _per_member(value: Any, stacked: Tensor, xp: TorchOps) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value))
        value = value.to(xp.wide) if value.is_floating_point() else value
    return value.to(stacked.device).expand(len(stacked))


def _pack(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([x.reshape(-1) for x in tensors])


def _buckets(tensors: Sequence[Tensor]) -> Iterator[slice]:
    limit = BUCKET_ELEMENTS.get(tensors[0].device.type, DEVICE_BUCKET_ELEMENTS)
    start = size = 0
    for position, x in enumerate(tensors):
        if position > start and size + x.numel() > limit:
            yield slice(start, position)
            start, size = position, 0
        size += x.numel()
    yield slice(start, len(tensors))
