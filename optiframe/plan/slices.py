"""Whether a chain looks beyond single elements, so that it must see a stack's slices apart."""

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
    """Has whatever is asked for."""

    def __init__(self, symbol: Symbol) -> None:
        self._symbol = symbol

    def __missing__(self, name: str) -> Symbol:
        return self._symbol

    def get(self, name: str, default: Any = None) -> Any:
        return self._symbol


def reads_whole_tensor(rule: Rule, stages: Sequence[Stage], shape: tuple[int, ...]) -> bool:
    """Found by running it on symbols, so that no rule or stage can forget to say so."""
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
    except Exception:  # Whatever its own code makes of a symbol. Slices are never wrong.
        return True
    return bool(graph.sums)


def sees_whole_tensors(rule: Rule, groups: Sequence[Group], stages: Sequence[Stage]) -> bool:
    """Whether stacks and layouts matter to a spec with these parts."""
    rules = filter(None, (rule, *(group.rule for group in groups)))
    return any(reads_whole_tensor(each, stages, (2, 2)) for each in rules)


def declared_slots(rule: Rule, info: ParamInfo) -> dict[str, Slot]:
    """The rule's slots for a parameter. Each slice has its own of those that have another shape."""
    slots = rule.slots(info.slice_shape)
    if not info.stacked:
        return slots
    return {
        name: slot if slot.shape is None else slot._replace(shape=info.stack_shape + slot.shape)
        for name, slot in slots.items()
    }
