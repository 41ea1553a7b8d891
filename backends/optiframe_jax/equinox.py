"""Equinox's models, whose nodes are modules and whose leaves need not be arrays."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optiframe.params import ParamInfo
from optiframe.params.infer import stacks
from optiframe.params.infer.custom import Holder, describe_held, flat
from optiframe.params.info import Shape


class Owner(NamedTuple):
    """The module that holds a leaf. Its static fields are there in a tree of gradients too."""

    path: str
    leaf: str
    title: str
    sizes: tuple[tuple[str, Any], ...]
    known: tuple[str, int] | None
    """In one of Equinox's own layers, the leaf's role and its rank without a stack."""


def _is_module(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


def has_modules(tree: Any) -> bool:
    return "equinox" in sys.modules and any(
        map(_is_module, jax.tree.leaves(tree, is_leaf=_is_module))
    )


def trained(tree: Any) -> Any:
    """A tree with modules keeps only its floating-point arrays. Any other tree stays whole."""
    if not has_modules(tree):
        return tree
    return jax.tree.map(lambda x: x if _is_inexact(x) else None, tree)


def _is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and jax.numpy.issubdtype(leaf.dtype, jax.numpy.inexact)


def with_trained(tree: Any, arrays: Sequence[Any]) -> Any:
    """`tree` with `arrays` in place of the leaves of `trained(tree)`."""
    new = jax.tree.structure(inner := trained(tree)).unflatten(arrays)
    return new if inner is tree else sys.modules["equinox"].combine(new, tree)


def owners(tree: Any, name_of: Callable[[Sequence[Any]], str]) -> dict[str, Owner]:
    """The owner of each leaf that is inside a module, by the leaf's name."""
    found: dict[str, Owner] = {}

    def visit(node: Any, path: tuple[Any, ...]) -> None:
        inside = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node and _is_module(x))
        for keys, child in inside:
            if _is_module(child):
                visit(child, (*path, *keys))
            elif _is_module(node):
                found[name_of((*path, *keys))] = _owner(node, name_of(path), name_of(keys))

    if "equinox" in sys.modules:
        visit(tree, ())
    return found


def _owner(module: Any, path: str, leaf: str) -> Owner:
    static = (x.name for x in dataclasses.fields(module) if x.metadata.get("static"))
    fields = ((name, getattr(module, name, None)) for name in static)
    sizes = tuple((name, x) for name, x in fields if isinstance(x, int))
    title = f"{path.rpartition('/')[2]} {type(module).__name__}"
    return Owner(path, leaf, title, sizes, _known(module, leaf))


def _known(module: Any, leaf: str) -> tuple[str, int] | None:
    nn, is_weight = sys.modules["equinox"].nn, leaf.startswith("weight")
    if isinstance(module, nn.WeightNorm):
        return ("gain", 0) if leaf == "g" else None
    if not (is_weight or leaf.startswith("bias")):
        return None
    if isinstance(module, (nn.Linear, nn.GRUCell, nn.LSTMCell)):
        return ("kernel", 2) if is_weight else ("bias", 1)
    if isinstance(module, (nn.Conv, nn.ConvTranspose)):
        window = module.num_spatial_dims
        return ("kernel", 2 + window) if is_weight else ("bias", 1 + window)
    if isinstance(module, nn.Embedding):
        return "embedding", 2
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
        return "norm", len(module.shape)
    return ("norm", 1) if isinstance(module, (nn.GroupNorm, nn.BatchNorm)) else None


def describe(shapes: Mapping[str, Shape], owned: Mapping[str, Owner]) -> dict[str, ParamInfo]:
    """Axes beyond a layer's own rank come from `filter_vmap`, as for `scan` or an ensemble."""

    def depths(name: str) -> Sequence[int]:
        rank, known = len(shapes[name]), owned[name].known
        return [max(rank - known[1], 0)] if known and known[1] else range(rank + 1)

    layers = [stacks.Layer(tuple(n.split("/")[:-1]), shapes[n], depths(n)) for n in owned]
    siblings: dict[str, dict[str, Shape]] = {}
    for name, owner in owned.items():
        siblings.setdefault(owner.path, {})[owner.leaf] = shapes[name]
    found = {}
    for (name, owner), shared in zip(owned.items(), stacks.shared_depths(layers), strict=True):
        shape, depth = shapes[name], max(shared, depths(name)[0])
        if owner.known is None:
            slices = {leaf: x[depth:] for leaf, x in siblings[owner.path].items()}
            holder = Holder(owner.title, slices, dict(owner.sizes), True, stacked=bool(depth))
            found[name] = describe_held(name, owner.leaf, holder).in_stack(shape[:depth])
        elif (role := owner.known[0]) in ("bias", "gain"):
            found[name] = flat(name, shape, role.replace("gain", "norm"), depth)
        else:
            found[name] = ParamInfo.of_layer(name, shape, role, stacked=depth)
    return found
