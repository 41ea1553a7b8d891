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
    """Find optiframe's optimizer inside the wrappers that a training library has put around it.

    Use it to reach `metrics`, `hyperparams`, `reset` or `averaged()`. It knows the wrappers of
    accelerate, Lightning, d3rlpy, tianshou and TensorFlow Addons. It also knows torch's
    `ZeroRedundancyOptimizer`, Keras's `LossScaleOptimizer`, and flax's `TrainState` and
    `nnx.Optimizer`. It cannot look inside an `optax.chain`.

    Args:
        host_optimizer: The optimizer as the library holds it, such as `trainer.optimizer`. It may
            be inside several wrappers, or none.

    Returns:
        optiframe's torch optimizer, Keras optimizer or optax transformation. An optiframe
        optimizer that is not wrapped is returned as it is.

    Raises:
        TypeError: There is no optiframe optimizer inside.

    Examples:
        >>> import keras, optiframe
        >>> optimizer = optiframe.to_keras("adam")
        >>> optiframe.unwrap(keras.optimizers.LossScaleOptimizer(optimizer)) is optimizer
        True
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
    """Record what one step does to each parameter.

    Use it in a `with` statement around the step, and read the rows after the block has ended. On
    optax, call `tx.watch` instead. [Watching a run](../watching.md) has the details.

    The block holds a copy of the weights. If it contains several steps, `update_norm` measures
    their total change, and `lr`, `weight_decay` and `grad_norm` are those of the last step. Inside
    the block, a compiled Keras step runs eagerly, so that its gradients can be seen.

    Args:
        optimizer: The result of `to_torch` or `to_keras`, or an `optiframe.Optimizer`. It may be
            inside any wrapper that `unwrap` knows.

    Returns:
        A context manager that gives `Rows`, with one `Row` for each parameter. The rows print as a
        table, and `rows.scalars()` turns them into a dict for a logger.

    Raises:
        TypeError: `optimizer` is an optax transformation, or holds no optiframe optimizer.
        RuntimeError: The block is entered while the averaged weights are in the model, or inside a
            compiled function. Put the block around the call of that function instead.

    Examples:
        >>> import optiframe, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = optiframe.to_torch({"name": "sgd", "lr": 0.5}, model)
        >>> model(torch.ones(4)).sum().backward()
        >>> with optiframe.watch(optimizer) as rows:
        ...     optimizer.step()
        >>> rows["weight"].grad_norm, round(rows["weight"].update_norm, 3)
        (2.0, 1.0)
    """
    ours = unwrap(optimizer)
    if isinstance(ours, Optimizer):
        return watching.watched(ours.driver.storage)
    if not hasattr(ours, "storage"):
        raise TypeError(
            "optax holds no state to watch: call tx.watch(grads, updates, state, params)"
        )
    return watching.watched(ours.storage)
