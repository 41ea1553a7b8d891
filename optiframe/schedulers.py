"""Schedulers that anneal an attribute of any object, such as a replay buffer's alpha and beta.

The value is a function of a count and of the attribute's initial value, so a run resumes exactly.
The arguments are those of TorchRL's schedulers of the same names.

Unlike TorchRL's, they set the value for count 0 at once (if `lambda_fn` is undefined at 0, the
attribute stays), overwrite a value that was set from outside, refuse a negative factor, and set the
attribute on loading. Given a TorchRL replay buffer, they set the attribute of its sampler.

A Python number becomes a float, and an array a new one of the same dtype, shape and device. A
variable, a torch parameter or a module's buffer is changed in place.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from optiframe.attribute import Attribute, as_numbers
from optiframe.base import versions
from optiframe.base.fields import Count, Positive, PositiveCount, invalid, plain, read, squash
from optiframe.base.ops import NUMPY
from optiframe.errors import CheckpointError, SpecError
from optiframe.schedules import KINDS, Clock, Schedule, curves, read_value
from optiframe.schedules.base import Auto, needs_length

__all__ = ["LambdaScheduler", "LinearScheduler", "Scheduler", "SchedulerList", "StepScheduler"]

_FORMAT = 1


class _Base(abc.ABC):
    unit = "updates"

    def __init__(
        self, obj: Any, param_name: str, min_value: float | None, max_value: float | None
    ) -> None:
        self._attribute = Attribute(obj, param_name)
        self._min = -np.inf if min_value is None else float(min_value)
        self._max = np.inf if max_value is None else float(max_value)
        if not self._min <= self._max:
            raise SpecError(f"min_value ({min_value}) must not be above max_value ({max_value}).")
        self._move(0, self._attribute.read())

    @abc.abstractmethod
    def _at(self, count: int, initial: Any) -> Any:
        """The value at a count, before `min_value` and `max_value` are applied."""

    @property
    def count(self) -> int:
        """How far the schedule has come, in its unit."""
        return self._count

    def step(self) -> None:
        """Count one update and set the attribute."""
        if self.unit != "updates":
            raise TypeError(f"this schedule counts {self.unit}: call advance({self.unit}=...)")
        self._move(self._count + 1, self._initial)

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Add to the count of a schedule that has one of these as its `unit`."""
        if self.unit == "updates":
            raise TypeError("this schedule counts updates: call step(), or give it another unit")
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        amount = amounts[self.unit]
        self._move(self._count + read(plain(amount), Count, self.unit), self._initial)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON and for `torch.load(weights_only=True)`."""
        return {
            "format": _FORMAT,
            "param_name": self._attribute.name,
            "count": self._count,
            "initial": np.asarray(self._initial).tolist(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, and set the attribute to its value at that count."""
        version, name, count, initial = _fields(
            state_dict, "format", "param_name", "count", "initial"
        )
        versions.readable(version, _FORMAT, "the scheduler's state")
        if name != self._attribute.name:
            raise CheckpointError(f"the state is that of {name}, not of {self._attribute.name}")
        try:
            count, initial = read(count, Count, "count"), as_numbers(initial, "initial")
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the scheduler's state is damaged: {error}") from error
        if np.shape(initial) != np.shape(self._initial):
            raise CheckpointError(
                f"{name} was saved with shape {np.shape(initial)}, "
                f"but here it has {np.shape(self._initial)}"
            )
        self._move(count, initial)

    def _move(self, count: int, initial: Any) -> None:
        value = self._at(count, initial)
        if count == 0 and np.allclose(value, initial, rtol=1e-12, atol=0):
            value = initial  # Not even rounding changes an attribute that has not started to move.
        value = np.clip(value, self._min, self._max)
        self._attribute.write(as_numbers(value, f"{self._attribute.name} at count {count}"))
        self._count, self._initial = count, initial


class Scheduler(_Base):
    """Follows any schedule that a spec takes, or a callable of the count.

    A schedule without a `peak` starts from the attribute's value.
    """

    def __init__(
        self,
        obj: Any,
        param_name: str,
        schedule: Mapping[str, Any] | Callable[[int], float] | float,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        self._source = plain(schedule) if isinstance(schedule, Mapping) else schedule
        self._read_for: Any = None
        super().__init__(obj, param_name, min_value, max_value)

    def _at(self, count: int, initial: Any) -> Any:
        if initial is not self._read_for:
            self._schedule, self._read_for = _read_schedule(self._source, initial), initial
            self.unit = self._schedule.unit
        return _evaluate(self._schedule, count)


class LinearScheduler(_Base):
    """Moves in a straight line to `final_value` over `num_steps` steps, and stays there."""

    def __init__(
        self,
        obj: Any,
        param_name: str,
        final_value: float,
        num_steps: int,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        self._end = as_numbers(final_value, "final_value")
        self._steps = read(plain(num_steps), Positive, "num_steps")
        super().__init__(obj, param_name, min_value, max_value)

    def _at(self, count: int, initial: Any) -> Any:
        return _evaluate(curves.Linear(peak=initial, end=self._end, steps=self._steps), count)


class StepScheduler(_Base):
    """After every `n_steps` steps, multiplies by `gamma`, or adds it if `mode` is "additive"."""

    def __init__(
        self,
        obj: Any,
        param_name: str,
        gamma: float = 0.9,
        n_steps: int = 1,
        mode: str = "multiplicative",
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        self._gamma = as_numbers(gamma, "gamma")
        self._period = read(plain(n_steps), PositiveCount, "n_steps")
        self._mode = read(mode, Literal["multiplicative", "additive"], "mode")
        if self._mode == "multiplicative" and self._gamma < 0:
            raise invalid("gamma", gamma, "a factor >= 0", " To subtract, use mode='additive'.")
        super().__init__(obj, param_name, min_value, max_value)

    def _at(self, count: int, initial: Any) -> Any:
        if self._mode == "multiplicative" and self._gamma == 0:  # The curve takes gamma's log.
            return initial if count < self._period else initial * 0
        curve = curves.Step(peak=initial, gamma=self._gamma, period=self._period, mode=self._mode)
        return _evaluate(curve, count)


class LambdaScheduler(_Base):
    """Sets the initial value times `lambda_fn(count)`, from count 0 on."""

    def __init__(
        self,
        obj: Any,
        param_name: str,
        lambda_fn: Callable[[int], float],
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        if not callable(lambda_fn):
            raise invalid("lambda_fn", lambda_fn, "a function of the step count")
        self._function = lambda_fn
        super().__init__(obj, param_name, min_value, max_value)

    def _at(self, count: int, initial: Any) -> Any:
        try:
            return initial * as_numbers(self._function(count), f"lambda_fn({count})")
        except (ArithmeticError, ValueError):
            if count:
                raise
            return initial  # TorchRL starts at 1, so a function such as 1/n may be undefined at 0.


class SchedulerList:
    """Several schedulers as one. It also takes others that have `step` and a `state_dict`."""

    def __init__(self, schedulers: Iterable[Any] | _Base = ()) -> None:
        self.schedulers: list[Any] = []
        for scheduler in schedulers if isinstance(schedulers, Iterable) else [schedulers]:
            self.append(scheduler)

    def append(self, scheduler: Any) -> None:
        if not callable(getattr(scheduler, "step", None)):
            raise TypeError(f"expected a scheduler, got a {type(scheduler).__name__}")
        self.schedulers.append(scheduler)

    def step(self) -> None:
        """Step the schedulers that count updates."""
        for scheduler in self._leaves():
            if getattr(scheduler, "unit", "updates") == "updates":
                scheduler.step()

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Advance the schedulers that count another unit than updates."""
        for scheduler in self._leaves():
            if getattr(scheduler, "unit", "updates") != "updates":
                scheduler.advance(
                    timesteps=timesteps, episodes=episodes, tokens=tokens, epochs=epochs
                )

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load every scheduler, or none."""
        (states,) = _fields(state_dict, "schedulers")
        if len(states) != len(self.schedulers):
            raise CheckpointError(
                f"the state is that of {len(states)} schedulers, not of {len(self.schedulers)}"
            )
        with contextlib.ExitStack() as undo:
            for scheduler, state in zip(self.schedulers, states, strict=True):
                before = scheduler.state_dict()
                scheduler.load_state_dict(state)
                undo.callback(scheduler.load_state_dict, before)
            undo.pop_all()

    def _leaves(self) -> Iterator[Any]:
        for scheduler in self.schedulers:
            yield from scheduler._leaves() if isinstance(scheduler, SchedulerList) else [scheduler]


def _read_schedule(source: Any, initial: Any) -> Schedule:
    if isinstance(source, dict) and source.keys().isdisjoint(["peak", *Schedule.aliases]):
        peakless = [squash(n) for n, kind in KINDS.items() if not issubclass(kind, curves.FromPeak)]
        if squash(str(source.get("schedule"))) not in peakless:
            source = source | {"peak": np.asarray(initial).tolist()}
    value = read_value(source, float, "schedule")
    if isinstance(value, Auto):
        raise needs_length("schedule")
    return curves.Constant(peak=value) if isinstance(value, float) else value


def _evaluate(schedule: Schedule, count: int) -> Any:
    return schedule.at(NUMPY, Clock(count))


def _fields(state: Any, *keys: str) -> list[Any]:
    if not isinstance(state, Mapping) or not state.keys() >= set(keys):
        raise CheckpointError(f"this is not a scheduler's state: it needs {', '.join(keys)}")
    return [state[key] for key in keys]
