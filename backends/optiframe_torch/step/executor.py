"""The executor on torch: the kernel for the tensors it can take, torch operations for the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.chain import Cohort, Counters, Plan, elementwise, progress, run_step
from optiframe.chain.executor import Gradients
from optiframe.chain.scalars import ParamScalars
from optiframe.chain.tallies import Tallies
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import sharding
from optiframe_torch.step.multi_tensor import MultiTensor
from optiframe_torch.step.route import Route, check_gradients
from optiframe_torch.step.slots import fitted_slots


class TorchExecutor:
    """Updates tensors in place. Between steps it holds only the route, which is a cache."""

    def __init__(self, members: int | None) -> None:
        self._members = members
        self._route: Any = None
        self._fallback: Any = None

    def run(
        self,
        xp: Ops,
        plan: Plan,
        params: list[Tensor],
        grads: Gradients,
        entries: Sequence[dict[str, Any]],
        tallies: Tallies,
        counters: Counters,
        rates: Sequence[float],
        active: Any = True,
    ) -> None:
        """One call. `entries` has each parameter's slots; they and `counters` change in place."""
        self.xp, self.tallies = xp, tallies
        self._plan, self._params, self._entries = plan, params, entries
        try:
            if self._members is None:
                changed, skipped = run_step(plan, self, grads, counters, rates)
            else:
                on_device = xp is not NUMPY and not known(active)
                active = xp.constant(active, torch.bool, params[0]) if on_device else active
                with np.errstate(all="ignore"):
                    changed, skipped = run_step(plan, self, grads, counters, rates, active)
        finally:
            self._entries, self._pinned, self._fallback = (), None, None
        counters.update(changed)
        if type(skipped) is not int:  # Asking a device would stall it, so only `raise` does.
            skipped = int(skipped.max()) if xp is NUMPY or plan.spec.on_nonfinite == "raise" else 0
        if skipped:
            progress.report_skip(plan, skipped)

    @torch.no_grad()
    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        check_gradients(self._plan, self._params, grads)
        for index in (i for i in self._plan.trained if grads[i] is not None):
            param, entry = self._params[index], self._entries[index]
            entry.update(fitted_slots(self._plan, index, param, entry, self._members))
            grad = sharding.placed_like(grads[index], param)
            if not known(active):
                grad = TorchOps(param.device).select(active, grad, torch.zeros_like(grad))
            entry[slot].add_(grad)

    def slot(self, slot: str, index: int) -> Tensor | None:
        return self._entries[index].get(slot)

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        for total in (self._entries[index][slot] for index in indices):
            if known(due):
                total.zero_()
            else:
                total.copy_(TorchOps(total.device).select(due, torch.zeros_like(total), total))

    def prepare(self, grads: Gradients) -> Sequence[tuple[Cohort, Sequence[int]]]:
        step = (self._plan, self._params, grads, self._entries)
        self._pinned = self._route and self._route.bind(*step)
        if self._pinned is None:
            self._route = None  # If the next line fails, the old one may be half retuned.
            self._route = Route(*step, self._members)
            self._pinned = self._route.bind(*step)
            if self._pinned is None:
                raise RuntimeError("the parameters changed in the middle of a step")
        if rest := self._route.rest:
            fallback = (self.tallies, rest, self._route.overlapping, self._members)
            self._fallback = MultiTensor(self.xp, *step, *fallback)
        return self._route.cohorts

    def square_sum(self) -> Array:
        total = self._fallback.square_sum() if self._route.rest else 0.0
        for launch in self._route.launches:
            total += launch.square_sum()
        return total

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        present, launches, rest = self._route.parts[cohort]
        first = scalars.flags.get("first", False)
        if first is not False and not isinstance(first, Tensor):  # The kernel has no code for it.
            del scalars.flags["first"]
            for index in indices if np.any(first) else ():
                param, entry = self._params[index].detach(), self._entries[index]
                copies = elementwise.started(TorchOps(param.device), cohort, param, entry, first)
                for name, value in copies.items():
                    entry[name].copy_(value)
        for launch in launches:
            launch.set_scalars(None if indices is present else indices, scalars)
        if rest and (rest := sorted({*rest} & {*indices})):
            self._fallback.update(cohort, rest, scalars)

    def finish(self) -> None:
        for launch in self._route.launches:
            launch.update()
