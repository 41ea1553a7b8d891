"""Finds the chains that draw random numbers, which get no owner.

Owners with one seed would give different matrices the same noise, and their generators would drift
apart. Only a chain that cannot be recorded can draw.
"""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from optiframe.plan.plan import Plan
from optiframe.step import recording, sections, totals
from optiframe_torch import capture, ops
from optiframe_torch.slots import work_dtype


class _WithoutDraws(TorchDispatchMode):
    """Stops before a draw, so that no generator moves, not even one that a rule keeps."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            raise RuntimeError("a draw")
        return function(*args, **(kwargs or {}))


def may_draw(plan: Plan, index: int, param: Tensor) -> bool:
    """Whether a first update on made-up arrays draws, or fails and so leaves that open."""
    if not isinstance(recording.chain(plan, index, coded=False), str):
        return False
    if (key := (may_draw, sections.of(plan, index))) not in plan.recordings:
        states = random.getstate(), np.random.get_state()
        try:
            with refused(param.device):
                _try(plan, index, param)
            plan.recordings[key] = False
        except torch.OutOfMemoryError:  # The other ranks may come to another answer.
            raise
        except Exception:  # A user's code may raise anything.
            plan.recordings[key] = True
            random.setstate(states[0])
            np.random.set_state(states[1])
    return bool(plan.recordings[key])


@torch.no_grad()
def _try(plan: Plan, index: int, param: Tensor) -> None:
    cut, cohort = sections.of(plan, index), plan.cohort_of[index]
    assert cohort is not None
    x = torch.randn(cut.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(param.device, work_dtype(param))
    xp = ops.Replaying(x.device, x.dtype, False)
    arrays = {name: slot.first_value(xp, x) for name, slot in plan.declared(index).items()}
    arrays |= {recording.PARAM: x, recording.GRADIENT: x.flip(0)}
    scalars = sections.named(recording.first_scalars(plan, cohort))
    scalars |= {name: 1.0 for names in totals.rounds(plan) for name in names}
    with ops.without_autocast(x.device.type), _WithoutDraws():
        cut.middle.run(xp, arrays | cut.before.run(xp, arrays, scalars), scalars)


@contextlib.contextmanager
def refused(device: torch.device) -> Iterator[None]:
    """Raise if a global generator moves inside, as for a chain that begins to draw only later."""
    before = _states(device)
    yield
    if _states(device) != before:
        raise RuntimeError(
            "a rule or stage drew random numbers in this update, but not in its first, so its "
            "matrices were shared out among the ranks and would get the same noise. Draw in every "
            "update, and multiply by 0 where no noise is wanted."
        )


def _states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta") and not capture.is_capturing():
        states.append(torch.get_device_module(device).get_rng_state(device))
    of_torch = (x.numpy().tobytes() for x in states)
    return [random.getstate(), pickle.dumps(np.random.get_state()), *of_torch]
