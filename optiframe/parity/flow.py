"""Which layer feeds which, as far as their values tell. Hooks give no graph of the layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optiframe.backend.observing import Call
from optiframe.base import trees
from optiframe.parity import formulas

_LOOKED_BACK = 16


def inner_calls(calls: Sequence[Call], at: int) -> Sequence[Call]:
    return calls[at + 1 : at + 1 + calls[at].inner]


def have_one_input(first: Call, second: Call) -> bool:
    if not (first.inputs and second.inputs):
        return False
    return np.array_equal(first.inputs[0].array, second.inputs[0].array)


def activations_between(source: Call, call: Call) -> list[str]:
    return (
        formulas.activations(source.outputs[0].array, call.inputs[0].array) if call.inputs else []
    )


def sources(calls: Sequence[Call], batch: Sequence[Any]) -> list[int | None]:
    """For each call the position of the one that it takes its input from, or None for the batch.

    Where more than an activation is between two layers, that is the call before it.
    """
    given = [x for x in trees.flatten(batch).values() if isinstance(x, np.ndarray)]
    found: list[int | None] = []
    for at, call in enumerate(calls):
        earlier = range(at - 1, -1, -1)
        sibling = next((x for x in earlier if have_one_input(calls[x], call)), None)
        if sibling is not None:
            found.append(found[sibling])
        elif not at or any(_holds(call, x) for x in given):
            found.append(None)
        else:
            feeding = (x for x in earlier[:_LOOKED_BACK] if activations_between(calls[x], call))
            found.append(next(feeding, at - 1))
    return found


def _holds(call: Call, array: np.ndarray) -> bool:
    """Whether its input has the elements of the array, in any order."""
    if not call.inputs or call.inputs[0].array.size != array.size or array.dtype.kind not in "fiu":
        return False
    return np.array_equal(np.sort(call.inputs[0].array, None), np.sort(array, None))
