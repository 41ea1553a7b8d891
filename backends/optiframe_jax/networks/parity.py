"""The parity check's network in JAX."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optiframe.parity import task
from optiframe_jax.ops import precision


@contextlib.contextmanager
def network(weights: task.Weights, dtype: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    with precision(dtype):
        yield {name: jnp.asarray(x, dtype) for name, x in weights.items()}, _loss


@jax.jit
def _loss(w: Any, x: Any, y: Any) -> Any:
    hidden = x @ w["hidden/kernel"] + w["hidden/bias"]
    normal = jax.nn.standardize(hidden, epsilon=task.NORM_EPS)
    active = jnp.tanh(normal * w["norm/scale"] + w["norm/bias"])
    return optax.softmax_cross_entropy(active @ w["head/kernel"] + w["head/bias"], y).mean()
