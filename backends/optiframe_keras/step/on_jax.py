"""One step for Keras 3 on JAX, through the JAX backend's executor."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax

from optiframe.base import interrupts
from optiframe.base.ops import Array
from optiframe.plan.plan import IN_A_ROW
from optiframe.state.constraints import in_chain
from optiframe.state.storage import State
from optiframe.state.table import read_table
from optiframe_jax.step import alarms, executor
from optiframe_keras.state.storage import KerasStorage
from optiframe_keras.state.variables import Counts, read, unless_averaged, with_refusal


class JaxStepper:
    def __init__(self, storage: KerasStorage) -> None:
        self._storage = storage
        self.constraints = in_chain(storage.plan, storage.constraints())
        # jit remembers a function's traces, so a new plan needs a new function.
        self._compiled = functools.lru_cache(1)(lambda _: jax.jit(functools.partial(self._step)))

    def is_tracing(self) -> bool:
        """In a loss scale's `cond`, only what has been assigned may be traced."""
        variables = (self._storage.rate, self._storage.counts.counters[IN_A_ROW])
        return any(isinstance(read(x), jax.core.Tracer) for x in variables)

    @staticmethod
    def is_on_replica() -> bool:
        return False

    def watch_when_run(self) -> None:
        """Only warn, since Keras donates the weights to its step and an error would lose them."""
        storage = self._storage
        counters = {name: read(x) for name, x in storage.counts.counters.items()}
        warn = functools.partial(storage.watch.look, raises=False)
        zero = alarms.armed(alarms.run_alarm(storage.watch, counters)._replace(report=warn))
        storage.counts.counters[IN_A_ROW].assign(alarms.tied(counters[IN_A_ROW], zero))

    def _step(self, params: Any, slots: Any, counts: Counts, settings: Any, grads: Any) -> Any:
        plan, xp = self._storage.plan, self._storage.xp
        state = State(slots, *counts.read(xp, plan, read=lambda x: x))
        written = read_table(xp, plan, *settings)
        active = unless_averaged(xp, plan, state.counters, True)
        new = executor.step(plan, params, grads, state, written, active, self.constraints)
        counters = with_refusal(xp, plan, new.state.counters)
        counted = self._storage.counts.writes(xp, counters, new.state.tallies)
        values = {id(variable): x.astype(variable.dtype) for variable, x in counted}
        counts = _mapped(lambda variable: values[id(variable)], self._storage.counts)
        return (new.params, new.state.slots, counts), new.skipped

    def apply(self, grads: Sequence[Array]) -> None:
        storage = self._storage
        variables = (storage.params, storage.slots, storage.counts)
        grads = [g.todense() if hasattr(g, "todense") else getattr(g, "value", g) for g in grads]
        settings = (read(storage.table), read(storage.rate))
        step, old = self._compiled(storage.plan), _mapped(read, variables)
        with jax.disable_jit(False) if storage.observers else contextlib.nullcontext():
            values, skipped = step(*old, settings, grads)
        interrupts.completed(lambda: _mapped(lambda old, new: old.assign(new), variables, values))
        alarms.report_skip(storage.plan, skipped, grads, old[1])


def _mapped(function: Any, *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=lambda x: hasattr(x, "assign"))
