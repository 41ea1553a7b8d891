"""Updates the parameters that fall back. Those of one shape run as one stack."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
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
from optiframe_torch.batching import DEVICE_BATCH_ELEMENTS, HOST_BATCH_ELEMENTS, grouped
from optiframe_torch.ops import TorchOps
from optiframe_torch.ranks import Grid
from optiframe_torch.slots import fitted_slots, splits_blocks, work_dtype
from optiframe_torch.step.eager import fused, owners, stacks

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_some(scalars: ParamScalars, positions: Sequence[int]) -> ParamScalars:
    """The scalars of the parameters at `positions`, among those that they were computed for."""

    def picked(x: Array) -> Array:
        has_rows = isinstance(x, Tensor) and x.ndim == 2 and len(x) != len(positions)
        return torch.stack([*map(x.unbind().__getitem__, positions)]) if has_rows else x

    k, flags = (
        {name: picked(x) for name, x in each.items()} for each in (scalars.k, scalars.flags)
    )
    return dataclasses.replace(scalars, k=k, flags=flags, t=picked(scalars.t))


def add(pairs: Sequence[tuple[Tensor, Tensor]], active: Array) -> None:
    """Add each gradient to its sum, where `active`."""
    for total, grad in pairs:
        if grad.layout != torch.strided and known(active):
            total.add_(grad)
    pairs = [x for x in pairs if x[1].layout == torch.strided or not known(active)]
    for alike in grouped({i: (total.device, grad.dtype) for i, (total, grad) in enumerate(pairs)}):
        totals, grads = ([sharding.local(pairs[i][n]) for i in alike] for n in (0, 1))
        xp = TorchOps(totals[0].device)
        dense = [x if x.layout == torch.strided else xp.widen(x).to_dense() for x in grads]
        torch._foreach_add_(totals, dense if known(active) else _masked(active, dense))


def clear(totals: Sequence[Tensor], due: Array) -> None:
    """Set the sums to zero, where `due`."""
    for alike in grouped({i: (x.device, x.dtype) for i, x in enumerate(totals)}):
        shards = [sharding.local(totals[i]) for i in alike]
        if known(due):
            torch._foreach_zero_(shards)
        else:
            torch._foreach_copy_(shards, _masked(~due, shards))


def _masked(flags: Array, tensors: list[Tensor]) -> list[Tensor]:
    """Multiply the bits by 0 or 1, which is exact even for a NaN. No `where` takes lists."""
    bits = [x.resolve_neg().view(_INTEGERS[x.itemsize]) for x in tensors]
    factor = TorchOps(bits[0].device).convert(flags, bits[0])
    factors = [factor.view(-1, *[1] * (x.ndim - 1)) for x in bits] if factor.ndim else factor
    return [x.view(tensors[0].dtype) for x in torch._foreach_mul(bits, factors)]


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
        owned: Mapping[int, Grid],
    ) -> None:
        super().__init__(xp, plan, params, [{}] * len(params), tallies)
        self._indices, self._overlapping, self._members = indices, overlapping, members
        self._replaced, self._owned = replaced, owned
        self._waiting: list[owners.Task] = []
        """The updates that have owners. They wait for `finish`, so cohorts share the exchanges."""
        self.grads: list[Any] = [None] * len(params)
        for i in indices:
            self.grads[i] = self._usable(i, grads[i])
            entries[i].update(fitted := fitted_slots(plan, i, params[i], entries[i], members))
            self.slots[i] = {name: x for name, x in fitted.items() if name not in (SUM, SAMPLE)}

    def _usable(self, index: int, grad: Tensor) -> Tensor | Rows:
        if grad.layout == torch.strided:
            return sharding.placed_like(grad, self.params[index])
        capture.refuse("a sparse gradient", "")
        grad = TorchOps(grad.device).widen(grad)  # In bfloat16, a repeated row's sum would stall.
        has_rows = grad.is_sparse and grad.sparse_dim() == 1 and not self._members
        if has_rows and self.plan.takes_rows(index):
            grad = grad.coalesce()
            return Rows(grad.indices()[0], grad.values())
        return grad.to_dense()

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        param, slots = self.params[index], self.slots[index]
        if rows is None:
            return param, slots
        return param.index_select(0, rows), {n: x.index_select(0, rows) for n, x in slots.items()}

    def write(self, index: int, param: Array | None, slots: Slots, rows: Array = None) -> None:
        arrays = self._arrays(index)
        new = slots if param is None else slots | {PARAM: param}
        for name, value in stacks.set_apart(stacks.changed(arrays, new), arrays).items():
            if rows is None:
                arrays[name].copy_(value)
            else:
                arrays[name].index_copy_(0, rows, value)

    @torch.no_grad()
    def square_sum(self) -> Array:
        grads = [self.grads[i] for i in self._indices]
        values, sums = [g.values if isinstance(g, Rows) else g for g in grads], []
        kinds = {i: (x.device, x.dtype, sharding.layout(x)) for i, x in enumerate(values)}
        for alike in grouped(kinds):
            parts = [sharding.local(values[i]) for i in alike]
            parts = [part for x in parts for part in x.unbind()] if self._members else parts
            xp, layout = TorchOps(parts[0].device), kinds[alike[0]][-1]
            # The CPU's norm adds in order, and would lose digits on long vectors.
            dtype = torch.float64 if parts[0].is_cpu else work_dtype(parts[0])
            if self.xp is NUMPY:
                squares = torch.stack([xp.sum_squares(xp.widen(x)) for x in parts]).double()
            else:
                squares = torch.stack(torch._foreach_norm(parts, 2, dtype)).to(xp.wide).square()
            sums.append(self._summed(sharding.summed(squares, layout) if layout else squares))
        return sum(sums[1:], sums[0])

    @torch.no_grad()
    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        sums, tasks = dict.fromkeys(names, 0.0), list[owners.Task]()
        for cohort, indices, scalars in jobs:
            for batch in self._batches(indices, self._hand_over(indices, scalars, tasks)):
                chosen, own = self._chosen(indices, scalars, batch)
                arrays, info = [*map(self._arrays, chosen)], self.plan.infos[chosen[0]]
                shares = stacks.run(elementwise.shares, cohort, info, arrays, own, self._members)
                sums |= {n: sums[n] + self._summed(shares[n]) for n in names if n in shares}
        for name, parts in owners.shares(self.plan, tasks, names):
            sums[name] = sums[name] + self._summed(parts)
        return sums

    def _hand_over(
        self, indices: Sequence[int], scalars: ParamScalars, tasks: list[owners.Task]
    ) -> Sequence[int]:
        """Add the parameters that have owners to `tasks`, and return the others' positions."""
        if not self._owned:
            return range(len(indices))
        is_owned = [i in self._owned and not isinstance(self.grads[i], Rows) for i in indices]
        if positions := [at for at, x in enumerate(is_owned) if x]:
            chosen, own = self._chosen(indices, scalars, positions)
            for row, i in enumerate(chosen):
                tasks.append(owners.Task(i, self._arrays(i), self._owned[i], own, row))
        return [at for at, x in enumerate(is_owned) if not x]

    @torch.no_grad()
    def finish(self) -> None:
        if self._waiting:
            owners.update(self.plan, self._waiting)

    def _summed(self, shares: Tensor) -> Array:
        """The sum over the parameters for each member, in the form of the step's scalars."""
        x = shares.to(TorchOps(shares.device).wide).view(-1, self._members or 1).sum(0)
        if self.xp is not NUMPY:
            x = x.to(self.tallies.array.device, self.xp.wide)  # type: ignore[attr-defined]
            return x if self._members else x[0]
        return x.numpy() if self._members else x.item()

    @torch.no_grad()
    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        others, kinds = [], {}
        may_fuse = not self._members and fused.accepts(cohort, scalars)
        for position in self._hand_over(indices, scalars, self._waiting):
            if isinstance(self.grads[i := indices[position]], Rows):
                self._update_rows(cohort, i, self._chosen(indices, scalars, [position])[1])
            # In a list, the last write to shared memory would undo the others.
            elif may_fuse and i not in self._overlapping and fused.takes(self._shards(i)):
                kinds[position] = self.params[i].device
            else:
                others.append(position)
        for alike in grouped(kinds):
            chosen, own = self._chosen(indices, scalars, alike)
            fused.update(cohort, own, [*map(self._shards, chosen)])
        for batch in self._batches(indices, others):
            chosen, own = self._chosen(indices, scalars, batch)
            chain = recording.chain(self.plan, first := chosen[0], coded=False)
            is_local = not isinstance(chain, str) and chain.update.graph.is_elementwise
            is_local &= not splits_blocks(self.plan, first, self.params[first], self._members)
            arrays = [*map(self._shards if is_local else self._arrays, chosen)]
            stacks.update(cohort, self.plan.infos[chosen[0]], arrays, own, self._members)

    def _batches(self, indices: Sequence[int], positions: Sequence[int]) -> Iterator[list[int]]:
        """These positions in `indices`, in lists of those that can be stacked and run at once."""
        kinds: dict[int, Any] = {}
        for position in positions:
            p = self.params[i := indices[position]]
            chain = recording.chain(self.plan, i, coded=False)
            kind = chain, p.shape, p.device, p.dtype, self.grads[i].dtype, sharding.layout(p)
            kinds[position] = i if isinstance(chain, str) or i in self._overlapping else kind
        for alike in grouped(kinds):
            p = self.params[indices[alike[0]]]
            limit = HOST_BATCH_ELEMENTS if p.is_cpu else DEVICE_BATCH_ELEMENTS
            most = max(limit // (p.numel() or 1), 1)
            yield from (alike[at : at + most] for at in range(0, len(alike), most))

    def _arrays(self, index: int) -> Slots:
        return {PARAM: self.params[index], GRADIENT: self.grads[index]} | self.slots[index]

    def _shards(self, index: int) -> Slots:
        return {name: sharding.local(x) for name, x in self._arrays(index).items()}

    def _chosen(
        self, indices: Sequence[int], scalars: ParamScalars, positions: Sequence[int]
    ) -> tuple[list[int], ParamScalars]:
        chosen, scalars = [indices[position] for position in positions], of_some(scalars, positions)
        if flags := [self._replaced[index] for index in chosen if index in self._replaced]:
            xp, unset = TorchOps(flags[0].device), torch.zeros_like(flags[0])
            every = torch.stack([self._replaced.get(index, unset) for index in chosen])
            scalars.flags["replaced"] = every & xp.convert(scalars.flags["applies"], every)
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
