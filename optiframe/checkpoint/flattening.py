"""A dense layer next to a flattened feature map, which frameworks put in different orders."""

import contextlib
import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.checkpoint.names import split_leaf
from optiframe.errors import CheckpointError, listed, suggestion
from optiframe.params import ParamInfo

Map = tuple[Sequence[int], Sequence[int]]
"""The shape that saved inputs were flattened from, and the axes that turn that map into this
model's, as for `numpy.transpose`."""
Flatten = Mapping[str, Map | Sequence[Map | int]]
"""A layer's name here -> its map, or the maps and the numbers of plain inputs that are joined."""
INPUTS, OUTPUTS = -1, -2


class Alike(dict[str, Any]):
    """A `flatten` for two models that are known to flatten alike, or whose order is irrelevant."""


class Order(NamedTuple):
    places: np.ndarray
    """For each position here, the position that its element had in the saved array."""
    axis: int
    """The canonical axis to reorder, counted from the end."""


def orders(
    flatten: Flatten | None, saved: Mapping[str, Mapping[str, Any]], infos: Sequence[ParamInfo]
) -> dict[str, list[Order]]:
    """The reorderings of each parameter. A layer that may need one but has none is an error.

    `infos` are in the order of their declaration, where either side knows it. A dense layer
    between two maps is stated twice: under its own name, and then under its kernel's.
    """
    if not isinstance(flatten, Mapping | None):
        raise CheckpointError(
            f"flatten: got a {type(flatten).__name__}, expected {{layer: (shape, axes)}}"
        )
    readers, writers = _readers(infos), _writers(infos)
    found: dict[str, list[Order]] = {}
    for layer, given in (flatten or {}).items():
        inside = [x for x in infos if layer in (x.name, split_leaf(x.name)[0])]
        if not inside:
            layers = dict.fromkeys(split_leaf(info.name)[0] for info in infos)
            raise CheckpointError(
                f"flatten: this optimizer has no layer {layer!r}; it has {listed(layers)}."
                + suggestion(layer, layers)
            )
        places, kernels = _places(given), [x for x in inside if x.role == "kernel"]
        for info in kernels or inside:
            fits = [len(places) == n for n in info.slice_shape]
            inputs_are_open = info in readers and not _has(found, info, INPUTS)
            is_writer = info in writers and not inputs_are_open
            is_of_outputs = fits == [True, False] or (fits == [True, True] and is_writer)
            order = Order(places, OUTPUTS if kernels and is_of_outputs else INPUTS)
            _check(info, given, order)
            found.setdefault(info.name, []).append(order)
            if order.axis == OUTPUTS:
                beside = (x for x in infos if split_leaf(x.name)[0] == split_leaf(info.name)[0])
                found |= {x.name: [Order(places, -1)] for x in beside if x.role == "bias"}
    if _channels_differ(saved, infos) and not isinstance(flatten, Alike):
        needed = [(x, INPUTS) for x in readers] + [(x, OUTPUTS) for x in writers]
        if unstated := [(x, axis) for x, axis in needed if not _has(found, x, axis)]:
            raise _unstated(unstated, found)
    return found


def _has(found: Mapping[str, Sequence[Order]], info: ParamInfo, axis: int) -> bool:
    return any(order.axis == axis for order in found.get(info.name, ()))


def _places(given: Any) -> np.ndarray:
    """The `Order.places` that a value of `flatten` stands for. Empty if it cannot be read."""
    with contextlib.suppress(TypeError, ValueError, IndexError):
        is_one_map = not isinstance(given[0], int) and isinstance(given[0][0], int)
        order = np.zeros(0, int)
        for part in [given] if is_one_map else given:
            shape, axes = ((part,), (0,)) if isinstance(part, int) else part
            places = np.arange(math.prod(shape)).reshape(shape).transpose(axes)
            order = np.append(order, len(order) + places)
        return order
    return np.zeros(0, int)


def _check(info: ParamInfo, given: Any, order: Order) -> None:
    if info.role == "kernel" and info.bare:
        raise CheckpointError(
            f"flatten: the inputs of {info.name} are not known; state its outputs"
        )
    size = info.slice_shape[order.axis] if len(info.slice_shape) in (1, 2) else None
    if len(order.places) != size:
        raise CheckpointError(
            f"flatten: got {given!r} for {info.name}, expected (shape, axes): the shape of a map "
            f"of {size} elements, and an order of its axes, such as "
            "((channels, height, width), (1, 2, 0))"
        )


def reordered(what: str, x: np.ndarray, order: Order, is_factor: bool) -> np.ndarray:
    """Apply an order to an array. A factor can be reordered only if it is a mean along one axis."""
    if is_factor and 1 not in x.shape[-2:]:
        raise CheckpointError(f"flatten: {what} cannot be put in another order")
    has_axis = x.ndim >= -order.axis and x.shape[order.axis] == len(order.places)
    return np.take(x, order.places, order.axis) if has_axis else x


def _is_convolution(info: ParamInfo) -> bool:
    return info.role == "kernel" and len(info.slice_shape) > 2 and not info.bare


def _is_dense(info: ParamInfo) -> bool:
    return info.role == "kernel" and len(info.slice_shape) == 2


def _channels_differ(saved: Mapping[str, Mapping[str, Any]], infos: Sequence[ParamInfo]) -> bool:
    """Whether only one side has channels first, as frameworks that store a window last do."""
    here = [x.axes[x.stacked :] for x in infos if _is_convolution(x)]
    there = [
        x["axes"][x.get("stacked", 0) :]
        for x in saved.values()
        if x["role"] == "kernel" and len(x["shape"]) - x.get("stacked", 0) > 2 and x["axes"]
    ]
    return {x[-1] == max(x) for x in here} != {x[-1] == max(x) for x in there}


def _neighbours(infos: Sequence[ParamInfo]) -> list[tuple[ParamInfo, ParamInfo]]:
    return list(itertools.pairwise(x for x in infos if x.role == "kernel"))


def _readers(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """The layers that may take a flattened map.

    Such a layer's input size is no other layer's output size, or is a multiple of the channels of
    the convolution before it.
    """
    dense = list(filter(_is_dense, infos))
    channels = {x.slice_shape[0] for x in infos if _is_convolution(x)}
    widths = channels | {x.slice_shape[0] for x in dense if len(set(x.slice_shape)) > 1}
    sizes = {x.slice_shape[1] for x in dense} - widths
    sizes = {size for size in sizes if size >= 2 * min(channels, default=size)}
    norms = [x for x in infos if x.role == "norm" and len(x.slice_shape) == 1]
    found = [x for x in (*dense, *norms) if x.slice_shape[-1] in sizes]
    for first, second in _neighbours(infos):
        is_next = _is_convolution(first) and _is_dense(second)
        if is_next and _holds_map(second.slice_shape[1], first.slice_shape[0]):
            between = infos[infos.index(first) : infos.index(second)]
            found += [x for x in between if x in norms and x.slice_shape == second.slice_shape[1:]]
            found.append(second)
    return found


def _writers(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """The dense layers whose outputs may be folded into a map, as in a decoder."""
    found = []
    for first, second in _neighbours(infos):
        if _is_dense(first) and _is_convolution(second):
            outputs, channels = first.slice_shape[0], second.slice_shape[1]
            # A head may be followed by another tower, whose images have few channels.
            is_head = channels <= 4 and outputs < 4 * channels
            if _holds_map(outputs, channels) and not is_head:
                found.append(first)
    return found


def _holds_map(size: int, channels: int) -> bool:
    """Whether `size` fits a map with several channels and positions. Others have only one order."""
    return 1 < channels < size and size % channels == 0


def _unstated(
    open_axes: Sequence[tuple[ParamInfo, int]], stated: Container[str]
) -> CheckpointError:
    sizes: dict[str, list[int]] = {}
    for info, axis in dict.fromkeys(open_axes):
        layer = split_leaf(info.name)[0]
        is_taken = info.role == "kernel" and (info.name in stated or layer in sizes)
        sizes[info.name if is_taken or not layer else layer] = [info.slice_shape[axis]]
    return CheckpointError(
        f"{listed(sizes)} may take or give a flattened feature map, and one of the two frameworks "
        "flattens by channel first and the other by channel last. Say how the saved map turns into "
        f"this one, as in flatten={{{next(iter(sizes))!r}: ((channels, height, width), (1, 2, 0))}}"
        f". If nothing is to be reordered, pass flatten={sizes}."
    )
