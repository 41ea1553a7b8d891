"""Finds the spec of an optimizer that cannot be read, by varying another until their steps agree.

What can be measured is measured: which tensors decay, which never move, and how often a step
updates. Whole guesses come next, since most ports differ by one or two. Numbers are fitted last.
"""

import contextlib
import heapq
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from optiframe.comparing import guesses
from optiframe.comparing.bench import Bench
from optiframe.comparing.fitting import Fit, Fitter, knobs
from optiframe.comparing.settings import Settings, changed, differing, selecting
from optiframe.dialects import curves, differences
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.schedules import Schedule, nominal

_ROUNDS, _FINALISTS, _GAIN = 4, 3, 0.8


class Search:
    def __init__(
        self, bench: Bench, target: np.ndarray, drift: np.ndarray, library: str | None
    ) -> None:
        """`target` is the optimizer's path, and `drift` its path under gradients of 0."""
        self._bench, self._target, self._library = bench, target, library
        self._exact, self._shaped = Fitter(bench, target), Fitter(bench, target, free_rate=True)
        self._drifts = bench.trial.norms(drift).max(axis=0)
        gradients = np.array([*bench.trial.gradients()])
        norm = np.median(np.linalg.norm(gradients, axis=1))
        self._limits = float(norm), float(np.median(np.abs(gradients).max(axis=1)) / 2)

    def run(self, start: Settings) -> Fit:
        """The nearest settings found, with as few changes to `start` as that allows."""
        best = self._exact.tried(start)
        for found in self._attempts(start):
            best = min(best, found, key=lambda fit: fit.error)
            if self.closes(found):
                return self._tidied(found, start)
        return self._tidied(best, start)

    def closes(self, fit: Fit) -> bool:
        return self._bench.agree(fit.path, self._target)

    def _attempts(self, start: Settings) -> Iterator[Fit]:
        measured = self._measured(start)
        yield self._guessed(measured)
        yield self._fitted(measured, self._exact)
        if (other := self._other_rule(measured)) is not None:
            yield self._guessed(measured := self._measured(other))
            yield self._fitted(measured, self._exact)
        yield self._fitted(measured, self._shaped)

    def _measured(self, start: Settings) -> Settings:
        trial, edits = self._bench.trial, {}
        infos, moves = trial.view.infos, trial.norms(np.diff(self._target, axis=0, prepend=0.0))
        pauses = np.diff(np.flatnonzero(moves.any(axis=1)))
        edits["accumulate"] = int(pauses.min()) if pauses.size else start["accumulate"]
        is_still = trial.trained & ~moves.any(axis=0)
        groups = [x for x in start["groups"] if x.keys() != {"match", "frozen"}]
        frozen = [{"match": selecting(is_still, infos), "frozen": True}] * bool(is_still.any())
        edits["groups"] = (*groups, *frozen)
        if np.isfinite(self._drifts).all() and not any("weight_decay" in x for x in groups):
            edits |= self._decay(start, trial.trained & ~is_still)
        return next(_valid(start, [edits]), start)

    def _decay(self, start: Settings, moves: np.ndarray) -> Settings:
        decays, infos = self._drifts > 0, self._bench.trial.view.infos
        if not decays.any():
            return {"weight_decay": None}
        spared = moves & ~decays
        whole = {x.role for x in itertools.compress(infos, spared)}
        whole -= {x.role for x in itertools.compress(infos, decays)}
        exclude = selecting(spared | [info.role in whole for info in infos], infos)
        mode = start.get("weight_decay.mode") or RULES[start["name"]].decay_mode or "decoupled"
        value = start["weight_decay"] or 0.01
        return {"weight_decay": value, "weight_decay.mode": mode, "weight_decay.exclude": exclude}

    def _neighbours(self, fit: Fit, fitter: Fitter) -> Iterator[Fit]:
        settings = fit.settings
        edits = itertools.chain(
            guesses.as_libraries_do(settings, self._library),
            guesses.of_the_rule(settings),
            guesses.of_the_chain(settings, *self._limits),
            self._rates_by_tensor(fit),
        )
        kept = (x for x in edits if not (fitter.free_rate and "lr" in x))
        return (x for x in map(fitter.tried, _valid(settings, kept)) if x.path is not None)

    def _rates_by_tensor(self, fit: Fit) -> Iterator[Settings]:
        """Groups for the tensors that go a like multiple of the way."""
        if fit.path is None or any("lr_scale" in x for x in fit.settings["groups"]):
            return
        trial = self._bench.trial
        theirs, ours = (trial.norms(path[-1]) for path in (self._target, fit.path))
        ratios = np.divide(theirs, ours, out=np.zeros_like(ours), where=ours > 0)
        scales = np.array([float(f"{x:.3g}") for x in ratios])
        found, counts = np.unique(scales[scales > 0], return_counts=True)
        if 1 < len(found) < max(3, len(scales) / 2):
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
            before = best
            for fit in () if self.closes(best) else self._neighbours(before, self._exact):
                if self.closes(fit):
                    return fit
                best = min(best, fit, key=lambda fit: fit.error)
            if not best.error < _GAIN * before.error:
                return before
        return best

    def _fitted(self, settings: Settings, fitter: Fitter) -> Fit:
        """Guesses are added to settings whose numbers no wrong guess has bent."""

        def refined(fit: Fit) -> Fit:
            fit = fitter.refined(fit)
            for _ in range(2 * fitter.free_rate):
                fit = fitter.refined(fitter.with_measured_rate(fit))
            return fitter.with_measured_rate(fit) if fitter.free_rate else fit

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
        """The neighbours that would leave least if they and the numbers acted linearly."""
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

    def _other_rule(self, settings: Settings) -> Settings | None:
        """The one whose steps point most nearly the right way, if it is not this."""
        flat_rate = {"lr": float(nominal(settings["lr"]))}
        others = _valid(settings, guesses.other_rules(settings, self._library))
        best = min([settings, *others], key=lambda x: self._shaped.tried(x | flat_rate).error)
        return None if best is settings else best

    def _tidied(self, fit: Fit, start: Settings) -> Fit:
        """Without the changes that do little, and with round numbers."""
        bench, target = self._bench, self._target
        allowed = max(bench.tolerance, 2 * bench.gap(fit.path, target) * (not self.closes(fit)))

        def first_good(edits: Iterable[Settings]) -> Fit:
            tried = map(self._exact.tried, _valid(fit.settings, edits))
            return next((x for x in tried if bench.gap(x.path, target) <= allowed), fit)

        for key, back in differing(fit.settings, start).items():
            simpler = _simpler_rates(fit.settings["lr"], start["lr"]) if key == "lr" else ()
            fit = first_good([back, *({"lr": rate} for rate in simpler)])
        for knob in list(knobs(fit.settings)):
            if not differences.equal(fit.settings[knob.key], start.get(knob.key)):
                rounded = _rounder(knob.read(fit.settings), knob.is_fraction)
                fit = first_good(knob.written(fit.settings, x) for x in rounded)
        return fit


def _valid(settings: Settings, edits: Iterable[Settings]) -> Iterator[Settings]:
    """Each new spec that one of the edits makes."""
    seen = [settings]
    for edit in edits:
        with contextlib.suppress(SpecError):
            if (new := changed(settings, edit)) not in seen:
                seen.append(new)
                yield new


def _simpler_rates(found: float | Schedule, start: float | Schedule) -> Iterator[float | Schedule]:
    """What a measured curve may be: the first one, shifted or not, at some other height."""
    counts = range(len(getattr(found, "values", ())))
    for rate in (start, *guesses.near_rates(start)) if counts else ():
        theirs, ours = (sum(curves.value_at(x, n) for n in counts) for x in (found, rate))
        yield from (rate, curves.scaled(rate, theirs / ours)) if ours else ()


def _rounder(number: float, is_fraction: bool) -> Iterator[float]:
    """Near 1, it is the distance from 1 that has few digits."""
    for digits in range(1, 5):
        if is_fraction and number > 0.5:
            yield round(1 - float(f"{1 - number:.{digits}g}"), 15)
        else:
            yield float(f"{number:.{digits}g}")
