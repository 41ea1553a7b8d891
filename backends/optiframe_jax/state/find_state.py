"""Finding a transformation's state within that of a chain, a partition or an `nnx.Optimizer`."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from optiframe_jax.state.layout import ParamStates
from optiframe_jax.state.packing import OptiframeState

Names = tuple[str, ...]
"""Of the parameters that a state is for, sorted."""


def _is_ours(node: Any) -> bool:
    return isinstance(node, OptiframeState)


def _unwrapped(node: OptiframeState) -> OptiframeState:
    """nnx.Optimizer wraps each array in a Variable."""

    def is_array(x: Any) -> bool:  # Equinox's norm layers have a shape too.
        return hasattr(x, "shape") and hasattr(x, "dtype")

    structure = jax.tree.structure(node, is_leaf=is_array)
    plain: OptiframeState = structure.unflatten(jax.tree.leaves(node))
    return plain


def names_in(node: OptiframeState) -> Names:
    return tuple(node.slots.names if isinstance(node.slots, ParamStates) else sorted(node.slots))


def _chosen(state: Any, own: Collection[Names] | None) -> list[OptiframeState]:
    """Of several, a transformation's own are those for parameters that it has been given."""
    found = list(filter(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))
    chosen = found
    if own is not None and len(found) > 1:
        chosen = [node for node in found if names_in(node) in own]
        names = [name for node in chosen for name in names_in(node)]
        chosen = chosen if len(set(names)) == len(names) else []
    if not chosen:
        advice = ", and cannot tell which is this one's: pass that part of the state" * bool(found)
        raise ValueError(
            f"expected the state of one optiframe transformation, found {len(found)}{advice}"
        )
    return chosen


def find(state: Any, own: Collection[Names] | None) -> list[OptiframeState]:
    """Those for the parameters in `own`, or all for None."""
    return list(map(_unwrapped, _chosen(state, own)))


def reshaped(function: Callable[[OptiframeState], OptiframeState], state: Any) -> Any:
    """`state` with `function` of each, which gets and gives its arrays as they are wrapped."""
    return jax.tree.map(lambda x: function(x) if _is_ours(x) else x, state, is_leaf=_is_ours)


def mapped(
    function: Callable[[OptiframeState], OptiframeState], state: Any, own: Collection[Names] | None
) -> Any:
    """`state` with `function` of each that `find` finds."""
    chosen = set(map(id, _chosen(state, own)))

    def changed(node: Any) -> Any:
        if id(node) not in chosen:
            return node
        return jax.tree.structure(node).unflatten(jax.tree.leaves(function(_unwrapped(node))))

    return jax.tree.map(changed, state, is_leaf=_is_ours)
