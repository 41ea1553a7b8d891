"""The optax transformation that runs a spec."""

import functools
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optiframe.base.ops import Array
from optiframe.chain import Plan, State, averaging, hyperparams, life, progress
from optiframe.chain.storage import ArrayStorage
from optiframe.chain.written import Written, as_read, scheduled
from optiframe.checkpoint import migrations
from optiframe.errors import OptiframeWarning
from optiframe.spec import Spec
from optiframe_jax import (
    equinox,
    masks,
    narrowing,
    param_states,
    pure,
    restoring,
    settings,
    units,
    within,
)
from optiframe_jax.describe import describe, named_leaves, only
from optiframe_jax.ops import JaxOps, report_skip
from optiframe_jax.pure import OptiframeState
from optiframe_jax.solving import ValueProblem
from optiframe_jax.step import executor


class _Storage(ArrayStorage):
    """One state with its parameters, any of which may be traced."""

    def __init__(self, plan: Plan, params: list[Array], held: OptiframeState) -> None:
        super().__init__(JaxOps(), plan, params, state=pure.unpack(plan, held))
        self._held = held

    def traced_settings(self) -> Written:
        return settings.written(self.plan, self._held)

    def packed(self) -> OptiframeState:
        return pure.pack(self.plan, self.state, self._held)


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation, with pure functions for what optax has no place for.

    Each takes the whole optimizer state, also that of a chain or a partition which this one is in.

    `advance` reaches every optiframe transformation in it. A step that is compiled before the first
    `advance` holds a dormant call to the host, to warn of a unit that never moves;
    `advance(timesteps=0)` beforehand leaves that out.

    `state.slots[name][slot]` reads one array. Inside, each slot is a tree shaped like the
    parameters, so `optax.tree.map_params` and flax's `get_partition_spec` treat it as optax's own.
    The remainders of 16-bit weights, in `state.slots.others`, are sharded like their parameters,
    but `map_params` passes them by. `init` also takes shapes alone.

    Updates of 16-bit weights are float32, so that each step lands on the float32 run's weight,
    rounded. They have the gradients' dtype under `weights: nearest`, for an Equinox model, and
    inside `optax.apply_if_finite` and optax's other conditions, where a step that is larger than
    its weight is itself rounded. Casting the gradients to float32 avoids that, and is needed in a
    `lax.cond` of your own or with `jit` inside the wrapper.
    """

    spec: Spec
    own: set[within.Names]
    """The parameters that it has been given, by which it knows its state among others."""
    told: set[tuple[within.Names, bool]]
    """Those that it has said its warnings for, each with whether that was under earlier roles."""
    unit_watch: progress.UnitWatch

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
        for held in within.find(state, self.own):
            if (storage := self._storage(held, params)).plan.has_average:
                ours |= dict(zip((x.name for x in storage.plan.infos), read(storage), strict=True))
        every = named_leaves(params).items()
        values = [ours[name] if name in ours else of_other(jnp.asarray(x)) for name, x in every]
        return equinox.with_trained(whole, values)

    def metrics(self, state: Any) -> dict[str, Array]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        counters = map(pure.run_counters, within.find(state, self.own))
        first, *rest = (progress.metrics(JaxOps(), each) for each in counters)
        for other in rest:  # It serves several parts of a partition.
            first["step"] = jnp.maximum(first["step"], other["step"])
            first["skipped"] = first["skipped"] + other["skipped"]
            first["grad_norm"] = jnp.hypot(first["grad_norm"], other["grad_norm"])
        return first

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

        Time passes for all, so it reaches every optiframe transformation in `state`.
        """
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}

        def advanced(old: OptiframeState) -> OptiframeState:
            changed = progress.advanced(old.counters, amounts).items()
            counters = {name: jnp.asarray(x, old.counters[name].dtype) for name, x in changed}
            return old._replace(counters=old.counters | counters)

        state = within.mapped(advanced, state, None)
        self.unit_watch.advanced(amounts)
        return state

    def resync(self, state: Any, params: Any) -> Any:
        """The state with the slow weights and the average restarted from `params`."""

        def resynced(old: OptiframeState) -> OptiframeState:
            life.resync(storage := self._storage(old, params))
            return storage.packed()

        return within.mapped(resynced, state, self.own)

    def reset(self, state: Any, params: Any, selector: str | Sequence[str] | None = None) -> Any:
        """The state with the slots and counts of the selected parameters, or of all, restarted."""
        every = _plan_for(self.spec, equinox.trained(params), within.find(state, self.own)[0])
        names = {every.infos[index].name for index in life.selected(every, selector)}

        def restarted(old: OptiframeState) -> OptiframeState:
            if not isinstance(old.slots, param_states.ParamStates):
                raise ValueError(settings.NEEDS_FORMAT_2)
            storage = self._storage(old, params)
            life.reset(storage, [i for i, x in enumerate(storage.plan.infos) if x.name in names])
            return storage.packed()

        states = within.find(state, self.own)
        held = {name for each in states for name in getattr(each.slots, "names", names)}
        if held.isdisjoint(names):
            raise ValueError(f"reset: this transformation has no state for {sorted(names)}")
        return within.mapped(restarted, state, self.own)

    def hyperparams(self, state: Any) -> dict[str, Any]:
        """The real-valued settings by the spec's keys, as the next update will find them."""
        xp, plan, (held, *_) = JaxOps(), Plan(self.spec, []), within.find(state, self.own)
        counters = jax.tree.map(jnp.asarray, pure.run_counters(held))
        now = scheduled(xp, plan, counters)
        values = as_read(xp, plan, now, settings.written(plan, held))
        return hyperparams.by_name({key: jnp.asarray(x, xp.wide) for key, x in values.items()})

    def with_hyperparams(self, state: Any, changes: Mapping[str, Any] = {}, /, **more: Any) -> Any:
        """The state with these settings written, or for None, given back to the spec.

        They may be traced; others are checked.
        """
        plan, given = Plan(self.spec, []), {**changes, **more}
        gone = [key for key, value in given.items() if value is None]
        cleared = {key: None for name in gone for key in hyperparams.keys_under(plan, name)}
        given = {key: value for key, value in given.items() if value is not None}

        def changed(old: OptiframeState) -> OptiframeState:
            members = jnp.shape(old.lr)[0] if jnp.ndim(old.lr) == 1 else None  # A stack of states.
            values = hyperparams.parse(plan, given, members)
            hyperparams.checked(plan, [values], members)
            return settings.updated(plan, old, cleared | values)

        return within.mapped(changed, state, self.own)

    def with_lr(self, state: Any, lr: Array) -> Any:
        """The state with another nominal rate. A schedule keeps its shape on top of it."""
        if isinstance(lr, (int, float)):
            progress.checked_rate(lr)
        change = functools.partial(settings.updated, Plan(self.spec, []), changes={"lr": lr})
        return within.mapped(change, state, self.own)

    def migrate(self, saved: Any, fresh: Any) -> Any:
        """`fresh`, a tree that holds a new state, with the values of one saved by any release.

        `saved` is what orbax restores when it is given no target.
        """
        return restoring.migrate(saved, fresh)

    def _storage(self, state: OptiframeState, params: Any) -> _Storage:
        """Further parameters are fine: `optax.partition` gives them to other transformations."""
        leaves, held = named_leaves(params), {*pure.by_name(state)}
        if missing := sorted(held - leaves.keys()):
            raise ValueError(f"the parameters lack {missing}; pass the tree that `init` was given")
        held.update(getattr(state.slots, "names", ()))
        params = only(params, held)
        arrays = list(map(jnp.asarray, jax.tree.leaves(params)))
        return _Storage(_plan_for(self.spec, params, state, arrays), arrays, state)


def _plan_for(spec: Spec, tree: Any, state: OptiframeState | None, params: Any = ()) -> Plan:
    """Under the roles that the state rests on."""
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(params)]
    plan = Plan(masks.resolved(spec, tree), describe(tree), dtypes=dtypes)
    is_earlier = state is not None and migrations.needs_earlier_roles(plan, pure.is_unmarked(state))
    return plan.redescribed(True) if is_earlier else plan


def create(spec: Spec) -> Transformation:
    own, unit_watch = set[within.Names](), progress.UnitWatch(spec)

    told: set[tuple[within.Names, bool]] = set()

    def planned(tree: Any, params: Any, state: OptiframeState | None = None) -> Plan:
        plan = _plan_for(spec, tree, state, params)
        names = tuple(sorted(info.name for info in plan.infos))
        if names and (names, plan.is_earlier) not in told and (state is None or plan.is_earlier):
            migrations.check_new(plan)
            told.add((names, plan.is_earlier))
        own.add(names)
        return plan

    def init(params: Any) -> OptiframeState:
        params = equinox.trained(params)
        return pure.init(planned(params, params), params)

    def update(
        updates: Any, state: OptiframeState, params: Any = None, **extra: Any
    ) -> tuple[Any, OptiframeState]:
        grads, model = named_leaves(updates), params
        if equinox.has_modules(params):  # It may hold functions, and layers that are left out.
            params = only(params, {*grads, *within.names_in(state)})
        plan = planned(updates if params is None else params, params, state)
        names = [info.name for info in plan.infos]
        if unknown := grads.keys() - set(names):
            raise ValueError(
                f"the gradients hold {sorted(unknown)}, but the parameters are {names}"
            )
        if not names:
            return updates, state
        if len(grads) < len(names) and spec.count != "shared" and isinstance(state.slots, dict):
            warnings.warn(
                "this state is of format 1, with one count for all parameters. To count for each, "
                "call tx.migrate(state, tx.init(params)).",
                OptiframeWarning,
                stacklevel=2,
            )
        _warn_if_uncompensated(plan, state, params)
        if plan.needs_loss:
            return _solved(plan, grads, state, params, model, extra, unit_watch)
        old, written = pure.unpack(plan, state), settings.written(plan, state)
        if params is None:
            _require_no_params(plan, old)
            unknown = _unknown_weight(plan, written)
            params = jax.tree.map(lambda g: jnp.full_like(g, unknown), updates)
        leaves, structure = jax.tree.flatten(params)
        new = executor.step(plan, leaves, list(map(grads.get, names)), old, written)
        report_skip(plan, new.skipped)
        after = new.state._replace(counters=units.watched(unit_watch, new.state.counters))
        pairs = zip(new.changes, leaves, strict=True)
        changes = [jnp.zeros_like(p) if change is None else change for change, p in pairs]
        kept = pure.with_remainders(state)  # A state made for float32 master weights has none.
        for index in filter(plan.compensated, plan.trained):
            if names[index] in kept:
                changes[index] = _landing_on(new.params[index], leaves[index], changes[index])
        changes = narrowing.as_needed(spec, changes, list(map(grads.get, names)), params)
        shape = jax.tree.structure(updates) if len(grads) == len(names) else structure
        return shape.unflatten(changes), pure.pack(plan, after, state)

    transformation = Transformation(init, update)
    transformation.spec, transformation.own, transformation.unit_watch = spec, own, unit_watch
    transformation.told = told
    return transformation


def _solved(
    plan: Plan,
    grads: Mapping[str, Array],
    state: OptiframeState,
    params: Any,
    model: Any,
    extra: Mapping[str, Any],
    unit_watch: progress.UnitWatch,
) -> tuple[Any, OptiframeState]:
    """`model` is `params`, or the Equinox model of which they are a part."""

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
    storage.write_counters(units.watched(unit_watch, storage.read_counters()))
    widen, pairs = storage.xp.widen, zip(storage.read_params(), leaves, strict=True)
    changes = [widen(new) - widen(jnp.asarray(old)) for new, old in pairs]
    return structure.unflatten(
        narrowing.as_needed(plan.spec, changes, given, params)
    ), storage.packed()


def _landing_on(new: Array, old: Array, change: Array) -> Array:
    """The update with which `apply_updates` gives the very weight that the remainder belongs to."""
    difference = new.astype(change.dtype) - old.astype(change.dtype)
    return jnp.where(jnp.isfinite(old), difference, change)


def _warn_if_uncompensated(plan: Plan, state: OptiframeState, params: Any) -> None:
    wanted = {plan.infos[index].name for index in plan.trained if plan.compensated(index)}
    if params is None and plan.spec.precision.weights == "compensated":
        if not pure.with_remainders(state):
            return
        remedy = "call update(grads, state, params)"
    elif wanted and not wanted <= pure.with_remainders(state):
        remedy = "give the state room for it with tx.migrate(state, tx.init(params))"
    else:
        return
    warnings.warn(
        f"what rounding drops from the 16-bit weights is lost. To keep it, {remedy}; to accept "
        "that, or if you apply the updates to float32 master weights, set "
        "precision: {weights: nearest}.",
        OptiframeWarning,
        stacklevel=3,
    )


def _unknown_weight(plan: Plan, written: Written) -> Array:
    """What stands for missing parameters. If a decay has been written since, that is an error,
    which compiled code can only show as NaN."""
    keys = [key for key in written.values if key.endswith("weight_decay")]
    is_needed = sum((written.values[key] for key in keys if not plan.nominals[key]), 0.0) > 0
    if not isinstance(is_needed, jax.core.Tracer) and is_needed:
        raise _needs_params(plan)
    return jnp.where(is_needed, jnp.nan, 0.0)


def _needs_params(plan: Plan) -> ValueError:
    return ValueError(
        f"this optiframe spec ({plan.spec.name}) reads the parameters: "
        "call update(grads, state, params)"
    )


def _require_no_params(plan: Plan, state: State) -> None:
    """optax lets `update` go without the parameters if the result does not depend on them."""
    shapes = [jax.ShapeDtypeStruct(info.shape, jnp.float32) for info in plan.infos]

    def results(params: list[Array], grads: list[Array], state: State) -> Any:
        return executor.step(plan, params, grads, state, Written({}))[1:3]

    jaxpr = jax.make_jaxpr(results)(shapes, shapes, state).jaxpr
    tainted = set(map(id, jaxpr.invars[: len(shapes)]))
    for equation in jaxpr.eqns:
        if not tainted.isdisjoint(map(id, equation.invars)):
            tainted.update(map(id, equation.outvars))
    if not tainted.isdisjoint(map(id, jaxpr.outvars)):
        raise _needs_params(plan)
