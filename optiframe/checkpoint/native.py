"""The portable file, and adoption, for what `to_torch`, `to_keras` and `to_optax` return."""

import contextlib
from collections.abc import Iterator
from typing import Any

from optiframe import backend as backends
from optiframe.backend import Attached, Backend
from optiframe.checkpoint import adoption, file
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.checkpoint.state import export_state, import_state
from optiframe.state import life


def save(
    path: file.PathLike, optimizer: Any, model: Any, *, state: Any = None, params: bool = False
) -> None:
    """Write an optimizer's whole state to one safetensors file, which loads on any framework.

    The file is the same as the one that `Optimizer.save` writes. If the write fails, a file that
    was already at `path` stays whole. In a sharded torch run, every rank must call `save`.

    Args:
        path: The file to write. Its folder must exist.
        optimizer: What `to_torch`, `to_keras` or `to_optax` returned.
        model: The model that the optimizer trains. With optax, this is the tree of parameters,
            all of flax's variables, or an NNX or Equinox model.
        state: With optax, the whole optimizer state, including that of any transformations around
            optiframe's. A `TrainState` or an `nnx.Optimizer` works too. Leave it out on torch and
            Keras.
        params: Whether to save the model too: its parameters, frozen or not, its running
            statistics and its other buffers.

    Raises:
        CheckpointError: `params` is true, and the model has state that is not a plain array, as a
            torch module with `get_extra_state` does. Or the optimizer is one rank's part of a
            `ZeroRedundancyOptimizer`. Or its rule depends on the layout of the parameters, and it
            was built without the model.
        OSError: The file cannot be written.
        RuntimeError: The averaged weights are swapped in, as they are inside `averaged()`.
        TypeError: `optimizer` is not optiframe's optimizer for the model's framework. Or `state`
            is missing with optax, or is given on another framework.
        ValueError: The optimizer or `state` does not belong to `model`.

    Examples:
        >>> import optiframe, os, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = optiframe.to_torch("adam", model)
        >>> optiframe.checkpoint.save("run.safetensors", optimizer, model, params=True)
        >>> os.listdir()
        ['run.safetensors']
    """
    with _attached(optimizer, model, state) as (backend, attached):
        saved = export_state(attached.driver, backend.name, params, attached.infos)
    file.write(path, "optimizer", saved, {})


def load(
    path: file.PathLike,
    optimizer: Any,
    model: Any,
    *,
    state: Any = None,
    names: Names | None = None,
    flatten: Flatten | None = None,
) -> Any:
    """Continue a run from a file that `save` or `Optimizer.save` wrote on any framework.

    The optimizer gets the saved state. If the file was saved with `params=True`, the model gets the
    saved weights too. Where the optimizer's spec differs from the saved one, the optimizer's spec
    wins and a warning lists the changes; see [Resuming a run](../resuming.md).

    Args:
        path: The file to read.
        optimizer: What `to_torch`, `to_keras` or `to_optax` returned.
        model: The model that the optimizer trains. With optax, this is the tree of parameters,
            all of flax's variables, or an NNX or Equinox model.
        state: With optax, a state to load into, such as `tx.init(params)`, a `TrainState` or an
            `nnx.Optimizer`. Leave it out on torch and Keras.
        names: How to pair saved parameters with the model's. None pairs them
            [automatically](../checkpoints.md#how-parameters-are-matched) and refuses to guess.
            `"in_order"` accepts every guess. A dict maps the saved name of a parameter, buffer,
            layer or block to its name in `model`. For a parameter, the value may also be
            `(name, axes)`, with the axes that `numpy.transpose` needs to turn the saved array.
        flatten: How to reorder the layers that take or produce a
            [flattened feature map](../checkpoints.md#flattened-feature-maps). A dict maps a
            layer's name in `model` to `(shape, axes)`: the map's shape in the saved model, and the
            axes that `numpy.transpose` needs to turn it into this model's. None reorders nothing.

    Returns:
        With optax, the new `(model, state)`. An NNX model also changes in place, together with its
            `nnx.Optimizer` or that optimizer's `opt_state`. On torch and Keras the result is None,
            since the optimizer and the model change in place.

    Raises:
        CheckpointError: The file is damaged, has a newer format, or does not fit the model or the
            spec. Or the pairing of layers is a guess, or a layer needs `flatten`. Nothing has
            changed then.
        OSError: The file cannot be opened.
        RuntimeError: The averaged weights are swapped in, as they are inside `averaged()`.
        TypeError: `optimizer` is not optiframe's optimizer for the model's framework, or `names`
            has none of the forms above. Or `state` is missing with optax, or is given on another
            framework.
        ValueError: The optimizer or `state` does not belong to `model`.

    Examples:
        >>> import optiframe, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = optiframe.to_torch("adam", model)
        >>> model(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> optiframe.checkpoint.save("run.safetensors", optimizer, model, params=True)
        >>> new_model = torch.nn.Linear(2, 1)
        >>> new_optimizer = optiframe.to_torch("adam", new_model)
        >>> optiframe.checkpoint.load("run.safetensors", new_optimizer, new_model)
        >>> new_optimizer.metrics["step"], torch.equal(new_model.weight, model.weight)
        (1, True)
    """
    with (
        file.opened(path, "optimizer") as saved,
        _attached(optimizer, model, state) as (backend, attached),
    ):
        import_state(attached.driver, backend.name, saved, names, flatten, attached.infos)
    return attached.result()


def adopt(
    stock: Any, optimizer: Any, model: Any, *, state: Any = None, step: int | None = None
) -> Any:
    """Take over the state of a stock torch, Keras or optax optimizer in the middle of a run.

    `optimizer` gets the stock optimizer's arrays, such as Adam's moments, and its count of updates.
    The settings come from `optimizer`'s own spec. Lookahead or a moving average that only the spec
    has starts from the current weights.
    [Checkpoints](../checkpoints.md#adopting-a-stock-optimizer) lists what can be adopted.

    Args:
        stock: The stock optimizer, which must train `model` or an exact copy of it. With optax,
            pass its state, a `TrainState` or an `nnx.Optimizer`. For `optax.lookahead`, pass
            `(state, lookahead_params)`.
        optimizer: What `to_torch`, `to_keras` or `to_optax` returned, on the same framework.
        model: The model that `optimizer` trains. With optax, this is the tree of parameters, all
            of flax's variables, or an NNX or Equinox model.
        state: With optax, a state of `optimizer` to fill, such as `tx.init(params)`. Leave it out
            on torch and Keras.
        step: The number of updates in the run so far. None reads it from `stock`. You need to give
            it if the spec depends on the count, as a schedule does, and `stock` keeps no count or
            has different counts for its parameters.

    Returns:
        With optax, the new `(model, state)`. On torch and Keras the result is None, since
            `optimizer` changes in place.

    Raises:
        CheckpointError: `stock` is of a kind that cannot be adopted, or its state does not fit the
            model or the spec. Or `step` is needed. Or the spec has a schedule over a unit such as
            epochs, and you have not called `advance` with the number so far.
        RuntimeError: The averaged weights are swapped in, as they are inside `averaged()`.
        TypeError: `optimizer` is not optiframe's optimizer for the model's framework. Or `state`
            is missing with optax, or is given on another framework.
        ValueError: `step` is negative or not a whole number, or the optimizer or `state` does not
            belong to `model`.

    Examples:
        >>> import optiframe, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> stock = torch.optim.AdamW(model.parameters(), lr=0.01)
        >>> model(torch.ones(2)).backward()
        >>> stock.step()
        >>> optimizer = optiframe.to_torch(optiframe.from_native(stock), model)
        >>> optiframe.checkpoint.adopt(stock, optimizer, model)
        >>> optimizer.metrics["step"]
        1
    """
    with _attached(optimizer, model, state) as (backend, attached):
        adoption.adopt(attached.driver.storage, backend.read_stock(stock, attached.driver), step)
    return attached.result()


@contextlib.contextmanager
def _attached(optimizer: Any, model: Any, state: Any) -> Iterator[tuple[Backend, Attached]]:
    backend = backends.detect(model)
    attached = backend.attach(optimizer, model, state)
    with attached.driver.training():
        life.require_training_weights(attached.driver.storage, "checkpoints")
        yield backend, attached
