"""The optax transformation that runs a spec."""

import dataclasses
import functools
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from optiframe.base.ops import Array
from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import SAMPLE, Plan
from optiframe.spec import Spec
from optiframe.state import averaging, buffers, hyperparams, life, progress, rates, resetting
from optiframe.state.storage import ArrayStorage, State
from optiframe.state.watching import Row, Rows
from optiframe.state.written import Written, as_read, scheduled
from optiframe.step.run import Stepped
from optiframe_jax import equinox
from optiframe_jax.describe import describe, named_leaves, only
from optiframe_jax.ops import JaxOps
from optiframe_jax.state import find_state, layout, packing, restoring, settings
from optiframe_jax.state.layout import OptiframeState
from optiframe_jax.step import executor, followers, masks
from optiframe_jax.step.alarms import Alarm, skip_alarm, watched
from optiframe_jax.step.solving import ValueProblem
from optiframe_jax.watching import rows_of


class _Storage(ArrayStorage):
    """One state with its parameters, any of which may be traced."""

    def __init__(self, plan: Plan, params: list[Array], held: OptiframeState) -> None:
        super().__init__(JaxOps(), plan, params, state=packing.unpack(plan, held))
        self._held = held

    def traced_settings(self) -> Written:
        return settings.written(self.plan, self._held)

    def packed(self) -> OptiframeState:
        return packing.pack(self.plan, self.state, self._held)


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation, with pure methods for what optax has no place for.

    Each method takes the whole optimizer state, which may be that of an enclosing chain or
    partition. `advance` reaches every optiframe transformation in that state.

    A compiled step holds a dormant call to the host, by which it raises or warns. JAX hands on such
    an error as one of its own, with our message.

    `state.slots[name][slot]` reads one array, and cannot be assigned to. Inside, each slot is a
    tree shaped like the parameters, so `optax.tree.map_params` and flax's `get_partition_spec`
    treat it as optax's own. The remainders of 16-bit weights are sharded like their parameters, but
    `map_params` skips them. `init` also takes shapes alone.

    Updates have the gradients' dtype. In 16 bits, a step that is larger than its weight is itself
    rounded. With float32 gradients, every step lands on the float32 run's weight, rounded.
    """

    spec: Spec
    own: set[find_state.Names]
    """The parameters that this transformation was given, which identify its state among others."""
    told: set[tuple[find_state.Names, bool]]
    """The parameters whose selectors have been checked, and whether their roles were pinned."""
    run_watch: progress.RunWatch

    def average(self, state: Any, params: Any) -> Any:
        """A copy of the averaged weights, shaped like `params` and in at least float32."""
        xp = JaxOps()
        return self._averages(state, params, averaging.copies, lambda x: xp.copy(xp.widen(x)))

    def average_view(self, state: Any, params: Any) -> Any:
        """`average` for a target network: no copy, the dtype of `params`, and no gradient."""
        return self._averages(state, params, averaging.views, jax.lax.stop_gradient)

    def _averages(self, state: Any, params: Any, read: Any, of_other: Any) -> Any:
        whole, params = params, equinox.trained(params)
        _plan_for(self.spec, params, None).require_average()
        ours: dict[str, Array] = {}
        for held in find_state.find(state, self.own):
            if (storage := self._storage(held, params)).plan.has_average:
                ours |= dict(zip((x.name for x in storage.plan.infos), read(storage), strict=True))
        every = named_leaves(params).items()
        values = [ours[name] if name in ours else of_other(jnp.asarray(x)) for name, x in every]
        return equinox.with_trained(whole, values)

    def metrics(self, state: Any) -> dict[str, Array]:
        """Updates done and skipped, and the last update's rates and gradient norm."""
        states = find_state.find(state, self.own)
        counters = list(map(packing.run_counters, states))
        for each in counters:  # An exported or cached step cannot warn of a stalled run.
            if all(map(layout.is_readable, each.values())):
                self.run_watch.look(jax.device_get(each), raises=False)
        first, *rest = (progress.metrics(JaxOps(), each) for each in counters)
        for other in rest:  # The transformation serves several parts of a partition.
            first["step"] = jnp.maximum(first["step"], other["step"])
            first["skipped"] = first["skipped"] + other["skipped"]
            first["grad_norm"] = jnp.hypot(first["grad_norm"], other["grad_norm"])
        if self.spec.groups:
            plan = Plan(self.spec, [])
            first |= rates.of_groups(
                JaxOps(), plan, counters[0], [settings.written(plan, states[0])]
            )
        return first

    def watch(self, grads: Any, updates: Any, state: Any, params: Any) -> Rows:
        """The rows of `optiframe.watch`, for `updates, state = tx.update(grads, state, params)`.

        Pass the new state, and the parameters from before `apply_updates`. It works under `jit`,
        which can return the rows.
        """
        params, found = equinox.trained(params), dict[str, Row]()
        given = [named_leaves(equinox.trained(tree)) for tree in (grads, updates)]
        for held in find_state.find(state, self.own):
            storage = self._storage(held, params)
            found |= {x.name: x for x in rows_of(storage, storage.traced_settings(), *given)}
        return Rows([found[name] for name in named_leaves(params) if name in found])

    def advance(
        self,
        state: Any,
        *,
        timesteps: Array = 0,
        episodes: Array = 0,
        tokens: Array = 0,
        epochs: Array = 0,
    ) -> Any:
        """The state after adding to the counts that schedules may use as their unit.

        The counts belong to the whole run, so every optiframe transformation in `state` gets them.
        """
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}

        def advanced(old: OptiframeState) -> OptiframeState:
            changed = progress.advanced(old.counters, amounts).items()
            counters = {name: jnp.asarray(x, old.counters[name].dtype) for name, x in changed}
            return dataclasses.replace(old, counters=old.counters | counters)

        state = find_state.mapped(advanced, state, None)
        self.run_watch.units.advanced(amounts)
        return state

    def resync(self, state: Any, params: Any) -> Any:
        """The state with the slow weights and the average restarted from `params`."""

        def resynced(old: OptiframeState) -> OptiframeState:
            life.resync(storage := self._storage(old, params))
            return storage.packed()

        return find_state.mapped(resynced, state, self.own)

    def reset(
        self,
        state: Any,
        params: Any,
        selector: str | Sequence[str] | None = None,
        *,
        mask: Any = None,
        parts: str | Sequence[str] | None = None,
    ) -> Any:
        """The state with that of the selected parameters, or of all, restarted.

        `mask` and `parts` are as in `optiframe.Optimizer.reset`. The mask may be traced, and may
        be a tree like the parameters.
        """
        every = _plan_for(self.spec, equinox.trained(params), find_state.find(state, self.own)[0])
        is_flags = not isinstance(mask, Mapping) and all(
            type(x) is bool for x in jax.tree.leaves(mask)
        )
        if not (is_flags or hasattr(mask, "shape")):
            mask = named_leaves(mask)
        request = resetting.requested(every, selector, mask, parts)
        names = request.masks.keys()

        def restarted(old: OptiframeState) -> OptiframeState:
            resetting.carry_out(storage := self._storage(old, params), request)
            return storage.packed()

        states = find_state.find(state, self.own)
        held = {name for each in states for name in each.header.names or names}
        if held.isdisjoint(names):
            raise ValueError(f"reset: this transformation has no state for {sorted(names)}")
        return find_state.mapped(restarted, state, self.own)

    def hyperparams(self, state: Any) -> dict[str, Any]:
        """The real-valued settings by the spec's keys, as the next update will find them."""
        xp, plan, (held, *_) = JaxOps(), Plan(self.spec, []), find_state.find(state, self.own)
        counters = packing.run_counters(held)
        now = scheduled(xp, plan, counters)
        values = as_read(xp, plan, now, settings.written(plan, held))
        return hyperparams.by_name({key: jnp.asarray(x, xp.wide) for key, x in values.items()})

    def with_hyperparams(self, state: Any, changes: Mapping[str, Any] = {}, /, **more: Any) -> Any:
        """The state with these settings written. None returns a setting to the spec's value.

        Values may be traced. Those that are not traced are checked at once.
        """
        plan, given = Plan(self.spec, []), {**changes, **more}
        gone = [key for key, value in given.items() if value is None]
        cleared = {key: None for name in gone for key in hyperparams.keys_under(plan, name)}
        given = {key: value for key, value in given.items() if value is not None}

        def changed(old: OptiframeState) -> OptiframeState:
            is_stack = jnp.ndim(old.table) == 3
            members = jnp.shape(old.table)[0] if is_stack else None
            values = hyperparams.parse(plan, given, members)
            hyperparams.checked(plan, [values], members)
            return settings.updated(plan, old, cleared | values)

        return find_state.mapped(changed, state, self.own)

    def with_lr(self, state: Any, lr: Array) -> Any:
        """The state with another nominal rate. A schedule keeps its shape on top of it."""
        if isinstance(lr, (int, float)):
            progress.checked_rate(lr)
        change = functools.partial(settings.updated, Plan(self.spec, []), changes={"lr": lr})
        return find_state.mapped(change, state, self.own)

    def migrate(self, saved: Any, fresh: Any) -> Any:
        """`fresh`, a tree that holds a new state, with the values of one saved by any release.

        `saved` is what orbax restores when it is given no target.
        """
        return restoring.migrate(saved, fresh)

    def _storage(self, state: OptiframeState, params: Any) -> _Storage:
        """`params` may hold more than `state` does, as it will under `optax.partition`."""
        leaves, held = named_leaves(params), set(state.slots)
        if missing := sorted(held - leaves.keys()):
            raise ValueError(f"the parameters lack {missing}; pass the tree that `init` was given")
        held.update(state.header.names)
        params = only(params, held)
        arrays = list(map(jnp.asarray, jax.tree.leaves(params)))
        return _Storage(_plan_for(self.spec, params, state, arrays), arrays, state)


def _plan_for(spec: Spec, tree: Any, state: OptiframeState | None, params: Any = ()) -> Plan:
    """The plan for a tree of parameters or gradients, under the state's pins."""
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(params)]
    infos = describe(tree) if state is None else state.header.described(describe(tree))
    return Plan(masks.resolved(spec, tree), infos, dtypes=dtypes)


def refuse_buffers(spec: Spec) -> None:
    if buffers.are_asked_for(spec):
        raise buffers.refusal(
            "optax shows a transformation only the parameters",
            "Step an NNX model with optiframe.Optimizer(spec, model), use an Approximator",
        )


def create(spec: Spec) -> Transformation:
    run_watch, spec_watch = progress.RunWatch(spec), settings.SpecWatch()
    own, checked_followers = set[find_state.Names](), deque[Any](maxlen=64)
    told: set[tuple[find_state.Names, bool]] = set()

    def planned(tree: Any, params: Any, state: OptiframeState | None = None) -> Plan:
        refuse_buffers(spec)
        plan = _plan_for(spec, tree, state, params)
        names = tuple(sorted(info.name for info in plan.infos))
        if names and (names, plan.is_pinned) not in told and (state is None or plan.is_pinned):
            plan.check_selectors()
            told.add((names, plan.is_pinned))
        own.add(names)
        return plan

    def init(params: Any) -> OptiframeState:
        params, spec_watch.has_made_a_state = equinox.trained(params), True
        return packing.init(planned(params, params), params)

    def update(
        updates: Any, state: OptiframeState, params: Any = None, **extra: Any
    ) -> tuple[Any, OptiframeState]:
        layout.require_whole(state)
        grads, model = named_leaves(updates), params
        if equinox.has_modules(params):  # A model may hold functions and untrained layers.
            params = only(params, {*grads, *find_state.names_in(state)})
        plan = planned(updates if params is None else params, params, state)
        names = [info.name for info in plan.infos]
        if unknown := grads.keys() - set(names):
            raise ValueError(
                f"the gradients hold {sorted(unknown)}, but the parameters are {names}"
            )
        if not names:
            return updates, state
        _check_optional_slots(plan, state, params)
        followers.require_last(plan, packing.with_remainders(state), checked_followers)
        table, (state, written) = state.table, settings.under_spec(plan, state)
        alarms: list[Alarm | None] = [spec_watch.alarm(plan, table, state.table)]
        if plan.needs_loss:
            return _solved(plan, grads, state, params, model, extra, run_watch, alarms)
        old, given = packing.unpack(plan, state), list(map(grads.get, names))
        if params is None:
            leaves, structure = jax.tree.flatten(params := updates)
            new, alarm = _step_without_params(plan, given, old, written)
            alarms.append(alarm)
        else:
            leaves, structure = jax.tree.flatten(params)
            new = executor.step(plan, leaves, given, old, written)
        pairs = zip(new.changes, leaves, strict=True)
        changes = [jnp.zeros_like(p) if change is None else change for change, p in pairs]
        kept = packing.with_remainders(state)  # A state made for float32 master weights has none.
        for index in filter(plan.compensated, plan.trained):
            if names[index] in kept:
                changes[index] = _landing_on(new.params[index], leaves[index], changes[index])
        changes = list(map(_in_dtype_of, given, changes))
        alarms.append(skip_alarm(plan, new.skipped, given, old.slots))
        new = watched(plan, run_watch, new._replace(params=[], changes=changes), *alarms)
        shape = jax.tree.structure(updates) if len(grads) == len(names) else structure
        return shape.unflatten(new.changes), packing.pack(plan, new.state, state)

    transformation = Transformation(init, update)
    transformation.spec, transformation.own, transformation.run_watch = spec, own, run_watch
    transformation.told = told
    return transformation


def _solved(
    plan: Plan,
    grads: Mapping[str, Array],
    state: OptiframeState,
    params: Any,
    model: Any,
    extra: Mapping[str, Any],
    run_watch: progress.RunWatch,
    alarms: Sequence[Alarm | None],
) -> tuple[Any, OptiframeState]:
    """One update by a solver. `model` is `params`, or the Equinox model that holds them."""

    def as_model(arrays: Iterable[Array]) -> Any:
        tree = structure.unflatten(arrays)
        return tree if model is params else sys.modules["equinox"].combine(tree, model)

    if extra.get("value_fn") is None and extra.get("value") is None:
        raise life.needs_minimize(plan)
    if params is None:
        raise _needs_params(plan)
    leaves, structure = jax.tree.flatten(params)
    storage = _Storage(plan, [*map(jnp.asarray, leaves)], state)
    given = [grads.get(info.name) for info in plan.infos]
    ValueProblem(storage, as_model, given, extra).run()
    widen, pairs = storage.xp.widen, zip(storage.read_params(), leaves, strict=True)
    changes = [widen(new) - widen(jnp.asarray(old)) for new, old in pairs]
    changes = list(map(_in_dtype_of, given, changes))
    new = watched(plan, run_watch, Stepped([], changes, storage.state, 0), *alarms)
    return structure.unflatten(new.changes), packing.pack(plan, new.state, state)


def _in_dtype_of(grad: Array, change: Array) -> Array:
    """Cast `change` to the gradient's dtype, if it has one, as optax's wrappers expect."""
    if not hasattr(grad, "dtype") or getattr(grad, "weak_type", False):
        return change
    is_real = jnp.issubdtype(grad.dtype, jnp.floating)
    return change.astype(jnp.result_type(grad)) if is_real else change


def _landing_on(new: Array, old: Array, change: Array) -> Array:
    """The update that makes `apply_updates` give exactly `new`, to which the remainder belongs."""
    difference = new.astype(change.dtype) - old.astype(change.dtype)
    return jnp.where(jnp.isfinite(old), difference, change)


def _check_optional_slots(plan: Plan, state: OptiframeState, params: Any) -> None:
    """Warn or raise if the remainders or the samples of the weights cannot be kept."""
    remainders, samples = packing.with_remainders(state), state.slots.samples
    nearest = "precision: {weights: nearest}"
    if params is None:
        if remainders and plan.spec.precision.weights == "compensated":
            raise ValueError(
                "small steps of 16-bit weights are lost unless the update sees the weights: call "
                f"update(grads, state, params). To accept that loss, set {nearest}."
            )
        return
    remedy = "give the state room with tx.migrate(state, tx.init(params))"
    trained = [(index, plan.infos[index].name) for index in plan.trained]
    if any(plan.compensated(index) and name not in remainders for index, name in trained):
        message = (
            f"what rounding drops from the 16-bit weights is lost. To keep it, {remedy}; to accept "
            f"that, or if you apply the updates to float32 master weights, set {nearest}."
        )
    elif any(SAMPLE in plan.slots(index) and name not in samples for index, name in trained):
        message = f"this state cannot notice when the weights are replaced: {remedy}."
    else:
        return
    warnings.warn(message, OptiframeWarning, stacklevel=3)


def _step_without_params(
    plan: Plan, grads: list[Array], old: State, written: Written
) -> tuple[Stepped, Alarm]:
    """Step without the weights. The alarm is due if a weight decay that needs them has been
    written. In a program that has to leave the alarm out, the updates are then NaN."""
    unsampled = [{name: x for name, x in slots.items() if name != SAMPLE} for slots in old.slots]
    _require_no_params(plan, old._replace(slots=unsampled))
    keys = [key for key in written.values if key.endswith("weight_decay")]
    is_needed = sum((written.values[key] for key in keys if not plan.nominals[key]), 0.0) > 0
    unknown = [jnp.full_like(grad, jnp.where(is_needed, jnp.nan, 0.0)) for grad in grads]
    new = executor.step(plan, unknown, grads, old._replace(slots=unsampled), written)
    for slots, held in zip(new.state.slots, old.slots, strict=True):
        if SAMPLE in held:  # The weights move on, so an earlier sample must not stay.
            slots[SAMPLE] = jnp.zeros_like(held[SAMPLE])
    name = plan.spec.name

    def report(_: None) -> None:
        raise ValueError(
            f"a weight decay has been written, so this optiframe spec ({name}) reads the "
            "parameters: call update(grads, state, params)"
        )

    return new, Alarm(is_needed, report)


def _needs_params(plan: Plan) -> ValueError:
    return ValueError(
        f"this optiframe spec ({plan.spec.name}) reads the parameters: "
        "call update(grads, state, params)"
    )


def _require_no_params(plan: Plan, state: State) -> None:
    """optax lets `update` go without the parameters if the result does not depend on them."""
    shapes = [jax.ShapeDtypeStruct(info.shape, jnp.float32) for info in plan.infos]

    def results(params: list[Array], grads: list[Array], state: State) -> Any:
        return executor.step(plan, params, grads, state, Written({}), is_trial=True)[1:3]

    jaxpr = jax.make_jaxpr(results)(shapes, shapes, state).jaxpr
    _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    if any(is_read[: len(shapes)]):
        raise _needs_params(plan)
