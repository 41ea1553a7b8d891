"""Finding backends.

Each entry point of the group `optiframe.backends` names a module that has a `BACKEND`. A program
may also `register` a backend.
"""

import functools
import importlib.util
from typing import Any

from optiframe.backend.protocol import Backend
from optiframe.errors import not_installed, suggestion

_REGISTERED: dict[str, Backend] = {}


def register(backend: Backend) -> None:
    _REGISTERED[backend.name] = backend


@functools.cache
def _from_entry_points() -> dict[str, Backend]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    found = [point.load().BACKEND for point in entry_points(group="optiframe.backends")]
    return {backend.name: backend for backend in sorted(found, key=lambda b: b.name, reverse=True)}


def every() -> list[Backend]:
    """All backends, in the order in which to ask them."""
    return sorted((_from_entry_points() | _REGISTERED).values(), key=lambda b: -b.priority)


def _missing(backend: Backend) -> list[str]:
    def found(package: str) -> bool:
        try:
            return importlib.util.find_spec(package) is not None
        except (ImportError, ValueError):
            return False

    return [package for package in backend.requires if not found(package)]


def installed() -> list[str]:
    """The names of the backends that need a framework and find it installed."""
    backends = (_from_entry_points() | _REGISTERED).values()
    return [backend.name for backend in backends if backend.requires and not _missing(backend)]


def load(name: str) -> Backend:
    """The backend of this name, or an error with the command that installs its framework."""
    backends = _from_entry_points() | _REGISTERED
    if name not in backends:
        choices = ", ".join(backends)
        raise ValueError(
            f"unknown backend {name!r}; expected {choices}.{suggestion(name, backends)}"
        )
    if missing := _missing(backends[name]):
        raise not_installed(missing[0], backends[name].extra)
    return backends[name]


def detect(params: Any) -> Backend:
    """The backend that `params` belong to."""
    for backend in every():
        if backend.handles(params):
            return load(backend.name)
    raise TypeError(
        f"no backend takes a {type(params).__name__}: pass a torch module, a Keras model, a flax "
        "NNX model, or a dict or tree of one framework's arrays (for flax linen, its params)"
    )
