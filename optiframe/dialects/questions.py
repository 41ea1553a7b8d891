"""Questions that a config leaves open, and advice on how to answer them.

A keyword of `from_native`, or a flag of `convert`, answers a question. An error advises an answer
only after the config has been read with it.
"""

import shlex
from collections.abc import Callable, Sequence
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


Attempt = Callable[[Answers], Any]
"""Reads the config with these answers, or raises `SpecError`."""
_MOST_CHOICES = 12
"""Each choice reads the file again, so no more than these are tried."""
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
"""These stand for the answers that only the person knows."""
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
"""All the answers with which a config is read."""
Advise = Callable[[list[Way]], list[str]]
"""Words the ways to read a config, which differ in their first answer, as an error's lines."""


def advised(
    question: OpenQuestion, attempt: Attempt, answers: Answers, advise: Advise
) -> SpecError:
    """The error for a question: it names every answer that is needed, or what none can mend."""
    ways, failures = [], {}
    for choice in question.choices[:_MOST_CHOICES]:
        try:
            ways.append(_way(question, choice, attempt, answers))
        except SpecError as error:
            failures[choice] = str(error)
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
        dropped += [f"For {first.choice}, {x.question}" for x in rest if x.flag == "--partial"]
    remedy = _REMEDIES[question.keyword]
    return [f"{question} {remedy} The candidates: {', '.join(candidates)}.", *dropped]


def detour(file: str | None, ways: list[Way]) -> list[str]:
    """The advice of a caller that takes no answers: the calls that make the spec for it."""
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


def _way(question: OpenQuestion, choice: Any, attempt: Attempt, answers: Answers) -> Way:
    """This answer and the further ones with which the config is read. Raises if there are none."""
    answers = answers._replace(**{question.keyword: choice})
    try:
        attempt(answers)
    except OpenQuestion as further:
        if getattr(answers, further.keyword):
            raise
        failures = {}
        for other in further.choices[:_MOST_CHOICES]:
            try:
                return [_Step(question, choice), *_way(further, other, attempt, answers)]
            except SpecError as error:
                failures[other] = str(error)
        raise SpecError(_dead_end(further, failures)) from None
    return [_Step(question, choice)]


def _dead_end(question: OpenQuestion, failures: dict[Any, str]) -> str:
    """No answer helps, so the message is about what stands in the way."""
    if not failures:
        return str(question)
    if question.keyword == "select":
        return "\n".join([str(question), *_unreadable(failures)])
    choice, why = next(iter(failures.items()))
    return f"{question} Read as {choice}, it fails: {why}" if question.keyword == "dialect" else why


def _unreadable(failures: dict[Any, str]) -> list[str]:
    return [f"{name} cannot be read: {why}" for name, why in failures.items()]
