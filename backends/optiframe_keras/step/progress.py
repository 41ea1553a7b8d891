"""Reports a Keras run that does not train: in eager code, in a graph and at the end of `fit`."""

import warnings
from typing import Any

import numpy as np

from optiframe.base.ops import Array
from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import IN_A_ROW
from optiframe.state import life
from optiframe_keras.state.storage import KerasStorage
from optiframe_keras.state.variables import read


def watch(storage: KerasStorage, stepper: Any) -> None:
    """Check after a step that the run still trains."""
    if stepper.is_tracing():
        stepper.watch_when_run()
    else:
        life.watch(storage)


def count_overflow(storage: KerasStorage, stepper: Any, is_overflow: Array) -> None:
    """Keras 2's loss scale shows us a gradient that it will drop. That counts as a skip."""
    xp, variable = storage.xp, storage.counts.counters[IN_A_ROW]
    count = read(variable)
    added = xp.cast(xp.both(is_overflow, count >= 0), count)  # Negative inside `averaged()`.
    storage.assign(variable, count + added)
    watch(storage, stepper)


def look_after_fit(storage: KerasStorage) -> None:
    """Warn of skips after `fit`. A compiled step reports no single skip, and XLA cannot raise."""
    if storage.traced_settings() or not storage.params:
        return
    life.watch(storage, now=True, raises=False)
    counters = {name: storage.to_numpy(x) for name, x in storage.read_counters().items()}
    skips = int(np.min(counters[IN_A_ROW]))
    least = 2 if np.any(counters["step"]) else 1  # A loss scale overflows now and then by design.
    if least <= skips < storage.plan.spec.max_skips:
        cause = f"fit skipped its last {skips} updates, whose gradients were not finite"
    elif not any(np.any(counters.get(name)) for name in ("step", "pending", IN_A_ROW)):
        cause = "fit made no update: it had no batch, or a loss scale dropped every gradient"
    else:
        return
    warnings.warn(
        f"{cause}. Look for a NaN or an infinity in the data, the weights or the loss.",
        OptiframeWarning,
        stacklevel=3,
    )
