"""The chain on whole tensors: for rules that need a matrix, for lazy rows, and for ensembles.

Off the host every slot is written in place, and no value is read, so a CUDA graph can capture it.

Muon and Adafactor stack parameters of one shape and update them together: up to 2^24 elements on a
device, and on the CPU five or more with up to 2^16 in all, since other stacks cost more there than
they save.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import known
from optiframe.plan.plan import Cohort, Plan
from optiframe.rules import Scalars, Slots
from optiframe.rules.adafactor import Adafactor
from optiframe.rules.muon import Muon
from optiframe.stages.base import Flags
from optiframe.step import elementwise
from optiframe.step.survey import Measure
from optiframe_torch import batching, ops
from optiframe_torch.batching import DEVICE_BATCH_ELEMENTS, HOST_BATCH_ELEMENTS, HOST_LEAST_BATCH
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import sharding

BATCHED_RULES = (Muon, Adafactor)
"""The rules that run on stacks. Under vmap SOAP would always decompose, and a user's may fail."""


@dataclasses.dataclass
class WholeTensors:
    """One step's tensors, each by its parameter's index in the plan."""

    plan: Plan
    params: Sequence[Tensor]
    grads: Sequence[Any]
    slots: Sequence[Slots]
    entries: Sequence[dict[str, Any]]
    """Where the slots are kept between steps."""
    overlapping: Container[int]
    stacked: bool

    def update(self, cohort: Cohort, indices: Sequence[int], k: Scalars, flags: Flags) -> None:
        """Update these parameters, whose gradients are dense, in place.

        A value in `k` or `flags` is a number, or an array of shape () or (members,). One that
        differs by parameter is a list, or a tensor of shape (len(indices), members or 1).
        """
        for positions in self._batches(cohort, indices):
            index = indices[positions[0]]
            own = (self._picked(values, positions[0]) for values in (k, flags))
            with _without_autocast(self.params[index].device.type):
                if len(positions) > 1:
                    self._update_batch(cohort, indices, positions, k, flags)
                elif self.stacked or sharding.is_sharded(self.params[index]):
                    self._write(index, *self._on_whole(_chain, cohort, index, *own))
                else:
                    self._update_plain(cohort, index, *own)

    def measured(
        self, measure: Measure, cohort: Cohort, indices: Sequence[int], k: Scalars, flags: Flags
    ) -> Iterator[Scalars]:
        """Each parameter's sums under `measure`. The other arguments are those of `update`."""
        for position, index in enumerate(indices):
            own = (self._picked(values, position) for values in (k, flags))
            with _without_autocast(self.params[index].device.type):
                yield self._on_whole(measure, cohort, index, *own)

    def _batches(self, cohort: Cohort, indices: Sequence[int]) -> Iterator[list[int]]:
        """Positions in `indices`, of parameters that can be stacked and updated at once."""
        batches = type(cohort.rule) in BATCHED_RULES and not (self.stacked or cohort.by_slice)
        alike: dict[Any, list[int]] = {}
        for position, index in enumerate(indices):
            p, info = self.params[index], self.plan.infos[index]
            if batches and not (index in self.overlapping or sharding.is_sharded(p)):
                layout = (info.shape, info.axes, info.canonical_shape)
                kind = (layout, p.device, p.dtype, self.grads[index].dtype)
                alike.setdefault(kind, []).append(position)
            else:
                yield [position]
        for positions in alike.values():
            p = self.params[indices[positions[0]]]
            limit = HOST_BATCH_ELEMENTS if p.is_cpu else DEVICE_BATCH_ELEMENTS
            size = max(1, limit // max(1, p.numel()))
            for batch in (positions[at : at + size] for at in range(0, len(positions), size)):
                is_short = p.is_cpu and len(batch) < HOST_LEAST_BATCH
                yield from ([position] for position in batch) if is_short else [batch]

    def _picked(self, values: Scalars, position: int) -> Scalars:
        own = dict(values)
        for name, x in values.items():
            if type(x) is list:
                own[name] = x[position]
            elif not known(x) and x.ndim == 2:
                own[name] = x[position] if self.stacked else x[position, 0]
        return own

    def _arrays(self, index: int, part: Any) -> tuple[Tensor, Tensor, Slots]:
        slots = {name: part(x) for name, x in self.slots[index].items()}
        return part(self.params[index]), part(self.grads[index]), slots

    def _write(self, index: int, param: Tensor, new: Slots) -> None:
        for place, value in writes(self.params[index], self.slots[index], param, new):
            place.copy_(sharding.placed_like(value, place))

    def _update_plain(self, cohort: Cohort, index: int, k: Scalars, flags: Flags) -> None:
        p, g, s = self.params[index], self.grads[index], self.slots[index]
        xp, first = TorchOps(p.device), flags.get("first", False)
        follows = cohort.having("after_rule") or cohort.rule.lazy or first is not False
        if follows or "replaced" in flags or p.itemsize < 4 or not ops.on_host([p]):
            self._write(index, *_chain(xp, cohort, self.plan.infos[index], p, g, s, k, flags))
            return
        xp = ops.OverwritingOps(p.device) if flags["applies"] is True else xp
        u = elementwise.descend(xp, cohort, self.plan.infos[index], p, g, s, k, flags["applies"])
        # Taking a fresh tensor as the slot spares a copy. Anything else may alias an input.
        inputs = set(map(id, (p, g, *s.values())))
        for name, x in u.new.items():
            fresh = x is s[name] or (id(x) not in inputs and not x._is_view())
            self.entries[index][name] = x if fresh else x.clone()
            inputs.add(id(x))
        p.add_(u.change)

    def _update_batch(
        self, cohort: Cohort, every: Sequence[int], positions: list[int], k: Scalars, flags: Flags
    ) -> None:
        indices = [every[position] for position in positions]
        params, names = [self.params[i] for i in indices], list(self.slots[indices[0]])
        slots = {name: [self.slots[i][name] for i in indices] for name in names}
        columns = (params, [self.grads[i] for i in indices], *slots.values())
        xp = TorchOps(params[0].device, vmapped=True)
        own_k, own_flags = (_per_parameter(x, positions, params[0], xp) for x in (k, flags))
        k, flags = self._picked(k, 0), self._picked(flags, 0)

        def one(arrays: list[Tensor], scalars: list[Tensor], decisions: list[Tensor]) -> Any:
            p, g, *rest = arrays
            s = dict(zip(names, rest, strict=True))
            k_here = k | dict(zip(own_k, scalars, strict=True))
            flags_here = flags | dict(zip(own_flags, decisions, strict=True))
            param, new = _chain(
                xp, cohort, self.plan.infos[indices[0]], p, g, s, k_here, flags_here
            )
            return param, {name: x for name, x in new.items() if x is not s[name]}

        stacks = [torch.stack(column) for column in columns]
        param, new = batching.vmap(one, (stacks, [*own_k.values()], [*own_flags.values()]))
        for places, values in ((params, param), *((slots[name], x) for name, x in new.items())):
            torch._foreach_copy_(places, values.unbind())

    def _on_whole(
        self, function: Callable[..., Any], cohort: Cohort, index: int, k: Scalars, flags: Flags
    ) -> Any:
        """Apply `function` to a parameter with its shards gathered, once for each member."""
        p, info = self.params[index], self.plan.infos[index]
        xp, arrays = TorchOps(p.device, vmapped=self.stacked), self._arrays(index, sharding.whole)

        def member(arrays: Any, member_k: Scalars, member_flags: Flags) -> Any:
            return function(xp, cohort, info, *arrays, k | member_k, flags | member_flags)

        if not self.stacked:
            return member(arrays, {}, {})
        varying = (
            {name: _per_member(x, p, xp) for name, x in values.items() if not known(x)}
            for values in (k, flags)
        )
        return torch.func.vmap(member)(arrays, *varying)


def _chain(xp: TorchOps, *arguments: Any) -> tuple[Tensor, Slots]:
    u = elementwise.update(xp, *arguments)
    return u.param(xp), u.new


def writes(p: Tensor, s: Slots, param: Tensor | None, new: Slots) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a tensor and the value to write to it.

    A rule may return one of its inputs as another slot. An earlier write would spoil that value, so
    it is copied.
    """
    inputs = set(map(id, (p, *s.values())))
    pairs = [*((s[name], x) for name, x in new.items()), (p, p if param is None else param)]
    return [(place, x.clone() if id(x) in inputs else x) for place, x in pairs if x is not place]


def _without_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    """Turn autocast off, or the step would compute its matrix products in 16 bits."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


def _per_parameter(values: Scalars, positions: list[int], like: Tensor, xp: TorchOps) -> Scalars:
    """Those of the values that differ by parameter, each as a vector over these positions."""
    vectors = {}
    for name, x in values.items():
        if type(x) is list and known(x[0]):
            vectors[name] = xp.constant([x[at] for at in positions], xp.wide, like)
        elif type(x) is list or (not known(x) and x.ndim == 2):
            vectors[name] = torch.stack([x[at] for at in positions]).reshape(-1).to(like.device)
    return vectors


def _per_member(value: Any, stacked: Tensor, xp: TorchOps) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value))
        value = value.to(xp.wide) if value.is_floating_point() else value
    return value.to(stacked.device).expand(len(stacked))
