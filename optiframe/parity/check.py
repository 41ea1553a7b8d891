"""The entry to the parity check, on the built-in network or on the user's own."""

import math
import os
from collections.abc import Sequence
from typing import Any

from optiframe.backend.observing import Loss
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.errors import require_count
from optiframe.parity import allowances, builtin, own
from optiframe.parity.recording import Recording
from optiframe.parity.report import Report
from optiframe.spec import Spec, SpecLike


class _Unsaid(str):
    """A default argument that can be told from the same word when the caller passes it."""


_FLOAT64 = _Unsaid("float64")


def check_parity(
    spec: SpecLike | None = None,
    *,
    backends: Sequence[str] | None = None,
    steps: int = 100,
    dtype: str = _FLOAT64,
    tolerance: float | None = None,
    networks: Sequence[Any] | None = None,
    loss: Loss | Sequence[Loss | None] | None = None,
    batch: Any = None,
    names: Names | Sequence[Names | None] | None = None,
    flatten: Flatten | Sequence[Flatten | None] | None = None,
    optimizers: Sequence[Any] | None = None,
    horizon: int | None = None,
) -> Report:
    """Check that ports of a network train as the original does, or name the place where they part.

    Each port gets the original's weights. The check then compares the forward pass, the running
    statistics, the gradients and the updates. Afterwards, the networks and optimizers are as they
    were. [Checking a port layer by layer](../parity.md) has the details.

    Without `networks`, the function checks a spec instead. The spec trains a small built-in network
    on each framework, and the results are compared with optiframe's NumPy reference.

    Args:
        spec: The optimizer, as a spec in any form. It trains each network that has no optimizer in
            `optimizers`, and may be None if every network has one.
        backends: The frameworks that train the built-in network, out of `"torch"`, `"keras"` and
            `"jax"`. None means every installed one. It cannot be given together with `networks`.
        steps: The number of training steps. A check against a recording makes no more steps than
            the recording holds.
        dtype: The dtype of the built-in network, `"float64"` or `"float32"`. Your own networks
            always run in their own dtype. If you pass `dtype` with them, they must have it.
        tolerance: The largest relative gap that still counts as agreement. The forward pass gets a
            hundredth of it. None means 1e-8 in float64 and 1e-3 in float32, and more for a spec
            that amplifies rounding. With None, a known mistake such as a wrong epsilon also fails
            however slight its effect is.
        networks: A list of the original and then its ports. Each is a torch module, a Keras model,
            an NNX model, linen's variables or another tree of arrays. The original may also be the
            path of a file that `record` wrote.
        loss: A function `loss(network, *batch)` that returns a scalar tensor or an array, or a list
            with such a function for each network. A recording needs none.
        batch: The loss's arguments after the network, as one array or a tuple. Every step uses this
            batch. A recording brings its own.
        names: Maps the names of layers in the original to those in the port, as in
            `Optimizer.load`. With None, layers are paired in the order in which they are used.
            With several ports, it may be a list with an item for each.
        flatten: Reorders the weights of a layer beside a flattened feature map, as in
            `Optimizer.load`. With several ports, it may be a list with an item for each.
        optimizers: A list with each network's own optimizer, in any form that `compare` takes. None
            in the list stands for `spec`. A recording needs none.
        horizon: The number of steps for which `compare` judges the optimizers. None means their
            whole run. It needs `optimizers` or a recording.

    Returns:
        The `Report` of a check that has passed. Its `names` can be passed to `checkpoint.load`.

    Raises:
        AssertionError: The networks or the frameworks differ. The message is the report as text,
            and the error's attribute `report` is the `Report`.
        ValueError: An argument is missing or invalid, or the networks cannot be checked. For
            example, their dtypes differ, a Keras layer is frozen, or the weights stand still or
            diverge.
        TypeError: The loss does not return an array, or an item of `optimizers` is no optimizer.
        CheckpointError: The networks' parameters cannot be paired, or a recording is damaged or
            does not fit the port.
        FileNotFoundError: The path of a recording leads to no file.
        SpecError: A spec is invalid, or an optimizer for your own networks needs the loss.

    Examples:
        >>> import optiframe, torch
        >>> from torch import nn
        >>> original = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        >>> port = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        >>> def loss(network, x):
        ...     return network(x) ** 2
        >>> try:
        ...     optiframe.check_parity(
        ...         "adam", networks=[original, port], loss=loss, batch=torch.randn(16, 4), steps=2
        ...     )
        ... except AssertionError as error:
        ...     report = error.report
        >>> report.parted_first, report.first_layer, report.causes
        ('forward', 'between 0 and 2', ['activation'])
        >>> report.findings[0].fix
        'Use tanh in the port.'
    """
    __tracebackhide__ = True  # For pytest.
    if networks is None:
        if any(x is not None for x in (loss, batch, names, flatten, optimizers, horizon)):
            raise ValueError(
                "loss, batch, names, flatten, optimizers and horizon go with networks, which is "
                "missing"
            )
        if spec is None:
            raise ValueError("spec: missing; pass one, or networks with their optimizers")
        report = measure(spec, backends, steps, str(dtype), tolerance)
    else:
        if backends is not None:
            raise ValueError("backends: the networks tell them, so give only one of the two")
        _check(steps, dtype, tolerance)
        task = _task(networks, loss, optimizers, batch, names, flatten)
        _check_optimizers(spec, task, horizon)
        wanted = None if dtype is _FLOAT64 else dtype
        report = own.Check(spec, task, steps, wanted, tolerance).report(horizon)
    if not report.passed:
        error = AssertionError(f"the {'networks' if networks else 'backends'} disagree:\n{report}")
        vars(error)["report"] = report
        raise error
    return report


def measure(
    spec: SpecLike, backends: Sequence[str] | None, steps: int, dtype: str, tolerance: float | None
) -> Report:
    spec = Spec(spec)
    _check(steps, dtype, tolerance)
    return builtin.measure(spec, backends, steps, dtype, tolerance)


def _check(steps: int, dtype: str, tolerance: float | None) -> None:
    if dtype not in allowances.TOLERANCES:
        raise ValueError(f"dtype: got {dtype!r}, expected float64 or float32")
    if steps < 1 or not (tolerance is None or 0 <= tolerance < math.inf):
        raise ValueError(f"expected steps >= 1 and a tolerance >= 0, got {steps} and {tolerance}")


def _task(
    networks: Any, loss: Any, optimizers: Any, batch: Any, names: Any, flatten: Any
) -> own.Task:
    count = len(networks) if isinstance(networks, (list, tuple)) else 0
    if count < 2 or len({*map(id, networks)}) < count:
        raise ValueError("networks: expected a list of two or more different networks")
    is_recorded, *others = (isinstance(x, (str, os.PathLike)) for x in networks)
    if any(others):
        raise ValueError("networks: a recording cannot take other weights, so it must come first")
    if loss is None:
        raise ValueError("loss: missing; networks need a function loss(network, *batch)")
    live = networks[1:] if is_recorded else networks
    if optimizers is None:
        optimizers = [None] * len(live)
    if type(optimizers) not in (list, tuple):  # An optax transformation is a named tuple.
        raise ValueError("optimizers: expected a list with one for each network")
    losses = _of_live(loss, len(live), is_recorded, "loss")
    if not all(map(callable, losses)):
        raise ValueError("loss: expected a function loss(network, *batch) for each network")
    return own.Task(
        Recording.read(networks[0]) if is_recorded else None,
        live,
        losses,
        _of_live(optimizers, len(live), is_recorded, "optimizers"),
        batch,
        _each(names, count - 1, "names", "network after the first"),
        _each(flatten, count - 1, "flatten", "network after the first"),
    )


def _check_optimizers(spec: SpecLike | None, task: own.Task, horizon: int | None) -> None:
    lacking = [x is None for x in task.optimizers]
    if spec is None and any(lacking):
        raise ValueError("spec: missing; pass one, or each network's own optimizer in optimizers")
    if horizon is None:
        return
    require_count("horizon", horizon)
    if all(lacking) and task.recording is None:
        raise ValueError("horizon: it goes with optimizers or a recording. Pass steps for a spec.")


def _of_live(given: Any, count: int, is_recorded: bool, key: str) -> Sequence[Any]:
    """An item for each live network. A list may leave the recording out, or have None for it."""
    if is_recorded and isinstance(given, (list, tuple)) and len(given) == count + 1:
        if given[0] is not None:
            raise ValueError(f"{key}: the recording has its own, so pass None in its place")
        return given[1:]
    return _each(given, count, key, "network")


def _each(given: Any, count: int, key: str, whose: str) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{key}: got a list of {len(given)}, expected one for each {whose}")
    return given
