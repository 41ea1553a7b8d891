"""A torch optimizer's state, which is all in its `state` and `param_groups`."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Array, to_numpy
from optiframe.chain import Counters, Plan, Storage, life
from optiframe.chain.tallies import Columns
from optiframe.params import ParamInfo
from optiframe.rules import Slots
from optiframe.spec import Spec
from optiframe_torch.ops import TorchOps
from optiframe_torch.step import sharding, threads
from optiframe_torch.step.entries import Entries
from optiframe_torch.step.executor import TorchExecutor
from optiframe_torch.step.groups import GroupReader
from optiframe_torch.step.names import Names
from optiframe_torch.step.slots import as_tensor, fitted_slots, work_dtype

_GRADIENT = operator.attrgetter("grad")


class TorchStorage(Storage):
    """Hosts edit both at will, so each use starts by looking at them. Slots are made on demand."""

    def __init__(self, optimizer: Any, spec: Spec, members: int | None) -> None:
        self._optimizer = weakref.proxy(optimizer)  # A cycle would delay freeing the slots.
        self.members, self.xp = members, TorchOps(torch.device("cpu"))
        self.names = Names(members)
        self.fsdp_modules: Sequence[Any] = ()
        self.params: list[Tensor] = []
        self._ids: list[int] = []
        self._infos: list[ParamInfo] = []
        self._groups, self._entries = GroupReader(spec), Entries(members)
        self._executor = TorchExecutor(members)
        self._lock = threads.step_lock()  # Kernels release the GIL, and their tables are shared.

    @property
    def plan(self) -> Plan:  # type: ignore[override]
        """For the groups as they are now. It brings `params` up to date."""
        groups = self._optimizer.param_groups
        params: list[Tensor] = []
        for group in groups:
            params += group["params"]
        if [*map(id, params)] != self._ids:
            self._infos = self.names.describe(groups, params, self.params)
            self.params, self._ids = params, list(map(id, params))
        try:
            self._plan = self._groups.plan(groups, self._infos)
        except KeyError:  # A group that was assigned, and not added.
            for group in groups:
                group |= self._optimizer.defaults | group
            self._plan = self._groups.plan(groups, self._infos)
        return self._plan

    def step(self, grads: Sequence[Any] | None, active: Any) -> None:
        if self.swapped:
            life.require_training_weights(self, "step")
        with self._lock:
            plan, params, optimizer, held = self.plan, self.params, self._optimizer, self._entries
            rates = self._groups.rates(optimizer.param_groups)
            grads = grads or [*map(_GRADIENT, params)]
            if not grads or (grads[0] is None and all(g is None for g in grads)):
                return
            entries = held.read(plan, params, optimizer.state)
            self._executor.run(
                held.xp, plan, params, grads, entries, held.tallies, held.counters, rates, active
            )

    def entries(self, create: bool = False) -> Entries:
        """Reading leaves an empty `state` empty, which hosts take for an optimizer that is new."""
        with self._lock:
            plan, state = self.plan, self._optimizer.state
            self._entries.read(plan, self.params, state if create or any(state.values()) else {})
        return self._entries

    def read_params(self) -> list[Tensor]:
        return [param.detach() for _, param in zip(self.plan.infos, self.params, strict=True)]

    def write_params(self, values: Sequence[Array]) -> None:
        for param, value in zip(self.read_params(), values, strict=True):
            param.copy_(sharding.placed_like(as_tensor(value, param), param))
        sharding.reshard(self.fsdp_modules)

    def read_slots(self, index: int) -> Slots:
        param = self.params[index]
        entry = self._optimizer.state.get(param, {})
        return fitted_slots(self._plan, index, param, entry, self.members)

    def write_slots(self, index: int, slots: Slots) -> None:
        param, held = self.params[index], self.read_slots(index)
        for name, value in slots.items():
            value = as_tensor(value, param, work_dtype(param))
            held[name].copy_(sharding.placed_like(value, held[name]))
        if not any(self._optimizer.state.values()):
            self.entries(create=True)
        self._optimizer.state.setdefault(param, {}).update(held)

    def read_counters(self) -> Counters:
        return self.entries().counters

    def write_counters(self, counters: Counters) -> None:
        if counters:
            held = self.entries(create=True)
            held.counters.update({n: held.counter(x) for n, x in counters.items()})

    def read_tallies(self) -> Columns:
        return self.entries().tallies.columns()

    def write_tallies(self, columns: Columns) -> None:
        self.entries(create=True).write(self.plan, self.params, self._optimizer.state, columns)

    def read_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def write_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            if float(group["lr"]) != rate:
                group["lr"] = rate

    def rate_ratios(self) -> list[float]:
        """While a scheduler's warm-up holds the rates at 0, the rates that it started from."""
        rates, groups = self.read_rates(), self._optimizer.param_groups
        return rates if rates[0] else [float(g.get("initial_lr", g["lr"])) for g in groups]

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(to_numpy(sharding.whole(array)))
