"""One step on torch: the kernel for the tensors it can take, torch operations for the rest.

The engine holds only caches. All state is in the optimizer's `state` and `param_groups`.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain import Counters, Plan, Tick, progress
from optiframe.chain.tick import is_due
from optiframe.ops import NUMPY, Array, Ops, known, known_zero
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_torch import accumulation, route
from optiframe_torch.groups import Group, GroupReader
from optiframe_torch.multi_tensor import MultiTensor
from optiframe_torch.ops import TorchOps


def find_counters(params: Sequence[Tensor], state: Any) -> Counters | None:
    """The counters live in one parameter's entry, so that they go wherever `state` goes."""
    for param in params:
        entry = state.get(param)
        if entry and "step" in entry:
            return entry
    return None


def ensure_counters(plan: Plan, params: Sequence[Tensor], state: Any) -> Counters:
    counters = find_counters(params, state)
    if counters is None:
        # torch.distributed.checkpoint restores only the entries of parameters that train.
        counters = state[next((p for p in params if p.requires_grad), params[0])]
    for name, value in plan.first_counters().items():
        counters.setdefault(name, value)
    return counters


class Engine:
    def __init__(self, spec: Spec, infos: list[ParamInfo], members: int | None) -> None:
        self.groups = GroupReader(spec, infos)
        self.swapped = False
        self.given: tuple[Any, ...] = ()
        """Gradients and active members from `optiframe.Optimizer`; torch's `step` takes neither."""
        self._members = members
        self._plan: Plan | None = None
        self._route: route.Route | None = None
        self._counters: Counters | None = None
        self._last: Counters = {}
        self._xp = NUMPY
        self._lock = threading.Lock()  # Kernels release the GIL, and their tables are shared.

    def step(self, groups: list[Group], state: Any, grads: Any = None, active: Any = True) -> None:
        if self.swapped:
            raise RuntimeError("step cannot be used inside `with optimizer.averaged()`")
        with self._lock:
            if self._members is None:
                self._step(groups, state, grads, active)
            else:
                with np.errstate(all="ignore"):
                    self._step(groups, state, grads, active)

    def _step(self, groups: list[Group], state: Any, grads: Any, active: Any) -> None:
        plan, rates = self.groups.plan(groups), self.groups.rates(groups)
        params = [param for group in groups for param in group["params"]]
        grads = grads or [param.grad for param in params]
        if grads[0] is None and all(g is None for g in grads):
            return
        counters = self._prepare(plan, params, state)
        accumulating = plan.spec.accumulate > 1
        if accumulating:
            xp = _scalar_ops(params)
            grads = accumulation.add(plan, params, grads, state, self._members, active)
            if known_zero(is_due(xp, plan, counters, active)):
                counters.update(Tick(xp, plan, counters, rates, 0.0, active).counters)
                return
        path = self._route
        if path is None or not path.bind(params, grads, state):
            path = self._route = None  # Free the old tables, and the memory that they pin, first.
            self._xp = _scalar_ops(params)
            _move_counters(plan, counters, self._xp, params[0])
            path = self._route = route.Route(plan, params, grads, state, self._members)
            if not path.bind(params, grads, state):
                raise RuntimeError("the parameters changed in the middle of a step")
        xp = self._xp
        if xp is not NUMPY and not known(active):
            active = xp.constant(active, torch.bool, params[0])

        total: Array = 0.0
        if path.rest:
            fallback = MultiTensor(plan, params, grads, path.rest, state, self._members, xp)
            total = fallback.square_sum
        if plan.needs_norm:
            for launch in path.launches:
                total += launch.square_sum()
        tick = Tick(xp, plan, counters, rates, total, active)
        if tick.applies is not False:
            per_tensor = plan.spec.clip_norm is not None and plan.spec.clip_norm.per_tensor
            for cohort, launches, rest in path.parts:
                k = tick.scalars(cohort)
                for launch in launches:
                    launch.update(tick, k, per_tensor)
                if rest:
                    fallback.update(cohort, rest, tick, k, path.overlapping)
        counters.update(tick.counters)
        self._last = counters.copy()
        if accumulating:
            accumulation.clear(params, state, tick.due)
        # Asking a device whether it skipped would stall it, so only `raise` does.
        may_ask = xp is NUMPY or plan.spec.on_nonfinite == "raise"
        if tick.skips is True or (tick.skips is not False and may_ask and tick.skips.any()):
            progress.report_skip(plan, int(np.max(progress.to_python(counters["skipped"]))))

    def _prepare(self, plan: Plan, params: list[Tensor], state: Any) -> Counters:
        """The counters. Drops the route if the state was replaced or the structure changed."""
        counters = find_counters(params, state)
        if counters is not None and counters is self._counters:
            if plan is self._plan:
                return counters
            if not (self._route and self._plan and self._route.retune(self._plan, plan)):
                self._route = None
        else:
            self._route = None
            if counters is None and self._last and any(state.values()):
                # Only the entry that held the counters was reset, not the optimizer.
                kept = {
                    name: self._last[name] for name in plan.first_counters() if name in self._last
                }
                ensure_counters(plan, params, state).update(kept)
        self._plan, self._counters = plan, ensure_counters(plan, params, state)
        return self._counters


def _scalar_ops(params: Sequence[Tensor]) -> Ops:
    """Scalars are Python numbers on the CPU, and stay on the device elsewhere."""
    device = next((p.device for p in params if not route.on_host(p)), None)
    return NUMPY if device is None else TorchOps(device)


def _move_counters(plan: Plan, counters: Counters, xp: Ops, like: Tensor) -> None:
    """After loading or `.to()`, bring counters that are arrays to where the step runs."""
    for name, first in plan.first_counters().items():
        value = counters[name]
        if xp is NUMPY:
            counters[name] = progress.to_python(value)
        elif not known(value):
            dtype = xp.integer if isinstance(first, int) else xp.wide
            counters[name] = torch.as_tensor(value).to(like.device, dtype)
