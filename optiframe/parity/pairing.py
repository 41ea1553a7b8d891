"""Pairs a port's parameters with the first network's, and gives the port their values.

Layers of equal roles and shapes are paired in the order in which they are used. Two towers may be
used in either order, so a layer's place also counts the head that it leads to. Other pairings are
then tried until the first forward pass agrees.
"""

import collections
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optiframe.backend.observing import Call
from optiframe.checkpoint import fitting, names, state
from optiframe.checkpoint.flattening import Alike, Flatten
from optiframe.checkpoint.names import (
    Checked,
    Confirmed,
    Layer,
    NameMap,
    Names,
    Side,
    is_under,
    read_names,
    split_leaf,
)
from optiframe.compare.views import View
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.params.infer import words
from optiframe.parity import locating, values
from optiframe.parity.links import Links, Pairing
from optiframe.parity.network import Evaluation, Network

_FUSED = "in_proj"
"""The prefix of the parameters in which torch fuses query, key and value."""
_MOST_SWAPS = 12
_FIRST_APART = 4
"""Only this many layers with a wrong input are examined, since the rest only follow from them."""
_OF_GRADIENTS = 0.01
"""A gap of the gradients counts by this factor, since their limit is wider than the loss's."""
_CLEARLY = 10
"""If as many layers agree, a pairing wins by making the gap this many times smaller."""


def fitted(first: View, port: View, given: NameMap, flatten: Flatten | None) -> Pairing:
    """The pairing that a checkpoint's load makes under these names, or a `CheckpointError`."""
    # A missing `flatten` is no error here, since the check shows whether one is needed.
    maps = Alike(flatten) if isinstance(flatten, Mapping) else flatten or Alike()
    view, fit = port.laid_over(first, given, maps)
    checked = Checked({**fit.whole_pairs(), **given})
    checked.flatten = dict(maps)
    sources = {name: frozenset(x.param for x, _ in pairs) for name, pairs in fit.sources.items()}
    return Pairing(checked, view, sources, fit.orders)


class Usage:
    """A network's layers, in the order in which one evaluation first used them."""

    def __init__(self, evaluation: Evaluation) -> None:
        view, self._calls = evaluation.view, evaluation.calls
        forms = {info.name: fitting.form(info) for info in view.infos}
        self.side = fitting.side_of(forms, str(view.backend), ())
        holders: dict[str, int] = {}
        for at, call in sorted(enumerate(self._calls), key=lambda x: -len(x[1].layer.params)):
            for name in call.layer.params:
                if name not in holders or self._size(holders[name]) > self._size(at):
                    holders[name] = at
        self.positions = holders
        """For each parameter, the first call of the innermost layer that holds it."""
        self._kinds: dict[int, frozenset[Any]] = {}
        self._layers: dict[int, Layer] = {}
        for kind, layers in names.layers_by_kind(self.side).items():
            for layer in layers:
                first = self.position(layer)
                if first is not None and self._size(first) == len(layer.params):
                    self._kinds[first], self._layers[first] = kind, layer
        used = sorted(self._layers)
        found = values.sources([self._calls[at] for at in used], evaluation.batch)
        self._followers: dict[int | None, list[int]] = collections.defaultdict(list)
        for at, source in zip(used, found, strict=True):
            self._followers[None if source is None else used[source]].append(at)

    def _size(self, at: int) -> int:
        return len(self._calls[at].layer.params)

    def position(self, layer: Layer) -> int | None:
        return self.positions.get(next(iter(layer.params.values())))

    def _chain(self, at: int) -> list[int]:
        """The layer and those after it, up to a fork."""
        chain = [at]
        while len(following := self._followers.get(chain[-1], ())) == 1:
            chain += following
        return chain

    def head(self, layer: Layer) -> frozenset[Any] | None:
        """The kind of the next layer in its chain that is the only one of its kind."""
        at, counts = self.position(layer), collections.Counter(self._kinds.values())
        kinds = (self._kinds[x] for x in self._chain(at)) if at in self._kinds else ()
        return next((kind for kind in kinds if counts[kind] == 1), None)

    def attentions(self) -> list[str]:
        """The innermost layers that hold a query, a key and a value."""
        meanings = {
            name: layer.meaning
            for layers in names.layers_by_kind(self.side).values()
            for layer in layers
            for name in layer.params.values()
        }

        def attends(call: Call) -> bool:
            held = call.layer.params
            return {*map(meanings.get, held)} >= {*words.QKV} or any(map(_is_fused, held))

        found = [
            call.layer.name
            for at, call in enumerate(self._calls)
            if attends(call) and not any(map(attends, values.inner_calls(self._calls, at)))
        ]
        return [name for name in dict.fromkeys(found) if name]

    def exchange(self, first: Call, second: Call) -> dict[str, str]:
        """A swap of two layers' parameters. It is empty unless they are two layers of one kind."""
        a, b = (self.positions.get(next(iter(x.layer.params), ""), -1) for x in (first, second))
        if a == b or a not in self._kinds or self._kinds[a] != self._kinds.get(b):
            return {}
        pairs = _pairs(self._layers[a], self._layers[b])
        return pairs | {target: source for source, target in pairs.items()}

    def swaps(self) -> Iterator[dict[str, str]]:
        """The swaps of two layers of one kind that share an input, with the layers after them."""
        for siblings in self._followers.values():
            for a, b in itertools.combinations(siblings, 2):
                if self._layers[a].meaning or self._layers[b].meaning:
                    continue
                swap: dict[str, str] = {}
                for x, y in zip(self._chain(a), self._chain(b), strict=False):
                    if not (more := self.exchange(self._calls[x], self._calls[y])):
                        break
                    swap |= more
                if swap:
                    yield swap


def by_use(first: Usage, port: Usage, given: NameMap) -> names.Confirmed:
    """The pairs in `given`, and those that the order of use adds. A load's rules pair the rest."""
    found: dict[str, Any] = {}
    theirs, ours = first.side, port.side
    if any(map(_is_fused, (*theirs.params, *ours.params))):
        a, b = first.attentions(), port.attentions()
        if len(a) == len(b) and not any(names.is_under(x, y) for x in given for y in a):
            found |= dict(zip(a, b, strict=True))
    found |= given
    targets = [x if isinstance(x, str) else x[0] for x in found.values()]
    theirs, ours = _without(theirs, [*found]), _without(ours, targets)
    our_kinds = names.layers_by_kind(ours)
    for kind, layers in names.layers_by_kind(theirs).items():
        for source, target in _in_order((first, port), layers, our_kinds[kind]):
            found |= _pairs(source, target)
    theirs, ours = theirs.without(found), ours.without(x for x in found.values() if type(x) is str)
    loose = _loose(ours)
    for shape, sources in _loose(theirs).items():
        if len(sources) == len(loose[shape]) == 1:
            found[sources[0]] = loose[shape][0]
    return names.Confirmed(found)


def _is_fused(name: str) -> bool:
    return split_leaf(name)[1].startswith(_FUSED)


def _pairs(source: Layer, target: Layer) -> dict[str, str]:
    return {name: target.params[kind] for kind, name in source.params.items()}


def _without(side: Side, taken: Sequence[str]) -> Side:
    """The side without the parameters and layers that `taken` names."""
    return side.without(
        name for name in side.params if any(name == x or names.is_under(name, x) for x in taken)
    )


def _in_order(
    usages: tuple[Usage, Usage], theirs: list[Layer], ours: list[Layer]
) -> list[tuple[Layer, Layer]]:
    """Pairs layers of one kind by their order of use. The list is empty if that cannot be done."""
    if len(theirs) == len(ours) == 1:
        return [(theirs[0], ours[0])]
    sides = list(zip(usages, (theirs, ours), strict=True))
    positions = [{usage.position(x) for x in layers} - {None} for usage, layers in sides]
    if not len(theirs) == len(ours) == len(positions[0]) == len(positions[1]):
        return []
    for with_meaning, with_head in ((True, True), (True, False), (False, False)):
        a, b = (_grouped(usage, layers, with_meaning, with_head) for usage, layers in sides)
        if {key: len(x) for key, x in a.items()} == {key: len(x) for key, x in b.items()}:
            break
    return [pair for key in a for pair in zip(a[key], b[key], strict=True)]


def _grouped(
    usage: Usage, layers: list[Layer], with_meaning: bool, with_head: bool
) -> dict[Any, list[Layer]]:
    groups = collections.defaultdict(list)
    for layer in sorted(layers, key=lambda x: usage.position(x) or 0):
        meaning = layer.meaning if with_meaning and layer.meaning in words.QKV else None
        groups[meaning, usage.head(layer) if with_head and not meaning else None].append(layer)
    return groups


def _loose(side: Side) -> dict[tuple[int, ...], list[str]]:
    """The arrays that belong to no layer, such as a policy's log-std, by their shapes."""
    found = collections.defaultdict(list)
    for name, param in side.params.items():
        if param.bare or param.role in ("other", "embedding"):
            found[names.squeezed(param.shape)].append(name)
    return found


class _Candidate(NamedTuple):
    links: Links
    agreements: int
    gap: float
    """The gap of the losses, or of the gradients if that counts for more."""
    likeness: int
    """The number of words that the names of paired layers share."""
    crossings: int
    """The number of layers that are paired against their names."""

    def beats(self, other: "_Candidate") -> bool:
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
        """The links of the first pass under the best pairing. The port keeps that pairing."""
        first, port, given = self._first, self._port, read_names(names)
        self._flatten = given.flatten if isinstance(given, Checked) and flatten is None else flatten
        usage = Usage(port.watched(port.evaluate(port.weights(), first.batch)))
        best = self._first_choice(by_use(Usage(first), usage, given), given)
        self._told = [x if isinstance(x, str) else x[0] for x in given.values()]
        best = self._repaired(best, usage)
        for swap in itertools.islice(filter(self._is_free, usage.swaps()), _MOST_SWAPS):
            if best.gap <= self._limit:
                break
            best = self._repaired(self._better(best, swap), usage)
        self._load(best.links.pairing)
        return best.links

    def _first_choice(self, used: NameMap, given: NameMap) -> _Candidate:
        """The pairing by the order of use, unless a checkpoint's rules do better."""
        try:
            best = self._tried(self._fitted(used))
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

    def _repaired(self, candidate: _Candidate, usage: Usage) -> _Candidate:
        """Swaps layers of one kind while one of them gets the input that is meant for another.

        That happens where branches run in another order, as a block and its shortcut may.
        """
        while swap := next(filter(self._is_free, self._misplaced(candidate.links, usage)), None):
            if (other := self._better(candidate, swap)).agreements <= candidate.agreements:
                break
            candidate = other
        return candidate

    def _misplaced(self, links: Links, usage: Usage) -> Iterator[dict[str, str]]:
        apart = [x for x in links.layers if not locating.is_near(x.input_gap, self._limit)]
        for link, other in itertools.product(apart[:_FIRST_APART], apart):
            if swap := usage.exchange(link.calls[1], other.calls[1]):
                found = values.matches(link.calls[0].inputs, other.calls[1].inputs)
                if locating.is_near(values.widest(found), self._limit):
                    yield swap

    def _is_free(self, swap: Mapping[str, str]) -> bool:
        """Whether the user's `names` leave these parameters open."""
        return not any(name == x or is_under(name, x) for name in swap for x in self._told)

    def _better(self, candidate: _Candidate, swap: Mapping[str, str]) -> _Candidate:
        pairs = candidate.links.pairing.names.items()
        swapped = Confirmed({a: swap.get(b, b) if isinstance(b, str) else b for a, b in pairs})
        try:
            other = self._tried(self._fitted(swapped))
        except CheckpointError:  # `flatten` or a layer's entry in `names` does not go with it.
            return candidate
        return other if other.beats(candidate) else candidate

    def _fitted(self, names: NameMap) -> Pairing:
        return fitted(self._first.view, self._own_view, names, self._flatten)

    def _tried(self, paired: Pairing) -> _Candidate:
        first, port = self._first, self._port
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptiframeWarning)  # The last load gives them.
            self._load(paired)
        ours = port.watched(port.evaluate(first.weights, first.batch))
        links, gap = Links(first, ours, paired, self._labels), math.inf
        if ours.loss.size == first.loss.size:
            of_gradients = _OF_GRADIENTS * values.gap(first.gradient, ours.gradient)
            gap = max(values.gap(first.loss.ravel(), ours.loss.ravel()), of_gradients, self._limit)
        likeness = sum(len(words.words(a) & words.words(b)) for a, b in paired.layers())
        agreements = locating.agreements(links, self._limit)
        return _Candidate(links, agreements, gap, likeness, len(paired.crossed()))

    def _load(self, paired: Pairing) -> None:
        """Loads the first network's state. A lack of running statistics is only a warning."""
        port = self._port
        with port.observer.undisturbed():
            state.import_state(port.driver, port.backend, self._saved, paired.names, strict=False)
        port.view = paired.view
