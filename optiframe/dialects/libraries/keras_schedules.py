"""keras.optimizers.schedules, which Keras 2, Keras 3, Addons and Tensorforce share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from optiframe.base.fields import Count, NonNegative, Positive, PositiveCount, invalid, join
from optiframe.dialects import curves
from optiframe.dialects.curves import Data, curve
from optiframe.dialects.table import Dialect, tell
from optiframe.schedules import Schedule


def _periodic(kind: str) -> Callable[..., Data]:
    def row(
        initial_learning_rate: float,
        decay_steps: PositiveCount,
        decay_rate: float,
        staircase: bool = False,
    ) -> Data:
        shape = {"rate": decay_rate, "period": decay_steps, "staircase": staircase}
        return curve(kind, peak=initial_learning_rate, **shape)

    return row


def polynomial(
    initial_learning_rate: float,
    decay_steps: PositiveCount,
    end_learning_rate: float = 1e-4,
    power: float = 1.0,
    cycle: bool = False,
) -> Data:
    shape = {"steps": decay_steps, "end": end_learning_rate, "power": power, "cycle": cycle}
    return curve("polynomial", peak=initial_learning_rate, **shape)


def piecewise(boundaries: tuple[Count, ...], values: tuple[float, ...]) -> Data:
    # Keras keeps the earlier value on the boundary itself.
    return curve("piecewise", boundaries=[n + 1 for n in boundaries], values=list(values))


def cosine(
    initial_learning_rate: float,
    decay_steps: PositiveCount,
    alpha: float = 0.0,
    warmup_target: float | None = None,
    warmup_steps: Count = 0,
) -> Data:
    peak = initial_learning_rate if warmup_target is None else warmup_target
    data = curve("cosine", peak=peak, end=alpha * peak, steps=decay_steps)
    if warmup_target is not None and warmup_steps:
        data |= {"warmup_start": initial_learning_rate, "warmup_steps": warmup_steps}
        data["steps"] += warmup_steps
    return data


def restarts(
    initial_learning_rate: float,
    first_decay_steps: PositiveCount,
    t_mul: float = 2.0,
    m_mul: float = 1.0,
    alpha: float = 0.0,
) -> Data:
    peak = initial_learning_rate
    shape = {"period": first_decay_steps, "period_factor": t_mul, "peak_factor": m_mul}
    return curve("cosine_restarts", peak=peak, end=alpha * peak, **shape)


def linear_cosine(
    initial_learning_rate: float,
    decay_steps: PositiveCount,
    num_periods: float = 0.5,
    alpha: float = 0.0,
    beta: float = 0.001,
) -> Data:
    shape = {"steps": decay_steps, "periods": num_periods, "alpha": alpha, "beta": beta}
    return curve("linear_cosine", peak=initial_learning_rate, **shape)


def noisy_linear_cosine(
    initial_learning_rate: float,
    decay_steps: PositiveCount,
    initial_variance: float = 1.0,
    variance_decay: float = 0.55,
    num_periods: float = 0.5,
    alpha: float = 0.0,
    beta: float = 0.001,
) -> Data:
    noise = {"initial_variance": initial_variance, "variance_decay": variance_decay}
    plain = linear_cosine(initial_learning_rate, decay_steps, num_periods, alpha, beta)
    return plain | curve("noisy_linear_cosine", **noise)


SCHEDULES: dict[str, Callable[..., Any]] = {
    "ExponentialDecay": _periodic("exponential"),
    "InverseTimeDecay": _periodic("inverse_time"),
    "PolynomialDecay": polynomial,
    "PiecewiseConstantDecay": piecewise,
    "CosineDecay": cosine,
    "CosineDecayRestarts": restarts,
}
RETIRED: dict[str, Callable[..., Any]] = {
    "LinearCosineDecay": linear_cosine,
    "NoisyLinearCosineDecay": noisy_linear_cosine,
}
"""Classes of early TensorFlow 2, which saved configs may still name."""


def _cyclical(mode: str, default_scale_mode: str) -> Callable[..., Data]:
    def row(
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: Positive,
        scale_mode: Literal["cycle", "iterations"] | None = None,
        gamma: Positive = 1.0,
    ) -> Data:
        levels = {"base": initial_learning_rate, "peak": maximal_learning_rate, "gamma": gamma}
        shape = {"mode": mode, "scale_mode": scale_mode or default_scale_mode}
        return curve("cyclic", step_size_up=step_size, **levels, **shape)

    return row


CYCLICAL = {
    "TriangularCyclicalLearningRate": _cyclical("triangular", "cycle"),
    "Triangular2CyclicalLearningRate": _cyclical("triangular2", "cycle"),
    "ExponentialCyclicalLearningRate": _cyclical("exp_range", "iterations"),
}
"""Addons' schedules, which any Keras optimizer may have as its rate."""


def warm_up(
    initial_learning_rate: NonNegative,
    decay_schedule_fn: Any,
    warmup_steps: Count,
    power: Positive = 1.0,
    *,
    dialect: Dialect,
    path: str,
) -> Any:
    """transformers' WarmUp, which any Keras optimizer may have as its rate."""
    if power not in range(1, 9):
        raise invalid(join(path, "power"), power, "a whole number up to 8")
    where = join(path, "decay_schedule_fn")
    if not isinstance(decay_schedule_fn, Mapping):
        raise invalid(where, decay_schedule_fn, "one of Keras's schedules")
    match dialect.schedule_call(dict(decay_schedule_fn), where):
        case "PolynomialDecay", {"decay_steps": int(steps), **rest} if steps < 0:
            if rest.get("cycle"):
                raise invalid(join(where, "decay_steps"), steps, "a whole number >= 1")
            later = rest.get("end_learning_rate", 1e-4)
            tell(
                f"{where}.decay_steps is {steps}: the run was shorter than its warm-up. After "
                f"the warm-up the rate is {later}, as in Keras."
            )
        case _:
            later = dialect.read_value(decay_schedule_fn, where)
    line = curve("linear", peak=0.0, end=1.0, steps=warmup_steps)
    ramp = line | {"end": initial_learning_rate}
    ramp = ramp if power == 1 else curve("product", of=[ramp, *[line] * int(power - 1)])
    return curves.joined([ramp, later], [warmup_steps])


def spell(schedule: Schedule) -> Iterator[tuple[str, Data]]:
    """Classes and keywords that may give this schedule."""
    s = schedule.to_data()
    peak = s.get("peak", 0.0)
    first = {"initial_learning_rate": peak}
    alpha = s.get("end", 0.0) / peak if peak else 0.0
    match s["schedule"]:
        case "exponential" | "step" if power := curves.as_power(schedule):
            shape = dict(zip(("decay_rate", "decay_steps", "staircase"), power, strict=True))
            yield "ExponentialDecay", first | shape
        case "inverse_time":
            shape = {"decay_steps": s["period"], "decay_rate": s["rate"]}
            yield "InverseTimeDecay", first | shape | {"staircase": s["staircase"]}
        case "linear" | "polynomial":
            shape = {"decay_steps": s["steps"], "end_learning_rate": s["end"]}
            shape |= {"power": s.get("power", 1.0), "cycle": s.get("cycle", False)}
            yield "PolynomialDecay", first | shape
        case "constant" if (length := s["warmup_steps"] - s["offset"]) > 0:
            line = {"initial_learning_rate": curves.value_at(schedule, 0), "decay_steps": length}
            yield "PolynomialDecay", line | {"end_learning_rate": peak, "power": 1.0}
        case "piecewise":
            boundaries = [n - 1 for n in s["boundaries"]]
            yield "PiecewiseConstantDecay", {"boundaries": boundaries, "values": s["values"]}
        case "cosine":
            shape = {"decay_steps": s["steps"] - s["warmup_steps"], "alpha": alpha}
            if s["warmup_steps"]:
                first = {"initial_learning_rate": curves.value_at(schedule, 0)}
                shape |= {"warmup_target": peak, "warmup_steps": s["warmup_steps"] - s["offset"]}
            yield "CosineDecay", first | shape
        case "cosine_restarts":
            shape = {"t_mul": s["period_factor"], "m_mul": s["peak_factor"], "alpha": alpha}
            yield "CosineDecayRestarts", first | {"first_decay_steps": s["period"]} | shape
        case "sequence":  # A ramp and then a cosine, as torch and optax spell it.
            match [(start, part.to_data()) for start, part in curves.pieces(schedule)]:
                case [_, (start, {"schedule": "cosine", "peak": top, **rest}), *_] if top:
                    shape = {"decay_steps": rest["steps"], "alpha": rest["end"] / top}
                    shape |= {"warmup_target": top, "warmup_steps": start}
                    first = {"initial_learning_rate": curves.value_at(schedule, 0)}
                    yield "CosineDecay", first | shape
        case "linear_cosine" | "noisy_linear_cosine":
            shape = {"decay_steps": s["steps"], "num_periods": s["periods"]}
            same = ("alpha", "beta", "initial_variance", "variance_decay")
            shape |= {key: s[key] for key in same if key in s}
            noisy = "Noisy" if "variance_decay" in s else ""
            yield f"{noisy}LinearCosineDecay", first | shape
