"""Constraints, such as Keras's, which hold for a parameter and for every copy of it.

A host applies one after the step. By then an average has taken in the forbidden value, so for a
parameter with copies the constraint acts inside the chain, between the rule and what follows it.
The average passes through it only on its way out: even a constraint that hardly moves an allowed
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
"""From a value of a parameter to the allowed one that takes its place."""
Constraints = Mapping[int, Constraint]
"""By the parameters' positions."""


class ConstrainedStorage(Storage):
    """For a framework whose parameters may have constraints."""

    @abc.abstractmethod
    def constraints(self) -> Constraints:
        """Of the trained parameters, as they are now."""


def in_chain(plan: Plan, constraints: Constraints) -> Constraints:
    """Those of parameters that have copies. For the others, after the step is soon enough."""
    return {
        index: constraint
        for index, constraint in constraints.items()
        if any(x.start == "param" or name == "average" for name, x in plan.slots(index).items())
    }


def for_any_dtype(xp: Ops, constraint: Constraint, param: Array) -> Constraint:
    """It sees the parameter's dtype only. What it leaves alone keeps all of its digits."""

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
    """After the rule. The stages that follow find an allowed parameter, and keep to it."""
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
