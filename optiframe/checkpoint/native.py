"""The portable file, and adoption, for what `to_torch`, `to_keras` and `to_optax` return."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from optiframe import backends
from optiframe.chain import Plan
from optiframe.checkpoint import adoption, file
from optiframe.checkpoint.names import Names
from optiframe.checkpoint.state import export_state, import_state
from optiframe.driver import Driver
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo


class Attached(NamedTuple):
    """A driver around an existing optimizer. Each backend's `adopt.attach` makes one."""

    driver: Driver
    infos: Sequence[ParamInfo]
    """As the model describes them; the optimizer may have been given bare parameters."""
    result: Callable[[], Any] = lambda: None
    """What the caller gets back where nothing changes in place."""


def save(
    path: file.PathLike, optimizer: Any, model: Any, *, state: Any = None, params: bool = False
) -> None:
    """Write the file that `Optimizer.save` writes.

    With optax, `model` is the parameters or an NNX model, and `state` the optimizer's state.
    """
    backend, attached = _attach(optimizer, model, state)
    saved = export_state(attached.driver, backend, params, _described(attached))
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
    import_state(attached.driver, backend, saved, names, _described(attached))
    return attached.result()


def adopt(
    stock: Any, optimizer: Any, model: Any, *, state: Any = None, step: int | None = None
) -> Any:
    """Take over `stock` as `Optimizer.adopt` does. With optax, return the new `(model, state)`."""
    backend, attached = _attach(optimizer, model, state)
    read = backends.load(backend).part("adopt").read_stock
    adoption.adopt(attached.driver, read(stock, attached.driver), step)
    return attached.result()


def _attach(optimizer: Any, model: Any, state: Any) -> tuple[str, Attached]:
    backend, module = backends.detect(model)
    if backend == "numpy":
        raise TypeError("pass the model, or the framework's own arrays, that the optimizer trains")
    if state is not None and backend != "jax":
        raise TypeError(f"state= is for optax; a {backend} optimizer holds its own state")
    return backend, module.part("adopt").attach(optimizer, model, state)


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
