"""Batch norm's running statistics, which are not parameters, but move with them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optiframe.checkpoint.fitting import Fitting, form, numbers
from optiframe.checkpoint.names import split_leaf
from optiframe.params import ParamInfo
from optiframe.params.info import Shape

_COUNT = "count"
_KINDS = {
    **dict.fromkeys(("running_mean", "moving_mean", "mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance", "var"), "var"),
    "num_batches_tracked": _COUNT,
}


def portable_name(name: str) -> str | None:
    """`<layer>/mean`, `/var` or `/count`, with the layer named as its parameters name it."""
    layer, leaf = split_leaf(re.sub(r"^batch_stats/", "params/", name))
    kind = _KINDS.get(re.sub(r"^batch_stats:|:\d+$", "", leaf))
    return kind and f"{layer}/{kind}"


def of_trained_layers(
    found: Mapping[str, Any], trained: Iterable[str], others: Iterable[str]
) -> dict[str, Any]:
    """Without those of layers whose parameters the optimizer does not have."""
    foreign = {split_leaf(x)[0] for x in others} - {split_leaf(x)[0] for x in trained}
    return {name: x for name, x in found.items() if split_leaf(name)[0] not in foreign}


class Move:
    """Saved statistics on their way to a model's. They join their layers in a `Fitting`."""

    def __init__(self, saved: Mapping[str, Any], held: Mapping[str, Any], lead: Shape) -> None:
        self._saved, self._held, self._lead = saved, held, lead
        self._names = {portable_name(name) or name: name for name in held}
        ours = {portable: held[name] for portable, name in self._names.items()}
        self.infos = self._described(ours) if saved else []
        theirs = self._described(saved) if held else []
        self.entries = {info.name: form(info) | {"value": saved[info.name]} for info in theirs}

    def _described(self, arrays: Mapping[str, Any]) -> list[ParamInfo]:
        """Only torch has counts, so those take no part in the pairing."""
        shapes = {name: tuple(np.shape(x))[len(self._lead) :] for name, x in arrays.items()}
        return [
            ParamInfo.of_layer(name, shape, "other", stacked=max(len(shape) - 1, 0))
            for name, shape in shapes.items()
            if split_leaf(name)[1] != _COUNT
        ]

    def values(self, fitting: Fitting) -> dict[str, np.ndarray]:
        """By their names in the model."""
        found = {}
        for info in self.infos:
            value = fitting.value(info.name)
            found[self._names[info.name]] = numbers(info.name, value, self._lead + info.shape)
            source = fitting.sources[info.name][0][0].param
            theirs, ours = (f"{split_leaf(name)[0]}/{_COUNT}" for name in (source, info.name))
            if theirs in self._saved and ours in self._names:
                found[self._names[ours]] = numbers(ours, self._saved[theirs], self._lead)
        return found
