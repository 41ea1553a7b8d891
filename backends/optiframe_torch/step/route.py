"""Ties a step's tensors to their paths, and notices when they no longer fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from optiframe.plan.plan import SAMPLE, SUM, Cohort, Plan
from optiframe_torch import ops, sharding
from optiframe_torch.batching import grouped
from optiframe_torch.replicas import Replicas
from optiframe_torch.slots import PLAIN, check_gradient, check_gradients, lay_out_slots, overlapping
from optiframe_torch.step import kernels, planner
from optiframe_torch.step.compiled import Compiled
from optiframe_torch.step.eager.sampling import Sampler
from optiframe_torch.step.guards import guard
from optiframe_torch.step.planner import name_of, obstacle

Guard = tuple[Callable[..., bool], Sequence[str]]
"""A check of a parameter, its gradient and the slots of these names."""


class Part(NamedTuple):
    """A cohort's parameters that have gradients."""

    present: list[int]
    rows: range
    """The cohort's rows in the kernels' tables."""
    rest: list[int]
    """The parameters that fall back to torch's operations."""


class Route:
    """How the parameters are updated, for as long as `bind` succeeds. Gradients may come and go."""

    def __init__(
        self,
        plan: Plan,
        params: list[Tensor],
        grads: Sequence[Any],
        entries: Sequence[dict[str, Any]],
        members: int | None,
        replicas: Replicas | None = None,
    ) -> None:
        self._plan, self.params, self._members = plan, params, members
        check_gradients(plan, params, grads)
        stacked, on_host = members is not None, ops.on_host(params)
        every = planner.paths(plan, params, grads, stacked)
        self.owned = planner.owned(plan, params, every, stacked, replicas)
        """The parameters whose matrices are shared out. They fall back."""
        paths = {i: x for i, x in every.items() if not (isinstance(x, str) or i in self.owned)}
        self._obstacles = {
            i: obstacle(params[i], grads[i], stacked) for i in every if i not in paths
        }
        """For each parameter that falls back, what is wrong with its tensors, if anything."""
        self.overlapping = overlapping(params) if self._obstacles else set()
        self._forms = {i: (_form(params[i]), path.gradient_dtype) for i, path in paths.items()}
        self._guards: dict[int, Guard] = {}
        self._shared_guards: dict[Any, Guard] = {}
        self._checked: set[int] = set()
        self._compiled: Any = None
        if paths:
            target = kernels.cpu_module() if on_host else kernels.gpu_module("target")
            self._compiled = Compiled(target, plan, paths, params, members)
        self._rows, start = dict[Cohort, range](), 0
        for cohort, indices in plan.cohorts.items():
            self._rows[cohort] = range(start, start := start + len(paths.keys() & indices))

        in_kernels = self._compiled.sampled if paths else ()
        sampled = [i for i in plan.trained if SAMPLE in plan.slots(i) and i not in in_kernels]
        self._homes = {i: _home(params[i]) for i in sampled if i in self._obstacles}
        """The form and address of each sampled parameter that the tables do not check."""
        kinds = {
            i: (params[i].dtype, params[i].device, sharding.layout(params[i])) for i in sampled
        }
        self._samplers = [Sampler(plan, each, params, members, on_host) for each in grouped(kinds)]
        self._select([grad is not None for grad in grads])
        self.is_steady = False

    def bind(
        self, plan: Plan, params: list[Tensor], grads: Sequence[Any], entries: Sequence[Any]
    ) -> list[Tensor] | None:
        """The kernels' tensors, to hold during the step. None if the route no longer fits."""
        if params is not self.params or plan is not self._plan:
            return None
        if self.is_steady and (not (self._absent or self.rest) or self._fits_as_a_whole(grads)):
            pinned: list[Tensor] | None = self.tables.bind(grads, entries) if self.compiled else []
            if pinned is not None:
                return pinned
        present = [grad is not None for grad in grads]
        self.is_steady = False
        if not self._each_fits([i for i in plan.trained if present[i]], grads, entries):
            return None
        # Guarding all tensors at once is the quickest, but worth setting up only if they stay.
        if not (is_steady := present == self._present):
            self._select(present)
        pinned = self.tables.bind(grads, entries, is_steady) if self.compiled else []
        self.is_steady = is_steady
        return pinned

    def _fits_as_a_whole(self, grads: Sequence[Any]) -> bool:
        """Check what the tables do not: the parameters without gradients, and `rest`."""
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
                check_gradient(self._plan.infos[index].name, param, grad)
                self._checked.add(index)
            if index in self._homes and _home(param) != self._homes[index]:
                return False
            return obstacle(param, grad, stacked) == self._obstacles[index]
        if (
            obstacle(param, grad, stacked)
            or (_form(param), name_of(grad.dtype)) != self._forms[index]
        ):
            return False
        lay_out_slots(self._plan, index, param, entry, self._members)
        if sharding.is_sharded(param):  # A guard would not see the shards.
            return True
        names = tuple(name for name in self._plan.slots(index) if name != SUM)
        tensors, key = [param, grad, *map(entry.__getitem__, names)], (self._forms[index], names)
        shared = self._shared_guards.get(key)  # A few guards stay in the cache; a thousand do not.
        if not (shared and shared[0](*tensors)):
            shared = self._shared_guards[key] = guard(tensors), names
        self._guards[index] = shared
        return True

    def can_be_summed(self, index: int, grad: Tensor) -> bool:
        """Whether the GPU's kernel can add this gradient to its sum."""
        param = self.params[index]
        return grad.dtype == param.dtype and not obstacle(param, grad, self._members is not None)

    def _select(self, present: list[bool]) -> None:
        self._present, self.parts = present, {}
        for cohort, indices in self._plan.cohorts.items():
            chosen = [i for i in indices if present[i]]
            rest = [i for i in chosen if i in self._obstacles]
            self.parts[cohort] = Part(chosen, self._rows[cohort], rest)
        self.cohorts = [(cohort, part.present) for cohort, part in self.parts.items()]
        takes_any = self._compiled and self._compiled.select(present)
        self.compiled: Any = self._compiled if takes_any else None
        """The kernels' launches, or None if none of their parameters has a gradient."""
        self.tables: Any = self._compiled and self._compiled.tables
        self.samplers = [sampler for sampler in self._samplers if sampler.select(present)]
        self.rest = [i for part in self.parts.values() for i in part.rest]
        is_mixed = self.rest or self.samplers or (takes_any and self._compiled.has_calls)
        self.writes_by_kernels = not (is_mixed or self._members or self._plan.spec.accumulate > 1)
        """Whether only the last levels change weights, and nothing follows them in the step."""
        self._absent = [index for index in self._plan.trained if not present[index]]


def _form(param: Tensor) -> tuple[Any, ...]:
    return param.device, param.dtype, param.shape, param.stride()


def _home(param: Tensor) -> tuple[Any, ...]:
    local = sharding.local(param)
    return _form(local), type(local) in PLAIN and local.data_ptr()
