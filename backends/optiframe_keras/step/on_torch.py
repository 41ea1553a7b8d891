"""One step for Keras 3 on torch: the torch backend's executor, working in the variables' memory."""

from collections.abc import Sequence
from typing import Any

import torch

from optiframe.base import interrupts
from optiframe.base.ops import NUMPY, Array, to_numpy
from optiframe.plan.plan import Counters
from optiframe.state import progress
from optiframe.state.constraints import in_chain
from optiframe.state.storage import State
from optiframe.state.table import read_table
from optiframe.state.tallies import Columns, Table
from optiframe.state.written import Written
from optiframe.step.run import pure_step
from optiframe_keras.state.storage import KerasStorage
from optiframe_keras.state.variables import read
from optiframe_torch import capture, forks, ops
from optiframe_torch.counts.device import DeviceState
from optiframe_torch.step import probe
from optiframe_torch.step.executor import TorchExecutor
from optiframe_torch.step.on_device import DeviceExecutor

Entries = Sequence[dict[str, Any]]


class TorchStepper:
    def __init__(self, storage: KerasStorage) -> None:
        self._storage, self._lock = storage, forks.step_lock()
        self.constraints = in_chain(storage.plan, storage.constraints())
        self._executor = TorchExecutor(None)
        self._device_executor = DeviceExecutor(None, probe.check)
        self._params: list[Any] = []
        self._state: Any = None
        self._seen: list[tuple[int, int]] = []
        """The id and version of each variable that `_state` mirrors, after the last step."""

    @staticmethod
    def is_tracing() -> bool:
        return False

    @staticmethod
    def is_on_replica() -> bool:
        return False

    @torch.no_grad()
    def apply(self, grads: Sequence[Array]) -> None:
        capture.refuse("a Keras optimizer's step", "Use optiframe.to_torch.")
        params = [variable.value for variable in self._storage.params]
        grads = [
            g if g is None or torch.is_tensor(g) else torch.as_tensor(getattr(g, "value", g)).to(p)
            for g, p in zip(grads, params, strict=True)
        ]
        if self.constraints:
            self._run_constrained(grads)
            return
        with self._lock:
            if list(map(id, params)) != list(map(id, self._params)):
                self._params = params  # The executor reuses its route while this list is the same.
            lent = [{name: x.value for name, x in slots.items()} for slots in self._storage.slots]
            entries = [dict(slots) for slots in lent]
            try:
                if device := ops.device_of(params):
                    self._run_on(device, grads, entries)
                else:
                    self._run_on_host(grads, entries)
            finally:
                for slots, entry in zip(lent, entries, strict=True):
                    for name in (name for name in slots if entry[name] is not slots[name]):
                        slots[name].copy_(entry[name])

    def _run_constrained(self, grads: Sequence[Array]) -> None:
        """A constraint is Python code, for which the kernels have no place."""
        storage, xp, plan = self._storage, self._storage.xp, self._storage.plan
        slots = list(map(storage.read_slots, range(len(grads))))
        state = State(slots, *storage.counts.read(xp, plan))
        written = read_table(xp, plan, read(storage.table), read(storage.rate))
        dense = [g if g is None else g.to_dense() for g in grads]
        params = storage.read_params()
        new = pure_step(xp, plan, params, dense, state, written, constraints=self.constraints)
        counted = storage.counts.writes(xp, new.state.counters, new.state.tallies)

        def write() -> None:
            storage.write_params(new.params)
            for index in plan.trained:
                storage.write_slots(index, new.state.slots[index])
            for variable, value in counted:
                storage.assign(variable, value)

        interrupts.completed(write)
        progress.report_skip(
            plan, int(new.skipped), lambda: progress.first_not_finite(xp, plan, dense)
        )

    def _read(self) -> tuple[Counters, Columns, list[Written]]:
        storage = self._storage
        arrays, columns = storage.counts.read(NUMPY, storage.plan, read=lambda x: to_numpy(read(x)))
        counters = {name: x.item() for name, x in arrays.items()}
        return counters, columns, list(map(Written, storage.read_settings()))

    def _run_on_host(self, grads: Sequence[Array], entries: Entries) -> None:
        plan, (counters, columns, written) = self._storage.plan, self._read()
        tallies = Table(columns)
        try:
            self._executor.run(plan, self._params, grads, entries, tallies, counters, written)
        finally:
            for variable, x in self._storage.counts.writes(NUMPY, counters, tallies.columns()):
                variable.value.copy_(torch.tensor(x, dtype=variable.value.dtype))

    def _run_on(self, device: torch.device, grads: Sequence[Array], entries: Entries) -> None:
        """Python reads the counts and settings only when someone else has written them."""
        plan, state = self._storage.plan, self._state
        if state is None or state.device != device:
            state = self._state = DeviceState(device, None)
        if state.tallies is None or self._versions() != self._seen:
            counters, columns, written = self._read()
            state.load(plan, columns, (), counters)
            state.settings.upload(plan, written, [{}])
        try:
            self._device_executor.run_on(state, plan, self._params, grads, entries)
        finally:
            columns = dict(zip(state.tallies.positions, state.tallies.array, strict=True))
            for variable, x in self._storage.counts.writes(state.xp, state.counters, columns):
                variable.value.copy_(x)
            self._seen = self._versions()

    def _versions(self) -> list[tuple[int, int]]:
        storage = self._storage
        vectors = (x for x in storage.counts.tallies.values() if not isinstance(x, list))
        own = (
            x for each in storage.counts.tallies.values() if isinstance(each, list) for x in each
        )
        variables = (*storage.counts.counters.values(), *vectors, *own, storage.rate, storage.table)
        return [(id(x.value), x.value._version) for x in variables if x is not None]
