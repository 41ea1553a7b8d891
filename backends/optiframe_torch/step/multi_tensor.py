"""The chain as torch operations, for every device and for whatever the kernel cannot take.

Small tensors are packed into one vector, so a step launches a few operations per bucket rather
than per tensor, and temporaries stay the size of a bucket or of one large tensor.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.chain import ArrayExecutor, Cohort, Plan, Rows, elementwise
from optiframe.chain.plan import SUM
from optiframe.chain.scalars import ParamScalars
from optiframe.chain.tallies import Tallies
from optiframe.rules import Scalars, Slots
from optiframe.stages.base import Flags
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import fused, sharding
from optiframe_torch.step.slots import fitted_slots, work_dtype

BUCKET_ELEMENTS = {"cpu": 2**17}
DEVICE_BUCKET_ELEMENTS = 2**24


def _usable_gradient(
    plan: Plan, index: int, param: Tensor, grad: Tensor, stacked: bool
) -> Tensor | Rows:
    if grad.layout == torch.strided:
        return sharding.placed_like(grad, param)
    if grad.is_sparse and grad.sparse_dim() == 1 and plan.takes_rows(index) and not stacked:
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
    # The CPU's norm adds in order, and loses digits on long vectors.
    xp = TorchOps(shards[0].device)
    return sharding.summed_over_shards([xp.sum_squares(xp.widen(g)) for g in shards], values)


class MultiTensor(ArrayExecutor):
    """One step's updates of the parameters in `indices`, in place."""

    @torch.no_grad()
    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        entries: Sequence[dict[str, Any]],
        tallies: Tallies,
        indices: Sequence[int],
        overlapping: set[int],
        members: int | None,
    ) -> None:
        super().__init__(xp, plan, params, [{}] * len(params), tallies)
        self._entries, self._indices, self._overlapping = entries, indices, overlapping
        self._stacked = members is not None
        self.grads: list[Any] = [None] * len(params)
        for i in indices:
            self.grads[i] = _usable_gradient(plan, i, params[i], grads[i], self._stacked)
            entries[i].update(fitted := fitted_slots(plan, i, params[i], entries[i], members))
            self.slots[i] = {name: x for name, x in fitted.items() if name != SUM}

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        param, slots = self.params[index], self.slots[index]
        if rows is None:
            return param, slots
        return param.index_select(0, rows), {n: x.index_select(0, rows) for n, x in slots.items()}

    def write(self, index: int, param: Array | None, slots: Slots, rows: Array = None) -> None:
        for place, value in _writes(self.params[index], self.slots[index], param, slots):
            if rows is None:
                place.copy_(sharding.placed_like(value, place))
            else:
                place.index_copy_(0, rows, value)

    @torch.no_grad()
    def square_sum(self) -> Array:
        sums = _square_sums([self.grads[i] for i in self._indices], self._stacked)
        device = next((x.device for x in sums if not x.is_cpu), sums[0].device)
        every = torch.stack([x.to(device) for x in sums]).to(TorchOps(device).wide)
        if self.xp is NUMPY:
            every = every.numpy() if self._stacked else every.tolist()
        if self.plan.needs_tensor_norms:
            self.squares = dict(zip(self._indices, every, strict=True))
        return sum(every) if isinstance(every, list) else every.sum(0)

    @torch.no_grad()
    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        plan, k, flags = self.plan, scalars.k, scalars.flags
        recording = None if self._stacked else elementwise.record(plan, cohort)
        local = recording and not (recording.program.sums or plan.needs_tensor_norms)
        packable: dict[Any, list[int]] = {}
        for i in indices:
            param, grad = self.params[i], self.grads[i]
            lazy = elementwise.has_lazy_rows(cohort, plan.infos[i])
            if isinstance(grad, Rows):
                xp, first = TorchOps(param.device), flags.get("first", False)
                self.write(i, None, elementwise.started(xp, cohort, param, self.slots[i], first))
                self.update_one(xp, cohort, i, k, flags)
            elif local and not (lazy or param.is_neg() or i in self._overlapping):
                # In a bucket, the last write to shared memory would undo the others.
                packable.setdefault((param.device, param.dtype, grad.dtype), []).append(i)
            elif recording and not lazy and sharding.is_sharded(param):
                self._update_shard(cohort, i, self.with_norm(k, i), flags)
            else:
                self._update_whole(cohort, i, self.with_norm(k, i), flags)
        for alike in packable.values():
            params, grads, slots = self._shards(alike)
            if not fused.update(cohort, scalars, params, grads, slots):
                for bucket in _buckets(params):
                    chosen = {name: column[bucket] for name, column in slots.items()}
                    self._update_packed(
                        cohort, alike[0], params[bucket], grads[bucket], chosen, scalars
                    )

    def _shards(self, indices: list[int]) -> tuple[list[Tensor], list[Tensor], dict[str, Any]]:
        params, grads = ([sharding.local(x[i]) for i in indices] for x in (self.params, self.grads))
        names = self.slots[indices[0]]
        return (
            params,
            grads,
            {n: [sharding.local(self.slots[i][n]) for i in indices] for n in names},
        )

    def _chain(
        self, xp: TorchOps, cohort: Cohort, index: int, arrays: Any, k: Scalars, flags: Flags
    ) -> tuple[Tensor, Slots]:
        p, g, s = arrays
        u = elementwise.update(xp, cohort, self.plan.infos[index], p, g, s, k, flags)
        return u.param(xp), u.new

    def _update_packed(
        self,
        cohort: Cohort,
        index: int,
        params: list[Tensor],
        grads: list[Tensor],
        slots: dict[str, list[Tensor]],
        scalars: ParamScalars,
    ) -> None:
        p, g, s = _pack(params), _pack(grads), {name: _pack(x) for name, x in slots.items()}
        new = self._chain(TorchOps(p.device), cohort, index, (p, g, s), scalars.k, scalars.flags)
        origins = {id(p): params} | {id(s[name]): slots[name] for name in s}
        for place, packed in _writes(p, s, *new):
            targets = origins[id(place)]
            pieces = [packed] if len(targets) == 1 else packed.split([x.numel() for x in targets])
            torch._foreach_copy_(
                targets, [x.view_as(t) for x, t in zip(pieces, targets, strict=True)]
            )

    def _update_shard(self, cohort: Cohort, index: int, k: Scalars, flags: Flags) -> None:
        """For a rule that needs only norms of the whole tensor, so that nothing is gathered."""
        (p,), (g,), columns = self._shards([index])
        s, xp = {name: x for name, (x,) in columns.items()}, sharding.ShardOps(self.params[index])
        for place, value in _writes(p, s, *self._chain(xp, cohort, index, (p, g, s), k, flags)):
            place.copy_(value)

    def _update_whole(self, cohort: Cohort, index: int, k: Scalars, flags: Flags) -> None:
        (p, s), g, info = self.read(index), self.grads[index], self.plan.infos[index]
        xp, whole = TorchOps(p.device, vmapped=self._stacked), sharding.whole
        follows = (
            cohort.having("after_rule")
            or cohort.rule.lazy
            or flags.get("first", False) is not False
        )
        if not (follows or self._stacked or sharding.is_sharded(p)):
            u = elementwise.descend(xp, cohort, info, p, g, s, k, flags["applies"])
            # Taking a fresh tensor as the slot spares a copy. Anything else may alias an input.
            inputs = set(map(id, (p, g, *s.values())))
            for name, x in u.new.items():
                fresh = x is s[name] or (id(x) not in inputs and not x._is_view())
                self._entries[index][name] = x if fresh else x.clone()
                inputs.add(id(x))
            p.add_(u.change)
            return
        arrays = (whole(p), whole(g), {name: whole(x) for name, x in s.items()})
        if not self._stacked:
            self.write(index, *self._chain(xp, cohort, index, arrays, k, flags))
            return

        def member(arrays: Any, member_k: Scalars, member_flags: Flags) -> tuple[Tensor, Slots]:
            return self._chain(xp, cohort, index, arrays, k | member_k, flags | member_flags)

        varying = (
            {name: _per_member(x, p, xp) for name, x in values.items() if not known(x)}
            for values in (k, flags)
        )
        self.write(index, *torch.func.vmap(member)(arrays, *varying))


def _writes(p: Tensor, s: Slots, param: Tensor | None, new: Slots) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a place and its value. A rule may return one of its inputs as another slot, which an
    earlier write would spoil, so that one is copied."""
    inputs = set(map(id, (p, *s.values())))
    pairs = [*((s[name], x) for name, x in new.items()), (p, p if param is None else param)]
    return [(place, x.clone() if id(x) in inputs else x) for place, x in pairs if x is not place]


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
