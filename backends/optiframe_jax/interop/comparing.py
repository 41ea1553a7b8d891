"""Runs any optax transformation for `compare`, on stand-ins for a tree's arrays."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optiframe.backend.comparing import NEEDS_LOSS, Counts, Running, StandIns
from optiframe.errors import SpecError
from optiframe.params.infer import words
from optiframe.spec import Spec
from optiframe_jax.driver import trainable
from optiframe_jax.ops import precision


@contextlib.contextmanager
def running(tx: Any, stand_ins: StandIns) -> Iterator[Running]:
    with precision("float64"):
        run, spec = _Run(tx, stand_ins), getattr(tx, "spec", None)
        common = Running(run.step, run.weights, None, "an optax transformation", "optax")
        if isinstance(spec, Spec):
            title = f"optiframe's {spec.name} on optax"
            yield common._replace(
                reading=spec, title=title, library=None, is_whole=True, advance=run.advance
            )
        else:
            yield common._replace(skip=run.skip)


class _Run:
    def __init__(self, tx: Any, stand_ins: StandIns) -> None:
        self._tx, (self._structure, self._places) = tx, _tree_of(stand_ins)
        params = self._tree([*map(jnp.asarray, stand_ins.weights)])
        self._state = _first_state(tx, params)
        self._looks_ahead = isinstance(self._state, optax.LookaheadState)
        self._params = optax.LookaheadParams.init_synced(params) if self._looks_ahead else params
        self._update: Callable[..., Any] = self._first_update
        self._memo = {} if stand_ins.memo is None else stand_ins.memo
        self._counts = Counts(self._numbers)

    def _tree(self, arrays: Sequence[Any]) -> Any:
        return self._structure.unflatten([arrays[place] for place in self._places])

    def _first_update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """Chooses how to run: compiled if it can be, and with 64-bit counts if it takes them."""
        apply = functools.partial(_apply, self._tx)
        self._update = self._memo.setdefault("compiled", jax.jit(apply))
        for first in (jax.tree.map(_widened, state), state):
            with contextlib.suppress(TypeError, jax.errors.JAXIndexError):
                return self._update(grads, first, params)
        self._update = apply  # A schedule in plain Python cannot be traced.
        try:
            return apply(grads, jax.tree.map(_widened, state), params)
        except TypeError as error:
            raise SpecError(
                f"the optax transformation fails on gradients alone ({error}). It may be one that "
                f"{NEEDS_LOSS}."
            ) from error

    def step(self, grads: Sequence[np.ndarray]) -> None:
        self._params, self._state = self._update(self._tree(grads), self._state, self._params)
        self._counts.note_step()

    def weights(self) -> list[np.ndarray]:
        leaves = jax.tree.leaves(self._params.fast if self._looks_ahead else self._params)
        return [np.asarray(leaves[position]) for position in np.argsort(self._places)]

    def advance(self, **amounts: int) -> None:
        self._state = self._tx.advance(self._state, **amounts)

    def skip(self, steps: int) -> bool:
        """A transformation is a pure function, so its state has all of its counts."""
        gains = self._counts.skip(steps)
        leaves, structure = jax.tree.flatten(self._state)
        moved = (x + gains[at] if at in gains else x for at, x in enumerate(leaves))
        self._state = structure.unflatten(moved)
        return True

    def _numbers(self) -> dict[Any, float]:
        leaves = enumerate(jax.tree.leaves(self._state))
        return {at: float(np.asarray(x).max()) for at, x in leaves if _may_count(x)}


def _first_state(tx: Any, params: Any) -> Any:
    """Silences absl, to which optax.lookahead complains that it gets plain parameters."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return tx.init(params)
    finally:
        logger.setLevel(level)


def _apply(tx: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    updates, state = tx.update(jax.tree.map(jnp.asarray, grads), state, params)
    return optax.apply_updates(params, updates), state


def _may_count(leaf: Any) -> bool:
    kind = jax.typeof(leaf).dtype
    if jnp.issubdtype(kind, jnp.integer):
        return np.size(leaf) > 0
    return jnp.issubdtype(kind, jnp.floating) and np.size(leaf) == 1


def _widened(leaf: Any) -> Any:
    """A count as int64. JAX divides an int32 in float32, which would round a schedule."""
    is_count = getattr(leaf, "dtype", None) == jnp.int32 and leaf.shape == ()
    return leaf.astype(jnp.int64) if is_count else leaf


def _tree_of(stand_ins: StandIns) -> tuple[Any, list[int]]:
    """The parameters' tree structure, and for each leaf the position of its stand-in."""
    if stand_ins.model is not None:
        structure = jax.tree.structure(trainable(stand_ins.model))
        leaves: list[int | None] = [None] * structure.num_leaves  # To JAX, None is an empty tree.
        for position, place in enumerate(stand_ins.chosen(range(len(leaves)))):
            leaves[place] = position
        return jax.tree.flatten(structure.unflatten(leaves))[::-1]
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
