"""The arrays of a JAX model, or of an optax state, that optiframe does not train."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.backend.driver import Untrained
from optiframe_jax import ops
from optiframe_jax.describe import name_of


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic))


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, (int, float))


def plain(leaf: Any) -> Any:
    """`leaf` as an array that NumPy can read."""
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf if is_array(leaf) else np.asarray(leaf)


def written(tree: Any, values: Mapping[str, Any]) -> Any:
    """`tree` with the leaves named in `values` replaced. The values are in the form of `plain`."""

    def one(path: Any, old: Any) -> Any:
        if (name := name_of(path)) not in values:
            return old
        if _is_key(old):
            data = ops.like(values[name], plain(old))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))
        return ops.like(values[name], old) if is_array(old) else type(old)(values[name])

    return jax.tree.map_with_path(one, tree)


def sorted_out(leaves: Mapping[str, Any], random: Mapping[str, Any]) -> Untrained:
    """Sort leaves by kind. Random state is all of `random`, and every PRNG key in `leaves`."""
    random = {**random, **{name: x for name, x in leaves.items() if _is_key(x)}}
    rest = {name: x for name, x in leaves.items() if name not in random}
    return Untrained(
        buffers={name: plain(x) for name, x in rest.items() if is_numeric(x)},
        random={name: plain(x) for name, x in random.items()},
        unreadable=[name for name, x in rest.items() if not is_numeric(x)],
    )
