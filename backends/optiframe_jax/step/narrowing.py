"""The dtype of the updates of 16-bit parameters.

optax's have the gradients' dtype. Ours stay float32 where a remainder is kept and the caller allows
it, since only then does a step that is larger than its weight land on the float32 run's.
"""

import traceback
from collections.abc import Sequence
from typing import Any

import optax

from optiframe.base.halves import half_of
from optiframe.base.ops import Array
from optiframe.spec import Spec
from optiframe_jax import equinox


def as_needed(spec: Spec, changes: list[Array], grads: Sequence[Array], params: Any) -> list[Array]:
    is_narrow = [half_of(getattr(grad, "dtype", None)) for grad in grads]
    if not any(is_narrow):
        return changes
    # Equinox's `apply_updates` would widen the weights.
    if spec.precision.weights == "nearest" or equinox.has_modules(params) or _is_in_a_condition():
        every = zip(changes, grads, is_narrow, strict=True)
        return [x.astype(grad.dtype) if narrow else x for x, grad, narrow in every]
    return changes


def _is_in_a_condition() -> bool:
    """optax's conditional wrappers pair our result with zeros like the gradients. They tell the
    transformation inside nothing of that, so only the stack does."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return optax.apply_if_finite.__module__ in callers
