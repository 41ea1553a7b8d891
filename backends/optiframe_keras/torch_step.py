"""One step for Keras 3 on torch: the torch backend's engine, working in the variables' memory."""

from collections.abc import Sequence
from typing import Any

import torch

from optiframe.ops import Array
from optiframe_keras.state import State
from optiframe_torch import groups
from optiframe_torch.engine import Engine


class TorchStepper:
    def __init__(self, state: State) -> None:
        self._state = state
        self._engine = Engine(state.spec, state.plan.infos, None)
        self._group = groups.defaults(state.spec)
        self._entries: list[dict[str, Any]] = [{} for _ in state.params]
        self._has_copies = bool(state.plan.copies())

    @torch.no_grad()
    def apply(self, grads: Sequence[Array]) -> None:
        state = self._state
        if self._has_copies:
            state.fill_copies_if_unstarted()
        params = [variable.value for variable in state.params]
        grads = [
            g if g is None or torch.is_tensor(g) else torch.as_tensor(getattr(g, "value", g)).to(p)
            for g, p in zip(grads, params, strict=True)
        ]
        lent = []
        for entry, slots in zip(self._entries, state.slots, strict=True):
            variables = slots | state.counters if entry is self._entries[0] else slots
            for name, variable in variables.items():
                value = variable.value.detach()
                # The engine wants `seen` as a number, and on the CPU the counters too.
                as_number = name == "seen" or (name in state.counters and value.is_cpu)
                entry[name] = value.item() if as_number else value
                lent.append((entry, name, value))
        group = self._group | {"params": params, "lr": state.rate.value.item()}
        try:
            self._engine.step([group], dict(zip(params, self._entries, strict=True)), grads)
        finally:
            for entry, name, value in lent:
                if not torch.is_tensor(entry[name]):
                    value.fill_(entry[name])
                elif entry[name] is not value:
                    value.copy_(entry[name])
