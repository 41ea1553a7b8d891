"""Places in a config, and OmegaConf's references between them.

A place is the tuple of keys and list indices that leads from the top of a config to a value.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from optiframe.base.fields import MAX_DEPTH, MAX_VALUES
from optiframe.errors import SpecError

Place = tuple[Any, ...]
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")


def shown(place: Place) -> str:
    return ".".join(map(str, place))


def spelt(place: Place) -> Place:
    """The place as a reference spells it, where a list's index is a string too."""
    return tuple(map(str, place))


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, (Mapping, list)):
        yield from node.items() if isinstance(node, Mapping) else enumerate(node)


def sections(root: Any) -> Iterator[tuple[Place, Mapping[str, Any]]]:
    """Every dict of a config with its place, the outer ones first."""
    level: list[tuple[Place, Any]] = [((), root)]
    while level:
        yield from ((place, node) for place, node in level if isinstance(node, Mapping))
        level = [((*place, key), x) for place, node in level for key, x in children(node)]


def at(root: Any, place: Place) -> Any:
    """The value at `place`. Raises `KeyError` if nothing is there."""
    for step in place:
        if isinstance(root, Mapping) and step in root:
            root = root[step]
        else:
            root = {str(key): child for key, child in children(root)}[str(step)]
    return root


def is_open(value: Any) -> bool:
    """Whether the value is left to another file, the command line or the program."""
    return isinstance(value, str) and (value == "???" or "${" in value or value[:1] in ("$", "@"))


class References:
    """Follows `${a.b}` and `${..b}`. Resolvers such as `${oc.env:X}` are code, and stay open."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.followed: set[Place] = set()
        self._budget = MAX_VALUES

    def resolved(self, value: Any, place: Place, depth: int = 0) -> Any:
        """A copy of the value at `place` with its references followed, and added to `followed`."""
        self._budget -= 1
        if depth > MAX_DEPTH or self._budget < 0:
            raise SpecError(f"{shown(place)}: its references form a cycle, or expand too far.")
        if isinstance(value, (Mapping, list)):
            items = {k: self.resolved(x, (*place, k), depth + 1) for k, x in children(value)}
            return items if isinstance(value, Mapping) else list(items.values())
        if (found := self._target(value, place)) is None:
            return value
        self.followed.add(spelt(found[0]))
        return self.resolved(found[1], found[0], depth + 1)

    def end_of(self, value: Any, place: Place) -> tuple[Place, Any]:
        """The place and the value at which a chain of references ends. `followed` is unchanged."""
        for _ in range(MAX_DEPTH):
            if (found := self._target(value, place)) is None:
                break
            place, value = found
        return place, value

    def _target(self, value: Any, place: Place) -> tuple[Place, Any] | None:
        if not (isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
            return None
        start = place[: -len(match[1])] if match[1] else ()
        target = (*start, *re.findall(r"[\w-]+", match[2]))
        try:
            return target, at(self.root, target)
        except KeyError:
            return None
