"""What the solvers need of JAX: second derivatives, and optax's `value_fn` as their problem."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optiframe.backend.driver import Arrays
from optiframe.backend.problem import StoredProblem
from optiframe.base.ops import Array
from optiframe.solvers.base import Number, Vector
from optiframe.state import life
from optiframe.state.storage import ArrayStorage
from optiframe_jax.step import executor
from optiframe_jax.step.alarms import armed, skip_alarm, tied_to_one


def hessian_products(
    function: Callable[[list[Array]], Array], params: list[Array]
) -> Callable[[Arrays], Arrays]:
    """A function that multiplies vectors by the Hessian of `function`'s sum. None stands for 0."""
    _, linear = jax.linearize(jax.grad(lambda arrays: jnp.sum(function(arrays))), params)

    def product(vectors: Arrays) -> Arrays:
        pairs = zip(vectors, params, strict=True)
        return list(
            linear([jnp.zeros_like(p) if v is None else v.astype(p.dtype) for v, p in pairs])
        )

    return product


class ValueProblem(StoredProblem):
    """A solver's problem. `grads` and any `value` are its first evaluation. All may be traced."""

    caller = "optax's update"
    storage: ArrayStorage

    def __init__(
        self,
        storage: ArrayStorage,
        as_model: Callable[..., Any],
        grads: Arrays,
        extra: Mapping[str, Any],
    ) -> None:
        super().__init__(storage)
        self._as_model, self._grads, self._extra = as_model, grads, extra
        self._at: Sequence[Array] = storage.read_params()
        self._is_at_start, self._has_stepped = True, False

    def _value(self, leaves: Sequence[Array]) -> Array:
        """As in optax, the function gets those further arguments of `update` that it names."""
        function: Callable[..., Array] | None = self._extra.get("value_fn")
        if function is None:
            raise life.needs_minimize(self.plan)
        named = list(inspect.signature(function).parameters)[1:]
        keywords = {name: self._extra[name] for name in named if name in self._extra}
        pairs = zip(leaves, self.storage.read_params(), strict=True)
        params = self._as_model(x.astype(like.dtype) for x, like in pairs)
        return jnp.sum(function(params, **keywords))

    def go(self, x: Vector | None) -> None:
        """Move the point of evaluation. `value_fn` takes the weights, so the model's own stay."""
        params, self._is_at_start = self.storage.read_params(), x is None and not self._has_stepped
        parts = {} if x is None else self.space.parts(x)
        self._at = [parts.get(index, old) for index, old in enumerate(params)]

    def traced(self, x: Array) -> Number:
        return self.xp.real(jnp.sum(x))

    def evaluate(self) -> Any:
        is_given = self._is_at_start and self._extra.get("value") is not None
        return self._extra["value"] if is_given else self._value(self._at)

    def differentiate(self) -> tuple[Any, Arrays]:
        if self._is_at_start:
            return self.evaluate(), self._grads
        loss, grads = jax.value_and_grad(self._value)(list(self._at))
        return loss, [
            None if given is None else g for g, given in zip(grads, self._grads, strict=True)
        ]

    def _stepped(self, grads: Arrays) -> Any:
        storage = self.storage
        written = storage.traced_settings()
        assert written
        return executor.step(self.plan, storage.read_params(), grads, storage.state, written)

    def apply(self, grads: Arrays) -> None:
        new, self._has_stepped = self._stepped(grads), True
        self.storage.state = new.state
        zero = armed(skip_alarm(self.plan, new.skipped, grads))
        self.storage.replace_params(tied_to_one(new.params, zero))

    def preview(self, gradient: Vector, counters: dict[str, Number]) -> Vector:
        before = self.storage.state
        self.storage.write_counters(counters)
        after, self.storage.state = self._stepped(self.as_gradients(gradient)), before
        return self.space.joined(after.params)
