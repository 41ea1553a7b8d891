"""The calls of two networks that correspond, with the gaps between their values."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.backend.observing import Call, Value
from optiframe.checkpoint.flattening import INPUTS, OUTPUTS, Order
from optiframe.checkpoint.names import Checked, split_leaf
from optiframe.compare.views import View
from optiframe.params.infer import words
from optiframe.parity import values
from optiframe.parity.network import Evaluation
from optiframe.parity.values import Window

_MOST_PADDING = 32
"""The most zeros that count as padding, on all sides of a map together."""
_NEAR = 1e-3
"""Calls of a shared layer whose inputs are this near are taken for the same one."""
_ROUNDINGS = 100


class Pairing(NamedTuple):
    names: Checked
    view: View
    """The port's view, laid over the first network's vectors."""
    sources: Mapping[str, frozenset[str]]
    """For each of the port's parameters, the first network's parameters that it is made of."""
    orders: Mapping[str, Sequence[Order]]

    def layers(self) -> list[tuple[str, str]]:
        """The names of the paired layers, the first network's and then the port's."""
        params = ((a, b) for b, sources in self.sources.items() for a in sorted(sources))
        return list(dict.fromkeys((split_leaf(a)[0], split_leaf(b)[0]) for a, b in params))

    def crossed(self) -> list[str]:
        """The pairs of layers that have each other's names, as `mu -> std` and `std -> mu` do.

        Only the parts of a name that both networks use count, so `q1.0` is named as `q1/Dense_0`.
        """
        layers = self.layers()
        theirs = {part for a, _ in layers for part in words.parts(a)}
        shared = theirs & {part for _, b in layers for part in words.parts(b)}

        def key(name: str) -> tuple[str, ...]:
            return tuple(part for part in words.parts(name) if part in shared)

        found = [(a, b) for a, b in layers if key(a) and key(a) != key(b)]
        while True:  # Numbers that are merely shifted form a chain with an open end, and drop out.
            taken = {key(a) for a, _ in found}
            kept = [(a, b) for a, b in found if key(b) in taken]
            if kept == found:
                return [f"{a} -> {b}" for a, b in found]
            found = kept


class Link:
    """One layer's call in the first network and in the port."""

    def __init__(self, sides: "Links", positions: tuple[int, int]) -> None:
        self.positions = positions
        first, port = sides.first.calls[positions[0]], sides.port.calls[positions[1]]
        self.calls = _unpadded(first, port), _unpadded(port, first)
        self.name = self.calls[0].layer.name or "the network"
        self.source: Link | None = None
        """The link that feeds it in the first network; None stands for the batch."""
        self.input_order: np.ndarray | None = None
        """The order that `flatten` has given the port's input features."""
        self._output_order: np.ndarray | None = None
        infos = {info.name: info for info in sides.port.view.infos} if sides.pairing.orders else {}
        for name in self.calls[1].layer.params:
            for order in sides.pairing.orders.get(name, ()):
                is_norm = infos[name].role == "norm"
                if is_norm or (infos[name].role == "kernel" and order.axis == INPUTS):
                    self.input_order = order.places
                if is_norm or order.axis == OUTPUTS:
                    self._output_order = order.places

    @functools.cached_property
    def inputs(self) -> list[values.Match]:
        first, port = self.calls
        return values.matches(first.inputs, _put_back(port.inputs, self.input_order))

    @functools.cached_property
    def outputs(self) -> list[values.Match]:
        first, port = self.calls
        return values.matches(first.outputs, _put_back(port.outputs, self._output_order))

    @property
    def input_gap(self) -> float:
        return values.widest(self.inputs) if self.calls[0].inputs else 0.0

    @property
    def output_gap(self) -> float:
        return values.widest(self.outputs)


class Links:
    """The links between two watched evaluations at the same weights."""

    def __init__(
        self, first: Evaluation, port: Evaluation, pairing: Pairing, labels: Sequence[str]
    ) -> None:
        self.first, self.port, self.pairing, self.labels = first, port, pairing, labels
        own = {info.name: frozenset([info.name]) for info in first.view.infos}
        theirs, ours = _by_key(first.calls, own), _by_key(port.calls, pairing.sources)
        groups = [(theirs[key], ours[key]) for key in theirs if key in ours]
        # Layers without parameters are told only by their kind, so their numbers have to agree.
        every = self._linked(
            [(a, b) for a, b in groups if first.calls[a[0]].layer.params or len(a) == len(b)]
        )
        spans = [range(x.positions[0] + 1, x.positions[0] + x.calls[0].inner + 1) for x in every]
        starts = [link.positions[0] for link in every[1:]] + [-1]
        self.layers = [
            x for x, span, at in zip(every, spans, starts, strict=False) if at not in span
        ]
        """The links with no other inside them, in the order of the first network."""
        self.outermost = [
            link
            for link in every
            if link not in self.layers and not any(link.positions[0] in span for span in spans)
        ]
        """The links of the whole networks, or of their largest parts that correspond."""
        found = values.sources([link.calls[0] for link in self.layers], first.batch)
        for link, source in zip(self.layers, found, strict=True):
            link.source = None if source is None else self.layers[source]

    def _linked(self, groups: Sequence[tuple[list[int], list[int]]]) -> list[Link]:
        """Links the calls. Each group has the positions of one layer's calls in both networks.

        A shared layer may be called in another order on one side, or less often. A call that values
        do not pair gets the port's first free call after the previous link.
        """
        found: dict[int, Link] = {}
        candidates: dict[int, list[int]] = {}
        for theirs, ours in groups:
            free = list(ours)
            candidates |= dict.fromkeys(theirs, free)
            if len(theirs) + len(ours) > 2:
                found |= self._by_values(theirs, free)
        links: list[Link] = []
        for at, free in sorted(candidates.items()):
            if at in found:
                links.append(found[at])
            elif free:
                last = links[-1].positions[1] if links else -1
                other = next((x for x in free if x > last), free[0])
                free.remove(other)
                links.append(Link(self, (at, other)))
        return links

    def _by_values(self, theirs: list[int], free: list[int]) -> dict[int, Link]:
        """Links equal calls first, and then near ones. It takes the port's calls out of `free`."""
        rounding = _ROUNDINGS * float(np.finfo(self.first.weights.dtype).eps)
        found: dict[int, Link] = {}
        limits = (rounding, rounding), (rounding, math.inf), (_NEAR, math.inf)
        for of_inputs, of_outputs in limits:
            for at in [x for x in theirs if x not in found]:
                for link in (Link(self, (at, other)) for other in free):
                    if link.input_gap <= of_inputs and link.output_gap <= of_outputs:
                        found[at] = link
                        free.remove(link.positions[1])
                        break
        return found

    def followers(self, link: Link) -> list[Link]:
        return [other for other in self.layers if other.source is link]


def _by_key(calls: Sequence[Call], sources: Mapping[str, frozenset[str]]) -> dict[Any, list[int]]:
    """The positions of calls by their parameters, as the first network names those.

    A container around a single layer may add an activation, so only the layer counts.
    """
    found: dict[Any, list[int]] = collections.defaultdict(list)
    for at, call in enumerate(calls):
        params, inner = call.layer.params, values.inner_calls(calls, at)
        if params and not any(len(x.layer.params) == len(params) for x in inner):
            found[frozenset().union(*(sources[name] for name in params))].append(at)
        elif not params and call.layer.kind and not inner:
            found[call.layer.kind].append(at)
    return found


def _unpadded(call: Call, other: Call) -> Call:
    """The call without the zeros around its input that `other` lacks, which become its padding."""
    if not all("window" in x.layer.settings and len(x.inputs) == 1 for x in (call, other)):
        return call
    settings, (value,) = call.layer.settings, call.inputs
    theirs, axes = other.inputs[0].array, _map_axes(call)
    lengths = [value.array.shape[axis] for axis in axes]
    wanted = [theirs.shape[axis] for axis in _map_axes(other)]
    if len(lengths) != len(wanted) or not 0 < sum(lengths) - sum(wanted) <= _MOST_PADDING:
        return call
    best, least = call, math.inf
    offsets = [range(a - b + 1) for a, b in zip(lengths, wanted, strict=True)]
    for starts in itertools.product(*offsets):
        index = [slice(None)] * value.array.ndim
        for axis, start, length in zip(axes, starts, wanted, strict=True):
            index[axis] = slice(start, start + length)
        inside = values.changed(value, operator.itemgetter(tuple(index)))
        if np.count_nonzero(inside.array) < np.count_nonzero(value.array):
            continue
        if (gap := values.widest(values.matches(other.inputs, [inside]))) < least:
            own = np.array(Window.of(settings, lengths).padding)
            more = np.transpose([starts, np.subtract(lengths, wanted) - starts])
            layer = call.layer._replace(settings={**settings, "padding": (own + more).tolist()})
            best, least = call._replace(layer=layer, inputs=[inside]), gap
    return best


def _map_axes(call: Call) -> range:
    rank = call.inputs[0].array.ndim
    return range(2, rank) if call.layer.settings.get("channels_first") else range(1, rank - 1)


def _put_back(found: Sequence[Value], places: np.ndarray | None) -> Sequence[Value]:
    """The values with their features in the first network's order."""
    if places is None:
        return found
    back = np.argsort(places)
    return [
        values.changed(x, lambda a: a[..., back]) if x.array.shape[-1:] == back.shape else x
        for x in found
    ]
