"""Trains a person's networks side by side, and measures their gaps in each stage of a step.

Before each stage the others get the first one's weights or gradients, so that a difference shows
in the stage that makes it, and is not carried into the next.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.base import trees
from optiframe.base.ops import to_numpy
from optiframe.comparing.views import View, relative
from optiframe.optimizer import Optimizer
from optiframe.params import Described
from optiframe.parity import rounding
from optiframe.schedules import UNITS
from optiframe.spec import Spec

STAGES = ("forward", "gradients", "update")
_SLIGHT = 0.01
"""A tensor's gradient counts as at least this share of the whole, below which it may be noise."""
_ROUNDINGS = 4
"""How many of the weights' own roundings two updates may differ by."""
PER_STEP = dict.fromkeys(UNITS[1:], 1)


class Trainee:
    """A network with an optimizer. Its vectors are in the order of the first network's."""

    def __init__(self, spec: Spec, params: Any, view: View) -> None:
        self.optimizer, self.view = Optimizer(spec, params), view
        self.storage = self.optimizer.driver.storage

    def weights(self) -> np.ndarray:
        return self.view.join([*map(self.storage.to_numpy, self.storage.read_params())])

    def differentiate(
        self, loss_fn: Callable[..., Any], batch: Any, dtype: str
    ) -> tuple[np.ndarray, np.ndarray]:
        driver, storage = self.optimizer.driver, self.storage

        def weighted(*arguments: Any) -> Any:
            """A plain sum may be constant, as that of a softmax is."""
            loss = loss_fn(*arguments)
            if math.prod(shape := tuple(loss.shape)) == 1:
                return loss
            weights = np.random.default_rng(0).uniform(0.5, 1.5, shape)
            return loss * driver.from_numpy(weights.astype(dtype))

        batch = trees.mapped(
            lambda x: driver.from_numpy(x) if isinstance(x, np.ndarray) else x, batch
        )
        loss, grads = driver.loss_and_gradients(weighted, batch)
        dense = [
            np.zeros(info.shape) if x is None else storage.to_numpy(storage.xp.dense(x))
            for info, x in zip(self.view.infos, grads, strict=True)
        ]
        return np.asarray(to_numpy(loss), float), self.view.join(dense).astype(float)

    def change(self, gradient: np.ndarray) -> np.ndarray:
        """What a step with this gradient does to the weights."""
        before = self.weights()
        pairs = zip(self.view.infos, self.view.split(gradient.astype(before.dtype)), strict=True)
        self.optimizer.step([None if info.name in self.view.untrained else x for info, x in pairs])
        self.optimizer.advance(**PER_STEP)
        return self.weights().astype(float) - before


class Run:
    def __init__(self, spec: Spec, trainees: Sequence[Trainee], dtype: str) -> None:
        self.trainees, self._dtype = trainees, dtype
        view = trainees[0].view
        self._view = dataclasses.replace(view, untrained=())  # Another may train what it freezes.
        start = trainees[0].weights().astype(float)
        self._controls = [
            Trainee(spec, Described(view.split(start), view.infos), view) for _ in "ab"
        ]
        self._random = np.random.default_rng(0)
        self.scales = dict.fromkeys(STAGES, np.zeros(1))
        """For each stage the largest sizes so far, which are not near 0 as later ones may be."""
        self.losses: list[list[float]] = []
        self.gaps: dict[str, list[list[np.ndarray]]] = {stage: [] for stage in STAGES}
        """By stage, step, network after the first, and tensor."""
        self.of_rounding = 0.0

    def step(self, loss_fns: Sequence[Callable[..., Any]], batch: Any) -> None:
        weights, norms = self.trainees[0].weights(), self._view.norms
        for trainee in self.trainees[1:]:
            trainee.storage.write_params(trainee.view.split(weights))
        pairs = zip(self.trainees, loss_fns, strict=True)
        losses, gradients = zip(
            *(x.differentiate(fn, batch, self._dtype) for x, fn in pairs), strict=True
        )
        if len({loss.size for loss in losses}) > 1:
            raise ValueError(f"loss: the results have the shapes {[x.shape for x in losses]}")
        if not (np.isfinite(losses[0]).all() and np.isfinite(gradients[0]).all()):
            raise ValueError(f"the first network diverged in step {len(self.losses) + 1}")
        self.losses.append([float(loss.sum()) for loss in losses])
        self._record(
            "forward",
            [x.ravel() for x in losses],
            lambda x: np.linalg.norm(x, axis=0, keepdims=True),
        )
        self._record("gradients", gradients, norms, _SLIGHT * np.linalg.norm(gradients[0]))
        floor = _ROUNDINGS * np.finfo(self._dtype).eps * norms(weights)
        self._record("update", [x.change(gradients[0]) for x in self.trainees], norms, 0.0, floor)
        given = gradients[0], rounding.jittered(gradients[0], self._dtype, self._random)
        exact, jittered = (x.change(g) for x, g in zip(self._controls, given, strict=True))
        self.of_rounding = max(
            self.of_rounding, relative(norms(exact - jittered), self.scales["update"], floor).max()
        )

    def _record(
        self,
        stage: str,
        vectors: Sequence[np.ndarray],
        norms: Callable[[np.ndarray], np.ndarray],
        least: Any = 0.0,
        floor: Any = 0.0,
    ) -> None:
        sizes = functools.reduce(np.fmax, map(norms, vectors), self.scales[stage])
        self.scales[stage] = np.maximum(sizes, least)
        self.gaps[stage].append(
            [relative(norms(x - vectors[0]), self.scales[stage], floor) for x in vectors[1:]]
        )
