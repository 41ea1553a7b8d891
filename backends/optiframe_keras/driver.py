"""`optiframe.Optimizer` on a Keras model, a `tf.Module`, or a tree of their variables."""

import contextlib
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import trees
from optiframe.chain import Plan
from optiframe.driver import Driver, Snapshot, member_shape
from optiframe.ops import Array
from optiframe.params import ParamInfo, describe_by_name
from optiframe.spec import Spec
from optiframe_keras.backend import loaded_classes, part
from optiframe_keras.describe import describe, layer_types
from optiframe_keras.state import State, dtype_name, read, to_numpy


def create(
    spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
) -> Driver:
    keras = importlib.import_module("keras")
    legacy = keras.__version__.startswith("2") or isinstance(
        params, loaded_classes("tf_keras.layers.Layer")
    )
    framework = "tensorflow" if legacy else keras.backend.backend()
    if hasattr(params, "trainable_variables"):
        variables = list(params.trainable_variables)
        infos = describe(variables, layer_types(params))
        if not variables:
            raise ValueError(
                "the model has no trainable variables; build it, or call it once, first"
            )
    else:
        leaves = trees.flatten(params)
        variables = list(leaves.values())
        for name, leaf in leaves.items():
            if not hasattr(leaf, "assign"):
                raise TypeError(
                    f"{name} is a {type(leaf).__name__}; pass one model, or only variables"
                )
        if (
            infos is None
            and isinstance(params, list)
            and members is None
            and len(params) == len(leaves)
        ):
            infos = describe(variables)
        infos = infos or [
            describe_by_name(n, member_shape(n, x.shape, members)) for n, x in leaves.items()
        ]
    if framework != "tensorflow" and isinstance(
        variables[0], loaded_classes("tensorflow.Variable")
    ):
        raise TypeError(
            f"tf.Variables need KERAS_BACKEND=tensorflow, but Keras runs on {framework}"
        )
    if members is not None and (
        framework != "tensorflow" or hasattr(params, "trainable_variables")
    ):
        raise ValueError(
            "members needs a dict of stacked tf.Variables, torch tensors or JAX arrays"
        )
    cls = part("legacy").LegacyOptimizer if legacy else part("optimizer").Optimizer
    native = cls(spec, _members=members)
    native.build(variables, infos)
    return KerasDriver(native, params, framework)


class KerasDriver(Driver):
    finds_initial_weights = True

    def __init__(self, native: Any, params: Any, framework: str) -> None:
        self.native, self.params, self._framework = native, params, framework
        self._held: State = native._held
        self.members = self._held.members

    @property
    def plan(self) -> Plan:
        return self._held.plan

    def step(self, grads: Any, active: np.ndarray | None) -> None:
        if grads is None:
            raise TypeError("step needs the gradients; only torch keeps them on the parameters")
        grads = trees.align(grads, [info.name for info in self.plan.infos])
        if active is not None:
            self.native._stepper.apply(grads, active)
        elif any(grad is not None for grad in grads):
            self.native.apply_gradients(zip(grads, self._held.params, strict=True))

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        lib, variables = importlib.import_module(self._framework), self._held.params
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
            with importlib.import_module("keras").StatelessScope(mapping) as scope:
                loss = loss_fn(self.params, *args)
            return loss.sum(), (loss, [scope.get_current_value(other) for other in others])

        grads, (loss, updated) = lib.grad(pure, has_aux=True)(self.arrays())
        for variable, value in zip(others, updated, strict=True):
            if value is not None:
                variable.assign(value)
        return loss, grads

    def arrays(self) -> list[Array]:
        return [self._held.xp().copy(read(variable)) for variable in self._held.params]

    def assign(self, arrays: Sequence[Array]) -> None:
        for variable, array in zip(self._held.params, arrays, strict=True):
            _assign(variable, array)

    def averages(self) -> list[Array]:
        return self._held.averages()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        return self._held.averaged()

    def shaped(self, arrays: Sequence[Array]) -> Any:
        if hasattr(self.params, "trainable_variables"):
            return {info.name: x for info, x in zip(self.plan.infos, arrays, strict=True)}
        return trees.unflatten(self.params, arrays)

    def counters(self) -> dict[str, np.ndarray]:
        return _copies(self._held.counters)

    def advance(self, amounts: Mapping[str, int]) -> None:
        self._held.advance(amounts)

    def resync(self) -> None:
        self._held.resync()

    def get_rate(self) -> float:
        return float(to_numpy(read(self._held.rate)))

    def set_rate(self, rate: float) -> None:
        self._held.set_rate(rate)

    def to_numpy(self, array: Array) -> np.ndarray:
        return to_numpy(array)

    def snapshot(self) -> Snapshot:
        self._held.fill_copies_if_unstarted()
        return Snapshot(self.counters(), [_copies(slots) for slots in self._held.slots])

    def restore(self, snapshot: Snapshot) -> None:
        held = [self._held.counters, *self._held.slots]
        for variables, values in zip(held, [snapshot.counters, *snapshot.slots], strict=True):
            for name, variable in variables.items():
                _assign(variable, values[name])
        _assign(self.native.iterations, np.asarray(snapshot.counters["step"].max()))


def _copies(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: to_numpy(read(variable)) for name, variable in variables.items()}


def _assign(variable: Any, value: Array) -> None:
    if isinstance(value, np.ndarray) and dtype_name(variable) != "bfloat16":
        value = np.array(value, dtype_name(variable), order="C")
    variable.assign(value)
