"""The check on the built-in network: each backend against the NumPy reference."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe import backend as registry
from optiframe.base.ops import NUMPY
from optiframe.errors import not_installed
from optiframe.optimizer import Optimizer
from optiframe.params.infer import words
from optiframe.parity import allowances, task
from optiframe.parity.report import Report
from optiframe.plan import checks
from optiframe.solvers.natural_gradient import NaturalGradient
from optiframe.spec import Spec
from optiframe.state import averaging, buffers

Network = Callable[[task.Weights, str], contextlib.AbstractContextManager[Any]]
_PER_STEP = {"timesteps": task.BATCH, "episodes": 1, "tokens": task.BATCH, "epochs": 1}


class _Step(NamedTuple):
    loss: float
    moved: np.ndarray
    """The change since the start: a row for the weights, and one for their average, if any."""

    def distance(self, other: "_Step") -> float:
        return float(np.linalg.norm(self.moved - other.moved, axis=1).max())

    @property
    def travelled(self) -> float:
        return float(np.linalg.norm(self.moved[0]))


def _train(network: Network, spec: Spec, steps: int, dtype: str) -> Iterator[_Step]:
    with network(task.initial_weights(0), dtype) as (params, loss_fn):
        optimizer = Optimizer(buffers.not_asked_for(spec), params)
        start = _flat(_weights(optimizer, optimizer.driver.storage.read_params()))
        for x, y in task.batches(steps, 0):
            divergence = _divergence(optimizer, loss_fn, x, dtype)
            loss = optimizer.minimize(loss_fn, x.astype(dtype), y.astype(dtype), **divergence)
            optimizer.advance(**_PER_STEP)
            storage = optimizer.driver.storage
            ends = [storage.read_params()]
            if storage.plan.has_average:
                ends.append(averaging.copies(storage))
            yield _Step(
                float(loss), np.array([_flat(_weights(optimizer, x)) for x in ends]) - start
            )


@contextlib.contextmanager
def _jittered_network(
    weights: task.Weights, dtype: str
) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """The reference's network in `dtype`, with its weights and gradients off by a rounding."""
    random = np.random.default_rng(0)

    def jittered(arrays: task.Weights) -> task.Weights:
        return {k: allowances.jittered(x, dtype, random).astype(dtype) for k, x in arrays.items()}

    def loss_fn(params: task.Weights, x: np.ndarray, y: np.ndarray) -> tuple[float, Any]:
        loss, grads = task.loss_and_gradients(jittered(params), x, y)
        return loss, jittered(grads)

    yield {name: x.astype(dtype) for name, x in weights.items()}, loss_fn


def _divergence(
    optimizer: Optimizer, loss_fn: Callable[..., Any], x: np.ndarray, dtype: str
) -> dict[str, Any]:
    """The `divergence` that a natural gradient needs, as keywords for `minimize`.

    The cross-entropy with the present predictions is their KL divergence plus a constant.
    """
    if not isinstance(optimizer.spec.rule, NaturalGradient):
        return {}
    weights = _weights(optimizer, optimizer.driver.storage.read_params())
    predicted = task.predictions(weights, x).astype(dtype)
    return {"divergence": lambda params, x, _: loss_fn(params, x, predicted)}


def _weights(optimizer: Optimizer, arrays: list[Any]) -> task.Weights:
    """The arrays under the task's names and layouts, however the framework stores them."""
    storage, weights = optimizer.driver.storage, {}
    for info, array in zip(storage.plan.infos, arrays, strict=True):
        layer, leaf = words.parts(info.name)[-2:]
        leaf = "bias" if leaf in ("bias", "beta") else "scale" if layer == "norm" else "kernel"
        weights[f"{layer}/{leaf}"] = info.to_canonical(NUMPY, storage.to_numpy(array)).T
    return weights


def _flat(weights: task.Weights) -> np.ndarray:
    return np.concatenate([weights[name].ravel() for name in sorted(weights)], dtype=np.float64)


def measure(
    spec: Spec, backends: Sequence[str] | None, steps: int, dtype: str, tolerance: float | None
) -> Report:
    names = [backends] if isinstance(backends, str) else backends or registry.installed()
    if not names:
        raise not_installed("torch, TensorFlow or JAX", "all")
    networks = {name: registry.load(name).parity_network for name in names}
    spec = checks.for_stand_ins(spec, list(task.initial_weights(0)))
    spec, notes = allowances.past_warmup(spec, steps, _PER_STEP)
    if tolerance is None:
        reference, gap = _while_steady(spec, steps, dtype)
        tolerance, said = allowances.widened(allowances.TOLERANCES[dtype], gap)
        if len(reference) < steps:
            notes.append(
                f"It ends after step {len(reference)}: in the next, rounding alone moves the "
                f"reference by more than {allowances.MOST:g}."
            )
        notes += said
    else:
        reference = list(_train(task.network, spec, steps, "float64"))
    if not 0 < (travelled := reference[-1].travelled) < math.inf:
        outcome = "did not move" if travelled == 0 else "diverged"
        raise ValueError(f"the weights {outcome} in {steps} steps, so there is nothing to compare")
    losses, gaps = {"numpy": [step.loss for step in reference]}, {}
    for name, network in networks.items():
        run = list(_train(network, spec, len(reference), dtype))
        losses[name] = [step.loss for step in run]
        gaps[name] = [
            step.distance(theirs) / travelled for step, theirs in zip(run, reference, strict=True)
        ]
    differences = {name: x[-1] for name, x in gaps.items()}
    return Report(dtype, tolerance, losses, differences, gaps, tuple(notes))


def _while_steady(spec: Spec, steps: int, dtype: str) -> tuple[list[_Step], float]:
    """The reference's steps until rounding alone moves it too far, and that last gap."""
    runs = (
        _train(task.network, spec, steps, "float64"),
        _train(_jittered_network, spec, steps, dtype),
    )
    kept: list[_Step] = []
    gap = 0.0
    for exact, jittered in zip(*runs, strict=True):
        now = (distance := jittered.distance(exact)) and distance / (exact.travelled or math.nan)
        if not now <= allowances.MOST and gap <= allowances.MOST and kept and kept[-1].travelled:
            break
        kept.append(exact)
        gap = now
    return kept, gap
