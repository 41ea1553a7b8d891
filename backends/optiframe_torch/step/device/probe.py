"""Tries a device's kernels on scratch tensors, beside torch's operations, before they are used."""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from optiframe.errors import OptiframeWarning
from optiframe.plan.plan import STEP, Plan
from optiframe.stages.noise import PLACE
from optiframe.state.written import Written
from optiframe_torch.step import kernels, sharding
from optiframe_torch.step.device.executor import DeviceExecutor
from optiframe_torch.step.device.state import DeviceState
from optiframe_torch.step.entries import Entries
from optiframe_torch.step.route import Route

_SIZE = 1536
"""The elements of a scratch tensor: one and a half of the kernel's blocks."""
_ODD_SHARE = 0.02
"""The share of elements that may differ. Rounding flips a few signs or ties; a fault hits many."""
_RATE, _LATER = 0.01, 1000
"""The trial's rate, and about the count at which its last update comes.

A run may start at a rate of 0, which would show nothing. The late update is in or after any
warm-up.
"""
_passed: set[Any] = set()


def check(plan: Plan, route: Route, whole_step: Any, state: DeviceState) -> None:
    launch = route.on_gpu
    key = (state.device, launch.kinds, whole_step and whole_step.source)
    if key in _passed:
        return
    start, expected = _run(plan, route.params, launch.rows, state, with_kernels=False)
    try:
        _, found = _run(plan, route.params, launch.rows, state, with_kernels=True)
        wrong = {name for name, x in found.items() if _differs(x, expected[name], start.get(name))}
        problem = wrong and f"disagrees with torch on {', '.join(sorted({n for _, n in wrong}))}"
    except Exception as error:  # Compilers and drivers raise all kinds.
        problem = f"failed ({type(error).__name__}: {str(error).strip()[-300:]})"
    if not problem:
        _passed.add(key)
        return
    kernels.failures[state.device] = f"the GPU kernel {problem}"
    warnings.warn(
        f"optiframe's kernel for {state.device} {problem}. Steps there now use torch's operations, "
        "which give the right numbers more slowly.",
        OptiframeWarning,
        stacklevel=2,
    )


@torch.no_grad()
def _run(
    plan: Plan,
    real: Sequence[Tensor],
    chosen: Collection[int],
    like: DeviceState,
    with_kernels: bool,
) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
    """Make three updates. Return the first weights, and the last weights and state."""
    generator, members = torch.Generator().manual_seed(0), like.members
    lead = () if members is None else (members,)

    def draw(index: int, scale: float, is_dense: bool = True) -> Tensor:
        values = torch.randn(*lead, _SIZE, 2, generator=generator, device="cpu") * scale
        values = values.to(like.device, sharding.local(real[index]).dtype)[..., 0]
        return values.contiguous() if is_dense else values  # No kernel takes a strided tensor.

    params = [draw(i, 0.01, with_kernels and i in chosen) for i in range(len(real))]
    start = {(i, "the weights"): x.clone() for i, x in enumerate(params)}
    held, executor, state = Entries(members), DeviceExecutor(members, None), dict[Any, Any]()
    written = [Written({**each.values, "lr": _RATE}) for each in like.settings.written]
    for count in (0, 1, _before_all_periods(plan)):
        entries = held.read(plan, params, state)
        # The plan would make this slot in the real parameter's shape.
        if plan.spec.gradient_noise:
            for i in chosen:
                entries[i][PLACE] = torch.arange(_SIZE, device=like.device).repeat(*lead, 1)
        if count > 1:
            held.device.tallies.write(plan.trained, {STEP: count})
            held.device.write_counters(dict.fromkeys(("step", *plan.units), count))
        if plan.spec.accumulate > 1:
            held.device.write_counters({"pending": plan.spec.accumulate - 1})
        held.device.settings.upload(plan, written, [{}] * len(written))
        grads = [draw(i, 0.1) if i in chosen else None for i in range(len(real))]
        executor.run_on(held.device, plan, params, grads, entries, reports=False)
    last = {(i, "the weights"): x for i, x in enumerate(params)}
    last |= {
        (i, n): x for i, e in enumerate(entries) for n, x in e.items() if isinstance(x, Tensor)
    }
    return start, last | {(None, name): x for name, x in held.device.counters.items()}


def _before_all_periods(plan: Plan) -> int:
    """A count after which every periodic stage acts in the next update."""
    numbers = (x for stage in plan.stages for x in msgspec.structs.astuple(stage))
    period = math.lcm(*(x for x in numbers if type(x) is int and x > 0))
    count = period * math.ceil(_LATER / period) - 1
    return 0 if plan.unchecked else min(count, 2**40)  # A user's function may not reach that far.


def _differs(found: Tensor, expected: Tensor, start: Tensor | None) -> bool:
    a, b = found.double(), expected.double()
    share = 0.1 if expected.dtype == torch.int16 else 1e-3  # A remainder holds the last digits.
    moved = share * (b if start is None else b - start.double()).abs().mean()
    rounding = 4 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    close = ((a - b).abs() <= moved + rounding * b.abs()) | (a == b) | (a.isnan() & b.isnan())
    return bool((~close).double().mean() > _ODD_SHARE)
