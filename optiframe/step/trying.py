"""Trials of a chain on NumPy, for the mistakes that its recording cannot show."""

from collections.abc import Callable

import numpy as np

from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.compiler.graph import Unrecordable
from optiframe.compiler.probe import Probe
from optiframe.errors import MethodError
from optiframe.plan.plan import Plan
from optiframe.rules import Scalars
from optiframe.spec.probing import Trial
from optiframe.step import calling, elementwise, recording


def tried(plan: Plan, index: int) -> list[str]:
    """Try a chain that cannot be recorded, to tell a mistake from code that is only slow.

    Raise `MethodError` for a mistake. Otherwise list the totals that the chain asks for.
    """
    cohort, info = plan.cohort_of[index], plan.infos[index]
    assert cohort is not None
    sliced = info.stacked if cohort.by_slice else 0
    if sliced:
        info, cohort = info.one_slice(), cohort.of_one_slice
    slots = plan.declared(index).items()
    shapes = {name: info.shape if x.shape is None else x.shape[sliced:] for name, x in slots}
    names = recording.first_scalars(plan, cohort).k

    def run(xp: Ops, array: Callable[..., Array], scalar: Callable[..., Array]) -> list[str]:
        shares: Scalars = {}
        p, g = array(recording.PARAM, info.shape), array(recording.GRADIENT, info.shape)
        s = {name: array(name, shape) for name, shape in shapes.items()}
        k = {name: scalar(name) for name in names}
        elementwise.descend(xp, cohort.without_remainders, info, p, g, s, k, True, shares)
        return list(shares)

    def ones(_: str, shape: tuple[int, ...]) -> Array:
        return np.ones(shape, np.float32)

    graph = Probe()
    try:
        return run(graph, graph.array, graph.scalar)
    except MethodError:
        raise
    except Exception as error:  # A user's code may raise anything for a symbol.
        is_foreign = isinstance(error, (Unrecordable, TypeError))
    try:
        with np.errstate(all="ignore"):
            return run(Trial(), ones, lambda name: np.float32(names[name]))
    except MethodError:
        raise
    except Exception as error:
        owner = getattr(error, calling.OWNER, None)
        if is_foreign or owner is None:  # It may be written for one framework's arrays.
            return []
        raise MethodError(
            f"{owner} fails for {info.name}, of shape {info.shape}, with {error!r}. It must work "
            "for each parameter that it gets, and for_param or a group can choose those."
        ) from error


def require_positive(plan: Plan, index: int) -> None:
    """Refuse a `positive` slot that one update makes negative, since 8 bits would lose the sign."""
    info = plan.infos[index]
    small = plan.of_some({index: info.resized([min(length, 4) for length in info.shape])})
    try:
        (cohort,), (info,), declared = small.cohorts, small.infos, small.declared(0)
        g = np.random.default_rng(0).normal(size=info.shape)
        s = {name: slot.first_value(NUMPY, g) for name, slot in declared.items()}
        k = recording.first_scalars(small, cohort).k
        with np.errstate(all="ignore"):
            new = elementwise.descend(NUMPY, cohort, info, g, g, s, k, True, {}).new
    except Exception:  # A user's code may need its own framework, or its model's shapes.
        return
    for name, x in new.items():
        if declared[name].kind == "positive" and np.any((x < 0) & (x != s[name])):
            raise MethodError(
                f"the slot {name!r} of {info.name} is declared positive, but an update makes it "
                'negative. Declare it with kind="signed".'
            )
