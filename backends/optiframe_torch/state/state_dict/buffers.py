"""The averages of a module's buffers in a state dict."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from optiframe.checkpoint.buffer_averages import paired
from optiframe.state import buffers
from optiframe_torch.state.buffers import AVERAGE
from optiframe_torch.state.storage import TorchStorage

_TRAINING = "training_buffer."
"""Starts the keys of the training buffers, in a state that was saved inside `averaged()`."""


def to_save(storage: TorchStorage, others: dict[str, Any]) -> None:
    """Give a saved entry copies of its averages, since a load writes into ours."""
    for key in _keys(others, AVERAGE):
        others[key], name = others[key].clone(), key.removeprefix(AVERAGE)
        if storage.buffers and name in storage.buffers.kept:  # The model's dict has the average.
            others[_TRAINING + name] = storage.buffers.kept[name].weights


def around_load(storage: TorchStorage, optimizer: Any) -> Callable[[Mapping[str, Any]], None]:
    """Call this before a load, and its result with the loaded dict afterwards.

    The averages keep their addresses. An optimizer without the key drops the saved ones.
    """
    params = storage.params
    old = [
        (p, key, x[key])
        for p, x in optimizer.state.items()
        if torch.is_tensor(p)
        for key in _keys(x, AVERAGE)
    ]

    def settle(saved: Mapping[str, Any]) -> None:
        state = optimizer.state
        found = _taken_out(state, params, AVERAGE)
        if not storage.buffers:
            _taken_out(state, params, _TRAINING)
        elif old or any(state.values()):
            storage.entries(create=True)
            for param, key, average in old:
                state.get(param, {})[key] = average
            theirs, ours = (
                {n: x.shape for n, x in d.items()} for d in (found, buffers.read(storage))
            )
            names = {name: name for name in theirs}
            if theirs.keys() - ours.keys():
                names = paired(theirs, ours, _renamed(saved, storage), True)
            buffers.restore(storage, {here: found[there] for there, here in names.items()})

    return settle


def _renamed(saved: Mapping[str, Any], storage: TorchStorage) -> dict[str, str]:
    """The name here of each saved parameter. Renamed models are loaded in their order."""
    theirs = [name for group in saved["param_groups"] for name in group.get("param_names", ())]
    ours = [info.name for info in storage.plan.infos]
    return dict(zip(ours if {*theirs} == {*ours} else theirs, ours, strict=False))


def restore_training_buffers(storage: TorchStorage, state: Any) -> None:
    """Leave a state that was saved inside `averaged()`. Buffers that were set since then stay."""
    if storage.buffers and (training := _taken_out(state, storage.params, _TRAINING)):
        now, averages = buffers.read(storage), buffers.views(storage)
        names = [n for n in training if n in now and torch.equal(now[n], averages[n])]
        storage.buffers.write({name: training[name] for name in names})


def _keys(entry: Any, prefix: str) -> list[str]:
    return [key for key in entry if isinstance(key, str) and key.startswith(prefix)]


def _taken_out(state: Any, params: list[Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        key.removeprefix(prefix): state[param].pop(key)
        for param in params
        for key in _keys(state.get(param, ()), prefix)
    }
