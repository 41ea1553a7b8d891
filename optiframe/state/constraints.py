"""Constraints, such as Keras's, which hold for a parameter and for every copy of it.

A host applies a constraint after the step, when an average has already taken in the forbidden
value. So for a parameter with copies, the constraint acts inside the chain, right after the rule.
The average is constrained only when it is read: even a constraint that hardly moves an allowed
value would add up over the many steps that an average remembers.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping

from optiframe.base.ops import Array, Ops
from optiframe.plan.plan import Cohort, Plan
from optiframe.rules import Scalars
from optiframe.rules.schedule_free import ScheduleFree
from optiframe.stages import ParamUpdate
from optiframe.state.storage import Storage

Constraint = Callable[[Array], Array]
"""Maps a value of a parameter to the allowed value that takes its place."""
Constraints = Mapping[int, Constraint]
"""The constraints, by each parameter's index in the plan."""


class ConstrainedStorage(Storage):
    """The storage of a framework whose parameters may have constraints."""

    @abc.abstractmethod
    def constraints(self) -> Constraints:
        """The current constraints of the trained parameters."""


def in_chain(plan: Plan, constraints: Constraints) -> Constraints:
    """The constraints of parameters with copies. The others can be applied after the step."""
    return {
        index: constraint
        for index, constraint in constraints.items()
        if any(x.start == "param" or name == "average" for name, x in plan.slots(index).items())
    }


def for_any_dtype(xp: Ops, constraint: Constraint, param: Array) -> Constraint:
    """Wrap a constraint to see only the parameter's dtype. Unchanged elements keep all digits."""

    def allowed(value: Array) -> Array:
        seen = xp.cast(value, param)
        new = xp.cast(constraint(seen), param)
        if value.dtype == param.dtype:
            return new
        return xp.where(new == seen, value, xp.cast(new, value))

    return allowed


def imposed(
    xp: Ops, cohort: Cohort, u: ParamUpdate, k: Scalars, applies: Array, constraint: Constraint
) -> ParamUpdate:
    """Impose a constraint after the rule, so that the later stages find an allowed parameter."""
    param, new = u.param(xp), dict(u.new)
    for name in (name for name in cohort.copies if name in u.declared):
        free = new.get(name, u.old[name])
        new[name] = xp.where(applies, constraint(free), free)
        if isinstance(u.rule, ScheduleFree):
            # The parameter follows z directly, and through the average that z has just entered.
            share = k["c"] - k["size"] / xp.where(k["lr"] > 0, k["lr"], 1.0)
            param = xp.cast(xp.widen(param) + xp.cast(share, free) * (new[name] - free), param)
    stored = xp.where(applies, constraint(param), param)
    unmoved = xp.full(None, 0.0, xp.widen(stored))  # A plain 0 would mean that nothing is written.
    return dataclasses.replace(u, stored=stored, change=unmoved, new=new, constraint=constraint)
