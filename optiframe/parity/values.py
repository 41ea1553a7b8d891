"""What the recorded values of layers tell: which arrays match, and how they were computed.

Activations, norms, convolutions and pools are written in NumPy, to test what a layer did. Hooks
give no graph of the layers, so values also have to tell which layer feeds which.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from optiframe.backend.observing import Call, Value
from optiframe.base import trees

_MOST_AXES = 6
GELU, GELU_BY_TANH, NO_ACTIVATION = "exact GELU", "GELU's tanh approximation", "none"
REPRODUCED = 1e-4
"""A formula that comes this near to a layer's output is the one that the layer uses."""
_SAMPLE = 1000
_ROUNDING = 1e-6
"""The rounding error of an activation in float32."""
_MODES = {"zeros": "constant", "reflect": "reflect", "circular": "wrap", "replicate": "edge"}
_LOOKED_BACK = 16


class Match(NamedTuple):
    gap: float
    first: Value
    second: Value
    """The counterpart, in the layout of `first`."""

    @property
    def gradient_gap(self) -> float | None:
        """The gap between their gradients, or None unless both were seen."""
        if self.first.gradient is None or self.second.gradient is None:
            return None
        return gap(self.first.gradient, self.second.gradient)


def gap(first: np.ndarray, second: np.ndarray) -> float:
    """The distance of two arrays over the larger norm. Equal infinities (masks) are left out."""
    a, b = np.asarray(first, float), np.asarray(second, float)
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not is_finite.all():
        if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
            return math.inf
        a, b = a[is_finite], b[is_finite]
    distance = np.linalg.norm(a - b)
    return float(distance and distance / max(np.linalg.norm(a), np.linalg.norm(b)))


def changed(value: Value, function: Callable[[np.ndarray], np.ndarray]) -> Value:
    gradient = None if value.gradient is None else function(value.gradient)
    return Value(function(value.array), gradient)


def _layouts(value: Value, shape: tuple[int, ...]) -> Iterator[Value]:
    """Each way to give the value this shape, by reordering its axes or by splitting or joining."""
    own, wanted = ([n for n in x if n != 1] for x in (value.array.shape, shape))
    if sorted(own) == sorted(wanted) and len(own) <= _MOST_AXES:
        for axes in itertools.permutations(range(len(own))):
            if [own[axis] for axis in axes] == wanted:
                yield changed(value, lambda x: x.reshape(own).transpose(axes).reshape(shape))  # noqa: B023
    elif math.prod(own) == math.prod(wanted):
        shared = min(len(own), len(wanted)) - 1
        has_heads = own[:shared] == wanted[:shared]  # The last axis is split on one side.
        if has_heads or own[-1:] == wanted[-1:]:
            yield changed(value, lambda x: x.reshape(shape))


def _match(first: Value, second: Value) -> Match:
    """Compares only the elements that a loss depends on. Padding may hold anything."""
    a, b = first.array, second.array
    if first.gradient is not None and second.gradient is not None:
        counts = (first.gradient != 0) | (second.gradient != 0)
        if first.gradient.any() and second.gradient.any():
            a, b = a[counts], b[counts]
    return Match(gap(a, b), first, second)


def matches(firsts: Sequence[Value], seconds: Sequence[Value]) -> list[Match]:
    """Pairs each array with its nearest counterpart. One side may have more arrays."""
    options = [
        (_match(first, turned), i, j)
        for (i, first), (j, second) in itertools.product(enumerate(firsts), enumerate(seconds))
        if bool not in (first.array.dtype, second.array.dtype)
        for turned in _layouts(second, first.array.shape)
    ]
    found: dict[tuple[int, int], Match] = {}
    for match, i, j in sorted(options, key=lambda option: option[0].gap):
        if not any(i == x or j == y for x, y in found):
            found[i, j] = match
    return [found[key] for key in sorted(found)]


def widest(found: Sequence[Match]) -> float:
    """The largest gap, which is infinite if no shapes correspond."""
    return max((match.gap for match in found), default=math.inf)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _leaky(slope: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.where(x > 0, x, slope * x)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    NO_ACTIVATION: lambda x: x,
    "relu": _leaky(0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    GELU_BY_TANH: lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "GELU's sigmoid approximation": lambda x: x * _sigmoid(1.702 * x),
    **{f"leaky relu of slope {slope}": _leaky(slope) for slope in (0.01, 0.1, 0.2, 0.3)},
}


def activations(x: np.ndarray, y: np.ndarray) -> list[str]:
    """The activations that turn `x` into `y`. Several may, as on positive numbers."""
    if x.size != y.size or not x.size or x.dtype.kind != "f":
        return []
    chosen = np.linspace(0, x.size - 1, min(x.size, _SAMPLE)).astype(int)
    given, result = x.flat[chosen].astype(float), y.flat[chosen]
    with np.errstate(all="ignore"):
        gaps = {name: gap(function(given), result) for name, function in _ACTIVATIONS.items()}
    least = min(gaps.values())
    limit = max(3 * least, float(np.finfo(x.dtype).eps))
    return [name for name, x in gaps.items() if x <= limit] if least <= _ROUNDING else []


def channel_axes(x: np.ndarray, channels: int) -> list[int]:
    return [axis for axis in dict.fromkeys((x.ndim - 1, 1)) if x.shape[axis:][:1] == (channels,)]


def batch_moments(x: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Each channel's mean and biased variance, and its number of elements."""
    rows = np.moveaxis(x.astype(float), axis, 0).reshape(x.shape[axis], -1)
    return rows.mean(1), rows.var(1), rows.shape[1]


class Norm(NamedTuple):
    gain: np.ndarray | None
    shift: np.ndarray | None
    groups: int | None
    statistics: Mapping[str, np.ndarray]

    def distance(self, x: np.ndarray, y: np.ndarray, epsilon: float) -> float:
        """The least gap between `y` and a layer, RMS, group, instance or batch norm of `x`."""
        if x.shape != y.shape or not x.ndim:
            return math.inf
        gain = np.ones(()) if self.gain is None else self.gain
        shift = np.zeros(()) if self.shift is None else self.shift
        held = max(gain, shift, self.statistics.get("mean", gain), key=np.ndim)
        gaps = [math.inf]
        for axis in dict.fromkeys((x.ndim - 1, min(1, x.ndim - 1))):
            ours, theirs = (np.moveaxis(each.astype(float), axis, -1) for each in (x, y))
            if ours.shape[ours.ndim - held.ndim :] == held.shape:
                for centered, variance in self._moments(ours, max(held.ndim, 1)):
                    normal = (centered / np.sqrt(variance + epsilon)).reshape(ours.shape)
                    gaps += [gap(normal * each + shift, theirs) for each in (gain, 1 + gain)]
        return min(gaps)

    def _moments(self, x: np.ndarray, rank: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each norm's centred values and variance, for an `x` with its channels last."""
        last, others = tuple(range(-rank, 0)), tuple(range(x.ndim - 1))
        yield x, np.square(x).mean(last, keepdims=True)
        ways = [(x, last), (x, others), (x, others[1:])]
        if self.groups and self.groups > 0 and x.ndim > 1 and x.shape[-1] % self.groups == 0:
            ways.append((x.reshape(len(x), -1, self.groups, x.shape[-1] // self.groups), (1, 3)))
        for each, axes in ways:
            yield each - each.mean(axes, keepdims=True), each.var(axes, keepdims=True)
        if len(self.statistics) == 2:
            yield x - self.statistics["mean"], self.statistics["var"]


class Window(NamedTuple):
    """A convolution's or a pool's settings, in the same terms for every framework."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """The padding before and after each axis."""
    padding_mode: str
    counts_padding: bool
    """Whether an average counts the padding."""

    @classmethod
    def of(cls, settings: Mapping[str, Any], lengths: Sequence[int]) -> "Window":
        """The window that a layer's settings give on a map whose axes have these lengths."""

        def each(key: str) -> tuple[int, ...]:
            return tuple(np.broadcast_to(settings.get(key, 1), len(lengths)).tolist())

        size, stride, dilation = each("window"), each("stride"), each("dilation")
        reaches = [(n - 1) * step for n, step in zip(size, dilation, strict=True)]
        given, mode = settings.get("padding", 0), settings.get("padding_mode", "zeros")
        if not isinstance(given, str):
            items = given if isinstance(given, list) else [given]
            items = items * len(lengths) if len(items) == 1 else items
            padding = [tuple(x) if isinstance(x, list) else (x, x) for x in items]
        elif given.lower() in ("valid", "causal"):
            padding = [(reach if given.lower() == "causal" else 0, 0) for reach in reaches]
        elif given.lower() in _MODES:
            mode, padding = given.lower(), [(x // 2, x - x // 2) for x in reaches]
        else:  # "same"
            axes = zip(lengths, stride, reaches, strict=True)
            totals = [max(reach - (n - 1) % step, 0) for n, step, reach in axes]
            padding = [(x // 2, x - x // 2) for x in totals]
        return cls(
            size, stride, dilation, tuple(padding), mode, settings.get("counts_padding", True)
        )

    def _patches(self, x: np.ndarray, fill: float = 0.0) -> np.ndarray:
        """Turns (channels, *map) into (channels, *new map, elements of a window)."""
        widths, mode = [(0, 0), *self.padding], _MODES[self.padding_mode]
        options: dict[str, Any] = {"constant_values": fill} if mode == "constant" else {}
        spans = [(n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True)]
        every = sliding_window_view(np.pad(x, widths, mode, **options), (1, *spans))  # type: ignore[call-overload]
        steps = itertools.chain((1,), self.stride, (1,), self.dilation)
        chosen: np.ndarray = every[tuple(slice(None, None, step) for step in steps)]
        return chosen.reshape(*chosen.shape[: x.ndim], -1)

    def convolved(self, x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
        patches, (outputs, inputs) = self._patches(x), kernel.shape[:2]
        groups, new_map = len(x) // inputs, patches.shape[1:-1]
        patches = patches.reshape(groups, inputs, math.prod(new_map), -1)
        kernel = kernel.reshape(groups, outputs // groups, inputs, -1)
        sums = np.einsum("gipw,goiw->gop", patches, kernel, optimize=True).reshape(outputs, -1)
        return np.reshape(sums + bias.reshape(-1, 1), (outputs, *new_map))

    def pooled(self, x: np.ndarray) -> list[np.ndarray]:
        """The results of a max pool and of an average pool."""
        counts = self._patches(np.ones_like(x), float(self.counts_padding)).sum(-1)
        return [self._patches(x, -np.inf).max(-1), self._patches(x).sum(-1) / counts]


def inner_calls(calls: Sequence[Call], at: int) -> Sequence[Call]:
    return calls[at + 1 : at + 1 + calls[at].inner]


def have_one_input(first: Call, second: Call) -> bool:
    if not (first.inputs and second.inputs):
        return False
    return np.array_equal(first.inputs[0].array, second.inputs[0].array)


def activations_between(source: Call, call: Call) -> list[str]:
    return activations(source.outputs[0].array, call.inputs[0].array) if call.inputs else []


def sources(calls: Sequence[Call], batch: Sequence[Any]) -> list[int | None]:
    """For each call the position of the one that it takes its input from, or None for the batch.

    Where more than an activation is between two layers, that is the call before it.
    """
    given = [x for x in trees.flatten(batch).values() if isinstance(x, np.ndarray)]
    found: list[int | None] = []
    for at, call in enumerate(calls):
        earlier = range(at - 1, -1, -1)
        sibling = next((x for x in earlier if have_one_input(calls[x], call)), None)
        if sibling is not None:
            found.append(found[sibling])
        elif not at or any(_holds(call, x) for x in given):
            found.append(None)
        else:
            feeding = (x for x in earlier[:_LOOKED_BACK] if activations_between(calls[x], call))
            found.append(next(feeding, at - 1))
    return found


def _holds(call: Call, array: np.ndarray) -> bool:
    """Whether its input has the elements of the array, in any order."""
    if not call.inputs or call.inputs[0].array.size != array.size or array.dtype.kind not in "fiu":
        return False
    return np.array_equal(np.sort(call.inputs[0].array, None), np.sort(array, None))
