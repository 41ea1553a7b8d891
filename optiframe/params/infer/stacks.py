"""Which layers of a tree are stacked, as `scan` and `vmap` leave them.

A layer's shapes often allow several readings: a kernel of rank 3 is a convolution's, or a stack of
matrices. But a stack runs through a whole subtree, so one layer that is clear settles the others.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from optiframe.params.infer.words import COPIES
from optiframe.params.info import Shape

_LIFTED = re.compile(r"Scan|Vmap|(?:^|_)(?:scan|scanned|vmap|vmapped|layer_stack)(?:_|$)")


class Layer(NamedTuple):
    path: tuple[str, ...]
    shape: Shape
    """The shape of the layer's weight."""
    depths: Sequence[int]
    """The possible numbers of stacked leading axes, in rising order."""


def shared_depths(layers: Sequence[Layer]) -> list[int]:
    """For each layer, the number of stacked axes that it has from the subtrees that it is in."""
    found = [0] * len(layers)

    def visit(inside: list[int], level: int, depth: int) -> None:
        members = [layers[i] for i in inside]
        name = members[0].path[level - 1] if level else ""
        wanted = max(depth + _named_stacks(name), *(layer.depths[0] for layer in members))
        while depth < wanted and _have_in_common(members, depth + 1):
            depth += 1
        children: dict[str, list[int]] = {}
        for index in inside:
            if len(path := layers[index].path) > level:
                children.setdefault(path[level], []).append(index)
            else:
                found[index] = depth
        for child in children.values():
            visit(child, level + 1, depth)

    if layers:
        visit(list(range(len(layers))), 0, 0)
    return found


def _have_in_common(layers: Sequence[Layer], depth: int) -> bool:
    stacks = {layer.shape[:depth] for layer in layers}
    return len(stacks) == 1 and all(layer.depths[-1] >= depth for layer in layers)


def _named_stacks(name: str) -> int:
    """flax names a lifted module after its transforms, as in `VmapDense_0`."""
    is_plural = not COPIES.isdisjoint(name.lower().split("_")) and name.endswith(("s", "ble"))
    return len(_LIFTED.findall(name)) or int(is_plural)
