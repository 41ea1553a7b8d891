"""Finding a transformation's state within that of a chain, a partition or an `nnx.Optimizer`."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from optiframe_jax.state.layout import OptiframeState, require_whole

Names = tuple[str, ...]
"""The sorted names of the parameters that a state is for."""


def is_ours(node: Any) -> bool:
    return isinstance(node, OptiframeState)


def unwrapped(node: OptiframeState) -> OptiframeState:
    """The state without the `Variable` in which `nnx.Optimizer` wraps each array."""

    def is_array(x: Any) -> bool:  # Equinox's norm layers have a shape too.
        return hasattr(x, "shape") and hasattr(x, "dtype")

    structure = jax.tree.structure(node, is_leaf=is_array)
    plain: OptiframeState = structure.unflatten(jax.tree.leaves(node))
    return plain


def wrapped_like(old: OptiframeState, new: OptiframeState) -> OptiframeState:
    """The inverse of `unwrapped`."""
    wrapped: OptiframeState = jax.tree.structure(old).unflatten(jax.tree.leaves(new))
    return wrapped


def names_in(node: OptiframeState) -> Names:
    return node.header.names


def _chosen(state: Any, own: Collection[Names] | None) -> list[OptiframeState]:
    """Our states within `state`. If there are several, only those for the parameters in `own`."""
    found = list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
    chosen = found
    if own is not None and len(found) > 1:
        chosen = [node for node in found if names_in(node) in own]
        names = [name for node in chosen for name in names_in(node)]
        chosen = chosen if len(set(names)) == len(names) else []
    if not chosen:
        advice = ". For a saved state, call tx.migrate(restored, fresh) first"
        if found:
            advice = ", and cannot tell which is this one's: pass that part of the state"
        raise ValueError(
            f"expected the state of one optiframe transformation, found {len(found)}{advice}"
        )
    return chosen


def find(state: Any, own: Collection[Names] | None) -> list[OptiframeState]:
    """The states in `state` that are for the parameters in `own`. None stands for all."""
    return list(map(_checked, _chosen(state, own)))


def _checked(node: OptiframeState) -> OptiframeState:
    require_whole(plain := unwrapped(node))
    return plain


def reshaped(function: Callable[[OptiframeState], OptiframeState], state: Any) -> Any:
    """Apply `function` to each of our states in `state`. It may change their structure."""
    return jax.tree.map(lambda x: function(x) if is_ours(x) else x, state, is_leaf=is_ours)


def mapped(
    function: Callable[[OptiframeState], OptiframeState], state: Any, own: Collection[Names] | None
) -> Any:
    """Apply `function` to each state that `find` finds. It must keep their structure."""
    chosen = set(map(id, _chosen(state, own)))

    def changed(node: Any) -> Any:
        return wrapped_like(node, function(_checked(node))) if id(node) in chosen else node

    return jax.tree.map(changed, state, is_leaf=is_ours)
