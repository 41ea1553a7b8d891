"""The errors and warnings that optiframe raises."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class SpecError(ValueError):
    """A spec is not valid, or cannot be used where you asked for it. This is a `ValueError`.

    Examples are an unknown key, a value that is out of range, a pattern that matches no parameter,
    and a spec that `to_stock` cannot express in a library's own classes. For a bad key or value,
    the message gives the key's path and says what is allowed.

    Examples:
        >>> import optiframe
        >>> try:
        ...     optiframe.Spec({"name": "adam", "lr": -1})
        ... except optiframe.SpecError as error:
        ...     print(error)
        lr: got -1, expected a finite number >= 0.
    """


class UnknownSettingError(SpecError, KeyError):
    """`hyperparams` has no such key."""

    __str__ = SpecError.__str__


class MethodError(TypeError):
    """A method of a rule or stage has a mistake. The message names the method and the remedy."""


class CheckpointError(ValueError):
    """Saved state is damaged, or does not fit the optimizer or model that should load it.

    The load that raised the error has changed nothing. This is a `ValueError`.
    """


class NonFiniteError(FloatingPointError):
    """A gradient had a NaN or an infinity, and the spec does not let the run go on.

    A step raises this error at the first such gradient under `on_nonfinite: raise`. Under the
    default, `on_nonfinite: skip`, it raises the error after `max_skips` skipped updates in a row.
    In both cases the update was not applied. This is a `FloatingPointError`.

    A compiled step raises its framework's own error instead, with the same message. See
    [Non-finite gradients](../spec.md#non-finite-gradients).

    Args:
        message: The error's text. If it is empty, the text for `on_nonfinite: raise` is used.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message or NON_FINITE_MESSAGE)


class OptiframeWarning(UserWarning):
    """The category of optiframe's warnings. Training goes on, but probably not as you intended.

    optiframe warns, for example, when it skips an update, or when it has to guess a parameter's
    role. This is a `UserWarning`. To turn the warnings into errors, call
    `warnings.simplefilter("error", optiframe.OptiframeWarning)`.
    """


NON_FINITE_MESSAGE = "the gradient is not finite; the update was not applied (on_nonfinite: raise)"


def not_installed(package: str, extra: str) -> ImportError:
    return ImportError(
        f"{package} is not installed. In your clone of optiframe, run: pip install '.[{extra}]' "
        f"(or from anywhere: pip install 'optiframe[{extra}] @ git+<repository URL>')"
    )


def is_count(value: Any, least: int = 1) -> bool:
    """Whether `value` is a whole number from `least` up. NumPy's integers count, bools do not."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and int(value) >= least


def require_count(name: str, value: Any, least: int = 1) -> int:
    if not is_count(value, least):
        raise ValueError(f"{name}: got {value!r}, expected a whole number >= {least}")
    return int(value)


def listed(names: Iterable[str]) -> str:
    """The first few names, joined by commas, and the number of the others."""
    names = list(names)
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a sentence with the nearest valid spelling, or "" if none is near."""
    typed = str(word).lower()
    near = difflib.get_close_matches(typed, list(choices), n=3)
    near.sort(key=lambda choice: sorted(choice) != sorted(typed))  # Swapped letters come first.
    return f" Did you mean {near[0]!r}?" if near else ""
