"""`unwrap` and `watch`, which take an optimizer in whatever form a host holds it."""

import contextlib
from typing import Any

from optiframe.optimizer import Optimizer
from optiframe.spec import Spec
from optiframe.state import watching

_INNER = ("inner_optimizer", "_optimizer", "optimizer", "optim", "_optim", "base_optimizer", "tx")
"""The attributes under which wrappers keep the optimizer: Keras's loss scale; Lightning's and
Addons'; accelerate's; d3rlpy's and ZeroRedundancyOptimizer's; tianshou's; SAM's; and flax's."""
_DEPTH = 16


def innermost(optimizer: Any) -> Any:
    """What is left inside all wrappers. Lightning's poses as its optimizer, so no type is asked."""
    for _ in range(_DEPTH):
        held = (getattr(optimizer, name, None) for name in _INNER)
        if (inner := next((x for x in held if x is not None), None)) is None:
            break
        optimizer = inner
    return optimizer


def unwrap(host_optimizer: Any) -> Any:
    """The optiframe optimizer inside a host's wrappers. One that is not wrapped is returned.

    It knows accelerate's and Lightning's wrappers, torch's `ZeroRedundancyOptimizer`, d3rlpy's and
    tianshou's, Keras's `LossScaleOptimizer`, Addons' wrappers, and flax's `TrainState` and
    `nnx.Optimizer`. It raises `TypeError` if it finds none of ours.
    """
    found = innermost(host_optimizer)
    if not isinstance(getattr(found, "spec", None), Spec):
        kinds = dict.fromkeys(type(x).__name__ for x in (host_optimizer, found))
        raise TypeError(
            f"there is no optiframe optimizer in this {', which holds a '.join(kinds)}. Make one "
            "with to_torch, to_keras or to_optax. optax.chain hides its parts, so name ours first."
        )
    return found


def watch(optimizer: Any) -> contextlib.AbstractContextManager[watching.Rows]:
    """A context around one step. When it ends, its rows tell what happened to each parameter.

    `optimizer` is anything that `unwrap` takes. On optax, call `tx.watch` instead. Each row has
    `name`, `lr`, `weight_decay`, `count`, `grad_norm`, `weight_norm` and `update_norm`. The rows
    print as a table, and `rows.scalars()` gives them to a logger.

    The block holds one copy of the weights. If it has several steps, `update_norm` is of their
    whole change, and the rate, the decay and the gradient are the last one's. Inside it, a compiled
    Keras step runs eagerly, so that its gradients can be seen.
    """
    ours = unwrap(optimizer)
    if isinstance(ours, Optimizer):
        return watching.watched(ours.driver.storage)
    if not hasattr(ours, "storage"):
        raise TypeError(
            "optax holds no state to watch: call tx.watch(grads, updates, state, params)"
        )
    return watching.watched(ours.storage)
