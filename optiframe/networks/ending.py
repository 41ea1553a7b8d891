"""The end of a `fit`: the last window of an accumulation, and the average in the weights' place.

`chosen` has one flag for each member; a single network counts as one member.
"""

import numpy as np

from optiframe.backend.problem import DriverProblem
from optiframe.base import interrupts
from optiframe.base.ops import NUMPY
from optiframe.optimizer import Optimizer
from optiframe.plan.plan import SEEN, SUM
from optiframe.state import averaging, buffers, compact, life


def _pending(optimizer: Optimizer) -> np.ndarray:
    """For each member, the number of gradients that are summed and not yet applied."""
    storage = optimizer.driver.storage
    if optimizer.spec.accumulate == 1:
        return np.zeros(storage.members or 1, int)
    return np.reshape(storage.to_numpy(storage.read_counters()["pending"]), -1)


def changes_weights(optimizer: Optimizer) -> bool:
    return averaging.ends_on_average(optimizer.spec) or bool(_pending(optimizer).any())


def apply_last_window(optimizer: Optimizer, chosen: np.ndarray) -> np.ndarray:
    """Update on the mean of the gradients summed so far. Return which members had any.

    The sums are scaled to those of a whole window, and a gradient of zero closes it.
    """
    driver, pending = optimizer.driver, _pending(optimizer)
    due: np.ndarray = chosen & (pending > 0)
    if not due.any():
        return due
    storage, calls = driver.storage, optimizer.spec.accumulate
    seen = storage.to_numpy(storage.read_tallies()[SEEN]).reshape(len(due), -1)[due].any(axis=0)
    scale = np.where(due, calls / np.maximum(pending, 1), 1.0)
    zeros: list[np.ndarray | None] = [None] * len(seen)
    has_max_norm = optimizer.spec.multi_step and optimizer.spec.multi_step.max_norm
    problem = DriverProblem(driver, float, (), None) if has_max_norm else None
    start = problem and problem.weights()
    with interrupts.deferred():
        for index in filter(seen.__getitem__, storage.plan.trained):
            total = storage.to_numpy(storage.read_slots(index)[SUM])
            factor = scale.reshape(storage.lead + (1,) * (total.ndim - len(storage.lead)))
            storage.write_slots(index, {SUM: np.asarray(total * factor, total.dtype)})
            zeros[index] = np.zeros_like(total)
        storage.write_counters({"pending": np.where(due, calls - 1, pending).reshape(storage.lead)})
        storage.is_solving = True  # A solver would evaluate the loss, but the gradients are known.
        try:
            optimizer.step(zeros, active=due if storage.members else None)
        finally:
            storage.is_solving = False
        if problem:
            problem.settings()[2]["multi_step"].shorten(problem, start)
    return due


def take_average(optimizer: Optimizer, chosen: np.ndarray) -> None:
    """Under `overwrite_on_finalize`, put the averaged weights into the network for good."""
    if not averaging.ends_on_average(optimizer.spec):
        return
    storage = optimizer.driver.storage
    if chosen.all():
        averaging.overwrite(storage, storage.plan.trained)
        return
    params, state = [*map(storage.to_numpy, storage.read_params())], life.snapshot(storage)
    with interrupts.deferred():
        buffers.overwrite(storage, None, chosen)
        with buffers.left_out(storage):
            averaging.overwrite(storage, storage.plan.trained)
        pairs = zip(map(storage.to_numpy, storage.read_params()), params, strict=True)
        storage.write_params([NUMPY.select(chosen, new, old) for new, old in pairs])
        for index, (new, old) in enumerate(
            zip(life.snapshot(storage).slots, state.slots, strict=True)
        ):
            slots = {name: NUMPY.select(chosen, new[name], old[name]) for name in old}
            storage.write_slots(index, compact.to_store(storage.plan.codes(index), slots))
