"""Makes an optimizer that wraps ours load through ours.

Keras 3's `LossScaleOptimizer` and Addons' wrappers count our variables with their own. They would
assign them unchecked, skip a file that has another number of them, or leave them out. So the one
object that builds our optimizer gets loading methods of its own. Its class stays as it is.
"""

import inspect
import itertools
import traceback
import types
from collections.abc import Sequence
from typing import Any

from optiframe.hosted import innermost
from optiframe_keras.state import loading

_DEPTH = 12
"""A wrapper that is building our optimizer is at most so many calls away."""


def take_over_loading(ours: Any, kinds: tuple[type, ...]) -> None:
    """Call this while `ours` is being built. A wrapper gives it no reference to itself."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _DEPTH):
        is_building = frame.f_code.co_name in ("build", "_create_slots")
        wrapper = frame.f_locals.get("self") if is_building else None
        if isinstance(wrapper, kinds) and innermost(wrapper) is ours:
            for method in (set_weights, load_own_variables):
                if hasattr(wrapper, method.__name__):
                    vars(wrapper)[method.__name__] = types.MethodType(method, wrapper)


def set_weights(wrapper: Any, weights: Sequence[Any]) -> None:
    def variables() -> list[Any]:
        return list(wrapper.weights if hasattr(wrapper, "weights") else wrapper.variables)

    loading.load(innermost(wrapper).storage, weights, variables)


def load_own_variables(wrapper: Any, store: Any) -> None:
    """Keras 3 loads our optimizer next, which assigns the wrapper's values once its own fit."""
    ours = innermost(wrapper)
    own = enumerate(wrapper.variables[: -len(ours.variables)] if store.keys() else ())
    ours.storage.of_wrapper = [(variable, store[str(position)][...]) for position, variable in own]
