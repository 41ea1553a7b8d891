"""What rounding alone does to the reference, by which a rule that amplifies it is judged."""

from typing import Any

import numpy as np

MARGIN = 10
"""A backend rounds in more places than `jittered` does."""
MOST = 1e-3
"""Where rounding alone moves the reference by more, a check would prove little."""


def jittered(array: Any, dtype: str, random: np.random.Generator) -> np.ndarray:
    """In float64, with each element off by about one rounding of `dtype`."""
    array = np.asarray(array, np.float64)
    return array * (1 + float(np.finfo(dtype).eps) * random.uniform(-1, 1, array.shape))


def widened(tolerance: float, gap: float) -> tuple[float, list[str]]:
    """The tolerance for a run whose reference rounding moves by `gap`, and a note if it grew."""
    if not MARGIN * gap > tolerance:
        return tolerance, []
    said = f"Rounding alone moves this spec's reference by {gap:.1e}"
    if not gap <= MOST:
        return tolerance, [f"{said}, which is too much to judge by. Check it in float64."]
    return MARGIN * gap, [f"{said}, so the tolerance is {MARGIN} times that."]
