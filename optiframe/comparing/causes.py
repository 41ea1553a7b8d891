"""From two runs that differ to the settings that make them differ."""

import dataclasses
from collections.abc import Callable

import numpy as np

from optiframe.comparing import advice, shares
from optiframe.comparing.bench import Bench
from optiframe.comparing.measuring import measured
from optiframe.comparing.pair import Pair
from optiframe.comparing.report import Comparison, Finding
from optiframe.comparing.search import Search
from optiframe.comparing.settings import SLIGHT, Settings, differing, flat, in_terms_of, spec_of
from optiframe.comparing.trial import Trial
from optiframe.dialects import differences
from optiframe.errors import listed
from optiframe.spec import Spec

_MOSTLY = 0.25
"""A spec that leaves more of the gap is no explanation, only the nearest thing to one."""
_FIRST_GUESS = {"name": "adam"}


def explained(report: Comparison, full: Pair, tick: Callable[[], object]) -> Comparison:
    pair = full.small()
    paths, bench = pair.paths(), Bench(pair.trial, report.tolerance, pair.rounding, tick)
    if broken := [x for x, path in zip("ab", paths, strict=True) if not np.isfinite(path).all()]:
        return _with_notes(report, f"the weights of {' and '.join(broken)} do not stay finite")
    if bench.agree(*paths):
        return _with_notes(
            report,
            "causes are looked for on a model with shorter axes, and there they agree, so the "
            "cause depends on the tensors' sizes, as Adafactor's min_factored_size does",
        )
    found, searched = _settings(pair, paths, bench)
    a, b = map(advice.Party, found, pair.labels)
    ends = [bench.path(settings) for settings in found]
    left = _left(bench, ends, paths)
    report = dataclasses.replace(report, unexplained=1.0, notes=_of_names(pair))
    if bench.agree(ends[0], paths[0]):
        wanted = a.settings if pair.sides[0].framework else flat(pair.sides[0].optimizer)
        line = advice.replacement(wanted, pair.sides[1], b.label)
        report = dataclasses.replace(report, replacement=line)
    if left >= _MOSTLY or not (parts := shares.measure(bench, *found)).of_gap:
        return report
    findings = tuple(
        Finding(key, share * (1 - left), *advice.about(key, a, b, pair.trial.steps))
        for key, share in parts.of_gap.items()
    )
    if searched:
        how = "only come near the steps" if left else "were found by matching the steps"
        notes = [f"the settings of {' and '.join(searched)} {how}"]
    else:
        notes = _unseen(a.settings, b.settings, parts.idle, pair.trial.steps)
    notes += report.notes
    return dataclasses.replace(report, findings=findings, unexplained=left, notes=tuple(notes))


def _settings(pair: Pair, paths: np.ndarray, bench: Bench) -> tuple[list[Settings], list[str]]:
    """Of each side, and the sides whose reading was missing or did not give their steps."""
    found: list[Settings] = []
    readings, searched = _readings(pair), []
    for side, (reading, path) in enumerate(zip(readings, paths, strict=True)):
        if reading is None or not bench.agree(bench.path(reading), path):
            start = reading or next(filter(None, [*found, readings[1]]), flat(Spec(_FIRST_GUESS)))
            reading = _matched(pair, side, path, start, bench)
            searched.append("ab"[side])
        found.append(reading)
    return found, searched


def _of_names(pair: Pair) -> tuple[str, ...]:
    if any(info.named for info in pair.trial.view.infos):
        return ()
    return (
        "these parameters have no names, so if a side selects by name, pass the model as params",
    )


def _matched(pair: Pair, side: int, path: np.ndarray, start: Settings, bench: Bench) -> Settings:
    """Of a model with many tensors, a few are tried first, which is quicker."""

    def on(trial: Trial) -> np.ndarray:
        return trial.path(pair.sides[side], pair.views[side])

    library = pair.labels[side].library
    start = measured(start, pair.trial, path, on(dataclasses.replace(pair.trial, scale=0.0)))
    if few := pair.trial.with_few_tensors():
        search = Search(bench.on(few), on(few), library)
        fit = search.run(start)
        if not search.closes(fit) or bench.agree(bench.path(fit.settings), path):
            return fit.settings
    return Search(bench, path, library).run(start).settings


def _left(bench: Bench, ends: list[np.ndarray | None], paths: np.ndarray) -> float:
    """The share of the gap by which the two specs miss the real runs."""
    misses = (
        np.inf if end is None else np.linalg.norm(end - path)
        for end, path in zip(ends, paths, strict=True)
        if not bench.agree(end, path)
    )
    return min(float(sum(misses) / np.linalg.norm(paths[0] - paths[1])), 1.0)


def unseen(pair: Pair) -> tuple[str, ...]:
    """For sides that agree, the settings that differ all the same."""
    a, b = _readings(pair)
    return tuple(_unseen(a, b, list(differing(a, b)), pair.trial.steps)) if a and b else ()


def beyond(pair: Pair) -> tuple[str, ...]:
    """For sides that agree, that nothing vouches for the rest of a schedule."""
    readings = [label.reading for label in pair.labels]
    if all(readings) or not any(spec and [*spec.schedules()] for spec in readings):
        return ()
    return (
        f"one side cannot be read, so the schedule is checked for {pair.trial.steps} steps only",
    )


def _unseen(a: Settings, b: Settings, keys: list[str], steps: int) -> list[str]:
    keys = [key for key in keys if key not in (*SLIGHT, "clip_norm.eps", "tensors")]
    if a["name"] == b["name"]:
        specs = spec_of(a), spec_of(b)
        every = (*differences.between(*specs), *differences.between(*specs[::-1]))
        matter = {x.path.removesuffix(".value") for x in every if not x.harmless}
        keys = [key for key in keys if key in matter]
    if not keys:
        return []
    return [f"they also differ in {listed(keys)}, which {steps} steps of their weights do not show"]


def _readings(pair: Pair) -> list[Settings | None]:
    def common(spec: Spec | None, position: int) -> Settings | None:
        if spec is None or spec.parameters:  # Its selectors go by roles of its own.
            return None if spec is None else flat(spec)
        return in_terms_of(flat(spec), pair.views[position], pair.trial.view)

    return [common(label.reading, i) for i, label in enumerate(pair.labels)]


def _with_notes(report: Comparison, note: str) -> Comparison:
    return dataclasses.replace(report, unexplained=1.0, notes=(note,))
