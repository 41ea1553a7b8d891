"""Runs any optax transformation on stand-ins for a tree's arrays."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.backend.running import NEEDS_LOSS, Running, StandIns
from optiframe.errors import SpecError
from optiframe.params import words
from optiframe.spec import Spec
from optiframe_jax.driver import trainable
from optiframe_jax.precision import precision


@contextlib.contextmanager
def running(tx: Any, stand_ins: StandIns) -> Iterator[Running]:
    structure, places = _tree_of(stand_ins)
    params: Any = None
    state: Any = None
    update: Any = None

    def tree(arrays: Sequence[np.ndarray]) -> Any:
        return structure.unflatten([jnp.asarray(arrays[place]) for place in places])

    def apply(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step(grads: Sequence[np.ndarray]) -> None:
        nonlocal params, state, update
        try:
            params, state = update(tree(grads), state, params)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # A schedule in plain Python.
            update = apply
            params, state = update(tree(grads), state, params)
        except TypeError as error:
            if "keyword-only argument" not in str(error):
                raise
            raise SpecError(f"the optax transformation {NEEDS_LOSS} ({error}).") from None

    def weights() -> list[np.ndarray]:
        leaves = jax.tree.leaves(params.fast if looks_ahead else params)
        return [np.asarray(leaves[position]) for position in np.argsort(places)]

    spec, update = getattr(tx, "spec", None), jax.jit(apply)
    looks_ahead = getattr(tx.init, "__qualname__", "").startswith("lookahead.")
    with precision("float64"):
        params = tree(stand_ins.weights)
        params = optax.LookaheadParams.init_synced(params) if looks_ahead else params
        state = tx.init(params)
        if isinstance(spec, Spec):
            yield Running(step, weights, spec, f"optiframe's {spec.name} on optax", None)
        else:
            yield Running(step, weights, None, "an optax transformation", "optax")


def _tree_of(stand_ins: StandIns) -> tuple[Any, list[int]]:
    """Its structure, and for each leaf the position of its stand-in."""
    if stand_ins.model is not None:
        structure = jax.tree.structure(trainable(stand_ins.model))
        return structure, list(range(structure.num_leaves))
    tree: Any = {}
    for position, info in enumerate(stand_ins.infos):
        node, (*layers, leaf) = tree, words.parts(info.name)
        for layer in layers:
            node = node.setdefault(layer, {})
        node[leaf] = position
    if not any(info.named for info in stand_ins.infos):
        tree = list(range(len(stand_ins.infos)))
    places, structure = jax.tree.flatten(tree)
    return structure, places
