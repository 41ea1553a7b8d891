"""Calling `make_network` with a seed, and finding the backend of what it returns."""

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.backend import registry
from optiframe.errors import OptiframeWarning, listed
from optiframe.networks.adapter import Example, Networks
from optiframe.networks.runner import Parts


class Draft:
    """A fresh network, which may have to see an example before it has weights."""

    def __init__(self, make_network: Callable[..., Any], seed: int) -> None:
        adapters = _loaded_adapters()
        self._network = _make(make_network, seed, adapters)
        self.backend, self._adapter = _adapter_of(self._network)
        if self.backend not in adapters:  # It imported its framework too late to be seeded.
            self._network = _make(make_network, seed, _loaded_adapters())
        self._seed = seed
        self.is_seeded = _takes_seed(make_network) or self._adapter.seeds(self._network)
        """Whether the seed can have reached the network's weights."""

    def take_apart(self, example: Example | None) -> Parts | None:
        # Lazy weights get their own seed, or they would repeat the other weights' numbers.
        with self._adapter.seeded(self._seed ^ 0x5EED5EED):
            parts = self._adapter.take_apart(self._network, example, self._seed)
        if parts and parts.constraints:
            name = next(iter(parts.constraints))
            raise ValueError(f"{name} has a constraint, which approximators do not apply")
        return parts


def networks_of(backend: str) -> Networks:
    if isinstance(networks := registry.load(backend).networks(), Networks):
        return networks
    raise ValueError(f"the {backend} backend cannot train networks")


def launched_processes() -> int:
    """How many processes torchrun, or a launcher like it, has started."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def require_one_process(backend: str, device: Any) -> None:
    if device is not None:
        raise ValueError(f"device is for the torch backend; {backend} uses its default device")
    if launched_processes() > 1:
        raise ValueError(f"only the torch backend trains in several processes, not {backend}")


def check_members(parts: Sequence[Parts]) -> None:
    """Refuse networks that cannot be stacked."""
    first = parts[0]
    for number, other in enumerate(parts[1:], 1):
        if layout(other) != layout(first):
            raise ValueError(f"make_network gave member {number} other shapes than member 0")
    if len(parts) > 1:
        _refuse_shared_layers(first, parts[1])


def check_different_starts(parts: Sequence[Parts], is_seeded: bool) -> None:
    """Refuse members with equal weights. Only warn if a seed was used: they may be pretrained."""
    if len(parts) < 2:
        return
    read, pairs = parts[0].runner.read, zip(parts[0].params, parts[1].params, strict=True)
    if not all(np.array_equal(read(a), read(b)) for a, b in pairs):
        return
    remedy = "give make_network a parameter named seed and use it, as in nnx.Rngs(seed)"
    if not is_seeded:
        raise ValueError(
            f"the members would start from the same weights: {remedy}. If they are meant to, take "
            "the parameter and leave it unused."
        )
    warnings.warn(
        f"the members start from the same weights. If that is not meant, {remedy}.",
        OptiframeWarning,
        stacklevel=2,
    )


def _refuse_shared_layers(first: Parts, second: Parts) -> None:
    """Refuse a trained layer that members share, unless they share the whole network."""
    pairs = zip(first.params, second.params, strict=True)
    shared = [getattr(a, "variable", a) is getattr(b, "variable", b) for a, b in pairs]
    rows = zip(first.infos, first.params, first.trainable, shared, strict=True)
    names = [
        info.name
        for info, param, is_trainable, is_shared in rows
        if is_trainable and is_shared and getattr(param, "requires_grad", True)
    ]
    if names and not all(shared):
        raise ValueError(
            f"the members share {listed(names)}, but each member trains a copy of its own, and the "
            "shared layer would never change. Make it inside make_network, or freeze it; or for "
            "one trunk with several heads, use one Approximator."
        )


def layout(parts: Parts) -> tuple[Any, ...]:
    return parts.runner, [info.shape for info in parts.infos], len(parts.buffers)


def _make(make_network: Callable[..., Any], seed: int, adapters: dict[str, Networks]) -> Any:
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


def _loaded_adapters() -> dict[str, Networks]:
    """The adapters of the backends whose framework is already imported."""
    loaded = [b for b in registry.every() if b.requires and sys.modules.get(b.requires[0])]
    adapters = {backend.name: backend.networks() for backend in loaded}
    return {name: x for name, x in adapters.items() if isinstance(x, Networks)}


def _adapter_of(network: Any) -> tuple[str, Networks]:
    for name, adapter in _loaded_adapters().items():
        if adapter.accepts(network):
            return name, adapter
    raise TypeError(
        f"make_network returned a {type(network).__name__}, expected a torch module, "
        "a Keras 3 model, or a flax linen or NNX module"
    )
