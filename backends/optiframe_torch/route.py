"""Decides which tensors take the one-pass kernel, and why the others do not."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from optiframe.chain import Cohort, Plan, Tick, elementwise
from optiframe.ops import NUMPY
from optiframe_torch.kernel.trace import Traced, trace
from optiframe_torch.slots import fitted_slots, same_layout, tensor_slots

if TYPE_CHECKING:
    from optiframe_torch.kernel.launch import Launch

_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def _launcher() -> ModuleType | None:
    try:
        return importlib.import_module("optiframe_torch.kernel.launch")
    except (ImportError, OSError):
        return None


def on_host(param: Tensor) -> bool:
    """Whether Python can read results without waiting for a device."""
    return bool(param.is_cpu)


@functools.lru_cache(maxsize=256)
def traced_chain(plan: Plan, index: int) -> Traced | None:
    cohort = plan.cohort_of[index]
    assert cohort is not None
    slots = {name: s for name, s in tensor_slots(plan, index).items() if name != "accumulated"}
    if any(slot.shape is not None for slot in slots.values()):
        return None
    scalars = Tick(
        NUMPY, plan, plan.first_counters(), [1.0] * (cohort.host_group + 1), 1.0
    ).scalars(cohort)
    return trace(plan.spec, cohort, tuple(scalars), tuple(slots), plan.infos[index].canonical_shape)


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
        if not on_host(x):
            return f"on {x.device.type}"
        if x.layout != torch.strided:
            return "sparse gradient"
        if x.dtype not in (torch.float32, torch.float64) or x.dtype != param.dtype:
            return f"dtype {x.dtype}"
        if not x.data_ptr() or not x.numel() or x.is_neg():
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
    elsewhere = next((p.device.type for p in params if not on_host(p)), None)
    for cohort, indices in plan.cohorts.items():
        element_wise = traced_chain(plan, indices[0]) is not None
        for i in indices:
            found[i] = _obstacle(params[i], grads[i], stacked)
            if not element_wise or elementwise.has_lazy_rows(cohort, plan.infos[i]):
                found[i] = found[i] or f"{cohort.rule.name} is not element-wise"
            if elsewhere:
                found[i] = found[i] or f"other parameters are on {elsewhere}"
            if not found[i] and _launcher() is None:
                found[i] = "llvmlite is not installed"
    for i in _overlapping(params).intersection(found):
        found[i] = found[i] or "it shares memory with another parameter"
    return found


class Route:
    """How the parameters that have gradients are updated, for as long as `bind` succeeds."""

    def __init__(
        self,
        plan: Plan,
        params: list[Tensor],
        grads: Sequence[Any],
        state: Any,
        members: int | None,
    ) -> None:
        self._params, self._members = params, members
        self._absent = [g is None for g in grads]
        why = reasons(plan, params, grads, members is not None)
        self.parts: list[tuple[Cohort, list[Launch], list[int]]] = []
        """For each cohort, its launches and the parameters that fall back."""
        for cohort, indices in plan.cohorts.items():
            present = [i for i in indices if grads[i] is not None]
            by_dtype: dict[torch.dtype, list[int]] = {}
            for i in present:
                check_gradient(plan.infos[i].name, params[i], grads[i])
                if why[i] is None:
                    _lay_out_slots(plan, i, params[i], state[params[i]], members)
                    by_dtype.setdefault(params[i].dtype, []).append(i)
            launches = [
                launcher.Launch(
                    traced_chain(plan, indices[0]), chosen, params, grads, state, members
                )
                for chosen in by_dtype.values()
                if (launcher := _launcher())
            ]
            self.parts.append((cohort, launches, [i for i in present if why[i]]))
        self.launches = [launch for _, launches, _ in self.parts for launch in launches]
        self.rest = [i for _, _, rest in self.parts for i in rest]
        self._obstacles = self._current_obstacles(grads)
        self.overlapping = _overlapping(params)
        # Holding the entries keeps their ids from being reused.
        self._entries = [state[params[i]] for i in self.rest] + list(state.values())
        self._identities = _identities(params, state)

    def _current_obstacles(self, grads: Sequence[Any]) -> list[str | None]:
        return [_obstacle(self._params[i], grads[i], self._members is not None) for i in self.rest]

    def bind(self, params: list[Tensor], grads: Sequence[Any], state: Any) -> bool:
        if (
            _identities(params, state) != self._identities
            or [g is None for g in grads] != self._absent
        ):
            return False
        if self.rest and self._current_obstacles(grads) != self._obstacles:
            return False
        return False not in [launch.bind(grads) for launch in self.launches]

    def retune(self, old: Plan, new: Plan) -> bool:
        """Follow a change of hyperparameters, such as OneCycleLR makes at every step."""
        if list(old.cohorts.values()) != list(new.cohorts.values()):
            return False
        pairs = zip(new.cohorts, self.parts, strict=True)
        self.parts = [(cohort, launches, rest) for cohort, (_, launches, rest) in pairs]
        return all(launch.retune(traced_chain(new, launch.indices[0])) for launch in self.launches)


def _identities(params: list[Tensor], state: Any) -> list[int]:
    return [*map(id, params), *map(id, state.values())]


def check_gradient(name: str, param: Tensor, grad: Tensor) -> None:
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
        usable = type(value) is Tensor and same_layout(value, param) and not value.is_neg()
        entry[name] = value if usable else torch.empty_like(param.detach()).copy_(value.detach())
