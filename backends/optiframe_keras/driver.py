"""`optiframe.Optimizer` on a Keras model, a `tf.Module`, or a tree of their variables."""

import contextlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from optiframe.backend import Attached, Driver
from optiframe.backend.driver import Arrays, Untrained
from optiframe.base import trees
from optiframe.base.ops import Array
from optiframe.checkpoint.untrained import of_trained_layers
from optiframe.params import ParamInfo, describe_leaves
from optiframe.spec import Spec
from optiframe.state import buffers
from optiframe_keras.describe import describe, layer_types, loaded_classes, raw_name, statistics
from optiframe_keras.methods import SpecMethods
from optiframe_keras.state import untrained
from optiframe_keras.state.buffers import KerasBuffers, TfBuffers
from optiframe_keras.state.storage import KerasStorage
from optiframe_keras.state.variables import read
from optiframe_keras.step import precision


def create_native(spec: Spec, model: Any, legacy: bool, members: int | None = None) -> Any:
    if legacy:  # Each of the two modules needs its own generation of Keras.
        from optiframe_keras import legacy as keras_2

        return keras_2.create(spec, model, members)
    from optiframe_keras import optimizer

    return optimizer.create(spec, model, members)


def _is_model(params: Any) -> bool:
    return hasattr(params, "trainable_variables")


def _trainable(model: Any) -> list[Any]:
    if variables := list(model.trainable_variables if _is_model(model) else model):
        return variables
    raise ValueError("the model has no trainable variables; build it, or call it once, first")


def variables_of(params: Any, members: int | None) -> tuple[list[Any], list[ParamInfo]]:
    if _is_model(params):
        return _trainable(params), describe(_trainable(params), layer_types(params))
    leaves = trees.flatten(params)
    for name, leaf in leaves.items():
        if not hasattr(leaf, "assign"):
            raise TypeError(f"{name} is a {type(leaf).__name__}; pass one model, or only variables")
    flat = isinstance(params, list) and members is None and len(params) == len(leaves)
    return list(leaves.values()), describe(params) if flat else describe_leaves(leaves, members)


class KerasDriver(Driver):
    storage: KerasStorage

    def __init__(
        self,
        spec: Spec,
        params: Any,
        members: int | None,
        infos: Sequence[ParamInfo] | None,
        positions: Sequence[int] | None = None,
        native: Any = None,
    ) -> None:
        """In a copy, `positions` picks from a model's weights. A given `native` is built."""
        legacy = keras.__version__.startswith("2")
        legacy |= isinstance(params, loaded_classes("tf_keras.layers.Layer"))
        self._framework = "tensorflow" if legacy else keras.backend.backend()
        if native is None:
            if positions is None:
                variables, described = variables_of(params, members)
                infos = infos or described
            else:
                variables = list(map(_weights(params).__getitem__, positions))
            on_tensorflow = self._framework == "tensorflow"
            if not on_tensorflow and isinstance(
                variables[0], loaded_classes("tensorflow.Variable")
            ):
                raise TypeError(
                    "tf.Variables need KERAS_BACKEND=tensorflow, "
                    f"but Keras runs on {self._framework}"
                )
            if members is not None and (not on_tensorflow or _is_model(params)):
                raise ValueError(
                    "members needs a dict of stacked tf.Variables, torch tensors or JAX arrays"
                )
            native = create_native(spec, None, legacy, members)
            native.build(variables, infos)
        self.native, self.params, self.storage = native, params, native.storage

    def __reduce__(self) -> tuple[Any, ...]:
        cls, arguments, saved = super().__reduce__()
        if not _is_model(self.params):
            return cls, arguments, saved
        found = {id(variable): position for position, variable in enumerate(_weights(self.params))}
        return cls, (*arguments, [found[id(x)] for x in self.storage.params]), saved

    def statistics(self) -> dict[str, Array]:
        return {name: read(variable) for name, variable in self._statistics().items()}

    def write_statistics(self, values: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._statistics().items():
            if name in values:
                self.storage.assign(variable, values[name])

    def untrained(self) -> Untrained:
        frozen, *named, _ = self._untrained()
        statistics, others, random = ({name: read(x) for name, x in each.items()} for each in named)
        return Untrained(
            [x._replace(value=read(x.value)) for x in frozen], statistics, others, random
        )

    def write_untrained(self, values: Mapping[str, np.ndarray]) -> None:
        self.write_statistics(values)
        frozen, statistics, others, random, _ = self._untrained()
        variables = {**{x.info.name: x.value for x in frozen}, **statistics, **others, **random}
        for name in variables.keys() & values.keys():
            self.storage.assign(variables[name], values[name])
        if others.keys() & values.keys():
            untrained.finalize(self.params)

    def _untrained(self) -> Untrained:
        """Like `untrained`, but holding the variables instead of their values."""
        if not _is_model(self.params):
            return Untrained()
        return untrained.variables(self.params, self.storage.params, self._statistics())

    def follow_buffers(self, source: Any) -> None:
        variables = source
        if source is None:
            if not _is_model(self.params):
                raise buffers.without_a_model()
            found = self._untrained()
            variables = {**self._statistics(), **found.frozen_statistics, **found.buffers}
        kind = TfBuffers if self._framework == "tensorflow" else KerasBuffers
        self.storage.buffers = kind(source, variables, self.storage.xp)

    def from_numpy(self, array: np.ndarray) -> Any:
        if self._framework == "torch":  # A tensor with a gradient does not compute with NumPy's.
            return keras.ops.convert_to_tensor(array, array.dtype.name)
        return array

    def full_products(self) -> contextlib.AbstractContextManager[None]:
        return precision.full_products(self._framework)

    def _statistics(self) -> dict[str, Any]:
        if not (found := statistics(self.params)):
            return {}
        others = {*map(raw_name, _weights(self.params))} - found.keys()
        return of_trained_layers(found, map(raw_name, self.storage.params), others)

    def step(self, grads: Sequence[Any] | None, active: np.ndarray | None) -> None:
        if self.storage.buffers:
            self._require_visible_buffers()
        self.storage.is_driven = True
        try:
            with buffers.following(self.storage):
                self._step(grads, active)
        finally:
            self.storage.is_driven = False

    def _require_visible_buffers(self) -> None:
        stepper = self.native.stepper
        if stepper.is_on_replica() or (stepper.is_tracing() and self._framework == "jax"):
            raise buffers.refusal(
                "a step under jax.jit or on a strategy's replica cannot keep their averages",
                "Call step outside",
            )

    def _step(self, grads: Sequence[Any] | None, active: np.ndarray | None) -> None:
        if active is not None:
            self.native.stepper.apply(grads, active)
        elif grads:  # A missing gradient is intended here, so avoid Keras's warning.
            pairs = zip(grads, self.storage.params, strict=True)
            if present := [pair for pair in pairs if pair[0] is not None]:
                self.native.apply_gradients(present)

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        lib, variables = importlib.import_module(self._framework), self.storage.params
        if self._framework == "tensorflow":
            with lib.GradientTape() as tape:
                loss = loss_fn(self.params, *args)
            return loss, tape.gradient(loss, variables)
        if self._framework == "torch":
            with lib.enable_grad():
                loss = loss_fn(self.params, *args)
                grads = lib.autograd.grad(
                    loss.sum(), [v.value for v in variables], allow_unused=True
                )
            return loss.detach(), list(grads)
        others = list(getattr(self.params, "non_trainable_variables", ()))

        def pure(values: list[Array]) -> tuple[Array, Any]:
            mapping = list(zip(variables, values, strict=True))
            with keras.StatelessScope(mapping) as scope:
                loss = loss_fn(self.params, *args)
            return loss.sum(), (loss, [scope.get_current_value(other) for other in others])

        grads, (loss, updated) = lib.grad(pure, has_aux=True)(self.storage.read_params())
        for variable, value in zip(others, updated, strict=True):
            if value is not None:
                variable.assign(value)
        return loss, grads

    def evaluate(self, function: Callable[..., Array], args: Sequence[Any]) -> Any:
        value = function(self.params, *args)
        return value.detach() if hasattr(value, "detach") else value

    def curvature(
        self, function: Callable[..., Array], args: Sequence[Any]
    ) -> Callable[[Arrays], Arrays]:
        lib, variables = importlib.import_module(self._framework), self.storage.params
        if self._framework == "tensorflow":
            return _taped_products(lib, lambda: function(self.params, *args), variables)
        if self._framework == "torch":
            from optiframe_torch.state import solving as on_torch

            values = [variable.value for variable in variables]
            return on_torch.hessian_products(lambda: function(self.params, *args), values)
        from optiframe_jax.step import solving as on_jax

        def pure(values: list[Array]) -> Array:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(self.params, *args)

        return on_jax.hessian_products(pure, self.storage.read_params())


def _taped_products(
    tf: Any, function: Callable[[], Array], variables: Sequence[Any]
) -> Callable[[Arrays], Arrays]:
    """A function that multiplies vectors by the Hessian of `function`'s sum. None stands for 0."""
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            value = function()
        slopes = [
            x if x is None else tf.convert_to_tensor(x) for x in inner.gradient(value, variables)
        ]

    def product(vectors: Arrays) -> Arrays:
        both = zip(slopes, vectors, strict=True)
        pairs = [(x, tf.cast(v, x.dtype)) for x, v in both if x is not None and v is not None]
        if not pairs:
            raise ValueError("the divergence has no second derivative in the parameters")
        outputs, weights = map(list, zip(*pairs, strict=True))
        return list(outer.gradient(outputs, variables, weights))

    return product


def _weights(model: Any) -> list[Any]:
    """All of the model's weights, in an order that survives freezing a layer and copying."""
    return list(getattr(model, "weights", None) or model.variables)


def attach(optimizer: Any, model: Any, state: Any) -> Attached:
    if state is not None:
        raise TypeError("state= is for optax; a keras optimizer holds its own state")
    native: Any = getattr(optimizer, "inner_optimizer", optimizer)
    if not issubclass(type(native), SpecMethods):
        raise TypeError(f"expected the result of to_keras, got a {type(native).__name__}")
    storage, variables = native.storage, _trainable(model)
    native.build(variables)
    infos = storage.plan.described
    if _is_model(model):
        keys, ours = map(storage.key, variables), list(map(storage.key, storage.params))
        described = dict(zip(keys, describe(variables, layer_types(model)), strict=True))
        if described.keys().isdisjoint(ours):
            raise ValueError("this optimizer does not train this model")
        infos = list(map(described.get, ours, infos))
    return Attached(KerasDriver(native.spec, model, None, None, native=native), infos)
