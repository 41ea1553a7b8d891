"""What an optimizer's steps show outright: how often it updates, what it freezes and decays."""

import itertools

import numpy as np

from optiframe.compare.settings import Settings, selecting, variants
from optiframe.compare.trial import Trial
from optiframe.rules import RULES


def measured(start: Settings, trial: Trial, path: np.ndarray, drift: np.ndarray) -> Settings:
    """`start` with those settings. `drift` is the optimizer's path under gradients of 0."""
    infos, moves = trial.view.infos, trial.view.norms(np.diff(path, axis=0, prepend=0.0))
    pauses = np.diff(np.flatnonzero(moves.any(axis=1)))
    is_still = trial.view.trained & ~moves.any(axis=0)
    groups = [x for x in start["groups"] if x.keys() != {"match", "frozen"}]
    frozen = [{"match": selecting(is_still, infos), "frozen": True}] * bool(is_still.any())
    edits = {
        "accumulate": int(pauses.min()) if pauses.size else start["accumulate"],
        "groups": (*groups, *frozen),
    }
    if np.isfinite(drift).all() and not any("weight_decay" in x for x in groups):
        edits |= _decay(
            start, trial, trial.view.norms(drift).max(axis=0) > 0, trial.view.trained & ~is_still
        )
    return next(variants(start, [edits]), start)


def _decay(start: Settings, trial: Trial, decays: np.ndarray, moves: np.ndarray) -> Settings:
    if not decays.any():
        return {"weight_decay": None}
    infos, spared = trial.view.infos, moves & ~decays
    # A role can stand for its tensors although some of them are frozen.
    whole = {x.role for x in itertools.compress(infos, spared)}
    whole -= {x.role for x in itertools.compress(infos, decays)}
    exclude = selecting(spared | [info.role in whole for info in infos], infos)
    mode = start.get("weight_decay.mode") or RULES[start["name"]].decay_mode or "decoupled"
    value = start["weight_decay"] or 0.01
    return {"weight_decay": value, "weight_decay.mode": mode, "weight_decay.exclude": exclude}
