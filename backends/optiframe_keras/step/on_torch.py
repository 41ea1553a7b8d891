"""One step for Keras 3 on torch: the torch backend's executor, working in the variables' memory."""

from collections.abc import Sequence
from typing import Any

import torch

from optiframe.base.ops import NUMPY, Array, to_numpy
from optiframe.chain.tallies import Table
from optiframe_keras.step.storage import KerasStorage
from optiframe_keras.step.variables import read
from optiframe_torch.step import threads
from optiframe_torch.step.executor import TorchExecutor


class TorchStepper:
    def __init__(self, storage: KerasStorage) -> None:
        self._storage, self._executor, self._lock = (
            storage,
            TorchExecutor(None),
            threads.step_lock(),
        )
        self._params: list[Any] = []

    @torch.no_grad()
    def apply(self, grads: Sequence[Array]) -> None:
        storage, plan = self._storage, self._storage.plan
        params = [variable.value for variable in storage.params]
        grads = [
            g if g is None or torch.is_tensor(g) else torch.as_tensor(getattr(g, "value", g)).to(p)
            for g, p in zip(grads, params, strict=True)
        ]
        with self._lock:
            if list(map(id, params)) != list(map(id, self._params)):
                self._params = params  # The executor keeps its route for as long as this list.
            lent = [{name: x.value for name, x in slots.items()} for slots in storage.slots]
            entries = [dict(slots) for slots in lent]
            arrays, columns = storage.counts.read(NUMPY, plan, read=lambda x: to_numpy(read(x)))
            counters, tallies = {name: x.item() for name, x in arrays.items()}, Table(columns)
            given = (self._params, grads, entries, tallies, counters, storage.read_rates())
            try:
                self._executor.run(NUMPY, plan, *given)
            finally:
                for variable, value in storage.counts.writes(
                    NUMPY, plan, counters, tallies.columns()
                ):
                    variable.value.copy_(torch.tensor(value, dtype=variable.value.dtype))
                for slots, entry in zip(lent, entries, strict=True):
                    for name in (name for name in slots if entry[name] is not slots[name]):
                        slots[name].copy_(entry[name])
