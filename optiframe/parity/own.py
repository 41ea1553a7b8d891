"""The check on a person's own networks: giving them equal weights, and judging their gaps."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import trees
from optiframe.base.ops import to_numpy
from optiframe.checkpoint import state
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Confirmed, Names, read_names
from optiframe.comparing.views import View
from optiframe.errors import OptiframeWarning, SpecError, listed
from optiframe.optimizer import Optimizer
from optiframe.parity import rounding, warmup
from optiframe.parity.builtin import TOLERANCES
from optiframe.parity.report import Report
from optiframe.parity.stages import PER_STEP, STAGES, Run, Trainee
from optiframe.spec import Spec

_FORWARD = 0.01
"""Of the tolerance. A difference in the forward pass is often larger in the gradients."""
_LEAST = 30
"""So many roundings are allowed in any case."""
_HINTS = {
    "forward": "Look at the layers' defaults, such as a norm's epsilon, at padding and at dropout.",
    "gradients": "Look for a stopped gradient, a frozen layer or a custom derivative.",
    "update": "optiframe.explain shows what the spec does to each network's parameters.",
}


class Task(NamedTuple):
    networks: Sequence[Any]
    losses: Sequence[Callable[..., Any]]
    batch: Sequence[Any]
    names: Sequence[Names | None]
    flatten: Sequence[Flatten | None]
    """Both have an item for each network after the first."""


def measure(
    spec: Spec, task: Task, steps: int, dtype: str | None, tolerance: float | None
) -> Report:
    """`dtype`, if given, is what the networks must have."""
    if spec.needs_loss:
        raise SpecError(
            f"{spec.needs_loss} takes its own steps, so it is checked without networks."
        )
    spec, notes = warmup.skipped(spec, steps, PER_STEP)
    with _with_equal_weights(task) as (networks, views):
        trainees = [Trainee(spec, *pair) for pair in zip(networks, views, strict=True)]
        dtype = _common_dtype(trainees, dtype)
        batch = trees.mapped(lambda x: _as_array(x, dtype), task.batch)
        run = Run(spec, trainees, dtype)
        with contextlib.ExitStack() as stack:
            for trainee in trainees:
                stack.enter_context(trainee.optimizer.driver.full_products())
            for _ in range(steps):
                run.step(task.losses, batch)
    if not run.scales["update"].any():
        raise ValueError(
            f"the weights did not move in {steps} steps, so there is nothing to compare"
        )
    limit = TOLERANCES[dtype] if tolerance is None else tolerance
    of_update, said = rounding.widened(limit, run.of_rounding) if tolerance is None else (limit, [])
    of_forward = max(limit * _FORWARD, _LEAST * float(np.finfo(dtype).eps))
    return _report(run, dtype, (of_forward, limit, of_update), notes + said)


@contextlib.contextmanager
def _with_equal_weights(task: Task) -> Iterator[tuple[list[Any], list[View]]]:
    """Networks are trained in place, since a loss may refer to them, and then put back."""
    keepers = [Optimizer("sgd", network) for network in task.networks]
    if frozen := [x.info.name for keeper in keepers for x in keeper.driver.untrained().frozen]:
        raise ValueError(
            f"networks: an optimizer cannot reach the frozen {listed(frozen)}, to give them equal "
            "weights. Make them trainable, and freeze them in the spec."
        )
    saved = [keeper.state_dict(params=True) for keeper in keepers]
    first, *others = map(View.of, task.networks)
    try:
        for keeper, names, flatten in zip(keepers[1:], task.names, task.flatten, strict=True):
            # Running statistics are not compared, so a network may come without them.
            state.import_state(
                keeper.driver, keeper.backend, saved[0], names, flatten, strict=False
            )
        confirmed = [Confirmed(read_names(x)) for x in task.names]  # Loading has checked them.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptiframeWarning)  # Loading has given them.
            views = [
                first,
                *map(View.paired_with, others, [first] * len(others), confirmed, task.flatten),
            ]
        yield [keeper.params for keeper in keepers], views
    finally:
        for keeper, own in zip(keepers, saved, strict=True):
            keeper.load_state_dict(own)


def _common_dtype(trainees: Sequence[Trainee], wanted: str | None) -> str:
    params = (x for trainee in trainees for x in trainee.storage.read_params())
    found = {re.findall(r"b?float\d+|$", str(x.dtype))[0] for x in params}
    if len(found) > 1 or not found <= ({wanted} if wanted else TOLERANCES.keys()):
        raise ValueError(
            f"dtype: the networks are in {' and '.join(sorted(found))}; expected all of them in "
            + (wanted or "float32, or all in float64")
        )
    return found.pop()


def _as_array(value: Any, dtype: str) -> Any:
    if not hasattr(value, "shape"):
        return value
    array = np.asarray(to_numpy(value))
    return array.astype(dtype) if array.dtype.kind == "f" else array


def _report(run: Run, dtype: str, limits: Sequence[float], notes: list[str]) -> Report:
    backends = [trainee.optimizer.backend for trainee in run.trainees]
    labels = [f"{x} {i + 1}" if backends.count(x) > 1 else x for i, x in enumerate(backends)]
    gaps = {stage: np.array(run.gaps[stage]) for stage in STAGES}
    if len(run.losses) > 1:  # One step alone may have met the kink of a ReLU.
        every = gaps["gradients"]
        gaps["gradients"] = np.minimum(every, np.concatenate([every[1:], every[-2:-1]]))
    by_step = np.max([x.max(axis=-1) for x in gaps.values()], axis=0)
    report = Report(
        dtype,
        max(limits),
        dict(zip(labels, np.transpose(run.losses).tolist(), strict=True)),
        dict(zip(labels[1:], by_step.max(axis=0).tolist(), strict=True)),
        dict(zip(labels[1:], by_step.T.tolist(), strict=True)),
        tuple(notes),
        forward_tolerance=limits[0],
    )
    for step in range(len(run.losses)):
        for stage, limit in zip(STAGES, limits, strict=True):
            if (found := gaps[stage][step]).max() > limit:
                other, tensor = np.unravel_index(found.argmax(), found.shape)
                size = f"There {labels[other + 1]} differs by {found.max():.1e}, and the limit is"
                return dataclasses.replace(
                    report,
                    parted_first=stage,
                    first_step=step + 1,
                    first_tensor=None
                    if stage == "forward"
                    else run.trainees[0].view.infos[tensor].name,
                    notes=(f"{size} {limit:.0e}. {_HINTS[stage]}", *notes),
                )
    return report
