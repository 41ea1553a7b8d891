"""Two sides on one trial, and how far apart they really run."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe import backend
from optiframe.base import trees
from optiframe.checkpoint.names import Names
from optiframe.comparing.sides import Side
from optiframe.comparing.trial import Trial
from optiframe.comparing.views import View
from optiframe.errors import CheckpointError
from optiframe.spec import Spec

SMALL = 5000
"""A model with more elements is shrunk to look for causes."""


class Label(NamedTuple):
    title: str
    library: str | None
    reading: Spec | None
    rounding: float


class Gaps(NamedTuple):
    by_tensor: np.ndarray
    """For each step and tensor, as `Trial.relative` has it."""
    whole: np.ndarray
    """For each step, over the furthest that either side got."""
    resolution: float
    """The least of `by_tensor` that rounding would not hide."""


def models_of(params: Any, sides: Sequence[Side]) -> list[View]:
    """One for both sides, or one for each."""
    if params is None:
        return _held([x for side in sides if (x := side.held()) is not None])
    if isinstance(params, Iterator):
        params = list(params)
    if isinstance(params, (tuple, list)) and len(params) == 2 and _are_two_models(params):
        return [*map(View.of, params)]
    return [View.of(params)]


def _held(held: Sequence[Any]) -> list[View]:
    """The parameters that the optimizers bring. Two copies of a model are paired in their order."""
    views = [*map(View.of, held)] or [View.of(None)]
    if len(views) == 1 or views[0].backend != views[1].backend:
        return views
    (first, second), (ours, theirs) = views, ({*map(id, trees.flatten(x).values())} for x in held)
    if ours & theirs or [x.shape for x in first.infos] != [x.shape for x in second.infos]:
        return [first]
    frozen = {x.name for x in itertools.compress(first.infos, ~second.trained)}
    return [first, dataclasses.replace(second, infos=first.infos, untrained=frozen)]


def _are_two_models(items: Sequence[Any]) -> bool:
    """And not two parts of one tree."""
    leaves = trees.flatten(items).values()
    if not any(hasattr(leaf, "shape") for leaf in leaves):
        return True
    try:
        return len({backend.detect(x).name for x in items}) > 1
    except TypeError:
        return False


class Pair:
    def __init__(
        self,
        sides: Sequence[Side],
        models: Sequence[View],
        names: Names | None,
        steps: int,
        scale: float,
    ) -> None:
        self.sides, self._models, self._names = sides, models, names
        first = second = models[0]
        if len(models) > 1:
            try:
                second = models[1].paired_with(first, names)
            except CheckpointError as error:
                raise ValueError(
                    f"params: b's model takes a's weights as it would a checkpoint's, and {error} "
                    "(A Keras model lists only its trainable variables.)"
                ) from None
        # What only one of two models freezes is a difference between the sides.
        is_frozen = ~(first.trained | first.flags_from(second, second.trained))
        frozen = {x.name for x in itertools.compress(first.infos, is_frozen)}
        self.trial = Trial(dataclasses.replace(first, untrained=frozen), steps, scale)
        self.views = [side.view(x) for side, x in zip(sides, (first, second), strict=True)]
        self.labels: list[Label] = []
        """Known once they have run."""
        self._kept: list[np.ndarray] = []

    @property
    def is_small(self) -> bool:
        return sum(self.trial.view.sizes) <= SMALL

    def small(self) -> "Pair":
        if self.is_small:
            return self
        models, trial = [x.shrunk() for x in self._models], self.trial
        return Pair(self.sides, models, self._names, trial.steps, trial.scale)

    def paths(self) -> np.ndarray:
        """By side, step and element."""
        return np.stack(self._kept or list(self._in_step()), axis=1)

    def _in_step(self) -> Iterator[np.ndarray]:
        with contextlib.ExitStack() as stack:
            runs = [
                stack.enter_context(side.running(view, self.trial.start))
                for side, view in zip(self.sides, self.views, strict=True)
            ]
            self.labels = [Label(x.title, x.library, x.reading, x.rounding) for x in runs]
            yield from self.trial.follow([*zip(runs, self.views, strict=True)])

    @property
    def rounding(self) -> float:
        return max(label.rounding for label in self.labels)

    def gaps(self, tick: Callable[[], object]) -> Gaps:
        """Of a large model, one step's weights are held at a time."""
        rows = []
        for moved in self._in_step():
            with np.errstate(invalid="ignore"):
                rows.append([self.trial.view.norms(x) for x in (moved[0] - moved[1], *moved)])
            self._kept += [moved] * self.is_small
            tick()
        gaps, *travels = np.array(rows).swapaxes(0, 1)
        if not np.any(travels):
            raise ValueError(
                f"neither side moved a weight in {len(rows)} steps, so there is nothing to compare"
            )
        wholes = np.linalg.norm(travels, axis=-1)
        with np.errstate(all="ignore"):
            whole = np.linalg.norm(gaps, axis=-1) / wholes[np.isfinite(wholes)].max(initial=0)
        furthest = np.fmax(*travels)
        moved = furthest.max(axis=0) > 0
        hidden = self.trial.floors(self.rounding)[moved] / furthest.max(axis=0)[moved]
        return Gaps(
            self.trial.relative(gaps, furthest, self.rounding), whole, hidden.max(initial=0)
        )
