"""What Keras's and Addons' classes must tell our optimizer, and have no hook for.

A wrapper counts our variables with its own, and skips a file that has fewer. A loss scale keeps
non-finite gradients from us. Keras 2 tells no OptimizerV2 that `fit` has ended. So those methods
are extended. They are unchanged for other optimizers.
"""

import functools
from collections.abc import Callable
from typing import Any

from optiframe.chain.plan import IN_A_ROW
from optiframe_keras import loading, progress
from optiframe_keras.methods import SpecMethods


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
    _extend(cls, "_stateful_handle_non_finite_grads", _handle_overflow)
    _extend(cls, "_stateless_handle_non_finite_grads", _handle_overflow_statelessly)


def _load_own_variables(original: Any, wrapper: Any, ours: Any, store: Any) -> None:
    if not wrapper.built:
        original(store)
    elif store.keys():
        loading.load_store(ours.storage, store, lambda: _variables(wrapper))
        own = len(wrapper.variables) - len(ours.variables)
        ours.storage.values_to_come_again = len(store.keys()) - own


def _handle_overflow(original: Any, wrapper: Any, ours: Any) -> None:
    original()
    progress.count_overflow(ours.storage, ours.stepper, True)


def _handle_overflow_statelessly(
    original: Any, wrapper: Any, ours: Any, optimizer_variables: Any, trainable_variables: Any
) -> Any:
    import keras  # Only Keras 3 gets here.

    trainable_variables, values = original(optimizer_variables, trainable_variables)
    count = ours.storage.counts.counters[IN_A_ROW]
    with keras.StatelessScope(list(zip(wrapper.variables, values, strict=True))) as scope:
        progress.count_overflow(ours.storage, ours.stepper, True)
    pairs = zip(wrapper.variables, values, strict=True)
    return trainable_variables, [scope.get_current_value(v) if v is count else x for v, x in pairs]


@functools.cache
def extend_end_of_fit(callback_list: Any) -> None:
    """For Keras 2, whose newer optimizers are finalized just before the callbacks hear of it."""
    original = callback_list.on_train_end

    @functools.wraps(original)
    def on_train_end(callbacks: Any, *args: Any, **named: Any) -> Any:
        model = getattr(callbacks, "model", None)
        if (ours := _ours_inside(getattr(model, "optimizer", None))) is not None:
            ours.finalize_variable_values(model.trainable_variables)  # type: ignore[union-attr]
        return original(callbacks, *args, **named)

    callback_list.on_train_end = on_train_end
