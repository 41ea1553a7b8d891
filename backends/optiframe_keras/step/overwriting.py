"""Variables with `overwrite_with_gradient`, such as the scales of Keras's float8 layers."""

from collections.abc import Sequence
from typing import Any

import keras

from optiframe.base.ops import Array
from optiframe_keras.state.storage import AddVariable, KerasStorage


class Overwritten:
    """The variables that take their gradient as their value. The chain treats them as frozen.

    Under `accumulate`, each takes the largest gradient since the last update.
    """

    def __init__(self, variables: Sequence[Any], accumulate: int, add: AddVariable) -> None:
        self._largest = {
            index: add(f"largest_{index}", x.shape, x.dtype, 0.0, x) if accumulate > 1 else None
            for index, x in enumerate(variables)
            if getattr(x, "overwrite_with_gradient", False)
        }

    @property
    def indices(self) -> list[int]:
        return list(self._largest)

    @property
    def variable_count(self) -> int:
        return sum(largest is not None for largest in self._largest.values())

    def apply(self, storage: KerasStorage, grads: Sequence[Array]) -> None:
        """Call this before the step, because the step changes the count of pending calls."""
        for index, largest in self._largest.items():
            variable, value = storage.params[index], grads[index]
            if value is None:
                continue
            if largest is not None:
                pending = storage.counts.counters["pending"]
                is_due = keras.ops.equal(pending.value, storage.plan.spec.accumulate - 1)
                value = keras.ops.maximum(value, largest.value)
                largest.assign(keras.ops.where(is_due, keras.ops.zeros_like(value), value))
                value = keras.ops.where(is_due, value, variable.value)
            variable.assign(value)
