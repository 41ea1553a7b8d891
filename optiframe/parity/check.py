"""Runs the parity task on each backend and compares it with the NumPy reference."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe import backend as registry
from optiframe.base.ops import NUMPY
from optiframe.errors import not_installed
from optiframe.optimizer import Optimizer
from optiframe.parity import task
from optiframe.spec import Spec, SpecLike

TOLERANCES = {"float64": 1e-8, "float32": 1e-3}


@dataclasses.dataclass(frozen=True)
class Report:
    """`differences` are distances from the reference's weights, over the distance it travelled."""

    dtype: str
    tolerance: float
    losses: dict[str, list[float]]
    differences: dict[str, float]

    @property
    def passed(self) -> bool:
        return all(difference <= self.tolerance for difference in self.differences.values())

    def __str__(self) -> str:
        lines = [f"{'backend':<8} {'first loss':>14} {'last loss':>14}  difference"]
        for name, losses in self.losses.items():
            difference = (
                f"{self.differences[name]:.1e}" if name in self.differences else "reference"
            )
            lines.append(f"{name:<8} {losses[0]:14.10f} {losses[-1]:14.10f}  {difference}")
        worst = np.max(list(self.differences.values()))
        lines.append(
            f"{'OK' if self.passed else 'FAILED'}: largest difference {worst:.1e} after "
            f"{len(self.losses['numpy'])} steps in {self.dtype} (tolerance {self.tolerance:.0e})"
        )
        return "\n".join(lines)


class _Run(NamedTuple):
    losses: list[float]
    start: np.ndarray
    ends: list[np.ndarray]
    """The final weights, and their average if there is one."""


def check_parity(
    spec: SpecLike,
    *,
    backends: Sequence[str] | None = None,
    steps: int = 100,
    dtype: str = "float64",
    tolerance: float | None = None,
) -> Report:
    """Train a small network on each backend, by default on every installed one.

    Raise `AssertionError` if one ends further from the float64 reference than `tolerance` times
    the distance travelled (by default 1e-8 in float64 and 1e-3 in float32).
    """
    report = measure(spec, backends, steps, dtype, tolerance)
    if not report.passed:
        raise AssertionError(f"the backends disagree:\n{report}")
    return report


def measure(
    spec: SpecLike, backends: Sequence[str] | None, steps: int, dtype: str, tolerance: float | None
) -> Report:
    spec = Spec(spec)
    if dtype not in TOLERANCES:
        raise ValueError(f"dtype: got {dtype!r}, expected float64 or float32")
    if steps < 1 or not (tolerance is None or 0 <= tolerance < math.inf):
        raise ValueError(f"expected steps >= 1 and a tolerance >= 0, got {steps} and {tolerance}")
    names = [backends] if isinstance(backends, str) else backends or registry.installed()
    if not names:
        raise not_installed("torch, TensorFlow or JAX", "all")
    networks = {name: registry.load(name).parity_network for name in names}
    reference = _train(task.network, spec, steps, "float64")
    travelled = np.linalg.norm(reference.ends[0] - reference.start)
    if not 0 < travelled < math.inf:
        outcome = "did not move" if travelled == 0 else "diverged"
        raise ValueError(f"the weights {outcome} in {steps} steps, so there is nothing to compare")
    losses, differences = {"numpy": reference.losses}, {}
    for name, network in networks.items():
        run = _train(network, spec, steps, dtype)
        distances = np.linalg.norm(np.array(run.ends) - reference.ends, axis=1)
        losses[name], differences[name] = run.losses, float(distances.max() / travelled)
    return Report(dtype, TOLERANCES[dtype] if tolerance is None else tolerance, losses, differences)


def _train(network: Callable[..., Any], spec: Spec, steps: int, dtype: str) -> _Run:
    with network(task.initial_weights(0), dtype) as (params, loss_fn):
        optimizer = Optimizer(spec, params)
        start, losses = _flat_weights(optimizer), []
        for x, y in task.batches(steps, 0):
            losses.append(float(optimizer.minimize(loss_fn, x.astype(dtype), y.astype(dtype))))
            optimizer.advance(timesteps=len(x), episodes=1, tokens=len(x), epochs=1)
        ends = [_flat_weights(optimizer)]
        if optimizer.driver.plan.has_average:
            with optimizer.averaged():
                ends.append(_flat_weights(optimizer))
    return _Run(losses, start, ends)


def _flat_weights(optimizer: Optimizer) -> np.ndarray:
    """All weights in one order and layout, whatever the framework calls and stores them."""
    storage, pieces = optimizer.driver.storage, {}
    for info, array in zip(storage.plan.infos, storage.read_params(), strict=True):
        layer, leaf = info.name.replace(".", "/").split("/")[-2:]
        pieces[layer, leaf in ("bias", "beta")] = info.to_canonical(NUMPY, storage.to_numpy(array))
    return np.concatenate([pieces[key].ravel() for key in sorted(pieces)], dtype=np.float64)
