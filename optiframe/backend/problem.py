"""The solvers' `Problem` on any backend: the model as one vector, its loss, and its step."""

import abc
import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import solvers
from optiframe.backend.driver import Arrays, Driver
from optiframe.backend.history import StoredHistory
from optiframe.base import interrupts, trees
from optiframe.base.ops import Array, known
from optiframe.errors import SpecError
from optiframe.params import places
from optiframe.rules import Rule
from optiframe.solvers.base import Number, Vector
from optiframe.state import life, progress
from optiframe.state.storage import Storage


class Space:
    """Turns parameters into one vector and back, in an order that every framework shares.

    The vectors have the widest dtype of the parameters, and at least float32.
    """

    def __init__(self, storage: Storage, indices: Iterable[int]) -> None:
        self._storage, self._xp, self._infos = storage, storage.xp, storage.plan.infos
        self.indices = places.in_order(self._infos, indices)
        if not self.indices:
            raise ValueError("there are no parameters to optimize")
        sizes = (math.prod(self._infos[i].shape) for i in self.indices)
        ends = itertools.accumulate(sizes, initial=0)
        self._spans = dict(zip(self.indices, itertools.pairwise(ends), strict=True))
        xp, params = self._xp, storage.read_params()
        self._likes = {
            i: xp.widen(xp.constant(0.0, params[i].dtype, params[i])) for i in self.indices
        }
        doubles = (x for x in self._likes.values() if "float64" in str(x.dtype))
        self._like = next(doubles, self._likes[self.indices[0]])

    def joined(self, arrays: Sequence[Array | None]) -> Array:
        """A vector from one array for each parameter of the plan. None stands for zeros."""
        xp, parts = self._xp, []
        for index, (start, end) in self._spans.items():
            if arrays[index] is None:
                parts.append(xp.full((end - start,), 0.0, self._like))
            else:
                stored = xp.convert(xp.dense(arrays[index]), self._like)
                canonical = self._infos[index].to_canonical(xp, stored)
                parts.append(xp.reshape(canonical, (end - start,)))
        return xp.concatenate(parts)

    def parts(self, x: Array) -> dict[int, Array]:
        """The inverse of `joined`, by the parameters' indices."""
        xp, found = self._xp, {}
        for index, (start, end) in self._spans.items():
            info = self._infos[index]
            part = info.from_canonical(xp, xp.reshape(x[start:end], info.canonical_shape))
            found[index] = xp.cast(part, self._likes[index])
        return found

    def history(self) -> StoredHistory:
        return StoredHistory(self._storage, self._spans, self._like)


class StoredProblem(abc.ABC):
    """A `Problem` on a `Storage`. A subclass gives the loss and the step.

    To evaluate the loss at other weights, it writes them, and puts the model's back before a step.
    """

    caller: str
    """The caller's name, for the error that it gives no batch or divergence."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.xp, self.plan = storage, storage.xp, storage.plan
        self.first_loss: Any = None
        self._home: list[Array] | None = None
        """The model's weights, while others are in their place."""
        self._absent: set[int] = set()
        self.statistics: Any = None
        """The model's running statistics, as the update's first evaluation left them."""
        signs = {any(x.key == "maximize" for x in cohort.stages) for cohort in self.plan.cohorts}
        if len(signs) > 1:
            raise SpecError("maximize: the groups differ in it, but a solver has one loss.")
        self._maximizes = True in signs
        self._check_precision()

    def _check_precision(self) -> None:
        """Refuse 16-bit weights for a solver that judges steps, since rounding hides small ones."""
        spec, halves = self.plan.spec, [x.half for x in self.plan.cohorts if x.half]
        if halves and (spec.line_search or (spec.multi_step and spec.multi_step.max_norm)):
            key = "line_search" if spec.line_search else "multi_step.max_norm"
            raise SpecError(
                f"{key}: cannot judge a step of {halves[0].name} weights. Keep them in float32, "
                "and compute the loss in 16 bits if need be."
            )

    @abc.abstractmethod
    def evaluate(self) -> Any:
        """The loss at the weights that `go` has written."""

    @abc.abstractmethod
    def differentiate(self) -> tuple[Any, Arrays]:
        """The loss and its gradients at the weights that `go` has written."""

    @abc.abstractmethod
    def apply(self, grads: Arrays) -> None:
        """Run the chain."""

    def movable(self) -> Sequence[int]:
        return self.plan.trained

    def run(self) -> Any:
        """Minimize once, and return the first loss that was evaluated."""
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
        """Write `statistics` back to the model, since later evaluations have moved them."""

    @functools.cached_property
    def space(self) -> Space:
        return Space(self.storage, self.movable())

    def go(self, x: Vector | None) -> None:
        """Write the weights `x` to the model, or for None, put its own weights back."""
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
        if isinstance(rule, solvers.LossRule):
            for group in range(1, len(plan.host_rules)):
                other = life.in_force(self.storage, group)
                other_lr = other.get("lr", plan.nominal_lr)
                if (plan.host_rules[group].bound(other), other_lr) != (rule, lr):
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
        """The sum of an array's elements, as a Python float unless it is traced."""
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

    def history(self) -> StoredHistory:
        return self.space.history()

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
        """Split a vector into gradients. Under `maximize` the chain negates them again."""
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


Function = Callable[..., Array]


class DriverProblem(StoredProblem):
    """The problem of `Optimizer.minimize`. Running statistics move only once in each update."""

    def __init__(
        self, driver: Driver, loss_fn: Function, batch: Sequence[Any], divergence: Function | None
    ) -> None:
        super().__init__(driver.storage)
        self._driver, self._loss_fn, self._divergence_fn = driver, loss_fn, divergence
        self._batch = self._rows = tuple(batch)

    def movable(self) -> Sequence[int]:
        return self._driver.movable()

    def _keep_statistics(self) -> None:
        if self.statistics is None and self.plan.spec.tries_steps:
            held = self._driver.statistics().items()
            self.statistics = {name: self.storage.to_numpy(x) for name, x in held}

    def restore_statistics(self) -> None:
        if self.statistics:
            self._driver.write_statistics(self.statistics)

    def evaluate(self) -> Any:
        loss = self._driver.evaluate(self._loss_fn, self._rows)
        self._keep_statistics()
        return loss

    def differentiate(self) -> tuple[Any, Arrays]:
        found = self._driver.loss_and_gradients(self._loss_fn, self._rows)
        self._keep_statistics()
        return found

    def apply(self, grads: Arrays) -> None:
        self._driver.observed_step(grads, None)
        life.watch(self.storage)

    def divergence(self, x: Vector) -> Number:
        assert self._divergence_fn
        self.go(x)
        return self.number(self._driver.evaluate(self._divergence_fn, self._rows))

    def curvature(self) -> Callable[[Vector], Vector]:
        assert self._divergence_fn
        self.go(None)
        product, space = self._driver.curvature(self._divergence_fn, self._rows), self.space
        every = range(len(self.plan.infos))
        return lambda x: space.joined(product([*map(space.parts(x).get, every)]))

    def use_rows(self, choose: Callable[[int], np.ndarray | None]) -> None:
        def has_rows(x: Any) -> bool:
            return len(getattr(x, "shape", ())) > 0

        def picked(x: Any) -> Any:
            if rows is None or not has_rows(x):
                return x
            if isinstance(x, np.ndarray):
                return x[rows]
            return self.xp.take(x, self.xp.constant(rows, self.xp.integer, x))

        leaves = trees.flatten(self._batch)
        sizes = {x.shape[0] for x in leaves.values() if has_rows(x)}
        if len(sizes) != 1:
            numbers = " and ".join(map(str, sorted(sizes)))
            found = f"they have {numbers}" if sizes else "there are none"
            raise ValueError(
                "subsample draws from the arrays in minimize(loss_fn, *batch), which need"
                f" one number of rows, but {found}"
            )
        (size,) = sizes
        others = (name.rpartition("/")[0] for name, x in leaves.items() if not has_rows(x))
        if size > 1 and size in collections.Counter(filter(None, others)).values():
            raise ValueError(
                f"subsample draws rows only from arrays: make one of the list of {size}"
            )
        rows = choose(size)
        self._rows = trees.unflatten(self._batch, map(picked, leaves.values()))
