"""The sums over all parameters that an update needs before any of them changes.

A rule or stage asks for one with `xp.total`, and gets it as a scalar. The sums come from dry runs
of the chain, which write nothing: one run for each round of sums that do not depend on each other.
"""

import collections
from collections.abc import Sequence

from optiframe.compiler.graph import SCALAR, needed
from optiframe.errors import MethodError
from optiframe.plan.plan import Plan
from optiframe.rules.base import ESTIMATED
from optiframe.spec import Spec, probing
from optiframe.stages.base import is_like_a_rule
from optiframe.step import elementwise, recording, trying
from optiframe.step.elementwise import FOR_ESTIMATES, TOTAL

Rounds = Sequence[tuple[str, ...]]


def rounds(plan: Plan) -> Rounds:
    """The names of the plan's totals, in the order in which they can be found.

    This runs each chain on symbols, so it is also what reports a mistake in a rule or stage.
    """
    if (found := plan.recordings.get(TOTAL)) is None:
        found = plan.recordings[TOTAL] = _rounds(plan)
    return found


def are_likely(spec: Spec) -> bool:
    """Whether a spec asks for totals, as far as that can be told without its parameters."""
    plan = Plan(spec, [])
    rules = [spec.rule, *(group.rule for group in spec.groups if group.rule)]
    stages = [stage for stage in plan.stages if is_like_a_rule(stage) and not stage.needs_norm()]
    return (
        bool(plan.estimates)
        or any(map(probing.asks_for_totals, [*rules, *stages]))
        or any(x.needs_norm() and x.key not in plan.see_raw_gradients for x in plan.stages)
    )


def _rounds(plan: Plan) -> Rounds:
    waits: dict[str, set[str]] = {}
    counts: dict[str, dict[int, int]] = {}
    every = {(plan.cohort_of[i], elementwise.form(plan.infos[i])): i for i in plan.trained}
    for index in every.values():
        own = _waits(plan, index)
        if plan.scales(index):
            trying.require_positive(plan, index)
        for name, earlier in own.items():
            waits.setdefault(name, set()).update(earlier)
        owners = collections.Counter(name.rpartition(".")[0] for name in own)
        for owner, count in owners.items():
            counts.setdefault(owner, {})[count] = index
    for owner, callers in counts.items():
        if len(callers) > 1:
            (a, first), (b, second), *_ = ((n, plan.infos[i].name) for n, i in callers.items())
            raise MethodError(
                f"{owner.removeprefix(TOTAL)} calls xp.total {a} times for {first} and {b} times "
                f"for {second}. The calls are matched by their order, so make the same calls for "
                "each parameter, with 0 where it adds nothing."
            )
    for setting in plan.moving:
        if setting.key in plan.unmovable:
            raise plan.cannot_move(setting.key)
    found: list[tuple[str, ...]] = []
    while waits:
        found.append(ready := tuple(name for name in waits if waits[name].isdisjoint(waits)))
        assert ready, "a total can depend only on those that were asked for before it"
        waits = {name: earlier for name, earlier in waits.items() if name not in ready}
    return found


def _waits(plan: Plan, index: int) -> dict[str, set[str]]:
    """The totals that a parameter adds to, each with those that its share depends on."""
    chain = recording.chain(plan, index)
    if isinstance(chain, str):
        names = trying.tried(plan, index)
        waits = {name: set(names[:at]) for at, name in enumerate(names)}
    else:
        nodes, waits = chain.update.graph.nodes, {}
        for name, share in chain.shares.items():
            read = {nodes[n].detail for n in needed(nodes, [share]) if nodes[n].op == SCALAR}
            if any(x.startswith(ESTIMATED) for x in read) and not name.startswith(FOR_ESTIMATES):
                read |= {x for x in chain.shares if x.startswith(FOR_ESTIMATES)}
            waits[name] = read & chain.shares.keys()
    together = {name for name in waits if name.startswith(FOR_ESTIMATES)}
    before = {x for name in together for x in waits[name]} - together
    return waits | dict.fromkeys(together, before)
