"""optax.schedules."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from optiframe.base.fields import Count, PositiveCount, invalid, join, read
from optiframe.dialects import curves
from optiframe.dialects.curves import Data, curve
from optiframe.dialects.table import Dialect
from optiframe.schedules import Schedule


def _constant(value: float) -> float:
    return value


def _polynomial(
    init_value: float,
    end_value: float,
    power: float,
    transition_steps: int,
    transition_begin: int = 0,
) -> Any:
    if transition_steps <= 0:
        return init_value
    fall = curve("polynomial", peak=init_value, end=end_value, power=power, steps=transition_steps)
    return curves.joined([init_value, fall], [max(transition_begin, 0)])


def _linear(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Any:
    if transition_steps <= 0:
        return init_value
    line = curve("linear", peak=init_value, end=end_value, steps=transition_steps)
    return curves.joined([init_value, line], [max(transition_begin, 0)])


def _piecewise(init_value: float, boundaries_and_scales: Any = None, *, path: str) -> Data:
    scales, where = boundaries_and_scales or {}, join(path, "boundaries_and_scales")
    if not isinstance(scales, Mapping):
        raise invalid(where, scales, "a dict from counts to factors")
    factors = {read(n, Count, where): read(x, float, where) for n, x in scales.items()}
    return curves.stepped(init_value, factors)


def _exponential(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Any:
    if transition_steps <= 0 or decay_rate == 0:
        return init_value
    shape = {"rate": decay_rate, "period": transition_steps, "staircase": staircase}
    fall = curve("exponential", peak=init_value, **shape)
    whole = curves.joined([init_value, fall], [max(transition_begin, 0)])
    return whole | {"min" if decay_rate < 1 else "max": end_value}


def _cosine(
    init_value: float,
    decay_steps: PositiveCount,
    alpha: float = 0.0,
    exponent: float = 1.0,
    *,
    path: str,
) -> Data:
    if exponent != 1:
        raise invalid(join(path, "exponent"), exponent, "1", " A spec's cosine has no exponent.")
    return curve("cosine", peak=init_value, end=alpha * init_value, steps=decay_steps)


def _warmup_constant(init_value: float, peak_value: float, warmup_steps: Count) -> Any:
    if not warmup_steps:
        return init_value
    return curve("constant", peak=peak_value, warmup_start=init_value, warmup_steps=warmup_steps)


def _warmup_cosine(
    init_value: float,
    peak_value: float,
    warmup_steps: Count,
    decay_steps: PositiveCount,
    end_value: float = 0.0,
    exponent: float = 1.0,
    *,
    path: str,
) -> Data:
    data = _cosine(peak_value, decay_steps, 0.0, exponent, path=path)
    data["end"] = end_value if peak_value else 0.0
    if warmup_steps:
        data |= {"warmup_start": init_value, "warmup_steps": warmup_steps}
    return data


def _warmup_exponential(
    init_value: float,
    peak_value: float,
    warmup_steps: Count,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Any:
    rest = _exponential(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return curves.joined([_linear(init_value, peak_value, warmup_steps), rest], [warmup_steps])


def _cosine_onecycle(
    transition_steps: PositiveCount,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    *,
    path: str,
) -> Any:
    top = int(pct_start * transition_steps)
    if not (0 < top < transition_steps and div_factor > 0 and final_div_factor > 0):
        allowed = "a peak inside the cycle, and factors above 0"
        raise invalid(join(path, "pct_start"), pct_start, allowed)
    first = peak_value / div_factor
    up = curve("cosine", peak=first, end=peak_value, steps=top)
    last = first / final_div_factor
    down = curve("cosine", peak=peak_value, end=last, steps=transition_steps - top)
    return curves.joined([up, down], [top])


def _join(schedules: Any, boundaries: tuple[Count, ...], *, dialect: Dialect, path: str) -> Any:
    where = join(path, "schedules")
    if not isinstance(schedules, list) or not schedules:
        raise invalid(where, schedules, "a list of schedules")
    parts = [dialect.read_value(part, f"{where}[{i}]") for i, part in enumerate(schedules)]
    return curves.joined(parts, list(boundaries))


def _sgdr(cosine_kwargs: Any, *, path: str) -> Any:
    where = join(path, "cosine_kwargs")
    cycles = cosine_kwargs if isinstance(cosine_kwargs, list) else []
    if not cycles or not all(isinstance(cycle, Mapping) for cycle in cycles):
        raise invalid(where, cosine_kwargs, "a list of dicts of keywords")
    parts = [curves.call(_warmup_cosine, cycle, where, "a cycle") for cycle in cycles]
    return curves.joined(parts, list(itertools.accumulate(part["steps"] for part in parts[:-1])))


SCHEDULES: dict[str, Callable[..., Any]] = {
    "constant_schedule": _constant,
    "linear_schedule": _linear,
    "polynomial_schedule": _polynomial,
    "piecewise_constant_schedule": _piecewise,
    "exponential_decay": _exponential,
    "cosine_decay_schedule": _cosine,
    "warmup_constant_schedule": _warmup_constant,
    "warmup_cosine_decay_schedule": _warmup_cosine,
    "warmup_exponential_decay_schedule": _warmup_exponential,
    "cosine_onecycle_schedule": _cosine_onecycle,
    "sgdr_schedule": _sgdr,
    "join_schedules": _join,
}


def spell(schedule: Schedule) -> Iterator[Data]:
    """Calls of optax's schedules that may equal this one."""
    s = schedule.to_data()
    if s["schedule"] == "cosine" and s["warmup_steps"]:
        yield {
            "name": "warmup_cosine_decay_schedule",
            "init_value": curves.value_at(schedule, 0),
            "peak_value": s["peak"],
            "warmup_steps": s["warmup_steps"] - s["offset"],
            "decay_steps": s["steps"] - s["offset"],
            "end_value": s["end"],
        }
    parts = curves.pieces(schedule)
    calls = [_spell_piece(part) for _, part in parts]
    yield calls[0]
    yield {"name": "join_schedules", "schedules": calls, "boundaries": [n for n, _ in parts[1:]]}


def _spell_piece(part: Schedule) -> Data:
    s = part.to_data()
    plain = "peak" in s and not s["offset"]  # Evaluating it would add rounding noise.
    first = {"init_value": s["peak"] if plain else curves.value_at(part, 0)}
    match s["schedule"]:
        case "linear" | "polynomial":
            shape = {"end_value": s["end"], "transition_steps": s["steps"] - s["offset"]}
            if s.get("power", 1) == 1:
                return {"name": "linear_schedule", **first, **shape}
            return {"name": "polynomial_schedule", **first, **shape, "power": s["power"]}
        case "cosine" if s["peak"]:
            shape = {"decay_steps": s["steps"], "alpha": s["end"] / s["peak"]}
            return {"name": "cosine_decay_schedule", **first, **shape}
        case "exponential" | "step" if power := curves.as_power(part):
            shape = dict(zip(("decay_rate", "transition_steps", "staircase"), power, strict=True))
            bound = s["min" if power[0] < 1 else "max"]
            return {"name": "exponential_decay", **first, **shape, "end_value": bound}
        case "piecewise":
            calls = [{"name": "constant_schedule", "value": value} for value in s["values"]]
            return {"name": "join_schedules", "schedules": calls, "boundaries": s["boundaries"]}
    return {"name": "constant_schedule", "value": first["init_value"]}
