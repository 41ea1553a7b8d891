"""The settings beside an optimizer in a file. Each is taken into the spec, or named as left out."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from optiframe.base.fields import Period, choose, read, squash
from optiframe.dialects import classes, vocabulary
from optiframe.dialects.configs.finding import Found
from optiframe.dialects.leftovers import Item, Leftovers
from optiframe.dialects.libraries import torch_schedulers, transformers
from optiframe.dialects.table import Data, name_in, tell
from optiframe.dialects.tree import Place, References, at, is_open, sections, shown
from optiframe.dialects.vocabulary import RATES, is_same, number, tell_of_accumulation, words

_CLIPS = ("gradient_clip_val", "clip_grad_norm", "max_grad_norm")
_ALGORITHM = "gradient_clip_algorithm"
_ACCUMULATIONS = ("accumulate_grad_batches", "gradient_accumulation_steps")
_NAMES = ("optimizer", "optimizer_name", "optimizer_type", "optim", "opt")
_READABLE = {*map(squash, torch_schedulers.SCHEDULERS | torch_schedulers.CYCLES)}
_CLIP_SWITCH = re.compile(r"(grad(ient)?s?_)?(norm_)?clip(ping)?(_grad(ient)?s?)?(_norm|_val)?")
_SCHEDULER_SWITCH = re.compile(r"(lr_)?sched(uler?|uling)?")
_INTERVAL = re.compile(r"((lr_)?sched(uler?)?_(step_)?)?interval")
_COMMON_WORDS = {
    *("optimizer", "optimizers", "optim", "opt", "factory", "model", "module", "trainer", "train"),
    *("training", "init", "args", "config", "params", "fit"),
}
"""The words in a place's keys that do not tell one optimizer from another."""


class Surroundings:
    """The settings around one optimizer. Each method takes some, and `left_out` names the rest.

    The file's other optimizers are its rivals. A setting that is named for a rival is ignored.
    """

    def __init__(self, references: References, chosen: Found, others: list[Found]) -> None:
        self._references, self._root, self._chosen = references, references.root, chosen
        # The Trainer's arguments clip and schedule an optimizer that is given beside them.
        self._trainers = [x for x in others if x.is_trainers and not chosen.is_trainers]
        self._rivals = [x for x in others if x not in self._trainers]
        self._used = [place for x in (chosen, *self._rivals) for place in x.used]
        self._rivals_words = [_words_of(x.place) for x in self._rivals]
        self._doubted: dict[Place, str] = {}
        self._keywords: Data = {}
        self._decays = False
        self._items = self._unused()

    def _unused(self) -> list[Item]:
        found = Leftovers(self._references, self._chosen.place, self._used, self._counts)
        return [item for item in found if self._lead(item.place) >= 0]

    def _counts(self, place: Place, value: Any) -> bool | None:
        key, judge = place[-1], self._chosen.judge
        if judge and (verdict := judge(place, value)) is not None:
            return verdict
        if key in self._keywords and is_same(value, self._keywords[key]):
            return False
        if key in _NAMES and squash(str(value)) == squash(str(name_in(self._keywords))):
            return False
        if key == _ALGORITHM:  # The kind of clipping matters only if there is a limit.
            return value == "value" and "clip_norm" in self._keywords
        if self._decays and number(value) == 0 and vocabulary.is_a_decay(key):
            return True  # A decay of 0 elsewhere spares some parameters, or all.
        if self._decays and value is False and vocabulary.switched(key) == "weight_decay":
            return True
        return None

    def _lead(self, place: Place) -> int:
        """A score above 0 if the place is named for this optimizer, and below 0 if for a rival."""
        if not self._rivals:
            return 1
        named = _words_of(place)
        rival = max(self._rivals_words, key=lambda x: len(x & named))
        lead = len(named & _words_of(self._chosen.place)) - len(named & rival)
        return lead if named & ((rival - _COMMON_WORDS) or rival) else max(lead, 0)

    def _take(self, items: list[Item], switch: re.Pattern[str] | None = None) -> Item | None:
        """Take the item with the highest `_lead`, and follow its references.

        Nothing is taken if the best items disagree, or if a key that matches `switch` is false.
        """
        if not items:
            return None
        lead = max(self._lead(item.place) for item in items)
        item, *same = (x for x in items if self._lead(x.place) == lead)
        if not all(is_same(x.value, item.value) for x in same):
            return None
        switches = list(self._switches(switch)) if switch else []
        if off := [shown(x.place) for x in switches if x.value is False]:
            self._doubted[item.place] = f" ({', '.join(off)} may switch it off)"
            return None
        # If an item is named for this optimizer, those that name no optimizer belong to a rival.
        self._used += [x.place for x in items if self._lead(x.place) in (lead, 0)]
        self._used += [x.place for x in switches]
        if not lead:
            tell(f"{item} does not say which optimizer it is for, and is taken for this one.")
        written = at(self._root, item.place)
        return Item(item.place, self._references.resolved(written, item.place))

    def _switches(self, pattern: re.Pattern[str]) -> Iterator[Item]:
        for item in self._keys(pattern):
            if isinstance(item.value, bool) and vocabulary.switched(item.place[-1]) != "clip":
                yield item  # `use_clip` is about the network of that name.

    def _keys(self, pattern: re.Pattern[str]) -> Iterator[Item]:
        """The keys that match `pattern`, with or without `use_`, and are not named for a rival."""
        for section, block in sections(self._root):
            if any(map(vocabulary.is_about_other_things, section)):
                continue
            for key, value in block.items():
                place = (*section, key)
                if pattern.fullmatch(vocabulary.switched(key)) and self._lead(place) >= 0:
                    yield Item(place, self._references.end_of(value, place)[1])

    def _number(self, keys: tuple[str, ...], switch: re.Pattern[str] | None = None) -> Item | None:
        named = [x for x in self._items if x.place[-1:] and x.place[-1] in keys]
        plain = [x for x in named if not isinstance(x.value, (Mapping, list, bool))]
        return self._take([x for x in plain if not is_open(x.value)], switch)

    def _sibling(self, place: Place, key: str) -> Any:
        where, parent = (*place[:-1], key), at(self._root, place[:-1])
        self._used.append(where)
        value = parent.get(key) if isinstance(parent, Mapping) else None
        return self._references.resolved(value, where)

    def stages(self, own: Mapping[str, Any]) -> Data:
        """Clipping and accumulation as a spec's keys, unless the optimizer has its `own`."""
        data: Data = {}
        has_clip = any(own.get(key) for key in ("clip_norm", "clip_value"))
        if not has_clip and (clip := self._number(_CLIPS, _CLIP_SWITCH)):
            where = shown((*clip.place[:-1], _ALGORITHM))
            kind = choose(self._sibling(clip.place, _ALGORITHM) or "norm", ("norm", "value"), where)
            data[f"clip_{kind}"] = read(clip.value, float, str(clip))
        if "accumulate" not in own and (calls := self._number(_ACCUMULATIONS)):
            data["accumulate"] = read(calls.value, Period, str(calls))
            tell_of_accumulation(str(calls), data["accumulate"])
        return data

    def scheduler(self) -> Item | None:
        """Take the block of a torch scheduler that can be read, if there is one."""
        blocks = [x for x in self._items if classes.is_scheduler(x.value) and _is_readable(x.value)]
        item = self._take(blocks, _SCHEDULER_SWITCH)
        if item is None:
            return None
        block = dict(item.value)
        frequencies = {
            (*item.place, "frequency"): block.pop("frequency", None),
            (*item.place[:-1], "frequency"): self._sibling(item.place, "frequency"),
        }
        self._doubted |= {place: "" for place, x in frequencies.items() if x not in (None, 1)}
        return Item(item.place, block)

    def interval(self, scheduler: Place) -> str | None:
        """The interval that the file gives this scheduler, or None if it gives none or several."""
        keys = [x for x in self._keys(_INTERVAL) if isinstance(x.value, str)]
        beside = [x for x in keys if x.place[:-1] == scheduler[:-1]]
        named = [x for x in keys if "sched" in words(shown(x.place[-2:]))]
        # An interval inside another scheduler's block belongs to that scheduler.
        named = [x for x in named if not classes.path_of(at(self._root, x.place[:-1]))]
        self._used += [x.place for x in (*beside, *named)]
        values = {squash(x.value) for x in beside or named}
        return values.pop() if len(values) == 1 and values < {*torch_schedulers.INTERVALS} else None

    def rates(self) -> list[str]:
        """The paths of the rates that stand outside the optimizer's block."""
        return [shown(x.place) for x in self._items if x.place[-1:] and x.place[-1] in RATES]

    def left_out(self, keywords: Data, decays: bool, is_rate_given: bool) -> list[str]:
        """The paths of the settings that were not taken, given the optimizer's final `keywords`."""
        rates = [keywords[key] for key in RATES if key in keywords]
        self._keywords, self._decays = dict.fromkeys(RATES, *rates[:1]) | keywords, decays
        for rival in self._rivals:  # What another optimizer refers to is that optimizer's.
            self._references.resolved(rival.config, rival.place)
        self._used += self._references.followed
        names = {
            item.place: self._named(item)
            for item in self._unused()
            if not (is_rate_given and item.place[-1:] and item.place[-1] in RATES)
        }
        for place, doubt in self._doubted.items():
            names[place] = names.get(place, shown(place)) + doubt
        implied = "the Trainer's default schedule and clipping"
        return [*names.values(), *(f"{implied} ({shown(x.place)})" for x in self._trainers)]

    def _named(self, item: Item) -> str:
        if self._chosen.is_trainers and item.place and item.place[:-1] == self._chosen.place:
            return transformers.with_suggestion(str(item), item.place[-1])
        return str(item)


def _words_of(place: Place) -> set[str]:
    return {*re.split(r"_|(?<=\D)(?=\d)", words(shown(place)))}


def _is_readable(block: Any) -> bool:
    name = squash(str(classes.path_of(block)).rpartition(".")[2])
    keywords = block.get("init_args") or block
    parts = keywords.get("schedulers", []) if isinstance(keywords, Mapping) else []
    has_parts = isinstance(parts, list) and all(
        classes.path_of(x) and _is_readable(x) for x in parts
    )
    return classes.is_known(block) and name in _READABLE and name != "lambdalr" and has_parts
