"""optax's `mask`, as what a weight decay excludes."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from optiframe.errors import SpecError


class TreeMask:
    """A tree of flags for the parameters that get decayed, or a function from them to one.

    The JAX backend applies it to the parameters. Other code iterates over it to get selectors,
    which is an error unless the mask is plain data.
    """

    def __init__(self, source: Any, keyword: str) -> None:
        self.source, self.keyword = source, keyword

    @functools.cached_property
    def _selectors(self) -> tuple[str, ...] | None:
        flags = dict(_named_leaves(self.source, ""))
        if not all(type(flag) is bool for flag in flags.values()):
            return None
        found = _selecting_inside(name for name in flags if not flags[name])
        decayed = (name for name in flags if flags[name])
        overlaps = found and any(re.search(found[0].removeprefix("re:"), x) for x in decayed)
        return None if overlaps else found

    def __iter__(self) -> Iterator[str]:
        if self._selectors is None:
            raise SpecError(
                f"{self.keyword}: only JAX can read this mask, against the parameters. To save the "
                "spec or run it elsewhere, give a dict of true and false, or write "
                "weight_decay: {value: ..., exclude: [...]} with roles or names."
            )
        return iter(self._selectors)

    def __eq__(self, other: object) -> bool:
        if self._selectors is None:
            return isinstance(other, TreeMask) and self.source is other.source
        return self._selectors == (other._selectors if isinstance(other, TreeMask) else other)

    def __hash__(self) -> int:
        return hash(self._selectors)

    def __repr__(self) -> str:
        return f"<{self.keyword}>" if self._selectors is None else repr(self._selectors)


def selecting(names: Iterable[str]) -> tuple[str, ...]:
    """One pattern for exactly these names. One for each would overflow the cache of `re`."""
    each = list(map(re.escape, names))
    return (f"re:^({'|'.join(each)})$",) if each else ()


def _selecting_inside(names: Iterable[str]) -> tuple[str, ...]:
    """A pattern for these names and everything under them, with any framework's separator."""
    each = ["[./]".join(map(re.escape, re.split("[./]", name))) for name in names]
    if "" in each:  # The root.
        return ("re:^",)
    return (f"re:^({'|'.join(each)})($|[./])",) if each else ()


def _named_leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, (dict, list)):
        yield name, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _named_leaves(child, f"{name}/{key}" if name else str(key))
