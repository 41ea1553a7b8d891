"""Finding backends, through the entry-point group `optiframe.backends`.

A backend is a module that imports no framework until it is used, and has:

- `handles(params) -> bool`, which looks only at frameworks that are already imported;
- `FRAMEWORKS`, the packages it needs, and `EXTRA`, the extra that installs them;
- `part(name)`, which imports and returns one of its modules. `part("driver")` has
  `create(spec, params, members, infos) -> Driver`, and `part("parity")` has `train`.
"""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

from optiframe import reference
from optiframe.errors import suggestion


@functools.cache
def _registered() -> dict[str, ModuleType]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    points = {point.name: point for point in entry_points(group="optiframe.backends")}
    return {name: points[name].load() for name in sorted(points, reverse=True)}


def _missing(backend: ModuleType) -> list[str]:
    def found(package: str) -> bool:
        try:
            return importlib.util.find_spec(package) is not None
        except (ImportError, ValueError):
            return False

    return [package for package in backend.FRAMEWORKS if not found(package)]


def installed() -> list[str]:
    """The backends whose frameworks are installed."""
    return [name for name, backend in _registered().items() if not _missing(backend)]


def not_installed(package: str, extra: str) -> ImportError:
    return ImportError(
        f"{package} is not installed. In your clone of optiframe, run: pip install '.[{extra}]' "
        f"(or from anywhere: pip install 'optiframe[{extra}] @ git+<repository URL>')"
    )


def load(name: str) -> ModuleType:
    """The backend of this name, or an error with the command that installs its framework."""
    backends = _registered()
    if name not in backends:
        choices = ", ".join(backends)
        raise ValueError(
            f"unknown backend {name!r}; expected {choices}.{suggestion(name, backends)}"
        )
    if missing := _missing(backends[name]):
        raise not_installed(missing[0], backends[name].EXTRA)
    return backends[name]


def detect(params: Any) -> tuple[str, ModuleType]:
    """The name and module of the backend that `params` belong to."""
    if reference.handles(params):
        return "numpy", reference
    # A Keras model on torch is also a torch module, so Keras is asked first.
    for name in sorted(_registered(), key=lambda name: name != "keras"):
        if _registered()[name].handles(params):
            return name, load(name)
    raise TypeError(
        f"no backend takes a {type(params).__name__}: pass a torch module, a Keras model, a flax "
        "NNX model, or a dict or tree of one framework's arrays (for flax linen, its params)"
    )
