"""Describes arrays by their names and shapes, and by those of their neighbours."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from optiframe.params import wrappers
from optiframe.params.infer import bare, stacks
from optiframe.params.infer.custom import Holder, describe_held
from optiframe.params.infer.layers import NamedLayer
from optiframe.params.info import DICT, STACKED, ParamInfo, Shape, member_shape

_HAIKU = re.compile(
    r"(^|/)(~|__layer_stack\w*)/|(^|/)(linear|\w*conv\d_d\w*|gru)(_\d+)?/w$|/(offset|embeddings)$"
)
_STATISTICS = "batch_stats/"
"""The collection in which flax linen keeps running statistics."""


def describe_leaves(leaves: Mapping[str, Any], members: int | None) -> list[ParamInfo]:
    shapes = {
        name: member_shape(name, getattr(x, "shape", ()), members) for name, x in leaves.items()
    }
    return [info.held_by(DICT, info.name) for info in describe_tree(shapes)]


def describe_tree(shapes: Mapping[str, Shape], types: Mapping[str, str] = {}) -> list[ParamInfo]:
    """Describe arrays whose names have `/` between levels. `types` has known layers' classes."""
    second = _stacked_on_second_axis(shapes, _layers(shapes, types))
    turned = {name: (x[1], x[0], *x[2:]) if name in second else x for name, x in shapes.items()}
    return [_turned_back(x) if x.name in second else x for x in _described(turned, types)]


def _stacked_on_second_axis(
    shapes: Mapping[str, Shape], layers: Mapping[tuple[str, ...], NamedLayer]
) -> set[str]:
    """The names in each subtree whose arrays agree in their second axis but not in their first."""
    found: set[str] = set()
    for path in (path for path, layer in layers.items() if layer.tells_of_second_axis()):
        for start in (path[:end] for end in range(len(path) + 1)):
            inside = {name: x for name, x in shapes.items() if _parent(name)[: len(start)] == start}
            firsts, seconds = ({x[axis : axis + 1] for x in inside.values()} for axis in (0, 1))
            if len(seconds) == 1 < len(firsts) and () not in seconds:
                found.update(inside)
                break
    return found


def _turned_back(info: ParamInfo) -> ParamInfo:
    first, second, *rest = info.shape
    axes = tuple({0: 1, 1: 0}.get(axis, axis) for axis in info.axes)
    doubts = tuple(dict.fromkeys((*info.doubts, STACKED)))
    return dataclasses.replace(
        info, shape=(second, first, *rest), axes=axes, doubts=doubts, bare=False
    )


def _described(shapes: Mapping[str, Shape], types: Mapping[str, str]) -> list[ParamInfo]:
    layers = _layers(shapes, types)
    known = [x for x in layers.values() if any(map(x.role, x.shapes))]
    for siblings in _by_parent(known):
        for layer in siblings:
            layer.beside = siblings
    # A tree with none of a framework's layers is a bare collection of arrays, and not a model.
    has_layers = any(types.values()) or any(x.path and _has_weight(x) for x in known)
    held = [name for name in shapes if not layers[_parent(name)].role(_leaf(name))]
    every = [stacks.Layer(x.path, x.weight, x.depths()) for x in known]
    every += [stacks.Layer(_parent(n), shapes[n], range(len(shapes[n]) + 1)) for n in held]
    keys = [*(layer.path for layer in known), *held]
    depths = dict(zip(keys, stacks.shared_depths(every), strict=True))

    def describe(name: str) -> ParamInfo:
        layer, leaf, shape = layers[_parent(name)], _leaf(name), shapes[name]
        if name.startswith(_STATISTICS) and leaf in ("mean", "var"):
            info = ParamInfo.of_layer(name, shape, "other", stacked=max(len(shape) - 1, 0))
            return dataclasses.replace(info, is_statistic=True)
        if layer.role(leaf):
            return layer.describe(name, leaf, depths[layer.path])
        is_loose = name.isdigit() or (name in ("w", "b") and len(shape) < 3)  # It is in no layer.
        if is_loose or not has_layers:
            return ParamInfo.of_bare(name, shape, named=not name.isdigit())
        return _held(name, layer, depths[name])

    return bare.settled(list(map(describe, shapes)))


def without_settled_doubts(infos: list[ParamInfo]) -> list[ParamInfo]:
    """Strip wrappers from the names of torch's parameters, and settle what those names tell."""
    return bare.settled(wrappers.unwrapped(infos))


def _held(name: str, layer: NamedLayer, depth: int) -> ParamInfo:
    leaf, title = _leaf(name), " ".join([*layer.path[-1:], layer.kind])
    slices = {other: shape[depth:] for other, shape in layer.shapes.items()}
    # Keras and JAX libraries do not say `weight`, so this may be a port with torch's layout.
    holder = Holder(title, slices, {}, None if leaf == "weight" else False, stacked=bool(depth))
    return describe_held(name, leaf, holder).in_stack(layer.shapes[leaf][:depth])


def _has_weight(layer: NamedLayer) -> bool:
    return any(layer.role(leaf) not in (None, "bias") and leaf != "bias" for leaf in layer.shapes)


def _parent(name: str) -> tuple[str, ...]:
    return tuple(name.split("/")[:-1])


def _leaf(name: str) -> str:
    return name.rpartition("/")[2]


def _layers(
    shapes: Mapping[str, Shape], types: Mapping[str, str]
) -> dict[tuple[str, ...], NamedLayer]:
    is_haiku = any(_leaf(name) == "w" for name in shapes) and any(map(_HAIKU.search, shapes))
    held: dict[tuple[str, ...], dict[str, Shape]] = {}
    kinds: dict[tuple[str, ...], str] = {}
    for name, shape in shapes.items():
        path = _parent(name)
        held.setdefault(path, {})[_leaf(name)] = shape
        kinds[path] = types.get(name) or (path[-1] if path else "")
    return {path: NamedLayer(path, held[path], kinds[path], is_haiku) for path in held}


def _by_parent(layers: list[NamedLayer]) -> list[list[NamedLayer]]:
    siblings: dict[tuple[str, ...], list[NamedLayer]] = {}
    for layer in layers:
        siblings.setdefault(layer.path[:-1], []).append(layer)
    return list(siblings.values())
