"""Trains the parity task's network with one backend."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.optimizer import Optimizer
from optiframe.params.infer import words
from optiframe.parity import rounding, task
from optiframe.solvers.natural_gradient import NaturalGradient
from optiframe.spec import Spec
from optiframe.state import averaging

Network = Callable[[task.Weights, str], contextlib.AbstractContextManager[Any]]
PER_STEP = {"timesteps": task.BATCH, "episodes": 1, "tokens": task.BATCH, "epochs": 1}


class Step(NamedTuple):
    loss: float
    moved: np.ndarray
    """From the start: a row for the weights, and one for their average if there is one."""

    def distance(self, other: "Step") -> float:
        return float(np.linalg.norm(self.moved - other.moved, axis=1).max())

    @property
    def travelled(self) -> float:
        return float(np.linalg.norm(self.moved[0]))


def train(network: Network, spec: Spec, steps: int, dtype: str) -> Iterator[Step]:
    with network(task.initial_weights(0), dtype) as (params, loss_fn):
        optimizer = Optimizer(spec, params)
        start = _flat(_weights(optimizer, optimizer.driver.storage.read_params()))
        for x, y in task.batches(steps, 0):
            divergence = _divergence(optimizer, loss_fn, x, dtype)
            loss = optimizer.minimize(loss_fn, x.astype(dtype), y.astype(dtype), **divergence)
            optimizer.advance(**PER_STEP)
            storage = optimizer.driver.storage
            ends = [storage.read_params()]
            ends += [averaging.copies(storage)] if storage.plan.has_average else []
            yield Step(float(loss), np.array([_flat(_weights(optimizer, x)) for x in ends]) - start)


@contextlib.contextmanager
def rounding_otherwise(
    weights: task.Weights, dtype: str
) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """The reference's network in `dtype`, with its weights and gradients off by a rounding."""
    random = np.random.default_rng(0)

    def jittered(arrays: task.Weights) -> task.Weights:
        return {k: rounding.jittered(x, dtype, random).astype(dtype) for k, x in arrays.items()}

    def loss_fn(params: task.Weights, x: np.ndarray, y: np.ndarray) -> tuple[float, Any]:
        loss, grads = task.loss_and_gradients(jittered(params), x, y)
        return loss, jittered(grads)

    yield {name: x.astype(dtype) for name, x in weights.items()}, loss_fn


def _divergence(
    optimizer: Optimizer, loss_fn: Callable[..., Any], x: np.ndarray, dtype: str
) -> dict[str, Any]:
    """The cross-entropy with the present predictions is their KL divergence and a constant."""
    if not isinstance(optimizer.spec.rule, NaturalGradient):
        return {}
    weights = _weights(optimizer, optimizer.driver.storage.read_params())
    predicted = task.predictions(weights, x).astype(dtype)
    return {"divergence": lambda params, x, _: loss_fn(params, x, predicted)}


def _weights(optimizer: Optimizer, arrays: list[Any]) -> task.Weights:
    """Under the task's names and layouts, whatever the framework calls and stores them."""
    storage, weights = optimizer.driver.storage, {}
    for info, array in zip(storage.plan.infos, arrays, strict=True):
        layer, leaf = words.parts(info.name)[-2:]
        leaf = "bias" if leaf in ("bias", "beta") else "scale" if layer == "norm" else "kernel"
        weights[f"{layer}/{leaf}"] = info.to_canonical(NUMPY, storage.to_numpy(array)).T
    return weights


def _flat(weights: task.Weights) -> np.ndarray:
    return np.concatenate([weights[name].ravel() for name in sorted(weights)], dtype=np.float64)
