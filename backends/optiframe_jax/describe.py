"""Names, roles and layouts of the leaves of a JAX tree."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import jax

from optiframe.params import ParamInfo, member_shape
from optiframe.params.infer.trees import describe_tree
from optiframe.params.info import PYTREE, Shape
from optiframe_jax import equinox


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


def only(tree: Any, names: Container[str]) -> Any:
    """`tree` with None in place of each leaf that is not in `names`."""
    return jax.tree.map_with_path(lambda path, x: x if name_of(path) in names else None, tree)


def boxes(tree: Any) -> dict[str, Any]:
    """The structure of the flax box around each boxed leaf, by the leaf's name."""

    def is_box(node: Any) -> bool:
        return hasattr(node, "unbox") or hasattr(node, "get_metadata")  # Linen's, or NNX's.

    found = {}
    for path, node in jax.tree_util.tree_flatten_with_path(tree, is_box)[0]:
        inside, structure = jax.tree_util.tree_flatten_with_path(node)
        if is_box(node) and len(inside) == 1:
            found[name_of((*path, *inside[0][0]))] = structure
    return found


def describe(tree: Any, members: int | None = None) -> list[ParamInfo]:
    """Describe each leaf by the type of its Equinox module, or else by its name and shape."""
    leaves = named_leaves(tree).items()
    shapes = tuple((name, member_shape(name, jax.numpy.shape(x), members)) for name, x in leaves)
    return list(_described(shapes, tuple(equinox.owners(tree, name_of).items())))


@functools.lru_cache(maxsize=32)  # An eager `update` calls this in every step.
def _described(
    shapes: tuple[tuple[str, Shape], ...], owners: tuple[tuple[str, equinox.Owner], ...]
) -> list[ParamInfo]:
    every, typed = dict(shapes), equinox.describe(dict(shapes), dict(owners))
    return [typed.get(x.name, x).held_by(PYTREE, x.name) for x in describe_tree(every)]
