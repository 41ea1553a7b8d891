"""The check on the task's network: each backend against the NumPy reference."""

import math
from collections.abc import Sequence

from optiframe import backend as registry
from optiframe.errors import not_installed
from optiframe.parity import rounding, task, training, warmup
from optiframe.parity.report import Report
from optiframe.parity.training import Step
from optiframe.plan import checks
from optiframe.spec import Spec

TOLERANCES = {"float64": 1e-8, "float32": 1e-3}


def measure(
    spec: Spec, backends: Sequence[str] | None, steps: int, dtype: str, tolerance: float | None
) -> Report:
    names = [backends] if isinstance(backends, str) else backends or registry.installed()
    if not names:
        raise not_installed("torch, TensorFlow or JAX", "all")
    networks = {name: registry.load(name).parity_network for name in names}
    spec = checks.for_stand_ins(spec, list(task.initial_weights(0)))
    spec, notes = warmup.skipped(spec, steps, training.PER_STEP)
    if tolerance is None:
        reference, gap = _while_steady(spec, steps, dtype)
        tolerance, said = rounding.widened(TOLERANCES[dtype], gap)
        if len(reference) < steps:
            notes.append(
                f"It ends after step {len(reference)}: in the next, rounding alone moves the "
                f"reference by more than {rounding.MOST:g}."
            )
        notes += said
    else:
        reference = list(training.train(task.network, spec, steps, "float64"))
    if not 0 < (travelled := reference[-1].travelled) < math.inf:
        outcome = "did not move" if travelled == 0 else "diverged"
        raise ValueError(f"the weights {outcome} in {steps} steps, so there is nothing to compare")
    losses, gaps = {"numpy": [step.loss for step in reference]}, {}
    for name, network in networks.items():
        run = list(training.train(network, spec, len(reference), dtype))
        losses[name] = [step.loss for step in run]
        gaps[name] = [
            step.distance(theirs) / travelled for step, theirs in zip(run, reference, strict=True)
        ]
    differences = {name: x[-1] for name, x in gaps.items()}
    return Report(dtype, tolerance, losses, differences, gaps, tuple(notes))


def _while_steady(spec: Spec, steps: int, dtype: str) -> tuple[list[Step], float]:
    """The reference's steps until rounding would lead it astray, and how far it has by then."""
    runs = (
        training.train(task.network, spec, steps, "float64"),
        training.train(training.rounding_otherwise, spec, steps, dtype),
    )
    kept: list[Step] = []
    gap = 0.0
    for exact, jittered in zip(*runs, strict=True):
        now = (distance := jittered.distance(exact)) and distance / (exact.travelled or math.nan)
        if not now <= rounding.MOST and gap <= rounding.MOST and kept and kept[-1].travelled:
            break
        kept.append(exact)
        gap = now
    return kept, gap
