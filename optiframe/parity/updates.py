"""The updates that an optimizer makes from given gradients, and the first network's run.

Vectors are in the order of the first network's parameters.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from optiframe.backend.comparing import Running
from optiframe.compare.sides import Side
from optiframe.compare.views import View
from optiframe.errors import listed
from optiframe.optimizer import Optimizer
from optiframe.parity import values
from optiframe.parity.network import Evaluation, Network
from optiframe.parity.report import Cause, Place
from optiframe.schedules import UNITS
from optiframe.spec import Spec
from optiframe.state import buffers

PER_STEP = dict.fromkeys(UNITS[1:], 1)
_SIZES = (1e-3, 1.0, 1e3)
"""Constraints are tried on weights of these sizes, to meet limits that a run reaches late."""


class Update(NamedTuple):
    weights: np.ndarray
    """The weights after the update, in the dtype that they had before it."""
    change: np.ndarray
    rounding: float
    """The machine epsilon of the weights from which the change was measured."""


class Updater(Protocol):
    def step(self, weights: np.ndarray, gradient: np.ndarray) -> Update: ...


class OnNetwork:
    """A spec, run by the network's own framework on its own parameters."""

    def __init__(self, spec: Spec, network: Network) -> None:
        self._network = network
        self._optimizer = Optimizer(buffers.not_asked_for(spec), network.driver.params)

    def step(self, weights: np.ndarray, gradient: np.ndarray) -> Update:
        network, view, storage = self._network, self._network.view, self._optimizer.driver.storage
        storage.write_params(network.with_trained(storage.read_params(), view.split(weights)))
        pairs = zip(view.infos, view.split(gradient), strict=True)
        grads = [None if info.name in view.untrained else x for info, x in pairs]
        self._optimizer.step(network.with_trained([None] * len(storage.plan.infos), grads))
        self._optimizer.advance(**PER_STEP)
        after = network.vector(storage.read_params())
        return Update(after, after.astype(float) - weights, float(np.finfo(weights.dtype).eps))


class OnStandIns:
    """A copy of any optimizer, on float64 weights of its own."""

    def __init__(self, running: Running, view: View) -> None:
        self.running, self._view = running, view

    def step(self, weights: np.ndarray, gradient: np.ndarray) -> Update:
        running, view = self.running, self._view
        before = view.join(running.weights()).astype(float)
        running.step(view.split(gradient.astype(float)))
        if running.advance:
            running.advance(**PER_STEP)
        after = view.join(running.weights()).astype(float)
        return Update(after.astype(weights.dtype), after - before, running.rounding)


@contextlib.contextmanager
def on_stand_ins(optimizer: Any, view: View, start: np.ndarray) -> Iterator[OnStandIns]:
    side = Side.of(optimizer, "optimizers")
    own = side.view(view)
    with side.running(own, start.astype(float)) as running:
        yield OnStandIns(running, own)


def view_for_optimizer(network: Network) -> View:
    """The view of the parameters as the user's optimizer knows them."""
    view = View.of(network.model)
    if view.sizes != network.view.sizes:
        known = {info.name for info in network.view.infos}
        others = [x.name for x in network.driver.plan.infos if x.name not in known]
        raise ValueError(
            f"optimizers: it is not known which part of this tree they train, since it holds "
            f"{listed(others)}. Pass the parameters alone, or flax's params and batch_stats."
        )
    return dataclasses.replace(view, order=network.view.order)


class Step(NamedTuple):
    evaluation: Evaluation
    watched: Callable[[], Evaluation]
    """Gives the evaluation with its layers' calls."""
    update: Update


@dataclasses.dataclass(frozen=True)
class Original:
    """The first network's run, live or recorded, which the ports have to repeat."""

    view: View
    state: Mapping[str, Any]
    """Its weights, statistics and buffers at the start, as a checkpoint has them."""
    steps: Iterator[Step]


def original_run(network: Network, updater: Updater, batch: Sequence[Any], steps: int) -> Original:
    """A live network's run. Each step is made when it is asked for, so only one is in memory."""

    def run(weights: np.ndarray) -> Iterator[Step]:
        for number in range(1, steps + 1):
            plain = network.evaluate(weights, batch)
            if not (np.isfinite(plain.loss).all() and np.isfinite(plain.gradient).all()):
                raise ValueError(f"the first network diverged in step {number}")
            update = updater.step(weights, plain.gradient)
            yield Step(plain, lambda plain=plain: network.watched(plain), update)  # type: ignore[misc]
            weights = update.weights

    return Original(network.view, network.state, run(network.weights()))


def constraint_effects(network: Network) -> np.ndarray | None:
    """What the constraints, such as Keras's `kernel_constraint`, make of `_probes`; or None.

    They belong to the update, but a copy of the user's optimizer steps on weights that have none.
    """
    if not network.constraints:
        return None
    return np.stack([network.constrained(row) for row in _probes(network.view)])


def compare_constraints(
    view: View, found: Sequence[np.ndarray | None], labels: Sequence[str], limit: float
) -> Place | None:
    """The first parameter on which the two networks' `constraint_effects` differ."""
    if all(x is None for x in found):
        return None
    free = _probes(view)
    first, port = (free if x is None else x for x in found)
    for rows in zip(first, port, strict=True):
        for info, a, b in zip(view.infos, *map(view.split, rows), strict=True):
            if info.name not in view.untrained and (gap := values.gap(a, b)) > limit:
                text = f"The weights part as soon as {info.name} reaches a limit."
                difference = f"{labels[0]} and {labels[1]} do not limit {info.name} alike"
                fix = "Give the port the same constraint, or take it off both for the check."
                return Place(
                    info.name, text, (Cause("constraint", None, None, difference, fix),), gap
                )
    return None


def _probes(view: View) -> np.ndarray:
    """Fixed weights, in a row for each size. Recordings depend on them, so they cannot change."""
    return np.outer(_SIZES, np.sin(np.arange(1.0, sum(view.sizes) + 1)))
