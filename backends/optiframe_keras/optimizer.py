"""The Keras 3 optimizer that runs a spec, on any of Keras's backends."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from msgspec.structs import replace

from optiframe.base.ops import Array, Ops
from optiframe.dialects.outgoing import changed
from optiframe.params import ParamInfo
from optiframe.plan.plan import SAMPLE, Plan
from optiframe.spec import Spec, SpecLike
from optiframe.spec.groups import Group
from optiframe.stages.decay import WeightDecay
from optiframe.stages.mask import selecting
from optiframe.upgrade.state import MARK_OF_FORMAT_3
from optiframe_keras import methods
from optiframe_keras.describe import describe, excludes_by_whole_names, layer_types
from optiframe_keras.methods import SpecMethods
from optiframe_keras.state import loading, polling, tf_checkpoints, wrappers
from optiframe_keras.state.storage import KerasStorage
from optiframe_keras.state.tf_checkpoints import InCheckpoints, Saved
from optiframe_keras.state.variables import assign, has_lost_its_value
from optiframe_keras.step.overwriting import Overwritten

if not keras.__version__.startswith("3"):
    raise ImportError(f"Keras {keras.__version__} is installed: use to_keras(spec, legacy=True)")

_OTHER_VARIABLES = (
    "fit has trained other variables than those that this optimizer was built with, since on JAX "
    "Keras pairs them by position. After replacing or freezing layers, compile with a new one."
)


def _framework() -> tuple[Callable[[], Ops], str, Callable[[KerasStorage], Any]]:
    """The array operations, the dtype of scalars and the stepper for Keras's backend."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from optiframe_keras.ops import TfOps
        from optiframe_keras.step.on_tensorflow import TfStepper

        return TfOps, "float64", TfStepper
    if backend == "jax":
        from optiframe_jax.ops import JaxOps
        from optiframe_keras.step.on_jax import JaxStepper

        return JaxOps, JaxOps().wide.name, JaxStepper
    if backend == "torch":
        from optiframe_keras.step.on_torch import TorchStepper
        from optiframe_torch.ops import TorchOps

        ops = functools.partial(TorchOps, keras.ops.zeros(()).device)
        return ops, str(ops().wide).removeprefix("torch."), TorchStepper
    raise RuntimeError(f"Keras cannot train on its {backend} backend")


def _outside_graphs() -> contextlib.AbstractContextManager[Any]:
    if keras.backend.backend() == "tensorflow":
        return importlib.import_module("tensorflow").init_scope()
    return contextlib.nullcontext()


def _on_device_of(param: Any) -> contextlib.AbstractContextManager[Any]:
    """On TensorFlow, place a slot on its parameter's device, unless a strategy places it."""
    if param is None or keras.backend.backend() != "tensorflow":
        return contextlib.nullcontext()
    tf = importlib.import_module("tensorflow")
    if tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return tf.device((param.value if isinstance(param, keras.Variable) else param).device)


def _copy(variable: Any) -> Any:
    return keras.Variable(keras.ops.copy(variable), dtype=variable.dtype, trainable=False)


@keras.saving.register_keras_serializable("optiframe")
class Optimizer(SpecMethods, InCheckpoints, keras.optimizers.Optimizer):
    """The Keras 3 optimizer that runs a spec. `optiframe.to_keras` returns one.

    It works on Keras's TensorFlow, JAX and torch backends. Inherited methods, such as
    `apply_gradients`, work as in Keras. Clipping, weight decay, averaging and accumulation belong
    in the spec, so the constructor has no arguments for them.

    You can read and write the spec's numbers under Keras's names: `weight_decay`, `clipnorm`,
    `global_clipnorm`, `clipvalue`, `ema_momentum`, and the rule's own, such as `beta_1`.

    A new process must import this class before it loads a saved model.
    [The Keras section](../frameworks.md#keras-and-tensorflow) of the manual has an example.

    Args:
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file.
        learning_rate: A rate that replaces the spec's rate, or the peak of its schedule. If the
            spec has no schedule, this may also be one of Keras's schedules, or a callable without
            arguments. None keeps the spec's rate.
        name: The optimizer's name in Keras. None lets Keras choose one.
        loss_scale_factor: A fixed loss scale, as in Keras. The gradients are divided by it before
            the update. None scales nothing.

    Raises:
        SpecError: The spec is invalid, or has `accumulate` while `learning_rate` is a schedule.
        TypeError: `learning_rate` is a schedule or a callable, and the spec has a schedule too.
        ValueError: `learning_rate` is negative or not finite.

    Examples:
        >>> from optiframe_keras import Optimizer
        >>> optimizer = Optimizer("adam")
        >>> optimizer.beta_1 = 0.5
        >>> optimizer.hyperparams["betas"]
        (0.5, 0.999)
    """

    _tracker: Any
    _is_spared: Callable[[Any], bool] | None = None
    _held_back = "_variables"
    _has_stepped_by_position = False

    def __init__(
        self,
        spec: SpecLike,
        learning_rate: float | polling.Source | None = None,
        *,
        name: str | None = None,
        loss_scale_factor: float | None = None,
        _layer_types: Sequence[str] | None = None,
        _members: int | None = None,
        _written: Mapping[str, Any] | None = None,
    ) -> None:
        # Given a callable, Keras makes no rate variable; ours is wider than floatx.
        super().__init__(learning_rate=float, name=name, loss_scale_factor=loss_scale_factor)
        xp, wide, _ = _framework()
        self._owned: list[Any] = []  # tf.train.Checkpoint finds variables through attributes.
        step = self.iterations if _members is None else None
        self.storage = KerasStorage(Spec(spec), xp, wide, self._add, self._rebind, _members, step)
        self._layer_types = None if _layer_types is None else tuple(_layer_types)
        if learning_rate is not None:
            self.learning_rate = learning_rate
        if _written:
            self.hyperparams.update(_written)
        self.shows_settings = True

    def _add(self, name: str, shape: tuple[int, ...], dtype: str, fill: Any, param: Any) -> Any:
        def initializer(shape: Any, dtype: Any = None) -> Any:
            return np.full(shape, fill, dtype)

        # A slot is sharded like its parameter, and a sample is only on the same device.
        layout = None if name.startswith(SAMPLE) else getattr(param, "_layout", None)
        with _on_device_of(param):
            first = "only_first_replica"
            variable = self.add_variable(shape, initializer, dtype, first, layout, name)
        if np.any(fill) and keras.backend.backend() == "torch":
            variable.assign(initializer(shape, variable.dtype))  # Keras rounds `fill` to float32.
        self._owned.append(variable)
        return variable

    @property
    def learning_rate(self) -> Any:
        """The learning rate, which you and Keras's callbacks may read and write.

        If the spec schedules the rate, this is the schedule's peak, and writing it scales the
        whole curve. `metrics["lr"]` gives the rate that the last update applied. If the spec has
        no schedule, you may also assign one of Keras's schedules, or a callable without arguments.
        """
        if self.storage.shows_applied_rate:
            return self.storage.counts.counters["last_lr"]
        source = self.storage.rate_source
        return self.storage.rate if source is None else polling.value(source, self.iterations)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.storage.write_rate(value)

    @property
    def iterations(self) -> Any:
        """The variable that counts the run's updates.

        Under `accumulate` it counts updates, and not gradients. `iterations.assign(n)` sets the
        run's count, and every parameter's count with it.
        """
        return self._iterations  # Ours counts updates, also with `accumulate`.

    def __getattr__(self, name: str) -> Any:
        """The list of averages is not a property, because saving a model would read a property."""
        if name == "_model_variables_moving_average" and self.built and self.use_ema:
            return methods.stand_ins_for_averages(self.storage, _copy)
        return self.__getattribute__(name)

    def build(self, variables: Sequence[Any], infos: Sequence[ParamInfo] | None = None) -> None:
        """Bind the optimizer to its variables, and create their state.

        The first update does this by itself. Call `build` earlier if that update covers only some
        of the variables, or if you need `average` or `reset` before it.

        Args:
            variables: All variables that the optimizer will ever train.
            infos: Leave this out. `optiframe.Optimizer` passes the variables' roles here.

        Raises:
            SpecError: A pattern in the spec matches no variable.
            ValueError: The model that `to_keras` was given has another number of trainable
                variables.
        """
        wrappers.take_over_loading(self, (keras.optimizers.LossScaleOptimizer,))
        self._be_ready(variables, infos)

    def _be_ready(self, variables: Sequence[Any], infos: Sequence[ParamInfo] | None = None) -> None:
        if not self.built:
            self._build(list(variables), infos)
        if loading.is_waiting(self.storage):
            with _outside_graphs():
                loading.load_waiting(self.storage, self.variables)
        self._count_as_restored()

    def _build(self, variables: list[Any], infos: Sequence[ParamInfo] | None) -> None:
        infos = infos or describe(variables, self._layer_types)
        self._overwritten = Overwritten(variables, self.spec.accumulate, self._add)
        self._unbound, self.storage.host_count = len(self._owned), self._overwritten.variable_count
        self.storage.plan = Plan(self._spec_for(variables, infos), [])
        self.storage.bind(variables, loading.described(self.storage, infos), self._var_key)
        self.shows_settings = False
        try:
            super().build(variables)
        finally:
            self.shows_settings = True
        self.stepper = _framework()[2](self.storage)

    def _rebind(self, infos: Sequence[ParamInfo]) -> None:
        """Keras has no public way to drop a variable, and TensorFlow saves no shortened list."""
        dropped, tracker = set(map(id, self._owned[self._unbound :])), self._tracker
        del self._tracker  # The tracker would add the new lists' variables a second time.
        self._variables = [x for x in self.variables if id(x) not in dropped]
        self._owned = [x for x in self._owned if id(x) not in dropped]
        self._tracker = type(tracker)(
            {"variables": (tracker.config["variables"][0], self._variables)}
        )
        self._tracker.stored_ids["variables"].update(map(id, self._variables))
        self.storage.bind(self.storage.params, infos, self._var_key)
        self.stepper = _framework()[2](self.storage)

    def apply(
        self, grads: Sequence[Array], trainable_variables: Sequence[Any] | None = None
    ) -> None:
        if len(grads) == 0:
            return
        if trainable_variables is None and not self.built:
            raise ValueError(
                "pass the variables with the gradients, or call build(variables) first"
            )
        variables = self.storage.params if trainable_variables is None else [*trainable_variables]
        self._be_ready(variables)
        with methods.stepping(self):
            ordered = self.storage.in_order(grads, variables)
            methods.warn_of_missing(grads, variables)
            self._overwritten.apply(self.storage, ordered)
            if (scale := self.loss_scale_factor) is not None:
                ordered = [g if g is None else keras.ops.divide(g, scale) for g in ordered]
            methods.step(self.storage, self.stepper, ordered)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if keras.backend.backend() == "torch":  # The torch step works in place.
            optimizer_variables, trainable_variables = (
                [keras.ops.convert_to_tensor(x).detach().clone() for x in values]
                for values in (optimizer_variables, trainable_variables)
            )
        self._has_stepped_by_position = True
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """End a run. `fit` calls this method last, and a loop of your own may call it too.

        Under `moving_average.overwrite_on_finalize`, the variables take their averages for good.
        The method also warns if the run has ended on skipped updates, or has made no update.

        Args:
            var_list: The variables that the run has trained.

        Raises:
            ValueError: On JAX, `fit` has trained other variables than the optimizer was built with.
                After replacing or freezing layers, compile with a new optimizer.
        """
        if has_lost_its_value(self.storage.rate):
            return  # `fit` is already raising an error, which a second one would hide.
        is_as_long = len(var_list) == len(self.storage.params)
        if (
            self._has_stepped_by_position
            and is_as_long
            and not all(map(self.storage.has, var_list))
        ):
            raise ValueError(_OTHER_VARIABLES)
        super().finalize_variable_values(var_list)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Turn weight decay off for some variables, as in Keras.

        `build` adds the variables' names to `spec`, so the exclusions are saved with the model.

        Args:
            var_list: The variables to exclude.
            var_names: Regular expressions. A variable is excluded if its name contains a match.

        Raises:
            ValueError: The optimizer is built already.
        """
        if self.built:
            raise ValueError("call exclude_from_weight_decay() before the optimizer is built")
        keys = set(map(self._var_key, var_list or ()))
        patterns = list(map(re.compile, var_names or ()))

        def is_spared(variable: Any) -> bool:
            is_inner = excludes_by_whole_names() and isinstance(variable, keras.Variable)
            name = (variable.value if is_inner else variable).name
            return self._var_key(variable) in keys or any(x.search(name) for x in patterns)

        self._is_spared = is_spared

    def _spec_for(self, variables: Sequence[Any], infos: Sequence[ParamInfo]) -> Spec:
        """The spec, amended for `overwrite_with_gradient` and `exclude_from_weight_decay`."""
        spec = _freezing(self.spec, [infos[i].name for i in self._overwritten.indices])
        pairs = zip(infos, variables, strict=True)
        return _sparing(
            spec, [info.name for info, x in pairs if self._is_spared and self._is_spared(x)]
        )

    def save_own_variables(self, store: Any) -> None:
        self.storage.warn_if_averaged()
        super().save_own_variables(store)
        later = loading.values_without_variables(self.storage)
        for position, value in enumerate(later, len(self.variables)):
            store[str(position)] = value

    def load_own_variables(self, store: Any) -> None:
        """Keras would only warn of a mismatch, and drop the state of an unbuilt optimizer."""
        if not (saved := loading.values_in(store)):  # The file has only the model's weights.
            return
        of_wrapper, self.storage.of_wrapper = self.storage.of_wrapper, ()
        self.set_weights(saved)
        for variable, value in of_wrapper:
            assign(variable, value)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        loading.load(self.storage, weights, lambda: self.variables)

    def _restore(self, children: dict[str, Saved]) -> None:
        """A checkpoint has our variables in a list, so it is loaded as Keras's own files are."""
        saved = list(children["_variables"].children().values())
        values, is_marked = [x.value() for x in saved], MARK_OF_FORMAT_3 in children
        loading.load(self.storage, values, lambda: self.variables, is_marked)
        for each in (*saved, children["_owned"]):
            each.consume(self)
        self.storage.restore = saved[0].checkpoint
        self._count_as_restored()

    def _count_as_restored(self) -> None:
        if self.storage.restore is not None:
            every = [*self.variables, *(x.value for x in self.variables)]
            tf_checkpoints.count_as_restored(self.storage, every)

    def _children_until_built(self) -> dict[str, Any]:
        later = loading.values_without_variables(self.storage)
        values = {str(position): x for position, x in enumerate(later, len(self.variables))}
        every = {str(position): x for position, x in enumerate(self.variables)}
        return {"_variables": tf_checkpoints.holder(self.storage, every, values)}

    def get_config(self) -> dict[str, Any]:
        source = self.storage.rate_source
        return {
            "name": self.name,
            "spec": self.spec.to_dict(),
            **methods.written_config(self.storage),
            **({"learning_rate": keras.saving.serialize_keras_object(source)} if source else {}),
            "loss_scale_factor": self.loss_scale_factor,
            "_layer_types": self._layer_types and list(self._layer_types),
        }


if keras.backend.backend() == "tensorflow":
    _autograph = importlib.import_module("tensorflow").autograph
    methods.hide_from_autograph(Optimizer, _autograph.experimental.do_not_convert)


def create(spec: Spec, model: Any, members: int | None) -> Optimizer:
    types = None if model is None else layer_types(model) or None
    return Optimizer(spec, _layer_types=types, _members=members)


def _sparing(spec: Spec, names: Sequence[str]) -> Spec:
    """The spec with these parameters added to the exclusions of every weight decay."""

    def spared(decay: WeightDecay | None) -> WeightDecay | None:
        return decay and replace(decay, exclude=(*decay.exclude, *selecting(names)))

    groups = tuple(replace(x, weight_decay=spared(x.weight_decay)) for x in spec.groups)
    return changed(spec, weight_decay=spared(spec.weight_decay), groups=groups) if names else spec


def _freezing(spec: Spec, names: Sequence[str]) -> Spec:
    """The spec with a last group that freezes `names`. A loaded spec may have it already."""
    if not names:
        return spec
    group = Group(match=selecting(names), frozen=True)
    return changed(
        spec, groups=(*(x for x in spec.groups if replace(x, optional=False) != group), group)
    )
