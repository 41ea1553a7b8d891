"""Finds the spec of an optimizer that cannot be read, by varying another until their steps agree.

Whole guesses come first, since most ports differ by one or two. Then numbers are fitted, then a
rate for each step, and last another rule.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from optiframe.compare import guesses
from optiframe.compare.case import Case
from optiframe.compare.fitting import Fit, Fitter, Knob, knobs
from optiframe.compare.settings import Settings, differing, flat, selecting, uncompacted, variants
from optiframe.compare.trial import Bench, OutOfTimeError, Runner
from optiframe.dialects import curves
from optiframe.rules import RULES
from optiframe.schedules import Schedule, nominal
from optiframe.spec import Spec

_ROUNDS, _FINALISTS, _EXACT = 4, 3, 1e-11
_GAIN, _SURE = 0.8, 0.05
"""A change counts if it leaves less than `_GAIN` of the error, and is certain below `_SURE`."""
SECONDS = 45
"""The search for both sides' settings ends after this many seconds of processor time."""
_FIRST_GUESS = {"name": "adam"}


class Search:
    def __init__(self, bench: Bench, target: np.ndarray, library: str | None) -> None:
        """`target` is the optimizer's path."""
        self._bench, self._target, self._library = bench, target, library
        self._exact, self._shaped = Fitter(bench, target), Fitter(bench, target, free_rate=True)
        gradients = np.array([*bench.trial.gradients()])
        norm = np.median(np.linalg.norm(gradients, axis=1))
        self._limits = float(norm), float(np.median(np.abs(gradients).max(axis=1)) / 2)

    def run(self, start: Settings) -> Fit:
        """The nearest settings that the time allows, with as few changes to `start` as possible."""
        try:
            best = self._exact.tried(start)
            for found in self._attempts(start):
                best = min(best, found, key=lambda fit: fit.error)
                if self.closes(found):
                    return self._sharpened(self._tidied(found, start))
            return self._tidied(best, start)
        except OutOfTimeError:
            return self._exact.best or Fit(start, None, np.full(1, np.inf))

    def closes(self, fit: Fit) -> bool:
        return self._bench.agree(fit.path, self._target)

    def _attempts(self, measured: Settings) -> Iterator[Fit]:
        yield (guessed := self._guessed(measured))
        rival, error = self._other_rule(measured)
        own = self._skew(measured)
        order = [measured, rival] if error < _GAIN * own else [measured]
        is_sure = error < _SURE * min(own, self._skew(guessed.settings))
        for settings in order[::-1] if is_sure else order:
            if settings is rival:
                yield self._guessed(settings)
            yield self._fitted(settings, self._exact)
            yield self._fitted(settings, self._shaped)

    def _neighbours(self, fit: Fit, fitter: Fitter) -> Iterator[Fit]:
        settings = fit.settings
        edits = itertools.chain(
            guesses.as_libraries_do(settings, self._library),
            guesses.of_the_rule(settings),
            guesses.of_the_chain(settings, *self._limits),
            self._rates_by_tensor(fit),
        )
        kept = (x for x in edits if not (fitter.free_rate and "lr" in x))
        return (x for x in map(fitter.tried, variants(settings, kept)) if x.path is not None)

    def _rates_by_tensor(self, fit: Fit) -> Iterator[Settings]:
        """An edit that scales the rate, with groups for the tensors that need another factor."""
        if fit.path is None or any("lr_scale" in x for x in fit.settings["groups"]):
            return
        trial = self._bench.trial
        first = np.argmax(self._target.any(axis=1))  # Later, decay would bend the ratios.
        theirs, ours = (trial.view.norms(path[first]) for path in (self._target, fit.path))
        ratios = np.divide(theirs, ours, out=np.zeros_like(ours), where=ours > 0)
        scales = np.array([float(f"{x:.3g}") for x in ratios])
        found, counts = np.unique(scales[scales > 0], return_counts=True)
        if 0 < len(found) < max(3, len(scales) / 2):
            main = found[counts.argmax()]
            groups = (
                {"match": selecting(scales == x, trial.view.infos), "lr_scale": float(x / main)}
                for x in found[found != main]
            )
            rate = curves.scaled(fit.settings["lr"], float(main))
            yield {"groups": (*fit.settings["groups"], *groups), "lr": rate}

    def _guessed(self, settings: Settings) -> Fit:
        best = self._exact.tried(settings)
        for _ in range(_ROUNDS):
            if self.closes(best):
                break
            before = best
            for fit in self._neighbours(before, self._exact):
                if self.closes(fit):
                    return fit
                best = min(best, fit, key=lambda fit: fit.error)
            if not best.error < _GAIN * before.error:
                return before
        return best

    def _fitted(self, settings: Settings, fitter: Fitter) -> Fit:
        """Fits the numbers. Each guess starts from the unfitted ones, which no wrong guess bent."""

        def refined(fit: Fit) -> Fit:
            fit = fitter.refined(fit)
            if not fitter.free_rate:
                return fit
            for _ in range(2):
                fit = fitter.refined(fitter.with_measured_rate(fit))
            return fitter.with_measured_rate(fit)

        if fitter.free_rate:
            settings = settings | {"lr": float(nominal(settings["lr"]))}
            settings = fitter.with_measured_rate(fitter.tried(settings), rounds=1).settings
        base = fitter.tried(settings)
        best = refined(base)
        for _ in range(_ROUNDS):
            if base.path is None or self.closes(best):
                break
            before, stem = best, base
            for candidate in self._promising(stem, fitter):
                fit = refined(candidate)
                if fit.error < best.error:
                    base, best = candidate, fit
                if self.closes(best):
                    break
            if not best.error < _GAIN * before.error:
                break
        return self._exact.tried(best.settings)

    def _promising(self, base: Fit, fitter: Fitter) -> list[Fit]:
        """The neighbours that would leave the least error if every change acted linearly."""
        basis = np.linalg.qr(fitter.slopes(base)[1])[0]

        def beyond_numbers(vector: np.ndarray) -> np.ndarray:
            return vector - basis @ (basis.T @ vector)

        left, known = beyond_numbers(base.misses), {*knobs(base.settings)}

        def would_leave(fit: Fit) -> float:
            change = beyond_numbers(fit.misses - base.misses)
            if {*knobs(fit.settings)} <= known or not change.any():
                return float(np.linalg.norm(left + change))
            return float(np.linalg.norm(left - change * (left @ change) / (change @ change)))

        return heapq.nsmallest(_FINALISTS, self._neighbours(base, fitter), key=would_leave)

    def _other_rule(self, settings: Settings) -> tuple[Settings, float]:
        """The other rule whose steps point most nearly the right way, and its `_skew`."""
        others = list(variants(settings, guesses.other_rules(settings, self._library)))
        errors = [*map(self._skew, others)]
        best = min(errors, default=np.inf)
        near = (x for x, error in zip(others, errors, strict=True) if error <= 1.01 * best)
        return next(near, settings), best

    def _skew(self, settings: Settings) -> float:
        """The error in the directions of the steps, whatever their lengths."""
        return self._shaped.tried(settings | {"lr": float(nominal(settings["lr"]))}).error + 1e-6

    def _sharpened(self, fit: Fit) -> Fit:
        """Takes the library's own settings where they fit far better than ones that already pass.

        A large setting can hide a small one, which would surface once the first is mended.
        """
        if not self._library:
            return fit
        for edit in guesses.as_libraries_do(fit.settings, self._library):
            if not fit.error > _EXACT:
                break
            for settings in variants(fit.settings, [edit]):
                if (other := self._exact.tried(settings)).error < _SURE * fit.error:
                    fit = other
        return fit

    def _tidied(self, fit: Fit, start: Settings) -> Fit:
        """Undoes the changes that do little, and rounds the numbers."""
        bench, target = self._bench, self._target
        allowed = bench.tolerance if self.closes(fit) else 2 * bench.gap(fit.path, target)

        def first_good(fits: Iterable[Fit]) -> Fit:
            return next((x for x in fits if bench.gap(x.path, target) <= allowed), fit)

        def tried(edits: Iterable[Settings]) -> Iterator[Fit]:
            return map(self._exact.tried, variants(fit.settings, edits))

        def turned() -> list[Knob]:
            return [x for x in knobs(fit.settings) if x.key in differing(start, fit.settings)]

        for key, back in differing(fit.settings, start).items():
            simpler = _simpler_rates(fit.settings["lr"], start["lr"]) if key == "lr" else ()
            off = [{key: None}] if key in guesses.OPTIONAL else []  # A limit that is never reached.
            fit = first_good(tried([back, *off, *({"lr": rate} for rate in simpler)]))
        for knob in (x for x in turned() if x.key in RULES[start["name"]].__struct_fields__):
            # Another number may do the same: Adam's eps, and a limit that always clips.
            rest = [x for x in turned() if x.key != knob.key]
            undone = tried([{knob.key: start[knob.key]}])
            fit = first_good(self._exact.refined(x, rest) for x in undone)
        for knob in turned():
            rounded = _rounder(knob.read(fit.settings), knob.is_fraction)
            fit = first_good(tried(knob.written(fit.settings, x) for x in rounded))
        return fit


def _simpler_rates(found: float | Schedule, start: float | Schedule) -> Iterator[float | Schedule]:
    """Simple forms that a measured curve may have: the first rate, shifted or scaled."""
    counts = range(len(getattr(found, "values", ())))
    if not counts:
        return
    for rate in (start, *guesses.near_rates(start)):
        theirs, ours = (sum(curves.value_at(x, n) for n in counts) for x in (found, rate))
        if ours:
            yield from (rate, curves.scaled(rate, theirs / ours))


def _rounder(number: float, is_fraction: bool) -> Iterator[float]:
    """The number with one to four digits. For a fraction near 1, its distance from 1 is rounded."""
    for digits in range(1, 5):
        if is_fraction and number > 0.5:
            yield round(1 - float(f"{1 - number:.{digits}g}"), 15)
        else:
            yield float(f"{number:.{digits}g}")


@dataclasses.dataclass
class Matched:
    settings: list[Settings] = dataclasses.field(default_factory=list)
    searched: list[str] = dataclasses.field(default_factory=list)
    """The sides whose reading was missing or did not give their steps."""
    is_cut_short: bool = False


def matched(case: Case, paths: Sequence[np.ndarray], bench: Bench) -> Matched:
    """Each side's settings: its reading if that gives its steps, and else the nearest found."""
    found, limited = Matched(), bench.limited(SECONDS)
    for side, (reading, path) in enumerate(zip(case.readings, paths, strict=True)):
        if reading is None or not bench.agree(bench.path(reading), path):
            others = filter(None, [*found.settings, case.readings[1]])
            # No library rounds its state as a spec does, and rounding would blur the fits' slopes.
            start = reading or uncompacted(next(others, flat(Spec(_FIRST_GUESS))))
            # If both must be searched, a leaves b half of the time.
            share = bench.limited(SECONDS / 2) if side == 0 and not case.readings[1] else limited
            reading = _searched(case.running[side], case.labels[side].library, path, start, share)
            found.searched.append("ab"[side])
            found.is_cut_short |= share.is_out_of_time
        found.settings.append(reading)
    return found


def _searched(
    runner: Runner, library: str | None, path: np.ndarray, start: Settings, bench: Bench
) -> Settings:
    """Searches for one side's settings. On a model with many tensors it tries a few first."""
    trial = bench.trial
    start = guesses.measured(start, trial, path, dataclasses.replace(trial, scale=0.0).path(runner))
    if few := trial.with_few_tensors():
        search = Search(dataclasses.replace(bench, trial=few), few.path(runner), library)
        fit, unhurried = search.run(start), bench.limited(np.inf)
        is_settled = not search.closes(fit) or bench.is_out_of_time
        if is_settled or bench.agree(unhurried.path(fit.settings), path):
            return fit.settings
    return Search(bench, path, library).run(start).settings
