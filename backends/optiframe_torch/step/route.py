"""Decides which tensors take the one-pass kernel, and why the others do not."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optiframe.plan.plan import SAMPLE, SUM, Cohort, Plan
from optiframe.plan.treatment import has_lazy_rows
from optiframe.step import elementwise
from optiframe_torch import capture, ops
from optiframe_torch.step import kernels, sampling, sharding
from optiframe_torch.step.guards import guard
from optiframe_torch.step.slots import fitted_slots, is_dense, same_layout, work_dtype

_PLAIN = (Tensor, torch.nn.Parameter)
Guard = tuple[Callable[..., bool], Sequence[str]]
"""A check of a parameter, its gradient and the slots of these names."""


def _obstacle(param: Tensor, grad: Tensor | None, stacked: bool) -> str | None:
    """Why no kernel can take these tensors, or None if one can."""
    on_host = ops.on_host([param])
    if not on_host:
        if reason := kernels.gpu_obstacle(param.device):
            return reason
        if grad is not None and sharding.layout(grad) != sharding.layout(param):
            return "the gradient is sharded unlike the parameter"
        if stacked and sharding.is_sharded(param):
            return "a sharded ensemble"
        param, grad = sharding.local(param), grad if grad is None else sharding.local(grad)
    for x in (param,) if grad is None else (param, grad):
        if type(x) not in _PLAIN:
            return f"{type(x).__name__} has no plain memory"
        if x.device != param.device:
            return f"the gradient is on {x.device}"
        if x.layout != torch.strided:
            return "sparse gradient"
        if x.dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            return f"dtype {x.dtype}"
        if x.is_neg():
            return "a negative view"
        # A rank whose shard is empty must still take part in the sums.
        if not (x.data_ptr() if x.numel() else not on_host):
            return "no elements in memory"
    if not (param.is_contiguous() if stacked else is_dense(param)):
        return "the parameter is strided or expanded"
    if grad is not None and not same_layout(grad, param):
        return "the gradient is laid out unlike the parameter"
    return None


def _obstacle_in(plan: Plan, param: Tensor, grad: Tensor | None, stacked: bool) -> str | None:
    """`_obstacle`, and also a gradient's dtype for which the GPU's kernel was not compiled."""
    usual = param.dtype, work_dtype(param) if plan.spec.accumulate > 1 else None
    if grad is not None and grad.dtype not in usual and not ops.on_host([param]):
        return f"the gradient has dtype {grad.dtype}"
    return _obstacle(param, grad, stacked)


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


def _culprit(cohort: Cohort) -> str:
    """Name what is not element-wise: a stage, or the rule with the stages that edit its change."""
    by_unit = (x.key for x in cohort.stages if x.layout_key(cohort.sample))
    edits = (x.key for x in cohort.stages if x.edits_change)
    return next(by_unit, " with ".join([cohort.rule.name, *edits]))


def reasons(
    plan: Plan, params: Sequence[Tensor], grads: Sequence[Tensor | None], stacked: bool
) -> dict[int, str | None]:
    """For each parameter that is not frozen, why it falls back; None if it takes the kernel."""
    found: dict[int, str | None] = {}
    device = ops.device_of(params)
    for cohort, indices in plan.cohorts.items():
        element_wise = elementwise.record(plan, cohort) is not None
        for i in indices:
            found[i] = _obstacle_in(plan, params[i], grads[i], stacked)
            if cohort.by_slice:
                found[i] = found[i] or "its slices are updated apart"
            if not element_wise or has_lazy_rows(cohort.rule, plan.infos[i]):
                found[i] = found[i] or f"{_culprit(cohort)} is not element-wise"
            if device and params[i].device != device:
                found[i] = found[i] or f"other parameters are on {device}"
            if not (found[i] or device or kernels.cpu_module()):
                found[i] = "llvmlite is not installed"
    for i in _overlapping(params).intersection(found):
        found[i] = found[i] or "it shares memory with another parameter"
    return found


class Part(NamedTuple):
    """A cohort's parameters that have gradients."""

    present: list[int]
    launches: list[tuple[Any, range]]
    """The launches, each with the cohort's rows in it."""
    rest: list[int]
    """The parameters that fall back to torch's operations."""


class Route:
    """How the parameters are updated, for as long as `bind` succeeds.

    Cohorts with the same program share a launch, and on a GPU all do. Gradients may come and go
    without a new route.
    """

    def __init__(
        self,
        plan: Plan,
        params: list[Tensor],
        grads: Sequence[Any],
        entries: Sequence[dict[str, Any]],
        members: int | None,
    ) -> None:
        self._plan, self.params, self._members = plan, params, members
        check_gradients(plan, params, grads)
        stacked, on_host = members is not None, ops.on_host(params)
        why = reasons(plan, params, grads, stacked)
        self._obstacles = {
            i: _obstacle_in(plan, params[i], grads[i], stacked) for i in why if why[i]
        }
        """The obstacle of each parameter that falls back."""
        self.overlapping = _overlapping(params) if self._obstacles else set()
        self._forms = {i: _form(params[i]) for i in why if not why[i]}
        """The device, dtype, shape and strides of each parameter that takes the kernel."""
        self._guards: dict[int, Guard] = {}
        self._shared_guards: dict[Any, Guard] = {}
        self._checked: set[int] = set()
        self.surveys: dict[Any, Any] = {}
        """The launches of `surveying`."""

        alike: dict[Any, list[int]] = {}
        spans: dict[Cohort, dict[Any, range]] = {cohort: {} for cohort in plan.cohorts}
        for cohort, indices in plan.cohorts.items():
            recording = elementwise.record(plan, cohort)
            kinds = {i: on_host and (recording, params[i].dtype) for i in indices if not why[i]}
            for kind in dict.fromkeys(kinds.values()):
                start = len(rows := alike.setdefault(kind, []))
                rows += [i for i in kinds if kinds[i] == kind]
                spans[cohort][kind] = range(start, len(rows))
        made = {
            kind: kernels.cpu_module().Launch(kind[0], rows, params, members)
            if on_host
            else kernels.gpu_module("launch").DeviceLaunch(plan, rows, params, members)
            for kind, rows in alike.items()
        }
        self.on_gpu: Any = made.get(False)
        self._launches = list(made.values())
        self._rows = {c: [(made[k], x) for k, x in each.items()] for c, each in spans.items()}
        self._samplers = self._make_samplers(on_host)
        self._select([grad is not None for grad in grads])
        self.is_steady = False

    def _make_samplers(self, on_host: bool) -> list[Any]:
        """The samplers of all parameters that keep a sample, unless a GPU kernel takes it."""
        plan, params = self._plan, self.params
        compiled: Any = on_host and kernels.cpu_sampling()
        in_kernels = self.on_gpu.sampled if self.on_gpu else ()
        indices = [i for i in plan.trained if SAMPLE in plan.slots(i) and i not in in_kernels]
        self._homes = {i: _home(params[i]) for i in indices if i in self._obstacles}
        """The form and address of each sampled parameter that no launch checks."""
        alike: dict[Any, list[int]] = {}
        for index in indices:
            param = params[index]
            kind = (param.dtype, param.device, sharding.layout(param))
            alike.setdefault(None if compiled and compiled.takes(param) else kind, []).append(index)
        return [
            sampling.Sampler(plan, each, params, self._members, on_host)
            if kind
            else compiled.CompiledSampler(plan, each, params, self._members)
            for kind, each in alike.items()
        ]

    def bind(
        self, plan: Plan, params: list[Tensor], grads: Sequence[Any], entries: Sequence[Any]
    ) -> list[Any] | None:
        """Each launch's tensors, to hold during the step. None if the route no longer fits."""
        if params is not self.params or plan is not self._plan:
            return None
        if self.is_steady and (not (self._absent or self.rest) or self._fits_as_a_whole(grads)):
            pinned = []
            for launch in self.launches:  # A comprehension would cost a call.
                pinned.append(launch.bind(grads, entries))
            if all(pinned):
                return pinned
        present = [grad is not None for grad in grads]
        self.is_steady = False
        if not self._each_fits([i for i in plan.trained if present[i]], grads, entries):
            return None
        # Guarding all tensors at once is the quickest, but worth setting up only if they stay.
        if not (is_steady := present == self._present):
            self._select(present)
        pinned = [launch.bind_checked(grads, entries, is_steady) for launch in self.launches]
        self.is_steady = is_steady
        return pinned if all(pinned) else None

    def _fits_as_a_whole(self, grads: Sequence[Any]) -> bool:
        """Check the parameters that no launch checks: those without gradients, and `rest`."""
        for index in self._absent:
            if grads[index] is not None:
                return False
        for index in self.rest:
            if grads[index] is None or not self._fits(index, grads[index], {}):
                return False
        return True

    def _each_fits(self, indices: list[int], grads: Sequence[Any], entries: Sequence[Any]) -> bool:
        for index in indices:
            if known := self._guards.get(index):
                check, names = known
                if check(self.params[index], grads[index], *map(entries[index].get, names)):
                    continue
            if not self._fits(index, grads[index], entries[index]):
                return False
        return True

    def _fits(self, index: int, grad: Tensor, entry: dict[str, Any]) -> bool:
        """Whether a parameter still fits its path. For the kernel, this also lays out its slots."""
        param, stacked = self.params[index], self._members is not None
        if index in self._obstacles:
            if index not in self._checked or grad.shape != param.shape:
                _check_gradient(self._plan.infos[index].name, param, grad)
                self._checked.add(index)
            if index in self._homes and _home(param) != self._homes[index]:
                return False
            return _obstacle_in(self._plan, param, grad, stacked) == self._obstacles[index]
        if _obstacle_in(self._plan, param, grad, stacked) or _form(param) != self._forms[index]:
            return False
        _lay_out_slots(self._plan, index, param, entry, self._members)
        if sharding.is_sharded(param):  # A guard would not see the shards.
            return True
        names = tuple(name for name in self._plan.slots(index) if name not in (SUM, SAMPLE))
        tensors, key = [param, grad, *map(entry.__getitem__, names)], (self._forms[index], names)
        shared = self._shared_guards.get(key)  # A few guards stay in the cache; a thousand do not.
        if not (shared and shared[0](*tensors)):
            shared = self._shared_guards[key] = guard(tensors), names
        self._guards[index] = shared
        return True

    def can_be_summed(self, index: int, grad: Tensor) -> bool:
        """Whether the GPU's kernel can add this gradient to its sum."""
        param = self.params[index]
        return grad.dtype == param.dtype and not _obstacle(param, grad, self._members is not None)

    def _select(self, present: list[bool]) -> None:
        self._present, self.parts = present, {}
        for cohort, indices in self._plan.cohorts.items():
            chosen = [i for i in indices if present[i]]
            rest = [i for i in chosen if i in self._obstacles]
            self.parts[cohort] = Part(chosen, self._rows[cohort], rest)
        self.cohorts = [(cohort, part.present) for cohort, part in self.parts.items()]
        self.launches = [launch for launch in self._launches if launch.select(present)]
        self.samplers = [sampler for sampler in self._samplers if sampler.select(present)]
        self.rest = [i for part in self.parts.values() for i in part.rest]
        self.writes_by_kernels = not (self.rest or self._members or self._plan.spec.accumulate > 1)
        """Whether only the launches change weights, and nothing follows them in the step."""
        self._absent = [index for index in self._plan.trained if not present[index]]


def _form(param: Tensor) -> tuple[Any, ...]:
    return param.device, param.dtype, param.shape, param.stride()


def _home(param: Tensor) -> tuple[Any, ...]:
    local = sharding.local(param)
    return _form(local), type(local) in _PLAIN and local.data_ptr()


def check_gradients(plan: Plan, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
    for index in plan.trained:
        if grads[index] is not None:
            _check_gradient(plan.infos[index].name, params[index], grads[index])


def _check_gradient(name: str, param: Tensor, grad: Tensor) -> None:
    if param.is_complex():
        raise TypeError(
            f"{name} has dtype {param.dtype}, and complex parameters are not supported; only real "
            "floating point is. Keep it as torch.view_as_real of the numbers."
        )
    if not param.is_floating_point():
        raise TypeError(f"{name} has dtype {param.dtype}; only real floating point is supported")
    if grad.shape != param.shape:
        raise ValueError(
            f"the gradient of {name} has shape {tuple(grad.shape)}, expected {tuple(param.shape)}"
        )
    if param.numel() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so its elements share memory; clone it first")


def _lay_out_slots(
    plan: Plan, index: int, param: Tensor, entry: dict[str, Any], members: int | None
) -> None:
    for name, value in fitted_slots(plan, index, param, entry, members).items():
        shard, like = sharding.local(value), sharding.local(param)
        is_fit = type(shard) in _PLAIN and same_layout(shard, like) and not shard.is_neg()
        if not (is_fit or name == SAMPLE):
            capture.refuse(f"laying out the state of {plan.infos[index].name}")
            value = torch.empty_like(param.detach(), dtype=value.dtype).copy_(value.detach())
        entry[name] = value
