"""Steps a Keras optimizer as a training loop does, or skips ahead."""

import contextlib
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optiframe.backend.skipping import WATCHED, Counts, changed_numbers, python_numbers
from optiframe_keras.interop.copying import MAKE_IT

EAGER = 60
"""Compiling takes about as long as so many eager steps."""


class Run:
    """Steps eagerly at first, and compiled once it is known that Python keeps no count."""

    is_copy_of_stepped = False

    def __init__(
        self,
        optimizer: Any,
        variables: Sequence[Any],
        trained: Sequence[int],
        tensor: Callable[..., Any],
        is_foreign: bool,
        compiles: bool,
    ) -> None:
        self._optimizer, self._trained, self._tensor = optimizer, trained, tensor
        self._all_variables, self._variables = variables, [variables[i] for i in trained]
        self._is_foreign, self._compiles, self._steps = is_foreign, is_foreign and compiles, 0
        self._apply: Callable[[Sequence[Any]], None] = self._apply_eagerly
        self._counts = Counts(lambda: {at: x.numpy().item() for at, x in self._scalars().items()})
        self._has_hidden_state = False
        self._weights: list[np.ndarray] | None = None
        """As the compiled step gave them."""

    def weights(self) -> list[np.ndarray]:
        return self._weights or [x.numpy() for x in self._all_variables]

    def _apply_eagerly(self, grads: Sequence[Any]) -> None:
        tensors = [self._tensor(x, "float64") if isinstance(x, np.ndarray) else x for x in grads]
        self._optimizer.apply_gradients([*zip(tensors, self._variables, strict=True)])

    def step(self, grads: Sequence[np.ndarray]) -> None:
        is_watched = self._steps < WATCHED and self._is_foreign
        before = self._python_numbers() if is_watched else {}
        self._apply([grads[i] for i in self._trained])
        if is_watched and (changed := changed_numbers(before, self._python_numbers())):
            self._has_hidden_state |= self._steps > 0  # The first step builds the optimizer.
            if self.is_copy_of_stepped and not self._steps:
                self._refuse_counts([path for path in changed if before.get(path)])
        self._steps += 1
        self._counts.note_step()
        if self._steps == WATCHED and self._compiles and not self._has_hidden_state:
            # Code that needs a tensor's value cannot be traced, and goes on eagerly.
            with contextlib.suppress(AttributeError, NotImplementedError, TypeError, ValueError):
                self._apply = self._compiled()

    def _compiled(self) -> Callable[[Sequence[np.ndarray]], None]:
        """One vector goes in and one comes out, since each array that crosses takes time."""
        tf = importlib.import_module("tensorflow")
        sizes = [math.prod(x.shape) for x in self._variables]
        shapes = [tuple(x.shape) for x in self._all_variables]
        ends = np.cumsum([*map(math.prod, shapes)])[:-1]

        def flat_step(vector: Any) -> Any:
            pairs = zip(tf.split(vector, sizes), self._variables, strict=True)
            self._apply_eagerly([tf.reshape(grad, x.shape) for grad, x in pairs])
            return tf.concat([tf.reshape(x, [-1]) for x in self._all_variables], 0)

        signature = tf.TensorSpec([sum(sizes)], "float64")
        traced = tf.function(flat_step, autograph=False).get_concrete_function(signature)

        def apply(grads: Sequence[np.ndarray]) -> None:
            flat = traced(tf.constant(np.concatenate(grads, axis=None))).numpy()
            self._weights = [*map(np.reshape, np.split(flat, ends), shapes)]

        return apply

    def skip(self, steps: int) -> bool:
        if self._has_hidden_state or hasattr(self._optimizer, "spec"):
            return False
        scalars = self._scalars()
        for at, gain in self._counts.skip(steps).items():
            scalars[at].assign_add(np.full_like(scalars[at].numpy(), gain))
        return True

    def _state(self) -> list[Any]:
        variables = self._optimizer.variables
        return variables() if inspect.ismethod(variables) else variables

    def _scalars(self) -> dict[Any, Any]:
        return {at: x for at, x in enumerate(self._state()) if tuple(x.shape) in ((), (1,))}

    def _python_numbers(self) -> dict[str, Any]:
        return python_numbers(vars(self._optimizer), {*map(id, (*self._state(), *self._variables))})

    def _refuse_counts(self, names: Sequence[str]) -> None:
        if names:
            raise ValueError(
                f"{type(self._optimizer).__name__} has been stepped, and the first value of its "
                f"{names[0]} is not known. {MAKE_IT}"
            )
