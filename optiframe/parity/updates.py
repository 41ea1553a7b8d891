"""What an optimizer makes of a given gradient. Vectors are in the order of the first network's."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from optiframe.backend.running import Running
from optiframe.compare.sides import Side
from optiframe.compare.views import View
from optiframe.errors import listed
from optiframe.optimizer import Optimizer
from optiframe.parity.network import Network
from optiframe.schedules import UNITS
from optiframe.spec import Spec

PER_STEP = dict.fromkeys(UNITS[1:], 1)


class Update(NamedTuple):
    weights: np.ndarray
    """After it, in the dtype of those before it."""
    change: np.ndarray
    rounding: float
    """Of the weights from which the change was measured."""


class Updater(Protocol):
    def step(self, weights: np.ndarray, gradient: np.ndarray) -> Update: ...


class OnNetwork:
    """A spec, run by the network's own framework on its own parameters."""

    def __init__(self, spec: Spec, network: Network) -> None:
        self._network, self._optimizer = network, Optimizer(spec, network.driver.params)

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
    """As the person's optimizer knows the parameters."""
    view = View.of(network.model)
    if view.sizes != network.view.sizes:
        known = {info.name for info in network.view.infos}
        others = [x.name for x in network.driver.plan.infos if x.name not in known]
        raise ValueError(
            f"optimizers: it is not known which part of this tree they train, since it holds "
            f"{listed(others)}. Pass the parameters alone, or flax's params and batch_stats."
        )
    return dataclasses.replace(view, order=network.view.order)
