"""The solvers' `Problem` on any backend's `Storage`. A subclass gives the loss and the step."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import solvers
from optiframe.backend.vectors import Space
from optiframe.base import interrupts
from optiframe.base.ops import Array, known
from optiframe.errors import SpecError
from optiframe.rules import Rule
from optiframe.solvers.base import Number, Vector
from optiframe.state import life, progress
from optiframe.state.storage import Storage

Arrays = Sequence[Array | None]
"""One for each parameter of the plan."""


class StoredProblem(abc.ABC):
    """It evaluates the loss elsewhere by writing the weights, and puts them back before a step."""

    caller: str
    """What lacks a batch or a divergence, for errors."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.xp, self.plan = storage, storage.xp, storage.plan
        self.first_loss: Any = None
        self._home: list[Array] | None = None
        """The model's weights, while others are in their place."""
        self._absent: set[int] = set()
        self.statistics: Any = None
        """The model's running ones, as the update's first evaluation left them."""
        signs = {any(x.key == "maximize" for x in cohort.stages) for cohort in self.plan.cohorts}
        if len(signs) > 1:
            raise SpecError("maximize: the groups differ in it, but a solver has one loss.")
        self._maximizes = True in signs
        self._check_precision()

    def _check_precision(self) -> None:
        """A step that rounding hides would look useless, and never add up to one that shows."""
        spec, halves = self.plan.spec, [x.half for x in self.plan.cohorts if x.half]
        if halves and (spec.line_search or (spec.multi_step and spec.multi_step.max_norm)):
            key = "line_search" if spec.line_search else "multi_step.max_norm"
            raise SpecError(
                f"{key}: cannot judge a step of {halves[0].name} weights. Keep them in float32, "
                "and compute the loss in 16 bits if need be."
            )

    @abc.abstractmethod
    def evaluate(self) -> Any:
        """The loss at the weights that `go` has left."""

    @abc.abstractmethod
    def differentiate(self) -> tuple[Any, Arrays]:
        """The same, with its gradients."""

    @abc.abstractmethod
    def apply(self, grads: Arrays) -> None:
        """Run the chain."""

    def movable(self) -> Sequence[int]:
        return self.plan.trained

    def run(self) -> Any:
        """Return the first loss that was evaluated."""
        with self.storage.lock:
            life.wait_for_training_weights(self.storage, "minimize")
            try:
                self.storage.is_solving = True
                solvers.minimize(self)
            finally:
                self.storage.is_solving = False
                interrupts.completed(lambda: self.go(None))
                self.restore_statistics()
        return self.first_loss

    def restore_statistics(self) -> None:  # noqa: B027  A pure function has none.
        """Put `statistics` back, which later evaluations have moved."""

    @functools.cached_property
    def space(self) -> Space:
        return Space(self.storage, self.movable())

    def go(self, x: Vector | None) -> None:
        if x is not None:
            self._home = self._home or life.weights(self.storage)
            parts = self.space.parts(x)
            self.storage.write_params(
                [parts.get(index, old) for index, old in enumerate(self._home)]
            )
        elif self._home:
            self.storage.write_params(self._home)
            self._home = None

    def settings(self) -> tuple[Rule, float, Mapping[str, Any]]:
        plan, values = self.plan, life.in_force(self.storage, 0)
        rule, lr = plan.host_rules[0].bound(values), values.get("lr", plan.nominal_lr)
        for group in range(1, len(plan.host_rules)) if isinstance(rule, solvers.LossRule) else ():
            other = life.in_force(self.storage, group)
            if (plan.host_rules[group].bound(other), other.get("lr", plan.nominal_lr)) != (
                rule,
                lr,
            ):
                raise SpecError(
                    f"{rule.name} moves all parameters as one, but the groups' settings differ."
                )
        return rule, lr, {x.key: plan.blocks[x.key].bound(values) for x in plan.stages}

    def calls(self) -> Array:
        counters = self.storage.read_counters()
        updates = counters["step"] + counters["skipped"]
        total = updates * self.plan.spec.accumulate + counters.get("pending", 0)
        readable = total if known(total) else self.xp.readable(total)
        return total if readable is None else int(progress.to_python(readable))

    def number(self, x: Array) -> Number:
        """The sum of its elements."""
        if known(x):
            return float(x)
        readable = x if isinstance(x, (np.ndarray, np.generic)) else self.xp.readable(x)
        return self.traced(x) if readable is None else float(np.sum(readable))

    def traced(self, x: Array) -> Number:
        raise SpecError(
            f"{self.plan.spec.needs_loss} decides in Python, so minimize cannot be traced. "
            "Compile the loss function instead."
        )

    def weights(self) -> Vector:
        return self.space.joined(self._home or self.storage.read_params())

    def _signed(self, x: Array) -> Array:
        return -x if self._maximizes else x

    def _seen(self, loss: Any) -> Any:
        self.first_loss = loss if self.first_loss is None else self.first_loss
        return loss

    def loss(self, x: Vector | None) -> Number:
        self.go(x)
        return self._signed(self.number(self._seen(self.evaluate())))

    def gradient(self, x: Vector | None) -> tuple[Number, Vector]:
        self.go(x)
        loss, grads = self.differentiate()
        if not isinstance(self.plan.spec.rule, solvers.LossRule):
            self._absent = {index for index, grad in enumerate(grads) if grad is None}
        g = self.space.joined(grads)
        return self._signed(self.number(self._seen(loss))), self._signed(g)

    def _lacking(self, what: str, call: str) -> SpecError:
        return SpecError(
            f"{what}, which {self.caller} does not give. Use optiframe.Optimizer's {call}."
        )

    def divergence(self, x: Vector) -> Number:
        raise self._lacking("natural_gradient needs a divergence", "minimize(..., divergence=)")

    def curvature(self) -> Callable[[Vector], Vector]:
        raise self._lacking("natural_gradient needs a divergence", "minimize(..., divergence=)")

    def use_rows(self, choose: Callable[[int], np.ndarray | None]) -> None:
        raise self._lacking("subsample needs the batch", "minimize(loss_fn, *batch)")

    def read_slot(self, name: str) -> Vector:
        every = range(len(self.plan.infos))
        return self.space.joined([self.storage.read_slots(index).get(name) for index in every])

    def write_slot(self, name: str, value: Vector) -> None:
        for index, part in self.space.parts(value).items():
            self.storage.write_slots(index, {name: part})

    def row_products(self, a: str, b: str) -> list[float]:
        return self.space.row_products(a, b)

    def read_rows(self, name: str, count: int) -> list[Vector]:
        return self.space.read_rows(name, count)

    def write_rows(self, name: str, rows: Sequence[Vector]) -> None:
        self.space.write_rows(name, rows)

    def write_counter(self, name: str, value: Number) -> None:
        self.storage.write_counters({name: value})

    def preview(self, gradient: Vector, counters: dict[str, Number]) -> Vector:
        self.go(None)
        weights, state = life.weights(self.storage), life.snapshot(self.storage)
        statistics = self.statistics
        with interrupts.deferred():
            try:
                self.storage.write_counters(counters)
                self.step(gradient)
                self.statistics = statistics
                return self.weights()
            finally:
                self.storage.write_params(weights)
                life.restore(self.storage, state)

    def as_gradients(self, gradient: Vector) -> Arrays:
        """For the chain, which negates them again under `maximize`."""
        parts = self.space.parts(self._signed(gradient))
        return [None if i in self._absent else parts.get(i) for i in range(len(self.plan.infos))]

    def step(self, gradient: Vector | None) -> None:
        self.go(None)
        if gradient is None:
            loss, grads = self.differentiate()
            self._seen(loss)
        else:
            grads = self.as_gradients(gradient)
        with interrupts.deferred():
            self.restore_statistics()
            self.apply(grads)
            self.statistics = None

    def place(self, x: Vector) -> None:
        self.go(None)
        parts = self.space.parts(x)
        weights = [parts.get(i, old) for i, old in enumerate(life.weights(self.storage))]
        with interrupts.deferred():
            self.storage.write_params(weights)
            life.end_step_here(self.storage, parts)
