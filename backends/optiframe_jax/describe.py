"""Names, roles and layouts of the leaves of a JAX tree."""

from collections.abc import Sequence
from typing import Any

import jax

from optiframe.params import ParamInfo, describe_by_name, member_shape


def name_of(path: Sequence[Any]) -> str:
    # NNX shows `.value` at the end of a path in `init` but not in `update`.
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return str(jax.tree_util.keystr(path, simple=True, separator="/") or "param")


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by name, in JAX's order. None is no leaf, so a missing gradient has no name."""
    leaves = {}
    for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        name = name_of(path)
        if name in leaves:
            raise ValueError(f"two parameters are both named {name!r}")
        leaves[name] = leaf
    return leaves


def boxes(tree: Any) -> dict[str, Any]:
    """By the name of each leaf that flax has put in a box of its own, that box's structure."""

    def is_box(node: Any) -> bool:
        return hasattr(node, "unbox") or hasattr(node, "get_metadata")  # Linen's, or NNX's.

    found = {}
    for path, node in jax.tree_util.tree_flatten_with_path(tree, is_box)[0]:
        inside, structure = jax.tree_util.tree_flatten_with_path(node)
        if is_box(node) and len(inside) == 1:
            found[name_of((*path, *inside[0][0]))] = structure
    return found


def describe(tree: Any, members: int | None = None) -> list[ParamInfo]:
    """A tree holds no layers, so flax's names for parameters tell their roles."""
    leaves = named_leaves(tree)
    infos = []
    for name, leaf in leaves.items():
        parent, _, last = name.rpartition("/")
        # NNX names layers freely: a bias beside a scale belongs to a norm.
        layer = "norm" if last == "bias" and f"{parent}/scale".lstrip("/") in leaves else ""
        layer = (
            "conv" if last == "kernel" and "conv" in parent.rpartition("/")[2].lower() else layer
        )
        infos.append(
            describe_by_name(name, member_shape(name, jax.numpy.shape(leaf), members), layer)
        )
    return infos
