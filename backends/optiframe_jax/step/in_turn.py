"""The executor for compact state on one CPU, which finishes a parameter before the next begins.

XLA's CPU backend fuses no loops with several results, and starts all independent work at once. It
would hold all decoded slots in float32 together, and it drops an `optimization_barrier`. A GPU has
such loops, and would have to wait for the host at each branch.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optiframe.base.ops import Array
from optiframe.plan.plan import Cohort, Plan
from optiframe.step.executor import ArrayExecutor, ScalarRows
from optiframe_jax import ops

_LEAST_ELEMENTS = 2**14
"""A smaller parameter weighs little, and a branch would slow its update."""


def is_needed(plan: Plan, params: list[Array]) -> bool:
    if all(cohort.precision == "float32" for cohort in plan.cohorts):
        return False
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in params)]
    is_alone = all(mesh.size < 2 for mesh in meshes)
    return is_alone and jax.default_backend() == "cpu" and ops.is_compiling()


class InTurnExecutor(ArrayExecutor):
    """Each update is in a branch that is always taken, on a flag that comes from the one before."""

    _last: Array = None

    def update_at(self, cohort: Cohort, index: int, rows: ScalarRows, position: int) -> None:
        (p, old), update = self.read(index), super().update_at
        if p.size < _LEAST_ELEMENTS or not self.plan.codes(index):
            update(cohort, index, rows, position)
            return

        def updated() -> Any:
            update(cohort, index, rows, position)
            return self.changes[index], *self.read(index)

        def unchanged() -> Any:
            return jnp.zeros_like(self.xp.widen(p)), p, old

        last = _first_element(self.grads[index]) if self._last is None else self._last
        self.changes[index], param, new = jax.lax.cond(last < last, unchanged, updated)
        self.write(index, param, new)
        name, code = next(iter(self.plan.codes(index).items()))
        self._last = _first_element(new[code.names(name)[-1]])


def _first_element(x: Array) -> Array:
    """As a real number, since XLA knows that no integer is less than itself."""
    return jnp.sum(x[(slice(1),) * x.ndim], dtype=jnp.float32)
