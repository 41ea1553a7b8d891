"""One step for Keras 3 on JAX, through the JAX backend's pure functions."""

from collections.abc import Sequence
from typing import Any

import jax

from optiframe.chain import progress
from optiframe.ops import Array
from optiframe_jax import pure
from optiframe_jax.ops import raise_if
from optiframe_keras.state import State


class JaxStepper:
    def __init__(self, state: State) -> None:
        self._state = state
        self._compiled = jax.jit(self._step)

    def _step(self, params: list[Array], grads: list[Array], held: pure.OptiframeState) -> Any:
        store, held, skipped = pure.step(self._state.plan, params, grads, held)
        return store.params, store.slots, held.counters, skipped

    def apply(self, grads: Sequence[Array]) -> None:
        state, plan = self._state, self._state.plan
        slots = {info.name: _values(own) for info, own in zip(plan.infos, state.slots, strict=True)}
        held = pure.OptiframeState(_values(state.counters), slots, state.rate.value)
        grads = [g.todense() if hasattr(g, "todense") else getattr(g, "value", g) for g in grads]
        *results, skipped = self._compiled([param.value for param in state.params], grads, held)
        variables = jax.tree.leaves(
            [state.params, state.slots, state.counters], is_leaf=lambda x: hasattr(x, "assign")
        )
        for variable, value in zip(variables, jax.tree.leaves(results), strict=True):
            variable.assign(value)
        if plan.spec.on_nonfinite == "raise":
            raise_if(skipped)
        elif not isinstance(skipped, jax.core.Tracer) and skipped:
            progress.report_skip(plan, int(results[2]["skipped"]))


def _values(variables: dict[str, Any]) -> dict[str, Array]:
    return {name: variable.value for name, variable in variables.items()}
