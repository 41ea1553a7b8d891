"""Resolves a spec against optax's masks: its weight decay's, and those of enclosing wrappers."""

from typing import Any

import jax
import numpy as np
import optax
from msgspec.structs import replace

from optiframe.dialects.outgoing import changed
from optiframe.errors import SpecError, listed
from optiframe.params.selectors import matches
from optiframe.spec import Spec, optional
from optiframe.spec.parameters import Statement
from optiframe.stages.mask import TreeMask, selecting
from optiframe_jax.describe import name_of, named_leaves


def resolved(spec: Spec, tree: Any) -> Spec:
    """The spec with its decay mask replaced by the names it spares. A tree of None has none."""
    decay: Any = spec.weight_decay
    if decay and isinstance(decay.exclude, TreeMask):
        spec = changed(spec, weight_decay=replace(decay, exclude=_spared(decay.exclude, tree)))
    return _for_part_of_model(spec, tree)


def _for_part_of_model(spec: Spec, tree: Any) -> Spec:
    """Make entries optional if they may be meant for leaves that a partition or filter removed."""

    def is_gap(node: Any) -> bool:
        return node is None or isinstance(node, optax.MaskedNode)

    if tree is None or not any(map(is_gap, jax.tree.leaves(tree, is_gap))):
        return spec
    names = [name_of(path) for path, _ in jax.tree.leaves_with_path(tree, is_gap)]

    def is_optional(entry: optional.Entry) -> bool:
        patterns = optional.patterns_of(entry)
        if isinstance(entry, Statement) and not patterns:  # A leaf that is gone has no shape.
            return True
        if entry.optional or not patterns:
            return entry.optional
        return all(any(matches(pattern, name) for name in names) for pattern in patterns)

    return optional.marked(spec, is_optional)


def _spared(mask: TreeMask, tree: Any) -> tuple[str, ...]:
    if not (names := list(named_leaves(tree))):
        return ()
    # An Equinox module that holds flags can be called too.
    is_function = callable(mask.source) and all(map(callable, jax.tree.leaves(mask.source)))
    given = mask.source(tree) if is_function else mask.source
    is_one_flag = jax.tree_util.all_leaves([given])
    flags = {"": given} if is_one_flag else named_leaves(given)

    def flag_of(name: str) -> Any:
        while name and name not in flags:  # A flag may stand for a whole subtree.
            name = name.rpartition("/")[0]
        return flags.get(name)

    found = {name: flag_of(name) for name in names}
    if unclear := [name for name, flag in found.items() if not _is_flag(flag)]:
        raise SpecError(
            f"{mask.keyword}: has neither true nor false for {listed(unclear)}. Give a tree shaped "
            "like the parameters; one with named tuples must come from a function."
        )
    return selecting(name for name in names if not found[name])


def _is_flag(flag: Any) -> bool:
    return isinstance(flag, (int, float, np.generic, np.ndarray, jax.Array)) and np.size(flag) == 1
