"""torch.optim.lr_scheduler, for a scheduler that is stepped after every update."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from optiframe.base.fields import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    choose,
    invalid,
    join,
    spelt_by,
)
from optiframe.dialects import curves
from optiframe.dialects.curves import Data, curve
from optiframe.dialects.libraries import transformers_schedules
from optiframe.errors import SpecError
from optiframe.schedules import Schedule
from optiframe.schedules.curves import (
    Constant,
    Cosine,
    CosineRestarts,
    Linear,
    Piecewise,
    Polynomial,
)

FOREVER = 2**53
INTERVALS = ("step", "epoch")
"""When a scheduler is stepped, in Lightning's words."""


def _step(step_size: PositiveCount, gamma: float = 0.1, *, lr: float) -> Data:
    return curve("step", peak=lr, period=step_size, gamma=gamma)


def _multi_step(milestones: tuple[Count, ...], gamma: float = 0.1, *, lr: float) -> Data:
    return curves.stepped(lr, {n: gamma**k for n, k in collections.Counter(milestones).items()})


def _constant(factor: Fraction = 1 / 3, total_iters: PositiveCount = 5, *, lr: float) -> Any:
    if total_iters == FOREVER:
        return lr * factor
    return curve("piecewise", boundaries=[total_iters], values=[lr * factor, lr])


def _linear(
    start_factor: Fraction = 1 / 3,
    end_factor: Fraction = 1.0,
    total_iters: PositiveCount = 5,
    *,
    lr: float,
    path: str,
) -> Data:
    if not start_factor:
        raise invalid(join(path, "start_factor"), start_factor, "a number above 0, as torch does")
    if end_factor == 1:  # Written as a warm-up, its nominal rate is the optimizer's.
        return curve("constant", peak=lr, warmup_start=lr * start_factor, warmup_steps=total_iters)
    return curve("linear", peak=lr * start_factor, end=lr * end_factor, steps=total_iters)


def _exponential(gamma: float, *, lr: float) -> Data:
    return curve("exponential", peak=lr, rate=gamma)


def _polynomial(total_iters: PositiveCount = 5, power: float = 1.0, *, lr: float) -> Data:
    return curve("polynomial", peak=lr, steps=total_iters, power=power)


def _cosine(T_max: PositiveCount, eta_min: float = 0.0, *, lr: float) -> Data:
    return curve("cosine", peak=lr, end=eta_min, steps=T_max, hold=False)


def _restarts(
    T_0: PositiveCount, T_mult: PositiveCount = 1, eta_min: float = 0.0, *, lr: float
) -> Data:
    return curve("cosine_restarts", peak=lr, end=eta_min, period=T_0, period_factor=T_mult)


def _lambda(lr_lambda: Any, *, lr: float, path: str) -> Data:
    if not callable(lr_lambda):
        raise invalid(join(path, "lr_lambda"), lr_lambda, "a function of the count")
    return curve("product", of=[lr, lr_lambda])


def _sequential(schedulers: Any, milestones: tuple[Count, ...], *, lr: float, path: str) -> Any:
    simple = {name: SCHEDULERS[name] for name in (*_FACTORS, *_ABSOLUTE)}
    return curves.joined(_read_all(schedulers, lr, path, simple), list(milestones))


def _chained(schedulers: Any, *, lr: float, path: str) -> Data:
    # Only `_FACTORS` multiply the current rate. The others start from the optimizer's first rate.
    return curve("product", of=[lr, *_read_all(schedulers, 1.0, path, _FACTORS)])


def _one_cycle(
    max_lr: NonNegative,
    total_steps: PositiveCount | None = None,
    epochs: PositiveCount | None = None,
    steps_per_epoch: PositiveCount | None = None,
    pct_start: Fraction = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: NonNegative = 0.85,
    max_momentum: NonNegative = 0.95,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
    three_phase: bool = False,
    *,
    path: str,
) -> tuple[Data, Data | None]:
    if not (steps := total_steps or (epochs or 0) * (steps_per_epoch or 0)):
        raise SpecError(f"{join(path, 'total_steps')}: give it, or epochs and steps_per_epoch.")
    shape = curve("one_cycle", steps=steps, pct_start=pct_start, three_phase=three_phase)
    shape["anneal_strategy"], start = anneal_strategy, max_lr / div_factor
    rate = shape | {"start": start, "peak": max_lr, "end": start / final_div_factor}
    momentum = shape | {"start": max_momentum, "peak": base_momentum, "end": max_momentum}
    return rate, momentum if cycle_momentum else None


def _cyclic(
    base_lr: NonNegative,
    max_lr: NonNegative,
    step_size_up: Positive = 2000,
    step_size_down: NonNegative | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: Positive = 1.0,
    scale_fn: Any = None,
    scale_mode: Literal["cycle", "iterations"] = "cycle",
    cycle_momentum: bool = True,
    base_momentum: NonNegative = 0.8,
    max_momentum: NonNegative = 0.9,
    *,
    path: str,
) -> tuple[Data, Data | None]:
    """torch reads `scale_mode` only beside a `scale_fn`, and `gamma` only for `exp_range`."""
    if scale_fn is not None:
        raise SpecError(f"{join(path, 'scale_fn')}: a function cannot be read. {_ATTACH}")
    shape = curve("cyclic", step_size_up=step_size_up, step_size_down=step_size_down, mode=mode)
    if mode == "exp_range":
        shape["gamma"] = gamma
    momentum = shape | {"base": max_momentum, "peak": base_momentum}
    return shape | {"base": base_lr, "peak": max_lr}, momentum if cycle_momentum else None


CYCLES: dict[str, Callable[..., Any]] = {"OneCycleLR": _one_cycle, "CyclicLR": _cyclic}
"""These rows return schedules for the rate and the momentum, and ignore the optimizer's rate."""
_ATTACH = "Leave it out, and attach it to the optimizer that to_torch returns."
_FACTORS: dict[str, Callable[..., Any]] = {
    "StepLR": _step,
    "MultiStepLR": _multi_step,
    "ConstantLR": _constant,
    "LinearLR": _linear,
    "ExponentialLR": _exponential,
    "PolynomialLR": _polynomial,
}
_ABSOLUTE: dict[str, Callable[..., Any]] = {
    "CosineAnnealingLR": _cosine,
    "CosineAnnealingWarmRestarts": _restarts,
    "LambdaLR": _lambda,
    **transformers_schedules.SCHEDULERS,
}
SCHEDULERS: dict[str, Callable[..., Any]] = {
    **_FACTORS,
    **_ABSOLUTE,
    "SequentialLR": _sequential,
    "ChainedScheduler": _chained,
}
_REFUSED = {
    "ReduceLROnPlateau": "it follows a metric",
    "MultiplicativeLR": "each rate depends on the one before",
}


def read(data: Any, lr: float, path: str, table: Mapping[str, Any] = SCHEDULERS) -> Any:
    """The schedule of the scheduler `data` on an optimizer whose rate is `lr`."""
    if not isinstance(data, Mapping):
        raise invalid(path, data, "a dict with the scheduler's name and keywords")
    keywords = dict(data)
    name = keywords.pop("name", None)
    if known := spelt_by(name, _REFUSED):
        reason = _REFUSED[known]
        raise SpecError(f"{path}: {known} cannot be a spec's schedule: {reason}. {_ATTACH}")
    require_fresh(keywords.pop("last_epoch", -1), path)
    name = choose(name, table, join(path, "name"))
    return curves.call(table[name], keywords, path, f"torch's {name}", lr=lr)


def require_fresh(last_epoch: Any, path: str) -> None:
    if last_epoch != -1:
        hint = " The count is part of the state."
        raise invalid(join(path, "last_epoch"), last_epoch, "-1", hint)


def read_with_momentum(data: Any, lr: float, path: str) -> tuple[Any, Data | None]:
    """The schedules of the rate and, if the scheduler moves it too, of the momentum."""
    interval = "step"
    if isinstance(data, Mapping):
        data = dict(data)
        interval = choose(data.pop("interval", interval), INTERVALS, join(path, "interval"))
    found = read(data, lr, path, SCHEDULERS | CYCLES)
    rate, momentum = found if isinstance(found, tuple) else (found, None)
    unit = {"unit": "epochs"} if interval == "epoch" else {}
    return rate | unit if isinstance(rate, dict) else rate, momentum and momentum | unit


def _read_all(items: Any, lr: float, path: str, table: Mapping[str, Any]) -> list[Any]:
    where = join(path, "schedulers")
    if not isinstance(items, list) or not items:
        raise invalid(where, items, "a list of schedulers")
    return [read(item, lr, f"{where}[{i}]", table) for i, item in enumerate(items)]


def floors(config: Mapping[str, Any] | None) -> list[float]:
    """The absolute rates in a scheduler, which do not scale with a param group's rate."""
    inner = [x for part in (config or {}).get("schedulers", ()) for x in floors(part)]
    own = [(config or {}).get(key) for key in ("eta_min", "lr_end", "max_lr")]
    return [*filter(None, own), *inner]


def write(schedule: Schedule) -> tuple[float, Data] | None:
    """The optimizer's rate and the scheduler that together follow `schedule`, if there are any."""
    parts = curves.pieces(schedule)
    lr = max(max(part.levels()) for _, part in parts)
    if not lr:
        return None
    ends = [start for start, _ in parts[1:]] + [FOREVER]
    calls = [
        (start + within, call)
        for (start, part), end in zip(parts, ends, strict=True)
        for within, call in _spell(part, lr)
        if start + within < end
    ]
    if len(calls) == 2 and calls[0][1]["name"] == "LinearLR":  # It holds its last value anyway.
        alone = calls[0][1]
        if curves.reads_as(lambda: read(alone, lr, ""), schedule):
            return lr, alone
    config: Data = {"name": "SequentialLR", "schedulers": [call for _, call in calls]}
    config["milestones"] = [start for start, _ in calls[1:]]
    config = calls[0][1] if len(calls) == 1 else config
    return (lr, config) if curves.reads_as(lambda: read(config, lr, ""), schedule) else None


def _spell(part: Schedule, lr: float) -> Iterator[tuple[int, Data]]:
    def held(value: float) -> Data:
        return {"name": "ConstantLR", "factor": value / lr, "total_iters": FOREVER}

    if isinstance(part, Constant):
        yield 0, held(part.peak)
    elif isinstance(part, Linear) or (isinstance(part, Polynomial) and part.power == 1):
        late = int(part.peak == 0)  # LinearLR cannot start at 0.
        first = curves.value_at(part, late)
        if late:
            yield 0, held(0.0)
        factors = {"start_factor": first / lr, "end_factor": part.end / lr}
        line = {"name": "LinearLR", **factors, "total_iters": part.steps - late}
        yield late, line if part.steps > late else held(part.end)
    elif isinstance(part, Polynomial):
        yield 0, {"name": "PolynomialLR", "total_iters": part.steps, "power": part.power}
    elif isinstance(part, Cosine):
        yield 0, {"name": "CosineAnnealingLR", "T_max": part.steps, "eta_min": part.end}
        if part.hold:
            yield part.steps, held(part.end)
    elif isinstance(part, CosineRestarts):
        periods = {"T_0": part.period, "T_mult": int(part.period_factor)}
        yield 0, {"name": "CosineAnnealingWarmRestarts", **periods, "eta_min": part.end}
    elif isinstance(part, Piecewise):
        ratios = {round(b / a, 14) if a else 0.0 for a, b in itertools.pairwise(part.values)}
        if len(ratios) == 1 and part.values[0] == lr:
            shape = {"milestones": [*part.boundaries], "gamma": ratios.pop()}
            yield 0, {"name": "MultiStepLR", **shape}
        else:
            yield from zip((0, *part.boundaries), map(held, part.values), strict=True)
    elif part.kind in ("step", "exponential") and (power := curves.as_power(part)):
        rate, period, whole = power
        if whole:
            yield 0, {"name": "StepLR", "step_size": period, "gamma": rate}
        else:
            yield 0, {"name": "ExponentialLR", "gamma": rate ** (1 / period)}
