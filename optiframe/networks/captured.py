"""The Python values that a compiled network or loss holds as constants."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from optiframe.backend import registry

_PLAIN = (bool, int, float, complex, str, type(None), np.generic)
_DEPTH, _ITEMS = 4, 64
"""How far the search goes from a function or a layer, and how many items a container may have."""


class Captured:
    """Notices when a value changes that these functions and objects can reach.

    It follows closures, the globals that the code names, public attributes and small containers.
    What `readers` return is watched too.
    """

    def __init__(self, roots: Iterable[Any], readers: Iterable[Callable[[], Any]]) -> None:
        self._watched = [(read, read()) for read in readers]
        self._seen: dict[int, Any] = {}
        level = list(roots)
        for _ in range(_DEPTH):
            level = [found for node in level for found in self._visit(node)]

    def has_changed(self) -> bool:
        for read, old in self._watched:
            if (new := read()) is not old and not _is_equal(new, old):
                return True
        return False

    def _visit(self, node: Any) -> Iterator[Any]:
        if isinstance(node, _PLAIN) or id(node) in self._seen:
            return
        self._seen[id(node)] = node
        if isinstance(node, np.ndarray):
            if node.size <= _ITEMS**2:
                self._watched.append((node.tobytes, node.tobytes()))
            return
        if inspect.ismethod(node):
            yield from self._visit(node.__func__)
            yield from self._visit(node.__self__)
            return
        if not (inspect.isroutine(node) or inspect.isclass(node) or inspect.ismodule(node)):
            for name in ("call", "__call__"):
                if inspect.isfunction(method := getattr(type(node), name, None)):
                    yield from self._visit(inspect.unwrap(method))
        for read in _readers(node):
            self._watched.append((read, value := read()))
            yield value


def _is_equal(new: Any, old: Any) -> bool:
    return isinstance(old, (*_PLAIN, bytes)) and type(new) is type(old) and bool(new == old)


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


@functools.cache
def _libraries() -> frozenset[str]:
    """The packages whose own globals and class attributes are not searched."""
    frameworks = (name for x in registry.every() for name in (*x.requires, *x.packages))
    return frozenset({*frameworks, "flax", "numpy", "builtins"})


def _readers(node: Any) -> Iterator[Callable[[], Any]]:
    """A function for each value that `node` holds, which reads it as it is then."""
    if isinstance(node, functools.partial):
        yield from (lambda: node.func, lambda: node.args, lambda: node.keywords)
    elif inspect.isfunction(node):
        if _package(node) not in _libraries():
            yield from (functools.partial(_content, cell) for cell in node.__closure__ or ())
            yield from _of_keys(node.__globals__, _names(node.__code__))
            yield lambda: node.__defaults__
    elif isinstance(node, (dict, list, tuple)):
        if len(node) <= _ITEMS and isinstance(node, dict):
            yield from _of_keys(node, list(node))
        elif len(node) <= _ITEMS:
            yield from (functools.partial(_item, node, index) for index in range(len(node)))
    elif _has_settings(node):
        own = (cls for cls in type(node).__mro__ if _package(cls) not in _libraries())
        defaults = [name for cls in own for name, x in vars(cls).items() if isinstance(x, _PLAIN)]
        yield from (functools.partial(getattr, node, x, None) for x in defaults if x[0] != "_")
        yield from _of_keys(vars(node), [name for name in vars(node) if name[0] != "_"])


def _has_settings(node: Any) -> bool:
    """An array or a variable holds data, which compiled code takes as an argument."""
    if inspect.ismodule(node) or _package(type(node)) == "optiframe":
        return False
    if inspect.isclass(node):
        return _package(node) not in _libraries()
    return hasattr(node, "__dict__") and not hasattr(type(node), "shape")


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *itertools.chain(*inner)]


def _of_keys(held: Mapping[Any, Any], keys: Iterable[Any]) -> Iterator[Callable[[], Any]]:
    return (functools.partial(held.get, key) for key in keys if key in held)


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else None


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
