"""What an optax state of an earlier format gains when it is unpickled.

`update` could not add the arrays later, since `scan` and `cond` insist on one structure.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.base.ops import Array
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SAMPLE, SAMPLE_LENGTH, Counters
from optiframe.rules import Slots
from optiframe_jax.state.layout import SKIPS, ParamStates

_SAMPLED_SLOTS = ("slow", "z", "ax", "p0", "linear", "reward", REMAINDER)
"""A pickle has no spec. These slots of formats 1 to 3 show that a parameter now keeps a sample."""


def to_format_4(counters: Any, slots: Any) -> tuple[Any, Any]:
    """Any other fields come back as they are, such as the placeholders that JAX maps over."""
    if isinstance(slots, ParamStates):
        tallies = slots.tallies
        if type(tallies) is dict and SKIPS not in tallies and _is_array(tallies.get("as_of")):
            samples = _samples(slots.by_name(), counters)
            others = {name: held | samples.get(name, {}) for name, held in slots.others.items()}
            tallies = tallies | {SKIPS: jnp.zeros_like(tallies["as_of"])}
            return counters, ParamStates(slots.trees, others, tallies)
    is_format_1 = type(slots) is dict and type(counters) is dict and IN_A_ROW not in counters
    if is_format_1 and _is_array(counters.get("step")):
        samples = _samples(slots, counters)
        slots = {name: held | samples.get(name, {}) for name, held in slots.items()}
        return counters | {IN_A_ROW: jnp.zeros_like(counters["step"])}, slots
    return counters, slots


def _is_array(x: Any) -> bool:
    return isinstance(x, (jax.Array, np.ndarray))


def _samples(slots: Mapping[str, Slots], counters: Counters) -> dict[str, dict[str, Array]]:
    shape, samples = (*np.shape(counters["step"]), SAMPLE_LENGTH), {}
    for name, held in slots.items():
        like = next((held[slot] for slot in _SAMPLED_SLOTS if slot in held), None)
        if like is not None and like.size and SAMPLE not in held:
            samples[name] = {SAMPLE: jnp.zeros(shape, jnp.promote_types(like.dtype, jnp.float32))}
    return samples
