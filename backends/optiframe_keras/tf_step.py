"""One step on `tf.Variable`s, compiled by XLA as a whole, in eager code and in graphs alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from optiframe.chain import ListStore, Rows, progress, run_step
from optiframe.chain.elementwise import Moved
from optiframe.chain.step import takes_rows
from optiframe.driver import check_shape
from optiframe.errors import NON_FINITE_MESSAGE, SpecError
from optiframe.ops import Array
from optiframe.rules import Slots
from optiframe.schedules import Function
from optiframe_keras.state import State
from optiframe_keras.tf_ops import TfOps

_XP = TfOps()


class Variables(NamedTuple):
    """One replica's variables. It is also the chain's `Store`."""

    params: list[Any]
    slots: list[dict[str, Any]]
    counters: dict[str, Any]
    rate: Any
    iterations: Any
    """Follows the step counter, if the optimizer has such a variable apart from it."""

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        def value(variable: Any) -> Array:
            return variable.read_value() if rows is None else variable.sparse_read(rows)

        return value(self.params[index]), {name: value(x) for name, x in self.slots[index].items()}

    def write(self, index: int, moved: Moved, rows: Array = None) -> None:
        pairs = [(self.slots[index][name], value) for name, value in moved.slots.items()]
        for variable, value in [*pairs, (self.params[index], moved.param)]:
            if rows is None:
                variable.assign(value, read_value=False)
            else:
                variable.scatter_update(tf.IndexedSlices(value, rows))


class Part(NamedTuple):
    """Which of a step's one-off duties a call has. Addons' wrappers make one call per variable."""

    first: bool = True
    last: bool = True


def tf_variable(variable: Any) -> Any:
    return (
        variable
        if isinstance(variable, tf.Variable) or callable(variable.value)
        else variable.value
    )


class TfStepper:
    def __init__(self, state: State, iterations: Any = None) -> None:
        self._state, self._plan = state, state.plan
        held = Variables(state.params, state.slots, state.counters, state.rate, iterations)
        self._variables = tf.nest.map_structure(
            lambda v: None if v is None else tf_variable(v), held
        )
        self._compiled: dict[Any, Callable[..., Array]] = {}
        has_callable = any(isinstance(s, Function) for _, s in state.spec.schedules())
        decomposes = any(cohort.rule.decomposes for cohort in state.plan.cohorts)
        self._suits_xla = not (has_callable or decomposes)
        self._specs = [tf.TensorSpec(v.shape, v.dtype) for v in self._variables.params]
        self._whole = Part()

    def apply(
        self,
        grads: Sequence[Array],
        active: Array = None,
        part: Part | None = None,
        reduce: bool = True,
    ) -> None:
        """`grads` has an entry for each variable. A strategy sums them over its replicas."""
        grads = [self._usable(index, grad) for index, grad in enumerate(grads)]
        part = part or self._whole
        if not tf.distribute.has_strategy():
            self._run(self._variables, grads, active, part)
            return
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
                def own(variable: Any) -> Any:
                    return None if variable is None else copies(variable)[rates.index(id(rate))]

                return self._run(tf.nest.map_structure(own, self._variables), grads, active, part)

            run = tf.autograph.experimental.do_not_convert(run)
            strategy.extended.update(self._variables.rate, run, (grads,), group=False)

        # As Keras does it: strategies that use collectives cannot merge inside a conditional.
        merge = tf.__internal__.distribute.interim.maybe_merge_call
        merge(on_every_replica, tf.distribute.get_strategy(), grads)

    def _usable(self, index: int, grad: Array) -> Array:
        if grad is None or self._plan.cohort_of[index] is None:
            return None
        if isinstance(grad, tf.IndexedSlices):
            if takes_rows(self._plan, index) and self._state.members is None:
                return grad
            shape = tf.constant(self._specs[index].shape.as_list(), tf.int64)
            return tf.convert_to_tensor(tf.IndexedSlices(grad.values, grad.indices, shape))
        return grad if tf.is_tensor(grad) else tf.convert_to_tensor(grad, self._specs[index].dtype)

    def _run(self, variables: Variables, grads: list[Array], active: Array, part: Part) -> Array:
        eager = tf.executing_eagerly()
        raises = self._plan.spec.on_nonfinite == "raise"
        if raises and not eager and tf.__internal__.get_enclosing_xla_context() is not None:
            raise SpecError(
                "on_nonfinite: XLA drops assertions, so 'raise' needs jit_compile=False. "
                "Otherwise use 'skip'."
            )
        # A new shape compiles anew, which is where shapes are checked.
        kinds = tuple(
            None if g is None else (g.dtype, isinstance(g, tf.IndexedSlices), _dims(g))
            for g in grads
        )
        key = (id(variables.rate), kinds, active is None, part)
        inputs = [
            x
            for g in grads
            if g is not None
            for x in ((g.indices, g.values) if isinstance(g, tf.IndexedSlices) else (g,))
        ]
        inputs += [] if active is None else [tf.convert_to_tensor(active)]
        step = self._compiled.get(key)
        if step is None:
            masked = active is not None
            step = self._compiled[key] = self._compile(variables, grads, inputs, masked, part)
        skipped = step(*inputs)
        if self._plan.spec.on_nonfinite != "ignore":
            if eager and (count := int(skipped.numpy())):
                progress.report_skip(self._plan, count)
            elif raises and not eager:
                tf.debugging.Assert(skipped < 1, [NON_FINITE_MESSAGE])
        return skipped

    def _check_shapes(self, grads: Sequence[Array]) -> None:
        for info, grad in zip(self._plan.infos, grads, strict=True):
            if (
                grad is not None
                and not isinstance(grad, tf.IndexedSlices)
                and grad.shape.rank is not None
            ):
                check_shape(info, grad.shape, self._state.members, "gradient")

    def _compile(
        self,
        variables: Variables,
        grads: list[Array],
        inputs: list[Array],
        masked: bool,
        part: Part,
    ) -> Callable[..., Array]:
        self._check_shapes(grads)
        sparse = [None if g is None else isinstance(g, tf.IndexedSlices) for g in grads]
        shapes = []
        for spec, is_sparse in zip(self._specs, sparse, strict=True):
            if is_sparse is not None:
                shapes += [[None], [None, *spec.shape[1:]]] if is_sparse else [spec.shape]
        shapes += [[self._state.members]] * masked
        signature = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]

        def step(*flat: Array) -> Array:
            rest = iter(flat)
            given = [
                None if s is None else _distinct(next(rest), next(rest)) if s else next(rest)
                for s in sparse
            ]
            return self._step(variables, given, next(rest, True), part)

        jit = self._suits_xla and not any(sparse)  # XLA would compile for each number of rows.
        function = tf.function(
            step, input_signature=signature, jit_compile=jit or None, autograph=False
        )
        return function.get_concrete_function()

    def _step(self, variables: Variables, grads: list[Array], active: Array, part: Part) -> Array:
        """Returns the number of skipped updates if this one was skipped, and otherwise 0."""
        # Each variable that the step touches adds to the cost of calling it.
        unused = () if self._plan.needs_norm else ("skipped", "grad_norm")
        counters = {n: x.read_value() for n, x in variables.counters.items() if n not in unused}
        for index, name in self._plan.copies() if part.first else ():
            slot, unstarted = variables.slots[index][name], tf.reduce_all(counters["step"] < 1)
            slot.assign(tf.where(unstarted, _XP.widen(variables.params[index].read_value()), slot))
        rate = variables.rate.read_value()
        if self._state.members is None:
            tick = run_step(_XP, self._plan, variables, grads, counters, rate, active)
            changed, skips = tick.counters, tick.skips
        else:
            changed, skips = self._step_members(variables, grads, counters, rate, active)
        for name, value in changed.items() if part.last else ():
            counter = variables.counters[name]
            counter.assign(tf.convert_to_tensor(value, counter.dtype), read_value=False)
        if part.last and variables.iterations is not None:
            variables.iterations.assign(tf.reduce_max(changed["step"]), read_value=False)
        return tf.reduce_max(tf.cast(skips, tf.int64) * changed.get("skipped", 0))

    def _step_members(
        self,
        variables: Variables,
        grads: list[Array],
        counters: dict[str, Array],
        rate: Array,
        active: Array,
    ) -> tuple[dict[str, Array], Array]:
        def member(arrays: Any) -> Any:
            stored, present, counters, enabled = arrays
            store = ListStore(*zip(*stored, strict=True))
            given = list(map(present.get, range(len(grads))))
            tick = run_step(_XP, self._plan, store, given, counters, rate, enabled)
            changed = {
                n: tf.convert_to_tensor(x, counters[n].dtype) for n, x in tick.counters.items()
            }
            return store.params, store.slots, changed, tf.convert_to_tensor(tick.skips)

        stored = [variables.read(index) for index in range(len(grads))]
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        enabled = tf.broadcast_to(active, [self._state.members])
        params, slots, changed, skips = tf.vectorized_map(
            member, (stored, present, counters, enabled)
        )
        for index, (param, own) in enumerate(zip(params, slots, strict=True)):
            variables.write(index, Moved(param, None, own))
        return changed, skips


def _dims(grad: Array) -> Any:
    return None if isinstance(grad, tf.IndexedSlices) or not grad.shape else tuple(grad.shape)


def _distinct(indices: Array, values: Array) -> Rows:
    rows, positions = tf.unique(indices)
    return Rows(rows, tf.math.unsorted_segment_sum(values, positions, tf.shape(rows)[0]))
