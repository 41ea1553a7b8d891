"""One set of weights as a flat vector, and how each side names, shapes and orders it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from optiframe import backend
from optiframe.backend.comparing import Habits
from optiframe.base.ops import NUMPY
from optiframe.checkpoint import fitting
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import NameMap, split_leaf
from optiframe.checkpoint.untrained import stored_value
from optiframe.params import ParamInfo
from optiframe.params.infer import words
from optiframe.params.infer.trees import describe_tree
from optiframe.params.info import each_alone

_DEFAULT = {
    "embed/embedding": (10, 8),
    "hidden/kernel": (8, 16),
    "hidden/bias": (16,),
    "norm/scale": (16,),
    "norm/bias": (16,),
    "head/kernel": (16, 6),
    "head/bias": (6,),
}
_KEPT = 4
"""An axis this short is not shrunk."""


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    infos: Sequence[ParamInfo]
    backend: str | None = None
    model: Any = None
    untrained: Container[str] = ()
    order: np.ndarray | None = None
    """For each element here, its place in the flat vector. None if the orders are the same."""
    is_stand_in: bool = False
    """Nobody gave a model, so the names are not those that a spec's patterns are meant for."""
    positions: Sequence[int] | None = None
    """The positions of `infos` among the model's parameters, if some are left out."""

    @classmethod
    def of(cls, model: Any) -> "View":
        """The view of a model. Without one, it is of a small built-in network with every role."""
        if model is None:
            return cls(describe_tree(_DEFAULT), is_stand_in=True)
        found = backend.detect(model)
        infos, _, untrained = found.describe(model, None)
        if not any(math.prod(info.shape) for info in infos):
            raise ValueError("params: there are no parameters to compare on")
        statistics = {info.name for info in infos if info.is_statistic}
        frozen = {info.name for info in infos if info.name in untrained}
        return cls(infos, found.name, model, statistics | frozen)

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [math.prod(info.shape) for info in self.infos]

    @functools.cached_property
    def trained(self) -> np.ndarray:
        """For each tensor, whether it is trained."""
        return np.array([info.name not in self.untrained for info in self.infos])

    @functools.cached_property
    def _spans(self) -> list[slice]:
        return [*itertools.starmap(slice, itertools.pairwise([0, *np.cumsum(self.sizes).tolist()]))]

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """Cuts the flat vector into a new array for each parameter."""
        own = vector.copy() if self.order is None else vector[self.order]
        return [own[at].reshape(x.shape) for at, x in zip(self._spans, self.infos, strict=True)]

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        own = np.concatenate(arrays, axis=None)
        if self.order is None:
            return own
        vector = np.empty_like(own)
        vector[self.order] = own
        return vector

    def norms(self, vectors: np.ndarray) -> np.ndarray:
        """Each trained tensor's norm along the last axis. The view must have no `order`."""
        norms = np.zeros((*vectors.shape[:-1], len(self.infos)))
        is_filled = np.array(self.sizes) > 0
        starts = [span.start for span in itertools.compress(self._spans, is_filled)]
        with np.errstate(all="ignore"):
            norms[..., is_filled] = np.sqrt(np.add.reduceat(np.square(vectors), starts, axis=-1))
        return np.where(self.trained, norms, 0.0)

    def all_named(self) -> "View":
        """The same view, in which patterns also match the parameters that have only a position."""
        infos = [dataclasses.replace(x, named=True) for x in self.infos]
        return dataclasses.replace(self, infos=infos)

    def training_only(self, other: "View") -> "View":
        """The same view, which also leaves untrained what `other` does."""
        kept = self.trained & self.flags_from(other, other.trained)
        names = {info.name for info in itertools.compress(self.infos, ~kept)}
        return dataclasses.replace(self, untrained=names)

    def cut_to(self, other: "View") -> "View":
        """A view of only the tensors that `other` trains, with a shorter vector."""
        positions = np.flatnonzero(self.flags_from(other, other.trained)).tolist()
        places = self.places()
        kept = np.concatenate([places[i] for i in positions], axis=None)
        infos = [self.infos[i] for i in positions]
        order = None if self.order is None else kept.argsort().argsort()
        return dataclasses.replace(self, infos=infos, order=order, positions=positions)

    def flags_from(self, other: "View", flags: Iterable[Any]) -> np.ndarray:
        """For each tensor here, whether it has an element of one that is flagged in `other`."""
        marks = other.join([*map(np.full, other.sizes, flags)])
        return np.array([x.any() for x in self.split(marks)])

    def places(self) -> list[np.ndarray]:
        return self.split(np.arange(sum(self.sizes)))

    def shrunk(self) -> "View":
        """The same view with short axes. Equal axes stay equal, so that layers still pair."""
        lengths = sorted({n for info in self.infos for n in info.slice_shape if n > _KEPT})
        short = {n: _KEPT + rank for rank, n in enumerate(lengths, 1)}
        return dataclasses.replace(self, infos=[_shrunk(info, short) for info in self.infos])

    def ported(self, name: str, habits: Habits | None) -> "View":
        """The same weights, named and laid out as the layers of the backend `name` hold them."""
        if name == self.backend or habits is None:
            return self
        infos = [_ported(info, habits) for info in self.infos]
        if len({info.name for info in infos}) < len(infos):
            infos = list(self.infos)
        pairs = list(zip(self.infos, infos, strict=True))
        order = [
            new.from_canonical(NUMPY, old.to_canonical(NUMPY, places)).ravel()
            for (old, new), places in zip(pairs, self.places(), strict=True)
        ]
        untrained = {new.name for old, new in pairs if old.name in self.untrained}
        return View(infos, name, None, untrained, np.concatenate(order))

    def laid_over(
        self, first: "View", names: NameMap, flatten: Flatten
    ) -> tuple["View", fitting.Fitting]:
        """This view over the vector of `first`, paired as a load of its checkpoint would be."""
        entries = {
            info.name: fitting.form(info) | {"value": info.to_canonical(NUMPY, places)}
            for info, places in zip(first.infos, first.places(), strict=True)
        }
        backends = str(first.backend), str(self.backend)
        fit = fitting.Fitting(entries, self.infos, backends, (), names, flatten)
        order = np.concatenate([stored_value(fit, info) for info in self.infos], axis=None)
        return dataclasses.replace(self, order=order), fit


def _shrunk(info: ParamInfo, short: dict[int, int]) -> ParamInfo:
    if 0 in info.shape:
        return info
    canonical = (*info.stack_shape, *(short.get(n, n) for n in info.slice_shape))
    shape = [1] * len(info.shape)
    for length, axes in zip(canonical, info.layout, strict=True):
        if axes:
            shape[axes[-1]] *= length
    return dataclasses.replace(info, shape=tuple(shape), canonical_shape=canonical)


def _ported(info: ParamInfo, habits: Habits) -> ParamInfo:
    if info.bare or info.role == "other":
        return info
    layer, leaf = split_leaf(info.name)
    is_shift = info.role == "norm" and leaf in ("bias", "beta", "offset")
    if leaf.isalpha():  # Not `weight_ih_l0`, which has company.
        gain_or_shift = habits.shift if is_shift else habits.gain
        leaves = {"kernel": habits.kernel, "embedding": habits.embedding, "norm": gain_or_shift}
        leaf = leaves.get(info.role, "bias")
    name = habits.separator.join([*(words.parts(layer) if layer else ()), leaf])
    if info.role != "kernel" or info.stacked:
        return dataclasses.replace(info, name=name)
    outputs, inputs, *window = shape = info.canonical_shape
    if habits.outputs_first:
        return ParamInfo.of_layer(name, shape, info.role)
    layout = [[-1], [-2], *each_alone(range(len(window)))]
    return ParamInfo.of_layer(name, (*window, inputs, outputs), info.role, layout)


def relative(gaps: np.ndarray, sizes: np.ndarray, floor: Any) -> np.ndarray:
    """Gaps over sizes. A gap up to `floor` is rounding and gives 0, and a NaN gives infinity."""
    with np.errstate(all="ignore"):
        ratios = np.where(gaps <= floor, 0.0, gaps / sizes)
    return np.where(np.isnan(ratios), np.inf, ratios)
