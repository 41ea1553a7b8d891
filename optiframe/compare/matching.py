"""The settings of each side: its reading if that gives its steps, and else the nearest found."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from optiframe.compare.bench import Bench
from optiframe.compare.case import Case
from optiframe.compare.measuring import measured
from optiframe.compare.search import Search
from optiframe.compare.settings import Settings, flat
from optiframe.compare.trial import Runner
from optiframe.spec import Spec

SECONDS = 45
"""The search for both sides' settings ends after so much processor time."""
_FIRST_GUESS = {"name": "adam"}


@dataclasses.dataclass
class Matched:
    settings: list[Settings] = dataclasses.field(default_factory=list)
    searched: list[str] = dataclasses.field(default_factory=list)
    """The sides whose reading was missing or did not give their steps."""
    is_cut_short: bool = False


def matched(case: Case, paths: Sequence[np.ndarray], bench: Bench) -> Matched:
    found, limited = Matched(), bench.limited(SECONDS)
    for side, (reading, path) in enumerate(zip(case.readings, paths, strict=True)):
        if reading is None or not bench.agree(bench.path(reading), path):
            others = filter(None, [*found.settings, case.readings[1]])
            start = reading or next(others, flat(Spec(_FIRST_GUESS)))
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
    """Of a model with many tensors, a few are tried first, which is quicker."""
    trial = bench.trial
    start = measured(start, trial, path, dataclasses.replace(trial, scale=0.0).path(runner))
    if few := trial.with_few_tensors():
        search = Search(bench.on(few), few.path(runner), library)
        fit, unhurried = search.run(start), bench.limited(np.inf)
        is_settled = not search.closes(fit) or bench.is_out_of_time
        if is_settled or bench.agree(unhurried.path(fit.settings), path):
            return fit.settings
    return Search(bench, path, library).run(start).settings
