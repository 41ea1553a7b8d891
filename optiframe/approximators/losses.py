"""The named losses and the user's own, applied to targets and sample weights."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.approximators import masks
from optiframe.base.ops import Array
from optiframe.errors import suggestion
from optiframe.networks.runner import Math, leaves
from optiframe.networks.runner import cross_entropy as _cross_entropy  # Pickles use this name.

Shape = tuple[int, ...]


def _mse(_: Math, output: Array, target: Array) -> Array:
    return (output - target) ** 2


def _mae(_: Math, output: Array, target: Array) -> Array:
    return abs(output - target)


def _huber(math: Math, output: Array, target: Array) -> Array:
    error = abs(output - target)
    return math.where(error < 1, 0.5 * error**2, error - 0.5)


def _binary_cross_entropy(math: Math, logits: Array, target: Array) -> Array:
    return math.softplus(logits) - logits * target


NAMED = {
    "mse": _mse,
    "mae": _mae,
    "huber": _huber,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
}


def read_loss(loss: str | Callable[..., Array]) -> "NamedLoss | CustomLoss":
    if callable(loss):
        return CustomLoss(loss)
    if not isinstance(loss, str) or loss not in NAMED:
        raise ValueError(
            f"loss: got {loss!r}, expected a function or one of {', '.join(NAMED)}."
            + suggestion(loss, NAMED)
        )
    return NamedLoss(loss)


def _mean(math: Math, losses: Array, weights: Sequence[Array]) -> Array:
    """The mean over the elements of each sample or step, and then the weighted mean over those."""
    axes = tuple(range(len(losses.shape)))
    if not weights:
        return math.reduce("mean", losses, axes) if axes else losses
    weighted = len(weights[0].shape)
    if len(axes) > weighted:
        losses = math.reduce("mean", losses, axes[weighted:])
    if masks.is_by_step(weights):
        losses = masks.zeroed(math.where, losses, weights[0])
    return math.reduce("sum", losses * weights[0], axes[:weighted])


class NamedLoss:
    """Pairs each output with one target, and adds up their mean losses."""

    functions: tuple[Any, ...] = ()

    def __init__(self, name: str) -> None:
        self._name, self._function = name, NAMED[name]

    def __call__(
        self, math: Math, outputs: Any, targets: Sequence[Array], weights: Sequence[Array]
    ) -> Array:
        first, *rest = (
            _mean(math, self._function(math, output, target), weights)
            for output, target in zip(leaves(outputs), targets, strict=True)
        )
        return sum(rest, first)

    def check_shapes(self, outputs: Sequence[Shape], targets: Sequence[Shape]) -> None:
        if len(outputs) != len(targets):
            raise ValueError(
                f"{self._name} pairs each output with one target, but the network has "
                f"{len(outputs)} output(s) and n_fit_targets is {len(targets)}"
            )
        for number, (output, target) in enumerate(zip(outputs, targets, strict=True)):
            if self._name == "cross_entropy" and len(output) < 2:
                raise ValueError(f"cross_entropy needs an axis of classes in output {number}")
            labels = self._name == "cross_entropy" and target == output[:-1]
            if target != output and not labels:
                raise _mismatch(number, output, target)

    def prepare(
        self, outputs: Sequence[Shape], targets: Sequence[np.ndarray], dtype: np.dtype
    ) -> tuple[np.ndarray, ...]:
        """The targets as the loss takes them, once their values are checked."""
        prepared = []
        for number, (output, target) in enumerate(zip(outputs, targets, strict=True)):
            labels = target.ndim < len(output)
            if labels and np.any((target < 0) | (target >= output[-1]) | (target % 1 != 0)):
                raise ValueError(
                    f"target {number} must hold class labels from 0 to {output[-1] - 1}"
                )
            if "entropy" in self._name and not labels and np.any((target < 0) | (target > 1)):
                raise ValueError(f"target {number} must hold probabilities from 0 to 1")
            prepared.append(target.astype(np.int64 if labels else dtype, copy=False))
        return tuple(prepared)


class CustomLoss:
    """Calls `function(outputs, *targets)`, or as torch's and Keras's own losses are called."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self._function = function
        try:
            names = list(inspect.signature(getattr(function, "forward", function)).parameters)
        except (TypeError, ValueError):
            names = []
        self._targets_first = names[:1] == ["y_true"]
        self._unreduced = {"reduction": "none"} if "reduction" in names else {}

    @property
    def functions(self) -> tuple[Any, ...]:
        """The user's functions, whose Python values a compiled step must follow."""
        return (self._function,)

    def __call__(
        self, math: Math, outputs: Any, targets: Sequence[Array], weights: Sequence[Array]
    ) -> Array:
        args = (*targets, outputs) if self._targets_first else (outputs, *targets)
        losses = self._function(*args, **(self._unreduced if weights else {}))
        if masks.is_by_step(weights):
            masks.check_losses(tuple(losses.shape), tuple(weights[0].shape))
        elif weights and tuple(losses.shape[:1]) != tuple(weights[0].shape):
            raise ValueError(
                f"with weights, the loss must return a value for each sample, but for a batch of "
                f"{weights[0].shape[0]} it returned the shape {tuple(losses.shape)}"
            )
        return _mean(math, losses, weights)

    def check_shapes(self, outputs: Sequence[Shape], targets: Sequence[Shape]) -> None:
        """A loss may pair different shapes on purpose, but (n, 1) with (n,) is a mistake."""
        if len(outputs) == len(targets):
            for number, (output, target) in enumerate(zip(outputs, targets, strict=True)):
                alike = [n for n in output if n != 1] == [n for n in target if n != 1]
                if alike and output != target:
                    raise _mismatch(number, output, target)

    def prepare(
        self, outputs: Sequence[Shape], targets: Sequence[np.ndarray], dtype: np.dtype
    ) -> tuple[np.ndarray, ...]:
        return tuple(targets)


def _mismatch(number: int, output: Shape, target: Shape) -> ValueError:
    ours, theirs = (", ".join(["n", *map(str, shape[1:])]) for shape in (output, target))
    return ValueError(
        f"target {number} has the shape ({theirs}), but the network's output has ({ours}). "
        "Reshape one of them: targets are never broadcast."
    )
