"""Saving and loading what a model holds beside the parameters that its optimizer trains.

Frozen weights, batch norm's running statistics and buffers are paired along with their layers, in
the parameters' `Fitting`. A weight may thus be frozen on one side and trained on the other.
"""

import collections
import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend import Driver
from optiframe.backend.driver import Frozen, Untrained
from optiframe.base.ops import NUMPY
from optiframe.checkpoint.fitting import Fitting, form, numbers
from optiframe.checkpoint.names import Confirmed, NameMap, split_leaf
from optiframe.checkpoint.surroundings import is_complete
from optiframe.errors import CheckpointError, OptiframeWarning, listed
from optiframe.params import ParamInfo
from optiframe.params.info import Shape


def exported(driver: Driver, trained: Iterable[ParamInfo]) -> dict[str, Any]:
    """The fields of the file that `params=True` adds, without those that would be empty."""
    held, read = driver.untrained(), driver.storage.to_numpy
    if held.unreadable:
        raise CheckpointError(
            f"params=True cannot save {listed(held.unreadable)}, which is not a plain array. Save "
            "the model by its framework's own means, and the optimizer without params=True."
        )

    def portable(found: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {portable_name(name) or name: read(x) for name, x in found.items()}

    fields = {
        "statistics": portable(_model_statistics(driver, trained)),
        "frozen": {
            info.name: form(info)
            | {"value": info.to_canonical(NUMPY, read(x)), "position": position}
            for info, x, position in held.frozen
        },
        "frozen_statistics": portable(held.frozen_statistics),
        "buffers": {name: as_reals(read(x)) for name, x in held.buffers.items()},
        "random": [read(x) for x in held.random.values()],
    }
    return {key: value for key, value in fields.items() if value}


def _model_statistics(driver: Driver, trained: Iterable[ParamInfo]) -> dict[str, Any]:
    """The model's running statistics, except any that the optimizer has among its parameters."""
    taken = {info.name for info in trained}
    return {name: x for name, x in driver.statistics().items() if name not in taken}


def _is_complex(array: Any) -> bool:
    return "complex" in str(array.dtype)


def as_reals(array: np.ndarray) -> np.ndarray:
    if _is_complex(array):
        return np.stack([array.real, array.imag], -1)
    return array.astype(np.uint8) if array.dtype == bool else array


def _size(shapes: Iterable[Collection[int]]) -> int:
    return sum(map(math.prod, shapes))


class Move:
    """Pairs and loads the untrained arrays of a file and a model.

    An array without a counterpart is an error where the other side surely needs it, and otherwise a
    warning. With `strict` off, it is always a warning. `statistics_follow` says that the caller
    has the running statistics in a place of its own, should an earlier format lack them.
    """

    def __init__(
        self,
        saved: Mapping[str, Any],
        driver: Driver,
        backend: str,
        trained: Collection[ParamInfo],
        names: NameMap,
        strict: bool,
        statistics_follow: bool,
    ) -> None:
        self._saved, self._strict, self._statistics_follow = saved, strict, statistics_follow
        self._same_backend, self._notes = saved["backend"] == backend, list[str]()
        self.has_values = any("value" in entry for entry in saved["params"].values())
        self._held = driver.untrained() if self.has_values else Untrained()
        theirs = dict(saved.get("statistics", {}))
        ours = _model_statistics(driver, trained) if self.has_values else {}
        self._frozen_entries: Mapping[str, Any] = {}
        self._frozen: Sequence[Frozen] = ()
        if self._frozen_have_counterparts(trained):
            self._frozen_entries, self._frozen = saved.get("frozen", {}), self._held.frozen
            theirs |= saved.get("frozen_statistics", {})
            ours |= self._held.frozen_statistics
        self._check_statistics(theirs, ours)
        self._statistics = _Statistics(theirs, ours, driver.storage.lead)
        buffers, self._buffers = self._paired_buffers(names)
        self._followers = self._statistics.entries | buffers

    def entries(self, trained: Mapping[str, Any]) -> dict[str, Any]:
        """The saved side of the `Fitting`, with the frozen weights where they were declared."""
        items = list(trained.items())
        for name, entry in self._frozen_entries.items():
            items.insert(
                entry["position"], (name, {k: x for k, x in entry.items() if k != "position"})
            )
        return dict(items) | self._followers

    def infos(self, trained: Iterable[ParamInfo]) -> list[ParamInfo]:
        """The model's side of the `Fitting`, with the frozen weights where they were declared."""
        infos = list(trained)
        for frozen in self._frozen:
            infos.insert(frozen.position, frozen.info)
        return [*infos, *self._statistics.infos, *self._buffers]

    def _report(self, problem: str, is_error: bool) -> None:
        if is_error and self._strict:
            raise CheckpointError(problem)
        self._notes.append(problem)

    def _frozen_have_counterparts(self, trained: Collection[ParamInfo]) -> bool:
        """False if the trained parameters correspond, and only one side has any others."""
        theirs, ours = self._saved.get("frozen", {}), [x.info.name for x in self._held.frozen]
        size = _size(entry["shape"] for entry in self._saved["params"].values())
        if bool(theirs) == bool(ours) or size != _size(info.shape for info in trained):
            return True
        if theirs:
            self._notes.append(f"this model has no place for the frozen {listed(theirs)}")
        else:
            self._notes.append(f"the file lacks the frozen {listed(ours)}, which stay as they are")
        return False

    def _check_statistics(self, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        if bool(theirs) == bool(ours):
            return
        layers = listed(dict.fromkeys(split_leaf(name)[0] for name in theirs or ours))
        if theirs:
            problem = (
                f"this optimizer has no place for the running statistics of {layers}, so the model "
                "would evaluate differently. Load into the whole model, or all of flax's variables."
            )
            self._report(problem, True)
        elif is_complete(self._saved) or not self._statistics_follow:
            problem = (
                f"the saved state lacks the running statistics of {layers}. Save the whole model, "
                "or all of flax's variables; or load into the parameters alone."
            )
            self._report(problem, is_complete(self._saved))

    def _paired_buffers(self, names: NameMap) -> tuple[dict[str, Any], list[ParamInfo]]:
        """Each side's buffers that have a counterpart, by name and shape or through `names`."""
        values = self._saved.get("buffers", {})
        theirs = [ParamInfo.of_layer(name, np.shape(x), "other") for name, x in values.items()]
        ours = [
            ParamInfo.of_layer(name, (*x.shape, 2) if _is_complex(x) else x.shape, "other")
            for name, x in self._held.buffers.items()
        ]
        told = set(names), {x if isinstance(x, str) else x[0] for x in names.values()}

        def kind(info: ParamInfo) -> tuple[str, tuple[int, ...]]:
            return split_leaf(info.name)[1], info.shape

        rest = [
            [x for x in side if x.name not in t]
            for side, t in zip((theirs, ours), told, strict=True)
        ]
        first, second = (collections.Counter(map(kind, side)) for side in rest)
        extra, missing = ([x for x in side if first[kind(x)] != second[kind(x)]] for side in rest)
        problems = []
        for lack, infos in (("this model has no place for", extra), ("the file lacks", missing)):
            if infos:
                problems.append(f"{lack} {listed(f'{x.name} of shape {x.shape}' for x in infos)}")
        if problems:
            self._report(
                f"the buffers differ: {' and '.join(problems)}. Pair those that correspond with "
                "names={saved name: name here}. One that is a constant needs no counterpart in "
                "another framework; in the same one, save and load the same model.",
                self._same_backend and is_complete(self._saved),
            )
        entries = {x.name: form(x) | {"value": values[x.name]} for x in theirs if x not in extra}
        return entries, [info for info in ours if info not in missing]

    def with_their_layers(self, names: NameMap) -> NameMap:
        """Extend `names`, so that statistics and buffers follow their layer's parameters."""
        ours = {split_leaf(x.name): x.name for x in (*self._statistics.infos, *self._buffers)}
        layers = {
            split_leaf(source)[0]: split_leaf(target if isinstance(target, str) else target[0])[0]
            for source, target in names.items()
            if source in self._saved["params"] or source in self._frozen_entries
        }
        more = {}
        for name in self._followers:
            layer, leaf = split_leaf(name)
            if layer in layers and (target := ours.get((layers[layer], leaf))):
                more[name] = target
        joined = {**{a: b for a, b in more.items() if b not in names.values()}, **names}
        return Confirmed(joined) if isinstance(names, Confirmed) else joined

    def values(self, fitting: Fitting) -> dict[str, np.ndarray]:
        """The arrays to write, by their names in the model."""
        found = self._statistics.values(fitting)
        for info in (*(x.info for x in self._frozen), *self._buffers):
            entry = fitting.plain_data(info.name)
            if entry.get("rule") and np.any(entry["counts"]["step"]):
                raise CheckpointError(
                    f"{info.name} was saved with the rule {entry['rule']}, but is frozen here"
                )
            found[info.name] = stored_value(fitting, info)
        for info in self._buffers:
            if _is_complex(self._held.buffers[info.name]):
                found[info.name] = found[info.name][..., 0] + 1j * found[info.name][..., 1]
        saved, held = self._saved.get("random", []), self._held.random
        shapes = [[tuple(x.shape) for x in side] for side in (saved, held.values())]
        if self._same_backend and shapes[0] == shapes[1]:  # Other frameworks draw in other ways.
            found |= dict(zip(held, map(np.asarray, saved), strict=True))
        return found

    def warn(self) -> None:
        for note in self._notes:
            warnings.warn(f"the weights were loaded, but {note}", OptiframeWarning, stacklevel=3)


def stored_value(fitting: Fitting, info: ParamInfo) -> np.ndarray:
    value = numbers(info.name, fitting.value(info.name), info.canonical_shape)
    stored: np.ndarray = info.from_canonical(NUMPY, value)
    return stored


_COUNT = "count"
_KINDS = {
    **dict.fromkeys(("running_mean", "moving_mean", "mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance", "var"), "var"),
    "num_batches_tracked": _COUNT,
}


def place(name: str) -> tuple[str, str]:
    """The layer and the buffer's own name, without linen's collection or Keras's number."""
    layer, leaf = split_leaf(portable_name(name) or name)
    return layer.replace("/", "."), re.sub(r":\d+$", "", leaf).rpartition(":")[2]


def portable_name(name: str) -> str | None:
    """`<layer>/mean`, `/var` or `/count`, with the layer named as its parameters name it."""
    layer, leaf = split_leaf(re.sub(r"^batch_stats/", "params/", name))
    kind = _KINDS.get(re.sub(r"^batch_stats:|:\d+$", "", leaf))
    return kind and f"{layer}/{kind}"


def of_trained_layers(
    found: Mapping[str, Any], trained: Iterable[str], others: Iterable[str]
) -> dict[str, Any]:
    """The statistics in `found`, without the layers whose parameters the optimizer lacks."""
    foreign = {split_leaf(x)[0] for x in others} - {split_leaf(x)[0] for x in trained}
    return {name: x for name, x in found.items() if split_leaf(name)[0] not in foreign}


class _Statistics:
    """The saved running statistics and the model's, as entries and infos for a `Fitting`."""

    def __init__(self, saved: Mapping[str, Any], held: Mapping[str, Any], lead: Shape) -> None:
        self._saved, self._held, self._lead = saved, held, lead
        self._names = {portable_name(name) or name: name for name in held}
        ours = {portable: held[name] for portable, name in self._names.items()}
        self.infos = self._described(ours) if saved else []
        theirs = self._described(saved) if held else []
        self.entries = {info.name: form(info) | {"value": saved[info.name]} for info in theirs}

    def _described(self, arrays: Mapping[str, Any]) -> list[ParamInfo]:
        """Describe the means and variances. Only torch has counts, so those are not paired."""
        shapes = {name: tuple(np.shape(x))[len(self._lead) :] for name, x in arrays.items()}
        return [
            ParamInfo.of_layer(name, shape, "other", stacked=max(len(shape) - 1, 0))
            for name, shape in shapes.items()
            if split_leaf(name)[1] != _COUNT
        ]

    def values(self, fitting: Fitting) -> dict[str, np.ndarray]:
        """The statistics to write, by their names in the model."""
        found = {}
        for info in self.infos:
            value = fitting.value(info.name)
            found[self._names[info.name]] = numbers(info.name, value, self._lead + info.shape)
            source = fitting.sources[info.name][0][0].param
            theirs, ours = (f"{split_leaf(name)[0]}/{_COUNT}" for name in (source, info.name))
            if theirs in self._saved and ours in self._names:
                found[self._names[ours]] = numbers(ours, self._saved[theirs], self._lead)
        return found
