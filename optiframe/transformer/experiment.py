"""The experiment folder: a run's config, and its metrics as CSV and for TensorBoard."""

import csv
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from optiframe.base.atomic import replacing
from optiframe.transformer.saving import checkpoints

Row = dict[str, float]
TIMINGS = ("time_sample", "time_update", "time_evaluate", "time_total")
_CONFIG, _METRICS = "config.json", "metrics.csv"
_TABLES = {
    _METRICS: ("epoch", "step", "loss", "lr", "grad_norm", "skipped", "return"),
    "timings.csv": ("epoch", "step", *TIMINGS),
}


def holds_run(folder: Path) -> bool:
    names = (_CONFIG, *_TABLES)
    return any((folder / name).exists() for name in names) or bool(checkpoints(folder))


def first_step(folder: Path) -> int:
    """The model's step when the run in `folder` began."""
    try:
        return int(json.loads((folder / _CONFIG).read_text())["run"]["first_step"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise FileExistsError(f"{folder} holds files that are not this model's run") from None


class Experiment:
    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        history: Sequence[Row],
        step: int,
        tensorboard: bool,
        returns: Sequence[str],
    ) -> None:
        """Start from `history`, dropping what a killed run wrote after its checkpoint at `step`."""
        self._folder = folder
        earlier = (name for row in history for name in row if name.startswith("return@"))
        metrics = (*_TABLES[_METRICS], *dict.fromkeys([*earlier, *returns]))
        self._tables = _TABLES | {_METRICS: metrics}
        folder.mkdir(parents=True, exist_ok=True)
        self._events = _Events(folder / "tensorboard", step) if tensorboard else None
        with replacing(folder / _CONFIG) as scratch:
            scratch.write_text(json.dumps(config, indent=2) + "\n")
        for name in _TABLES:
            with replacing(folder / name) as scratch, scratch.open("w", newline="") as file:
                self._writer(file, name).writeheader()
                self._writer(file, name).writerows(history)

    def log(self, row: Row) -> None:
        for name in _TABLES:
            with (self._folder / name).open("a", newline="") as file:
                self._writer(file, name).writerow(row)
        if self._events:
            self._events.log(row)

    def _writer(self, file: TextIO, table: str) -> csv.DictWriter:
        return csv.DictWriter(file, self._tables[table], extrasaction="ignore")


class _Events:
    """Writes a TensorBoard event file directly, since TensorBoard's writer imports TensorFlow."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._append(file_version="brain.Event:2")
        # Tells TensorBoard to forget what earlier files hold from this step on.
        self._append(step=step + 1, session_log={"status": SessionLog.START})

    def log(self, row: Row) -> None:
        scalars = [
            {"tag": name, "simple_value": value} for name, value in row.items() if name != "step"
        ]
        self._append(step=row["step"], summary={"value": scalars})

    def _append(self, **fields: Any) -> None:
        event = self._event(wall_time=time.time(), **fields)
        with self._path.open("ab") as file:
            self._writer(file).write(event.SerializeToString())
