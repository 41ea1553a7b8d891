"""A network's arguments, which may be nested dicts, as flat arrays that each have a path.

Batching, stacking and compiling see only the flat arrays. The dicts are put together again just
before the network is called.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from optiframe.errors import listed

Path = tuple[int | str, ...]
"""An argument's position, and then the keys of dicts and the positions in tuples."""


def name(path: Path) -> str:
    return f"input {path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def flatten(given: Sequence[Any]) -> dict[Path, Any]:
    """The arrays in these arguments, in the order of the sorted keys."""
    found: dict[Path, Any] = {}
    for position, argument in enumerate(given):
        found |= _leaves(argument, (position,))
    return found


def _leaves(value: Any, path: Path) -> dict[Path, Any]:
    children: Iterable[tuple[int | str, Any]]
    if isinstance(value, Mapping):
        children = sorted_items(value, name(path))
    elif isinstance(value, tuple) and len(path) > 1:  # An argument that is a tuple is an array.
        children = enumerate(value)
    elif _is_list_of_dicts(value):
        return _gathered(value, path)
    else:
        return {path: value}
    found: dict[Path, Any] = {}
    for key, child in children:
        found |= _leaves(child, (*path, key))
    if not found:
        raise ValueError(f"{name(path)} is empty: leave it out")
    return found


def sorted_items(mapping: Mapping[Any, Any], what: str) -> list[tuple[str, Any]]:
    for key in mapping:
        if not isinstance(key, str):
            raise TypeError(f"{what} has the key {key!r}, but keys must be strings")
    return [(key, mapping[key]) for key in sorted(mapping)]


def _is_list_of_dicts(value: Any) -> bool:
    if not isinstance(value, (list, tuple)) or not value:
        return False
    return isinstance(value[0], Mapping) or _is_list_of_dicts(value[0])


def _gathered(items: Sequence[Any], path: Path) -> dict[Path, list[Any]]:
    """Turn a list of observations into a list for each of their arrays."""
    each = [_leaves(item, path) for item in items]
    for number, leaves in enumerate(each):
        if leaves.keys() != each[0].keys():
            problem = difference(leaves, each[0])
            raise ValueError(f"item {number} of a list has other keys than item 0: {problem}")
    return {inner: [leaves[inner] for leaves in each] for inner in each[0]}


def arguments(paths: Sequence[Path], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The inverse of `flatten`."""
    if all(len(path) == 1 for path in paths):
        return tuple(arrays)
    return tuple(_nested(list(zip(paths, arrays, strict=True))))


def _nested(leaves: Sequence[tuple[Path, Any]]) -> Any:
    first_path, first_array = leaves[0]
    if not first_path:
        return first_array
    groups: dict[int | str, list[tuple[Path, Any]]] = {}
    for path, array in leaves:
        groups.setdefault(path[0], []).append((path[1:], array))
    children = {key: _nested(group) for key, group in groups.items()}
    return children if isinstance(first_path[0], str) else tuple(children.values())


def difference(given: Collection[Path], known: Collection[Path]) -> str:
    """Which paths `given` lacks or adds; "" if none.

    Only the arguments that both have count, since a network's later ones may be optional.
    """
    shared = {path[0] for path in given} & {path[0] for path in known}
    problems = []
    if missing := [name(path) for path in known if path[0] in shared and path not in given]:
        problems.append(f"missing {listed(missing)}")
    if extra := [name(path) for path in given if path[0] in shared and path not in known]:
        problems.append(f"unexpected {listed(extra)}")
    return "; ".join(problems)
