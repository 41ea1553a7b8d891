"""Finds whether a chain is more than element-wise, and so must run on each slice of a stack."""

from collections.abc import Sequence
from typing import Any

from optiframe.compiler.graph import ARRAY, Symbol
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Slots
from optiframe.rules.base import Slot
from optiframe.spec.groups import Group
from optiframe.spec.probing import AnyFunction
from optiframe.stages import ParamUpdate, Stage


class _Scalars(dict[str, Symbol]):
    """A dict of scalars that answers every name with the same symbol."""

    def __init__(self, symbol: Symbol) -> None:
        self._symbol = symbol

    def __missing__(self, name: str) -> Symbol:
        return self._symbol

    def get(self, name: str, default: Any = None) -> Any:
        return self._symbol


def reads_whole_tensor(rule: Rule, stages: Sequence[Stage], shape: tuple[int, ...]) -> bool:
    """Run the chain on symbols to find out, so that no rule or stage has to declare it."""
    declared = rule.slots(shape)
    if rule.canonical or any(slot.shape is not None for slot in declared.values()):
        return True
    if any(stage.needs_norm() == "per_tensor" for stage in stages):
        return True
    graph = AnyFunction()
    x = graph.symbol(ARRAY, 0)
    slots: Slots = dict.fromkeys(declared, x)
    u, k = ParamUpdate(rule, declared, x, _Scalars(x), {}, p=x, g=x, change=x), _Scalars(x)
    try:
        rule.update(graph, x, x, slots, k)
        for stage in stages:
            stage.before_rule(graph, u, k)
            stage.adjust_change(graph, u, k)
    except Exception:  # A user's code may fail on a symbol. Running by slice is always right.
        return True
    return bool(graph.sums)


def sees_whole_tensors(rule: Rule, groups: Sequence[Group], stages: Sequence[Stage]) -> bool:
    """Whether stacks and layouts matter to a spec with these parts."""
    rules = filter(None, (rule, *(group.rule for group in groups)))
    return any(reads_whole_tensor(each, stages, (2, 2)) for each in rules)


def declared_slots(rule: Rule, info: ParamInfo) -> dict[str, Slot]:
    """The rule's slots for a parameter. A slot with its own shape is kept once for each slice."""
    slots = rule.slots(info.slice_shape)
    if not info.stacked:
        return slots
    return {
        name: slot if slot.shape is None else slot._replace(shape=info.stack_shape + slot.shape)
        for name, slot in slots.items()
    }
