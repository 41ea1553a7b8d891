"""Which parameter of a port is which of the first network's.

Layers of equal roles and shapes are paired in the order in which they are used. Two towers may be
used in either order, so a layer's place also counts the head that it leads to.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.backend.observing import Call
from optiframe.base.ops import NUMPY
from optiframe.checkpoint import fitting, names, untrained
from optiframe.checkpoint.flattening import Alike, Flatten, Order
from optiframe.checkpoint.names import Checked, Layer, NameMap, Side, split_leaf
from optiframe.compare.views import View
from optiframe.params.infer import words
from optiframe.parity import flow
from optiframe.parity.network import Evaluation

_FUSED = "in_proj"
"""How the names of the parameters begin that hold torch's query, key and value."""


class Pairing(NamedTuple):
    names: Checked
    view: View
    """The port's, laid over the first network's vectors."""
    sources: Mapping[str, frozenset[str]]
    """For each of the port's parameters, those that it is made of."""
    orders: Mapping[str, Sequence[Order]]

    def crossed(self) -> list[str]:
        """The pairs of layers that have each other's names, as `mu -> std` and `std -> mu` do.

        Only the parts of a name that both networks use count, so `q1.0` is named as `q1/Dense_0`.
        """
        layers = [
            (split_leaf(a)[0], split_leaf(b)[0]) for b, x in self.sources.items() for a in sorted(x)
        ]
        theirs = {part for a, _ in layers for part in words.parts(a)}
        shared = theirs & {part for _, b in layers for part in words.parts(b)}

        def key(name: str) -> tuple[str, ...]:
            return tuple(part for part in words.parts(name) if part in shared)

        found = [(a, b) for a, b in layers if key(a) and key(a) != key(b)]
        while True:  # Numbers that are merely shifted form a chain with an open end, and drop out.
            taken = {key(a) for a, _ in found}
            kept = [(a, b) for a, b in found if key(b) in taken]
            if kept == found:
                return [f"{a} -> {b}" for a, b in dict.fromkeys(found)]
            found = kept


def fitted(first: View, port: View, given: NameMap, flatten: Flatten | None) -> Pairing:
    """As a checkpoint would load under these names, or a `CheckpointError`."""
    entries = {
        info.name: fitting.form(info) | {"value": info.to_canonical(NUMPY, places)}
        for info, places in zip(first.infos, first.places(), strict=True)
    }
    backends = str(first.backend), str(port.backend)
    # A missing `flatten` is no error here, since the check shows whether one is needed.
    maps = Alike(flatten) if isinstance(flatten, Mapping) else flatten or Alike()
    fit = fitting.Fitting(entries, port.infos, backends, (), given, maps)
    order = np.concatenate([untrained.stored_value(fit, info) for info in port.infos], axis=None)
    checked = Checked({**fit.whole_pairs(), **given})
    checked.flatten = dict(maps)
    sources = {name: frozenset(x.param for x, _ in pairs) for name, pairs in fit.sources.items()}
    return Pairing(checked, dataclasses.replace(port, order=order), sources, fit.orders)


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
        found = flow.sources([self._calls[at] for at in used], evaluation.batch)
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
            if attends(call) and not any(map(attends, flow.inner_calls(self._calls, at)))
        ]
        return [name for name in dict.fromkeys(found) if name]

    def exchange(self, first: Call, second: Call) -> dict[str, str]:
        """Each one's parameters for the other's; empty unless they are two layers of one kind."""
        a, b = (self.positions.get(next(iter(x.layer.params), ""), -1) for x in (first, second))
        if a == b or a not in self._kinds or self._kinds[a] != self._kinds.get(b):
            return {}
        pairs = _pairs(self._layers[a], self._layers[b])
        return pairs | {target: source for source, target in pairs.items()}

    def swaps(self) -> Iterator[dict[str, str]]:
        """Exchanges of parameters between two alike layers with one input, and their chains."""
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
    """`given`, and what the order of use adds. A checkpoint's rules then pair the rest."""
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
    """`taken` has parameters and layers."""
    return side.without(
        name for name in side.params if any(name == x or names.is_under(name, x) for x in taken)
    )


def _in_order(
    usages: tuple[Usage, Usage], theirs: list[Layer], ours: list[Layer]
) -> list[tuple[Layer, Layer]]:
    """Of layers of one kind; empty if their use does not pair them."""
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
