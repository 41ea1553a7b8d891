"""Keras 2's `optimizers.legacy` (OptimizerV2)."""

from dataclasses import replace
from typing import ClassVar

from optiframe.dialects import curves
from optiframe.dialects.libraries.keras import (
    BETAS,
    CLASSIC,
    CLIPS,
    EPSILON,
    PollingFamily,
    read_clips,
    write_clips,
)
from optiframe.dialects.table import Data, Entry, Key, Only
from optiframe.schedules import nominal
from optiframe.spec import Spec


def _base(given: Data, native: Data) -> None:
    read_clips({key: given[key] for key in CLIPS if given[key] is not None}, native)
    if native.get("eps") == 0:
        native["eps"] = 1e-7  # Keras 2 reads 0 as "the default".
    if rate := given.get("decay"):
        native["lr"] = curves.times_curve(native["lr"], "inverse_time", rate=rate)


def _rmsprop_epsilon(given: Data, native: Data) -> None:
    """TensorFlow runs RMSprop by another kernel when it has momentum."""
    native["eps_mode"] = "inside" if given["momentum"] else "outside"


def with_base(entry: Entry) -> Entry:
    """The entry with the keywords that every OptimizerV2 takes."""
    keys: dict[str, Key | Only] = dict.fromkeys(CLIPS, Key(None))
    keys["is_legacy_optimizer"] = Only(True, "Use the dialect keras for the newer optimizers")
    return entry.plus(keys if entry.rule == "nadam" else keys | {"decay": Key(0.0)}, _base)


_OWN = {
    "Nadam": Entry(
        "nadam", 1e-3, BETAS | EPSILON | {"schedule_decay": Key(4e-3, "momentum_decay")}
    ),
    "Adagrad": replace(CLASSIC["Adagrad"], fixed={"eps_mode": "outside"}),
    "RMSprop": replace(CLASSIC["RMSprop"], adjust=(_rmsprop_epsilon,)),
}
ENTRIES = {name: with_base(entry) for name, entry in (CLASSIC | _OWN).items()}


def nadam_decay(data: Data) -> Data:
    """Nadam's config holds `schedule_decay` under the name `decay`."""
    is_nadam = str(data.get("name")).lower() == "nadam"
    if is_nadam and "decay" in data and "schedule_decay" not in data:
        data["schedule_decay"] = data.pop("decay")
    return data


class Keras2(PollingFamily):
    name = "keras2"
    title = "Keras 2"
    entries: ClassVar = ENTRIES

    def flatten(self, config: Data) -> Data:
        return nadam_decay(super().flatten(config))

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        if name == "Nadam":  # Nadam takes no schedule.
            keywords["learning_rate"] = nominal(spec.lr)
        keywords |= write_clips(spec)
        return {"module": "keras.optimizers.legacy", "class_name": name, "config": keywords}
