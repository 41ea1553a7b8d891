"""The file that holds a Decision Transformer: data only, and the same from every backend."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import versions
from optiframe.base.fields import Count, read_options
from optiframe.base.fields import read as read_value
from optiframe.checkpoint import file
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.spec import Spec
from optiframe.transformer.config import Config
from optiframe.transformer.scalers import Scaler, Scalers

FORMAT = 2
_KIND = "decision transformer"
_CHECKPOINT = re.compile(r"checkpoint_(\d+)\.safetensors")


class Saved(NamedTuple):
    config: Config
    scalers: Scalers
    spec: Spec
    optimizer: Mapping[str, Any]
    """The optimizer's `state_dict`, with the weights."""
    buffers: Mapping[str, np.ndarray]
    own_network: bool
    step: int
    recipe_steps: int | None
    """The length of the schedule, if the optimizer is the default one."""
    run: Mapping[str, Any] | None
    """In a checkpoint of `fit`, how far the run has come."""

    def require_network(self, own_network: bool) -> None:
        if self.own_network and not own_network:
            raise CheckpointError("the saved model has a network of your own: pass network= again")
        if own_network and not self.own_network:
            raise CheckpointError("the saved model has the built-in network: leave out network=")

    def require_buffers(self, ours: Mapping[str, np.ndarray]) -> None:
        theirs, here = ({n: np.shape(x) for n, x in b.items()} for b in (self.buffers, ours))
        if theirs != here:
            raise CheckpointError(
                f"the saved network's untrained state is {theirs}, but this network's is {here}"
            )


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint_{step}.safetensors"


def unfinished_path(folder: Path, step: int) -> Path:
    """The file for the model after a run's last step, before `fit`'s end changes its weights."""
    return folder / f"unfinished_{step}.safetensors"


def checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a folder, with the latest first."""
    found = {
        int(m[1]): path for path in folder.glob("*") if (m := _CHECKPOINT.fullmatch(path.name))
    }
    return [found[step] for step in sorted(found, reverse=True)]


def write(path: file.PathLike, saved: Saved) -> None:
    def stored(scaler: Scaler) -> dict[str, np.ndarray]:
        return {"center": scaler.center, "spread": scaler.spread}

    observations, actions, reward_scale = saved.scalers
    header = saved._asdict() | {
        "format": FORMAT,
        "config": saved.config.to_data(),
        "spec": saved.spec.to_dict(),
        "scalers": {
            "observations": list(map(stored, observations)),
            "actions": actions and stored(actions),
            "reward_scale": reward_scale,
        },
    }
    file.write(path, _KIND, header, {})


def read(path: file.PathLike) -> Saved:
    if os.path.isdir(path):
        return _last_whole(Path(path))
    header, _ = file.read(path, _KIND)
    versions.readable(header.pop("format", None), FORMAT, os.fspath(path))
    try:
        return _parsed(header)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{os.fspath(path)} has a damaged header ({error!r})") from error


def _last_whole(folder: Path) -> Saved:
    """Read the latest checkpoint that is not damaged. One from a newer release is an error."""
    damaged: list[file.DamagedError] = []
    for path in checkpoints(folder):
        try:
            saved = read(path)
        except file.DamagedError as error:
            damaged.append(error)
            continue
        if damaged:
            warnings.warn(
                f"{'; '.join(map(str, damaged))}. The checkpoint before, {path.name}, is used.",
                OptiframeWarning,
                stacklevel=4,
            )
        return saved
    raise damaged[0] if damaged else FileNotFoundError(f"the folder {folder} holds no checkpoint")


def _parsed(header: dict[str, Any]) -> Saved:
    scalers = header["scalers"]
    return Saved(**header)._replace(
        config=read_options(Config, header["config"], "config"),
        scalers=Scalers(
            tuple(Scaler(**part) for part in scalers["observations"]),
            scalers["actions"] and Scaler(**scalers["actions"]),
            float(scalers["reward_scale"]),
        ),
        spec=Spec(dict(header["spec"])),  # Never a string, which would be read as a path.
        step=read_value(header["step"], Count, "step"),
    )
