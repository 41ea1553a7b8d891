"""Gives one object of a host the overrides that a subclass would, and leaves its class alone."""

import functools
from typing import Any


class Overrides:
    """The base of the methods that go in front of a host's own."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle cannot name the class that `mix_into` made, so it makes that again."""
        return _new, type(self).__bases__, vars(self)


@functools.cache
def _subclass(overrides: type, base: type) -> type:
    """Hosts derive the names of logs and files from the class's, so it keeps that."""
    return type(base.__name__, (overrides, base), {"__module__": base.__module__})


def _new(overrides: type, base: type) -> Any:
    return object.__new__(_subclass(overrides, base))


def mix_into(instance: Any, overrides: type) -> None:
    if not isinstance(instance, overrides):
        instance.__class__ = _subclass(overrides, instance.__class__)
