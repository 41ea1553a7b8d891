"""Bringing saved parameters to the names, stacks and axes that they have here.

"Here" and "ours" mean the model that is loading, and "theirs" means the saved one.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.checkpoint import flattening, mirroring, pieces
from optiframe.checkpoint.names import (
    Confirmed,
    GuessError,
    Names,
    Param,
    Side,
    keeps_order,
    line,
    match,
    read_names,
    split_leaf,
    squeezed,
)
from optiframe.checkpoint.pieces import Cut, Piece
from optiframe.errors import CheckpointError, listed
from optiframe.params import ParamInfo
from optiframe.params.info import OUTPUTS
from optiframe.state import compact

Entry = Mapping[str, Any]
"""A parameter's `form`, with its `value`, its `slots` and whatever else was saved for it."""

_FORM = ("role", "shape", "axes", "stacked", "stored", "outputs_guessed")


def form(info: ParamInfo) -> dict[str, Any]:
    """The description of a parameter in a file, by which another model finds its counterpart."""
    axes = None if info.bare else list(info.axes)
    shape, stored = list(info.canonical_shape), list(info.shape)
    values = info.role, shape, axes, info.stacked, stored, OUTPUTS in info.doubts
    return dict(zip(_FORM, values, strict=True))


def info_of(name: str, entry: Entry) -> ParamInfo:
    """The inverse of `form`."""
    stored = tuple(entry["stored"])
    return ParamInfo(
        name,
        stored,
        entry["role"],
        tuple(entry["axes"] or range(len(stored))),
        tuple(entry["shape"]),
        bare=entry["axes"] is None,
        stacked=entry["stacked"],
        doubts=(OUTPUTS,) if entry["outputs_guessed"] else (),
    )


def side_of(entries: Mapping[str, Entry], backend: str, used: Sequence[str]) -> Side:
    params = {
        name: Param(x["role"], tuple(x["shape"]), x["axes"] is None, x.get("stacked", 0))
        for name, x in entries.items()
    }
    return Side(params, backend, used)


class Fitting:
    """Pairs a file's entries with parameters, and makes each one's entry when it is asked for.

    A load thus holds one parameter's arrays at a time. `lead` is the shape of an ensemble's axis.
    `backends` and `used` (see `Side.used`) give the saved side first.
    """

    def __init__(
        self,
        saved: Mapping[str, Entry],
        infos: Sequence[ParamInfo],
        backends: tuple[str, str],
        lead: tuple[int, ...],
        names: Names | None = None,
        flatten: flattening.Flatten | None = None,
        used: tuple[Sequence[str], Sequence[str]] = ((), ()),
    ) -> None:
        self._saved, self._names, self._lead = saved, read_names(names), lead
        self._infos = {info.name: info for info in infos}
        self._same_backend = backends[0] == backends[1]
        self._read: tuple[str, dict[str, np.ndarray]] = ("", {})
        ours = side_of({info.name: form(info) for info in infos}, backends[1], used[1])
        theirs, here, pairs = self._paired(side_of(saved, backends[0], used[0]), ours)
        self.sources: dict[str, list[tuple[Piece, Piece]]] = {name: [] for name in self._infos}
        """For each parameter, pairs of a saved piece and its place."""
        for source, target in pairs.items():
            place = here.pieces[target]
            self.sources[place.param].append((theirs.pieces[source], place))
        declared = list(infos)
        if keeps_order(backends[0]) and not keeps_order(backends[1]):
            positions = {name: position for position, name in enumerate(saved)}
            declared.sort(key=lambda info: positions[self._source_of(info.name)])
        self.orders = flattening.orders(flatten, saved, declared)
        """For each parameter beside a flattened map, how it is reordered."""
        self._mirrored = {name for name in self._infos if self._is_mirrored(name)}
        if not isinstance(self._names, Confirmed):
            self._refuse_thirds(
                {a: b for a, b in pairs.items() if _splits(theirs.pieces[a], here.pieces[b])}
            )
            self._refuse_squares()

    def _paired(self, saved: Side, ours: Side) -> tuple[Cut, Cut, dict[str, str]]:
        try:
            return pieces.uncut(saved), pieces.uncut(ours), match(saved, ours, self._names)
        except GuessError:
            raise
        except CheckpointError:
            given = {a: b if isinstance(b, str) else b[0] for a, b in self._names.items()}
            theirs, here = pieces.cut(saved, ours, (given, set(given.values())))
            renamed = any(
                len(x.pieces) != len(side.params) or not _keeps_leaves(x)
                for x, side in ((theirs, saved), (here, ours))
            )
            if not renamed:
                raise
        return theirs, here, match(theirs.side, here.side, self._names)

    def _source_of(self, name: str) -> str:
        return self.sources[name][0][0].param

    def _told_axes(self, source: str) -> Sequence[int] | None:
        target = self._names.get(source, "")
        return None if isinstance(target, str) else target[1]

    def _refuse_thirds(self, pairs: Mapping[str, str]) -> None:
        """Refuse to guess a fused layer's order. `pairs` links its thirds with separate layers."""
        layers = {
            split_leaf(a)[0]: split_leaf(b)[0] for a, b in pairs.items() if a not in self._names
        }
        if guessed := {a: b for a, b in layers.items() if a not in self._names}:
            raise GuessError(
                "a fused layer's outputs may be all queries, then all keys, then all values, or be "
                "interleaved by head, and no shape shows which. If they are in that order, pass "
                f'{line(self._names, guessed)} or names="in_order".'
            )

    def _refuse_squares(self) -> None:
        """Refuse square kernels with guessed outputs, since shapes cannot show a wrong guess."""
        guessed = {}
        for name, info in self._infos.items():
            source = self._source_of(name)
            entry = self._saved[source]
            is_guessed = OUTPUTS in info.doubts or entry.get("outputs_guessed")
            matrices = (info.slice_shape[:2], entry["shape"][entry.get("stacked", 0) :][:2])
            is_square = any(len(x) == 2 and x[0] == x[1] for x in matrices)
            has_same_leaf = split_leaf(source)[1] == split_leaf(name)[1]
            is_alike = has_same_leaf and entry.get("stored") == [*info.shape]
            is_told = self._told_axes(source) is not None
            if is_guessed and is_square and not (is_told or (self._same_backend and is_alike)):
                guessed[source] = (name, _guessed_axes(source, entry, info))
        if not guessed:
            return
        remedy = 'names="in_order" accepts the guess'
        if guessed.keys() <= self.whole_pairs().keys():
            remedy += f", as does {line(self._names, guessed)}, where other axes correct it"
        raise GuessError(
            "it is a guess which axis holds the outputs of these square kernels: "
            f"{listed(f'{a} -> {b}' for a, (b, _) in guessed.items())}. State their outputs in the "
            f"spec's parameters, on the side whose custom module holds them. Or {remedy}."
        )

    def _is_mirrored(self, name: str) -> bool:
        source, stacked = self._source_of(name), self._infos[name].stacked
        theirs = mirroring.Kernel.of(source, self._saved[source])
        ours = mirroring.Kernel.of(name, form(self._infos[name]))
        if not (theirs and ours) or theirs.is_of_gradient(ours) == ours.is_of_gradient(theirs):
            return False
        if (axes := self._told_axes(source)) is not None:
            return list(axes) == sorted(axes)  # With `transpose_kernel` the channels change places.
        is_same_layer = self._same_backend and source == name  # `_check_layout` refuses that.
        is_open = theirs.may_be_either or ours.may_be_either
        if is_open and not (is_same_layer or isinstance(self._names, Confirmed)):
            straight = tuple(range(stacked + len(ours.shape)))
            turned = (*straight[:stacked], stacked + 1, stacked, *straight[stacked + 2 :])
            raise GuessError(
                f"{source} -> {name} is a transposed convolution with as many inputs as outputs, "
                "so no shape shows whether flax's has transpose_kernel. Without it, pass "
                f'{line(self._names, {source: (name, straight)})} or names="in_order"; with it, '
                f"the axes are {turned}."
            )
        return True

    def whole_pairs(self) -> dict[str, str]:
        """The name here of each saved parameter that is neither cut nor joined with another."""
        every = (pair for pairs in self.sources.values() for pair in pairs)
        return {source.param: place.param for source, place in every if not (source.at or place.at)}

    def in_reading_order(self, infos: Mapping[int, ParamInfo]) -> list[int]:
        """The keys of `infos`, sorted so that those cut from one saved parameter are together."""
        return sorted(infos, key=lambda at: self.sources[infos[at].name][0][0].param)

    def plain_data(self, name: str) -> dict[str, Any]:
        """The entry of a parameter here, without its arrays."""
        first, *rest = (source.param for source, _ in self.sources[name])
        for other in rest:
            self._check_alike(name, first, other)
        return {key: x for key, x in self._saved[first].items() if key not in ("value", "slots")}

    def value(self, name: str) -> Any:
        """The weight of a parameter here, without reading its slots."""
        return self.entry(name, with_slots=False)["value"]

    def entry(
        self,
        name: str,
        factors: Container[str] = (),
        carried: Container[str] = (),
        with_slots: bool = True,
    ) -> dict[str, Any]:
        """The entry of a parameter here, with its arrays in memory and in the canonical layout.

        Slots are shaped like the parameter, except the rule's `factors` and `carried` scalars.
        """
        info, pairs = self._infos[name], self.sources[name]
        first, entry = self._saved[pairs[0][0].param], self.plain_data(name)
        is_whole = len(pairs) == 1 and not (pairs[0][0].at or pairs[0][1].at)
        turn = self._turning(pairs[0][0].param, info) if is_whole else None

        def array(slot: str | None) -> Any:
            what, is_factor = f"the {slot or 'value'} of {name}", slot in factors
            if slot in carried:
                return self._common(what, name, slot)
            if turn:
                x = turn(what, _held(what, first, slot), is_factor)
            else:
                x = self._assembled(what, info, slot, is_factor)
            if name in self._mirrored:
                x = mirroring.mirrored(what, x, info, self._lead)
            for order in self.orders.get(name, ()):
                x = flattening.reordered(what, x, order, is_factor)
            return x

        if with_slots and "slots" in first:
            entry["slots"] = {slot: array(slot) for slot in first["slots"]}
        return entry | ({"value": array(None)} if "value" in first else {})

    def _common(self, what: str, name: str, slot: str | None) -> np.ndarray:
        first, *rest = (_held(what, self._saved[x.param], slot) for x, _ in self.sources[name])
        if not all(np.array_equal(first, other) for other in rest):
            raise CheckpointError(f"{what} differs between the layers that it is made of")
        return first

    def _check_alike(self, name: str, a: str, b: str) -> None:
        first, second = (
            {k: set(x) if k == "slots" else x for k, x in self._saved[n].items() if k != "value"}
            for n in (a, b)
        )
        for key in sorted({*first, *second} - {*_FORM}):
            if first.get(key) != second.get(key):
                raise CheckpointError(
                    f"{a} and {b} are both part of {name} here, but were saved with other {key}: "
                    f"{first.get(key)} and {second.get(key)}"
                )

    def _assembled(
        self, what: str, info: ParamInfo, slot: str | None, is_factor: bool
    ) -> np.ndarray:
        lead, result = (slice(None),) * len(self._lead), None
        for source, place in self.sources[info.name]:
            x = self._source_array(what, source.param, slot)
            if is_factor and (source.is_third or place.is_third):
                raise CheckpointError(
                    f"{what} belongs to the whole fused matrix, so it cannot be split or joined"
                )
            try:
                x = x[(*lead, *source.at)]
                if result is None:
                    stack = (*self._lead, *info.stack_shape)
                    rank = len(stack) - sum(isinstance(at, int) for at in place.at)
                    rest = x.shape[rank:] if is_factor else info.slice_shape
                    result = np.empty((*stack, *rest), x.dtype)
                result[(*lead, *place.at)] = x.reshape(result[(*lead, *place.at)].shape)
            except (IndexError, ValueError) as error:
                raise CheckpointError(f"{what} does not have its parameter's shape") from error
        assert result is not None
        return result

    def _source_array(self, what: str, param: str, slot: str | None) -> np.ndarray:
        """Read a saved array. The last parameter's are cached, since more may be cut from them."""
        if self._read[0] != param:
            self._read = param, {}
        if (key := f"/{slot or ''}") not in self._read[1]:
            self._read[1][key] = _held(what, self._saved[param], slot)
        return self._read[1][key]

    def _turning(self, source: str, info: ParamInfo) -> Callable[..., np.ndarray]:
        """A function that brings a whole saved parameter's arrays to the layout here."""
        entry, target, lead = self._saved[source], self._names.get(source, ""), self._lead
        shape = tuple(entry["shape"])
        axes = tuple(entry["axes"] or range(len(entry.get("stored", shape))))
        steps: list[Callable[..., Any]]
        if not isinstance(target, str):
            if sorted(target[1]) != list(range(len(shape))):
                raise CheckpointError(
                    f"names: {target[1]} is not an order of the {len(shape)} axes of {source}"
                )
            theirs = ParamInfo.of_layer(source, shape, "", [[axis] for axis in target[1]])
            steps, reached = [theirs.to_canonical], theirs.canonical_shape
            is_same = theirs.axes == tuple(sorted(theirs.axes))
        elif _goes_as_stored(source, entry, info):
            theirs = ParamInfo(source, info.shape, "", axes, shape)
            steps, reached = [theirs.from_canonical, info.to_canonical], info.canonical_shape
            is_same = (axes, shape) == (info.axes, info.canonical_shape)
        elif _only_broadcasts(entry, info):
            steps = [lambda _, x, lead: x.reshape(lead + info.canonical_shape)]
            reached, is_same = info.canonical_shape, False
        else:
            _check_layout(source, entry, info, self._same_backend)
            steps, reached, is_same = [], shape, True
        same_shape(info.name, reached, info.canonical_shape)

        def turn(what: str, x: np.ndarray, is_factor: bool) -> np.ndarray:
            if is_factor and not is_same:
                raise CheckpointError(f"names: {what} is a factor, which cannot be transposed")
            if x.shape == lead + shape and not is_factor:
                for step in steps:
                    x = step(NUMPY, x, lead)
            return x

        return turn


def _keeps_leaves(side: Cut) -> bool:
    return all(split_leaf(n)[1] == split_leaf(x.param)[1] for n, x in side.pieces.items())


def _splits(source: Piece, place: Piece) -> bool:
    return source.is_third != place.is_third


def _held(what: str, entry: Entry, slot: str | None) -> np.ndarray:
    if slot is None:
        return _numbers(what, entry["value"])
    return np.asarray(compact.unpacked(_numbers(what, entry["slots"][slot])))


def _goes_as_stored(source: str, entry: Entry, info: ParamInfo) -> bool:
    """Whether to copy an array as stored: both sides name it alike, but one knows no layout."""
    leaf = split_leaf(source)[1]
    is_alike = leaf == split_leaf(info.name)[1] and tuple(entry.get("stored", ())) == info.shape
    is_alike = is_alike and math.prod(entry["shape"]) == math.prod(info.shape)
    if not is_alike or "stored" not in entry or not (info.bare or entry["axes"] is None):
        return False
    straight = all(list(x) == sorted(x) for x in (entry["axes"] or (), info.axes))
    return leaf not in ("weight", "kernel") or (straight and source == info.name)


def _only_broadcasts(entry: Entry, info: ParamInfo) -> bool:
    """Whether one of the two has further axes of length 1, which mean nothing outside a kernel."""
    theirs, ours = entry["shape"], info.canonical_shape
    kernels = (
        entry["role"] == "kernel" and entry["axes"] is not None,
        info.role == "kernel" and not info.bare,
    )
    return len(theirs) != len(ours) and squeezed(theirs) == squeezed(ours) and not any(kernels)


def _guessed_axes(source: str, entry: Entry, info: ParamInfo) -> tuple[int, ...]:
    """The axes that `names` would have to give for the load to do what it guesses."""
    straight = tuple(range(len(entry["shape"])))
    axes = tuple(entry["axes"] or straight)
    if _goes_as_stored(source, entry, info) and len(axes) == len(straight) == len(info.axes):
        return tuple(map(axes.index, info.axes))
    return straight


def _check_layout(source: str, entry: Entry, info: ParamInfo, same_backend: bool) -> None:
    """Refuse a layout that only one side knows, unless the shapes show that the two agree."""
    straight = list(range(len(info.shape)))
    if same_backend and source == info.name:
        if (entry["axes"] or straight) != list(info.axes):
            raise CheckpointError(
                f"{source} was saved with another layout than it has here, so one of the two "
                "optimizers does not know its layer. Give both the model."
            )
    elif (entry["axes"] is None) != info.bare and "kernel" in (entry["role"], info.role):
        shape = tuple(entry["shape"])
        matrix = shape[entry.get("stacked", 0) :]
        if len(matrix) > 1 and (matrix[0] == matrix[1] or shape != info.canonical_shape):
            raise CheckpointError(
                f"{source} was saved with shape {shape} and {info.name} has shape "
                f"{info.canonical_shape}, but only one of them belongs to a known layer, whose "
                "kernel counts as (outputs, inputs, *window). Give the axes that turn the first "
                "into the second, as for numpy.transpose: "
                f"names={{{source!r}: ({info.name!r}, axes)}}"
            )


def _numbers(what: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged lists.
        array = np.array(None)
    if array.dtype.kind not in "fiu":
        raise CheckpointError(f"{what} does not hold numbers")
    return array


def numbers(what: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = _numbers(what, value)
    same_shape(what, array.shape, shape)
    return array


def same_shape(what: str, saved: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if saved != expected:
        raise CheckpointError(f"{what} was saved with shape {saved}, but here it has {expected}")
