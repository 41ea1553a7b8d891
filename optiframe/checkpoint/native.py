"""The portable file, and adoption, for what `to_torch`, `to_keras` and `to_optax` return."""

import copy
from typing import Any

from optiframe import backend as backends
from optiframe.backend import Attached, Backend
from optiframe.chain import Plan, life
from optiframe.checkpoint import adoption, file
from optiframe.checkpoint.names import Names
from optiframe.checkpoint.state import export_state, import_state
from optiframe.errors import CheckpointError


def save(
    path: file.PathLike, optimizer: Any, model: Any, *, state: Any = None, params: bool = False
) -> None:
    """Write the file that `Optimizer.save` writes.

    With optax, `model` is the parameters or an NNX model, and `state` the optimizer's state.
    """
    backend, attached = _attach(optimizer, model, state)
    saved = export_state(attached.driver.storage, backend.name, params, _described(attached))
    file.write(path, "optimizer", saved, {})


def load(
    path: file.PathLike,
    optimizer: Any,
    model: Any,
    *,
    state: Any = None,
    names: Names | None = None,
) -> Any:
    """Read a file as `Optimizer.load` does. With optax, return the new `(model, state)`."""
    saved = file.read(path, "optimizer")[0]
    backend, attached = _attach(optimizer, model, state)
    import_state(attached.driver.storage, backend.name, saved, names, _described(attached))
    return attached.result()


def adopt(
    stock: Any, optimizer: Any, model: Any, *, state: Any = None, step: int | None = None
) -> Any:
    """Take over `stock` as `Optimizer.adopt` does. With optax, return the new `(model, state)`."""
    backend, attached = _attach(optimizer, model, state)
    adoption.adopt(attached.driver.storage, backend.read_stock(stock, attached.driver), step)
    return attached.result()


def _attach(optimizer: Any, model: Any, state: Any) -> tuple[Backend, Attached]:
    backend = backends.detect(model)
    attached = backend.attach(optimizer, model, state)
    life.require_training_weights(attached.driver.storage, "checkpoints")
    return backend, attached


def _described(attached: Attached) -> Plan:
    plan = copy.copy(attached.driver.plan)
    for used, true, cohort in zip(plan.infos, attached.infos, plan.cohort_of, strict=True):
        if cohort and cohort.rule.canonical and used.axes != true.axes:
            raise CheckpointError(
                f"{cohort.rule.name} depends on the layout of {true.name}, which this optimizer "
                "was not told. Build it from the model."
            )
    plan.infos = list(attached.infos)
    return plan
