"""Tries pairings of a port's layers until its first pass agrees, and gives it the first's state."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.checkpoint import state
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Checked, Confirmed, NameMap, Names, read_names, split_leaf
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.params import words
from optiframe.parity import locating, pairing, values
from optiframe.parity.links import Links
from optiframe.parity.network import Evaluation, Network

_MOST_SWAPS = 12
_CLEARLY = 10
"""A pairing under which the same layers agree is better if it brings the loss so much nearer."""


class _Trial(NamedTuple):
    links: Links
    agreements: int
    gap: float
    """Of the losses."""
    likeness: int
    """The number of words that the names of paired layers share."""

    def beats(self, other: "_Trial") -> bool:
        if self.agreements != other.agreements:
            return self.agreements > other.agreements
        if _CLEARLY * min(self.gap, other.gap) < max(self.gap, other.gap):
            return self.gap < other.gap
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
        self._labels, self._limit, self._own_view = labels, limit, port.view

    def chosen(self, names: Names | None, flatten: Flatten | None) -> Links:
        """The first pass of both under the best pairing, which the port is left with."""
        first, port, given = self._first, self._port, read_names(names)
        self._flatten = given.flatten if isinstance(given, Checked) and flatten is None else flatten
        usage = pairing.Usage(port.watched(port.evaluate(port.weights(), first.batch)))
        best = self._first_choice(pairing.by_use(pairing.Usage(first), usage, given), given)
        told = {x if isinstance(x, str) else x[0] for x in given.values()}
        swaps = (x for x in usage.swaps() if told.isdisjoint([*x, *(split_leaf(n)[0] for n in x)]))
        for swap in itertools.islice(swaps, _MOST_SWAPS):
            if best.gap <= self._limit:
                break
            pairs = best.links.pairing.names.items()
            swapped = Confirmed({a: swap.get(b, b) if isinstance(b, str) else b for a, b in pairs})
            with contextlib.suppress(CheckpointError):
                if (other := self._tried(swapped)).beats(best):
                    best = other
        self._load(best.links.pairing)
        return best.links

    def _first_choice(self, by_use: NameMap, given: NameMap) -> _Trial:
        """By the order of use, unless a checkpoint's rules do better."""
        try:
            best = self._tried(by_use)
        except CheckpointError:
            return self._tried(Confirmed(given))
        if best.gap > self._limit or best.agreements < 2 * len(best.links.layers):
            with contextlib.suppress(CheckpointError):
                if (other := self._tried(Confirmed(given), best)).beats(best):
                    return other
        return best

    def _tried(self, names: NameMap, known: _Trial | None = None) -> _Trial:
        first, port = self._first, self._port
        paired = pairing.fitted(first.view, self._own_view, names, self._flatten)
        if known and np.array_equal(paired.view.order, known.links.pairing.view.order):
            return known
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptiframeWarning)  # The last load gives them.
            self._load(paired)
        ours = port.watched(port.evaluate(first.weights, first.batch))
        links, gap = Links(first, ours, paired, self._labels), math.inf
        if ours.loss.size == first.loss.size:
            gap = max(values.gap(first.loss.ravel(), ours.loss.ravel()), self._limit)
        layers = {
            (split_leaf(a)[0], split_leaf(b)[0]) for b, x in paired.sources.items() for a in x
        }
        likeness = sum(len(words.words(a) & words.words(b)) for a, b in layers)
        return _Trial(links, locating.agreements(links, self._limit), gap, likeness)

    def _load(self, paired: pairing.Pairing) -> None:
        """A network may come without its running statistics, so their lack is only a warning."""
        port = self._port
        with port.observer.undisturbed():
            state.import_state(port.driver, port.backend, self._saved, paired.names, strict=False)
        port.view = paired.view
