"""Sends each parameter that falls back to the quickest of torch's operations that can take it.

The number of calls grows with every 2^27 elements, which bounds the temporaries. Inside a call with
a factor for each tensor, such as LAMB's, torch still launches once per tensor.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.plan.plan import SAMPLE, SUM, Cohort, Plan
from optiframe.rules import Scalars, Slots
from optiframe.state.tallies import Tallies
from optiframe.step import elementwise, recording
from optiframe.step.executor import ArrayExecutor, Job, Rows
from optiframe.step.recording import GRADIENT, PARAM
from optiframe.step.scalars import ParamScalars
from optiframe_torch import capture, sharding
from optiframe_torch.batching import DEVICE_BATCH_ELEMENTS, HOST_BATCH_ELEMENTS
from optiframe_torch.ops import TorchOps
from optiframe_torch.slots import fitted_slots
from optiframe_torch.step.eager import foreach, fused, whole

BUCKET_ELEMENTS = {"cpu": 2**17}
DEVICE_BUCKET_ELEMENTS = 2**27
"""Temporaries are as large as a bucket. The CPU's fit its cache, and a device's hold GPT-2."""


def _usable_gradient(
    plan: Plan, index: int, param: Tensor, grad: Tensor, stacked: bool
) -> Tensor | Rows:
    if grad.layout == torch.strided:
        return sharding.placed_like(grad, param)
    capture.refuse("a sparse gradient", "")
    grad = TorchOps(grad.device).widen(grad)  # In bfloat16, the sum of a repeated row would stall.
    if grad.is_sparse and grad.sparse_dim() == 1 and plan.takes_rows(index) and not stacked:
        grad = grad.coalesce()
        return Rows(grad.indices()[0], grad.values())
    return grad.to_dense()


def _square_sums(grads: Sequence[Tensor | Rows], members: int | None, xp: Ops) -> list[Tensor]:
    """Each gradient's sum of squares, over all shards; one for each member if stacked."""
    values = [g.values if isinstance(g, Rows) else g for g in grads]
    shards = [sharding.local(g) for g in values]
    if xp is NUMPY and not members:  # On the CPU a dot product is the quickest.
        xp = TorchOps(shards[0].device)
        return sharding.summed_over_shards([xp.sum_squares(xp.widen(g)) for g in shards], values)
    sums: dict[int, Tensor] = {}
    for alike in _grouped({i: (x.device, x.dtype) for i, x in enumerate(shards)}):
        found = foreach.sums_of_squares([shards[i] for i in alike], members)
        found = found.to(TorchOps(found.device).wide)
        sums.update(zip(alike, found if members else found[:, 0], strict=True))
    return sharding.summed_over_shards([sums[i] for i in range(len(shards))], values)


def _grouped(kinds: dict[int, Any]) -> list[list[int]]:
    alike: dict[Any, list[int]] = {}
    for position, kind in kinds.items():
        alike.setdefault(kind, []).append(position)
    return list(alike.values())


def of_some(scalars: ParamScalars, positions: Sequence[int]) -> ParamScalars:
    """The scalars of the parameters at `positions`, among those that they were computed for."""
    k, flags, t = (
        foreach.picked(values, positions) for values in (scalars.k, scalars.flags, {"t": scalars.t})
    )
    return dataclasses.replace(scalars, k=k, flags=flags, **t)


def add(pairs: Sequence[tuple[Tensor, Tensor]], active: Array) -> None:
    """Add each gradient to its sum, where `active`."""
    for total, grad in pairs:
        if grad.layout != torch.strided and known(active):
            total.add_(grad)
    pairs = [x for x in pairs if x[1].layout == torch.strided or not known(active)]
    for alike in _grouped({i: (total.device, grad.dtype) for i, (total, grad) in enumerate(pairs)}):
        totals, grads = ([sharding.local(pairs[i][n]) for i in alike] for n in (0, 1))
        xp = TorchOps(totals[0].device)
        dense = [x if x.layout == torch.strided else xp.widen(x).to_dense() for x in grads]
        torch._foreach_add_(totals, _masked(active, dense))


def clear(totals: Sequence[Tensor], due: Array) -> None:
    """Set the sums to zero, where `due`."""
    for alike in _grouped({i: (x.device, x.dtype) for i, x in enumerate(totals)}):
        shards = [sharding.local(totals[i]) for i in alike]
        if known(due):
            torch._foreach_zero_(shards)
        else:
            torch._foreach_copy_(shards, _masked(~due, shards))


def _masked(flags: Array, tensors: list[Tensor]) -> list[Tensor]:
    xp = foreach.ForeachOps(tensors, None)
    masked: foreach.Many = xp.where(xp.on_device({"": flags})[""], foreach.Many(tensors), 0.0)
    return masked.tensors


class Eager(ArrayExecutor):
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
        replaced: dict[int, Tensor],
        members: int | None,
    ) -> None:
        super().__init__(xp, plan, params, [{}] * len(params), tallies)
        self._indices, self._overlapping, self._members = indices, overlapping, members
        stacked = members is not None
        self.grads: list[Any] = [None] * len(params)
        for i in indices:
            self.grads[i] = _usable_gradient(plan, i, params[i], grads[i], stacked)
            entries[i].update(fitted := fitted_slots(plan, i, params[i], entries[i], members))
            self.slots[i] = {name: x for name, x in fitted.items() if name not in (SUM, SAMPLE)}
        self._replaced = replaced

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        param, slots = self.params[index], self.slots[index]
        if rows is None:
            return param, slots
        return param.index_select(0, rows), {n: x.index_select(0, rows) for n, x in slots.items()}

    def write(self, index: int, param: Array | None, slots: Slots, rows: Array = None) -> None:
        for place, value in whole.writes(self.params[index], self.slots[index], param, slots):
            if rows is None:
                place.copy_(sharding.placed_like(value, place))
            else:
                place.index_copy_(0, rows, value)

    @torch.no_grad()
    def square_sum(self) -> Array:
        sums = _square_sums([self.grads[i] for i in self._indices], self._members, self.xp)
        device = next((x.device for x in sums if not x.is_cpu), sums[0].device)
        wide = TorchOps(device).wide
        sums = [x if x.device == device else x.to(device, wide) for x in sums]
        every = torch.stack(sums).to(wide)
        if self.xp is NUMPY:
            every = every.numpy() if self._members else every.tolist()
        return sum(every) if isinstance(every, list) else every.sum(0)

    @torch.no_grad()
    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        sums = dict.fromkeys(names, 0.0)
        for cohort, indices, scalars in jobs:
            for batch in self._batches(indices, range(len(indices))):
                own = self._on_whole(whole.shares, cohort, *self._chosen(indices, scalars, batch))
                sums |= {n: sums[n] + self._as_scalar(own[n]) for n in names if n in own}
        return sums

    def _as_scalar(self, shares: Tensor) -> Array:
        x = shares.to(TorchOps(shares.device).wide).view(-1, self._members or 1).sum(0)
        if self.xp is not NUMPY:
            x = x.to(self.tallies.array.device, self.xp.wide)  # type: ignore[attr-defined]
            return x if self._members else x[0]
        return x.numpy() if self._members else x.item()

    @torch.no_grad()
    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        kinds, others = {}, []
        for position, i in enumerate(indices):
            param, grad = self.params[i], self.grads[i]
            if isinstance(grad, Rows):
                self._update_rows(cohort, i, self._chosen(indices, scalars, [position])[1])
            # In a list, the last write to shared memory would undo the others.
            elif param.is_neg() or i in self._overlapping or not foreach.takes(self.plan, i):
                others.append(position)
            else:
                kinds[position] = param.device, param.dtype, grad.dtype
        for batch in self._batches(indices, others):
            chosen, own = self._chosen(indices, scalars, batch)
            for name, new in self._on_whole(whole.updated, cohort, chosen, own).items():
                whole.write([self._arrays(i)[name] for i in chosen], new)
        for alike in _grouped(kinds):
            for bucket in _buckets([self.params[indices[position]] for position in alike]):
                self._update_together(cohort, *self._chosen(indices, scalars, alike[bucket]))

    def _batches(self, indices: Sequence[int], positions: Sequence[int]) -> Iterator[list[int]]:
        """These positions in `indices`, in lists of those that can be stacked and run at once."""
        kinds: dict[int, Any] = {}
        for position in positions:
            p, chain = self.params[i := indices[position]], recording.chain(self.plan, i)
            is_alone = isinstance(chain, str) or i in self._overlapping or sharding.is_sharded(p)
            kinds[position] = (
                i if is_alone else (chain, p.shape, p.device, p.dtype, self.grads[i].dtype)
            )
        for alike in _grouped(kinds):
            p = self.params[indices[alike[0]]]
            most = max(
                (HOST_BATCH_ELEMENTS if p.is_cpu else DEVICE_BATCH_ELEMENTS) // (p.numel() or 1), 1
            )
            yield from (alike[at : at + most] for at in range(0, len(alike), most))

    def _arrays(self, index: int) -> Slots:
        return {PARAM: self.params[index], GRADIENT: self.grads[index]} | self.slots[index]

    def _on_whole(
        self, function: Any, cohort: Cohort, indices: list[int], scalars: ParamScalars
    ) -> Slots:
        info, arrays = self.plan.infos[indices[0]], [*map(self._arrays, indices)]
        return whole.stacked(function, cohort, info, arrays, scalars, self._members)

    def _chosen(
        self, indices: Sequence[int], scalars: ParamScalars, positions: Sequence[int]
    ) -> tuple[list[int], ParamScalars]:
        chosen, scalars = [indices[position] for position in positions], of_some(scalars, positions)
        if flags := [self._replaced[index] for index in chosen if index in self._replaced]:
            xp, unset = foreach.ForeachOps(flags, None), torch.zeros_like(flags[0])
            every = torch.stack([self._replaced.get(index, unset).to(unset) for index in chosen])
            scalars.flags["replaced"] = xp.both(every, xp.on_device(scalars.flags)["applies"])
        return chosen, scalars

    def _update_rows(self, cohort: Cohort, index: int, scalars: ParamScalars) -> None:
        param = self.params[index]
        k, flags = (
            {name: x.reshape(()) if isinstance(x, Tensor) else x for name, x in values.items()}
            for values in (scalars.k, scalars.flags)
        )
        xp, slots = TorchOps(param.device), self.slots[index]
        self.write(index, None, elementwise.fresh_slots(xp, cohort, param, slots, flags))
        self.update_one(xp, cohort, index, k, flags)

    def _update_together(self, cohort: Cohort, indices: list[int], scalars: ParamScalars) -> None:
        params, grads = ([sharding.local(x[i]) for i in indices] for x in (self.params, self.grads))
        slots = {
            name: [sharding.local(self.slots[i][name]) for i in indices]
            for name in self.slots[indices[0]]
        }
        if not self._members and fused.update(cohort, scalars, params, grads, slots):
            return
        xp = foreach.ForeachOps([self.params[i] for i in indices], self._members)
        p, s = foreach.Many(params), {name: foreach.Many(x) for name, x in slots.items()}
        k, flags = xp.on_device(scalars.k), xp.on_device(scalars.flags)
        info = self.plan.infos[indices[0]]
        u = elementwise.update(xp, cohort, info, p, foreach.Many(grads), s, k, flags)
        for place, value in whole.writes(p, s, u.param(xp), u.new):
            torch._foreach_copy_(place.tensors, value.tensors)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Cut the tensors into buckets by their whole sizes, so that every rank cuts alike."""
    limit = BUCKET_ELEMENTS.get(tensors[0].device.type, DEVICE_BUCKET_ELEMENTS)
    start = size = 0
    for position, x in enumerate(tensors):
        if position > start and size + x.numel() > limit:
            yield slice(start, position)
            start, size = position, 0
        size += x.numel()
    yield slice(start, len(tensors))
