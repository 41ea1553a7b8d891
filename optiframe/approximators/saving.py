"""A model's whole state as plain data and NumPy arrays."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from optiframe.approximators import nesting, weights
from optiframe.approximators.training import Streams
from optiframe.base import interrupts, versions
from optiframe.base.ops import NUMPY
from optiframe.checkpoint import state, untrained
from optiframe.checkpoint.fitting import Fitting, form, same_shape
from optiframe.checkpoint.flattening import Alike, Flatten
from optiframe.checkpoint.names import Confirmed, NameMap, Names, is_under, read_names
from optiframe.errors import CheckpointError
from optiframe.networks.adapter import Example
from optiframe.networks.runner import Runner
from optiframe.params import ParamInfo
from optiframe.upgrade import models
from optiframe.upgrade import state as earlier

FORMAT = 1


def export(runner: Runner, backend: str) -> dict[str, Any]:
    """Export the weights, the buffers and the optimizer's state."""
    runner.require_training_weights("saving")
    optimizer, lead = runner.optimizer.state_dict(), runner.optimizer.driver.storage.lead
    params = {
        info.name: form(info) | {"value": info.to_canonical(NUMPY, runner.read(x), lead)}
        for info, x in zip(_described(runner, optimizer), runner.params, strict=True)
    }
    buffers = dict(zip(runner.parts.buffers, map(runner.read, runner.buffers), strict=True))
    return {
        "format": FORMAT,
        "backend": backend,
        "members": runner.members,
        "params": params,
        "buffers": buffers,
        "optimizer": optimizer,
    }


def _described(runner: Runner, optimizer: Mapping[str, Any]) -> list[ParamInfo]:
    """The weights are saved in the layouts that the optimizer's state rests on."""
    return state.as_in_file(runner.optimizer.spec, runner.parts.infos, optimizer["is_pinned"])


def of_member(saved: Mapping[str, Any], idx: int) -> dict[str, Any]:
    """One member of a saved ensemble, in the form of a saved single network."""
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
    runner: Runner,
    backend: str,
    saved: Mapping[str, Any],
    names: Names | None,
    flatten: Flatten | None,
) -> None:
    """Load what `export` gave. Everything is checked before anything changes."""
    infos = _described(runner, earlier.portable(saved["optimizer"]))
    lead = runner.optimizer.driver.storage.lead
    theirs = models.approximator_params(saved["params"], infos, lead)
    given, backends = read_names(names), (saved["backend"], backend)
    used = list(theirs), [info.name for info in infos]  # A runner lists linen's in order of use.
    fitting = Fitting(theirs, infos, backends, lead, given, flatten, used)
    values = [info.from_canonical(NUMPY, fitting.value(info.name), lead) for info in infos]
    pairs = fitting.whole_pairs()
    values += _buffers(
        runner, saved["buffers"], pairs, backends[0] == backend or isinstance(given, Confirmed)
    )
    trained = _names_of_trained(saved["optimizer"]["params"], pairs, given)
    stated = {x: order for x, order in (flatten or {}).items() if _is_trained(runner, x)}
    with interrupts.deferred():
        runner.optimizer.load_state_dict(saved["optimizer"], names=trained, flatten=Alike(stated))
        weights.write(runner, values, np.ones(1, bool))
        runner.parts.after_load()


def _is_trained(runner: Runner, layer: str) -> bool:
    return any(
        x.name == layer or is_under(x.name, layer) for x in runner.optimizer.driver.plan.infos
    )


def _names_of_trained(saved: Collection[str], pairs: Mapping[str, str], given: NameMap) -> NameMap:
    """The names that send each parameter's optimizer state where its weights went."""
    names = Confirmed({name: given.get(name, pairs[name]) for name in saved if name in pairs})
    cut = [name for name in saved if name not in pairs]
    for source, target in given.items():  # What was cut or joined is paired once more.
        is_piece = not any(is_under(name, source) or name == source for name in (*saved, *pairs))
        if any(is_under(name, source) for name in cut) or (cut and is_piece):
            names[source] = target
    return names


def _buffers(
    runner: Runner, saved: Mapping[str, np.ndarray], pairs: Mapping[str, str], in_order: bool
) -> list[np.ndarray]:
    """Pair each buffer with the layer that got its parameters, then by name or else by shape.

    `in_order` lets the position decide among buffers that are still alike.
    """
    ours = list(runner.parts.buffers)
    if len(saved) != len(ours):
        raise CheckpointError(f"the saved buffers are {list(saved)}, but this network has {ours}")
    layers = {_layer(there): _layer(here) for there, here in pairs.items()}
    waiting: dict[str | None, list[str]] = {}
    for name in saved:
        waiting.setdefault(layers.get(_layer(name)), []).append(name)
    values = []
    for name, variable in zip(ours, runner.buffers, strict=True):
        queue = waiting.get(_layer(name) if _layer(name) in layers.values() else None)
        if not queue:
            raise CheckpointError(f"none of the saved buffers {list(saved)} stands for {name}")
        kind, same = untrained.place(name)[1], [x for x in queue if x == name]
        alike = same or [x for x in queue if untrained.place(x)[1] == kind] or queue
        source, *others = [x for x in alike if saved[x].shape == tuple(variable.shape)] or alike[:1]
        if others and not in_order:
            raise CheckpointError(
                f"only their order tells which of the saved buffers {[source, *others]} is {name}. "
                'names="in_order" accepts it.'
            )
        queue.remove(source)
        values.append(saved[source])
        same_shape(name, values[-1].shape, tuple(variable.shape))
    return values


def _layer(name: str) -> str:
    return re.sub(r"[^./]*$", "", name)


def export_streams(streams: Streams) -> list[dict[str, Any]]:
    pairs = zip(streams.seeds, streams.generators, strict=True)
    return [{"seed": seed, "state": generator.bit_generator.state} for seed, generator in pairs]


def import_streams(saved: list[dict[str, Any]]) -> Streams:
    streams = Streams([entry["seed"] for entry in saved])
    for generator, entry in zip(streams.generators, saved, strict=True):
        generator.bit_generator.state = entry["state"]
    return streams


def export_example(example: Example | None) -> list[dict[str, Any]] | None:
    """Keep only the shapes and dtypes. They suffice to build a network, and reveal no user data."""
    if example is None:
        return None
    entries = []
    for path, x in nesting.flatten(example).items():
        entry: dict[str, Any] = {"shape": list(x.shape), "dtype": x.dtype.name}
        if len(path) > 1:
            entry["path"] = list(path)
        entries.append(entry)
    return entries


def import_example(saved: list[dict[str, Any]] | None) -> Example | None:
    if saved is None:
        return None
    paths: list[nesting.Path] = []
    for entry in saved:  # An array without a path is the next argument.
        position = int(paths[-1][0]) + 1 if paths else 0
        paths.append(tuple(entry.get("path", [position])))
    return nesting.arguments(paths, [np.zeros(x["shape"], x["dtype"]) for x in saved])


def check_example(saved: Example | None, ours: Example | None) -> None:
    """Refuse other keys, since a network that joins a dict's arrays would take them in silence."""
    if saved is None or ours is None:
        return
    if problem := nesting.difference(nesting.flatten(saved), nesting.flatten(ours)):
        raise CheckpointError(
            f"the file is of a model with other inputs than this one's: {problem}. "
            "Load it into a model that was made for the same keys."
        )
