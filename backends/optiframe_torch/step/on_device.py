"""The executor on a device, where Python must not wait for a result, and may not run at all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base import interrupts
from optiframe.base.ops import known
from optiframe.plan.plan import SUM, Plan
from optiframe.state import progress
from optiframe.step import recorded
from optiframe.step.executor import Gradients
from optiframe.step.recording import APPLIES, FLAGS
from optiframe.step.run import run_step
from optiframe_torch import capture
from optiframe_torch.counts.device import DeviceState
from optiframe_torch.slots import fitted_slots
from optiframe_torch.step import kernels
from optiframe_torch.step.executor import TorchExecutor
from optiframe_torch.step.route import Route

Check = Callable[[Plan, Route, Any, DeviceState], None]
"""Tries out the kernels of a new route and its whole step, and turns them off if they fail."""


class DeviceExecutor(TorchExecutor):
    """Runs the step as kernels alone if it can, and otherwise its scalars as torch operations."""

    def __init__(self, members: int | None, check: Check | None) -> None:
        super().__init__(members)
        self._check = check
        self._captured_plan: Plan | None = None
        self._captured_tensors: Any = None
        self._recorded: tuple[Any, recorded.RecordedStep | None] = (None, None)
        self.whole_step: Any = None
        self.coming: dict[str, Tensor] = {}
        """Where the rule's schedules stand for the next update, if a kernel has worked that out."""

    def run_on(
        self,
        state: DeviceState,
        plan: Plan,
        params: list[Tensor],
        grads: Gradients,
        entries: Sequence[dict[str, Any]],
        active: Any = True,
        reports: bool = True,
    ) -> None:
        """Run one step, with the settings that `state` was last given."""
        self.xp, self.tallies, self._state, self.coming = state.xp, state.tallies, state, {}
        self.plan, self.params, self.entries = plan, params, entries
        self._capturing, raises = capture.is_capturing(), plan.spec.on_nonfinite == "raise"
        if self._capturing:
            if raises:
                capture.refuse("on_nonfinite: raise", "Use skip, and read metrics['skipped'].")
            state.begin_capture()
            self._captured_plan, self._captured_tensors = plan, state.settings.followed
        state.settings.follow_tensors()
        if not known(active):
            active = self.xp.constant(active, torch.bool, state.tallies.array)
        try:
            with interrupts.deferred():
                skipped = self._step(grads, active)
        finally:
            self.entries, self.grads, self.pinned, self.fallback = (), (), None, None
        if self._capturing:
            state.captured += [self.route, whole := self.whole_step, whole and whole.table]
            state.captured.append(
                self.route and self.route.compiled and {**self.route.compiled.batches}
            )
        if reports and (raises or known(skipped)):  # Asking the device stalls it.
            count = skipped if known(skipped) else int(skipped.max())
            progress.report_skip(plan, count, lambda: self.culprit(grads))

    def _step(self, grads: Gradients, active: Any) -> Any:
        if active is not False and self._bind_whole_step(grads):
            return self._run_whole_step(active)
        plan, state, is_part = self.plan, self._state, self.peers is not None
        written = state.settings.for_operations(plan, self._capturing)
        counters = state.read_counters()
        changed, skipped = run_step(plan, self, grads, counters, written, active, is_part)
        state.write_counters(changed)
        return skipped

    def warn_unless_captured_with(self, plan: Plan) -> None:
        tensors = self._state.settings.followed
        if self._captured_plan and (self._captured_plan, self._captured_tensors) != (plan, tensors):
            self._captured_plan = None
            self._state.warn_of_stale_graphs()

    def _recorded_step(self) -> recorded.RecordedStep | None:
        if self._recorded[0] is not self.plan:
            self._recorded = self.plan, recorded.record_step(self.plan)
        return self._recorded[1]

    def _bind_whole_step(self, grads: Gradients) -> bool:
        """Whether kernels can do all of this call. If so, they now point at its tensors."""
        plan = self.plan
        if self.peers or (self.route and not self.whole_step):
            return False
        if kernels.gpu_obstacle(self._state.device) or not self._recorded_step():
            return False
        if all(grads[index] is None for index in plan.trained):
            return False
        accumulates = plan.spec.accumulate > 1
        self.prepare(self._sums(grads) if accumulates else grads)
        if not (self.whole_step and accumulates):
            return self.whole_step is not None
        return bool(self.route.tables.take_incoming(grads, self.route.can_be_summed))

    def _sums(self, grads: Gradients) -> Gradients:
        sums: list[Any] = [None] * len(grads)
        for index in self.plan.trained:
            entry = self.entries[index]
            if grads[index] is not None or SUM in entry:
                if SUM not in entry or not self.route or not self.route.is_steady:
                    param = self.params[index]
                    entry.update(fitted_slots(self.plan, index, param, entry, self.members))
                sums[index] = entry[SUM]
        return sums

    def _run_whole_step(self, active: Any) -> Tensor:
        tables = self.route.tables
        tables.set_replaced(self.replaced)
        self.whole_step.run(self._state, active)
        tables.note_writes(self.pinned)
        for sampler in self.route.samplers:
            sampler.set_applies(list(tables.rows), tables.scalars[:, FLAGS.index(APPLIES)] > 0)
            sampler.take()
        self.coming = self.whole_step.coming
        return self.whole_step.skipped

    def prepare(self, grads: Gradients) -> Any:
        cohorts = super().prepare(grads)
        if self.route.tables:
            self.route.tables.pointers.begin_step(self._capturing)
        return cohorts

    @torch.inference_mode(False)
    def new_route(self, grads: Gradients) -> Route:
        capture.refuse("the first step of these parameters and groups")
        self.whole_step, route = None, super().new_route(grads)
        compiled = route.compiled
        is_alone = not self.peers and compiled and len(compiled.paths) == len(self.plan.trained)
        # torch's products take the scalars that Python knows at no cost, so calls do without it.
        if is_alone and not compiled.has_calls and (step := self._recorded_step()):
            self.whole_step = kernels.gpu_module("whole_step").WholeStep(self.plan, step, compiled)
        if compiled and self._check:
            self._check(self.plan, route, self.whole_step, self._state)
            if kernels.gpu_obstacle(self._state.device):
                self.whole_step, route = None, super().new_route(grads)
        return route
