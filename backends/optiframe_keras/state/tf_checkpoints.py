"""An optimizer's state in a `tf.train.Checkpoint`.

A restore looks up the saved children in their order before it writes any value, and calls nothing
afterwards. A child that is not found is set aside with its position in the file. So we hold back
one child that every format has, and at the next lookup we read the file through that position.
"""

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optiframe_keras.state.storage import KerasStorage

_HELD_BACK = object()
"""A key in the children that a restore keeps between its lookups."""


def _tf() -> Any:
    return importlib.import_module("tensorflow")


class Saved:
    """An object in the checkpoint that is being restored."""

    def __init__(self, position: Any) -> None:
        self._position, self.checkpoint = position, position.checkpoint

    def children(self) -> dict[str, "Saved"]:
        return {
            child.local_name: Saved(self._position.create_child_position(child.node_id))
            for child in self._position.object_proto.children
        }

    def parent(self, name: str) -> "Saved":
        """The object that has this one under `name`."""
        wanted, nodes = (name, self._position.proto_id), self.checkpoint.object_graph_proto.nodes
        number = next(
            number
            for number, node in enumerate(nodes)
            if any((child.local_name, child.node_id) == wanted for child in node.children)
        )
        return Saved(self._position.create_child_position(number))

    def slots(self) -> list[tuple[str, "Saved"]]:
        """A Keras 2 optimizer's slots, each with its name."""
        return [
            (
                slot.slot_name,
                Saved(self._position.create_child_position(slot.slot_variable_node_id)),
            )
            for slot in self._position.object_proto.slot_variables
        ]

    def has_value(self) -> bool:
        return bool(self._position.is_simple_variable())

    def value(self) -> np.ndarray:
        (tensor,) = self._position.value_tensors().values()
        return np.asarray(tensor.numpy())

    def consume(self, owner: Any) -> None:
        """Make the restore leave this object to us, unless it has already matched the object."""
        if self._position.proto_id not in self.checkpoint.object_by_proto_id:
            self._position.bind_object(owner)


class InCheckpoints:
    """Extends TensorFlow's two hooks for an object that lists and looks up its own children."""

    storage: KerasStorage
    _held_back: str
    """The child to hold back. It must not be last, and must come before the parameters' state."""
    _deferred_dependencies: dict[str, list[Any]]

    def _restore(self, children: dict[str, Saved]) -> None:
        """Load what needs more than an assignment. TensorFlow then restores the other children."""
        raise NotImplementedError

    def _children_until_built(self) -> dict[str, Any]:
        """The children that save the state which has no variables yet."""
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **options))  # type: ignore[misc]
        if save_type == "checkpoint":
            self.storage.warn_if_averaged()
            if not self.storage.params:
                children |= self._children_until_built()
        return children

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if not cached_dependencies:  # Only a restore passes this argument.
            return super()._lookup_dependency(name)  # type: ignore[misc]
        if name == self._held_back:
            cached_dependencies[_HELD_BACK] = True
            return None
        if _HELD_BACK in cached_dependencies and self._held_back in self._deferred_dependencies:
            held_back = Saved(self._deferred_dependencies.pop(self._held_back)[-1])
            children = held_back.parent(self._held_back).children()
            self._restore(children)
            cached_dependencies.clear()  # The variables may be new.
            cached_dependencies.update(self._trackable_children())
        return cached_dependencies.get(name)


def count_as_restored(storage: KerasStorage, variables: Iterable[Any]) -> None:
    """Make `assert_consumed` accept variables that we filled, or that the saved format lacks."""
    if storage.restore is None:
        return
    for variable in variables:
        storage.restore.object_by_proto_id[-id(variable)] = variable  # No node has such a number.
    if storage.params:
        storage.restore = None  # No more variables will come.


def holder(storage: KerasStorage, variables: dict[str, Any], values: dict[str, np.ndarray]) -> Any:
    """An object whose children are the variables, and stand-ins for the values."""
    children = variables | stand_ins(storage, values)
    if storage.holder is None:
        storage.holder = _tf().Module()
    for name in [name for name in vars(storage.holder) if name.isdigit() and name not in children]:
        delattr(storage.holder, name)
    for name, variable in children.items():
        setattr(storage.holder, name, variable)
    return storage.holder


def stand_ins(storage: KerasStorage, values: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Variables that hold these values for a save. Each lasts until its value changes."""
    tf, old, new = _tf(), storage.stand_ins, {}
    with tf.init_scope():
        for name, value in values.items():
            is_current = name in old and np.array_equal(old[name].numpy(), value, equal_nan=True)
            new[name] = old[name] if is_current else tf.Variable(value, trainable=False)
    storage.stand_ins = new
    count_as_restored(storage, new.values())
    return new
