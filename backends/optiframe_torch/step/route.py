"""Decides which tensors take the one-pass kernel, and why the others do not."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optiframe.chain import Cohort, Plan, elementwise
from optiframe_torch import ops
from optiframe_torch.step.slots import fitted_slots, same_layout

_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def launcher() -> ModuleType | None:
    try:
        return importlib.import_module("optiframe_torch.step.launch")
    except (ImportError, OSError):
        return None


def _is_dense(x: Tensor) -> bool:
    """Whether the elements fill one block of memory, each once, in any order of axes."""
    expected = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _obstacle(param: Tensor, grad: Tensor | None, stacked: bool) -> str | None:
    """What about these tensors keeps them from the kernel."""
    for x in (param,) if grad is None else (param, grad):
        if type(x) not in _PLAIN:
            return f"{type(x).__name__} has no plain memory"
        if not ops.on_host([x]):
            return f"on {x.device.type}"
        if x.layout != torch.strided:
            return "sparse gradient"
        if x.dtype not in (torch.float32, torch.float64) or x.dtype != param.dtype:
            return f"dtype {x.dtype}"
        if x.is_neg():
            return "a negative view"
        if not x.data_ptr() or not x.numel():
            return "no elements in memory"
    if not (param.is_contiguous() if stacked else _is_dense(param)):
        return "the parameter is strided or expanded"
    if grad is not None and not same_layout(grad, param):
        return "the gradient is laid out unlike the parameter"
    return None


def _overlapping(tensors: Sequence[Tensor]) -> set[int]:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.itemsize)

    plain = [
        (i, x) for i, x in enumerate(tensors) if type(x) in _PLAIN and x.layout == torch.strided
    ]
    spans = sorted((x.data_ptr(), end(x), i) for i, x in plain if x.numel() and x.data_ptr())
    reaches = itertools.accumulate(((stop, i) for _, stop, i in spans), max)
    pairs = zip(reaches, spans[1:], strict=False)
    return {n for (reach, i), (start, _, j) in pairs if start < reach for n in (i, j)}


def reasons(
    plan: Plan, params: Sequence[Tensor], grads: Sequence[Tensor | None], stacked: bool
) -> dict[int, str | None]:
    """For each parameter that is not frozen, why it falls back; None if it takes the kernel."""
    found: dict[int, str | None] = {}
    elsewhere = next((p.device.type for p in params if not ops.on_host([p])), None)
    for cohort, indices in plan.cohorts.items():
        element_wise = elementwise.record(plan, cohort) is not None
        for i in indices:
            found[i] = _obstacle(params[i], grads[i], stacked)
            if not element_wise or elementwise.has_lazy_rows(cohort, plan.infos[i]):
                found[i] = found[i] or f"{cohort.rule.name} is not element-wise"
            if elsewhere:
                found[i] = found[i] or f"other parameters are on {elsewhere}"
            if not found[i] and launcher() is None:
                found[i] = "llvmlite is not installed"
    for i in _overlapping(params).intersection(found):
        found[i] = found[i] or "it shares memory with another parameter"
    return found


class Part(NamedTuple):
    """A cohort's parameters that have gradients."""

    present: list[int]
    launches: list[Any]
    rest: list[int]
    """Those that fall back."""


class Route:
    """How the parameters that have gradients are updated, for as long as `bind` succeeds."""

    def __init__(
        self,
        plan: Plan,
        params: list[Tensor],
        grads: Sequence[Any],
        entries: Sequence[dict[str, Any]],
        members: int | None,
    ) -> None:
        self._plan, self._params, self._members = plan, params, members
        check_gradients(plan, params, grads)
        why, kernel = reasons(plan, params, grads, members is not None), launcher()
        self.parts: dict[Cohort, Part] = {}
        for cohort, indices in plan.cohorts.items():
            present = [i for i in indices if grads[i] is not None]
            by_dtype: dict[torch.dtype, list[int]] = {}
            for i in (i for i in present if why[i] is None):
                _lay_out_slots(plan, i, params[i], entries[i], members)
                by_dtype.setdefault(params[i].dtype, []).append(i)
            recording = elementwise.record(plan, cohort)
            launches = [
                kernel.Launch(recording, chosen, params, grads, entries, members)
                for chosen in by_dtype.values()
                if kernel
            ]
            self.parts[cohort] = Part(present, launches, [i for i in present if why[i]])
        self.cohorts = [(cohort, part.present) for cohort, part in self.parts.items()]
        self.launches = [launch for part in self.parts.values() for launch in part.launches]
        self.rest = [i for part in self.parts.values() for i in part.rest]
        self._absent = {index for index in plan.trained if grads[index] is None}
        self._watched = [*self._absent, *self.rest]  # A launch notices when a gradient goes.
        self._obstacles = self._current_obstacles(grads)
        self.overlapping = _overlapping(params) if self.rest else set()

    def _current_obstacles(self, grads: Sequence[Any]) -> list[str | None]:
        return [_obstacle(self._params[i], grads[i], self._members is not None) for i in self.rest]

    def bind(
        self, plan: Plan, params: list[Tensor], grads: Sequence[Any], entries: Sequence[Any]
    ) -> list[Any] | None:
        """What must be held on to during the step, or None if this route no longer fits."""
        if params is not self._params:
            return None
        for index in self._watched:
            if (grads[index] is None) != (index in self._absent):
                return None
        if plan is not self._plan and not self._retune(plan):
            return None
        if self.rest and self._current_obstacles(grads) != self._obstacles:
            return None
        pinned = []
        for launch in self.launches:
            if (tensors := launch.bind(grads, entries)) is None:
                return None
            pinned.append(tensors)
        return pinned

    def _retune(self, plan: Plan) -> bool:
        """Follow a change of hyperparameters, such as OneCycleLR makes at every step."""
        if list(self._plan.cohorts.values()) != list(plan.cohorts.values()):
            return False
        self._plan, self.parts = plan, dict(zip(plan.cohorts, self.parts.values(), strict=True))
        self.cohorts = [(cohort, part.present) for cohort, part in self.parts.items()]
        launches = ((cohort, x) for cohort, part in self.parts.items() for x in part.launches)
        return all(launch.retune(elementwise.record(plan, cohort)) for cohort, launch in launches)


def check_gradients(plan: Plan, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
    for index in plan.trained:
        if grads[index] is not None:
            _check_gradient(plan.infos[index].name, params[index], grads[index])


def _check_gradient(name: str, param: Tensor, grad: Tensor) -> None:
    if not param.is_floating_point():
        raise TypeError(f"{name} has dtype {param.dtype}; only real floating point is supported")
    if grad.shape != param.shape:
        raise ValueError(
            f"the gradient of {name} has shape {tuple(grad.shape)}, expected {tuple(param.shape)}"
        )
    if any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so its elements share memory; clone it first")


def _lay_out_slots(
    plan: Plan, index: int, param: Tensor, entry: dict[str, Any], members: int | None
) -> None:
    for name, value in fitted_slots(plan, index, param, entry, members).items():
        usable = type(value) in _PLAIN and same_layout(value, param) and not value.is_neg()
        entry[name] = value if usable else torch.empty_like(param.detach()).copy_(value.detach())
