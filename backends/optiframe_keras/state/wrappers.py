"""Lets the optimizers that wrap ours load what they saved around one of an earlier format.

They count our variables with their own, and skip a file that has fewer. They tell the inner
optimizer nothing, so their classes' loading methods are extended. Others see no change.
"""

import functools
from collections.abc import Callable
from typing import Any

from optiframe_keras.methods import SpecMethods
from optiframe_keras.state import loading


def _ours_inside(optimizer: Any) -> Any:
    while optimizer is not None and not issubclass(type(optimizer), SpecMethods):
        optimizer = getattr(optimizer, "inner_optimizer", getattr(optimizer, "_optimizer", None))
    return optimizer


def _extend(cls: type, method: str, extension: Callable[..., Any]) -> None:
    """Around our optimizer, `extension` gets the bound method, the wrapper, ours and the rest."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def extended(wrapper: Any, *args: Any, **named: Any) -> Any:
        if (ours := _ours_inside(wrapper)) is None:
            return original(wrapper, *args, **named)
        return extension(functools.partial(original, wrapper), wrapper, ours, *args, **named)

    setattr(cls, method, extended)


@functools.cache
def extend_set_weights(cls: type) -> None:
    def set_weights(original: Any, wrapper: Any, ours: Any, weights: Any) -> None:
        if ours.storage.params:
            loading.load(ours.storage, weights, lambda: _variables(wrapper))
        else:
            original(weights)

    _extend(cls, "set_weights", set_weights)


def _variables(wrapper: Any) -> list[Any]:
    return list(wrapper.weights if hasattr(wrapper, "weights") else wrapper.variables)


@functools.cache
def extend_loss_scaling(cls: type) -> None:
    """For Keras 3's `LossScaleOptimizer`."""
    extend_set_weights(cls)
    _extend(cls, "load_own_variables", _load_own_variables)


def _load_own_variables(original: Any, wrapper: Any, ours: Any, store: Any) -> None:
    if not wrapper.built:
        original(store)
    elif store.keys():
        loading.load_store(ours.storage, store, lambda: _variables(wrapper))
        own = len(wrapper.variables) - len(ours.variables)
        ours.storage.values_to_come_again = len(store.keys()) - own
