"""A driver around an optax transformation's state, for `optiframe.checkpoint`."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from optiframe.backend import Attached
from optiframe.backend.driver import Surroundings
from optiframe.base import interrupts
from optiframe.state.storage import ArrayStorage
from optiframe_jax import optimizer as transformation
from optiframe_jax.describe import describe, name_of, named_leaves
from optiframe_jax.driver import JaxDriver, trainable
from optiframe_jax.state import find_state, packing, restoring, settings, untrained
from optiframe_jax.state.layout import OptiframeState, tally_key


def attach(optimizer: Any, model: Any, state: Any) -> Attached:
    if not isinstance(optimizer, transformation.Transformation):
        raise TypeError(f"expected the result of to_optax, got a {type(optimizer).__name__}")
    if state is None:
        raise TypeError("an optax transformation holds no state: pass it as state=")
    old, *others = find_state.find(state, None)
    if others:
        raise ValueError(
            f"expected the state of one optiframe transformation, found {1 + len(others)}"
        )
    is_among_variables = _are_variables_around(model, old)
    params = model["params"] if is_among_variables else model
    nnx: Any = sys.modules.get("flax.nnx")
    if is_nnx := isinstance(model, getattr(nnx, "Module", ())):
        params = nnx.clone(model)  # The model changes only together with the state.
    infos = old.header.described(describe(trainable(params)))
    driver = JaxDriver(optimizer.spec, params, None, infos, checked=True)
    driver.beside, storage = dict(model) if is_among_variables else {}, driver.storage
    was_pinned = driver.plan.is_pinned
    _take_over(storage, old)
    storage.watch.units = optimizer.run_watch.units  # Only this watch sees an `advance` by 0.
    driver.surroundings, prefix = _surroundings(state)
    before = driver.surroundings

    def result() -> tuple[Any, Any]:
        def filled(old: OptiframeState) -> OptiframeState:
            new = packing.pack(storage.plan, storage.state, old)
            return settings.replaced(storage.plan, new, storage.settings)

        room = state
        if storage.plan.is_pinned != was_pinned:
            room = find_state.reshaped(lambda node: _with_room(storage, node), state)
            optimizer.told.add((find_state.names_in(old), storage.plan.is_pinned))
        loaded = driver.params
        if is_among_variables:
            loaded = type(model)(driver.beside | {"params": loaded})
        new, values = find_state.mapped(filled, room, None), {}
        if prefix:
            values["step"] = _calls(storage)
        if prefix and driver.params is not params:  # A `TrainState` holds the weights too.
            leaves = {name: untrained.plain(x) for name, x in named_leaves(loaded).items()}
            if is_among_variables:
                values |= leaves
            values |= {f"params/{name}": x for name, x in leaves.items()}
        if driver.surroundings is not before:
            values |= {prefix + name: x for name, x in driver.surroundings.needed.items()}
            values |= driver.surroundings.optional
        new = untrained.written(new, values)

        def update_in_place() -> None:
            if is_nnx:
                nnx.update(model, nnx.state(loaded))
            if nnx:
                _update_variables(nnx, state, new)

        interrupts.completed(update_in_place)
        is_optimizer = isinstance(state, getattr(nnx, "Optimizer", ()))
        return model if is_nnx else loaded, state if is_optimizer else new

    return Attached(driver, driver.plan.described, result)


def _surroundings(state: Any) -> tuple[Surroundings, str]:
    """The arrays around our state, and the prefix of optax's state if `state` is a host's."""
    leaves = jax.tree.leaves_with_path(state, lambda x: isinstance(x, OptiframeState))
    named = {name_of(path): x for path, x in leaves}
    (ours,) = (name for name, x in named.items() if isinstance(x, OptiframeState))
    prefix = "opt_state/" if ours.partition("/")[0] == "opt_state" else ""
    needed, optional = {}, {}
    for name, leaf in named.items():
        if not untrained.is_numeric(leaf) or (prefix and name.startswith(("params/", "model/"))):
            continue
        # `apply_if_finite` and `zero_nans` only keep a record of what they have found.
        is_record = name.rpartition("/")[2] in optax.ApplyIfFiniteState._fields
        is_record |= not set(optax.ZeroNansState._fields).isdisjoint(name.split("/"))
        if name.startswith(prefix) and not is_record:
            needed[name.removeprefix(prefix)] = untrained.plain(leaf)
        else:
            optional[name] = untrained.plain(leaf)
    return Surroundings(needed, optional), prefix


def _calls(storage: ArrayStorage) -> Any:
    counters = storage.read_counters()
    updates = counters["step"] + counters["skipped"]
    return updates * storage.plan.spec.accumulate + counters.get("pending", 0)


def _update_variables(nnx: Any, state: Any, new: Any) -> None:
    """An `nnx.Optimizer` and its `opt_state` change in place, as their model does."""

    def variables(tree: Any) -> list[Any]:
        return jax.tree.leaves(tree, lambda x: isinstance(x, nnx.Variable))

    if isinstance(state, nnx.Optimizer) and jax.tree.structure(state) != jax.tree.structure(new):
        state.opt_state = new.opt_state  # Pinned roles may need other slots.
    if jax.tree.structure(state) == jax.tree.structure(new):
        for old, loaded in zip(variables(state), variables(new), strict=True):
            if isinstance(old, nnx.Variable):
                old.set_value(loaded.get_value())


def _are_variables_around(model: Any, state: OptiframeState) -> bool:
    """Whether `model` holds all of flax's collections, while the state is for `params` alone."""
    names = find_state.names_in(state)
    has_params = isinstance(model, Mapping) and isinstance(model.get("params"), Mapping)
    return has_params and bool(names) and not any(name.startswith("params/") for name in names)


def _take_over(storage: ArrayStorage, old: OptiframeState) -> None:
    plan = storage.plan
    held, names = packing.unpack(plan, old), {info.name for info in plan.infos}
    shapes = [jax.tree.map(np.shape, x) for x in (held, storage.state)]
    if shapes[0] != shapes[1] or not names.issuperset(old.slots):
        raise ValueError("the state was made for other parameters or another spec")
    storage.state, storage.settings = held, settings.readable(plan, old)


def _with_room(storage: ArrayStorage, old: OptiframeState) -> OptiframeState:
    plan, state = storage.plan, storage.state
    slots = {info.name: held for info, held in zip(plan.infos, state.slots, strict=True)}
    tallies = {tally_key(name): column for name, column in state.tallies.items()}
    return restoring.with_room(old, slots, tallies, tuple(plan.infos) if plan.is_pinned else ())
