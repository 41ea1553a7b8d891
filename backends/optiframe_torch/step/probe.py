"""Tries a device's kernels on scratch tensors, beside torch's operations, before they are used."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from optiframe.compiler.graph import REARRANGEMENTS, Graph
from optiframe.errors import OptiframeWarning
from optiframe.params import ParamInfo
from optiframe.plan.plan import STEP, Plan
from optiframe.state.written import Written
from optiframe_torch.counts.device import DeviceState
from optiframe_torch.counts.entries import Entries
from optiframe_torch.step import kernels
from optiframe_torch.step.on_device import DeviceExecutor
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
    """The trial has one parameter for each set of programs.

    Calls amplify rounding, so a sound kernel would seem to disagree. Theirs need only run.
    """
    tile, problem = kernels.gpu_module("target").tile, None
    chosen: dict[bool, dict[Any, int]] = {}
    for index, path in route.compiled.paths.items():
        levels = [level for schedule in path.schedules.values() for level in schedule.levels]
        kinds = tuple((x.program, tile(x, 0)) for level in levels for x in level.passes)
        chosen.setdefault(any(level.calls for level in levels), {}).setdefault(kinds, index)
    for has_calls, each in chosen.items():
        if (
            not problem
            and (key := (state.device, *each, whole_step and whole_step.source)) not in _passed
        ):
            paths, indices = route.compiled.paths, sorted(each.values())
            infos = {i: _small(plan.infos[i], paths[i].chain.update.graph) for i in indices}
            if not (problem := _problem(plan, infos, route.params, state, not has_calls)):
                _passed.add(key)
    if not problem:
        return
    kernels.failures[state.device] = f"the GPU kernel {problem}"
    warnings.warn(
        f"optiframe's kernel for {state.device} {problem}. Steps there now use torch's operations, "
        "which give the right numbers more slowly.",
        OptiframeWarning,
        stacklevel=2,
    )


def _problem(
    plan: Plan,
    infos: dict[int, ParamInfo],
    params: Sequence[Tensor],
    like: DeviceState,
    compares: bool,
) -> str | None:
    try:
        trial = plan.of_some(infos), [params[index] for index in infos], like
        start, expected = _run(*trial, with_kernels=False)
    except Exception:  # A user's rule need not work for the stand-ins' shapes.
        return None
    try:
        _, found = _run(*trial, with_kernels=True)
    except Exception as error:  # Compilers and drivers raise all kinds.
        return f"failed ({type(error).__name__}: {str(error).strip()[-300:]})"
    wrong = {key[1] for key, x in found.items() if _differs(x, expected[key], start.get(key))}
    return f"disagrees with torch on {', '.join(sorted(wrong))}" if compares and wrong else None


def _small(info: ParamInfo, graph: Graph) -> ParamInfo:
    """A stand-in for a parameter. Where its axes do not matter, it has `_SIZE` elements."""
    if info.shape and all(
        node.shape in ((), info.shape) and node.op not in REARRANGEMENTS for node in graph.nodes
    ):
        lengths = [min(length, 2) for length in info.shape[:-1]]
        return info.resized((*lengths, max(_SIZE // math.prod(lengths), 2)))
    is_small = math.prod(info.shape) <= _SIZE**2
    return info if is_small else info.resized([min(length, _SIZE) for length in info.shape])


@torch.no_grad()
def _run(
    plan: Plan, real: Sequence[Tensor], like: DeviceState, with_kernels: bool
) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
    """Make three updates. Return the first weights, and the last weights and state."""
    generator, members = torch.Generator().manual_seed(0), like.members
    lead = () if members is None else (members,)

    def draw(index: int, scale: float) -> Tensor:
        values = torch.randn(lead + plan.infos[index].shape, generator=generator, device="cpu")
        return (values * scale).to(like.device, real[index].dtype)

    params = [draw(i, 0.01) for i in range(len(real))]
    start = {(i, "the weights"): x.clone() for i, x in enumerate(params)}
    held, executor, state = Entries(members), DeviceExecutor(members, None), dict[Any, Any]()
    written = [Written({**each.values, "lr": _RATE}) for each in like.settings.written]
    for count in (0, 1, _before_all_periods(plan)):
        entries = held.read(plan, params, state)
        if count > 1:
            held.device.tallies.write(plan.trained, {STEP: count})
            held.device.write_counters(dict.fromkeys(("step", *plan.units), count))
        if plan.spec.accumulate > 1:
            held.device.write_counters({"pending": plan.spec.accumulate - 1})
        held.device.settings.upload(plan, written, [{}] * len(written))
        grads = [draw(i, 0.1) for i in range(len(real))]
        with contextlib.nullcontext() if with_kernels else kernels.turned_off(like.device):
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
