"""One step on torch: the kernel for the tensors it can take, torch operations for the rest.

The engine holds only caches. All state is in the optimizer's `state` and `param_groups`.
"""

import contextlib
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
from optiframe_torch import multi_tensor, route, sharding
from optiframe_torch.groups import Group, GroupReader
from optiframe_torch.ops import TorchOps
from optiframe_torch.slots import fitted_slots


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
        self._lock = threading.Lock()  # Kernels release the GIL, and their tables are shared.

    def step(self, groups: list[Group], state: Any, grads: Any = None, active: Any = True) -> None:
        if self.swapped:
            raise RuntimeError("step cannot be used inside `with optimizer.averaged()`")
        quiet = contextlib.nullcontext() if self._members is None else np.errstate(all="ignore")
        with self._lock, quiet:
            self._step(groups, state, grads, active)

    def _step(self, groups: list[Group], state: Any, grads: Any, active: Any) -> None:
        plan, rates = self.groups.plan(groups), self.groups.rates(groups)
        params = [param for group in groups for param in group["params"]]
        grads = grads or [param.grad for param in params]
        if all(g is None for g in grads):
            return
        counters = self._prepare(plan, params, state)
        xp = NUMPY if all(map(route.on_host, params)) else TorchOps(params[0].device)
        if xp is not NUMPY and not known(active):
            active = xp.constant(active, torch.bool, params[0])
        if plan.spec.accumulate > 1:
            with torch.no_grad():
                grads = _accumulate(plan, params, grads, state, self._members, active)
            if known_zero(is_due(xp, plan, counters, active)):
                counters.update(Tick(xp, plan, counters, rates, 0.0, active).counters)
                return
        if self._route is None or not self._route.bind(params, grads, state):
            self._route = None  # Free the old tables, and the memory that they pin, first.
            _move_counters(plan, counters, xp, params[0])
            self._route = route.Route(plan, params, grads, state, self._members)
            if not self._route.bind(params, grads, state):
                raise RuntimeError("the parameters changed in the middle of a step")
        with torch.no_grad() if self._route.rest else contextlib.nullcontext():
            tick = self._update(
                xp, plan, self._route, params, grads, state, counters, rates, active
            )
        counters.update(tick.counters)
        if plan.spec.accumulate > 1:
            _clear_sums(params, state, tick.due)
        # Asking a device whether it skipped would stall it, so only `raise` does.
        if tick.skips is not False and (xp is NUMPY or plan.spec.on_nonfinite == "raise"):
            if tick.skips is True or tick.skips.any():
                progress.report_skip(plan, int(np.max(progress.to_python(counters["skipped"]))))

    def _prepare(self, plan: Plan, params: list[Tensor], state: Any) -> Counters:
        counters = find_counters(params, state)
        if counters is None or counters is not self._counters or plan is not self._plan:
            retuned = (
                counters is self._counters
                and self._route
                and self._plan
                and self._route.retune(self._plan, plan)
            )
            self._route = self._route if retuned else None
            self._plan, self._counters = plan, ensure_counters(plan, params, state)
        assert self._counters is not None
        return self._counters

    def _update(
        self,
        xp: Ops,
        plan: Plan,
        path: route.Route,
        params: list[Tensor],
        grads: list[Tensor],
        state: Any,
        counters: Counters,
        rates: list[float],
        active: Any,
    ) -> Tick:
        stacked = self._members is not None
        squares: dict[int, Array] = {}
        total: Array = 0.0
        if path.rest:
            usable = {
                i: multi_tensor.usable_gradient(plan, i, params[i], grads[i], stacked)
                for i in path.rest
            }
            fallback = multi_tensor.MultiTensor(plan, params, usable, state, self._members)
            if plan.needs_norm:
                sums = multi_tensor.square_sums(list(usable.values()), stacked)
                wide = TorchOps(params[0].device).wide
                every = torch.stack([x.to(params[0].device) for x in sums]).to(wide)
                every = every if xp is not NUMPY else every.numpy()
                total = every.sum(0) if stacked or xp is not NUMPY else float(every.sum())
                squares = dict(
                    zip(
                        usable, every if stacked or xp is not NUMPY else every.tolist(), strict=True
                    )
                )
        if plan.needs_norm:
            for launch in path.launches:
                total += launch.square_sum()
        tick = Tick(xp, plan, counters, rates, total, active)
        if tick.applies is False:
            return tick
        per_tensor = plan.spec.clip_norm is not None and plan.spec.clip_norm.per_tensor
        for cohort, launches, rest in path.parts:
            k = tick.scalars(cohort)
            for launch in launches:
                launch.update(tick, k, per_tensor)
            if rest:
                fallback.update(cohort, rest, tick, k, squares)
        return tick


def _move_counters(plan: Plan, counters: Counters, xp: Ops, like: Tensor) -> None:
    """After loading or `.to()`, bring counters that are arrays to where the step runs."""
    for name, first in plan.first_counters().items():
        value = counters[name]
        if xp is NUMPY:
            counters[name] = progress.to_python(value)
        elif not known(value):
            dtype = xp.integer if isinstance(first, int) else xp.wide
            counters[name] = torch.as_tensor(value).to(like.device, dtype)


def _accumulate(
    plan: Plan, params: list[Tensor], grads: list[Any], state: Any, members: int | None, active: Any
) -> list[Tensor | None]:
    """Add the gradients to their sums in place, and return the sums that hold any."""
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if grad is not None and plan.cohort_of[i] is not None:
            route.check_gradient(plan.infos[i].name, param, grad)
    sums: list[Tensor | None] = []
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if grad is not None and plan.cohort_of[i] is not None:
            entry = state[param]
            entry.update(fitted_slots(plan, i, param, entry, members))
            grad = sharding.placed_like(grad, param)
            entry["accumulated"].add_(
                grad if known(active) else grad.where(_rowwise(active, grad), 0)
            )
            entry["seen"] = entry.get("seen", 0.0) + 1
        entry = state.get(param, {})
        sums.append(entry["accumulated"] if entry.get("seen") else None)
    return sums


def _clear_sums(params: list[Tensor], state: Any, due: Any) -> None:
    for entry in (state.get(param, {}) for param in params):
        if entry.get("seen") and known(due):
            entry["accumulated"].zero_()
            entry["seen"] = 0.0
        elif entry.get("seen"):
            entry["accumulated"].masked_fill_(_rowwise(due, entry["accumulated"]), 0)


def _rowwise(flags: Any, stacked: Tensor) -> Tensor:
    return torch.as_tensor(flags, device=stacked.device).reshape(-1, *[1] * (stacked.ndim - 1))
