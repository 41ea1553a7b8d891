"""Telling a person how to go on after a refusal. A flag is advised only after it has been tried."""

import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from optiframe.dialects.questions import Answers, OpenQuestion
from optiframe.errors import SpecError

Attempt = Callable[[Answers], Any]
"""Reads the config with these answers, or raises `SpecError`."""
_MOST_CHOICES = 12
"""Each choice reads the file again, so no more than these are tried."""
_REMEDIES = {
    "lr": "Pass lr= to from_native or --lr to convert to give it from outside.",
    "steps": "Or pass steps= to from_native or --steps to convert: in updates, or in epochs for a "
    "scheduler that is stepped once an epoch.",
    "interval": "Or pass interval= to from_native or --interval to convert, with step or epoch.",
    "partial": "Or pass partial=True to from_native or --partial to convert, and add what is "
    "missing to the spec yourself.",
    "select": "Choose one with select= of from_native or --select of convert.",
    "dialect": "Pass dialect= to from_native or --from to convert.",
}
_FLAGS = {
    "lr": "--lr RATE",
    "steps": "--steps LENGTH",
    "interval": "--interval step|epoch",
    "partial": "--partial",
}
_OF_CHOICES = {"select": "--select", "dialect": "--from"}


class _Step(NamedTuple):
    """A question, and an answer with which the reading goes on."""

    question: OpenQuestion
    choice: Any

    @property
    def flag(self) -> str:
        keyword = self.question.keyword
        return _FLAGS.get(keyword) or f"{_OF_CHOICES[keyword]} {shlex.quote(self.choice)}"


def advised(
    question: OpenQuestion, attempt: Attempt, answers: Answers, detour: str | None
) -> SpecError:
    """The error for a question: it names every answer that is needed, or what none can mend.

    `detour` is the file's name, for a caller that takes no answers and so must use `convert`.
    """
    ways, failures = [], {}
    for choice in question.choices[:_MOST_CHOICES]:
        try:
            ways.append(_way(question, choice, attempt, answers))
        except SpecError as error:
            failures[choice] = str(error)
    if not ways:
        return SpecError(_dead_end(question, failures))
    if question.keyword in _OF_CHOICES:
        lines = [_choices(question, ways)]
        for first, *rest in ways:  # Nobody should pass --partial without knowing what it drops.
            lines += [f"For {first.choice}, {x.question}" for x in rest if x.flag == "--partial"]
        if question.keyword == "select":
            lines += [f"{name} cannot be read: {why}" for name, why in failures.items()]
    else:
        lines = [f"{step.question} {_REMEDIES[step.question.keyword]}" for step in ways[0]]
    if detour is not None:
        command = f"optiframe convert {shlex.quote(detour)} {' '.join(x.flag for x in ways[0])}"
        lines.append(
            "Only from_native and convert take such answers, so make the spec first and use that "
            f"here, as in: {command} -o spec.yaml"
        )
    return SpecError("\n".join(lines))


def _way(question: OpenQuestion, choice: Any, attempt: Attempt, answers: Answers) -> list[_Step]:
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
        reasons = (f"{name} cannot be read: {why}" for name, why in failures.items())
        return "\n".join([str(question), *reasons])
    choice, why = next(iter(failures.items()))
    return f"{question} Read as {choice}, it fails: {why}" if question.keyword == "dialect" else why


def _choices(question: OpenQuestion, ways: list[list[_Step]]) -> str:
    def named(first: _Step, *rest: _Step) -> str:
        return f"{first.choice} (with {' '.join(x.flag for x in rest)})" if rest else first.choice

    candidates = ", ".join(named(*way) for way in ways)
    return f"{question} {_REMEDIES[question.keyword]} The candidates: {candidates}."
