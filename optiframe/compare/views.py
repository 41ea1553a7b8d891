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
from optiframe.checkpoint import state
from optiframe.checkpoint.flattening import Alike
from optiframe.checkpoint.names import Names, split_leaf
from optiframe.errors import listed
from optiframe.params import ParamInfo
from optiframe.params.infer import words
from optiframe.params.infer.trees import describe_tree
from optiframe.params.info import each_alone
from optiframe.reference import ReferenceDriver
from optiframe.spec import Spec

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
    """For each element here its place in the vector, if that is another."""
    is_stand_in: bool = False
    """Nobody gave a model, so the names are not those that a spec's patterns are meant for."""
    positions: Sequence[int] | None = None
    """Those of `infos` among the model's parameters, if some of these are left out."""

    @classmethod
    def of(cls, model: Any) -> "View":
        """Of a small network with every role, if there is no model."""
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
        """A flag for each tensor."""
        return np.array([info.name not in self.untrained for info in self.infos])

    @functools.cached_property
    def _spans(self) -> list[slice]:
        return [*itertools.starmap(slice, itertools.pairwise([0, *np.cumsum(self.sizes).tolist()]))]

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """New arrays, one for each parameter."""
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
        """Of each trained tensor, along the last axis, for the view that has the vector's order."""
        norms, is_filled = (
            np.zeros((*vectors.shape[:-1], len(self.infos))),
            np.array(self.sizes) > 0,
        )
        starts = [span.start for span in itertools.compress(self._spans, is_filled)]
        with np.errstate(all="ignore"):
            norms[..., is_filled] = np.sqrt(np.add.reduceat(np.square(vectors), starts, axis=-1))
        return np.where(self.trained, norms, 0.0)

    def all_named(self) -> "View":
        """For specs of our own making, in which a position will do for a name."""
        infos = [dataclasses.replace(x, named=True) for x in self.infos]
        return dataclasses.replace(self, infos=infos)

    def training_only(self, other: "View") -> "View":
        """Without the tensors that `other` leaves untrained."""
        kept = self.trained & self.flags_from(other, other.trained)
        names = {info.name for info in itertools.compress(self.infos, ~kept)}
        return dataclasses.replace(self, untrained=names)

    def cut_to(self, other: "View") -> "View":
        """With nothing but the tensors that `other` trains, in a vector of those alone."""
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
        """With short axes, of which the same ones are equal, so that layers still pair."""
        lengths = sorted({n for info in self.infos for n in info.slice_shape if n > _KEPT})
        short = {n: _KEPT + rank for rank, n in enumerate(lengths, 1)}
        return dataclasses.replace(self, infos=[_shrunk(info, short) for info in self.infos])

    def ported(self, name: str, habits: Habits | None) -> "View":
        """As the layers of the backend `name` would hold the same weights."""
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

    def paired_with(self, first: "View", names: Names | None) -> "View":
        """Laid over another framework's model, as a checkpoint of that one would load here."""
        if statistics := [x.name for x in (*first.infos, *self.infos) if x.is_statistic]:
            raise ValueError(f"pass the parameters alone, without {listed(statistics)}")
        spec = Spec("sgd")
        source, target = (
            ReferenceDriver(spec, [x.astype(float) for x in view.places()], None, view.infos)
            for view in (first, self)
        )
        saved = state.export_state(source, str(first.backend), with_params=True)
        state.import_state(target, str(self.backend), saved, names, Alike())
        return dataclasses.replace(self, order=self.join(target.storage.read_params()).astype(int))


def _shrunk(info: ParamInfo, short: dict[int, int]) -> ParamInfo:
    if 0 in info.shape:
        return info
    canonical = (*info.stack_shape, *(short.get(n, n) for n in info.slice_shape))
    shape = [1] * len(info.shape)
    for length, axes in zip(canonical, info.layout, strict=True):
        if axes:
            shape[axes[-1]] *= length
    return dataclasses.replace(info, shape=tuple(shape), canonical_shape=canonical, earlier=None)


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
        return dataclasses.replace(info, name=name, earlier=None)
    outputs, inputs, *window = shape = info.canonical_shape
    if habits.outputs_first:
        return ParamInfo.of_layer(name, shape, info.role)
    layout = [[-1], [-2], *each_alone(range(len(window)))]
    return ParamInfo.of_layer(name, (*window, inputs, outputs), info.role, layout)


def relative(gaps: np.ndarray, sizes: np.ndarray, floor: Any) -> np.ndarray:
    """Gaps over sizes: 0 up to the floor that rounding sets, and infinite where a gap is NaN."""
    with np.errstate(all="ignore"):
        ratios = np.where(gaps <= floor, 0.0, gaps / sizes)
    return np.where(np.isnan(ratios), np.inf, ratios)
