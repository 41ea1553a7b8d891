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
from optiframe.state import progress, replacement
from optiframe.state.tallies import Table, Tallies
from optiframe.state.written import Written
from optiframe.step.executor import Gradients
from optiframe.step.run import run_step
from optiframe.step.scalars import ParamScalars
from optiframe.step.survey import Job, Measure, added
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import multi_tensor, sharding
from optiframe_torch.step.cpu import surveying
from optiframe_torch.step.peers import Peers
from optiframe_torch.step.route import Route, check_gradients
from optiframe_torch.step.slots import fitted_slots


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
        self.tallies: Tallies
        self.replaced: dict[int, Array] = {}
        """This step's flags from the route's samplers. On the CPU, only those that are set."""
        self._writes_later = self._is_ready = False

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
            progress.report_skip(plan, skipped)

    @torch.no_grad()
    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        check_gradients(self.plan, self.params, grads)
        pairs = []
        for index in (i for i in self.plan.trained if grads[i] is not None):
            param, entry = self.params[index], self.entries[index]
            entry.update(fitted_slots(self.plan, index, param, entry, self.members))
            pairs.append((entry[slot], sharding.placed_like(grads[index], param)))
        multi_tensor.add(pairs, active)

    def slot(self, slot: str, index: int) -> Tensor | None:
        return self.entries[index].get(slot)

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        multi_tensor.clear([self.entries[index][slot] for index in indices], due)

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
        if rest := self.route.rest:
            fallback = (self.tallies, rest, self.route.overlapping, self.members)
            self.fallback = multi_tensor.MultiTensor(self.xp, *step, *fallback)
        if self.replaced:
            self.replaced = {}
        for sampler in self.route.samplers:
            if replaced := sampler.look(self.entries):
                self.replaced |= replaced
        return self.route.cohorts

    def new_route(self, grads: Gradients) -> Route:
        return Route(self.plan, self.params, grads, self.entries, self.members)

    def square_sum(self) -> Array:
        total = self.fallback.square_sum() if self.route.rest else 0.0
        for launch in self.route.launches:
            total += launch.square_sum()
        return self.peers.summed(total) if self.peers else total

    def survey(self, measure: Measure, jobs: Sequence[Job]) -> Scalars:
        totals: Scalars = {}
        others = []
        for job in jobs:
            if self.replaced:
                self.restart(*job)
            if not self.route.parts[job.cohort].rest:
                self._take_copies(*job)
            arguments = (self.plan, self.route, measure, job, self.grads, self.entries)
            is_simple = self.xp is NUMPY and self.members is None
            if (share := surveying.compiled(*arguments) if is_simple else None) is None:
                others.append(job)
            totals = added(totals, share or {})
        return added(totals, self._survey_by_operations(measure, others)) if others else totals

    def _survey_by_operations(self, measure: Measure, jobs: Sequence[Job]) -> Scalars:
        indices = [index for job in jobs for index in job.indices]
        step = (self.plan, self.params, self.grads, self.entries, self.tallies)
        dry = multi_tensor.MultiTensor(self.xp, *step, indices, set(), self.members)
        if self.plan.needs_tensor_norms:
            dry.square_sum()
        return dry.survey(measure, jobs)

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        present, launches, rest = self.route.parts[cohort]
        if self.replaced:
            self.restart(cohort, indices, scalars)
        if (applies := scalars.flags["applies"]) is not True or self.members:
            for sampler in self.route.samplers:
                sampler.set_applies(indices, applies)
        if scalars.flags.get("first", False) is not False:
            self._take_copies(cohort, indices, scalars)
        if rest:
            self._update_some(cohort, indices, scalars)
            return
        for launch, rows in launches:
            is_all = indices is present and (self.xp is NUMPY or len(rows) == len(indices))
            launch.set_scalars(rows if is_all else launch.rows_of(indices), scalars)

    def restart(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        """Start the slots of replaced weights again. The CPU's kernel has no code for that."""
        for index in self.replaced.keys() & indices:
            param, entry = self.params[index].detach(), self.entries[index]
            xp = TorchOps(param.device)
            flags = NUMPY.both(self.replaced[index], scalars.flags["applies"])
            for name, x in replacement.restarted_where(xp, cohort, param, entry, flags).items():
                entry[name].copy_(x)

    def _take_copies(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        """At a first update, fill the slots that copy the weights. The CPU's kernel cannot."""
        first = scalars.flags.get("first", False)
        if first is not False and not isinstance(first, Tensor):
            del scalars.flags["first"]
            if not np.any(first):
                return
            for index in indices:
                param, entry = self.params[index].detach(), self.entries[index]
                copies = replacement.started(TorchOps(param.device), cohort, param, entry, first)
                for name, value in copies.items():
                    entry[name].copy_(value)

    def _update_some(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        """Update a cohort in which some parameters take a kernel and others torch's operations."""
        _, launches, rest = self.route.parts[cohort]
        falls_back = [*map({*rest}.__contains__, indices)]
        others, taken = ([n for n, x in enumerate(falls_back) if x is y] for y in (True, False))
        if taken:
            for launch, _ in launches:
                launch.set_scalars(launch.rows_of(indices), multi_tensor.of_some(scalars, taken))
        if others:
            chosen = [indices[position] for position in others]
            self.fallback.update(cohort, chosen, multi_tensor.of_some(scalars, others))

    def finish(self) -> None:
        for launch in self.route.launches:
            launch.get_ready()
        self._is_ready = True
        if not self._writes_later:
            self._write()

    def _write(self) -> None:
        """Write the update that `finish` made ready. On the CPU, a second call changes nothing."""
        if self._is_ready:
            for number, launch in enumerate(self.route.launches):
                launch.update(self.pinned[number])
            for sampler in self.route.samplers:
                sampler.take()
