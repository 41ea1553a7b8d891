"""What the adapters of all trainers do with their optimizers, on any backend's `Storage`."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import NUMPY
from optiframe.errors import SpecError
from optiframe.schedules import Schedule, nominal
from optiframe.spec import Spec
from optiframe.state import averaging, life
from optiframe.state.storage import Storage


def given_twice(theirs: str, ours: str) -> SpecError:
    """The error for a host's setting that contradicts the spec, which alone decides."""
    return SpecError(
        f"{theirs}, but the spec has {ours}. With the adapter, the spec alone decides the updates: "
        "put the setting into the spec, and leave the host's at its default."
    )


def require_same(theirs: str, value: float, key: str, ours: Any) -> None:
    """Refuse a host's number unless the spec has it too. A schedule counts as its peak."""
    if ours is None:
        raise given_twice(f"{theirs} is {value:g}", f"no {key}")
    if not math.isclose(value, nominal(ours), rel_tol=1e-6):
        raise given_twice(f"{theirs} is {value:g}", f"{key}: {nominal(ours):g}")


def require_same_clip(theirs: str, limit: float | None, spec: Spec) -> None:
    """For a host's limit on the norm of all gradients. None, 0 and infinity turn that off."""
    if limit and limit < math.inf:
        clip = spec.clip_norm
        ours = clip.value if clip and not clip.per_tensor else None
        require_same(theirs, limit, "clip_norm over all tensors", ours)


def require_no_schedule(theirs: str, spec: Spec) -> None:
    """For a scheduler that follows a metric. No spec can, so it may scale a constant rate."""
    if isinstance(spec.lr, Schedule):
        raise given_twice(f"{theirs} lowers the rate", "a schedule of its own")


def calls_per_update(theirs: str, calls: int, spec: Spec) -> int:
    """How many batches a host is to sum for each update, whichever of the two was told."""
    if calls > 1 and spec.accumulate > 1:
        require_same(theirs, calls, "accumulate", float(spec.accumulate))
    return max(calls, spec.accumulate)


def count(storage: Storage, unit: str) -> int:
    """A unit's count, or 0 if no schedule reads it."""
    if unit not in storage.plan.units:
        return 0
    return int(life.read_whole_counters(storage)[unit])


def count_up_to(storage: Storage, unit: str, total: int) -> None:
    """Follow a host's own count. Unlike `advance`, this may be repeated after a resume."""
    if unit in storage.plan.units:
        life.advance(storage, {unit: max(total - count(storage, unit), 0)})


def logs(storage: Storage) -> dict[str, float]:
    """The last update's rates, gradient norm and skips, under names that every logger accepts."""
    metrics = life.metrics(storage)
    found = {"learning_rate": metrics["lr"]}
    for key, value in metrics.items():
        if group := re.fullmatch(r"(\w+)s\[(\d+)\]\.lr", key):
            found[f"learning_rate_{group[1]}_{group[2]}"] = value
    if storage.plan.needs_norm:
        found["grad_norm"] = metrics["grad_norm"]
    return found | {"skipped": metrics["skipped"]}


class Ending(NamedTuple):
    """The weights as a run left them. Its average stands for the model while the model has them."""

    updates: int
    shapes: list[tuple[int, ...]] | None = None
    """None if the model has been given the average itself."""
    sample: Mapping[int, np.ndarray] = {}


def _updates(storage: Storage) -> int:
    return int(life.read_whole_counters(storage)["step"])


def _shapes(storage: Storage) -> list[tuple[int, ...]]:
    return [tuple(param.shape) for param in storage.read_params()]


def end_run(storage: Storage) -> None:
    if storage.plan.has_average:
        sample = averaging.sampled(storage, storage.swappable())
        storage.ending = Ending(_updates(storage), _shapes(storage), sample)


def note_loaded_average(storage: Storage, updates: int) -> None:
    """The state of this update was saved with the average in the model."""
    storage.ending = Ending(updates)


def is_average_current(storage: Storage) -> bool:
    """Whether there is an average, and the model has not been given other weights since the run."""
    ending = storage.ending
    if not storage.plan.has_average:
        return False
    if ending is None or ending.updates != _updates(storage):
        return True
    if ending.shapes != _shapes(storage):
        return False
    now = averaging.sampled(storage, ending.sample)
    return all(_is_same_or_cast(now[index], was) for index, was in ending.sample.items())


def _is_same_or_cast(now: np.ndarray, was: np.ndarray) -> bool:
    narrow = was.astype(np.float32)
    forms = was, narrow, NUMPY.round_bfloat16(narrow), NUMPY.round_float16(narrow)
    return any(np.array_equal(now, form, equal_nan=True) for form in forms)


@contextlib.contextmanager
def evaluating(storages: Iterable[Storage]) -> Iterator[None]:
    """Lend a host the weights to evaluate with, in a run or after it."""
    with contextlib.ExitStack() as stack:
        for storage in [*filter(is_average_current, storages)]:
            stack.enter_context(averaging.swapped_in(storage))
        yield


def take_average(storage: Storage) -> None:
    """Put the average into the model for good, if the spec says that a run ends on it."""
    if averaging.ends_on_average(storage.plan.spec):
        averaging.overwrite(storage, storage.plan.trained)
