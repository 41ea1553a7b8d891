"""The OptimizerV2 that runs a spec, for Keras 2 (TensorFlow 2.15) and tf_keras."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from optiframe.errors import OptiframeWarning, SpecError
from optiframe.ops import Array
from optiframe.params import ParamInfo
from optiframe.spec import Spec, SpecLike
from optiframe_keras.describe import describe, layer_types
from optiframe_keras.state import State, StateMethods
from optiframe_keras.tf_ops import TfOps
from optiframe_keras.tf_step import Part, TfStepper

if tuple(map(int, tf.__version__.split(".")[:2])) <= (2, 15):
    keras = tf.keras
else:
    try:
        import tf_keras as keras  # type: ignore[no-redef]
    except ModuleNotFoundError as error:
        raise ImportError(
            f"legacy=True needs Keras 2: pip install tf_keras~={tf.__version__}"
        ) from error


@keras.utils.register_keras_serializable("optiframe")
class LegacyOptimizer(StateMethods, keras.optimizers.legacy.Optimizer):
    """A Keras 2 optimizer for any spec. It is bound to the first variables that it sees."""

    _HAS_AGGREGATE_GRAD = True

    def __init__(
        self,
        spec: SpecLike,
        learning_rate: float | None = None,
        *,
        name: str = "optiframe",
        _layer_types: Sequence[str] | None = None,
        _members: int | None = None,
    ) -> None:
        super().__init__(name)
        self._held = State(Spec(spec), TfOps, "float64", self._add, _members)
        self._held.add_counters()
        self._hyper["learning_rate"] = self._held.rate
        self._layer_types = None if _layer_types is None else tuple(_layer_types)
        self._ends = (0, 0)
        if learning_rate is not None:
            self.learning_rate = learning_rate

    def _add(self, name: str, shape: tuple[int, ...], dtype: str, fill: float, param: Any) -> Any:
        def initializer(shape: Any, dtype: Any, **_: Any) -> Any:
            return tf.fill(tf.constant(shape, tf.int64), tf.constant(fill, dtype))

        with tf.init_scope(), self._distribution_strategy_scope():
            variable = self.add_weight(
                name,
                list(shape),
                tf.int64 if dtype == "int" else dtype,
                initializer,
                trainable=False,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )
        self._weights.append(variable)
        return variable

    def _set_hyper(self, name: str, value: Any) -> None:
        if name != "learning_rate":
            raise SpecError(f"{name}: set it in the spec.")
        self._held.set_rate(value)

    def build(self, variables: Sequence[Any], _infos: Sequence[ParamInfo] | None = None) -> None:
        """Bind the optimizer to `variables` and create its state."""
        if not self._held.params:
            with tf.init_scope():
                iterations = self.iterations
            self._held.bind(variables, _infos or describe(variables, self._layer_types), _key)
            self._stepper = TfStepper(self._held, iterations)
            self._wrapped_stepper = TfStepper(self._held)  # A wrapper counts `iterations` itself.

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Array, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        pairs = list(grads_and_vars)
        if not pairs:
            return tf.no_op()
        self.build([variable for _, variable in pairs])
        present = self._transform_gradients([pair for pair in pairs if pair[0] is not None])
        grads = self._held.in_order(
            [grad for grad, _ in present], [variable for _, variable in present]
        )
        self._stepper.apply(grads, reduce=experimental_aggregate_gradients)
        for _, variable in present:
            if (
                variable.constraint is not None
                and self._held.plan.cohort_of[self._held.position(variable)]
            ):
                variable.assign(variable.constraint(variable))
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    # Addons' wrappers skip `apply_gradients`: they call `_create_slots` on every step, and then
    # one of the two methods below for each variable.
    def _create_slots(self, var_list: Sequence[Any]) -> None:
        self.build(var_list)
        self._ends = (self._held.position(var_list[0]), self._held.position(var_list[-1]))

    def _resource_apply_dense(self, grad: Array, var: Any) -> Any:
        spec = self.spec
        if spec.accumulate > 1 or (spec.clip_norm and not spec.clip_norm.per_tensor):
            raise SpecError(
                f"{'accumulate' if spec.accumulate > 1 else 'clip_norm'}: needs all gradients at "
                "once, but this wrapper hands them over one by one. Drop the wrapper, and put "
                "lookahead or moving_average in the spec."
            )
        if spec.on_nonfinite != "ignore":
            warnings.warn(
                "inside this wrapper, non-finite gradients are caught per variable, not per step. "
                "Put lookahead or moving_average in the spec instead, or set on_nonfinite: ignore.",
                OptiframeWarning,
                stacklevel=1,
            )
        position = self._held.position(var)
        part = Part(position == self._ends[0], position == self._ends[1])
        self._wrapped_stepper.apply(self._held.in_order([grad], [var]), part=part)
        return tf.no_op()

    def _resource_apply_sparse(self, grad: Array, var: Any, indices: Array) -> Any:
        return self._resource_apply_dense(tf.IndexedSlices(grad, indices), var)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "spec": self.spec.to_dict(),
            "learning_rate": float(self._held.rate.numpy()),
            "_layer_types": self._layer_types and list(self._layer_types),
        }


def _key(variable: Any) -> Any:
    # Mixed precision wraps variables, and the wrapper keeps this id.
    return variable._unique_id


def create(spec: Spec, model: Any) -> LegacyOptimizer:
    return LegacyOptimizer(spec, _layer_types=None if model is None else layer_types(model) or None)
