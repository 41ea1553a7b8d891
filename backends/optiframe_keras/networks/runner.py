"""Runs and trains networks whose variables are `tf.Variable`s. A step is one compiled call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from optiframe.base.ops import Array
from optiframe.base.trees import mapped
from optiframe.networks.runner import Batch, Math, Parts, Runner, Step, Task, leaves
from optiframe.spec import Spec
from optiframe.state import buffers as followed
from optiframe_keras.step import on_tensorflow


def _values(variables: Sequence[tf.Variable]) -> list[Array]:
    return [variable.read_value() for variable in variables]


class TfRunner(Runner):
    math = Math(
        tf.where,
        lambda x, like: tf.cast(x, like.dtype),
        tf.nn.softplus,
        tf.nn.log_softmax,
        lambda labels, logits: tf.one_hot(labels, logits.shape[-1], dtype=logits.dtype),
        lambda kind, x, axes: getattr(tf.math, f"reduce_{kind}")(x, axes),
        tf.stack,
    )
    export_suffix = ""
    compiles = averages_buffers = True

    def __init__(self, parts: Sequence[Parts], members: int | None, spec: Spec) -> None:
        super().__init__(parts, members, spec)
        raises = spec.on_nonfinite == "raise"
        self._stepper_suits_xla = functools.cache(lambda x: x.suits_xla() and not raises)
        self._has_xla = self._suits_xla = on_tensorflow.xla_can_compile(self.params)
        self.forget_compiled()

    def forget_compiled(self) -> None:
        self._steps: dict[Any, Callable[..., Any]] = {}
        self._functions = functools.cache(self._compiled)

    @property
    def _steps_inside(self) -> bool:
        """Whether the optimizer steps in the compiled call, which cannot raise or call Python."""
        return self._stepper_suits_xla(self.optimizer.native.stepper)

    def _compiled(self, method: Callable[..., Any], task: Task) -> Callable[..., Any]:
        # XLA compiles again for each number of rows.
        how = {"jit_compile" if self.fixed_shapes and self._has_xla else "reduce_retracing": True}
        return tf.function(functools.partial(method, task), autograph=False, **how)

    @staticmethod
    def stack(variables: Sequence[tf.Variable]) -> tf.Variable:
        return tf.Variable(tf.stack(variables), trainable=variables[0].trainable)

    @staticmethod
    def write(variable: tf.Variable, value: np.ndarray) -> None:
        variable.assign(np.array(value, variable.dtype.as_numpy_dtype))

    @staticmethod
    def is_native(x: Any) -> bool:
        return bool(tf.is_tensor(x))

    def vectorise(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        return tf.vectorized_map(lambda one: task(*one), (params, buffers, batch), warn=False)

    def loop(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        stacked = (params, buffers, batch)
        results = [
            task(*tf.nest.map_structure(lambda x, i=i: x[i], stacked))
            for i in range(self.members or 1)
        ]
        return tf.nest.map_structure(lambda *members: tf.stack(members), *results)

    def run(
        self,
        task: Task,
        batch: Batch,
        idx: int | None,
        *,
        averaged: bool = False,
        differentiable: bool = False,
        own_rows: bool = False,
    ) -> Any:
        averages = (self.averages(), self.buffer_averages()) if averaged else None
        return self._functions(self._run, task)(*_tensors((batch, idx)), averages, own_rows)

    def _run(self, task: Task, batch: Batch, idx: Any, averages: Any, own_rows: bool) -> Any:
        params, buffers = _values(self.params), _values(self.buffers)
        if averages is not None:
            params = self.with_trained(params, averages[0])
            buffers = self.with_buffers(buffers, averages[1])
        run = self.over_members if own_rows else self.on_shared_rows
        return run(task, params, buffers, batch, idx)

    def probe(self, task: Task, batch: Batch) -> None:
        self.over_members(task, _values(self.params), _values(self.buffers), _tensors(batch), 0)

    def train(self, task: Task, steps: Iterable[Step], idx: int | None) -> np.ndarray:
        self.start_averages()
        return self.unpack([self._call(task, batch, idx, active) for batch, active in steps])

    def _call(self, task: Task, batch: Batch, idx: int | None, active: np.ndarray | None) -> Array:
        given = (batch, None if idx is None else np.int32(idx), active)
        flat: list[Any] = [*batch.inputs, *batch.targets, *batch.weights, batch.seed, *given[1:]]
        flat = [x for x in flat if x is not None]
        plan = self.optimizer.driver.plan  # Loading may replace it.
        key = (task, plan, idx is None, bool(batch.weights), *[(x.shape, x.dtype) for x in flat])
        tensors = list(map(tf.constant, flat))
        if key in self._steps:
            result = self._steps[key](*tensors)
        else:
            self._steps[key], result = self._first_call(task, given, tensors)
        if self._steps_inside:
            self.count_steps(1)
            return result
        self.optimizer.step(result[1], active=active)
        return result[0]

    def _first_call(self, task: Task, given: Any, tensors: list[Array]) -> tuple[Any, Any]:
        """Trace and run a step. Its function takes flat arguments, which are quickest to pass."""

        def step(*flat: Array) -> Any:
            rest = iter(flat)
            arguments = tf.nest.map_structure(lambda x: None if x is None else next(rest), given)
            return self._step(task, *arguments)

        def traced(jit: bool) -> Any:
            function = tf.function(step, jit_compile=jit, autograph=False)
            return function.get_concrete_function(*tensors)

        if self._suits_xla:
            function = traced(True)
            try:
                return function, function(*tensors)
            except tf.errors.InvalidArgumentError:  # It did not compile, so nothing has run.
                self._suits_xla = False
        function = traced(False)
        return function, function(*tensors)

    def _step(self, task: Task, batch: Batch, idx: Any, active: Any) -> Any:
        def member(params: Any, buffers: Any, batch: Batch) -> Any:
            trained = [params[i] for i in self.trained]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(trained)
                loss, changed = task(params, buffers, batch)
            grads = tape.gradient(loss, trained)
            present = {i: tf.convert_to_tensor(g) for i, g in enumerate(grads) if g is not None}
            return loss, changed, present

        params, buffers = _values(self.params), _values(self.buffers)
        loss, changed, present = self.over_members(member, params, buffers, batch, idx)
        # One member's results are handed to all, and `active` keeps them from the others.
        grads = [
            tf.broadcast_to(present[position], params[index].shape) if position in present else None
            for position, index in enumerate(self.trained)
        ]
        for variable, new, old in zip(self.buffers, changed, buffers, strict=True):
            if active is not None:
                new = tf.where(tf.reshape(active, [-1, *[1] * (old.shape.rank - 1)]), new, old)
            variable.assign(new)
        loss = tf.reshape(tf.cast(loss, tf.float64), [-1])
        if not self._steps_inside:
            return tf.pad(loss, [[0, 1]]), grads
        with followed.following(self.optimizer.driver.storage):
            count = self.optimizer.native.stepper.apply(grads, active)
        return tf.concat([loss, [tf.cast(count, tf.float64)]], 0)

    def export(
        self, function: Callable[..., Any], constants: Any, example: Any, path: Path
    ) -> None:
        module = tf.Module()
        module.held = [[tf.Variable(x) for x in _values(xs)] for xs in (self.params, self.buffers)]

        def call(*arguments: Any) -> Array:
            return function(*map(_values, module.held), _tensors(constants), *arguments)

        signature = mapped(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), example)
        module.__call__ = tf.function(call, signature, autograph=False)
        tf.saved_model.save(module, str(path))

    def jacobian(self, task: Task, batch: Batch, idx: int | None) -> list[np.ndarray]:
        found = self._functions(self._per_sample, task)(*_tensors((batch, idx or 0)))
        return [self.read(x) for x in found]

    def _per_sample(self, task: Task, batch: Batch, idx: Any) -> Any:
        def member(params: Any, buffers: Any, batch: Batch) -> Any:
            def of_sample(sample: Sequence[Array]) -> list[Array]:
                one = batch._replace(inputs=tuple(x[None] for x in sample))
                with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                    tape.watch(params)
                    outputs = [tf.reshape(x, [-1]) for x in leaves(task(params, buffers, one))]
                    flat = tf.concat(outputs, 0)
                return tape.jacobian(flat, params, "zero", experimental_use_pfor=False)

            return tf.map_fn(of_sample, batch.inputs, fn_output_signature=[p.dtype for p in params])

        return self.over_members(member, _values(self.params), _values(self.buffers), batch, idx)


def _tensors(tree: Any) -> Any:
    return tf.nest.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), tree)
