"""The schedulers of transformers.optimization, which multiply a torch optimizer's rate `lr`."""

from collections.abc import Callable
from typing import Any

from optiframe.base.fields import Count, NonNegative, Positive, PositiveCount, join
from optiframe.dialects import curves
from optiframe.dialects.curves import Data, curve
from optiframe.errors import SpecError
from optiframe.schedules.curves import Shape


def _constant(*, lr: float) -> float:
    return lr


def _warm_constant(num_warmup_steps: Count, *, lr: float) -> Data:
    return curve("constant", peak=lr, warmup_steps=num_warmup_steps)


def _linear(num_warmup_steps: Count, num_training_steps: PositiveCount, *, lr: float) -> Data:
    return curve("linear", peak=lr, warmup_steps=num_warmup_steps, steps=num_training_steps)


def _cosine(
    num_warmup_steps: Count,
    num_training_steps: PositiveCount,
    num_cycles: NonNegative = 0.5,
    *,
    lr: float,
) -> Data:
    shape = {"warmup_steps": num_warmup_steps, "steps": num_training_steps, "cycles": num_cycles}
    return curve("cosine", peak=lr, hold=False, **shape)


def _restarts(
    num_warmup_steps: Count,
    num_training_steps: PositiveCount,
    num_cycles: Positive = 1,
    *,
    lr: float,
) -> Data:
    plain = _cosine(num_warmup_steps, num_training_steps, num_cycles, lr=lr)
    return plain | {"hold": True, "restart": True}


def _polynomial(
    num_warmup_steps: Count,
    num_training_steps: PositiveCount,
    lr_end: NonNegative = 1e-7,
    power: Positive = 1.0,
    *,
    lr: float,
) -> Data:
    line = _linear(num_warmup_steps, num_training_steps, lr=lr)
    return line | curve("polynomial", end=lr_end, power=power)


def _inverse_sqrt(
    num_warmup_steps: Count, timescale: PositiveCount | None = None, *, lr: float
) -> Data:
    return curve("inverse_sqrt", peak=lr, warmup_steps=num_warmup_steps, timescale=timescale)


def _floored(
    num_warmup_steps: Count,
    num_training_steps: PositiveCount,
    num_cycles: NonNegative = 0.5,
    min_lr: NonNegative | None = None,
    min_lr_rate: NonNegative | None = None,
    *,
    lr: float,
    path: str,
) -> Data:
    if (min_lr is None) == (min_lr_rate is None):
        raise SpecError(f"{join(path, 'min_lr')}: give either it or min_lr_rate.")
    end = min_lr if min_lr_rate is None else lr * min_lr_rate
    return _cosine(num_warmup_steps, num_training_steps, num_cycles, lr=lr) | {"end": end}


def _floored_from_a_rate(
    num_warmup_steps: Count,
    num_training_steps: PositiveCount,
    num_cycles: NonNegative = 0.5,
    min_lr: NonNegative | None = None,
    min_lr_rate: NonNegative | None = None,
    warmup_lr_rate: NonNegative | None = None,
    *,
    lr: float,
    path: str,
) -> Any:
    """The floored cosine with a first rate for its warm-up. It counts from 1, unlike the others."""
    warmup, floor = num_warmup_steps, (num_cycles, min_lr, min_lr_rate)
    if warmup_lr_rate is None or not warmup:
        return _floored(warmup, num_training_steps, *floor, lr=lr, path=path) | {"offset": 1}
    ramp = curve("linear", peak=lr * warmup_lr_rate, end=lr, steps=max(warmup - 1, 1))
    rest = _floored(0, num_training_steps - warmup, *floor, lr=lr, path=path) | {"offset": 1}
    return curves.joined([ramp, rest], [warmup])


def _wsd(
    num_warmup_steps: Count,
    num_decay_steps: Count,
    num_training_steps: PositiveCount | None = None,
    num_stable_steps: Count | None = None,
    warmup_type: Shape = "linear",
    decay_type: Shape = "cosine",
    min_lr_ratio: NonNegative = 0.0,
    num_cycles: NonNegative = 0.5,
    *,
    lr: float,
    path: str,
) -> Any:
    steps = num_training_steps
    if num_stable_steps is not None:
        steps = num_warmup_steps + num_stable_steps + num_decay_steps
    if steps is None:
        raise SpecError(f"{join(path, 'num_training_steps')}: give it or num_stable_steps.")
    end = lr * min_lr_ratio
    data = curve("wsd", peak=lr, end=end, steps=steps, decay_steps=num_decay_steps)
    data["decay_type"] = decay_type
    if num_warmup_steps:
        data |= {"warmup_steps": num_warmup_steps, "warmup_start": end, "warmup_type": warmup_type}
    if num_cycles == 0.5 or decay_type != "cosine" or not num_decay_steps:
        return data
    waves = curve("cosine", peak=lr, end=end, steps=num_decay_steps, cycles=num_cycles)
    return curves.joined([data, waves, end], [steps - num_decay_steps, steps])


SCHEDULERS: dict[str, Callable[..., Any]] = {
    "get_constant_schedule": _constant,
    "get_constant_schedule_with_warmup": _warm_constant,
    "get_linear_schedule_with_warmup": _linear,
    "get_cosine_schedule_with_warmup": _cosine,
    "get_cosine_with_hard_restarts_schedule_with_warmup": _restarts,
    "get_polynomial_decay_schedule_with_warmup": _polynomial,
    "get_inverse_sqrt_schedule": _inverse_sqrt,
    "get_cosine_with_min_lr_schedule_with_warmup": _floored,
    "get_cosine_with_min_lr_schedule_with_warmup_lr_rate": _floored_from_a_rate,
    "get_wsd_schedule": _wsd,
}

_BY_FUNCTION = {f"_{name}_lr_lambda": name for name in SCHEDULERS} | {
    "_get_constant_lambda": "get_constant_schedule",
    "_get_cosine_schedule_with_warmup_lr_lambda": "get_cosine_with_min_lr_schedule_with_warmup",
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": (
        "get_cosine_with_min_lr_schedule_with_warmup_lr_rate"
    ),
    "_get_wsd_scheduler_lambda": "get_wsd_schedule",
}


def config_of(function: Any, lr: float) -> Data | None:
    """The call behind a LambdaLR's function, if transformers made it."""
    inner, keywords = getattr(function, "func", function), dict(getattr(function, "keywords", {}))
    if getattr(inner, "__module__", "") != "transformers.optimization":
        return None
    if (name := _BY_FUNCTION.get(inner.__name__)) is None:
        return None
    if "lr_init" in keywords:
        keywords["lr_end"] *= lr / keywords.pop("lr_init")
    if "min_lr" in name:
        keywords.setdefault("min_lr_rate", 0.0)
    return {"name": name, **keywords}
