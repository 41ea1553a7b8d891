"""The functions of one member that a runner maps over an ensemble, differentiates or compiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from optiframe.approximators import masks, nesting
from optiframe.approximators.losses import CustomLoss, NamedLoss, Shape
from optiframe.base.ops import Array
from optiframe.base.trees import mapped
from optiframe.networks.runner import Batch, Called, Keywords, Math, leaves


@dataclasses.dataclass(frozen=True)
class Forward:
    """A task that returns the network's outputs in evaluation mode."""

    call: Callable[..., Called]
    paths: tuple[nesting.Path, ...]
    """Where each of a batch's inputs belongs among the network's arguments."""
    options: Keywords

    def __call__(self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch) -> Any:
        return self.called(params, buffers, batch, False).outputs

    def called(
        self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch, training: bool
    ) -> Called:
        nested = Batch(nesting.arguments(self.paths, batch.inputs), *batch[1:])
        outputs, changed, penalty = self.call(params, buffers, nested, training, self.options)
        return Called(_batched(outputs, batch), changed, penalty)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A task that returns the loss and the network's new buffers."""

    forward: Forward
    math: Math
    loss: NamedLoss | CustomLoss
    training: bool

    def __call__(
        self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch
    ) -> tuple[Array, list[Array]]:
        outputs, buffers, penalty = self.forward.called(params, buffers, batch, self.training)
        loss = self.loss_of(outputs, batch)
        return (loss if penalty is None else loss + self.math.cast_like(penalty, loss)), buffers

    def loss_of(self, outputs: Any, batch: Batch) -> Array:
        if masks.is_by_step(batch.weights):
            # A weight of 0 would not do: the loss's slope in a masked step may be inf or NaN.
            outputs = mapped(lambda x: masks.zeroed(self.math.where, x, batch.weights[0]), outputs)
        return self.loss(self.math, outputs, batch.targets, batch.weights)


class Rehearsal:
    """Tries the network and the loss on a few rows, and notes the outputs' shapes."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.shapes: list[Shape] = []

    def __call__(self, params: Sequence[Array], buffers: Sequence[Array], batch: Batch) -> None:
        objective = self._objective
        try:
            outputs = objective.forward(params, buffers, batch)
        except Exception as error:
            raise refusal(objective.forward.paths, batch.inputs, error) from error
        self.shapes = [tuple(output.shape) for output in leaves(outputs)]
        objective.loss.check_shapes(self.shapes, [tuple(target.shape) for target in batch.targets])
        if masks.is_by_step(batch.weights):
            masks.check_outputs(self.shapes, tuple(batch.weights[0].shape))
        if isinstance(objective.loss, CustomLoss):
            objective.loss_of(outputs, batch)


def refusal(paths: Sequence[nesting.Path], inputs: Sequence[Array], error: Exception) -> ValueError:
    samples = []
    for path, x in zip(paths, inputs, strict=True):
        place = f" in {nesting.name(path)}" if len(path) > 1 else ""
        samples.append(f"{tuple(x.shape[1:])} of {x.dtype}{place}")
    reason = f"it needs the key {error}" if isinstance(error, KeyError) else error
    return ValueError(f"the network fails on samples shaped {' and '.join(samples)}: {reason}")


def _batched(outputs: Any, batch: Batch) -> Any:
    """Give a batch of one its axis back, if the network has squeezed it away."""
    if batch.inputs[0].shape[0] != 1:
        return mapped(lambda x: x, outputs)
    return mapped(lambda x: x if tuple(x.shape[:1]) == (1,) else x[None], outputs)
