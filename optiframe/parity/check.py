"""The entry to the parity check, on the built-in network or on a person's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.parity import builtin, own
from optiframe.parity.report import Report
from optiframe.spec import Spec, SpecLike

Loss = Callable[..., Any]


class _Unsaid(str):
    """A default that can be told from the same word, given."""


_FLOAT64 = _Unsaid("float64")


def check_parity(
    spec: SpecLike,
    *,
    backends: Sequence[str] | None = None,
    steps: int = 100,
    dtype: str = _FLOAT64,
    tolerance: float | None = None,
    networks: Sequence[Any] | None = None,
    loss: Loss | Sequence[Loss] | None = None,
    batch: Any = None,
    names: Names | Sequence[Names | None] | None = None,
    flatten: Flatten | Sequence[Flatten | None] | None = None,
) -> Report:
    """Train a small network on each backend, by default on every installed one.

    Raise `AssertionError` if one ends further from the float64 reference than `tolerance` times
    the distance travelled: by default 1e-8 in float64 and 1e-3 in float32, and more for a spec
    that amplifies rounding. The error has the report as `report`.

    `networks` are your own ports of one model, which run in their own dtype and are put back as
    they were. Each has a `loss(network, *batch)`, and gets the first one's weights as
    `Optimizer.load` would give them, with its `names` and `flatten`. The report then says whether
    the forward pass, the gradients or the update parted first.
    """
    if networks is None:
        if any(x is not None for x in (loss, batch, names, flatten)):
            raise ValueError("loss, batch, names and flatten go with networks, which is missing")
        report = measure(spec, backends, steps, str(dtype), tolerance)
    else:
        if backends is not None:
            raise ValueError("backends: the networks tell them, so give only one of the two")
        _check(steps, dtype, tolerance)
        if not isinstance(networks, (list, tuple)) or len({*map(id, networks)}) < max(
            len(networks), 2
        ):
            raise ValueError("networks: expected a list of two or more different networks")
        if loss is None:
            raise ValueError("loss: missing; networks need a function loss(network, *batch)")
        count = len(networks)
        pairing = _each(names, count - 1, "names"), _each(flatten, count - 1, "flatten")
        task = own.Task(networks, _each(loss, count, "loss"), _arguments(batch), *pairing)
        wanted = None if dtype is _FLOAT64 else dtype
        report = own.measure(Spec(spec), task, steps, wanted, tolerance)
    if not report.passed:
        error = AssertionError(f"the backends disagree:\n{report}")
        vars(error)["report"] = report
        raise error
    return report


def measure(
    spec: SpecLike, backends: Sequence[str] | None, steps: int, dtype: str, tolerance: float | None
) -> Report:
    spec = Spec(spec)
    _check(steps, dtype, tolerance)
    return builtin.measure(spec, backends, steps, dtype, tolerance)


def _check(steps: int, dtype: str, tolerance: float | None) -> None:
    if dtype not in builtin.TOLERANCES:
        raise ValueError(f"dtype: got {dtype!r}, expected float64 or float32")
    if steps < 1 or not (tolerance is None or 0 <= tolerance < math.inf):
        raise ValueError(f"expected steps >= 1 and a tolerance >= 0, got {steps} and {tolerance}")


def _each(given: Any, count: int, key: str) -> Sequence[Any]:
    if not isinstance(given, (list, tuple)):
        return [given] * count
    if len(given) != count:
        whose = "network" + " after the first" * (key != "loss")
        raise ValueError(f"{key}: expected one for all, or one for each {whose}")
    return given


def _arguments(batch: Any) -> Sequence[Any]:
    return () if batch is None else batch if isinstance(batch, (tuple, list)) else (batch,)
