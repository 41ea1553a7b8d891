"""The check on a person's own networks, which tells in what stage of a step they part.

Before each stage the others get the first one's weights or gradients, so that a difference shows
in the stage that makes it, and is not carried into the next.
"""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import trees
from optiframe.base.ops import to_numpy
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.comparing.views import View
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.optimizer import Optimizer
from optiframe.params import Described
from optiframe.parity import rounding, warmup
from optiframe.parity.builtin import TOLERANCES
from optiframe.parity.report import Report
from optiframe.spec import Spec

STAGES = ("forward", "gradients", "update")
_FORWARD = 0.01
"""Of the tolerance. A difference in the forward pass is often larger in the gradients."""
_SLIGHT = 0.01
"""A tensor's gradient counts as at least this share of the whole, below which it may be noise."""
_ROUNDINGS = 4
"""How many of the weights' own roundings two updates may differ by."""
_HINTS = {
    "forward": "Look at the layers' defaults, such as a norm's epsilon, at padding and at dropout.",
    "gradients": "Look for a stopped gradient, a frozen layer or a custom derivative.",
    "update": "optiframe.explain shows what the spec does to each network's parameters.",
}
_PER_STEP = dict.fromkeys(("timesteps", "episodes", "tokens", "epochs"), 1)


class Task(NamedTuple):
    networks: Sequence[Any]
    losses: Sequence[Callable[..., Any]]
    batch: Sequence[Any]
    names: Sequence[Names | None]
    flatten: Sequence[Flatten | None]
    """Both have an item for each network after the first."""


class _Trainee:
    """A network with an optimizer. Its vectors are in the order of the first network's."""

    def __init__(self, spec: Spec, params: Any, view: View) -> None:
        self.optimizer, self.view = Optimizer(spec, params), view
        self.storage = self.optimizer.driver.storage

    def weights(self) -> np.ndarray:
        return self.view.join([*map(self.storage.to_numpy, self.storage.read_params())])

    def differentiate(
        self, loss_fn: Callable[..., Any], batch: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        driver, storage = self.optimizer.driver, self.storage
        loss, grads = driver.loss_and_gradients(loss_fn, trees.mapped(driver.from_numpy, batch))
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
        self.optimizer.advance(**_PER_STEP)
        return self.weights().astype(float) - before


def measure(
    spec: Spec, task: Task, steps: int, dtype: str | None, tolerance: float | None
) -> Report:
    """`dtype`, if given, is what the networks must have."""
    if spec.needs_loss:
        raise SpecError(
            f"{spec.needs_loss} takes its own steps, so it is checked without networks."
        )
    spec, notes = warmup.skipped(spec, steps, _PER_STEP)
    with _with_equal_weights(task) as (networks, views):
        trainees = [_Trainee(spec, *pair) for pair in zip(networks, views, strict=True)]
        dtype = _common_dtype(trainees, dtype)
        batch = trees.mapped(lambda x: _as_array(x, dtype), task.batch)
        run = _Run(spec, trainees, dtype)
        for _ in range(steps):
            run.step(task.losses, batch)
    if not run.scales["update"].any():
        raise ValueError(
            f"the weights did not move in {steps} steps, so there is nothing to compare"
        )
    limit = TOLERANCES[dtype] if tolerance is None else tolerance
    of_update, said = rounding.widened(limit, run.of_rounding) if tolerance is None else (limit, [])
    return _report(run, dtype, (limit * _FORWARD, limit, of_update), notes + said)


@contextlib.contextmanager
def _with_equal_weights(task: Task) -> Iterator[tuple[list[Any], list[View]]]:
    """Networks are trained in place, since a loss may refer to them, and then put back."""
    keepers = [Optimizer("sgd", network) for network in task.networks]
    saved = [keeper.state_dict(params=True) for keeper in keepers]
    first, *others = map(View.of, task.networks)
    try:
        for keeper, names, flatten in zip(keepers[1:], task.names, task.flatten, strict=True):
            keeper.load_state_dict(saved[0], names=names, flatten=flatten)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptiframeWarning)  # Loading has given them.
            views = [
                first,
                *map(View.paired_with, others, [first] * len(others), task.names, task.flatten),
            ]
        yield [keeper.params for keeper in keepers], views
    finally:
        for keeper, state in zip(keepers, saved, strict=True):
            keeper.load_state_dict(state)


def _common_dtype(trainees: Sequence[_Trainee], wanted: str | None) -> str:
    params = (x for trainee in trainees for x in trainee.storage.read_params())
    found = {re.findall(r"b?float\d+|$", str(x.dtype))[0] for x in params}
    if len(found) > 1 or not found <= ({wanted} if wanted else TOLERANCES.keys()):
        raise ValueError(
            f"dtype: the networks are in {' and '.join(sorted(found))}; expected all of them in "
            + (wanted or "float32, or all in float64")
        )
    return found.pop()


def _as_array(value: Any, dtype: str) -> np.ndarray:
    array = np.asarray(to_numpy(value))
    return array.astype(dtype) if array.dtype.kind == "f" else array


class _Run:
    def __init__(self, spec: Spec, trainees: Sequence[_Trainee], dtype: str) -> None:
        self.trainees, self._dtype = trainees, dtype
        self._view = view = trainees[0].view
        start = trainees[0].weights().astype(float)
        self._controls = [
            _Trainee(spec, Described(view.split(start), view.infos), view) for _ in "ab"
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
        losses, gradients = zip(*(x.differentiate(fn, batch) for x, fn in pairs), strict=True)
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
            self.of_rounding, self._over("update", norms(exact - jittered), floor).max()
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
            [self._over(stage, norms(x - vectors[0]), floor) for x in vectors[1:]]
        )

    def _over(self, stage: str, gaps: np.ndarray, floor: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            shares = np.where(gaps <= floor, 0.0, gaps / self.scales[stage])
        return np.where(np.isnan(shares), np.inf, shares)


def _report(run: _Run, dtype: str, limits: Sequence[float], notes: list[str]) -> Report:
    backends = [trainee.optimizer.backend for trainee in run.trainees]
    labels = [f"{x} {i + 1}" if backends.count(x) > 1 else x for i, x in enumerate(backends)]
    gaps = {stage: np.array(run.gaps[stage]) for stage in STAGES}
    if len(run.losses) > 1:  # One step alone may have met the kink of a ReLU.
        every = gaps["gradients"]
        gaps["gradients"] = np.minimum(every, np.concatenate([every[1:], every[-2:-1]]))
    by_step = np.max([x.max(axis=-1) for x in gaps.values()], axis=0)
    report = Report(
        dtype,
        max(limits),
        dict(zip(labels, np.transpose(run.losses).tolist(), strict=True)),
        dict(zip(labels[1:], by_step.max(axis=0).tolist(), strict=True)),
        dict(zip(labels[1:], by_step.T.tolist(), strict=True)),
        tuple(notes),
    )
    for step in range(len(run.losses)):
        for stage, limit in zip(STAGES, limits, strict=True):
            if (found := gaps[stage][step]).max() > limit:
                other, tensor = np.unravel_index(found.argmax(), found.shape)
                size = f"There {labels[other + 1]} differs by {found.max():.1e}, and the limit is"
                return dataclasses.replace(
                    report,
                    parted_first=stage,
                    first_step=step + 1,
                    first_tensor=None
                    if stage == "forward"
                    else run.trainees[0].view.infos[tensor].name,
                    notes=(f"{size} {limit:.0e}. {_HINTS[stage]}", *notes),
                )
    return report
