"""A model's whole state as plain data and NumPy arrays."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.approximators import weights
from optiframe.approximators.training import Streams
from optiframe.base import versions
from optiframe.checkpoint import state
from optiframe.checkpoint.names import Param, Side, match
from optiframe.checkpoint.state import from_canonical
from optiframe.errors import CheckpointError
from optiframe.networks.adapter import Example
from optiframe.networks.runner import Runner

FORMAT = 1


def export(runner: Runner, backend: str) -> dict[str, Any]:
    """The weights, the buffers and the optimizer."""
    runner.require_training_weights("saving")
    params = {
        info.name: {"role": info.role, "bare": info.bare, "value": value}
        for info, value in zip(runner.parts.infos, weights.canonical(runner), strict=True)
    }
    buffers = dict(zip(runner.parts.buffers, map(runner.read, runner.buffers), strict=True))
    return {
        "format": FORMAT,
        "backend": backend,
        "members": runner.members,
        "params": params,
        "buffers": buffers,
        "optimizer": runner.optimizer.state_dict(),
    }


def of_member(saved: Mapping[str, Any], idx: int) -> dict[str, Any]:
    """From a saved ensemble, one member as a saved single network."""
    return {
        **saved,
        "members": None,
        "params": {name: x | {"value": x["value"][idx]} for name, x in saved["params"].items()},
        "buffers": {name: value[idx, ...] for name, value in saved["buffers"].items()},
        "optimizer": state.of_member(saved["optimizer"], idx),
        "random": [saved["random"][idx]],
        "loss_fit": saved["loss_fit"][[idx]],
    }


def check_header(saved: Mapping[str, Any], members: int | None) -> None:
    versions.readable(saved["format"], FORMAT, "the saved model")
    if saved["members"] != members:
        theirs, ours = (
            f"an ensemble of {n}" if n else "a single network" for n in (saved["members"], members)
        )
        raise CheckpointError(f"the file holds {theirs}, but this is {ours}")


def restore(
    runner: Runner, backend: str, saved: Mapping[str, Any], names: Mapping[str, str] | None
) -> None:
    """Everything is checked before anything changes."""
    lead = int(runner.members is not None)
    infos = runner.parts.infos
    theirs = {
        name: Param(entry["role"], entry["value"].shape[lead:], entry["bare"])
        for name, entry in saved["params"].items()
    }
    ours = {info.name: Param(info.role, info.canonical_shape, info.bare) for info in infos}
    pairs = match(Side(theirs, saved["backend"]), Side(ours, backend), names)
    sources = {here: there for there, here in pairs.items()}
    values = []
    for info in infos:
        value = saved["params"][sources[info.name]]["value"]
        _check_shape(info.name, value.shape[lead:], info.canonical_shape)
        values.append(from_canonical(info, value, runner.members))
    values += _buffers(runner, saved["buffers"], pairs)
    trained = {name: pairs[name] for name in saved["optimizer"]["params"]}
    runner.optimizer.load_state_dict(saved["optimizer"], names=trained)
    weights.write(runner, values, np.ones(1, bool))


def _buffers(
    runner: Runner, saved: Mapping[str, np.ndarray], pairs: Mapping[str, str]
) -> list[np.ndarray]:
    """A buffer goes where its layer's parameters went; one without such a layer, by position."""
    ours = list(runner.parts.buffers)
    if len(saved) != len(ours):
        raise CheckpointError(f"the saved buffers are {list(saved)}, but this network has {ours}")
    layers = {_layer(there): _layer(here) for there, here in pairs.items()}
    waiting: dict[str | None, list[np.ndarray]] = {}
    for name, value in saved.items():
        waiting.setdefault(layers.get(_layer(name)), []).append(value)
    values = []
    for name, variable in zip(ours, runner.buffers, strict=True):
        queue = waiting.get(_layer(name) if _layer(name) in layers.values() else None)
        if not queue:
            raise CheckpointError(f"none of the saved buffers {list(saved)} stands for {name}")
        values.append(queue.pop(0))
        _check_shape(name, values[-1].shape, tuple(variable.shape))
    return values


def _layer(name: str) -> str:
    return re.sub(r"[^./]*$", "", name)


def _check_shape(name: str, saved: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if saved != expected:
        raise CheckpointError(f"{name} was saved with shape {saved}, but here it has {expected}")


def export_streams(streams: Streams) -> list[dict[str, Any]]:
    pairs = zip(streams.seeds, streams.generators, strict=True)
    return [{"seed": seed, "state": generator.bit_generator.state} for seed, generator in pairs]


def import_streams(saved: list[dict[str, Any]]) -> Streams:
    streams = Streams([entry["seed"] for entry in saved])
    for generator, entry in zip(streams.generators, saved, strict=True):
        generator.bit_generator.state = entry["state"]
    return streams


def export_example(example: Example | None) -> list[dict[str, Any]] | None:
    """Its shapes and dtypes are enough to build a network; a user's data stay out of the file."""
    if example is None:
        return None
    return [{"shape": list(x.shape), "dtype": x.dtype.name} for x in example]


def import_example(saved: list[dict[str, Any]] | None) -> Example | None:
    return None if saved is None else tuple(np.zeros(x["shape"], x["dtype"]) for x in saved)
