"""The run of the first network, which the ports have to repeat. It is live or recorded."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.compare.views import View
from optiframe.parity.network import Evaluation, Network
from optiframe.parity.updates import Update, Updater


class Step(NamedTuple):
    evaluation: Evaluation
    watched: Callable[[], Evaluation]
    """Gives the evaluation with its layers' calls."""
    update: Update


@dataclasses.dataclass(frozen=True)
class Original:
    backend: str
    view: View
    state: Mapping[str, Any]
    """Its weights, statistics and buffers at the start, as a checkpoint has them."""
    steps: Iterator[Step]


def trained(network: Network, updater: Updater, batch: Sequence[Any], steps: int) -> Original:
    """Each step is made when it is asked for, so that only one is in memory."""

    def run(weights: np.ndarray) -> Iterator[Step]:
        for number in range(1, steps + 1):
            plain = network.evaluate(weights, batch)
            if not (np.isfinite(plain.loss).all() and np.isfinite(plain.gradient).all()):
                raise ValueError(f"the first network diverged in step {number}")
            update = updater.step(weights, plain.gradient)
            yield Step(plain, lambda plain=plain: network.watched(plain), update)  # type: ignore[misc]
            weights = update.weights

    return Original(network.backend, network.view, network.state, run(network.weights()))
