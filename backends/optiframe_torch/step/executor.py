"""The executor on torch: the kernel for the tensors it can take, torch operations for the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base import interrupts
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.plan.plan import Cohort, Counters, Plan
from optiframe.rules import Scalars
from optiframe.state import progress
from optiframe.state.tallies import Table, Tallies
from optiframe.state.written import Written
from optiframe.step.executor import Gradients, Job
from optiframe.step.run import run_step
from optiframe.step.scalars import ParamScalars
from optiframe_torch import sharding
from optiframe_torch.ops import TorchOps
from optiframe_torch.peers import Peers
from optiframe_torch.replicas import Replicas
from optiframe_torch.slots import check_gradients, fitted_slots, work_dtype
from optiframe_torch.step.eager import executor as eager
from optiframe_torch.step.route import Route


class TorchExecutor:
    """Updates tensors in place. Between steps it holds only the route, which is a cache."""

    def __init__(self, members: int | None) -> None:
        self.members = members
        self.xp: Ops = NUMPY
        self.route: Any = None
        self.fallback: Any = None
        self.pinned: Any = None
        self.grads: Gradients = ()
        self.peers: Peers | None = None
        self.replicas: Replicas | None = None
        self.tallies: Tallies
        self.replaced: dict[int, Array] = {}
        """This step's flags for the parameters whose samples the kernels do not take."""
        self._writes_later = self._is_ready = False
        self._in_sums = -1

    def run(
        self,
        plan: Plan,
        params: list[Tensor],
        grads: Gradients,
        entries: Sequence[dict[str, Any]],
        tallies: Table,
        counters: Counters,
        written: Sequence[Written],
        active: Any = True,
    ) -> None:
        """One call on the CPU. The slots in `entries`, and `counters`, change in place.

        An interrupt leaves all of the call done, or none of it. Where kernels do all the writing,
        what they began is finished. That costs a step less than deferring the signals.
        """
        self.tallies, is_part, route = tallies, self.peers is not None, self.route
        self.plan, self.params, self.entries = plan, params, entries
        self._writes_later = route is not None and route.writes_by_kernels
        try:
            if self._writes_later:
                saved, changed, self._is_ready = tallies.saved(), None, False
                try:
                    changed, skipped = run_step(plan, self, grads, counters, written, True, is_part)
                    self._write()
                    counters.update(changed)
                except BaseException:
                    if changed is None:
                        tallies.restore(saved)
                    else:
                        self._write()
                        counters.update(changed)
                    self.route = None  # Its tables of addresses may be half written.
                    raise
            else:
                with interrupts.deferred(), np.errstate(all="ignore" if self.members else None):
                    step = (plan, self, grads, counters, written, active, is_part)
                    changed, skipped = run_step(*step)
                    counters.update(changed)
        finally:
            self.entries, self.grads, self.pinned, self.fallback = (), (), None, None
        if skipped := skipped if type(skipped) is int else int(skipped.max()):
            progress.report_skip(plan, skipped, lambda: self.culprit(grads))

    @torch.no_grad()
    def culprit(self, grads: Sequence[Any]) -> int:
        """The first gradient that is not finite, in a skipped call or in its window's sums."""
        found = self._in_sums if self.plan.spec.accumulate > 1 and self.xp is NUMPY else -1
        if found >= 0:
            return found
        # Each norm stands for its gradient, so that no shard has to be gathered.
        dense = (g.to_dense() if g is not None and g.is_sparse else g for g in grads)
        norms = [g if g is None else sharding.whole(g.norm(dtype=work_dtype(g))) for g in dense]
        return int(progress.first_not_finite(TorchOps(torch.device("cpu")), self.plan, norms))

    @torch.no_grad()
    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        check_gradients(self.plan, self.params, grads)
        pairs = []
        for index in (i for i in self.plan.trained if grads[i] is not None):
            param, entry = self.params[index], self.entries[index]
            entry.update(fitted_slots(self.plan, index, param, entry, self.members))
            pairs.append((entry[slot], sharding.placed_like(grads[index], param)))
        eager.add(pairs, active)

    def slot(self, slot: str, index: int) -> Tensor | None:
        return self.entries[index].get(slot)

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        eager.clear([self.entries[index][slot] for index in indices], due)

    def prepare(self, grads: Gradients) -> Sequence[tuple[Cohort, Sequence[int]]]:
        self.grads = grads
        step = (self.plan, self.params, grads, self.entries)
        self.pinned = self.route and self.route.bind(*step)
        if self.pinned is None:
            self.route = None  # The next line may fail, and the old one no longer fits.
            self.route = self.new_route(grads)
            self.pinned = self.route.bind(*step)
            if self.pinned is None:
                raise RuntimeError("the parameters changed in the middle of a step")
        if self.route.samplers or self.replaced:
            self.replaced = {}
            for sampler in self.route.samplers:
                self.replaced |= sampler.look(self.entries)
        if self.route.rest:
            shared = self.route.rest, self.route.overlapping, self.replaced, self.members
            self.fallback = eager.Eager(self.xp, *step, self.tallies, *shared, self.route.owned)
        return self.route.cohorts

    def new_route(self, grads: Gradients) -> Route:
        return Route(self.plan, self.params, grads, self.entries, self.members, self.replicas)

    def square_sum(self) -> Array:
        total = self.fallback.square_sum() if self.route.rest else 0.0
        if compiled := self.route.compiled:
            compiled.squares.run()
            if self.xp is NUMPY and not self.members:
                total += sum(compiled.squares.parts)
            else:
                total = total + self._summed(compiled.squares.cells)[0]
        total = self.peers.summed(total) if self.peers else total
        if self.plan.spec.accumulate > 1 and self.xp is NUMPY:
            self._in_sums = -1
            if not np.isfinite(total).all():  # The sums are cleared before a skip is reported.
                self._in_sums = self.culprit(self.grads)
        return total

    def _summed(self, cells: Tensor) -> Any:
        """The totals in a table of cells, in the form of the step's scalars."""
        sums = (cells.numpy() if self.xp is NUMPY else cells).sum(0)
        return sums if self.members else sums[:, 0].tolist() if self.xp is NUMPY else sums[:, 0]

    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        others = [job for job in (self._set_scalars(*job) for job in jobs) if job]
        sums = self.fallback.totals(names, others) if others else dict.fromkeys(names, 0.0)
        if self.route.compiled:
            self.route.tables.set_replaced(self.replaced)
            for cells in self.route.compiled.totals(names, self.params, self.grads, self.entries):
                sums = {n: sums[n] + x for n, x in zip(names, self._summed(cells), strict=True)}
        return sums

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        for sampler in self.route.samplers:
            sampler.set_applies(indices, scalars.flags["applies"])
        if job := self._set_scalars(cohort, indices, scalars):
            self.fallback.update(*job)

    def _set_scalars(
        self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars
    ) -> Job | None:
        """Give the kernels their share of a job, and return the share that falls back."""
        (present, rows, rest), tables = self.route.parts[cohort], self.route.tables
        if not rest:
            is_all = indices is present and (self.xp is NUMPY or len(rows) == len(indices))
            tables.set_scalars(
                cohort, rows if is_all else [*map(tables.rows.get, indices)], scalars
            )
            return None
        falls_back = [*map({*rest}.__contains__, indices)]
        others, taken = ([n for n, x in enumerate(falls_back) if x is y] for y in (True, False))
        if taken:
            rows = [tables.rows[indices[position]] for position in taken]
            tables.set_scalars(cohort, rows, eager.of_some(scalars, taken))
        chosen = [indices[position] for position in others]
        return Job(cohort, chosen, eager.of_some(scalars, others)) if others else None

    def finish(self) -> None:
        if self.fallback:
            self.fallback.finish()
        if compiled := self.route.compiled:
            if self.replaced:
                compiled.tables.set_replaced(self.replaced)
            if compiled.look:
                compiled.look.run()
            for batch in compiled.batches.get((), ()):
                batch.run(self.params, self.grads, self.entries)
            for run in compiled.until_writes:
                run()
            for level in compiled.writes:
                level.rewind()
        self._is_ready = True
        if not self._writes_later:
            self._write()

    def _write(self) -> None:
        """Write the update that `finish` made ready. On the CPU, a second call changes nothing."""
        if self._is_ready:
            if compiled := self.route.compiled:
                for level in compiled.writes:
                    level.finish()
                compiled.tables.note_writes(self.pinned)
            for sampler in self.route.samplers:
                sampler.take()
