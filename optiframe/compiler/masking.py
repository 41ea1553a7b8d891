"""Skipping an update under XLA, which cannot return early, without copying the state.

Selecting between new and old values last makes XLA copy every slot. So the rule is replayed from
its recording, with each slot masked before anything reads it.
"""

from collections.abc import Callable

from optiframe.base.ops import Array, Ops
from optiframe.compiler.graph import CALL, REDUCTIONS, VIEWS, Graph, Unrecordable

Named = dict[str, Array]


def masked_early(
    xp: Ops,
    function: Callable[[Ops, Array, Array, Named, Named], tuple[Array, Named]],
    p: Array,
    g: Array,
    slots: Named,
    k: Named,
    applies: Array,
) -> tuple[Array, Named]:
    """A change and new slots, with the change computed from each slot as it will be stored.

    If the change read the slots' unmasked values, XLA would compute them a second time from the
    old ones, and copy every slot to keep those alive. Raises `Unrecordable` unless the function is
    element-wise.
    """
    graph = Graph()
    inputs: dict[int, Array] = {}

    def symbol(value: Array) -> Array:
        if None in (shape := tuple(getattr(value, "shape", ()))):
            raise Unrecordable("an array of unknown shape")
        made = graph.array(len(inputs), shape)
        inputs[made.number] = value
        return made

    symbols = [{name: symbol(x) for name, x in table.items()} for table in (slots, k)]
    change, new = function(graph, symbol(p), symbol(g), *symbols)
    if any(node.op in (CALL, *REDUCTIONS, *VIEWS) for node in graph.nodes):
        raise Unrecordable("more than one element at a time")
    numbers = {name: graph.lift(x).number for name, x in new.items()}
    old = {number: slots[name] for name, number in numbers.items()}
    done: dict[int, Array] = {}

    def masked(number: int, value: Array) -> Array:
        if number not in old:
            return value
        done[id(old[number])] = xp.where(applies, value, old[number])
        return done[id(old[number])]

    change, *values = graph.replay(
        xp, inputs, [graph.lift(change).number, *numbers.values()], masked
    )
    # A slot that is an input, or the same node as another slot, is still unmasked.
    return change, {
        name: value if done.get(id(slots[name])) is value else xp.where(applies, value, slots[name])
        for name, value in zip(numbers, values, strict=True)
    }
