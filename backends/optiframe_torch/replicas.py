"""The ranks of a `DistributedDataParallel` model, for as long as they make the same update.

One rank's result stands for all only if they have the same gradients, weights, settings and state,
and DDP promises none of that. So they compare checksums in each step. At the first difference they
*part*, and from then on each does all of its own work.
"""

import functools
import hashlib
import itertools
import math
import re
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from optiframe.base.ops import to_numpy
from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import Plan
from optiframe.rules import Slots
from optiframe.state import written
from optiframe.step import sections, totals
from optiframe_torch import capture, draws, ops, sharding
from optiframe_torch.batching import grouped
from optiframe_torch.counts.entries import Entries
from optiframe_torch.ranks import Grid, Ranks

_OPT_OUT = "pass model.module to to_torch, and each rank does all of its own work"
_ALONE = "a step was made inside no_sync or join"
_HARMLESS_NORM = 1e12
"""A smaller gradient cannot make the step's sum of squares overflow."""


class _Storage(Protocol):
    """What the ranks use of `TorchStorage`, which imports this module."""

    params: list[Tensor]
    groups: Any

    def entries(self) -> Entries: ...
    def read_slots(self, index: int) -> Slots: ...
    def existing_slots(self, index: int) -> list[Tensor]: ...
    def forget_routes(self) -> None: ...


class _Scope(NamedTuple):
    """The parameters, by index, that the owners' results depend on."""

    plan: Plan
    compared: list[int]
    """Their gradients, settings and counts must agree."""
    with_state: list[int]
    """Their weights and slots must agree too. It is empty if nothing has an owner."""
    private: list[int]
    """They only have a say in whether the step is skipped."""
    chains: list[str]


class Replicas:
    def __init__(self, wrappers: Sequence[Any]) -> None:
        self._ranks = Ranks.of(wrappers[0].process_group)
        self._wrappers = [*map(weakref.ref, wrappers)]
        self._params = {
            param
            for wrapper in wrappers
            for name, param in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        self._is_apart = False
        self._all_know = False
        """Whether every rank has learnt that they are apart, so that they need not compare."""
        self._scope: _Scope | None = None
        self._slots_as_left: list[Any] | None = None

    @classmethod
    def of(cls, model: Any) -> "Replicas | None":
        """Those of a model that is or holds DDP's wrapper, as `torch.compile`'s result does."""
        modules = model.modules() if isinstance(model, nn.Module) else ()
        wrappers = [x for x in modules if isinstance(x, nn.parallel.DistributedDataParallel)]
        groups = {wrapper.process_group for wrapper in wrappers}
        is_one = len(groups) == 1 and _is_alive(*groups) and dist.get_world_size(*groups) > 1
        return cls(wrappers) if is_one else None

    def grid(self, param: Tensor) -> Grid:
        return Grid(self._ranks) if param in self._params and not self._is_apart else Grid()

    @torch.no_grad()
    def meet_and_compare(self, storage: _Storage, plan: Plan, grads: Sequence[Any]) -> None:
        """Wait for all ranks to begin the step, and part if their updates could differ."""
        if self._all_know or capture.is_capturing():
            return
        if self._scope is None or self._scope.plan is not plan:
            self._scope = self._scope_of(plan, storage.params)
        if not self._scope.with_state:
            return
        if not _is_alive(self._ranks.group):
            reason: str | None = "their process group was destroyed"
        elif any(map(_may_step_alone, filter(None, (x() for x in self._wrappers)))):
            reason = _ALONE
        else:
            if not self._ranks.all_arrive():
                raise RuntimeError(
                    "not every rank of DistributedDataParallel has called step(), which they must "
                    "since they share the matrices out. Call it on every rank, also after a loss "
                    f"that is not finite, since it skips such an update by itself. Or {_OPT_OUT}."
                )
            reason = self._difference(self._scope, storage, grads)
            self._all_know = reason is not None
        if reason and not self._is_apart:
            self._is_apart = True
            storage.forget_routes()
            warnings.warn(
                "the ranks of DistributedDataParallel no longer share the matrices out, since "
                f"{reason}. Steps may be slower from now on. If that is intended, {_OPT_OUT} "
                "without this warning.",
                OptiframeWarning,
                stacklevel=5,
            )

    def note_slots(self, storage: _Storage) -> None:
        """Call this after a step. Slots that nothing touches until the next need no comparing."""
        if self._scope and not self._is_apart:
            self._slots_as_left = _versions(self._scope, storage)

    def _scope_of(self, plan: Plan, params: Sequence[Tensor]) -> _Scope:
        wrapped = [i for i in plan.trained if params[i] in self._params]
        owned = [
            i
            for i in wrapped
            if sections.works_on_matrices(plan, i) and not draws.may_draw(plan, i, params[i])
        ]
        has_totals = bool(totals.rounds(plan))
        is_coupled = has_totals or any(stage.needs_norm() for stage in plan.stages)
        compared = plan.trained if is_coupled else wrapped
        private = sorted({*plan.trained} - {*compared}) if plan.needs_norm else []
        cohorts = filter(None, dict.fromkeys(plan.cohort_of[i] for i in compared))
        # A function's address differs between processes.
        chains = [re.sub("0x[0-9a-fA-F]+", "", repr((x.rule, x.decay, x.stages))) for x in cohorts]
        return _Scope(plan, compared, compared if owned and has_totals else owned, private, chains)

    def _difference(self, scope: _Scope, storage: _Storage, grads: Sequence[Any]) -> str | None:
        """What differs between the ranks, if anything. All of them get the same answer."""
        params, plan = storage.params, scope.plan
        device = next(params[i].device for i in scope.with_state if params[i] in self._params)
        present = [grads[i] is not None for i in scope.compared]
        gradients = _checksums(grads[i] for i in itertools.compress(scope.compared, present))
        own = [_values(grads[i])[0] for i in scope.private if grads[i] is not None]
        may_skip_alone = all(map(math.isfinite, gradients)) and not all(
            norm < _HARMLESS_NORM for norm in _numbers([x.norm() for x in map(_widened, own)])
        )
        has_any = any(grads[i] is not None for i in plan.trained)
        settings, counts = _settings_and_counts(scope, storage)
        facts = {
            "their gradients differ": (present, has_any, gradients),
            "their settings differ": (scope.chains, settings),
            "their counts differ": counts,
            "their weights differ": _checksums(params[i] for i in scope.with_state),
        }
        flags = {
            _ALONE: self._is_apart,
            "a gradient outside of the wrapper is huge or not finite": may_skip_alone,
        }
        is_edited = self._slots_as_left != _versions(scope, storage)
        *found, is_any_edited = self._ranks.contrasted(
            [*map(_digest, facts.values())], [*flags.values(), is_edited], device
        )
        if reason := next((x for x, y in zip([*facts, *flags], found, strict=True) if y), None):
            return reason
        if is_any_edited:
            every = (sorted(storage.read_slots(i).items()) for i in scope.with_state)
            slots = _checksums(x for each in every for _, x in each)
            if any(self._ranks.contrasted([_digest(slots)], [], device)):
                return "their slots differ"
        return None


def _is_alive(group: Any) -> bool:
    try:
        return bool(dist.get_backend(group))
    except ValueError:  # The group was destroyed.
        return False


def _may_step_alone(wrapper: Any) -> bool:
    """Under `join`, a rank that has run out of data makes no step, and would not answer."""
    joins = getattr(getattr(wrapper, "_join_config", None), "enable", False)
    return joins or not wrapper.require_backward_grad_sync


def _settings_and_counts(scope: _Scope, storage: _Storage) -> tuple[Any, Any]:
    def plain(values: dict[str, Any]) -> list[Any]:
        return [(n, np.asarray(to_numpy(values[n]), float).tolist()) for n in sorted(values)]

    plan, held, groups = scope.plan, storage.entries(), storage.groups
    counters, settings = held.read_counters(), []
    now = written.scheduled(held.xp, plan, counters)
    for number in sorted({plan.host_group_of[i] for i in scope.compared}):
        values = written.Written({**groups.written[number].values, **groups.live[number]})
        settings.append(plain(plan.nominals | dict(written.in_force(held.xp, plan, now, values))))
    counts = {name: x for name, x in counters.items() if name not in ("grad_norm", "last_lr")}
    tallies = {name: x[scope.compared] for name, x in held.tallies.columns().items()}
    return settings, (plain(counts), plain(tallies))


def _versions(scope: _Scope, storage: _Storage) -> list[Any]:
    """This changes if a slot is written, replaced or deleted."""
    slots = (x for i in scope.with_state for x in storage.existing_slots(i))
    return [(id(x), object() if x.is_inference() else x._version) for x in slots]


def _digest(data: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(data).encode(), digest_size=7).digest(), "big")


def _checksums(tensors: Iterable[Tensor]) -> list[float]:
    """A sum of each tensor with a random factor for each row and column, so positions count."""
    sums = []
    for x in (_widened(part) for tensor in tensors for part in _values(tensor) if part.numel()):
        x = x.reshape(len(x) if x.ndim else 1, -1)
        rows, columns = (_factors(axis, x.shape[axis], x.dtype, x.device) for axis in (0, 1))
        with ops.without_autocast(x.device.type):
            sums.append(x.mv(columns).dot(rows))
    return _numbers(sums)


@functools.lru_cache(256)
def _factors(axis: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(axis).normal(size=length)).to(dtype).to(device)


def _numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Their values, with one wait for each device."""
    every = grouped({at: (x.device, x.dtype) for at, x in enumerate(scalars)})
    return [x for alike in every for x in torch.stack([scalars[at] for at in alike]).tolist()]


def _values(x: Tensor) -> tuple[Tensor, ...]:
    """The elements that this rank holds, and their positions if the tensor is sparse."""
    if x.layout == torch.strided:
        return (sharding.local(x),)
    x = x.to_sparse().coalesce()
    return x.values(), x.indices()


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
