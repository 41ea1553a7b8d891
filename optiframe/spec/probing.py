"""Finds the settings of a user's rule that can move, by running the rule with symbols for them.

A setting moves if it is scheduled, traced or written during the run. One that the rule branches on,
or hands to `math`, must stay a Python number. The sample parameters may miss a branch of a rule
that tells parameters apart, so its settings move only if the spec schedules or traces them.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.base.traced import Traced, holds
from optiframe.compiler.graph import Graph, Symbol, Unrecordable
from optiframe.params import ROLES, ParamInfo
from optiframe.rules import Rule, is_shipped
from optiframe.schedules import Schedule
from optiframe.schedules.blocks import Real, reals, stand_in, with_reals

_SAMPLES = [ParamInfo.of_layer("w", (2,) * rank, role) for rank in range(5) for role in ROLES]


@functools.lru_cache(maxsize=256)
def fixed(rule: Rule) -> dict[str, str]:
    """The real-valued fields that cannot move, each with the reason."""
    if is_shipped(rule):
        return dict.fromkeys(rule.start_options, "it only says where a slot starts")
    found = {}
    for real in reals(rule):
        try:
            is_certain = min(_run(rule, real, info) for info in _SAMPLES)
        except Exception:  # The rule's own code may raise anything for a symbol.
            found[real.field] = f"{rule.name} needs it as a Python number"
            continue
        if not (is_certain or holds(getattr(rule, real.field), (Schedule, Traced))):
            found[real.field] = (
                f"{rule.name} may need it as a Python number for some parameter "
                "(if it does not, give it a constant schedule)"
            )
    return found


def passed_on(rule: Rule, info: ParamInfo) -> list[Real]:
    """The settings of a parameter's rule that `update` may read from `self`, and that can move."""
    if is_shipped(rule):
        return []
    moving = [real for real in reals(rule) if real.field not in fixed(rule)]
    derived = _symbolic(rule, moving, Graph()).for_param(info)
    return [real for real in reals(derived) if isinstance(real.of(derived), Symbol)]


def _symbolic(rule: Rule, chosen: Sequence[Real], graph: Graph) -> Rule:
    plain = with_reals(rule, ((real, stand_in(real.of(rule))) for real in reals(rule)))
    return with_reals(plain, ((real, graph.lift(0.5)) for real in chosen))


def _run(given: Rule, real: Real, info: ParamInfo) -> bool:
    """Run the rule with a symbol for `real`. Return whether it treats all parameters alike."""
    graph = Graph()
    rule = _symbolic(given, [real], graph).for_param(info)
    declared, unknown = rule.slots(info.shape), graph.scalar(0)
    if any(isinstance(slot.start, Symbol) for slot in declared.values()):
        raise TypeError("a slot starts from it")
    k = rule.scalars(graph, unknown, unknown, dict.fromkeys(rule.carried, unknown))
    names = [*k, *rule.periodic_scalars(NUMPY, 0), "weight_decay", "shrink"]

    def arithmetic(xp: Ops, array: Any, scalar: Array) -> None:
        slots = {name: array(slot.shape or info.shape) for name, slot in declared.items()}
        rule.update(xp, array(info.shape), array(info.shape), slots, dict.fromkeys(names, scalar))
        rule.evaluation(xp, array(info.shape), slots)

    with contextlib.suppress(Unrecordable):
        arithmetic(graph, lambda shape: graph.array(0, shape), unknown)
        return type(given).for_param is Rule.for_param and not graph.reads_shapes
    with np.errstate(all="ignore"):  # This passes only if the setting is left to `scalars`.
        arithmetic(NUMPY, np.ones, 0.5)
    return False
