"""Calling the methods of rules and stages, so that a mistake in one gets an error that names it."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.compiler.graph import Graph, Symbol
from optiframe.compiler.probe import NeedsValue
from optiframe.compiler.uniform import Run
from optiframe.errors import MethodError, suggestion
from optiframe.rules import Rule, Scalars, Slots
from optiframe.spec.probing import Trial, Use

OWNER = "optiframe_method"
"""The attribute in which any other exception gets the name of the method that raised it."""


def of_decay(rule: Rule) -> tuple[str, ...]:
    """The names without a dot that the weight decay puts in the rule's `k`, or looks for there."""
    return ("shrink", "weight_decay") if rule.own_decay else ("shrink",)


def called(
    owner: str, method: Callable[..., Any], *args: Any, s: Slots, k: Scalars, hidden: Container[str]
) -> Any:
    """`method(*args, s, k)`. `owner` is its name, such as `adam.update`.

    `hidden` has the names in `k` that are the chain's, which an error does not list.
    """
    try:
        return method(*args, dict(s), k)
    except NeedsValue as error:
        raise MethodError(f"{owner} {error}.") from error
    except KeyError as error:
        name = error.args[0] if error.args else None
        if not isinstance(name, str):
            raise
        own = [key for key in k if "." not in key and key not in hidden]
        raise MethodError(
            f"{owner} reads {name!r}, but k has {own} and s has {list(s)}. Return a scalar from "
            f"scalars(), or declare a slot in slots().{suggestion(name, [*own, *s])}"
        ) from error
    except Exception as error:
        setattr(error, OWNER, owner)
        raise


@contextlib.contextmanager
def beyond_the_interface(xp: Ops, run: Run) -> Iterator[None]:
    """Refuse a sum of masks beside code that cannot take wrapped arrays. It would be an OR."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        if isinstance(error, MethodError) or not (isinstance(xp, Trial) and run.adds_masks):
            raise
        raise MethodError(
            f"{run.owner} adds comparisons, and also has code for one framework, where that sum "
            "would be a logical or. Write xp.where(a > 0, 1.0, 0.0) for each. The error was: "
            f"{error}"
        ) from error


def checked(
    xp: Ops, owner: str, result: Any, p: Array, s: Slots, needs_all: bool = True
) -> tuple[Array, Slots]:
    """The array and the slots that a method has returned, each in the shape that it must have."""
    what = "gradient" if owner.endswith(".gradient") else "change"
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping)):
        got = _kind(result[1]) + " for the slots" if is_pair else _kind(result)
        raise MethodError(
            f"{owner} returned {got}. Return the {what} and a dict of the new slots, as in "
            f"`return {what}, {{}}` if there are none."
        )
    array, new = result
    if new.keys() != s.keys() and (needs_all or not new.keys() <= s.keys()):
        raise wrong_slots(owner, new, s)
    array = _shaped(xp, owner, f"the {what}", array, p)
    return array, {n: _shaped(xp, owner, f"the slot {n!r}", x, s[n]) for n, x in new.items()}


def wrong_slots(owner: str, new: Mapping[str, Any], s: Mapping[str, Any]) -> MethodError:
    return MethodError(
        f"{owner} returned the slots {list(new)}, not {list(s)}. Return each slot that slots() "
        "declares, even if it is unchanged, and no other."
    )


def _shaped(xp: Ops, owner: str, what: str, x: Any, like: Array) -> Array:
    """Only a trial can judge a shape: in a step, `xp.where` on a known flag returns one side."""
    is_trial = isinstance(xp, (Graph, Trial))
    if known_zero(x) or (known(x) and not is_trial):
        return xp.full(None, float(x), xp.widen(like))
    if not (isinstance(x, Symbol) or hasattr(x, "shape")):
        raise MethodError(
            f"{owner} returned {_kind(x)} as {what}. Return an array of shape {_shape(like)}; "
            "xp.full(None, value, like) makes one from a number."
        )
    if _shape(x) == _shape(like):
        return x
    if not is_trial:
        x = x + xp.full(None, 0.0, xp.widen(like))
    if is_trial or len(_shape(x)) != len(_shape(like)):
        remedy = "Reshape it, or broadcast it with `+ xp.full(None, 0.0, like)` if that is meant"
        if what.startswith("the slot"):
            remedy = f"Reshape it, or declare it with Slot(shape={_shape(x)})"
        raise MethodError(
            f"{owner} returned {what} with shape {_shape(x)}, not {_shape(like)}. {remedy}."
        )
    return x


def _shape(x: Array) -> tuple[int, ...]:
    """A symbol's `shape` would count as a read by the arithmetic."""
    return x.node.shape if isinstance(x, Symbol) else tuple(x.shape)


def _kind(value: Any) -> str:
    if isinstance(value, Symbol) or hasattr(value, "shape"):
        return "an array"
    if isinstance(value, (tuple, list)):
        return f"{len(value)} values"
    return "None" if value is None else f"a {type(value).__name__}"


def scalars(
    owner: str, part: Any, use: Use, xp: Ops, t: Array, lr: Array, carried: Scalars
) -> Scalars:
    """`part.scalars(...)`, checked. A `t` that is a Python number allows any code."""
    try:
        if use.wrapped and "scalars" in use.wrapped:
            run = Run(f"{owner}.scalars", xp, None)
            own = run.with_settings(part, use.fixed)
            k = run.unwrapped(own.scalars(run.xp, *run.wrapped((t, lr, carried))))
        else:
            k = part.scalars(xp, t, lr, carried)
    except KeyError as error:
        raise MethodError(
            f"{owner}.scalars reads {error}, but carried has {list(carried)}. Declare it, with its "
            "first value, in the class attribute carried."
        ) from error
    except (TypeError, ValueError) as error:
        if isinstance(error, MethodError) or isinstance(xp, Graph) or (known(t) and known(lr)):
            raise
        raise MethodError(
            f"{owner}.scalars fails on arrays, which t, lr and the settings are here. Use xp.where "
            f"for a branch, and xp's functions for float() and math. The error was: {error}"
        ) from error
    if not isinstance(k, dict):
        raise MethodError(f'{owner}.scalars returned {_kind(k)}. Return a dict, as {{"lr": lr}}.')
    for name in part.carried:
        if name not in k:
            raise MethodError(f"{owner}.scalars must return the new value of the carried {name!r}.")
    return k
