"""The functions of one member that a runner maps over an ensemble, differentiates or compiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from optiframe.approximators.losses import CustomLoss, NamedLoss, Shape
from optiframe.base.ops import Array
from optiframe.base.trees import mapped
from optiframe.networks.runner import Batch, Called, Keywords, Math, leaves


@dataclasses.dataclass(frozen=True)
class Forward:
    """A task that returns the network's outputs in evaluation mode."""

    call: Callable[..., Called]
    options: Keywords

    def __call__(self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch) -> Any:
        return _batched(self.call(params, buffers, batch, False, self.options).outputs, batch)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A task that returns the loss and the network's new buffers."""

    call: Callable[..., Called]
    options: Keywords
    math: Math
    loss: NamedLoss | CustomLoss
    training: bool

    def __call__(
        self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch
    ) -> tuple[Array, list[Array]]:
        outputs, buffers, penalty = self.call(params, buffers, batch, self.training, self.options)
        loss = self.loss(self.math, _batched(outputs, batch), batch.targets, batch.weights)
        return (loss if penalty is None else loss + self.math.cast_like(penalty, loss)), buffers


class Rehearsal:
    """Tries the network and the loss on a few rows, and notes the outputs' shapes."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.shapes: list[Shape] = []

    def __call__(self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch) -> None:
        objective = self._objective
        try:
            outputs = objective.call(params, buffers, batch, False, objective.options).outputs
        except Exception as error:
            raise refusal(batch.inputs, error) from error
        self.shapes = [tuple(output.shape) for output in leaves(outputs)]
        loss = objective.loss
        loss.check_shapes(self.shapes, [tuple(target.shape) for target in batch.targets])
        if isinstance(loss, CustomLoss):
            loss(objective.math, _batched(outputs, batch), batch.targets, batch.weights)


def refusal(inputs: Sequence[Array], error: Exception) -> ValueError:
    samples = " and ".join(f"{tuple(x.shape[1:])} of {x.dtype}" for x in inputs)
    return ValueError(f"the network fails on samples shaped {samples}: {error}")


def _batched(outputs: Any, batch: Batch) -> Any:
    """Give a batch of one its axis back, if the network has squeezed it away."""
    if batch.inputs[0].shape[0] != 1:
        return mapped(lambda x: x, outputs)
    return mapped(lambda x: x if tuple(x.shape[:1]) == (1,) else x[None], outputs)
