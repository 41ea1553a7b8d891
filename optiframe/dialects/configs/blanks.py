"""Filling in the rate, the length and the interval where a config leaves them to the program."""

import inspect
from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import choose, join
from optiframe.dialects import classes
from optiframe.dialects.leftovers import Item
from optiframe.dialects.libraries import torch_schedulers
from optiframe.dialects.questions import Answers, OpenQuestion, needs_length, needs_rate
from optiframe.dialects.table import Data, tell
from optiframe.dialects.tree import Place, children, is_open, shown
from optiframe.dialects.vocabulary import RATES
from optiframe.errors import SpecError

HAS_A_RATE = "lr: only a d3rlpy factory, or a config that leaves its rate open, takes it."
_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps", "decay_steps", "max_steps")
_FACTORS = ("epochs", "steps_per_epoch")
"""The keys whose product is OneCycleLR's length, if it has no `total_steps`."""
_SCHEDULERS = torch_schedulers.SCHEDULERS | torch_schedulers.CYCLES


class Blanks:
    """Fills a config in with the caller's answers, and raises `OpenQuestion` for a missing one."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._used: set[str] = set()
        self._length_at: tuple[str, Any] | None = None

    def optimizer(self, config: Data, where: str, dialect: str, is_trainers: bool) -> Data:
        config = {key: self._value(key, x, join(where, key)) for key, x in config.items()}
        if is_trainers and self._answers.steps and _is_unset(config.get("max_steps")):
            config["max_steps"] = self._length(join(where, "max_steps"), None)
        for key in RATES:
            rate = config.get(key)
            if isinstance(rate, dict) and "decay_steps" in rate and _is_unset(rate["decay_steps"]):
                rate["decay_steps"] = self._length(join(where, f"{key}.decay_steps"), None)
        if self._answers.lr is not None and (dialect == "d3rlpy" or not has_rate(config)):
            config = {key: x for key, x in config.items() if key not in RATES}
            config["learning_rate"] = self._rate(where)
        return config

    def scheduler(self, item: Item, said: str | None, optimizer: Place) -> Data:
        """A torch scheduler in the dialect's form. `said` is the interval written beside it."""
        where, block = shown(item.place), dict(item.value)
        if (own := block.pop("interval", None)) and not self._answers.interval:
            said = choose(own, torch_schedulers.INTERVALS, join(where, "interval"))
        data = classes.keywords(block, where) if classes.path_of(block) else block
        said = said or _interval_by_format(item, data, optimizer)
        data = self._with_lengths(data, where)
        data = {key: self._value(key, x, join(where, key)) for key, x in data.items()}
        self._used.add("interval")
        if not (self._answers.interval or said):
            raise OpenQuestion(
                f"{item}: the file does not say whether it is stepped after every update or once "
                "an epoch. Write `interval: step` or `interval: epoch` beside it.",
                "interval",
                torch_schedulers.INTERVALS,
            )
        if said == "epoch" and not self._answers.interval:
            tell(f"{item} is stepped once an epoch, so count epochs with advance(epochs=1).")
        return data | {"interval": self._answers.interval or said}

    def refuse_unused(self) -> None:
        unused = {*self._answers.given()} - self._used
        if "lr" in unused:
            raise SpecError(HAS_A_RATE)
        if "steps" in unused:
            raise SpecError("steps: this config leaves no length open.")
        if "interval" in unused:
            raise SpecError("interval: no torch scheduler is read from beside this optimizer.")

    def _with_lengths(self, data: Data, where: str) -> Data:
        """The scheduler, and those inside it, with each missing length filled in."""
        if isinstance(parts := data.get("schedulers"), list):
            parts = [
                self._with_lengths(x, f"{where}.schedulers.{i}") if isinstance(x, dict) else x
                for i, x in enumerate(parts)
            ]
            return data | {"schedulers": parts}
        row = _SCHEDULERS.get(str(data.get("name")))
        if row is None or data.get("num_stable_steps") is not None:
            return data
        parameters = inspect.signature(row).parameters
        key = next((key for key in _LENGTHS if key in parameters), None)
        if key is None:
            return data
        if "steps_per_epoch" in parameters:
            if _is_unset(data.get(key)) and not any(_is_unset(data.get(x)) for x in _FACTORS):
                return data | {key: None}
            data = {k: x for k, x in data.items() if k not in _FACTORS}
        has_default = parameters[key].default not in (None, inspect.Parameter.empty)
        if not _is_unset(data.get(key)) or (has_default and key not in data):
            return data
        return data | {key: self._length(join(where, key), data.get(key))}

    def _length(self, where: str, written: Any) -> int:
        """The caller's `steps`. Two places may share it only if both hold the same reference."""
        first, same = self._length_at = self._length_at or (where, written)
        if first != where and not (written == same and is_open(written) and written != "???"):
            raise SpecError(f"{first} and {where}: two lengths are left open. Write them there.")
        if self._answers.steps is None:
            raise needs_length(where)
        self._used.add("steps")
        return self._answers.steps

    def _rate(self, cause: str) -> float:
        if self._answers.lr is None:
            raise needs_rate(cause)
        self._used.add("lr")
        return self._answers.lr

    def _value(self, key: Any, value: Any, where: str) -> Any:
        if isinstance(value, (Mapping, list)):
            items = {k: self._value(k, x, join(where, k)) for k, x in children(value)}
            return items if isinstance(value, Mapping) else list(items.values())
        if not is_open(value) or (isinstance(key, int) and not value.startswith("${")):
            return value
        if key in _LENGTHS:
            return self._length(where, value)
        cause = f"{where}: {value} has no value in this file."
        if key in (*RATES, "max_lr"):
            return self._rate(cause)
        raise SpecError(f"{cause} Write the value there.")


def has_rate(config: Mapping[str, Any]) -> bool:
    """Whether the config gives a rate. A serialized Keras optimizer always does."""
    inner = config["params"] if isinstance(config.get("params"), Mapping) else {}
    rates = (block.get(key) for block in (config, inner) for key in RATES)
    return "class_name" in config or any(rate is not None for rate in rates)


def _is_unset(length: Any) -> bool:
    """Whether the length is a placeholder that the program fills in."""
    return length in (None, -1, 0) or is_open(length)


def _interval_by_format(item: Item, data: Data, optimizer: Place) -> str | None:
    """The interval that follows from the scheduler's class, or from the program that runs it."""
    name = str(data.get("name"))
    if not (classes.path_of(item.value) or optimizer):
        return "step"  # The whole file is in the dialect's own form, which counts updates.
    if name.startswith("get_") or "_component_" in item.value or "steps_per_epoch" in data:
        return "step"
    # LightningCLI steps these two keys itself. Inside a model's arguments, the model decides.
    is_lightnings = "class_path" in item.value and item.place[:-1] == optimizer[:-1]
    is_lightnings &= item.place in (("lr_scheduler",), ("fit", "lr_scheduler"))
    if name in torch_schedulers.CYCLES:  # torch means them per batch; LightningCLI steps epochs.
        return None if is_lightnings else "step"
    return "epoch" if is_lightnings else None
