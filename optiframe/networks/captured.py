"""The Python values that a compiled network or loss holds as constants."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from optiframe.backend import registry

_PLAIN = (bool, int, float, complex, str, type(None), np.generic)
_DEPTH, _ITEMS = 4, 64
"""How far the search goes from a function or a layer, and how many items a container may have."""


class Captured:
    """Notices when a value changes that these functions and objects can reach.

    It follows closures, small containers, and the globals and public attributes that the code
    names. Other attributes are ignored, since those of an RL agent change all the time. The values
    that `readers` return are watched too.
    """

    def __init__(self, roots: Iterable[Any], readers: Iterable[Callable[[], Any]]) -> None:
        roots, given, known = list(roots), [(read, read()) for read in readers], -1
        self._names: set[str] = set()
        while len(self._names) > known:  # A new name may match an attribute that was skipped.
            known, level, self._watched = len(self._names), roots, list(given)
            self._seen: dict[int, Any] = {}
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
        if inspect.isfunction(node):
            self._names.update(*(code.co_names for code in _codes(node.__code__)))
            self._names.update(x for x in node.__code__.co_consts if isinstance(x, str))
        elif not (inspect.isroutine(node) or inspect.isclass(node) or inspect.ismodule(node)):
            own = (name for name in _own_attributes(node) if name in self._names)
            for name in ("call", "__call__", *own):
                method = getattr(type(node), name, None)
                if inspect.isfunction(method := getattr(method, "fget", method)):
                    yield from self._visit(inspect.unwrap(method))
        for read in _readers(node, self._names):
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


def _readers(node: Any, names: Container[str]) -> Iterator[Callable[[], Any]]:
    """For each value that `node` holds, a function that reads the value's current state."""
    if isinstance(node, functools.partial):
        yield from (lambda: node.func, lambda: node.args, lambda: node.keywords)
    elif inspect.isfunction(node):
        if _package(node) not in _libraries():
            yield from (functools.partial(_content, cell) for cell in node.__closure__ or ())
            yield from _of_keys(node.__globals__, _globals_of(node.__code__))
            yield lambda: node.__defaults__
    elif isinstance(node, (dict, list, tuple)):
        if len(node) <= _ITEMS and isinstance(node, dict):
            yield from (node.__len__, *_of_keys(node, list(node)))
        elif len(node) <= _ITEMS:
            yield from (functools.partial(_item, node, index) for index in range(len(node)))
    elif _has_settings(node):
        defaults = [name for name, x in _own_attributes(node).items() if isinstance(x, _PLAIN)]
        is_layer = _package(type(node)) in _libraries()  # A library's code is not searched.
        for name in dict.fromkeys([*defaults, *vars(node)]):
            if name[0] != "_" and (is_layer or name in names):
                yield functools.partial(_attribute, node, name)


def _own_attributes(node: Any) -> dict[str, Any]:
    """The attributes that the node's classes define, leaving out the classes of libraries."""
    classes = (cls for cls in type(node).__mro__[::-1] if _package(cls) not in _libraries())
    return {name: x for cls in classes for name, x in vars(cls).items()}


def _has_settings(node: Any) -> bool:
    """Whether to watch a node's attributes. An array or variable is an argument, not a constant."""
    if inspect.ismodule(node) or _package(type(node)) == "optiframe":
        return False
    if inspect.isclass(node):
        return _package(node) not in _libraries()
    return hasattr(node, "__dict__") and not hasattr(type(node), "shape")


def _attribute(node: Any, name: str) -> Any:
    return vars(node).get(name, getattr(type(node), name, None))


def _codes(code: types.CodeType) -> list[types.CodeType]:
    inner = (_codes(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return [code, *itertools.chain(*inner)]


@functools.lru_cache(1024)
def _globals_of(code: types.CodeType) -> list[str]:
    every = itertools.chain(*map(dis.get_instructions, _codes(code)))
    return [x.argval for x in every if x.opname == "LOAD_GLOBAL"]


def _of_keys(held: Mapping[Any, Any], keys: Iterable[Any]) -> Iterator[Callable[[], Any]]:
    return (functools.partial(held.get, key) for key in keys if key in held)


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else None


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
