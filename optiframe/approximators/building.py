"""Calling `make_network` with a seed, and finding the backend of what it returns."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from optiframe import backends
from optiframe.approximators.adapter import Parts
from optiframe.errors import OptiframeWarning

Example = tuple[np.ndarray, ...]


class Draft:
    """A fresh network, which may have to see an example before it has weights."""

    def __init__(self, make_network: Callable[..., Any], seed: int) -> None:
        adapters = _loaded_adapters()
        self._network = _make(make_network, seed, adapters)
        self.backend, self._adapter = _adapter_of(self._network)
        if self.backend not in adapters:  # It imported its framework, too late to be seeded.
            self._network = _make(make_network, seed, _loaded_adapters())
        self._seed = seed

    def take_apart(self, example: Example | None) -> Parts | None:
        # Late weights get a seed of their own, or they would repeat the early ones.
        with self._adapter.seeded(self._seed ^ 0x5EED5EED):
            return self._adapter.take_apart(self._network, example, self._seed)


def check_members(parts: Sequence[Parts]) -> None:
    """Refuse networks that cannot be stacked, and warn of ones that start alike."""
    first = parts[0]
    for number, other in enumerate(parts[1:], 1):
        if layout(other) != layout(first):
            raise ValueError(f"make_network gave member {number} other shapes than member 0")
    if len(parts) > 1:
        pairs = zip(first.params, parts[1].params, strict=True)
        if all(np.array_equal(first.runner.read(a), first.runner.read(b)) for a, b in pairs):
            warnings.warn(
                "the members start from the same weights. If that is not meant, give make_network "
                "a parameter named seed and use it, as in nnx.Rngs(seed).",
                OptiframeWarning,
                stacklevel=2,
            )


def layout(parts: Parts) -> tuple[Any, ...]:
    return parts.runner, [info.shape for info in parts.infos], len(parts.buffers)


def _make(make_network: Callable[..., Any], seed: int, adapters: dict[str, ModuleType]) -> Any:
    if not callable(make_network) or any(a.accepts(make_network) for a in adapters.values()):
        raise TypeError(
            f"make_network must be a function that returns a fresh network, "
            f"got a {type(make_network).__name__}"
        )
    with contextlib.ExitStack() as stack:
        for adapter in adapters.values():
            stack.enter_context(adapter.seeded(seed))
        return make_network(seed=seed) if _takes_seed(make_network) else make_network()


def _takes_seed(make: Any) -> bool:
    if isinstance(make, functools.partial):
        return "seed" not in make.keywords and _takes_seed(make.func)
    # NNX's metaclass hides a class's signature.
    return "seed" in inspect.signature(make.__init__ if inspect.isclass(make) else make).parameters


def _loaded_adapters() -> dict[str, ModuleType]:
    """Those whose framework is imported. A Keras model may be a torch module too, so it leads."""
    adapters = {}
    for name, backend in sorted(backends._registered().items(), key=lambda x: x[0] != "keras"):
        package = backend.__name__.rpartition(".")[0]
        if sys.modules.get(backend.FRAMEWORKS[0]) and importlib.util.find_spec(
            f"{package}.network"
        ):
            adapters[name] = backend.part("network")
    return adapters


def _adapter_of(network: Any) -> tuple[str, ModuleType]:
    for name, adapter in _loaded_adapters().items():
        if adapter.accepts(network):
            return name, adapter
    raise TypeError(
        f"make_network returned a {type(network).__name__}, expected a torch module, "
        "a Keras 3 model, or a flax linen or NNX module"
    )
