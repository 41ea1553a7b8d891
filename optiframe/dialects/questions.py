"""The refusals that a keyword of `from_native`, or a flag of `convert`, may lift."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optiframe.errors import SpecError


class Answers(NamedTuple):
    """What the caller knows and a file may not say."""

    dialect: str | None = None
    select: str | None = None
    lr: float | None = None
    steps: int | None = None
    interval: str | None = None
    partial: bool | None = None

    def given(self) -> list[str]:
        """The keywords that need a config to apply to. `partial` only allows something."""
        return [key for key, x in self._asdict().items() if x is not None and key != "partial"]


class OpenQuestion(SpecError):
    """The config leaves something open, which the answer `keyword` may settle.

    The message names no flag. `configs.advice` adds one after it has tried the `choices`.
    """

    def __init__(self, message: str, keyword: str = "", choices: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.keyword, self.choices = keyword, choices


def needs_length(path: str) -> OpenQuestion:
    message = (
        f"{path}: the schedule needs the length of the run, which the config does not hold. "
        "Write it there."
    )
    return OpenQuestion(message, "steps", [10**9])  # No warm-up is longer than this trial.


def needs_rate(cause: str) -> OpenQuestion:
    return OpenQuestion(f"{cause} Write the rate there.", "lr", [1e-3])


def needs_partial(names: Sequence[str]) -> OpenQuestion:
    message = (
        f"the spec would leave out what may change the updates: {', '.join(names)}. Remove from "
        "the config what has no say in them."
    )
    return OpenQuestion(message, "partial", [True])
