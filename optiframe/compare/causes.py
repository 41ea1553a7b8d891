"""Finds the settings that make two runs differ, each with its share of the gap and its fix."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optiframe.base.traced import holds
from optiframe.compare import fitting, fixes, rates, search
from optiframe.compare.case import Case
from optiframe.compare.following import Parting
from optiframe.compare.horizon import LEAST
from optiframe.compare.report import Comparison, Finding
from optiframe.compare.settings import SLIGHT, Settings, changed, differing, flat, plain, spec_of
from optiframe.compare.trial import USUAL_STEPS, Bench, Trial
from optiframe.compare.views import View
from optiframe.dialects import registry
from optiframe.errors import SpecError
from optiframe.schedules import Function, Schedule
from optiframe.schedules.curves import Piecewise
from optiframe.spec import optional

_EARLY, _AFTER = 100, 10
"""Sides that part within `_EARLY` steps are matched on each step, up to `_AFTER` more."""
_UPDATES = 4
"""Sides that accumulate and part late are matched on at least this many updates."""
_MOSTLY = 0.25
"""A spec that leaves more than this share of the gap does not count as an explanation."""
_LISTED = 8
"""A piecewise rate with more values than this is a measured curve, and of no use as code."""
_BY_SIZE = (
    "causes are looked for on a model with shorter axes, and there they agree, so the cause "
    "depends on the tensors' sizes, as Adafactor's min_factored_size does"
)
Tick = Callable[[], object]
_ORDERS = 24
_SHARING_SECONDS = 15
"""`_shares` tries no further order after this many seconds of processor time."""


def explained(
    report: Comparison, case: Case, steps: int, parting: Parting | None, tick: Tick
) -> Comparison:
    """The report with its causes. `parting` is None if the first `steps` steps showed the gap."""
    report = dataclasses.replace(report, unexplained=1.0)
    assert report.first_step
    reached = parting.trial.counts[parting.crossing] + 1 if parting else report.first_step
    if reached <= _EARLY or report.gradient_scale != 1:
        if not reached <= steps <= USUAL_STEPS + _AFTER:
            steps = min(max(USUAL_STEPS, reached + _AFTER), _EARLY + _AFTER, case.course.explored)
        return _Inquiry(case, case.trial(range(steps), report.gradient_scale), tick).explain(report)
    if parting is None:
        case = case.confirmed()
        parting = dataclasses.replace(case, horizon=steps).follower().follow(True).parting
        if parting is None:
            return dataclasses.replace(report, notes=(_BY_SIZE,))
    if case.is_read:
        return _Inquiry(case, _around(parting, case), tick).explain(report)
    first = case.trial(range(max(USUAL_STEPS, _UPDATES * case.steps_per_update)))
    return _Inquiry(case, first, tick).explain_late(report, parting)


def _around(parting: Parting, case: Case) -> Trial:
    """A short trial that shows the parting, or else the long one that found it."""
    block = case.course.block
    marks = 0, (parting.step - 2) // block, parting.trial.counts[parting.crossing] // block
    blocks = (mark + i for mark in marks for i in range(max(_AFTER // block, 2)))
    trial = case.trial(case.course.steps_of(blocks))
    return parting.trial if case.bench(trial).agree(*map(trial.path, case.running)) else trial


class _Inquiry:
    def __init__(self, case: Case, trial: Trial, tick: Tick) -> None:
        self._case, self._bench = case, case.bench(trial, tick)
        self._paths = [trial.path(runner) for runner in case.running]
        self._until = case.course.explored // case.steps_per_update

    @functools.cached_property
    def _matched(self) -> search.Matched:
        return search.matched(self._case, self._paths, self._bench)

    @property
    def _is_a_read(self) -> bool:
        return self._case.labels[0].is_whole and "a" not in self._matched.searched

    def explain(self, report: Comparison) -> Comparison:
        bench, paths = self._bench, self._paths
        if lost := [x for x, path in zip("ab", paths, strict=True) if not np.isfinite(path).all()]:
            note = f"the weights of {' and '.join(lost)} do not stay finite"
            return dataclasses.replace(report, notes=(note,))
        if bench.agree(*paths):
            return dataclasses.replace(report, notes=(_BY_SIZE,))
        a, b = self._matched.settings
        left, notes = self._left(), [*self._search_notes()]
        if left >= _MOSTLY or not (parts := _shares(bench, a, b)).of_gap:
            return self._with_replacement(dataclasses.replace(report, notes=tuple(notes)))
        updates = sorted({n // a["accumulate"] for n in bench.trial.counts})
        port = self._port(b)
        found = [
            self._finding(key, share * (1 - left), port, fixes.in_words(key, a, b, updates))
            for key, share in parts.of_gap.items()
        ]
        findings, made = zip(*found, strict=True)
        if all(made) and not left and fixes.fails_in_the_library(made, port, bench, paths[0]):
            refused = "The library's own optimizer does not follow the setting that a has"
            findings = tuple(
                Finding(x.key, x.share, x.a, x.b, x.difference, refused) for x in findings
            )
        if searched := self._matched.searched:
            how = "only come near" if left else "were found by matching"
            notes.insert(
                0,
                f"the settings of {' and '.join(searched)} {how} the first "
                f"{len(bench.trial.counts)} steps, so compare again after the fixes",
            )
        else:
            notes += self._still_to_come(parts.idle)
        report = dataclasses.replace(
            report, findings=findings, unexplained=left, notes=tuple(notes)
        )
        return self._with_replacement(report)

    def explain_late(self, report: Comparison, parting: Parting) -> Comparison:
        a, b = self._matched.settings
        cause = fitting.late_cause(parting, a, self._bench.limited(search.SECONDS))
        if cause is None:
            note = f"no single number of a spec accounts for the gap in {report.first_tensor}"
            return self._with_replacement(dataclasses.replace(report, notes=(note,)))
        knob, step = cause.knob, parting.trial.counts[parting.crossing] + 1
        values = [float(f"{x:.7g}") for x in (cause.a, cause.b)]
        ours, theirs = fixes.apart_numbers(*(values if len({*values}) > 1 else (cause.a, cause.b)))
        words = fixes.Words(f"{ours} in a and {theirs} in b, in step {step}")
        if knob.key not in differing(a, b):  # Its first steps did not tell b's later value.
            b = b | {knob.key: knob.written(fitting.at_step(b, step - 1), cause.b)[knob.key]}
        finding = self._finding(knob.key, 1.0, self._port(b), words, is_late=True)[0]
        finding = dataclasses.replace(finding, a=values[0], b=values[1])
        report = dataclasses.replace(report, findings=(finding,), unexplained=0.0)
        return self._with_replacement(report)

    def _port(self, settings: Settings) -> fixes.Port:
        return fixes.Port(settings, self._case.labels[1].library, self._case.originals[1])

    @functools.cached_property
    def _for_the_whole_run(self) -> Settings | None:
        """Settings that give all of a's steps, with a rate that is data where that is possible."""
        case, a = self._case, self._matched.settings[0]
        rate = a["lr"]
        if holds(rate, Function) and (written := rates.recognised(rate, self._until)) is not None:
            a = a | {"lr": written}
        is_measured = isinstance(rate, Piecewise) and len(rate.values) > _LISTED
        if self._is_a_read or (not is_measured and _gives_all_steps(a, case)):
            return a
        bench = self._bench.limited(rates.SECONDS)
        if (probed := rates.probed(case.running[0], a, bench, self._until)) is None:
            return None
        if probed.until < self._until:
            case = dataclasses.replace(case, horizon=probed.until)
        a = a | {"lr": probed.rate}
        return a if _gives_all_steps(a, case) else None

    def _finding(
        self, key: str, share: float, port: fixes.Port, words: fixes.Words, is_late: bool = False
    ) -> tuple[Finding, fixes.Fix | None]:
        first = self._matched.settings[0]
        known = self._for_the_whole_run if key == "lr" or is_late else first
        a, fix = known or first, None
        if known and key in differing(port.settings, a):
            fix = fixes.closing(key, a, port, self._bench, self._until)
        if words.remedy and "b" in self._matched.searched and fix and words.is_shift:
            fix = fix._replace(text=f"{words.remedy}, or {fix.text}")
        elif words.remedy and not fix:
            fix = fixes.Fix(words.remedy, {key: a[key]}, is_pasteable=False)
        if fix and port.library is None and self._case.labels[1].reading is None:
            fix = fix._replace(is_pasteable=False)  # A class of one's own has its own keywords.
        if fix:
            text = f"in b, {fix.text}"
        elif not known or holds(a[key], Function):
            text = f"a's {key} cannot be written as data, so give b the same function of the count"
        elif port.library and holds(a[key], Schedule):
            title = registry.DIALECTS[port.library].title
            text = f"no schedule of {title} was found that gives a's {key}"
        elif port.library:
            text = f"{registry.DIALECTS[port.library].title} has no option for this"
        else:
            text = "No change to this key alone gives b the steps of a"
        values = plain(a[key]), plain(port.settings[key])
        pasting = (fix.is_pasteable, fix.code) if fix else (False, None)
        return Finding(key, share, *values, words.difference, text, *pasting), fix

    def _with_replacement(self, report: Comparison) -> Comparison:
        case = self._case
        if case.is_average_alone or not (self._is_a_read or report.needs_replacement):
            return report
        if (wanted := self._for_the_whole_run) is None:
            return report
        if not (side := case.originals[0].side).framework:  # Its own patterns fit any model.
            wanted = flat(side.optimizer) | {"lr": wanted["lr"]}
        elif not _selects_on_any_model(wanted, case.view):
            note = "pass your model as params for a line of optiframe that selects as a does"
            notes = (*report.notes, note) if report.needs_replacement else report.notes
            return dataclasses.replace(report, notes=notes)
        port = self._port(self._matched.settings[1])
        line = fixes.replacement(wanted, port, self._bench, self._paths[0])
        return dataclasses.replace(report, replacement=line)

    def _left(self) -> float:
        """The share of the gap by which the two specs miss the real runs."""
        bench, paths = self._bench, self._paths
        misses = (
            np.inf if end is None else np.linalg.norm(end - path)
            for end, path in zip(map(bench.path, self._matched.settings), paths, strict=True)
            if not bench.agree(end, path)
        )
        return min(float(sum(misses) / np.linalg.norm(paths[0] - paths[1])), 1.0)

    def _search_notes(self) -> Iterator[str]:
        if self._matched.is_cut_short:
            yield f"the search stopped after {search.SECONDS} seconds, with what it had found"
        if not any(info.named for info in self._case.view.infos):
            yield (
                "these parameters have no names, so if a side selects by name, pass the model as "
                "params"
            )

    def _still_to_come(self, idle: Sequence[str]) -> Iterator[str]:
        """Notes on the differences that will show only once the others are mended."""
        (a, b), case = self._matched.settings, self._case
        edits = differing(a, b)
        for key in (x for x in idle if x not in SLIGHT):
            try:
                other = spec_of(changed(a, edits[key]))
            except SpecError:
                continue
            alone = case.with_spec(0, spec_of(a)).with_spec(1, other)
            alone = dataclasses.replace(alone, of_average=key.startswith("moving_average"))
            outcome = alone.follower().sampled()
            if outcome and outcome.parting:
                step = outcome.parting.step
                yield f"they also differ in {key}, which first shows in step {step}"


def _gives_all_steps(of_a: Settings, case: Case) -> bool:
    follower = case.with_spec(1, spec_of(of_a)).follower()
    outcome = follower.sampled() or follower.each_step(min(case.course.required, LEAST))
    return outcome.parting is None


def _selects_on_any_model(settings: Settings, view: View) -> bool:
    """False if the settings use the built-in network's names, or roles guessed from shapes."""
    entries = [entry for _, entry in optional.entries(vars(spec_of(settings)))]
    if not any(info.named for info in view.infos):
        return not any(map(optional.selectors_of, entries))
    return not (view.is_stand_in and any(map(optional.patterns_of, entries)))


class _Shares(NamedTuple):
    of_gap: dict[str, float]
    """Each key's share, largest first. The sum is 1, and a key that narrows the gap is below 0."""
    idle: list[str]
    """The keys that differ without any effect in this trial."""


def _shares(bench: Bench, a: Settings, b: Settings) -> _Shares:
    """A key's share is the part of the gap that closes when `a` takes over its value from `b`.

    That depends on the keys taken over before it, so it is averaged over the orders (Shapley 1953,
    "A Value for n-Person Games").
    """
    edits = differing(a, b)

    @functools.lru_cache(maxsize=64)
    def path(taken: frozenset[str]) -> np.ndarray | None:
        try:
            return bench.path(changed(a, {k: x for key in taken for k, x in edits[key].items()}))
        except SpecError:
            return None

    every = frozenset(edits)
    first, last = path(frozenset()), path(every)
    if first is None or last is None:
        return _Shares({}, [])

    def is_idle(key: str) -> bool:
        ends = ((first, path(frozenset([key]))), (last, path(every - {key})))
        return all(bench.agree(*pair) for pair in ends)

    idle = [key for key in edits if is_idle(key)]
    if bench.agree(first, last):
        return _Shares({}, idle)
    keys = [key for key in edits if key not in idle] or list(edits)

    @functools.cache
    def left(taken: frozenset[str]) -> float | None:
        found = path(every if taken.issuperset(keys) else taken)
        return None if found is None else float(np.linalg.norm(found - last))

    totals, orders, timer = dict.fromkeys(keys, 0.0), 0, bench.limited(_SHARING_SECONDS)
    whole = float(np.linalg.norm(first - last))
    for order in _orders(keys):
        if orders and timer.is_out_of_time:
            break
        before, done, orders = whole, 0, orders + 1
        for count in range(1, len(order) + 1):
            if (now := left(frozenset(order[:count]))) is not None:
                for key in order[done:count]:  # Several, if they are no spec without each other.
                    totals[key] += (before - now) / (count - done) / whole
                before, done = now, count
    ranked = {key: totals[key] / orders for key in sorted(keys, key=lambda x: -abs(totals[x]))}
    return _Shares(ranked, [key for key in idle if key not in ranked])


def _orders(keys: Iterable[str]) -> Iterator[tuple[str, ...]]:
    keys, draw = tuple(keys), random.Random(0)
    if math.factorial(len(keys)) <= 5 * _ORDERS:
        yield from itertools.permutations(keys)
        return
    for _ in range(_ORDERS // 2):
        order = tuple(draw.sample(keys, len(keys)))
        yield from (order, order[::-1])
