"""`Optimizer.minimize` for a spec that needs the loss."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.backend.driver import Driver
from optiframe.backend.problem import Arrays, StoredProblem
from optiframe.base import trees
from optiframe.base.ops import Array
from optiframe.solvers.base import Number, Vector
from optiframe.state import life

Function = Callable[..., Array]


class DriverProblem(StoredProblem):
    """Running statistics move once for each update, however often the loss is evaluated."""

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
        self._driver.step(grads, None)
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
            found = (
                f"they have {' and '.join(map(str, sorted(sizes)))}" if sizes else "there are none"
            )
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
