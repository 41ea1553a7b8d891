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
    """The optax transformation that runs a spec. `optiframe.to_optax` returns one.

    Beside optax's `init` and `update`, it has methods for logging, settings, resets and the moving
    average. These methods are pure too: one that changes something returns a new state. Each finds
    its own state inside that of an enclosing `optax.chain` or `optax.partition`, and raises
    `ValueError` if it cannot. [The optax section](../frameworks.md#optax) of the manual covers
    chains, 16-bit parameters, and errors in compiled steps.

    **`init(params)`** returns the first state. `params` is any tree of arrays, or an Equinox model.
    Shapes alone will do, such as the result of `jax.eval_shape`. `init` raises `SpecError` if a
    pattern in the spec matches no parameter.

    **`update(grads, state, params=None, **extra)`** returns `(updates, new_state)`. The updates
    have the gradients' dtype, and are ready for `optax.apply_updates`. Pass `params` whenever
    the spec reads the weights, for example for weight decay, lookahead or a moving average, and
    whenever the weights have 16 bits. `update` raises `ValueError` if it needs them and has none.

    A spec with a [solver](../solvers.md), such as `sam` or `line_search`, needs the loss, and
    `update` raises `SpecError` without it. Such a spec reads the extra keywords below. Any other
    spec ignores them.

    - `value_fn` is the loss as a function of the parameters.
    - `value` is the loss at `params`, if you have it already. It spares one evaluation.
    - Any other keyword is passed on to `value_fn`, if that function has an argument of this name.

    **`state.slots[name][slot]`** reads one of a parameter's state arrays, such as Adam's `exp_avg`.
    `name` is the parameter's path in the tree, joined by `/`. You cannot assign to `state.slots`.
    To change a slot, call `optax.tree.set(state, exp_avg=tree)`, which returns a new state.

    Inside the state, a slot is a tree like the parameters, so `optax.tree.map_params` and flax's
    `get_partition_spec` treat it as they treat optax's own. The rounding remainders of 16-bit
    weights are sharded like their parameters too, but `map_params` skips them.

    Attributes:
        init: optax's function that makes the first state, as described above.
        update: optax's function that turns gradients into updates, as described above.
        spec: The checked `Spec` that the transformation runs.

    Examples:
        >>> import jax.numpy as jnp, optiframe
        >>> tx = optiframe.to_optax({"name": "adam", "betas": [0.5, 0.99]})
        >>> params, grads = {"head": {"bias": jnp.zeros(2)}}, {"head": {"bias": jnp.ones(2)}}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> state.slots["head/bias"]["exp_avg"].tolist()
        [0.5, 0.5]
        >>> int(tx.metrics(state)["step"])
        1
    """

    spec: Spec
    own: set[find_state.Names]
    """The parameters that this transformation was given, which identify its state among others."""
    told: set[tuple[find_state.Names, bool]]
    """The parameters whose selectors have been checked, and whether their roles were pinned."""
    run_watch: progress.RunWatch

    def average(self, state: Any, params: Any) -> Any:
        """Copy the averaged weights, to evaluate or export the model.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            params: The current parameters.

        Returns:
            A tree like `params`, in at least float32. A parameter that is not averaged has its
            current value.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            ValueError: `params` lacks a parameter that `init` was given.
        """
        xp = JaxOps()
        return self._averages(state, params, averaging.copies, lambda x: xp.copy(xp.widen(x)))

    def average_view(self, state: Any, params: Any) -> Any:
        """Give the averaged weights without a copy, for use as a target network.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            params: The current parameters.

        Returns:
            A tree like `params`, in the same dtypes. No gradient flows through it.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            ValueError: `params` lacks a parameter that `init` was given.
        """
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
        """Read the run's counts, and the last update's learning rate and gradient norm.

        Outside `jit`, this method also warns if the run has stopped training.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.

        Returns:
            A dict of arrays. `step` counts the updates that were applied, and `skipped` those that
            were skipped. `lr` is the last update's rate, with its schedule. `grad_norm` is the norm
            before clipping. [Watching a run](../watching.md) also lists the keys for groups' rates.
        """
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
        """Tell what one update did to each parameter, as `optiframe.watch` does elsewhere.

        Call this method after `update` and before `optax.apply_updates`. It works under `jit`, and
        a compiled function can return its result.

        Args:
            grads: The gradients that `update` was given.
            updates: The updates that `update` returned.
            state: The new state that `update` returned.
            params: The parameters from before `optax.apply_updates`.

        Returns:
            A row for each parameter, with its rate, weight decay, count and norms.
            [Watching a run](../watching.md) explains the columns.

        Raises:
            ValueError: `params` lacks a parameter that `init` was given.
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
        """Count timesteps, episodes, tokens or epochs for the schedules that have such a `unit`.

        The optimizer counts only its updates by itself. An amount is ignored if no
        [schedule](../schedules.md) has that unit. An amount may be traced.

        The counts belong to the whole run, so every optiframe transformation in `state` gets them.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            timesteps: The environment steps since the last call.
            episodes: The episodes since the last call.
            tokens: The tokens since the last call.
            epochs: The epochs since the last call.

        Returns:
            The new state.

        Raises:
            ValueError: An amount is negative, or is not a whole number.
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
        """Restart the moving average from the current weights, after you have set the weights.

        Lookahead's slow weights and all other state that follows the weights restart too. The
        moments and the counts stay. See
        [Weights that you replace](../settings.md#weights-that-you-replace).

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            params: The weights to restart from.

        Returns:
            The new state.

        Raises:
            ValueError: `params` lacks a parameter that `init` was given.
        """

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
        """Restart the optimizer's state for some parameters, or for all.

        The weights, the schedules and the settings that you wrote stay as they are.
        [Resetting layers](../settings.md#resetting-layers) explains masks and parts.
        On optax, the mask may also be a tree like the parameters, and may be traced.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            params: The current parameters, with any new weights already in place.
            selector: The parameters to reset, as a [selector](../groups.md) or a list of selectors.
                None selects all parameters.
            mask: Booleans that mark the elements to reset. Give an array with the parameter's axes,
                a vector over a layer's outputs, or a dict of these by name or selector. None marks
                all elements.
            parts: What to restart: "slots", "count", "average", or a list of these. None restarts
                all three.

        Returns:
            The new state.

        Raises:
            SpecError: A selector matches no parameter, a part is unknown, or the spec does not
                allow this mask or these parts.
            TypeError: The mask does not hold booleans.
            ValueError: The mask's shape does not fit a parameter, or this transformation trains
                none of the selected parameters.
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
        """Read the spec's real-valued settings, as the next update will find them.

        A scheduled `lr` or `weight_decay` reads as its schedule's peak.
        [Reading and writing](../settings.md#reading-and-writing) describes the keys.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.

        Returns:
            A dict from the spec's keys to arrays, with a tuple of arrays for a key such as `betas`.
            Changing the dict has no effect. To write a setting, call `with_hyperparams`.
        """
        xp, plan, (held, *_) = JaxOps(), Plan(self.spec, []), find_state.find(state, self.own)
        counters = packing.run_counters(held)
        now = scheduled(xp, plan, counters)
        values = as_read(xp, plan, now, settings.written(plan, held))
        return hyperparams.by_name({key: jnp.asarray(x, xp.wide) for key, x in values.items()})

    def with_hyperparams(self, state: Any, changes: Mapping[str, Any] = {}, /, **more: Any) -> Any:
        """Write settings, such as the clipping limit or Adam's betas, into a new state.

        A plain value is checked at once, and a value may also be traced. None returns a setting to
        the spec's value. Once you raise a weight decay from 0, `update` needs the parameters.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            changes: The new values by the spec's keys, as in `{"lookahead.step_size": 0.8}`.
            **more: Further values, for keys that are Python names, as in `clip_norm=0.5`.

        Returns:
            The new state.

        Raises:
            SpecError: A key is unknown or cannot change, or a value is out of range or a schedule.

        Examples:
            >>> import jax.numpy as jnp, optiframe
            >>> tx = optiframe.to_optax({"name": "adam", "clip_norm": 1.0})
            >>> state = tx.with_hyperparams(tx.init({"w": jnp.ones(2)}), clip_norm=0.5)
            >>> float(tx.hyperparams(state)["clip_norm"])
            0.5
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
        """Write the learning rate into a new state.

        If the spec schedules the rate, `lr` replaces the schedule's peak, which scales the curve.

        Args:
            state: The optimizer state. It may be the state of an enclosing chain or partition.
            lr: The new rate. It may be traced.

        Returns:
            The new state.

        Raises:
            ValueError: `lr` is a Python number that is negative or not finite.
        """
        if isinstance(lr, (int, float)):
            progress.checked_rate(lr)
        change = functools.partial(settings.updated, Plan(self.spec, []), changes={"lr": lr})
        return find_state.mapped(change, state, self.own)

    def migrate(self, saved: Any, fresh: Any) -> Any:
        """Restore a state that orbax or flax saved, with this or any earlier release of optiframe.

        Use this method when a restore into a target fails because the state has an
        [earlier format](../checkpoints.md#earlier-formats).

        Args:
            saved: The saved values, such as what orbax restores when it is given no target.
            fresh: A new state from `init`, or a tree that holds one, such as a `TrainState` or an
                `nnx.Optimizer`. It must start at the same level as `saved`.

        Returns:
            A tree like `fresh`, with the saved values.

        Raises:
            CheckpointError: `saved` lacks an array that `fresh` has, or holds the state of an
                optimizer that does not fit this spec.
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
