"""One side of a parity check in a file, so that it can stay in the environment that it needs.

The file is a `checkpoint.file` of the kind "recording". It holds data only:

- `format`, `backend`, `dtype`, the `batch`, and the names of the `untrained` parameters;
- `state`: the network at the start, as `Optimizer.state_dict(params=True)` gives it;
- `constrained`, if any parameter has a constraint: their `updates.constraint_effects`;
- `optimizer`: its `title`, the `rounding` of its weights, and its `spec` if that tells all of it.
  If the rate is a function, `rates` has its value at each of the first updates;
- `steps`: for each the `weights`, `loss`, `gradient` and `change`, and the layers' `calls`. A
  vector has the parameters in the order of `state`, each as its framework stores it.
"""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend.comparing import Running
from optiframe.backend.observing import Call, Layer, Loss, Value
from optiframe.base import trees, versions
from optiframe.base.traced import holds
from optiframe.checkpoint import file, fitting
from optiframe.compare.horizon import valid_value
from optiframe.compare.verdict import compare
from optiframe.compare.views import View
from optiframe.dialects import outgoing
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError, require_count
from optiframe.parity import updates
from optiframe.parity.network import Evaluation, Network, common_dtype, read_batch
from optiframe.parity.updates import Original, Step, Update
from optiframe.schedules import Function, Schedule
from optiframe.spec import Spec

FORMAT = 1
KIND = "recording"
_WATCHED = 3
"""The layers' values take most of the room, so they are recorded for only this many steps."""
_RATES = 10_000
"""A rate that is a function is recorded for this many updates."""
_CONFIRMING = 50
"""A spec is kept if it agrees with the optimizer for this many steps."""


def record(
    path: file.PathLike,
    network: Any,
    *,
    loss: Loss,
    batch: Any = None,
    optimizer: Any,
    steps: int = 3,
) -> None:
    """Write a network's first training steps to a file, for `check_parity` to check a port against.

    Use this when the original and the port cannot run in the same Python environment. In
    `check_parity`, the file's path then takes the place of the first network.

    The file holds the weights, the batch, the gradients, the updates and the layers' values, and no
    code. If the optimizer can be read as a spec, the file holds that spec too, and a check can then
    go beyond the recorded steps. Otherwise `record` warns. Afterwards, the network and the
    optimizer are as they were. [Recording one side](../parity.md#recording-one-side) has more.

    Args:
        path: The safetensors file to write.
        network: A torch module, a Keras 3 or Keras 2 model, an NNX model, linen's variables or
            another tree of arrays. Its parameters must be in float32 or in float64.
        loss: A function `loss(network, *batch)` that returns a scalar tensor or an array.
        batch: The loss's arguments after the network, as one array or a tuple. An argument may be
            an array, a number, a string, or a dict or list of those. None means no arguments.
        optimizer: A spec, or your own optimizer in any form that `compare` takes.
        steps: The number of training steps to record. Every step uses the same batch.

    Raises:
        ValueError: The network cannot be checked, for example because it has 16-bit weights or a
            frozen Keras layer. Or the training diverged, or `steps` is less than 1.
        TypeError: The batch holds something that a file cannot store, the loss does not return an
            array, or `optimizer` is no optimizer.
        SpecError: The spec is invalid, or the optimizer needs the loss.
        OSError: The file cannot be written.

    Examples:
        >>> import optiframe, torch
        >>> def loss(network, x):
        ...     return network(x) ** 2
        >>> original, x = torch.nn.Linear(4, 2), torch.randn(16, 4)
        >>> optiframe.record("original.safetensors", original, loss=loss, batch=x, optimizer="adam")

        Later, in the port's environment:

        >>> networks = ["original.safetensors", torch.nn.Linear(4, 2)]
        >>> optiframe.check_parity("adam", networks=networks, loss=loss).passed
        True
    """
    require_count("steps", steps)
    live = Network(network, loss)
    dtype = common_dtype(live.dtypes, None)
    arguments = _storable(read_batch(batch, dtype))
    view = updates.view_for_optimizer(live)
    with live.borrowed(), updates.on_stand_ins(optimizer, view, live.weights()) as updater:
        run = updates.original_run(live, updater, arguments, steps)
        made = [_step_data(step, at < _WATCHED) for at, step in enumerate(run.steps)]
        constrained = updates.constraint_effects(live)
    running = updater.running
    reading = _reading(running, optimizer, live.model)
    header = {
        "format": FORMAT,
        "backend": live.backend,
        "dtype": dtype,
        "batch": arguments,
        "untrained": [x.name for x in live.view.infos if x.name in live.view.untrained],
        "state": live.state,
        "optimizer": {"title": running.title, "rounding": running.rounding, **reading},
        "steps": made,
    }
    if constrained is not None:
        header["constrained"] = constrained
    file.write(path, KIND, header, {})
    if live.obstacle:
        warnings.warn(f"the recording has no layers. {live.complaint}", OptiframeWarning, 2)
    if not reading:
        warnings.warn(
            f"{running.title} cannot be read as a spec, so a check against this recording covers "
            f"only its first {steps} updates. For more, record more steps.",
            OptiframeWarning,
            stacklevel=2,
        )


def _storable(batch: Sequence[Any]) -> Sequence[Any]:
    for name, leaf in trees.flatten(batch).items():
        is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiub"
        if not (is_array or isinstance(leaf, str | int | float | None)):
            kind = f"an array of {leaf.dtype}" if hasattr(leaf, "dtype") else type(leaf).__name__
            raise TypeError(
                f"batch: {name} is {kind}, and a recording holds only arrays of numbers, numbers "
                "and strings, in dicts, lists and tuples"
            )
    return batch


def _step_data(step: Step, with_layers: bool) -> dict[str, Any]:
    seen = step.watched() if with_layers else step.evaluation
    calls = [call._asdict() | {"layer": call.layer._asdict()} for call in seen.calls]
    arrays = {"weights": seen.weights, "loss": seen.loss, "gradient": seen.gradient}
    return arrays | {"change": step.update.change, "calls": calls}


def _reading(running: Running, optimizer: Any, model: Any) -> dict[str, Any]:
    """The fields from which `_spec` makes a spec that runs as the optimizer does, or {}."""
    if running.reading is None or not running.is_whole:
        return {}
    spec, fields = running.reading, dict[str, Any]()
    try:
        if isinstance(rate := spec.lr, Schedule) and holds(rate, Function):
            rates = (valid_value(rate, count) for count in range(_RATES))
            fields["rates"] = np.array([*itertools.takewhile(lambda x: x is not None, rates)])
            spec = outgoing.changed(spec, lr=1.0)
        fields["spec"] = spec.to_dict()
        steps = min(_CONFIRMING, len(fields.get("rates", range(_CONFIRMING))))
        is_right = compare(_spec(fields), optimizer, model, quiet=True, horizon=steps).passed
    except (SpecError, ValueError):  # Another setting is a function, or the weights stand still.
        return {}
    return fields if is_right else {}


def _spec(fields: Mapping[str, Any]) -> Spec:
    if "rates" not in fields:
        return Spec(dict(fields["spec"]))
    rates = fields["rates"].tolist()
    return Spec({**fields["spec"], "lr": lambda count: rates[min(int(count), len(rates) - 1)]})


@dataclasses.dataclass(frozen=True)
class Recording:
    path: str
    backend: str
    dtype: str
    batch: Sequence[Any]
    view: View
    state: Mapping[str, Any]
    steps: Sequence[Step]
    title: str
    """The optimizer's title."""
    spec: Spec | None
    reach: int | None
    """The number of updates for which `spec` is right, if that is not all."""
    constrained: np.ndarray | None

    @classmethod
    def read(cls, path: file.PathLike) -> "Recording":
        header, where = file.read(path, KIND)[0], os.fspath(path)
        versions.readable(header.get("format"), FORMAT, where)
        try:
            return cls._of_header(where, header)
        except SpecError as error:
            raise CheckpointError(
                f"{where} has a spec that cannot be read here: {error}"
            ) from error
        except CheckpointError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise file.DamagedError(f"{where} is not a whole recording ({error!r})") from error

    @classmethod
    def _of_header(cls, where: str, header: Mapping[str, Any]) -> "Recording":
        entries = header["state"]["params"]
        infos = [fitting.info_of(name, entry) for name, entry in entries.items()]
        view = View(infos, header["backend"], untrained=set(header["untrained"]))
        batch, optimizer = tuple(trees.mapped(lambda x: x, header["batch"])), header["optimizer"]
        steps = [_step(x, view, batch, optimizer["rounding"]) for x in header["steps"]]
        if not steps:
            raise ValueError("it has no steps")
        return cls(
            where,
            header["backend"],
            header["dtype"],
            batch,
            view,
            header["state"],
            steps,
            optimizer["title"],
            _spec(optimizer) if "spec" in optimizer else None,
            len(optimizer["rates"]) if "rates" in optimizer else None,
            header.get("constrained"),
        )

    def original(self, steps: int) -> Original:
        return Original(self.view, self.state, iter(self.steps[:steps]))

    def checked_batch(self, given: Any) -> Sequence[Any]:
        """The recorded batch, or an equal one that is given, whose containers a file would lose."""
        if given is None:
            return self.batch
        batch = read_batch(given, self.dtype)
        ours, theirs = trees.flatten(batch), trees.flatten(self.batch)
        is_same = (np.array_equal(ours[x], theirs[x]) for x in ours)
        if ours.keys() != theirs.keys() or not all(is_same):
            raise ValueError(
                f"batch: {self.path} was recorded on another one. Leave batch out, and the port's "
                "loss gets the recorded one."
            )
        return batch


def _step(data: Mapping[str, Any], view: View, batch: Sequence[Any], rounding: float) -> Step:
    weights, gradient, change = (data[key] for key in ("weights", "gradient", "change"))
    if {weights.shape, gradient.shape, change.shape} != {(sum(view.sizes),)}:
        raise ValueError("a step's vectors do not have the size of its parameters")
    calls = [
        Call(
            Layer(**x["layer"]),
            [Value(*value) for value in x["inputs"]],
            [Value(*value) for value in x["outputs"]],
            x["before"],
            x["after"],
            x["inner"],
        )
        for x in data["calls"]
    ]
    seen = Evaluation(view, weights, batch, data["loss"], gradient, calls)
    after = (weights + change).astype(weights.dtype)
    return Step(seen, lambda: seen, Update(after, change, rounding))
