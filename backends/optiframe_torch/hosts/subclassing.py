"""Gives one object of a host the overrides that a subclass would, and leaves its class alone."""

import functools
import inspect
from typing import Any


class Overrides:
    """Holds methods that go in front of a host's own. They reach those through `as_host`."""

    as_host: Any


@functools.cache
def _subclass(overrides: type, base: type) -> type:
    """Python lets an object change only to a class of the same layout, so `base` is the one base.

    The class keeps its name, from which hosts derive those of logs and files.
    """
    members: dict[str, Any] = {n: x for n, x in vars(overrides).items() if inspect.isfunction(x)}
    members |= {"__module__": base.__module__, "spec_overrides": overrides}
    members["as_host"] = property(lambda self: super(made, self))
    members["__reduce_ex__"] = lambda self, _: (_new, (overrides, base), vars(self))
    made: Any = type(base.__name__, (base,), members)
    return made


def _new(overrides: type, base: type) -> Any:
    """A pickle cannot name the subclass, so it makes that again."""
    return object.__new__(_subclass(overrides, base))


def has(instance: Any, overrides: type) -> bool:
    return getattr(instance, "spec_overrides", None) is overrides


def mix_into(instance: Any, overrides: type) -> None:
    if not has(instance, overrides):
        instance.__class__ = _subclass(overrides, instance.__class__)
