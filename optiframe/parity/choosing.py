"""Tries pairings of a port's layers until its first pass agrees, and gives it the first's state."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optiframe.checkpoint import state
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import (
    Checked,
    Confirmed,
    NameMap,
    Names,
    is_under,
    read_names,
    split_leaf,
)
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.params.infer import words
from optiframe.parity import locating, pairing, values
from optiframe.parity.links import Links
from optiframe.parity.network import Evaluation, Network

_MOST_SWAPS = 12
_FIRST_APART = 4
"""Of the layers with a wrong input so many are looked at, since the rest only follow them."""
_OF_GRADIENTS = 0.01
"""The limit for a loss is this share of that for gradients."""
_CLEARLY = 10
"""A pairing under which the same layers agree is better if it brings the loss so much nearer."""


class _Trial(NamedTuple):
    links: Links
    agreements: int
    gap: float
    """Of the losses and the gradients."""
    likeness: int
    """The number of words that the names of paired layers share."""
    crossings: int
    """The number of layers that are paired against their names."""

    def beats(self, other: "_Trial") -> bool:
        if self.agreements != other.agreements:
            return self.agreements > other.agreements
        if _CLEARLY * min(self.gap, other.gap) < max(self.gap, other.gap):
            return self.gap < other.gap
        if self.crossings != other.crossings:
            return self.crossings < other.crossings
        return self.likeness > other.likeness


class Chooser:
    """`saved` and `first` are the first network's state and evaluation before its first update."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        first: Evaluation,
        port: Network,
        labels: Sequence[str],
        limit: float,
    ) -> None:
        self._saved, self._first, self._port = saved, first, port
        self._flatten: Flatten | None = None
        self._told: Sequence[str] = ()
        self._labels, self._limit, self._own_view = labels, limit, port.view

    def chosen(self, names: Names | None, flatten: Flatten | None) -> Links:
        """The first pass of both under the best pairing, which the port is left with."""
        first, port, given = self._first, self._port, read_names(names)
        self._flatten = given.flatten if isinstance(given, Checked) and flatten is None else flatten
        usage = pairing.Usage(port.watched(port.evaluate(port.weights(), first.batch)))
        best = self._first_choice(pairing.by_use(pairing.Usage(first), usage, given), given)
        self._told = [x if isinstance(x, str) else x[0] for x in given.values()]
        best = self._repaired(best, usage)
        for swap in itertools.islice(filter(self._is_free, usage.swaps()), _MOST_SWAPS):
            if best.gap <= self._limit:
                break
            best = self._repaired(self._better(best, swap), usage)
        self._load(best.links.pairing)
        return best.links

    def _first_choice(self, by_use: NameMap, given: NameMap) -> _Trial:
        """By the order of use, unless a checkpoint's rules do better."""
        try:
            best = self._tried(self._fitted(by_use))
        except CheckpointError:
            return self._tried(self._fitted(Confirmed(given)))
        agrees = best.gap <= self._limit and best.agreements == 2 * len(best.links.layers)
        if agrees and not best.crossings:
            return best
        try:
            paired = self._fitted(Confirmed(given))
        except CheckpointError:
            return best
        if paired.sources == best.links.pairing.sources:
            return best
        other = self._tried(paired)
        return other if other.beats(best) else best

    def _repaired(self, trial: _Trial, usage: pairing.Usage) -> _Trial:
        """Branches may run in either order, as a block and its shortcut do.

        Then the input that one layer should have got has gone to another of its kind.
        """
        while swap := next(filter(self._is_free, self._misplaced(trial.links, usage)), None):
            if (other := self._better(trial, swap)).agreements <= trial.agreements:
                break
            trial = other
        return trial

    def _misplaced(self, links: Links, usage: pairing.Usage) -> Iterator[dict[str, str]]:
        apart = [x for x in links.layers if not locating.is_near(x.input_gap, self._limit)]
        for link, other in itertools.product(apart[:_FIRST_APART], apart):
            if swap := usage.exchange(link.calls[1], other.calls[1]):
                found = values.matches(link.calls[0].inputs, other.calls[1].inputs)
                if locating.is_near(values.widest(found), self._limit):
                    yield swap

    def _is_free(self, swap: Mapping[str, str]) -> bool:
        """Whether the person's `names` leave these parameters open."""
        return not any(name == x or is_under(name, x) for name in swap for x in self._told)

    def _better(self, trial: _Trial, swap: Mapping[str, str]) -> _Trial:
        pairs = trial.links.pairing.names.items()
        swapped = Confirmed({a: swap.get(b, b) if isinstance(b, str) else b for a, b in pairs})
        try:
            other = self._tried(self._fitted(swapped))
        except CheckpointError:  # `flatten` or a layer's entry in `names` does not go with it.
            return trial
        return other if other.beats(trial) else trial

    def _fitted(self, names: NameMap) -> pairing.Pairing:
        return pairing.fitted(self._first.view, self._own_view, names, self._flatten)

    def _tried(self, paired: pairing.Pairing) -> _Trial:
        first, port = self._first, self._port
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptiframeWarning)  # The last load gives them.
            self._load(paired)
        ours = port.watched(port.evaluate(first.weights, first.batch))
        links, gap = Links(first, ours, paired, self._labels), math.inf
        if ours.loss.size == first.loss.size:
            of_gradients = _OF_GRADIENTS * values.gap(first.gradient, ours.gradient)
            gap = max(values.gap(first.loss.ravel(), ours.loss.ravel()), of_gradients, self._limit)
        layers = {
            (split_leaf(a)[0], split_leaf(b)[0]) for b, x in paired.sources.items() for a in x
        }
        likeness = sum(len(words.words(a) & words.words(b)) for a, b in layers)
        agreements = locating.agreements(links, self._limit)
        return _Trial(links, agreements, gap, likeness, len(paired.crossed()))

    def _load(self, paired: pairing.Pairing) -> None:
        """A network may come without its running statistics, so their lack is only a warning."""
        port = self._port
        with port.observer.undisturbed():
            state.import_state(port.driver, port.backend, self._saved, paired.names, strict=False)
        port.view = paired.view
