"""Finding the keys of a config that change the updates, and that nothing has read.

Such a key is said to count. A spec that leaves it out would not train as the program does.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from optiframe.dialects import classes, vocabulary
from optiframe.dialects.table import NAME_KEYS
from optiframe.dialects.tree import Place, References, children, shown, spelt
from optiframe.dialects.vocabulary import is_a_setting, is_off, words

Judge = Callable[[Place, Any], bool | None]
"""Says whether a key counts, or returns None to let the key's name and value decide."""
_INCLUDES = ("_base_", "base_config", "extends", "include", "includes", "inherit", "inherit_from")
_OPTIONS = ("args", "kwargs", "params", "config", "interval")
_HYDRA_GROUPS = ("trainer", "train", "training", "optimization", "callbacks", "experiment")


class Item(NamedTuple):
    place: Place
    value: Any

    def __str__(self) -> str:
        path = classes.path_of(self.value)
        return shown(self.place) + (f" ({path})" if path else "")


class Leftovers:
    """Iterates over the keys of a file that count, apart from those at the places in `used`.

    `home` is the place of the optimizer.
    """

    def __init__(
        self, references: References, home: Place, used: Iterable[Place], judge: Judge
    ) -> None:
        self._references, self._home, self._judge = references, spelt(home), judge
        self._used = set(map(spelt, used))
        self._holders = {place[:n] for place in self._used for n in range(len(place))} | {()}

    def __iter__(self) -> Iterator[Item]:
        return self._at(self._references.root, ())

    def _at(self, node: Any, place: Place) -> Iterator[Item]:
        if spelt(place) in self._used:
            return
        if spelt(place) in self._holders:
            if self._wraps_the_optimizer(node, place):
                yield Item(place, {"_target_": classes.path_of(node)})
            yield from self._inside(node, place)
            return
        target, value = self._references.end_of(node, place)
        if target != place and spelt(target) in self._used:
            return
        verdict = self._judge(place, value)
        if verdict is None:
            verdict = self._counts(place, value)
        if verdict is None:
            yield from self._inside(node, place)
        elif verdict:
            # A section that is named for schedules may hold a scheduler that can be read.
            inside = [] if classes.path_of(node) else list(self._inside(node, place))
            has_block = any(classes.is_scheduler(item.value) for item in inside)
            yield from inside if has_block else [Item(place, value)]

    def _inside(self, node: Any, place: Place) -> Iterator[Item]:
        off = _switched_off(node)
        for key, child in children(node):
            # The switch itself is judged, since it may turn off one of the format's defaults.
            if child is False or not any(f"_{name}_" in f"_{words(key)}_" for name in off):
                yield from self._at(child, (*place, key))

    def _wraps_the_optimizer(self, node: Any, place: Place) -> bool:
        path = classes.path_of(node)
        if not path or spelt(place) != self._home[: len(place)] or spelt(place) == self._home:
            return False
        names = words(f"{place[-1] if place else ''}_{path.rpartition('.')[2]}").split("_")
        return not {"optim", "optimizer", "chain", "lookahead", "sam"}.isdisjoint(names)

    def _counts(self, place: Place, value: Any) -> bool | None:
        """Whether the key counts. None means that only the keys inside it can tell."""
        key, path = place[-1], classes.path_of(value)
        if place == ("defaults",) and isinstance(value, list):
            return any(map(_brings_settings, value))
        if len(place) == 1 and words(key) in _INCLUDES and isinstance(value, (str, list)):
            return not is_off(value)
        if vocabulary.is_about_other_things(key) or _schedules_noise(path):
            return False
        is_apart = any(map(vocabulary.is_about_data_or_loss, place[:-1]))
        if is_apart and not vocabulary.is_a_setting_anywhere(key):
            return None
        if path and _is_a_settings_class(value):
            return not is_off(value)
        is_a_callback = len(place) > 1 and vocabulary.is_about_callbacks(place[-2])
        if is_a_callback and any(map(is_a_setting, _names_of(value))):
            return not is_off(value)
        if is_a_setting(key) or (
            self._is_near(place) and vocabulary.is_a_setting_nearby(key, value)
        ):
            return not vocabulary.is_idle(key, value)
        return False if is_off(value) else None

    def _is_near(self, place: Place) -> bool:
        parent = spelt(place[:-1])
        return parent == self._home[: len(parent)] or vocabulary.is_about_training(parent[-1])


def _names_of(callback: Any) -> list[str]:
    """The names of a callback, which is either a name or a block that holds one."""
    names = [callback]
    if isinstance(callback, Mapping):
        names = [callback.get(key) for key in (*NAME_KEYS, "class_name")]
    return [name for name in names if isinstance(name, str)]


def _is_a_settings_class(block: Any) -> bool:
    name = words(str(classes.path_of(block)).rpartition(".")[2])
    is_network = "frozen" in name or name == "sam"
    return classes.is_scheduler(block) or (is_a_setting(name) and not is_network)


def _schedules_noise(path: str | None) -> bool:
    return path is not None and path.startswith("diffusers.") and path.endswith("Scheduler")


def _switched_off(node: Any) -> list[str]:
    """The features that a block turns off, as `use_ema: false` does. Their options do not count."""
    if not isinstance(node, Mapping):
        return []
    off = [key for key, x in node.items() if x is False and is_a_setting(key)]
    unset = [key for key in ("scheduler", "lr_scheduler") if node.get(key, True) is None]
    off += [f"{key}_{option}" for key in unset for option in _OPTIONS]
    return [name for name in map(vocabulary.switched, off) if name not in vocabulary.RATES]


def _brings_settings(entry: Any) -> bool:
    """Whether an entry of Hydra's `defaults` merges in a file that may hold settings."""
    if not isinstance(entry, Mapping):
        return entry != "_self_"
    groups = (words(group).replace("@", "_") for group, x in entry.items() if x is not None)
    return any(
        is_a_setting(group) or not set(group.split("_")).isdisjoint(_HYDRA_GROUPS)
        for group in groups
        if "hydra" not in group.split("_")
    )
