"""Schedulers that anneal an attribute of any object, such as a replay buffer's alpha and beta.

The value is a function of a count and of the attribute's initial value, so a run resumes exactly.
The arguments are those of TorchRL's schedulers of the same names. docs/schedulers.md lists what
differs from TorchRL, and how each type of attribute is written.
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
        """How far the schedule has come.

        The count starts at 0. It is the number of calls of `step`, or for a schedule with another
        `unit`, the sum of the amounts that `advance` was given in that unit.
        """
        return self._count

    def step(self) -> None:
        """Add 1 to the count, and set the attribute to its value at the new count.

        Raises:
            TypeError: The schedule has a `unit` other than updates. Call `advance` instead.
            ValueError: The new value is NaN or infinite. The count and the attribute stay as they
                were.
        """
        if self.unit != "updates":
            raise TypeError(f"this schedule counts {self.unit}: call advance({self.unit}=...)")
        self._move(self._count + 1, self._initial)

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Add to the count of a schedule that has a `unit`, and set the attribute.

        The scheduler reads only the amount in its own unit, and ignores the other amounts.

        Args:
            timesteps: The number of environment steps since the last call.
            episodes: The number of episodes since the last call.
            tokens: The number of tokens since the last call.
            epochs: The number of epochs since the last call.

        Raises:
            TypeError: The schedule counts updates. Call `step` instead.
            SpecError: The amount is not a whole number >= 0.
        """
        if self.unit == "updates":
            raise TypeError("this schedule counts updates: call step(), or give it another unit")
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        amount = amounts[self.unit]
        self._move(self._count + read(plain(amount), Count, self.unit), self._initial)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` needs to continue the schedule.

        Returns:
            A dict with the attribute's name, its initial value and the count. The dict is plain
            data, so it can be written as JSON and read by `torch.load(weights_only=True)`. It does
            not hold the scheduler's other arguments.
        """
        return {
            "format": _FORMAT,
            "param_name": self._attribute.name,
            "count": self._count,
            "initial": np.asarray(self._initial).tolist(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a saved state, and set the attribute to its value at the saved count.

        Make this scheduler with the same arguments as the one that was saved. The saved initial
        value replaces the one that this scheduler found in the attribute.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            CheckpointError: The state is damaged, comes from a newer release, or belongs to an
                attribute with another name or shape. Nothing has changed then.
        """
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
    """Move an attribute along any schedule that a spec takes, or along a function of the count.

    The scheduler sets the attribute to the value for count 0 as soon as it is made.

    Args:
        obj: The object that has the attribute, or a dict that has the item. For a TorchRL replay
            buffer, the scheduler sets the attribute of the buffer's sampler.
        param_name: The name of the attribute, or the key of the item.
        schedule: A [schedule](../schedules.md) as a dict, a function from the count to the value,
            or a constant number. If the dict leaves out `peak`, the attribute's initial value is
            the peak. If the dict has a `unit` such as `"timesteps"`, call `advance` and not `step`.
        min_value: The lowest value that is written, or None for no limit.
        max_value: The highest value that is written, or None for no limit.

    Raises:
        SpecError: The schedule is invalid or has `steps: auto`, or `min_value` is above
            `max_value`.
        ValueError: `obj` has no such attribute, or the attribute is NaN or infinite.
        TypeError: The attribute is neither a number nor an array of floats.

    Examples:
        >>> from optiframe.schedulers import Scheduler
        >>> settings = {"entropy": 0.02}
        >>> schedule = {"schedule": "linear", "steps": 1000, "unit": "timesteps"}
        >>> scheduler = Scheduler(settings, "entropy", schedule)
        >>> scheduler.advance(timesteps=500)
        >>> settings
        {'entropy': 0.01}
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
    """Move an attribute in a straight line from its initial value to a final value.

    The attribute then stays at the final value. `count`, `step`, `state_dict` and `load_state_dict`
    work as on `Scheduler`.

    Args:
        obj: The object that has the attribute, or a dict that has the item. For a TorchRL replay
            buffer, the scheduler sets the attribute of the buffer's sampler.
        param_name: The name of the attribute, or the key of the item.
        final_value: The value at the end of the line.
        num_steps: The number of calls of `step` after which the attribute reaches `final_value`.
        min_value: The lowest value that is written, or None for no limit.
        max_value: The highest value that is written, or None for no limit.

    Raises:
        SpecError: `num_steps` is not above 0, or `min_value` is above `max_value`.
        ValueError: `obj` has no such attribute, or the attribute is NaN or infinite.
        TypeError: The attribute is neither a number nor an array of floats.

    Examples:
        >>> from optiframe.schedulers import LinearScheduler
        >>> settings = {"beta": 0.5}
        >>> scheduler = LinearScheduler(settings, "beta", final_value=1.0, num_steps=4)
        >>> scheduler.step()
        >>> settings
        {'beta': 0.625}
    """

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
    """Multiply an attribute by a factor, or add a number to it, at regular intervals.

    The value is computed from the attribute's initial value and the count, so the next `step`
    overwrites a value that other code has set. `count`, `step`, `state_dict` and `load_state_dict`
    work as on `Scheduler`.

    Args:
        obj: The object that has the attribute, or a dict that has the item. For a TorchRL replay
            buffer, the scheduler sets the attribute of the buffer's sampler.
        param_name: The name of the attribute, or the key of the item.
        gamma: The factor, which must not be negative. In additive mode, it is the number to add,
            which may be negative.
        n_steps: The number of calls of `step` between two changes.
        mode: `"multiplicative"` or `"additive"`.
        min_value: The lowest value that is written, or None for no limit.
        max_value: The highest value that is written, or None for no limit.

    Raises:
        SpecError: The factor is negative, `n_steps` is not a whole number >= 1, `mode` is unknown,
            or `min_value` is above `max_value`.
        ValueError: `obj` has no such attribute, or the attribute is NaN or infinite.
        TypeError: The attribute is neither a number nor an array of floats.

    Examples:
        >>> from optiframe.schedulers import StepScheduler
        >>> settings = {"epsilon": 1.0}
        >>> scheduler = StepScheduler(settings, "epsilon", gamma=0.5, n_steps=2)
        >>> for _ in range(3):
        ...     scheduler.step()
        ...     print(settings["epsilon"])
        1.0
        0.5
        0.5
    """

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
    """Set an attribute to its initial value times a function of the count.

    `count`, `step`, `state_dict` and `load_state_dict` work as on `Scheduler`.

    Args:
        obj: The object that has the attribute, or a dict that has the item. For a TorchRL replay
            buffer, the scheduler sets the attribute of the buffer's sampler.
        param_name: The name of the attribute, or the key of the item.
        lambda_fn: A function from the count to the factor. It is called with 0 as soon as the
            scheduler is made. If it is undefined at 0, as `1 / n` is, the attribute keeps its
            initial value until the first `step`.
        min_value: The lowest value that is written, or None for no limit.
        max_value: The highest value that is written, or None for no limit.

    Raises:
        SpecError: `lambda_fn` is not a function, or `min_value` is above `max_value`.
        ValueError: `obj` has no such attribute, or the attribute is NaN or infinite.
        TypeError: The attribute is neither a number nor an array of floats.

    Examples:
        >>> from optiframe.schedulers import LambdaScheduler
        >>> settings = {"noise": 0.5}
        >>> scheduler = LambdaScheduler(settings, "noise", lambda n: 1 / (1 + n))
        >>> scheduler.step()
        >>> settings
        {'noise': 0.25}
    """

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
    """Step, save and load several schedulers together.

    Args:
        schedulers: The schedulers, or a single one. An entry may be another `SchedulerList`. It may
            also be another library's scheduler that has `step`, `state_dict` and `load_state_dict`.

    Raises:
        TypeError: An entry has no `step` method.

    Examples:
        >>> from optiframe.schedulers import LinearScheduler, SchedulerList
        >>> settings = {"alpha": 1.0, "beta": 0.5}
        >>> schedulers = SchedulerList([LinearScheduler(settings, "alpha", 0.0, num_steps=2)])
        >>> schedulers.append(LinearScheduler(settings, "beta", 1.0, num_steps=2))
        >>> schedulers.step()
        >>> settings
        {'alpha': 0.5, 'beta': 0.75}
    """

    def __init__(self, schedulers: Iterable[Any] | _Base = ()) -> None:
        self.schedulers: list[Any] = []
        for scheduler in schedulers if isinstance(schedulers, Iterable) else [schedulers]:
            self.append(scheduler)

    def append(self, scheduler: Any) -> None:
        """Add a scheduler at the end of the list.

        Args:
            scheduler: One of optiframe's schedulers, a `SchedulerList`, or another library's
                scheduler.

        Raises:
            TypeError: `scheduler` has no `step` method.
        """
        if not callable(getattr(scheduler, "step", None)):
            raise TypeError(f"expected a scheduler, got a {type(scheduler).__name__}")
        self.schedulers.append(scheduler)

    def step(self) -> None:
        """Call `step` on every scheduler that counts updates.

        Another library's scheduler counts updates too. A scheduler with another `unit` stays where
        it is.
        """
        for scheduler in self._leaves():
            if getattr(scheduler, "unit", "updates") == "updates":
                scheduler.step()

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Call `advance` on every scheduler that counts timesteps, episodes, tokens or epochs.

        Each scheduler reads the amount in its own unit. A scheduler that counts updates stays where
        it is.

        Args:
            timesteps: The number of environment steps since the last call.
            episodes: The number of episodes since the last call.
            tokens: The number of tokens since the last call.
            epochs: The number of epochs since the last call.

        Raises:
            SpecError: An amount that a scheduler reads is not a whole number >= 0.
        """
        for scheduler in self._leaves():
            if getattr(scheduler, "unit", "updates") != "updates":
                scheduler.advance(
                    timesteps=timesteps, episodes=episodes, tokens=tokens, epochs=epochs
                )

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` needs to continue all the schedulers.

        Returns:
            A dict that holds each scheduler's `state_dict()`, in the order of the list.
        """
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue every scheduler from a saved state.

        The list must hold the same schedulers in the same order as the list that was saved. If one
        scheduler fails to load, the schedulers before it are put back as they were.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            CheckpointError: The state is damaged, has another number of schedulers, or does not fit
                one of the schedulers.
        """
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
