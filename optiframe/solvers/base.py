"""What a solver is, and what it may ask of the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars, Slots
from optiframe.stages import Stage

Vector = Array
"""A number for each trained weight of the model, in an order that every framework shares."""
Number = Array
"""A Python float, or under `jax.jit` a traced one."""
Gradient = Callable[[Vector | None], tuple[Number, Vector]]
"""Gives the loss and its gradient at some weights, or for None, at the model's weights."""


class History(Protocol):
    """L-BFGS's steps and the gradient's changes over them, from the oldest on."""

    spares: list[Vector]
    """Vectors to write over. Those that are left here may serve the next update."""

    def read(self) -> list[tuple[Vector, Vector]]: ...

    def write(self, kept: Sequence[int], new: Sequence[Sequence[Vector]]) -> None:
        """Keep the pairs at these positions in what `read` gave, and add the new ones."""


class Problem(Protocol):
    """A model with its loss and its optimizer. Under `maximize`, the loss comes negated."""

    xp: Ops

    def settings(self) -> tuple[Rule, float, Mapping[str, Any]]:
        """The rule, the rate, and the stages by their keys, as the next update will find them."""

    def calls(self) -> Array:
        """How often the chain has been given a gradient, as an integer."""

    def number(self, x: Array) -> Number: ...

    def weights(self) -> Vector: ...

    def loss(self, x: Vector | None) -> Number: ...

    def gradient(self, x: Vector | None) -> tuple[Number, Vector]: ...

    def divergence(self, x: Vector) -> Number: ...

    def curvature(self) -> Callable[[Vector], Vector]:
        """A function that multiplies by the Hessian of the divergence at the model's weights."""

    def use_rows(self, choose: Callable[[int], np.ndarray | None]) -> None:
        """Evaluate from now on with the batch's rows that `choose` picks, given their number."""

    def read_slot(self, name: str) -> Vector: ...

    def write_slot(self, name: str, value: Vector) -> None: ...

    def history(self) -> History: ...

    def write_counter(self, name: str, value: Number) -> None: ...

    def preview(self, gradient: Vector, counters: dict[str, Number]) -> Vector:
        """The weights that `step` would leave under these counters."""

    def step(self, gradient: Vector | None) -> None:
        """Run the chain, by default on the gradient at the model's weights."""

    def place(self, x: Vector) -> None:
        """Set the model's weights, without the chain."""


class Solver(Stage, frozen=True):
    """A stage that `minimize` runs around the chain."""

    governs_step: ClassVar = True

    def counters(self) -> dict[str, float]:
        """Numbers of the run that are set between steps, with their first values."""
        return {}


class NotFinite(Exception):
    """A loss or its gradient is not finite, in a solver that decides in Python."""


class Proposal(NamedTuple):
    loss: Number
    """The loss at the model's weights."""
    move: Vector
    is_finite: Array = True
    """Whether every loss that went into the move was finite."""
    limit: Number | None = None
    """The largest divergence that the move may cause."""
    gain: Number | None = None
    """By how much the loss is expected to fall."""
    remember: Callable[[], None] | None = None
    """Writes the rule's state. It is called after the chain has moved the weights."""


class LossRule(Rule, frozen=True):
    """A rule that finds its move from the loss. The chain gets that, negated, as the gradient."""

    def propose(self, problem: Problem, gradient: Gradient, lr: Number) -> Proposal:
        raise NotImplementedError

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        return -g, s


def dot(problem: Problem, a: Vector, b: Vector) -> Number:
    return problem.number(problem.xp.inner(a, b))


def scaled(xp: Ops, factor: Number, x: Vector) -> Vector:
    """The product `factor * x`, in the dtype of `x`."""
    return xp.cast(factor, x) * x
