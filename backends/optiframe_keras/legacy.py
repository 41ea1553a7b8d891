"""The OptimizerV2 that runs a spec, for Keras 2 (TensorFlow 2.15) and tf_keras."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from optiframe.errors import CheckpointError, OptiframeWarning, SpecError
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

_CLIPPING = {"clipnorm": "clip_norm", "global_clipnorm": "clip_norm", "clipvalue": "clip_value"}

# A `.keras` or `.weights.h5` file silently leaves out every object that is not a layer, a metric,
# a loss or a new-style optimizer. Of these, only a loss brings no behaviour with it.
_SavedWithModel: Any = keras.losses.Loss
_OptimizerV2: Any = keras.optimizers.legacy.Optimizer


@keras.utils.register_keras_serializable("optiframe")
class LegacyOptimizer(StateMethods, _OptimizerV2, _SavedWithModel):
    """A Keras 2 optimizer for any spec. It is bound to the first variables that it sees.

    `learning_rate` is the nominal rate: callbacks may write it, and a schedule in the spec keeps
    its shape on top of it. Clipping, decay, averaging and accumulation belong in the spec.
    """

    _HAS_AGGREGATE_GRAD = True

    def __init__(
        self,
        spec: SpecLike,
        learning_rate: float | None = None,
        *,
        name: str = "optiframe",
        _layer_types: Sequence[str] | None = None,
        _members: int | None = None,
        _expects_state: bool = False,
    ) -> None:
        super().__init__(name)
        self._layer_types = None if _layer_types is None else tuple(_layer_types)
        self._expects_state = _expects_state
        self._ends: tuple[int, ...] = ()
        # Apart from the step counter, since wrappers replace it and loss scaling adds to it.
        self.iterations = self._own_iterations = self._add("iter", (), "int", 0, None)
        self._held = State(Spec(spec), TfOps, "float64", self._add, _members)
        self._held.add_counters()
        self._hyper["learning_rate"] = self._held.rate
        self._track_state()
        if learning_rate is not None:
            self.learning_rate = learning_rate

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CLIPPING and value is not None:
            raise SpecError(f"{name}: put {_CLIPPING[name]} in the spec instead.")
        super().__setattr__(name, value)

    def _set_hyper(self, name: str, value: Any) -> None:
        if name != "learning_rate":
            raise SpecError(f"{name}: set it in the spec.")
        self._held.set_rate(value)

    def build(self, variables: Sequence[Any], _infos: Sequence[ParamInfo] | None = None) -> None:
        """Bind the optimizer to `variables` and create its state."""
        if self._held.params:
            return
        variables = list(variables)
        loaded = len(self._weights)  # The rate and the counters, which may have moved on since.
        with tf.init_scope():
            self._held.bind(variables, _infos or describe(variables, self._layer_types), _key)
            self._track_state()
            self._stepper = TfStepper(self._held, self._own_iterations)
            self._wrapped_stepper = TfStepper(self._held)
            if self._held.waiting:
                saved, self._held.waiting = self._held.waiting, []
                _load(self._weights[loaded:], saved)

    def _add(self, name: str, shape: tuple[int, ...], dtype: str, fill: float, param: Any) -> Any:
        dtype = "int64" if dtype == "int" else dtype
        if param is not None and param.dtype == dtype:
            # Checkpoints tie such a slot to its variable, in whatever order the variables come.
            slot, _, index = name.rpartition("_")
            # A variable that is new since the checkpoint has missed the update that fills copies.
            late = self._started() and self._held.plan.slots(int(index))[slot].start == "param"
            return self.add_slot(param, slot, param.read_value() if late else _filled(fill))
        with tf.init_scope(), self._distribution_strategy_scope(), tf.name_scope(self._name):
            return tf.Variable(
                np.full(shape, fill, dtype),
                trainable=False,
                name=name,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def _started(self) -> bool:
        with tf.init_scope():
            return bool(np.any(self._held.counters["step"].numpy()))

    def _warn_if_restarted(self) -> None:
        if self._expects_state and not self._started():
            warnings.warn(
                "this optimizer's config was saved in mid-training, but its state was not loaded, "
                "so it starts from step 0. Keras 2 restores no optimizer from a SavedModel, and "
                "no wrapped one from a .keras file; tf.train.Checkpoint restores both.",
                OptiframeWarning,
                stacklevel=1,
            )
        self._expects_state = False

    def _track_state(self) -> None:
        """Put the state in the fixed order of `weights`, and tell checkpoints about all of it."""
        held = self._held
        named = {"iter": self._own_iterations, "learning_rate": held.rate, **held.counters}
        self._weights[:] = [*named.values(), *(x for own in held.slots for x in own.values())]
        # By age, not by position: TF-Agents' PPO takes its variables from a set.
        by_age = sorted(zip(held.params, held.slots, strict=True), key=lambda x: _age(x[0]))
        for rank, (param, own) in enumerate(by_age):
            tied = self._slots.get(_key(param), {})
            named |= {f"{name}_{rank}": x for name, x in own.items() if name not in tied}
        for name, variable in named.items():
            self._track_trackable(variable, name, overwrite=True)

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
        self._warn_if_restarted()
        present = self._transform_gradients([pair for pair in pairs if pair[0] is not None])
        variables = [variable for _, variable in present]
        grads = self._held.in_order([grad for grad, _ in present], variables)
        self._stepper.apply(grads, reduce=experimental_aggregate_gradients)
        for variable in variables:
            if variable.constraint is not None and self._trains(variable):
                variable.assign(variable.constraint(variable))
        return self.iterations if tf.executing_eagerly() else tf.no_op()

    def _trains(self, variable: Any) -> bool:
        return self._held.plan.cohort_of[self._held.position(variable)] is not None

    # Addons' wrappers skip `apply_gradients`: they call `_create_slots` on every step, and then
    # one of the two methods below for each variable.
    def _create_slots(self, var_list: Sequence[Any]) -> None:
        self.build(var_list)
        positions = tuple(map(self._held.position, filter(self._trains, var_list)))
        self._ends = positions[:1] + positions[-1:]

    def _resource_apply_dense(self, grad: Array, var: Any) -> Any:
        _check_piecemeal(self.spec)
        self._warn_if_restarted()
        if self._trains(var):
            part = Part(*(self._held.position(var) == end for end in self._ends))
            self._wrapped_stepper.apply(self._held.in_order([grad], [var]), part=part)
        return tf.no_op()

    def _resource_apply_sparse(self, grad: Array, var: Any, indices: Array) -> Any:
        return self._resource_apply_dense(tf.IndexedSlices(grad, indices), var)

    def save_own_variables(self, store: Any) -> None:
        for position, value in enumerate(self.get_weights() + self._held.waiting):
            store[str(position)] = value

    def load_own_variables(self, store: Any) -> None:
        """Keras loads before the optimizer is built, so the slots may have to wait for `build`."""
        saved = [np.array(store[str(position)]) for position in range(len(store.keys()))]
        if saved and self._held.params:
            _load(self._weights, saved)
        elif saved:
            _load(self._weights, saved[: len(self._weights)])
            self._held.waiting = saved[len(self._weights) :]

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "spec": self.spec.to_dict(),
            "learning_rate": float(self._held.rate.numpy()),
            "_layer_types": self._layer_types and list(self._layer_types),
            "_expects_state": self._started(),
        }


# Inside a wrapper, an .h5 file names the class without its package.
keras.utils.get_custom_objects().setdefault("LegacyOptimizer", LegacyOptimizer)


def _filled(fill: float) -> Any:
    return lambda shape, dtype, **_: tf.fill(shape, tf.constant(fill, dtype))


def _key(variable: Any) -> str:
    # Mixed precision and distribution strategies wrap variables, and their wrappers keep this id.
    return variable._unique_id


def _age(variable: Any) -> str:
    return _key(variable).rpartition("_")[2].zfill(20)  # The id ends in a running number.


def _load(variables: Sequence[Any], saved: Sequence[np.ndarray]) -> None:
    expected = [(tuple(x.shape), x.dtype.name) for x in variables]
    if [(x.shape, x.dtype.name) for x in saved] != expected:
        raise CheckpointError(
            f"the saved optimizer has {len(saved)} variables that do not fit this one's "
            f"{len(variables)}. To take only the model's weights, load them before compile()."
        )
    for variable, value in zip(variables, saved, strict=True):
        for replica in tf.distribute.get_strategy().experimental_local_results(variable):
            replica.assign(value)


def _check_piecemeal(spec: Spec) -> None:
    """Refuse what cannot work when a wrapper hands the gradients over one by one."""
    advice = "Drop the wrapper, and put lookahead or moving_average in the spec."
    if tf.distribute.has_strategy():
        raise RuntimeError(f"this wrapper cannot run a spec under tf.distribute. {advice}")
    if spec.accumulate > 1 or (spec.clip_norm and not spec.clip_norm.per_tensor):
        raise SpecError(
            f"{'accumulate' if spec.accumulate > 1 else 'clip_norm'}: needs all gradients at "
            f"once, but this wrapper hands them over one by one. {advice}"
        )
    if spec.on_nonfinite != "ignore":
        warnings.warn(
            "inside this wrapper, non-finite gradients are caught per variable, not per step. "
            f"{advice} Or set on_nonfinite: ignore.",
            OptiframeWarning,
            stacklevel=1,
        )


def create(spec: Spec, model: Any) -> LegacyOptimizer:
    return LegacyOptimizer(spec, _layer_types=None if model is None else layer_types(model) or None)
