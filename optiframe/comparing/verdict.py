"""The comparison from start to end: the verdict, then the causes."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from optiframe.checkpoint.names import Names
from optiframe.comparing import causes
from optiframe.comparing.pair import Pair, models_of
from optiframe.comparing.report import Comparison
from optiframe.comparing.sides import Side
from optiframe.errors import OptiframeWarning

PATIENCE = 2
"""Seconds until a progress bar shows."""
_SCALES = (1.0, 100.0)
"""Sides that agree run again on larger gradients, which reach a high clipping limit."""
_BLIND = 0.01
"""A comparison that cannot see a gap of this size proves nothing."""


def compare(
    a: Any,
    b: Any,
    params: Any = None,
    steps: int = 50,
    *,
    tolerance: float = 1e-5,
    names: Names | None = None,
    quiet: bool = False,
) -> Comparison:
    """Run two optimizers in float64 on the same gradients, and tell why they differ, if they do.

    Each side is a spec in any form, a config, a Keras optimizer, an optax transformation, a torch
    optimizer or scheduler, or a function from torch parameters to one or to both. Nothing that is
    passed is changed.

    `params` is the model whose names and shapes to use, or a pair with one for each side; `names`
    pairs their layers as in `Optimizer.load`. The sides agree if no tensor's gap ever exceeds
    `tolerance` times the distance that it travels. Long work shows a progress bar, unless `quiet`.
    """
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps: got {steps!r}, expected a whole number >= 1")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance: got {tolerance!r}, expected a number above 0")
    sides = Side.of(a, "a"), Side.of(b, "b")
    models = models_of(params, sides)
    if names and len(models) == 1:
        raise ValueError("names: it pairs the layers of two models, given as params=(a's, b's)")
    agreed: list[Comparison] = []
    for scale in _SCALES:
        with _bar("running", "step", quiet, steps) as bar:
            pair = Pair(sides, models, names, steps, scale)
            pair = pair.small() if agreed else pair
            report = _verdict(pair, tolerance, bar.update)
        if not report.passed:
            with _bar("looking for causes", "run", quiet) as bar:
                return causes.explained(report, pair, bar.update)
        agreed.append(report)
    notes = (*agreed[0].notes, *causes.unseen(pair))
    for note in notes:
        warnings.warn(f"the two agree here, but {note}", OptiframeWarning, stacklevel=2)
    return dataclasses.replace(agreed[0], notes=(*notes, *causes.beyond(pair)))


def _bar(title: str, unit: str, quiet: bool, total: int | None = None) -> tqdm:
    return tqdm(desc=title, unit=unit, total=total, delay=PATIENCE, leave=False, disable=quiet)


def _verdict(pair: Pair, tolerance: float, tick: Callable[[], object]) -> Comparison:
    by_tensor, whole, resolution = pair.gaps(tick)
    names = [info.name for info in pair.trial.view.infos]
    parted = np.flatnonzero((by_tensor > tolerance).any(axis=1))
    notes = []
    if resolution > tolerance and not parted.size:
        notes = [f"one side rounds its weights so that a gap below {resolution:.0e} would not show"]
        if resolution > _BLIND:
            raise ValueError(f"{notes[0]}. Compare at a larger rate, or on more steps.")
    return Comparison(
        notes=tuple(notes),
        titles=(pair.labels[0].title, pair.labels[1].title),
        tolerance=tolerance,
        gradient_scale=pair.trial.scale,
        first_step=int(parted[0]) + 1 if parted.size else None,
        first_tensor=names[by_tensor[parted[0]].argmax()] if parted.size else None,
        gap=float(whole[-1]),
        gaps=dict(zip(names, by_tensor.T.tolist(), strict=True)),
    )
