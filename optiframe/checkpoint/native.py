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
    """Write the file that `Optimizer.save` writes.

    With optax, `model` is the parameters, flax's variables or an NNX or Equinox model, and `state`
    is the whole optimizer state, that of the transformations around this one included.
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
    """Read a file as `Optimizer.load` does. With optax, return the new `(model, state)`.

    An NNX model changes in place, and so does an `nnx.Optimizer` or its `opt_state`.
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
    """Take over `stock` as `Optimizer.adopt` does. With optax, return the new `(model, state)`."""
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
