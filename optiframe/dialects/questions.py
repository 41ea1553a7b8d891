"""Questions that a config leaves open, and advice on how to answer them.

A keyword of `from_native`, or a flag of `convert`, answers a question. An error advises an answer
only after the config has been read with it.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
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
        """The answers that were given, apart from `partial`, which is harmless without a config."""
        return [key for key, x in self._asdict().items() if x is not None and key != "partial"]


class OpenQuestion(SpecError):
    """The config leaves something open, which the answer `keyword` may settle.

    The message names no flag. `advised` adds one after it has tried the `choices`.
    """

    def __init__(self, message: str, keyword: str = "", choices: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.keyword, self.choices = keyword, choices


def needs_length(path: str) -> OpenQuestion:
    message = (
        f"{path}: the schedule needs the length of the run, which the config does not hold. "
        "Write it there."
    )
    return OpenQuestion(message, "steps", [10**9])  # A trial length that exceeds any warm-up.


def needs_rate(cause: str) -> OpenQuestion:
    return OpenQuestion(f"{cause} Write the rate there.", "lr", [1e-3])


def needs_partial(names: Sequence[str]) -> OpenQuestion:
    message = (
        f"the spec would leave out what may change the updates: {', '.join(names)}. Remove from "
        "the config what has no say in them."
    )
    return OpenQuestion(message, "partial", [True])


Attempt = Callable[[Answers], Any]
"""Reads the config with these answers, or raises `SpecError`."""
_MOST_CHOICES = 12
"""Trying a choice reads the config again, so only this many are tried."""
_UNITS = "in updates, or in epochs for a scheduler that is stepped once an epoch"
_REMEDIES = {
    "lr": "Pass lr= to from_native or --lr to convert to give it from outside.",
    "steps": f"Or pass steps= to from_native or --steps to convert: {_UNITS}.",
    "interval": "Or pass interval= to from_native or --interval to convert, with step or epoch.",
    "partial": "Or pass partial=True to from_native or --partial to convert, and add what is "
    "missing to the spec yourself.",
    "select": "Choose one with select= of from_native or --select of convert.",
    "dialect": "Pass dialect= to from_native or --from to convert.",
}
_BLANKS = {"lr": "RATE", "steps": "LENGTH", "interval": "INTERVAL"}
"""The placeholders for the answers that only the person knows."""
_LEGENDS = {"steps": f"LENGTH is {_UNITS}.", "interval": "INTERVAL is step or epoch."}


class _Step(NamedTuple):
    """A question, and an answer with which the reading goes on."""

    question: OpenQuestion
    choice: Any

    @property
    def flag(self) -> str:
        """The answer as `convert` takes it."""
        keyword = self.question.keyword
        if keyword == "partial":
            return "--partial"
        flag = "--from" if keyword == "dialect" else f"--{keyword}"
        return f"{flag} {_BLANKS.get(keyword) or shlex.quote(self.choice)}"

    @property
    def argument(self) -> str:
        """The answer as `from_native` takes it."""
        keyword = self.question.keyword
        return f"{keyword}={_BLANKS.get(keyword) or repr(self.choice)}"


Way = list[_Step]
"""A set of answers with which a config can be read, in the order of the questions."""
Advise = Callable[[list[Way]], list[str]]
"""Writes an error's lines from the ways to read a config. The ways differ in their first answer."""


def advised(
    question: OpenQuestion, attempt: Attempt, answers: Answers, advise: Advise
) -> SpecError:
    """The error for a question. It names every answer that is needed, or why none helps."""
    failures: dict[Any, str] = {}
    ways = list(_ways(question, attempt, answers, failures))
    if not ways:
        return SpecError(_dead_end(question, failures))
    unreadable = _unreadable(failures) if question.keyword == "select" else []
    return SpecError("\n".join(advise(ways) + unreadable))


def direct(ways: list[Way]) -> list[str]:
    """The advice of `from_native` and `convert`, which take the answers themselves."""
    question = ways[0][0].question
    if question.keyword not in ("select", "dialect"):
        return [f"{step.question} {_REMEDIES[step.question.keyword]}" for step in ways[0]]
    candidates, dropped = [], []
    for first, *rest in ways:
        flags = " ".join(step.flag for step in rest)
        candidates.append(f"{first.choice} (with {flags})" if rest else first.choice)
        # Nobody should pass --partial without knowing what it drops.
        partial = [step.question for step in rest if step.question.keyword == "partial"]
        dropped += [f"For {first.choice}, {x}" for x in partial]
    remedy = _REMEDIES[question.keyword]
    return [f"{question} {remedy} The candidates: {', '.join(candidates)}.", *dropped]


def detour(file: str | None, ways: list[Way]) -> list[str]:
    """The advice of a caller that takes no answers: how to make the spec first, and pass that."""
    steps = [step for way in ways for step in way]
    lines = [str(step.question) for step in steps]
    lines.append("To answer without changing the config, make its spec first, and use that here:")
    for way in ways:
        if file is None:
            lines.append(f"  optiframe.from_native(config, {', '.join(x.argument for x in way)})")
        else:
            flags = " ".join(step.flag for step in way)
            lines.append(f"  optiframe convert {shlex.quote(file)} {flags} -o spec.yaml")
    lines += [_LEGENDS[x.question.keyword] for x in steps if x.question.keyword in _LEGENDS]
    return list(dict.fromkeys(lines))


def _ways(
    question: OpenQuestion, attempt: Attempt, answers: Answers, failures: dict[Any, str]
) -> Iterator[Way]:
    """One way for each choice that can be read. `failures` gets the error of each other choice."""
    for choice in question.choices[:_MOST_CHOICES]:
        answered = answers._replace(**{question.keyword: choice})
        try:
            attempt(answered)
        except SpecError as error:
            if not isinstance(error, OpenQuestion) or getattr(answered, error.keyword):
                failures[choice] = str(error)
                continue
            further: dict[Any, str] = {}
            if rest := next(_ways(error, attempt, answered, further), None):
                yield [_Step(question, choice), *rest]
            else:
                failures[choice] = _dead_end(error, further)
        else:
            yield [_Step(question, choice)]


def _dead_end(question: OpenQuestion, failures: dict[Any, str]) -> str:
    """The message for a question that no answer settles. It says what stands in the way."""
    if not failures:
        return str(question)
    if question.keyword == "select":
        return "\n".join([str(question), *_unreadable(failures)])
    choice, why = next(iter(failures.items()))
    return f"{question} Read as {choice}, it fails: {why}" if question.keyword == "dialect" else why


def _unreadable(failures: dict[Any, str]) -> list[str]:
    return [f"{name} cannot be read: {why}" for name, why in failures.items()]
