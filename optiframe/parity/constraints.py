"""Compares the constraints on two networks' weights, such as Keras's `kernel_constraint`.

They belong to the update, but copies of a person's optimizers step on weights that have none.
"""

from collections.abc import Sequence

import numpy as np

from optiframe.compare.views import View
from optiframe.parity import values
from optiframe.parity.network import Network
from optiframe.parity.report import Cause, Place

_SIZES = (1e-3, 1.0, 1e3)
"""Weights of these sizes also meet the limits that a run reaches only late."""


def effects(network: Network) -> np.ndarray | None:
    """What its constraints make of fixed weights, in a row for each size. None without any."""
    if not network.constraints:
        return None
    return np.stack([network.constrained(row) for row in _weights(network.view)])


def compare(
    view: View, found: Sequence[np.ndarray | None], labels: Sequence[str], limit: float
) -> Place | None:
    """The first parameter on which the two networks' `effects` differ."""
    if all(x is None for x in found):
        return None
    free = _weights(view)
    first, port = (free if x is None else x for x in found)
    for rows in zip(first, port, strict=True):
        for info, a, b in zip(view.infos, *map(view.split, rows), strict=True):
            if info.name not in view.untrained and (gap := values.gap(a, b)) > limit:
                text = f"The weights part as soon as {info.name} reaches a limit."
                difference = f"{labels[0]} and {labels[1]} do not limit {info.name} alike"
                fix = "Give the port the same constraint, or take it off both for the check."
                return Place(
                    info.name, text, (Cause("constraint", None, None, difference, fix),), gap
                )
    return None


def _weights(view: View) -> np.ndarray:
    """Recordings hold the effects on these, so they cannot change."""
    return np.outer(_SIZES, np.sin(np.arange(1.0, sum(view.sizes) + 1)))
