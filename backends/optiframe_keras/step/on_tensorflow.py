"""One step on `tf.Variable`s, for eager code and graphs. XLA compiles it where possible."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled
from tensorflow.python.saved_model.save_context import in_save_context

from optiframe.base.ops import Array
from optiframe.base.traced import holds
from optiframe.errors import NON_FINITE_MESSAGE, SpecError
from optiframe.params import check_shape
from optiframe.plan.plan import IN_A_ROW, SAMPLE, Cohort, Counters, Plan
from optiframe.rules import Slots
from optiframe.schedules import Function
from optiframe.state import progress, replacement
from optiframe.state.constraints import in_chain
from optiframe.state.storage import State
from optiframe.state.table import read_table
from optiframe.state.tallies import Columns, Vectors
from optiframe.step.executor import ArrayExecutor, Rows
from optiframe.step.run import pure_step, run_step
from optiframe_keras.ops import MemberOps, TfOps, is_compiling
from optiframe_keras.state.storage import STEP_WHILE_AVERAGED, KerasStorage
from optiframe_keras.state.variables import Counts, unless_averaged, with_refusal
from optiframe_keras.step import products

_XP = TfOps()


class Variables(NamedTuple):
    """The variables that a step reads and writes on one replica."""

    params: list[Any]
    slots: list[dict[str, Any]]
    counts: Counts
    rate: Any
    table: Any
    iterations: Any


class InPlace(ArrayExecutor):
    """An executor whose `params` and `slots` are variables, which it assigns in place."""

    keeps_changes = False

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        def value(variable: Any) -> Array:
            return variable.value() if rows is None else variable.sparse_read(rows)

        slots = {n: value(x) for n, x in self.slots[index].items() if rows is None or n != SAMPLE}
        return value(self.params[index]), slots

    def elements(self, index: int) -> Array:
        info, param = self.plan.infos[index], self.params[index]
        if not isinstance(self.grads[index], Rows):
            return replacement.elements(self.xp, info, param.read_value())
        width = math.prod(info.shape[1:])
        rows, places = np.divmod(replacement.positions(info), width)
        picked = tf.reshape(param.sparse_read(rows), [-1])
        return self.xp.widen(tf.gather(picked, np.arange(len(rows)) * width + places))

    def start(self, cohort: Cohort, indices: Sequence[int], first: Array, applies: Array) -> None:
        """A sparse step reads a whole table only if that was replaced, or has copies."""
        if cohort.copies or not any(isinstance(self.grads[index], Rows) for index in indices):
            super().start(cohort, indices, first, applies)
            return

        def restart(index: int) -> None:
            self.write(index, None, replacement.restarted(self.xp, cohort, *self.read(index)))

        for index, is_replaced in self.replaced(indices, applies).items():
            tf.cond(is_replaced, functools.partial(restart, index), lambda: None)

    def slot(self, slot: str, index: int) -> Array:
        return self.slots[index][slot].read_value()

    def write(self, index: int, param: Array | None, slots: Slots, rows: Array = None) -> None:
        pairs = [(self.slots[index][name], value) for name, value in slots.items()]
        if param is not None:
            pairs.append((self.params[index], param))
        for variable, value in pairs:
            if rows is None:
                variable.assign(value, read_value=False)
            else:
                variable.scatter_update(tf.IndexedSlices(value, rows))


class Part(NamedTuple):
    """A call that is for one variable, as Addons' wrappers make, and its place in the step."""

    only: int
    first: bool
    last: bool


def tf_variable(variable: Any) -> Any:
    return (
        variable
        if isinstance(variable, tf.Variable) or callable(variable.value)
        else variable.value
    )


class TfStepper:
    def __init__(self, storage: KerasStorage) -> None:
        self._storage, self._members = storage, storage.members
        self.constraints = {} if storage.members else in_chain(storage.plan, storage.constraints())
        held = Variables(
            storage.params,
            storage.slots,
            storage.counts,
            storage.rate,
            storage.table,
            storage.iterations,
        )
        self._variables = tf.nest.map_structure(
            lambda v: None if v is None else tf_variable(v), held
        )
        self._compiled: dict[Any, Callable[..., Array]] = {}
        has_callable = any(holds(x, Function) for _, x in storage.plan.spec.schedules())
        decomposes = any(cohort.decomposes for cohort in storage.plan.cohorts)
        self._spec_suits_xla = not (has_callable or decomposes or self.constraints)
        self._specs = [tf.TensorSpec(v.shape, v.dtype) for v in self._variables.params]

    @property
    def _plan(self) -> Plan:
        return self._storage.plan

    @staticmethod
    def is_tracing() -> bool:
        return not tf.executing_eagerly()

    @staticmethod
    def is_on_replica() -> bool:
        return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()

    def watch_when_run(self) -> None:
        """Make the graph raise or warn where that is due.

        A warning needs a call of Python, which XLA refuses even in a function that was traced
        earlier. So where no warning can be due, the graph only asserts, and XLA drops that.
        """
        storage, spec = self._storage, self._plan.spec
        is_watched = spec.on_nonfinite == "skip" or self._plan.units or self._plan.has_average
        if not is_watched or is_compiling() or in_save_context():
            return
        units = [name for unit in self._plan.units for name in (unit, f"{unit}_high")]
        held = self._variables.counts.counters
        counters = {name: held[name].read_value() for name in ("step", IN_A_ROW, *units)}

        if not (storage.watch.units.waiting or storage.members):
            skips = counters[IN_A_ROW]
            tf.debugging.Assert(skips >= 0, [STEP_WHILE_AVERAGED])
            if spec.on_nonfinite == "skip":
                message = storage.watch.message("the run", spec.max_skips)
                tf.debugging.Assert(skips < spec.max_skips, [message])
            return

        def look(*values: np.ndarray) -> bool:
            found = dict(zip(counters, values, strict=True))
            if np.any(found[IN_A_ROW] < 0):
                raise RuntimeError(STEP_WHILE_AVERAGED)
            storage.watch.look(found)
            return True

        def call() -> Array:
            return tf.numpy_function(look, list(counters.values()), tf.bool)

        is_due = storage.watch.is_due(counters) | (counters[IN_A_ROW] < 0)
        tf.cond(tf.reduce_any(is_due), call, lambda: False)

    def suits_xla(self, variables: Variables | None = None) -> bool:
        held = tf.nest.flatten(variables or self._variables)
        return self._spec_suits_xla and xla_can_compile(x for x in held if x is not None)

    def apply(
        self,
        grads: Sequence[Array],
        active: Array = None,
        part: Part | None = None,
        reduce: bool = True,
    ) -> Array:
        """`grads` has an entry for each variable. A strategy sums them over its replicas.

        Outside a strategy, the result is what `report_skip` takes.
        """
        grads = [self._usable(index, grad) for index, grad in enumerate(grads)]
        if not tf.distribute.has_strategy():
            return self._run(self._variables, grads, active, part)
        if tf.distribute.in_cross_replica_context():
            raise RuntimeError("apply the gradients inside strategy.run")
        if reduce:
            present = [grad for grad in grads if grad is not None]
            summed = iter(tf.distribute.get_replica_context().all_reduce("sum", present))
            grads = [None if grad is None else next(summed) for grad in grads]

        def on_every_replica(strategy: Any, grads: list[Array]) -> None:
            copies = strategy.experimental_local_results
            rates = [id(rate) for rate in copies(self._variables.rate)]

            def run(rate: Any, grads: list[Array]) -> Array:
                def local(variable: Any) -> Any:
                    return None if variable is None else copies(variable)[rates.index(id(rate))]

                return self._run(tf.nest.map_structure(local, self._variables), grads, active, part)

            run = tf.autograph.experimental.do_not_convert(run)
            strategy.extended.update(self._variables.rate, run, (grads,), group=False)

        # As Keras does it: strategies that use collectives cannot merge inside a conditional.
        merge = tf.__internal__.distribute.interim.maybe_merge_call
        merge(on_every_replica, tf.distribute.get_strategy(), grads)
        return None

    def _usable(self, index: int, grad: Array) -> Array:
        if grad is None or self._plan.cohort_of[index] is None:
            return None
        if isinstance(grad, tf.IndexedSlices):
            values = _XP.widen(grad.values)  # In bfloat16, the sum of a repeated row would stall.
            if self._plan.takes_rows(index) and self._members is None:
                return tf.IndexedSlices(values, grad.indices, grad.dense_shape)
            shape = tf.constant(self._specs[index].shape.as_list(), tf.int64)
            return tf.convert_to_tensor(tf.IndexedSlices(values, grad.indices, shape))
        return grad if tf.is_tensor(grad) else tf.convert_to_tensor(grad, self._specs[index].dtype)

    def _run(
        self, variables: Variables, grads: list[Array], active: Array, part: Part | None
    ) -> Array:
        eager = tf.executing_eagerly()
        raises = self._plan.spec.on_nonfinite == "raise"
        if raises and not eager and is_compiling():
            raise SpecError(
                "on_nonfinite: XLA drops assertions, so 'raise' needs jit_compile=False. "
                "Otherwise use 'skip'."
            )
        # A new shape compiles anew, which is where shapes are checked.
        kinds = tuple(
            None if g is None else (g.dtype, isinstance(g, tf.IndexedSlices), _dims(g))
            for g in grads
        )
        key = (self._plan, id(variables.rate), kinds, active is None, part)
        inputs = [
            x
            for g in grads
            if g is not None
            for x in ((g.indices, g.values) if isinstance(g, tf.IndexedSlices) else (g,))
        ]
        if active is not None:
            inputs.append(tf.convert_to_tensor(active))
        step = self._compiled.get(key)
        if step is None:
            masked = active is not None
            step = self._compiled[key] = self._compile(variables, grads, inputs, masked, part)
        skipped = step(*inputs)
        if self._plan.spec.on_nonfinite != "ignore":
            culprit = functools.partial(progress.first_not_finite, _XP, self._plan, grads)
            if eager and (count := int(skipped.numpy())):
                progress.report_skip(self._plan, count, culprit)
            elif raises and not eager:
                indices = range(-1, len(grads))
                texts = [NON_FINITE_MESSAGE + progress.skip_causes(self._plan, i) for i in indices]
                index = tf.cond(skipped < 1, lambda: -1, lambda: tf.cast(culprit(), tf.int32))
                tf.debugging.Assert(skipped < 1, [tf.gather(texts, index + 1)])
        return skipped

    def _check_shapes(self, grads: Sequence[Array]) -> None:
        for info, grad in zip(self._plan.infos, grads, strict=True):
            if (
                grad is not None
                and not isinstance(grad, tf.IndexedSlices)
                and grad.shape.rank is not None
            ):
                check_shape(info, grad.shape, self._members, "gradient")

    def _compile(
        self,
        variables: Variables,
        grads: list[Array],
        inputs: list[Array],
        masked: bool,
        part: Part | None,
    ) -> Callable[..., Array]:
        self._check_shapes(grads)
        sparse = [None if g is None else isinstance(g, tf.IndexedSlices) for g in grads]
        shapes = []
        for spec, is_sparse in zip(self._specs, sparse, strict=True):
            if is_sparse is not None:
                shapes += [[None], [None, *spec.shape[1:]]] if is_sparse else [spec.shape]
        if masked:
            shapes.append([self._members])
        signature = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]

        def step(*flat: Array) -> Array:
            rest = iter(flat)
            given = [
                None if s is None else _distinct(next(rest), next(rest)) if s else next(rest)
                for s in sparse
            ]
            with self._exact_products(variables):
                return self._step(variables, given, next(rest, True), part)

        # With sparse gradients, XLA would compile for each number of rows.
        jit = self.suits_xla(variables) and not any(sparse)
        function = tf.function(
            step, input_signature=signature, jit_compile=jit or None, autograph=False
        )
        return function.get_concrete_function()

    def _exact_products(self, variables: Variables) -> contextlib.AbstractContextManager[None]:
        if not products.may_round(variables.params):
            return contextlib.nullcontext()
        # `tf.vectorized_map` has no rule for XLA's product.
        return products.in_full_precision(not self._members and xla_can_compile(variables.params))

    def _step(
        self, variables: Variables, grads: list[Array], active: Array, part: Part | None
    ) -> Array:
        plan, counts, only = self._plan, variables.counts, part and part.only
        if not plan.needs_norm:  # Each variable that the step touches adds to the cost of a call.
            used = {n: x for n, x in counts.counters.items() if n not in ("skipped", "grad_norm")}
            counts = counts._replace(counters=used)
        if part and part.first:
            _assign(counts.writes(_XP, *counts.read(_XP, plan)))
        counters, columns = counts.read(_XP, plan, only)
        active = unless_averaged(_XP, plan, counters, active)
        settings = (variables.table.read_value(), variables.rate.read_value())
        executor = InPlace(_XP, plan, variables.params, variables.slots, Vectors(_XP, columns))
        if self._members is None:
            executor.constrain(self.constraints)
            written = [read_table(_XP, plan, *settings)]
            changed, skipped = run_step(plan, executor, grads, counters, written, active)
            counters, columns = counters | changed, executor.tallies.columns()
        else:
            state = State([], counters, columns)
            counters, columns, skipped = _step_members(
                plan, executor, grads, state, settings, active
            )
        counters = with_refusal(_XP, plan, counters)
        _assign(counts.writes(_XP, counters, columns, only))
        if part and part.last:
            _assign(Counts(counts.counters, {}).writes(_XP, counters, counts.read(_XP, plan)[1]))
        elif not part and variables.iterations is not None:
            _assign([(variables.iterations, tf.reduce_max(counters["step"]))])
        return tf.reduce_max(tf.cast(skipped, tf.int64))


def _assign(pairs: Sequence[tuple[Any, Array]]) -> None:
    for variable, value in pairs:
        variable.assign(_XP.convert(value, variable), read_value=False)


def _step_members(
    plan: Plan, executor: InPlace, grads: list[Array], state: State, settings: Any, active: Array
) -> tuple[Counters, Columns, Array]:
    def member(arrays: Any) -> Any:
        stored, present, counters, columns, table, enabled = arrays
        params, slots = map(list, zip(*stored, strict=True))
        given = list(map(present.get, range(len(grads))))
        own, written = State(slots, counters, columns), read_table(_XP, plan, table, settings[1])
        new = pure_step(MemberOps(), plan, params, given, own, written, enabled)
        return new.params, new.state, new.skipped

    stored = [executor.read(index) for index in range(len(grads))]
    present = {index: grad for index, grad in enumerate(grads) if grad is not None}
    enabled = tf.broadcast_to(active, state.counters["step"].shape)
    arrays = (stored, present, state.counters, state.tallies, settings[0], enabled)
    params, (slots, counters, columns), skipped = tf.vectorized_map(member, arrays)
    for index in plan.trained:
        executor.write(index, params[index], slots[index])
    return counters, columns, skipped


def _dims(grad: Array) -> Any:
    return None if isinstance(grad, tf.IndexedSlices) or not grad.shape else tuple(grad.shape)


def _distinct(indices: Array, values: Array) -> Rows:
    rows, positions = tf.unique(indices)
    return Rows(rows, tf.math.unsorted_segment_sum(values, positions, tf.shape(rows)[0]))


def xla_can_compile(variables: Iterable[Any]) -> bool:
    """Whether one program of XLA's can work on all of these `tf.Variable`s.

    A program runs on one device only, and never on a plug-in's, such as Apple's GPU. Under op
    determinism XLA refuses some operations, so Keras turns it off there too.
    """
    devices = {variable.device for variable in variables}
    kinds = {tf.DeviceSpec.from_string(device).device_type for device in devices}
    supported = {None, "CPU", "TPU"}
    if tf.test.is_built_with_gpu_support():
        supported.add("GPU")
    return len(devices) <= 1 and kinds <= supported and not is_op_determinism_enabled()
