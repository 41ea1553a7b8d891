"""What a backend reports of a network's layers while a loss runs, for `check_parity`."""

import abc
import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.backend.driver import Driver
from optiframe.base.ops import to_numpy

Loss = Callable[..., Any]


class Layer(NamedTuple):
    name: str
    """The prefix of its parameters' names."""
    title: str
    """The name of its class."""
    params: Sequence[str] = ()
    """The names of its parameters, including those of its inner layers."""
    settings: Mapping[str, Any] = {}
    """Plain data, under those of these keys that apply:

    - `epsilon`, `groups`, `heads`, and dropout's `rate`;
    - `momentum` as it was written, and `decay`, the share of the old statistics that it keeps;
    - `window`, `stride`, `dilation`, `padding`, `padding_mode`, `counts_padding`, `ceil_mode` and
      `channels_first`.
    """

    @property
    def kind(self) -> str | None:
        """What tells a layer without parameters from others, in any framework."""
        if "epsilon" in self.settings:
            return "norm"
        return "window" if "window" in self.settings else None


class Value(NamedTuple):
    array: np.ndarray
    gradient: np.ndarray | None = None
    """None if no gradient was seen. An input's has only the share that comes through its layer."""


class Call(NamedTuple):
    layer: Layer
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    before: Mapping[str, np.ndarray]
    """The layer's running `mean` and `var`, if it has them."""
    after: Mapping[str, np.ndarray]
    inner: int
    """The number of calls that it made, which are the next ones in the list."""


@dataclasses.dataclass
class Tap:
    """Collects one array and its gradient. A mapped or recomputed call gives them several times."""

    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)
    gradients: list[np.ndarray] = dataclasses.field(default_factory=list)
    expects_gradient: bool = False
    """Whether a gradient that never comes is zero, and not just unknown."""

    def value(self) -> Value:
        first, *rest = self.arrays
        if all(np.array_equal(first, other, equal_nan=True) for other in rest):
            missing = np.zeros_like(first) if self.expects_gradient else None
            return Value(first, self.gradients[-1] if self.gradients else missing)
        is_whole = len(self.gradients) == len(self.arrays)
        return Value(np.stack(self.arrays), np.stack(self.gradients) if is_whole else None)


@dataclasses.dataclass
class OpenCall:
    layer: Layer
    statistics: Callable[[], Mapping[str, Any]]
    with_gradients: bool
    inputs: list[Tap] = dataclasses.field(default_factory=list)
    outputs: list[Tap] = dataclasses.field(default_factory=list)
    before: dict[str, Tap] = dataclasses.field(default_factory=dict)
    after: dict[str, Tap] = dataclasses.field(default_factory=dict)
    end: int = 0
    """The number of calls that had started when it returned."""


class Trace(abc.ABC):
    """The calls of one evaluation of a loss. A backend reports each, and taps its own arrays."""

    def __init__(self) -> None:
        self._calls: list[OpenCall] = []
        self.is_closed = False
        """Whether the loss has returned. Any later call is a recomputation for the gradient."""

    def close(self) -> None:
        self.is_closed = True

    @abc.abstractmethod
    def is_array(self, x: Any) -> bool:
        """Whether `x` is an array of the framework that `read` can take."""

    def read(self, x: Any, tap: Tap) -> None:
        """Add a copy of the array to the tap, now or when it has been computed."""
        tap.arrays.append(np.array(to_numpy(x)))

    @abc.abstractmethod
    def followed(self, x: Any, tap: Tap, is_output: bool) -> Any:
        """An equal array, whose gradient is added to the tap."""

    def enter(
        self,
        layer: Layer,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        statistics: Callable[[], Mapping[str, Any]] = dict,
        with_gradients: bool = True,
    ) -> tuple[OpenCall, tuple[Any, ...], dict[str, Any]]:
        """Notes a call's start. Returns it, for `leave`, and the arguments for the layer."""
        call = OpenCall(layer, statistics, with_gradients and bool(layer.params or layer.kind))
        if not self.is_closed:
            self._calls.append(call)
        call.before = self._statistics(call)
        tapped = self._tapping(call.inputs, call.with_gradients, False)
        args = tapped(args)
        # Each framework has its own convention for masks, so theirs cannot be compared.
        return call, args, {key: x if "mask" in key else tapped(x) for key, x in kwargs.items()}

    def leave(self, call: OpenCall, result: Any) -> Any:
        """Notes a call's end. Returns the result for the layer's caller."""
        call.end = len(self._calls)
        call.after = self._statistics(call)
        return self._tapping(call.outputs, call.with_gradients, True)(result)

    def _statistics(self, call: OpenCall) -> dict[str, Tap]:
        taps: dict[str, Tap] = {}
        for key, x in call.statistics().items():
            if self.is_array(x):
                self.read(x, taps.setdefault(key, Tap()))
        return taps

    def _tapping(self, taps: list[Tap], follows: bool, is_output: bool) -> Callable[[Any], Any]:
        known: dict[int, Any] = {}  # Attention asks whether its query is its key.

        def tapped(x: Any, may_replace: bool = follows) -> Any:
            if type(x) is tuple:
                return tuple(tapped(item, may_replace) for item in x)
            if isinstance(x, (tuple, list, Mapping)):  # It stays the object that its owner has.
                for item in x.values() if isinstance(x, Mapping) else x:
                    tapped(item, False)
            elif isinstance(x, np.ndarray) and x.dtype.kind in "fiub":
                taps.append(Tap([x.copy()]))
            elif id(x) not in known and self.is_array(x):
                taps.append(tap := Tap())
                self.read(x, tap)
                known[id(x)] = self.followed(x, tap, is_output) if may_replace else x
            return known.get(id(x), x)

        return tapped

    def calls(self) -> list[Call]:
        """The calls in the order of their starts, without those that a compiler only traced."""

        def values(taps: Sequence[Tap]) -> list[Value]:
            return [tap.value() for tap in taps if tap.arrays]

        def arrays(taps: Mapping[str, Tap]) -> dict[str, np.ndarray]:
            return {key: tap.value().array for key, tap in taps.items() if tap.arrays}

        has_run = [any(tap.arrays for tap in x.outputs) for x in self._calls]
        calls = []
        for at, x in enumerate(self._calls):
            if has_run[at]:
                held = values(x.inputs), values(x.outputs), arrays(x.before), arrays(x.after)
                calls.append(Call(x.layer, *held, sum(has_run[at + 1 : x.end])))
        return calls


class Observer:
    """Watches one network. This one sees no layers, which is right for a plain tree of arrays."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        """A context for work on the network, in the global precision that the observer found.

        The user's optimizer runs in float64 outside it. What the work changes beyond the network's
        own state, such as a global random generator, is put back.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def observing(self, loss: Loss) -> Iterator[tuple[Loss, Trace | None]]:
        """A context that gives the loss to differentiate, and the trace that this loss fills."""
        yield loss, None


def settings_of(layer: Any, attributes: Mapping[str, str]) -> dict[str, Any]:
    """Those of the layer's `attributes` that hold plain data, each under its key in `Layer`."""
    found = ((key, _plain(getattr(layer, name, None))) for name, key in attributes.items())
    return {key: x for key, x in found if x is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (tuple, list)):
        items = [*map(_plain, value)]
        return None if None in items else items
    return None
