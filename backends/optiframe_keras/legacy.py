"""The OptimizerV2 that runs a spec, for Keras 2 (TensorFlow 2.15) and tf_keras."""

import functools
import inspect
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from optiframe.base import interrupts
from optiframe.base.ops import Array
from optiframe.base.versions import STATE_FORMAT
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import ParamInfo
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SAMPLE, SEEN
from optiframe.rules.base import EstimatingRule
from optiframe.solvers import LossRule
from optiframe.spec import Spec, SpecLike
from optiframe.spec.precision import states_in
from optiframe.stages import ClipNorm, ClipValue, Lookahead, Maximize, MovingAverage, WeightDecay
from optiframe.state import averaging, life
from optiframe.step import totals
from optiframe.upgrade import roles
from optiframe_keras import attributes, upgrade
from optiframe_keras.describe import describe, layer_types
from optiframe_keras.methods import (
    SpecMethods,
    hide_from_autograph,
    step,
    stepping,
    warn_of_missing,
    written_config,
)
from optiframe_keras.ops import TfOps
from optiframe_keras.state import loading, tf_checkpoints, wrappers
from optiframe_keras.state.storage import FORMAT, PINNED, PINNED_DTYPE, KerasStorage
from optiframe_keras.state.tf_checkpoints import InCheckpoints, Saved
from optiframe_keras.state.variables import assign, packed
from optiframe_keras.step import progress
from optiframe_keras.step.on_tensorflow import Part, TfStepper

if tuple(map(int, tf.__version__.split(".")[:2])) <= (2, 15):
    keras = tf.keras
else:
    try:
        import tf_keras as keras  # type: ignore[no-redef]
    except ModuleNotFoundError as error:
        raise ImportError(
            f"legacy=True needs Keras 2: pip install tf_keras~={tf.__version__}"
        ) from error

_TABLE = "written_settings"
_WAITING = "waiting_"
"""The checkpoint prefix for values that were loaded by position and saved again before `build`."""
_UNTIED = ("tally_", SAMPLE)
"""The name prefixes of the slots that are not shaped like their variables."""
_WITHOUT_SLOTS = (
    "would not hold the optimizer's state, whose slots come from a tf.train.Checkpoint and have no "
    "order yet. Call optimizer.build(model.trainable_variables) first."
)
_PIECEMEAL = (Maximize, ClipNorm, ClipValue, WeightDecay, Lookahead, MovingAverage)
"""The stages that can run on one variable at a time."""

# A `.keras` or `.weights.h5` file silently leaves out every object that is not a layer, a metric,
# a loss or a new-style optimizer. Of these, only a loss brings no behaviour with it.
_SavedWithModel: Any = keras.losses.Loss
_OptimizerV2: Any = keras.optimizers.legacy.Optimizer
_FIT = inspect.unwrap(keras.Model.fit).__code__


@keras.utils.register_keras_serializable("optiframe")
class LegacyOptimizer(SpecMethods, InCheckpoints, _OptimizerV2, _SavedWithModel):
    """The optimizer that runs a spec on Keras 2 and `tf_keras`. It is an OptimizerV2.

    `optiframe.to_keras(spec, legacy=True)` returns one. The optimizer is bound to the first
    variables that it sees. Clipping, weight decay, averaging and accumulation belong in the spec,
    so the constructor has no arguments for them.

    [Keras 2 and tf_keras](../frameworks.md#keras-2-and-tf_keras) says which files resume a run,
    and how the optimizer works inside a loss scale and inside Addons' wrappers.

    Args:
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file.
        learning_rate: A rate that replaces the spec's rate, or the peak of its schedule. None
            keeps the spec's rate.
        name: The optimizer's name in Keras.

    Attributes:
        learning_rate: The learning rate, which you and Keras's callbacks may read and write. If
            the spec schedules the rate, this is the schedule's peak, and writing it scales the
            whole curve.

    Raises:
        SpecError: The spec is invalid, or has a `precision.state` other than float32.
        TypeError: `learning_rate` is one of Keras's schedules. Put the schedule in the spec.
        ValueError: `learning_rate` is negative or not finite.
    """

    _HAS_AGGREGATE_GRAD = True
    _exporting = False
    _held_back = "skipped"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pose as Keras 2's newer optimizer class to `fit`, which finalizes only that class.

        Deriving from that class would also make a SavedModel record it, and then fail to load.
        """
        asker = sys._getframe(1)
        while asker.f_code.co_name == "__getattribute__" and asker.f_back:
            asker = asker.f_back
        return keras.optimizers.Optimizer if asker.f_code is _FIT else type(self)

    def __init__(
        self,
        spec: SpecLike,
        learning_rate: float | None = None,
        *,
        name: str = "optiframe",
        _layer_types: Sequence[str] | None = None,
        _members: int | None = None,
        _expects_state: bool = False,
        _written: Mapping[str, Any] | None = None,
    ) -> None:
        if states_in(spec := Spec(spec)) - {"float32"}:
            raise SpecError(
                "precision.state: Keras 2 cannot have compact state, since its checkpoints tie a "
                "slot to its weight only if they have one dtype. Use float32, or Keras 3."
            )
        super().__init__(name)
        self._clipnorm = self._global_clipnorm = self._clipvalue = None  # The spec clips.
        self._layer_types = None if _layer_types is None else tuple(_layer_types)
        self._expects_state = _expects_state
        self._ends: tuple[int, ...] = ()
        self._tracked_names: set[str] = set()
        self._dropped_names: set[str] = set()
        # `iterations` is not the step counter: wrappers replace it, and loss scaling adds to it.
        self.iterations = iterations = self._add("iter", (), "int", 0, None)
        self.storage = KerasStorage(spec, TfOps, "float64", self._add, self._rebind, _members)
        self.storage.iterations = iterations
        self._hyper["learning_rate"] = self.storage.rate
        for key in attributes.numbers(self.storage):  # A loss-scaling wrapper passes on only these.
            self._hyper[key] = functools.partial(attributes.read, self.storage, key)
        self._track_state()
        if learning_rate is not None:
            self.learning_rate = learning_rate
        if _written:
            self.hyperparams.update(_written)
        self.shows_settings = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._require_whole_state()
        return super().__deepcopy__(memo)

    def _require_whole_state(self) -> None:
        life.require_training_weights(self.storage, "copying or pickling")
        if self._slots and not self.storage.params:
            raise RuntimeError(f"a copy or a pickle {_WITHOUT_SLOTS}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds plain data, so that it still loads when our inner classes change."""
        storage = self.storage
        self._require_whole_state()
        options = {"spec": self.spec, "name": self._name, "_layer_types": self._layer_types}
        saved = {
            "format": STATE_FORMAT,
            "options": options
            | {"_members": storage.members, "_expects_state": self._expects_state},
            "rate_source": storage.rate_source,
            "variables": storage.params,
            "infos": storage.plan.described,
            "values": self.get_weights() + loading.values_without_variables(storage),
        }
        return object.__new__, (type(self),), saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if "storage" in saved:
            saved = upgrade.legacy_pickle(saved)
        LegacyOptimizer.__init__(self, **saved["options"])
        if saved["variables"]:
            self.build(saved["variables"], saved["infos"])
        self.set_weights(saved["values"])
        self.hyperparams.update(saved.get("settings", {}))
        self.storage.rate_source = saved["rate_source"]

    def _set_hyper(self, name: str, value: Any) -> None:
        if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
            raise TypeError(f"{name}: put the schedule in the spec, which is what gets saved")
        if name == "learning_rate":
            self.storage.write_rate(value)
        elif name in attributes.NAMES:
            attributes.write(self.storage, name, value)
        else:
            raise SpecError(f"{name}: set it in the spec.")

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
        if not self.storage.params:
            variables = list(variables)
            with tf.init_scope():
                infos = infos or describe(variables, self._layer_types)
                self._bind(variables, loading.described(self.storage, infos))
        if loading.is_waiting(self.storage):
            with tf.init_scope():
                loading.load_waiting(self.storage, self._weights)

    def _bind(self, variables: Sequence[Any], infos: Sequence[ParamInfo]) -> None:
        self.storage.bind(variables, infos, _key, self._add_tally)
        self._track_state()
        self.stepper = TfStepper(self.storage)
        self._take_named_values()

    def _rebind(self, infos: Sequence[ParamInfo]) -> None:
        self._slots.clear()
        self._slot_names.clear()
        with tf.init_scope():
            self._bind(self.storage.params, infos)

    def _add_tally(self, param: Any, name: str, first: float) -> Any:
        """Make the tally a slot, since checkpoints tie slots to their variables in any order."""
        value = packed(TfOps(), tf.constant(first, tf.float64, self.storage.lead), param)
        return self.add_slot(param, f"tally_{name}", value)

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> Any:
        """Export tallies as plain variables: a SavedModel gives slots their weight's shape."""
        self._exporting = save_type == "savedmodel"
        plain = self._untied_slots() if self._exporting else {}
        children = super()._trackable_children(save_type, **options).items()
        return {name: x for name, x in children if name not in self._dropped_names} | plain

    def _untied_slots(self) -> dict[str, Any]:
        """The slots that a SavedModel holds as plain variables, by their names there."""
        by_age = enumerate(sorted(self.storage.params, key=_age))
        return {
            f"{name}_{rank}": slot
            for rank, param in by_age
            for name, slot in self._slots.get(_key(param), {}).items()
            if name.startswith(_UNTIED)
        }

    def get_slot_names(self) -> list[str]:
        names = super().get_slot_names()
        return [x for x in names if not (self._exporting and x.startswith(_UNTIED))]

    def _create_or_restore_slot_variable(self, *args: Any, **named: Any) -> Any:
        """A checkpoint of another spec may bring slots that are no part of our `weights`."""
        count = len(self._weights)
        slot = super()._create_or_restore_slot_variable(*args, **named)
        del self._weights[count:]
        return slot

    def _restore(self, children: dict[str, Saved]) -> None:
        """A checkpoint has our variables by name, and ties the slots to their parameters."""
        storage, ours = self.storage, self._trackable_children()
        saved_table = children[_TABLE].value() if _TABLE in children else None
        run = loading.resumed(storage, children["learning_rate"].value(), saved_table)
        positional = [name for name in children if name.startswith(_WAITING)]
        exported = (name for name in children if name.startswith(_UNTIED) and name not in ours)
        taken = {"skipped", IN_A_ROW, PINNED, *positional, *exported}
        if not storage.params:  # TensorFlow would defer these values, and not save them again.
            taken |= children.keys() - (ours.keys() - storage.stand_ins.keys())
        values = {n: x.value() for n, x in children.items() if n in taken and x.has_value()}
        waiting = [values.pop(f"{_WAITING}{i}") for i in range(len(positional))]
        version, values = upgrade.named_values(children, values, self)
        is_flagged = PINNED in children or any(x.dtype == PINNED_DTYPE for x in waiting)
        if IN_A_ROW in values:  # The count is negative if it was saved inside `averaged()`.
            values[IN_A_ROW] = np.maximum(values[IN_A_ROW], 0)

        def write() -> None:
            loading.take_format(storage, version, roles.need_pins(version, is_flagged))
            for name in (REMAINDER, IN_A_ROW, SAMPLE):  # The checkpoint may lack them.
                for variable in storage.optional.get(name, ()):
                    assign(variable, np.zeros(variable.shape))
            loading.take_settings(storage, run)
            storage.waiting, storage.named_values = waiting, dict(values)
            storage.waiting_format = version
            storage.restore = children["skipped"].checkpoint
            storage.rate._update_uid = storage.restore.restore_uid  # Marks the rate as queued.
            for name in children.keys() & {*values, *positional, _TABLE, FORMAT}:
                children[name].consume(self)
            self._take_named_values()
            if storage.params:
                self.build(storage.params)  # `build` loads the waiting values.

        with storage.lock:
            life.wait_for_training_weights(storage, "loading")
            loading.announce(storage, run)
            interrupts.completed(write)

    def _take_named_values(self) -> None:
        """Assign those values from a checkpoint whose variables exist by now."""
        storage, variables = self.storage, self._untied_slots()
        variables |= {name: self._lookup_dependency(name) for name in self._tracked_names}
        taken = storage.named_values.keys() & variables.keys()
        for name in taken - {_TABLE}:  # The table was created with the resumed settings.
            assign(variables[name], storage.named_values[name])
        left = {name: x for name, x in storage.named_values.items() if name not in taken}
        if storage.params and left:
            upgrade.take_carried(storage, left)
        storage.named_values = {} if storage.params else left
        filled = [*map(variables.__getitem__, taken), storage.format, *storage.after_slots]
        tf_checkpoints.count_as_restored(storage, filled)

    def _children_until_built(self) -> dict[str, Any]:
        values = {**self.storage.named_values, _TABLE: self.storage.early_table()}
        values |= {f"{_WAITING}{i}": x for i, x in enumerate(self.storage.waiting)}
        return tf_checkpoints.stand_ins(self.storage, values)

    def _add(self, name: str, shape: tuple[int, ...], dtype: str, fill: Any, param: Any) -> Any:
        dtype = "int64" if dtype == "int" else dtype
        if param is not None and param.dtype == dtype:
            slot, _, index = name.rpartition("_")
            if slot == SAMPLE:
                return self.add_slot(param, slot, tf.zeros(shape, dtype))
            # If all counts follow the run's, a new variable counts as started and needs its copies.
            late = self._started() and self.storage.plan.slots(int(index))[slot].start == "param"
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
            return bool(np.any(self.storage.counts.counters["step"].numpy()))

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
        storage = self.storage
        seen = storage.counts.tallies.get(SEEN, [None] * len(storage.params))
        slots = [
            held | ({} if x is None else {SEEN: x})
            for held, x in zip(storage.slots, seen, strict=True)
        ]
        named = {
            "iter": storage.iterations,
            "learning_rate": storage.rate,
            **storage.counts.counters,
            FORMAT: storage.format,
            **dict(zip([PINNED], storage.optional.get(PINNED, ()), strict=False)),
            **({} if storage.table is None else {_TABLE: storage.table}),
        }
        added = set(map(id, storage.after_slots))
        every = [*named.values(), *(x for held in slots for x in held.values())]
        self._weights[:] = [x for x in every if id(x) not in added] + storage.after_slots
        # By age, not by position: TF-Agents' PPO takes its variables from a set.
        by_age = sorted(zip(storage.params, slots, strict=True), key=lambda x: _age(x[0]))
        for rank, (param, held) in enumerate(by_age):
            tied = self._slots.get(_key(param), {})
            named |= {f"{name}_{rank}": x for name, x in held.items() if name not in tied}
        for name, variable in named.items():
            self._track_trackable(variable, name, overwrite=True)
        self._dropped_names = (self._dropped_names | self._tracked_names) - named.keys()
        self._tracked_names = set(named)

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
        with stepping(self):
            grads = self.storage.in_order([grad for grad, _ in present], variables)
            warn_of_missing(*zip(*pairs, strict=True))
            step(self.storage, self.stepper, grads, reduce=experimental_aggregate_gradients)
        if tf.executing_eagerly():
            return self.iterations
        # A loss scale's `cond` needs one operation for all replicas.
        merge = tf.__internal__.distribute.interim.maybe_merge_call
        return merge(lambda _: tf.no_op(), tf.distribute.get_strategy())

    def _aggregate_gradients(self, grads_and_vars: Any) -> Any:
        """Only a `LossScaleOptimizer` calls this, before it decides whether to go on."""
        _refuse_finalizing(self.spec)
        pairs = list(super()._aggregate_gradients(grads_and_vars))
        if self.spec.on_nonfinite == "skip":
            self.build([variable for _, variable in pairs])
            values = (g.values if isinstance(g, tf.IndexedSlices) else g for g, _ in pairs)
            is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])
            progress.count_overflow(self.storage, self.stepper, ~is_finite)
        return pairs

    def _trains(self, variable: Any) -> bool:
        return self.storage.plan.cohort_of[self.storage.position(variable)] is not None

    # Addons' wrappers skip `apply_gradients`: they call `_create_slots` on every step, and then
    # one of the two methods below for each variable.
    def _create_slots(self, var_list: Sequence[Any]) -> None:
        self.build(var_list)
        if addons := sys.modules.get("tensorflow_addons.optimizers"):
            wrappers.take_over_loading(self, (addons.Lookahead, addons.AveragedOptimizerWrapper))
        positions = tuple(map(self.storage.position, filter(self._trains, var_list)))
        self._ends = positions[:1] + positions[-1:]

    def _resource_apply_dense(self, grad: Array, var: Any) -> Any:
        _check_piecemeal(self.spec)
        self._warn_if_restarted()
        if self._trains(var):
            position = self.storage.position(var)
            part = Part(position, *(position == end for end in self._ends))
            with stepping(self):
                self.storage.poll_rate()
                self.stepper.apply(self.storage.in_order([grad], [var]), part=part)
                self.storage.is_compiled_in |= self.stepper.is_tracing()
                if part.last:
                    progress.watch(self.storage, self.stepper)
        return tf.no_op()

    def _resource_apply_sparse(self, grad: Array, var: Any, indices: Array) -> Any:
        return self._resource_apply_dense(tf.IndexedSlices(grad, indices), var)

    def save_own_variables(self, store: Any) -> None:
        self.storage.warn_if_averaged()
        if self._slots and not self.storage.params:
            warnings.warn(f"this file {_WITHOUT_SLOTS}", OptiframeWarning, stacklevel=1)
            return
        later = loading.values_without_variables(self.storage)
        for position, value in enumerate(self.get_weights() + later):
            store[str(position)] = value

    def load_own_variables(self, store: Any) -> None:
        """Keras loads before the optimizer is built, so the slots may have to wait for `build`."""
        if saved := loading.values_in(store):
            self.set_weights(saved)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        loading.load(self.storage, weights, lambda: list(self._weights))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "spec": self.spec.to_dict(),
            **written_config(self.storage),
            "_layer_types": self._layer_types and list(self._layer_types),
            "_expects_state": self._started(),
        }


hide_from_autograph(LegacyOptimizer, tf.autograph.experimental.do_not_convert)
# Inside a wrapper, an .h5 file names the class without its package.
keras.utils.get_custom_objects().setdefault("LegacyOptimizer", LegacyOptimizer)


def _filled(fill: Any) -> Any:
    return lambda shape, dtype, **_: tf.broadcast_to(
        tf.constant(np.array(fill, float), dtype), shape
    )


def _key(variable: Any) -> str:
    # Mixed precision and distribution strategies wrap variables, and their wrappers keep this id.
    return variable._unique_id


def _age(variable: Any) -> str:
    return _key(variable).rpartition("_")[2].zfill(20)  # The id ends in a running number.


def _refuse_finalizing(spec: Spec) -> None:
    if averaging.ends_on_average(spec):
        raise SpecError(
            "moving_average.overwrite_on_finalize, or use_ema: inside a wrapper or a loss scale, "
            "Keras 2's fit would not end on the average. Write moving_average without it, and "
            "use or save the model inside averaged()."
        )


def _check_piecemeal(spec: Spec) -> None:
    """Refuse what cannot work when a wrapper hands the gradients over one by one."""
    advice = "Drop the wrapper, and put lookahead or moving_average in the spec."
    _refuse_finalizing(spec)
    if tf.distribute.has_strategy():
        raise RuntimeError(f"this wrapper cannot run a spec under tf.distribute. {advice}")
    if isinstance(spec.rule, (EstimatingRule, LossRule)):
        raise SpecError(
            f"{spec.name}: needs all gradients at once, but this wrapper hands them over one by "
            f"one. {advice}"
        )
    for stage in spec.stages():
        if type(stage) not in _PIECEMEAL or stage.needs_norm():
            raise SpecError(
                f"{stage.key}: needs all gradients at once, but this wrapper hands them over one "
                f"by one. {advice}"
            )
    if totals.are_likely(spec):
        raise SpecError(
            f"xp.total needs all gradients at once, but this wrapper hands them over one by one. "
            f"{advice}"
        )
    if spec.on_nonfinite != "ignore":
        warnings.warn(
            "inside this wrapper, non-finite gradients are caught per variable, not per step. "
            f"{advice} Or set on_nonfinite: ignore.",
            OptiframeWarning,
            stacklevel=1,
        )


def create(spec: Spec, model: Any, members: int | None) -> LegacyOptimizer:
    types = None if model is None else layer_types(model) or None
    return LegacyOptimizer(spec, _layer_types=types, _members=members)
