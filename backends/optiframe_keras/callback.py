"""The adapter for Keras's `fit`.

What a callback sees depends on its place in the list, and none is shown the others. So ours finds
Keras's list among its callers, moves to the front, and wraps those that need it.
"""

import contextlib
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from optiframe.hosted import unwrap
from optiframe.state import hosting, life, run_length
from optiframe_keras.describe import loaded_classes
from optiframe_keras.state.storage import SAVED_WHILE_AVERAGED, KerasStorage

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def _is(callback: Any, name: str) -> bool:
    return isinstance(
        callback, loaded_classes(f"keras.callbacks.{name}", f"tf_keras.callbacks.{name}")
    )


class _Within:
    """Another callback, whose `on_epoch_end` runs inside a context."""

    def __init__(self, callback: Any, context: Context, after_fit: Any = None) -> None:
        self._callback, self._context, self._after_fit = callback, context, after_fit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._context():
            self._callback.on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._callback.on_train_end(logs)
        if self._after_fit:
            self._after_fit(self._callback)


class SpecCallback(keras.callbacks.Callback):
    """A Keras callback that lets the spec alone decide the updates of `fit`.

    Compile the model with `optiframe.to_keras(spec)`, and put this callback anywhere in the list of
    callbacks. It takes no arguments, and works with Keras 3 and Keras 2.

    A schedule with `steps: auto` lasts as long as the fit, and a schedule with `unit: epochs`
    follows the fit's epochs. Each epoch's logs get `learning_rate`, `grad_norm` and `skipped`.

    If the spec keeps an average of the weights, then validation, `EarlyStopping` and a
    `ModelCheckpoint` with `save_best_only` use the average. `evaluate` and `predict` use it if you
    pass them this callback. Other checkpoints hold the training weights.
    [Trainers](../hosts.md#keras) has the details.

    Raises:
        SpecError: Raised by `fit` if the optimizer's `learning_rate` is a callable, or if another
            callback contradicts the spec. Those callbacks are `LearningRateScheduler`,
            `SwapEMAWeights`, and `ReduceLROnPlateau` when the spec has a schedule. It is also
            raised if a schedule has `steps: auto` and the fit's length is not known.
        TypeError: Raised by `fit` if the model was not compiled with an optiframe optimizer.

    Examples:
        >>> import keras, numpy as np, optiframe
        >>> from optiframe_keras import SpecCallback
        >>> model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        >>> rate = {"schedule": "linear", "peak": 0.5, "steps": "auto"}
        >>> model.compile(optiframe.to_keras({"name": "sgd", "lr": rate}), "mse")
        >>> x, y = np.ones((4, 2)), np.ones((4, 1))
        >>> run = model.fit(x, y, epochs=2, callbacks=[SpecCallback()], verbose=0)
        >>> run.history["learning_rate"]
        [0.5, 0.25]
    """

    def __init__(self) -> None:
        super().__init__()
        self._others: list[Any] = []
        self._open = contextlib.ExitStack()
        self._has_begun = False

    @property
    def _storage(self) -> KerasStorage:
        storage: KerasStorage = unwrap(self.model.optimizer).storage  # On JAX, `model` syncs.
        return storage

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        callers = (x.f_locals.get("self") for x, _ in traceback.walk_stack(inspect.currentframe()))
        if (owner := next((x for x in callers if _is(x, "CallbackList")), None)) is None:
            return
        self._others = [x for x in owner.callbacks if not isinstance(x, SpecCallback)]
        # Keras goes on through the old list, and a second SpecCallback would count twice.
        owner.callbacks = [self, *map(self._wrapped, self._others)]

    def _implements_train_batch_hooks(self) -> bool:
        """tf_keras asks this of each callback, also of one that derives from Keras 3's."""
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def _wrapped(self, other: Any) -> Any:
        if _is(other, "ModelCheckpoint") and other.save_best_only:
            return _Within(other, self._averaged)
        if _is(other, "EarlyStopping") and other.restore_best_weights:
            return _Within(other, lambda: self._keeping_average(other), self._follow_restored)
        if _is(other, "TensorBoard"):
            return _Within(other, self._showing_applied_rate)
        return other

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        storage = self._storage
        with hosting.evaluating([storage] if storage.params else []):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", re.escape(SAVED_WHILE_AVERAGED))
                yield
            _ = self.model  # On JAX, an evaluation that was cut short still holds the variables.

    @contextlib.contextmanager
    def _keeping_average(self, stopping: Any) -> Iterator[None]:
        """Keras 2 restores the best weights at an epoch's end, which a swap would undo."""
        before = stopping.best_weights
        yield
        if stopping.best_weights is not before:
            with self._averaged():
                stopping.best_weights = self.model.get_weights()

    @contextlib.contextmanager
    def _showing_applied_rate(self) -> Iterator[None]:
        """`TensorBoard` writes `optimizer.learning_rate` over the rate in the logs."""
        storage = self._storage
        storage.shows_applied_rate = True
        try:
            yield
        finally:
            storage.shows_applied_rate = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._open.close()
        storage, self._has_begun = self._storage, False
        spec = storage.plan.spec
        if storage.rate_source is not None:
            raise hosting.given_twice("the optimizer's learning_rate is a callable", "its own lr")
        for other in self._others:
            name = type(other).__name__
            if _is(other, "LearningRateScheduler"):
                raise hosting.given_twice(f"a {name} sets the rate", "its own lr")
            if _is(other, "SwapEMAWeights"):
                raise hosting.given_twice(f"a {name} swaps the weights", "its own average")
            if _is(other, "ReduceLROnPlateau"):
                hosting.require_no_schedule(name, spec)
        self.model.__dict__["evaluate"] = self._validate

    def _validate(self, *args: Any, **options: Any) -> Any:
        """Keras tells no callback of an interrupt, which would leave the average in the model."""
        with self._open:
            return type(self.model).evaluate(self.model, *args, **options)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Only now is it known whether the fit resumes, and `BackupAndRestore` has loaded."""
        if self._has_begun:
            return
        storage, self._has_begun = self._storage, True
        plan, epochs, steps = storage.plan, self.params["epochs"], self.params["steps"]
        updates, done = (steps and run_length.updates_in(plan, n * steps) for n in (epochs, epoch))
        lengths = {"updates": updates, "epochs": epochs}
        run_length.begin(storage, "fit", lengths, {"updates": done or 0, "epochs": epoch})
        if storage.plan is not plan:
            self.model.make_train_function(force=True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs.update(hosting.logs(self._storage))
        life.advance(self._storage, {"epochs": 1})

    def on_train_end(self, logs: Any = None) -> None:
        self.model.__dict__.pop("evaluate", None)
        hosting.end_run(self._storage)

    def _follow_restored(self, stopping: Any) -> None:
        """After `EarlyStopping` has put the best average into the model, that is the average."""
        storage, best = self._storage, stopping.best_weights
        if (
            best
            and storage.plan.has_average
            and all(map(np.array_equal, best, self.model.get_weights()))
        ):
            life.resync(storage)

    def on_test_begin(self, logs: Any = None) -> None:
        self._open.enter_context(self._averaged())

    def on_test_end(self, logs: Any = None) -> None:
        self._open.close()

    on_predict_begin, on_predict_end = on_test_begin, on_test_end
