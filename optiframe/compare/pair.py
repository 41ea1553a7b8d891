"""Two sides, and the model on which they run."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optiframe import backend
from optiframe.base import trees
from optiframe.checkpoint.names import Names
from optiframe.compare.sides import Side
from optiframe.compare.trial import Runner, Trial
from optiframe.compare.views import View
from optiframe.errors import CheckpointError
from optiframe.spec import Spec

SMALL = 5000
"""A model with more elements is shrunk for all but the first steps."""


class Label(NamedTuple):
    """What a side's `Running` tells before its first step."""

    title: str
    library: str | None
    reading: Spec | None
    rounding: float
    is_whole: bool
    averaging: Spec | None = None
    skips_slowly: bool = False
    length: float = math.inf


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
    """Two sides, each with its view of one set of weights."""

    def __init__(self, sides: Sequence[Side], models: Sequence[View], names: Names | None) -> None:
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
        self.view = dataclasses.replace(first, untrained=frozen)
        both = zip(sides, (first, second), strict=True)
        self.runners = [Runner(side, side.view(model)) for side, model in both]

    def small(self) -> "Pair":
        if sum(self.view.sizes) <= SMALL:
            return self
        return Pair(self.sides, [x.shrunk() for x in self._models], self._names)

    def labels(self) -> list[Label]:
        with Trial(self.view, ()).started(self.runners) as runs:
            return [Label(*(getattr(x, name) for name in Label._fields)) for x, _ in runs]
