"""The errors and warnings that optiframe raises."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class SpecError(ValueError):
    """A spec is invalid, or cannot be expressed where it was asked for."""


class UnknownSettingError(SpecError, KeyError):
    """`hyperparams` has no such key."""

    __str__ = SpecError.__str__


class MethodError(TypeError):
    """A method of a rule or stage has a mistake. The message names the method and the remedy."""


class CheckpointError(ValueError):
    """Saved state is damaged or does not fit this optimizer. Nothing was changed."""


class NonFiniteError(FloatingPointError):
    """A gradient was NaN or infinite under `on_nonfinite: raise`, or `max_skips` times in a row.

    The update was not applied.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message or NON_FINITE_MESSAGE)


class OptiframeWarning(UserWarning):
    """Training goes on, but probably not as intended."""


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
