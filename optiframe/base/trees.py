"""Nested dicts, lists and tuples of arrays, for frameworks without trees of their own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any


def flatten(tree: Any, path: str = "") -> dict[str, Any]:
    """The leaves by name, with `/` between levels. A lone array is named "param"."""
    leaves: dict[str, Any] = {}
    if not isinstance(tree, (Mapping, list, tuple)):
        return {path or "param": tree}
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        for name, leaf in flatten(child, f"{path}/{key}" if path else str(key)).items():
            if name in leaves:
                raise ValueError(f"two parameters are both named {name!r}")
            leaves[name] = leaf
    return leaves


def unflatten(like: Any, leaves: Iterable[Any]) -> Any:
    """A tree shaped as `like` that holds `leaves`."""
    return _fill(like, iter(leaves))


def _fill(like: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(like, Mapping):
        return {key: _fill(child, leaves) for key, child in like.items()}
    if isinstance(like, (list, tuple)):
        children = [_fill(child, leaves) for child in like]
        return type(like)(*children) if hasattr(like, "_fields") else type(like)(children)
    return next(leaves)


def mapped(function: Callable[..., Any], tree: Any, *more: Any) -> Any:
    """Map `function` over the leaves of `tree` and of the trees in `more`. Lists become tuples."""
    if hasattr(tree, "shape"):
        return function(tree, *more)
    if isinstance(tree, Mapping):
        return {key: mapped(function, tree[key], *(x[key] for x in more)) for key in tree}
    if isinstance(tree, (list, tuple)):
        items = [mapped(function, *group) for group in zip(tree, *more, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return None if tree is None else function(tree, *more)


def align(tree: Any, names: Sequence[str], what: str = "gradients") -> list[Any]:
    """The leaves of `tree` in the order of `names`; None for a name that it lacks.

    A flat list is taken by position, and anything else by name.
    """
    leaves = flatten(tree)
    known = set(names)
    is_list = isinstance(tree, (list, tuple))
    if is_list and not known.issuperset(leaves):
        if len(leaves) != len(names):
            raise ValueError(f"got {len(leaves)} {what} for {len(names)} parameters")
        return list(leaves.values())
    for name, leaf in leaves.items():
        if name not in known and leaf is not None:
            raise ValueError(f"the {what} hold {name!r}, but the parameters are {list(names)}")
    if is_list and len(leaves) < len(names) and all(map(str.isdigit, names)):
        raise ValueError(f"got {len(leaves)} {what} for {len(names)} parameters")
    return [leaves.get(name) for name in names]
