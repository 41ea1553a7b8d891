"""Runs and trains networks whose variables hold JAX arrays."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.base.atomic import replacing
from optiframe.base.ops import Array
from optiframe.base.trees import mapped
from optiframe.networks.runner import Batch, Math, Parts, Runner, Step, Task, leaves
from optiframe.spec import Spec
from optiframe.state import buffer_step
from optiframe.state import buffers as followed
from optiframe_jax.ops import JaxOps

CHUNK = 16
"""Steps per compiled call, where an epoch has as many: a call costs as much as a small step."""


class Cell:
    """Holds an array as an NNX variable does."""

    def __init__(self, value: Array) -> None:
        self._value = value

    def get_value(self) -> Array:
        return self._value

    def set_value(self, value: Array) -> None:
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.get_value().shape)


@jax.tree_util.register_pytree_with_keys_class
class Cells(Mapping[str, Array]):
    """A tree of the cells' current values, which the optimizer updates in place."""

    def __init__(self, cells: Mapping[str, Cell]) -> None:
        self._cells = cells

    def __getitem__(self, name: str) -> Array:
        return self._cells[name].get_value()

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def assign_leaves(self, values: Sequence[Array]) -> None:
        for cell, value in zip(self._cells.values(), values, strict=True):
            cell.set_value(value)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], values: Sequence[Array]) -> "Cells":
        return cls({name: Cell(value) for name, value in zip(names, values, strict=True)})


def _values(cells: Sequence[Cell]) -> list[Array]:
    return [cell.get_value() for cell in cells]


def _chunks(steps: Iterable[Step], size: int) -> Iterator[tuple[Step, bool]]:
    """Stack each `size` consecutive steps of equal shapes into one. The flag marks a stack."""
    for _, alike in itertools.groupby(steps, lambda step: step.batch.inputs[0].shape):
        while run := list(itertools.islice(alike, size)):
            if len(run) == size > 1:
                yield jax.tree.map(lambda *arrays: np.array(arrays), *run), True
            else:
                yield from ((step, False) for step in run)


class JaxRunner(Runner):
    math = Math(
        jnp.where,
        lambda x, like: x.astype(like.dtype),
        jax.nn.softplus,
        jax.nn.log_softmax,
        lambda labels, logits: jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype),
        lambda kind, x, axes: getattr(jnp, kind)(x, axes),
        jnp.stack,
    )
    export_suffix = ".jax"
    compiles = averages_buffers = True

    def __init__(self, parts: Sequence[Parts], members: int | None, spec: Spec) -> None:
        super().__init__(parts, members, spec)
        self._driver: Any = self.optimizer.driver
        self.forget_compiled()

    def forget_compiled(self) -> None:
        # The optimizer's state is ours to donate; the user may still hold the parameters.
        self._steps = functools.cache(
            lambda task, scanned, plan: jax.jit(  # Loading may replace the plan.
                functools.partial(self._chunk, task, scanned), donate_argnums=0
            )
        )
        # jit remembers a function's traces, so each gets a new function.
        self._run = jax.jit(functools.partial(self.on_shared_rows), static_argnums=0)
        self._run_own = jax.jit(functools.partial(self.over_members), static_argnums=0)
        self._jacobian = jax.jit(functools.partial(self._per_sample), static_argnums=0)

    @staticmethod
    def stack(variables: Sequence[Cell]) -> Cell:
        return Cell(jnp.asarray(np.stack(_values(variables))))

    @staticmethod
    def read(variable: Any) -> np.ndarray:
        return Runner.read(variable if isinstance(variable, jax.Array) else variable.get_value())

    @staticmethod
    def write(variable: Cell, value: np.ndarray) -> None:
        variable.set_value(jnp.asarray(np.array(value, variable.get_value().dtype)))

    @staticmethod
    def is_native(x: Any) -> bool:
        return isinstance(x, jax.Array)

    def optimized(self, variables: dict[str, Cell]) -> Cells:
        return Cells(variables)

    def exposed(self) -> list[Array]:
        return _values(self.params)

    def vectorise(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        return jax.vmap(task)(params, buffers, batch)

    def loop(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        return jax.lax.map(lambda one: task(*one), (params, buffers, batch))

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
        params, buffers = _values(self.params), _values(self.buffers)
        if averaged:
            params = self.with_trained(params, self.averages())
            buffers = self.with_buffers(buffers, self.buffer_averages())
        run = self._run_own if own_rows else self._run
        return run(task, params, buffers, batch, idx)

    def run_on(self, tree: Any, task: Task, batch: Batch) -> Any:
        trained = [tree[self.parts.infos[index].name] for index in self.trained]
        params = self.with_trained(_values(self.params), trained)
        return self._run(task, params, _values(self.buffers), batch, None)

    def probe(self, task: Task, batch: Batch) -> None:
        first_member = functools.partial(self.over_members, task, idx=0)
        jax.eval_shape(first_member, _values(self.params), _values(self.buffers), batch)

    def train(self, task: Task, steps: Iterable[Step], idx: int | None) -> np.ndarray:
        storage, results = self._driver.storage, []
        raises = self.optimizer.spec.on_nonfinite == "raise"
        averages = self.start_averages()
        for given, scanned in _chunks(steps, 1 if raises else CHUNK):
            storage.state, trained, held, result = self._steps(task, scanned, storage.plan)(
                storage.state,
                _values(self.params),
                (_values(self.buffers), averages),
                given,
                idx,
                storage.table,
            )
            storage.replace_params(trained)
            buffers, averages = held
            if averages:
                storage.buffers.write_averages(averages)
            for cell, value in zip(self.buffers, buffers, strict=True):
                cell.set_value(value)
            if raises:
                self.unpack([result])
            results.append(result)
            self.count_steps(CHUNK if scanned else 1)
        return self.unpack(results)

    def _chunk(self, task: Task, scanned: bool, *args: Any) -> Any:
        """Run one step or a stack. Settings are read first, or XLA would read them in the scan."""
        *rest, table = args
        run: Any = self._scan if scanned else self._step
        return run(task, *rest, self._driver.written(table))

    def _scan(
        self, task: Task, state: Any, params: Any, held: Any, steps: Step, idx: Any, written: Any
    ) -> Any:
        def body(carry: Any, step: Step) -> Any:
            state, trained, held = carry
            every = self.with_trained(params, trained)
            *carry, result = self._step(task, state, every, held, step, idx, written)
            return carry, result

        start = [state, [params[i] for i in self.trained], held]
        carry, results = jax.lax.scan(body, start, steps)
        return *carry, results

    def _step(
        self, task: Task, state: Any, params: Any, held: Any, step: Step, idx: Any, written: Any
    ) -> Any:
        """`held` has the buffers and their averages."""
        (batch, active), (buffers, averages) = step, held

        def member(params: Any, buffers: Any, batch: Batch) -> Any:
            def loss(trained: list[Array]) -> Any:
                return task(self.with_trained(params, trained), buffers, batch)

            return jax.value_and_grad(loss, has_aux=True)([params[i] for i in self.trained])

        (loss, changed), grads = self.over_members(member, params, buffers, batch, idx)
        trained = [params[i] for i in self.trained]
        # One member's results are handed to all, and `active` keeps them from the others.
        grads = [jnp.broadcast_to(g, p.shape) for g, p in zip(grads, trained, strict=True)]
        changed = [new.astype(old.dtype) for new, old in zip(changed, buffers, strict=True)]
        if active is not None:
            changed = [
                jnp.where(active.reshape(-1, *[1] * (old.ndim - 1)), new, old)
                for new, old in zip(changed, buffers, strict=True)
            ]
        trained, new, skipped = self._driver.pure_step(trained, grads, state, written, active)
        if averages:
            changed, averages = self._follow(state, new, written, changed, averages)
        return new, trained, (changed, averages), jnp.append(loss, skipped)

    def _follow(self, old: Any, new: Any, written: Any, buffers: Any, averages: Any) -> Any:
        """The buffers and their averages after the step from the state `old` to `new`."""
        xp, storage = JaxOps(), self._driver.storage
        plan, leaders = storage.plan, followed.leaders(storage)

        def moment(state: Any) -> buffer_step.Moment:
            return buffer_step.Moment.of(
                xp, plan, state.counters, lambda name, at: state.tallies[name][..., at], leaders
            )

        move = buffer_step.move_between(xp, plan, moment(old), moment(new), written)
        named = self.named_buffers(buffers, followed.read(storage))
        averages, named = buffer_step.all_moved(xp, move, averages, named)
        return self.with_buffers(buffers, named), averages

    def export(
        self, function: Callable[..., Any], constants: Any, example: Any, path: Path
    ) -> None:
        (rows,) = jax.export.symbolic_shape("rows")
        shapes = mapped(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), example)
        bound = functools.partial(function, _values(self.params), _values(self.buffers), constants)
        platforms = sorted({"cpu", jax.export.default_export_platform()})
        with replacing(path) as scratch:
            scratch.write_bytes(
                jax.export.export(jax.jit(bound), platforms=platforms)(*shapes).serialize()
            )

    def jacobian(self, task: Task, batch: Batch, idx: int | None) -> list[np.ndarray]:
        found = self._jacobian(task, _values(self.params), _values(self.buffers), batch, idx or 0)
        return [self.read(x) for x in found]

    def _per_sample(self, task: Task, params: Any, buffers: Any, batch: Batch, idx: Any) -> Any:
        def member(params: Any, buffers: Any, batch: Batch) -> Any:
            def outputs(params: Any, sample: Sequence[Array]) -> Array:
                one = batch._replace(inputs=tuple(x[None] for x in sample))
                return jnp.concatenate([x.ravel() for x in leaves(task(params, buffers, one))])

            return jax.vmap(jax.jacrev(outputs), (None, 0))(params, batch.inputs)

        return self.over_members(member, params, buffers, batch, idx)
