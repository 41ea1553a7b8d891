"""The Keras 3 optimizer that runs a spec, on any of Keras's backends."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from optiframe.errors import CheckpointError, SpecError
from optiframe.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.spec import Spec, SpecLike
from optiframe_keras.describe import describe, layer_types
from optiframe_keras.state import State, StateMethods, read, to_numpy

if not keras.__version__.startswith("3"):
    raise ImportError(f"Keras {keras.__version__} is installed: use to_keras(spec, legacy=True)")


_IN_THE_SPEC = {
    "clipnorm": "clip_norm",
    "global_clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "weight_decay": "weight_decay",
    "use_ema": "moving_average",
    "gradient_accumulation_steps": "accumulate",
}


def _framework() -> tuple[Callable[[], Ops], str, Callable[[State], Any]]:
    """The array operations, the dtype of scalars and the stepper for Keras's backend."""
    backend, load = keras.backend.backend(), importlib.import_module
    if backend == "tensorflow":
        return (
            load("optiframe_keras.tf_ops").TfOps,
            "float64",
            load("optiframe_keras.tf_step").TfStepper,
        )
    if backend == "jax":
        ops = load("optiframe_jax.ops").JaxOps
        return ops, ops().wide.name, load("optiframe_keras.jax_step").JaxStepper
    if backend == "torch":
        xp = load("optiframe_torch.ops").TorchOps(keras.ops.zeros(()).device)
        return (
            lambda: xp,
            str(xp.wide).removeprefix("torch."),
            load("optiframe_keras.torch_step").TorchStepper,
        )
    raise RuntimeError(f"Keras cannot train on its {backend} backend")


def _outside_graphs() -> contextlib.AbstractContextManager[Any]:
    if keras.backend.backend() == "tensorflow":
        return importlib.import_module("tensorflow").init_scope()
    return contextlib.nullcontext()


@keras.saving.register_keras_serializable("optiframe")
class Optimizer(StateMethods, keras.optimizers.Optimizer):
    """A Keras 3 optimizer for any spec.

    `learning_rate` is the nominal rate: callbacks may write it, and a schedule in the spec keeps
    its shape on top of it. Clipping, decay, averaging and accumulation belong in the spec.
    """

    def __init__(
        self,
        spec: SpecLike,
        learning_rate: float | None = None,
        *,
        name: str | None = None,
        loss_scale_factor: float | None = None,
        _layer_types: Sequence[str] | None = None,
        _members: int | None = None,
    ) -> None:
        # Given a callable, Keras makes no rate variable; ours is wider than floatx.
        super().__init__(learning_rate=float, name=name, loss_scale_factor=loss_scale_factor)
        xp, wide, _ = _framework()
        self._owned: list[Any] = []  # tf.train.Checkpoint finds variables through attributes.
        self._held = State(Spec(spec), xp, wide, self._add, _members)
        if _members is None:
            self._held.counters["step"] = self.iterations
        self._held.add_counters()
        self._layer_types = None if _layer_types is None else tuple(_layer_types)
        if learning_rate is not None:
            self.learning_rate = learning_rate

    def _add(self, name: str, shape: tuple[int, ...], dtype: str, fill: float, param: Any) -> Any:
        def initializer(shape: Any, dtype: Any = None) -> Any:
            return np.full(shape, fill, dtype)

        layout = getattr(param, "_layout", None)  # Sharded like its parameter.
        variable = self.add_variable(shape, initializer, dtype, "only_first_replica", layout, name)
        if fill and keras.backend.backend() == "torch":
            variable.assign(initializer(shape, variable.dtype))  # It starts rounded to float32.
        self._owned.append(variable)
        return variable

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _IN_THE_SPEC and value not in (None, False):
            raise SpecError(f"{name}: put {_IN_THE_SPEC[name]} in the spec instead.")
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        return self._held.rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._held.set_rate(value)

    def build(self, variables: Sequence[Any], _infos: Sequence[ParamInfo] | None = None) -> None:
        if self.built:
            return
        variables, early = list(variables), len(self.variables)
        infos = _infos or describe(variables, self._layer_types)
        self._held.bind(variables, infos, self._var_key)
        super().build(variables)
        self._stepper = _framework()[2](self._held)
        self._constrained = any(variable.constraint is not None for variable in variables)
        if waiting := self._held.waiting:
            self._held.waiting = []
            with _outside_graphs():
                self._assign_saved(waiting, self.variables[early:])

    def apply(
        self, grads: Sequence[Array], trainable_variables: Sequence[Any] | None = None
    ) -> None:
        if len(grads) == 0:
            return
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            self.build(trainable_variables)
        elif not self.built:
            raise ValueError(
                "pass the variables with the gradients, or call build(variables) first"
            )
        grads = self._held.in_order(grads, trainable_variables or self._held.params)
        if self.loss_scale_factor is not None:
            grads = [g if g is None else keras.ops.divide(g, self.loss_scale_factor) for g in grads]
        self._stepper.apply(grads)
        if self._constrained:
            for variable, grad, cohort in zip(
                self._held.params, grads, self._held.plan.cohort_of, strict=True
            ):
                if cohort and grad is not None and variable.constraint is not None:
                    variable.assign(variable.constraint(variable))

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if keras.backend.backend() == "torch":  # Its step works in place.
            optimizer_variables, trainable_variables = (
                [keras.ops.convert_to_tensor(x).detach().clone() for x in values]
                for values in (optimizer_variables, trainable_variables)
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise SpecError("weight_decay.exclude: list the roles or name patterns there, in the spec.")

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for position, value in enumerate(self._held.waiting, len(self.variables)):
            store[str(position)] = value

    def load_own_variables(self, store: Any) -> None:
        """Keras would only warn of a mismatch, and drop the state of an unbuilt optimizer."""
        saved = [np.array(store[str(i)]) for i in range(len(store.keys()))]
        present = len(saved) if self.built else len(self.variables)
        self._assign_saved(saved[:present], self.variables)
        self._held.waiting = saved[present:]

    def _assign_saved(self, saved: Sequence[np.ndarray], variables: Sequence[Any]) -> None:
        if [value.shape for value in saved] != [tuple(variable.shape) for variable in variables]:
            raise CheckpointError(
                "the saved optimizer's variables do not fit this one's. "
                "That happens with another spec, or if layers were frozen since it was built. To "
                "take only the weights, load them before compile(), or with compile=False."
            )
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "spec": self.spec.to_dict(),
            "learning_rate": float(to_numpy(read(self.learning_rate))),
            "loss_scale_factor": self.loss_scale_factor,
            "_layer_types": self._layer_types and list(self._layer_types),
        }


def create(spec: Spec, model: Any) -> Optimizer:
    return Optimizer(spec, _layer_types=None if model is None else layer_types(model) or None)
