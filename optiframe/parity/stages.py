"""Lets a port repeat each step of the first network, and measures its gap in each stage.

The port gets the first one's weights for the passes and its gradient for the update, so that a
difference shows in the stage that makes it, and is not carried into the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.compare.views import View, relative
from optiframe.parity import allowances, locating, statistics
from optiframe.parity.links import Links
from optiframe.parity.network import Evaluation, Network
from optiframe.parity.report import STAGES, Place
from optiframe.parity.updates import Step, Updater

_SLIGHT = 0.01
"""A tensor's gradient counts as at least this share of the whole, below which it may be noise."""
_ROUNDINGS = 4
"""How many of the weights' own roundings two updates may differ by."""


class Limits(NamedTuple):
    forward: float
    statistics: float
    gradients: float
    update: float


class Parting(NamedTuple):
    step: int
    """The step in which they part, counted from 1. It is 0 if that is not known."""
    stage: str
    gap: float
    tensor: str | None = None
    place: Place | None = None

    @property
    def order(self) -> tuple[int, int]:
        return self.step, list(STAGES).index(self.stage)


class Meter:
    """Measures gaps relative to the largest size so far, since a later size may be near 0."""

    def __init__(self, norms: Callable[[np.ndarray], np.ndarray]) -> None:
        self._norms, self.scales = norms, np.zeros(1)
        self.gaps: list[np.ndarray] = []
        """For each step, the gap of each tensor."""

    def add(
        self, first: np.ndarray, other: np.ndarray, least: Any = 0.0, floor: Any = 0.0
    ) -> float:
        first, other = first.astype(float), other.astype(float)
        sizes = functools.reduce(np.fmax, map(self._norms, (first, other)), self.scales)
        self.scales = np.maximum(sizes, least)
        self.gaps.append(relative(self._norms(other - first), self.scales, floor))
        return float(self.gaps[-1].max())


def _whole(vector: np.ndarray) -> np.ndarray:
    return np.array([np.linalg.norm(vector)])


def _add_update(meter: Meter, view: View, step: Step, change: np.ndarray, eps: float) -> None:
    floor = _ROUNDINGS * max(eps, step.update.rounding) * view.norms(step.evaluation.weights)
    meter.add(step.update.change, change, floor=floor)


class Port:
    def __init__(self, network: Network, updater: Updater, start: Links, limits: Limits) -> None:
        self._network, self._updater, self._limits, self.start = network, updater, limits, start
        # The port may train what the first network freezes.
        self._view = dataclasses.replace(start.first.view, untrained=())
        self._forward = Meter(_whole)
        self._gradients, self.updates = Meter(self._view.norms), Meter(self._view.norms)
        self._places: dict[tuple[int, str], Place | None] = {}
        self.losses: list[float] = []
        frozen = start.first.view.untrained
        self.unreached = dict.fromkeys(x.name for x in self._view.infos if x.name not in frozen)
        """The parameters whose gradients have so far been too small to compare."""
        self.constraint: Place | None = None
        """Where its constraints differ from the first network's, if its updates leave them out."""

    def follow(self, step: Step) -> None:
        theirs, limits = step.evaluation, self._limits
        ours = self.start.port
        if self.losses:
            ours = self._network.evaluate(theirs.weights, theirs.batch)
        self.losses.append(float(ours.loss.sum()))
        number, is_open = len(self.losses), self._is_open()
        losses = theirs.loss.ravel(), ours.loss.ravel()
        if theirs.loss.size != ours.loss.size:
            if not locating.has_parting(self.start, limits.forward):
                shapes = [theirs.loss.shape, ours.loss.shape]
                raise ValueError(f"loss: the results have the shapes {shapes}")
            losses = np.zeros(1), np.ones(1)
        least = _SLIGHT * float(np.linalg.norm(theirs.gradient.astype(float)))
        self._mark_reached(theirs, least * limits.gradients)
        forward_gap = self._forward.add(*losses)
        gradient_gap = self._gradients.add(theirs.gradient, ours.gradient, least)
        if is_open and forward_gap > limits.forward:
            place = locating.forward(self._links(step, ours), limits.forward)
            self._places[number, "forward"] = place
        elif is_open and gradient_gap > limits.gradients:
            gaps = self._gradients.gaps[-1]
            place = locating.backward(self._links(step, ours), gaps, limits.gradients)
            self._places[number, "gradients"] = place
        update = self._updater.step(theirs.weights, theirs.gradient)
        _add_update(self.updates, self._view, step, update.change, update.rounding)

    def _mark_reached(self, first: Evaluation, unseen: float) -> None:
        """Only a kernel needs a gradient above `unseen`. A bias before a norm gets only noise."""
        for info, size in zip(self._view.infos, self._view.norms(first.gradient), strict=True):
            if size > (unseen if info.role == "kernel" else 0):
                self.unreached.pop(info.name, None)

    def _is_open(self) -> bool:
        """Whether the next step may be the first in which the passes part."""
        found = self._places.keys()
        return not any(stage == "forward" or (n + 1, stage) in found for n, stage in found)

    def _links(self, step: Step, ours: Evaluation) -> Links:
        if len(self.losses) == 1:
            return self.start
        watched = step.watched(), self._network.watched(ours)
        return Links(*watched, self.start.pairing, self.start.labels)

    def gaps(self) -> dict[str, np.ndarray]:
        """For each stage, the gaps by step and tensor."""
        every = np.array(self._gradients.gaps)
        if len(every) > 1:  # One step alone may have met the kink of a ReLU.
            every = np.minimum(every, np.concatenate([every[1:], every[-2:-1]]))
        forward, update = np.array(self._forward.gaps), np.array(self.updates.gaps)
        return {"forward": forward, "gradients": every, "update": update}

    def verdict(self, limits: Limits, is_strict: bool) -> tuple[Parting | None, list[str]]:
        """Where the port parts first, and notes. With `is_strict`, even a slight mistake counts."""
        found = []
        for stage, gaps in self.gaps().items():
            if (steps := np.flatnonzero(gaps.max(axis=-1) > getattr(limits, stage))).size:
                number, row = int(steps[0]) + 1, gaps[steps[0]]
                tensor = None if stage == "forward" else self._view.infos[row.argmax()].name
                place = self._places.get((number, stage))
                found.append(Parting(number, stage, float(row.max()), tensor, place))
        if (1, "forward") in self._places:
            return found[0], []
        place, notes = locating.unseen(self.start, limits.forward)
        if place and is_strict:
            remedy = "If that is meant, pass a tolerance, and only loss and gradients decide."
            return Parting(1, "forward", place.gap, place=place), [remedy]
        if place:
            notes = [" ".join([place.text, *(f"{x.key}: {x.difference}." for x in place.causes)])]
        place, more = statistics.compare(self.start, limits.statistics)
        if place:
            found.append(Parting(1, "statistics", place.gap, place=place))
        return min(found, key=lambda x: x.order, default=None), notes + more


class Control:
    """Measures what a rounding of the gradients does to a spec's updates."""

    def __init__(self, updaters: Sequence[Updater], view: View) -> None:
        self._updaters, self._view = updaters, dataclasses.replace(view, untrained=())
        self._meter, self._random = Meter(self._view.norms), np.random.default_rng(0)

    def follow(self, step: Step) -> None:
        weights, gradient = step.evaluation.weights, step.evaluation.gradient
        jittered = allowances.jittered(gradient, weights.dtype.name, self._random)
        pairs = zip(self._updaters, (gradient, jittered), strict=True)
        exact, other = (updater.step(weights, x) for updater, x in pairs)
        _add_update(
            self._meter, self._view, step._replace(update=exact), other.change, step.update.rounding
        )

    @property
    def gap(self) -> float:
        return float(np.max(self._meter.gaps))
