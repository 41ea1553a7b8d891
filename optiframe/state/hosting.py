"""What the adapters of all trainers do with their optimizers, on any backend's `Storage`."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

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


class Evaluation:
    """Lends a host the weights to evaluate with, in a run and after it."""

    def __init__(self, storages: Sequence[Storage] = ()) -> None:
        self.storages = [storage for storage in storages if storage.plan.has_average]
        self._left: Any = None

    def end_run(self) -> None:
        """Take note of the weights, since a load would leave the average behind."""
        self._left = self._samples()

    def _samples(self) -> list[dict[int, np.ndarray]]:
        return [averaging.sampled(storage, storage.swappable()) for storage in self.storages]

    @property
    def is_current(self) -> bool:
        """Whether the average still belongs to the model's weights."""
        if self._left is None:
            return True
        pairs = zip(self._left, self._samples(), strict=True)
        return all(np.array_equal(x, now.get(i, ())) for was, now in pairs for i, x in was.items())

    @contextlib.contextmanager
    def weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for storage in self.storages if self.is_current else ():
                stack.enter_context(averaging.swapped_in(storage))
            yield

    def take_average(self) -> None:
        """Put the average into the model for good, where the spec says that a run ends on it."""
        for storage in self.storages:
            average = storage.plan.spec.moving_average
            if average and average.overwrite_on_finalize:
                averaging.overwrite(storage, storage.plan.trained)
