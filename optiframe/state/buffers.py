"""The averages of a model's buffers between steps, on any backend's `Storage`.

Where a function does nothing without them, `storage.buffers` may be None. `chosen` is True, or has
a flag for each member of an ensemble.
"""

import contextlib
import copy
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.errors import SpecError
from optiframe.plan.plan import Plan
from optiframe.spec import Spec
from optiframe.state import buffer_step, progress, replacement
from optiframe.state.buffer_step import Moment
from optiframe.state.buffer_storage import BufferStorage, Named, Tentative, is_real
from optiframe.state.storage import Storage
from optiframe.state.written import Written

_CALLS = ("step", "skipped", "pending")
"""The counters of which every call of the step moves one."""


def are_asked_for(spec: Spec) -> bool:
    return bool(spec.moving_average and spec.moving_average.buffers)


def not_asked_for(spec: Spec) -> Spec:
    """The spec without the key, for a check that looks only at the parameters."""
    if spec.moving_average and spec.moving_average.buffers:
        average, spec = replace(spec.moving_average, buffers=None), copy.copy(spec)
        vars(spec)[average.key] = average
    return spec


def refusal(cause: str, remedy: str) -> SpecError:
    return SpecError(
        f"moving_average.buffers: {cause}. {remedy}, or take the key out of the spec to average "
        "only the parameters."
    )


def without_a_model() -> SpecError:
    return refusal(
        "this optimizer was given only parameters, so it cannot see the buffers",
        "Pass the whole torch module, Keras model or NNX model",
    )


class Layer(NamedTuple):
    """The parameters that a buffer goes with: its own layer's, or else the nearest ones."""

    indices: list[int]
    leader: int
    """The one whose count of updates stands for the layer's."""


def layers(storage: Storage, names: Collection[str]) -> dict[str, Layer]:
    """The layer of each of these buffers, unless a group leaves that layer out of the average."""
    held, plan = _held(storage), storage.plan
    if held.layers[0] is not plan or held.layers[1] != [*names]:
        held.layers = plan, [*names], _layers(plan, names)
    found: dict[str, Layer] = held.layers[2]
    return found


def _layers(plan: Plan, names: Iterable[str]) -> dict[str, Layer]:
    paths, found = [_path(info.name) for info in plan.infos], {}
    own: dict[tuple[str, ...], list[int]] = {}
    for index, path in enumerate(paths):
        own.setdefault(path, []).append(index)
    for name in names:
        if not (indices := own.get(path := _path(name))):
            shared = [
                sum(itertools.takewhile(bool, map(operator.eq, path, other))) for other in paths
            ]
            most = max(shared)
            indices = [index for index, length in enumerate(shared) if length == most]
        trained = [index for index in indices if plan.cohort_of[index]]
        averaged = [index for index in trained if "average" in plan.slots(index)]
        if averaged or not trained:
            found[name] = Layer(trained or indices, (averaged or indices)[0])
    return found


def _path(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", name)[:-1])


def leaders(storage: Storage) -> list[int]:
    """The leader of each buffer that `read` returns, or none if the average reads no count."""
    average = storage.plan.spec.moving_average
    if not (average and average.reads_count):
        return []
    return [layer.leader for layer in layers(storage, _held(storage).read()).values()]


def _held(storage: Storage) -> BufferStorage:
    assert storage.buffers
    return storage.buffers


def read(storage: Storage) -> Named:
    """The buffers that are averaged, as they are now."""
    every = _held(storage).read()
    return {name: every[name] for name in layers(storage, every)}


def as_average(xp: Ops, value: Array, buffer: Array) -> Array:
    """A copy of `value` in the dtype of this buffer's average."""
    return xp.copy(xp.convert(value, xp.widen(buffer) if is_real(buffer) else buffer))


def start(storage: Storage) -> tuple[Named, Named]:
    """Before a step, start the averages that are missing. Return all of them, and the buffers."""
    with _held(storage).eagerly():
        averages, buffers, _ = _filled(storage)
    _held(storage).tentative = None
    return averages, buffers


def current(storage: Storage) -> tuple[Named, Named]:
    """`start` between steps. A target that has been read then stays as it is until it is due."""
    held = _held(storage)
    with held.eagerly():
        if started := _filled(storage)[2]:
            _mark_tentative(storage, started)
    buffers = read(storage)
    return held.read_averages(buffers), buffers


def _filled(storage: Storage) -> tuple[Named, Named, list[str]]:
    held, buffers, outdated = _held(storage), read(storage), _outdated(storage)
    averages = held.read_averages(buffers)
    new = {
        name: as_average(storage.xp, x, x)
        for name, x in buffers.items()
        if name in outdated or name not in averages or averages[name].shape != x.shape
    }
    if new:
        held.write_averages(new)
        averages = held.read_averages(buffers)
    return averages, buffers, [*new]


def _mark_tentative(storage: Storage, names: Iterable[str]) -> None:
    held = _held(storage)
    earlier = tentative(storage)
    sample = [] if held.is_in_loop else _sample(storage)
    held.tentative = Tentative(earlier | {*names}, _updates(storage), sample)


def tentative(storage: Storage) -> frozenset[str]:
    """The averages that no step has followed yet. Python does not see a graph's steps."""
    noted = _held(storage).tentative
    if noted is None or not np.array_equal(noted.updates, _updates(storage)):
        return frozenset()
    return noted.names


def _outdated(storage: Storage) -> frozenset[str]:
    held, names = _held(storage), tentative(storage)
    if not (held.tentative and names) or storage.swapped:
        return frozenset()
    if held.is_in_loop:
        return names
    pairs = zip(held.tentative.sample, _sample(storage), strict=False)
    return frozenset() if all(np.array_equal(*x, equal_nan=True) for x in pairs) else names


def _updates(storage: Storage) -> np.ndarray:
    return storage.to_numpy(storage.read_counters()["step"])


def _sample(storage: Storage) -> list[np.ndarray]:
    pairs = zip(storage.plan.infos, storage.read_params(), strict=True)
    return [
        storage.to_numpy(replacement.elements(storage.xp, info, param))
        for info, param in pairs
        if 0 not in info.shape
    ]


def copies(storage: Storage) -> Named:
    """Copies of the averages. The real ones have at least float32."""
    averages = current(storage)[0] if storage.buffers else {}
    return {name: storage.xp.copy(x) for name, x in averages.items()}


def views(storage: Storage) -> Named:
    """The averages in the buffers' dtypes, copied only where those differ."""
    if not storage.buffers:
        return {}
    (averages, buffers), xp = current(storage), storage.xp
    return {name: xp.detached(xp.cast(x, buffers[name])) for name, x in averages.items()}


def _of_layers(storage: Storage, indices: Iterable[int] | None) -> list[str]:
    """The buffers of the layers whose parameters are all among these. None stands for all."""
    given = set(range(len(storage.plan.infos)) if indices is None else indices)
    if given.issuperset(storage.plan.trained):  # The statistics of a frozen layer move too.
        return [*read(storage)]
    every = layers(storage, _held(storage).read()).items()
    return [name for name, layer in every if given.issuperset(layer.indices)]


def resync(storage: Storage, indices: Iterable[int] | None, chosen: Array = True) -> list[str]:
    """Set the averages of these parameters' layers to the buffers, and return their names."""
    if not (held := storage.buffers):
        return []
    buffers, xp, new = read(storage), storage.xp, {}
    averages = held.read_averages(buffers)
    for name in filter(averages.__contains__, _of_layers(storage, indices)):
        new[name] = as_average(xp, buffers[name], buffers[name])
        if new[name].shape == averages[name].shape:
            new[name] = xp.select(chosen, new[name], averages[name])
    held.write_averages(new)
    return [*new]


def restart(storage: Storage, indices: Iterable[int] | None = None, chosen: Array = True) -> None:
    """Start the averages of these parameters' layers afresh, or those of all layers.

    As with the weights, a layer may be drawn anew before this call or after it.
    """
    names = resync(storage, indices, chosen)
    if names and np.all(chosen) and not storage.traced_settings():
        _mark_tentative(storage, names)


def overwrite(storage: Storage, indices: Iterable[int] | None, chosen: Array = True) -> None:
    """Put the averages into the buffers of these parameters' layers for good."""
    if held := storage.buffers:
        values, buffers, names = views(storage), read(storage), _of_layers(storage, indices)
        held.write({name: storage.xp.select(chosen, values[name], buffers[name]) for name in names})


def copy_member(storage: Storage, copied: Callable[[np.ndarray], np.ndarray]) -> None:
    """Apply `copied` to the buffers and their averages."""
    if held := storage.buffers:
        xp, (averages, buffers) = storage.xp, current(storage)
        for write, arrays in ((held.write, buffers), (held.write_averages, averages)):
            write({n: xp.convert(copied(storage.to_numpy(x)), x) for n, x in arrays.items()})


def swap(storage: Storage) -> tuple[Callable[[], None], Callable[[], None]]:
    """A function that swaps the averages in, and one that brings the training buffers back."""
    if not (held := storage.buffers):
        return _nothing, _nothing
    values = views(storage)
    kept = held.keep({name: storage.xp.copy(x) for name, x in read(storage).items()})
    return lambda: held.lend(values), lambda: held.give_back(kept)


def _nothing() -> None:
    pass


def saved(storage: Storage) -> Named:
    """The averages that have been started."""
    if not (held := storage.buffers):
        return {}
    if _outdated(storage):
        current(storage)
    return held.read_averages(read(storage))


def restore(storage: Storage, values: Mapping[str, Any]) -> None:
    """Load averages after the counters. The others start from the buffers as they are."""
    if not (held := storage.buffers):
        return
    buffers, held.tentative = read(storage), None
    held.write_averages(
        {n: as_average(storage.xp, values.get(n, x), x) for n, x in buffers.items()}
    )
    calls = (x for name, x in storage.read_counters().items() if name in _CALLS)
    has_begun = any(storage.to_numpy(x).any() for x in calls)
    if unused := [name for name in buffers if not (has_begun and name in values)]:
        _mark_tentative(storage, unused)


def moment(storage: Storage) -> tuple[Ops, Moment]:
    """Where the run stands, in NumPy unless it is being traced."""
    counters, columns, xp = storage.read_counters(), {}, storage.xp
    if not storage.traced_settings():
        xp = NUMPY
        counters = {name: progress.to_python(storage.to_numpy(x)) for name, x in counters.items()}

    def tally(name: str, index: int) -> Array:
        if name not in columns:
            column = storage.read_tallies()[name]
            columns[name] = storage.to_numpy(column) if xp is NUMPY else column
        return columns[name][..., index]

    return xp, Moment.of(xp, storage.plan, counters, tally, leaders(storage))


@contextlib.contextmanager
def following(storage: Storage) -> Iterator[None]:
    """Move the averages as the updates inside the block ask, from the buffers that it leaves."""
    if not storage.buffers:
        yield
        return
    start(storage)
    xp, before = moment(storage)
    try:
        yield
    finally:  # A step that raises may have updated some members.
        written = storage.traced_settings() or Written(storage.read_settings()[0])
        for pair in _each_update(before, moment(storage)[1]):
            if not (move := buffer_step.move_between(xp, storage.plan, *pair, written)).is_still:
                _apply(storage, move)


def _each_update(before: Moment, after: Moment) -> Iterator[tuple[Moment, Moment]]:
    """The moments around each update between these two. A solver may make several in a call."""
    while known(step := before.counters["step"]) and step + 1 < after.counters["step"]:
        counts = None if before.counts is None else NUMPY.minimum(before.counts + 1, after.counts)
        later = Moment(before.counters | {"step": step + 1}, counts)
        yield before, later
        before = later
    yield before, after


def _apply(storage: Storage, move: buffer_step.Move) -> None:
    held, xp, old = _held(storage), storage.xp, read(storage)
    averages, new = buffer_step.all_moved(xp, move, held.read_averages(old), old)
    held.write_averages({name: xp.copy(x) for name, x in averages.items()})
    if move.may_overwrite:
        held.write(new)


@contextlib.contextmanager
def left_out(storage: Storage) -> Iterator[None]:
    """Hide the buffers from what runs inside the block, for a caller that sees to them itself."""
    held, storage.buffers = storage.buffers, None
    try:
        yield
    finally:
        storage.buffers = held
