"""The state of the optax transformations around ours, such as an injected rate or a count.

That state affects the next step, so a file can be loaded only into the same transformations.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optiframe.backend import Driver
from optiframe.backend.driver import Surroundings
from optiframe.checkpoint.fitting import same_shape
from optiframe.errors import CheckpointError, OptiframeWarning, listed


def is_complete(saved: Mapping[str, Any]) -> bool:
    """False for state from before format 4, which has no buffers or surroundings to give."""
    return "surroundings" in saved


def exported(driver: Driver, with_params: bool) -> dict[str, Any]:
    read, (needed, optional) = driver.storage.to_numpy, driver.surroundings
    kept = {name: read(x) for name, x in optional.items() if with_params or not np.ndim(x)}
    return {"surroundings": {"needed": {n: read(x) for n, x in needed.items()}, "optional": kept}}


def imported(saved: Mapping[str, Any], driver: Driver, changed: Iterable[str]) -> Surroundings:
    """The arrays that are to replace the driver's surroundings.

    `changed` lists the settings in which the spec differs from the saved one. An injected number
    that has the new value of such a setting is kept.
    """
    held = driver.surroundings
    if not is_complete(saved):
        if held.needed:
            warnings.warn(
                "this file is of an earlier release, which did not save the transformations around "
                f"optiframe's. Set {listed(held.needed)} as the run had them.",
                OptiframeWarning,
                stacklevel=3,
            )
        return Surroundings()
    theirs = Surroundings(**saved["surroundings"])
    if theirs.needed.keys() != held.needed.keys():
        there, here = (listed(x.needed) or "nothing" for x in (theirs, held))
        raise CheckpointError(
            f"the optax transformations around optiframe's held {there} in the saved run, and hold "
            f"{here} here, so the next step would be another. Load into the same chain, or move "
            "what they do into the spec. To leave them out, pass only optiframe's part as state=, "
            "on the side that has them."
        )
    for name, x in theirs.needed.items():
        same_shape(name, np.shape(x), np.shape(held.needed[name]))
    fitting = {
        name: np.asarray(x)
        for name, x in theirs.optional.items()
        if name in held.optional and np.shape(x) == np.shape(held.optional[name])
    }
    stated = [np.float32(driver.plan.nominals[key]) for key in changed]
    needed = {name: np.asarray(x) for name, x in theirs.needed.items()}
    for name, x in held.needed.items():
        is_injected = "hyperparams" in name.split("/") and not np.ndim(x)
        if is_injected and np.float32(x) in stated:
            needed[name] = np.asarray(x)
    return Surroundings(needed, fitting)
