"""The dialects by name, and telling which ones a dict may be written in."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from optiframe.base.fields import SettingError, choose, rename, spelt_by
from optiframe.dialects import classes
from optiframe.dialects.configs import unread
from optiframe.dialects.libraries import (
    d3rlpy,
    keras,
    keras2,
    keras_configs,
    optax,
    tensorforce,
    tfa,
    torch,
    transformers,
)
from optiframe.dialects.table import NAME_KEYS, Data, Dialect
from optiframe.errors import SpecError
from optiframe.plan.treatment import sees_whole_tensors
from optiframe.rules import RULES, is_original
from optiframe.spec import Spec, chain_keys
from optiframe.spec.spec import stages_in

DIALECTS: dict[str, Dialect] = {
    cls.name: cls()
    for cls in (
        torch.Torch,
        keras.Keras,
        keras2.Keras2,
        tfa.Addons,
        optax.Optax,
        tensorforce.Tensorforce,
        tensorforce.Tensorforce06,
        d3rlpy.D3rlpy,
        transformers.Transformers,
    )
}


def load(name: Any, path: str = "dialect") -> Dialect:
    return DIALECTS[choose("keras" if name == "keras3" else name, DIALECTS, path)]


def candidates(config: Mapping[str, Any]) -> list[str]:
    """The dialects that have this optimizer with all its keywords."""
    return [name for name, dialect in DIALECTS.items() if dialect.fits(config)]


def owner(config: Mapping[str, Any]) -> str | None:
    """The dialect of a config whose shape or keys belong to one library alone."""
    if classes.path_of(config):
        return classes.dialect_of(config)
    if shaped := next((name for name, x in DIALECTS.items() if x.owns(config)), None):
        return shaped
    if "name" not in config or _has_a_specs_keys(config) or not (fitting := candidates(config)):
        return None
    if all(isinstance(DIALECTS[name], keras_configs.KerasFamily) for name in fitting):
        likely = keras_configs.library_of(config)
        return likely if likely in fitting else fitting[0]
    return fitting[0] if len(fitting) == 1 else None


def _has_a_specs_keys(config: Mapping[str, Any]) -> bool:
    if not (rule := spelt_by(config.get("name"), RULES)):
        return False
    return config.keys() <= {"name", "learning_rate", *chain_keys(), *RULES[rule].__struct_fields__}


def check_class(dialect: str, block: Mapping[str, Any]) -> None:
    """Refuse a block that names a class of another library. Keras's versions share paths."""
    named = classes.dialect_of(block)
    if named not in (None, dialect) and {named, dialect} != {"keras", "keras2"}:
        raise SpecError(f"dialect: {classes.path_of(block)} is of {named}, not of {dialect}.")


def _flat(dialect: Dialect, config: Data) -> Data:
    """A config with the optimizer's name where the dialect looks for it."""
    if classes.path_of(config):
        check_class(dialect.name, config)
        return classes.keywords(config)
    if "name" in config or not dialect.has_name_key:
        return config
    key = next((key for key in NAME_KEYS if isinstance(config.get(key), str)), "name")
    return rename(config, {key: "name"}, "")


def refusal(dialect: str | None, data: Mapping[str, Any]) -> SpecError | None:
    """The error that `Spec` raises for `data` in this dialect, or None if it reads the data."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            Spec({**data, "dialect": dialect})
        except SpecError as error:
            return error
    return None


class _Reader:
    """Reads dialects for `Spec`. Its methods are described by the protocol `spec.Dialects`."""

    def read(self, name: Any, data: dict[str, Any], parse: Callable[[Any], Any]) -> Any:
        dialect = load(name)
        data = _flat(dialect, data)
        if lent := dialect.lend(dict(data)):
            return self.read(*lent, parse)
        native = dialect.read(data)
        try:
            fields = parse(native)
        except SettingError as error:
            raise SettingError(dialect.keyword_for(error.path, data), error.problem) from None
        stages = stages_in(fields)
        if replaced := next((stage.key for stage in stages if not is_original(stage)), None):
            raise SpecError(
                f"{replaced}: this program has registered its own, so a config of {dialect.title} "
                "cannot turn it on. Register yours under another name."
            )
        if "tensors" not in native and sees_whole_tensors(fields["rule"], fields["groups"], stages):
            fields["tensors"] = "as_stored"  # A stock optimizer takes each array for one tensor.
        return fields

    def hint(self, data: Mapping[str, Any]) -> str:
        fitting = [] if _has_a_specs_keys(data) else candidates(data)
        fitting = [name for name in fitting if refusal(name, data) is None]
        if sure := owner(data):
            if error := refusal(sure, data):
                return f" Read as a config of {DIALECTS[sure].title}, it fails too: {error}"
            others = [name for name in fitting if name != sure]
            also = f" Its keys also fit {', '.join(others)}." if others else ""
            return f"{also} If it is written for {DIALECTS[sure].title}, add dialect: {sure}."
        if fitting:
            return (
                f" If it is written for a library, add its dialect; {', '.join(fitting)} would fit."
            )
        if unread.title_of(data):
            return f" {unread.refusal(data, 'The cause is that ')}"
        if "name" not in data and any(isinstance(value, Mapping) for value in data.values()):
            return " Spec takes one optimizer; it is from_native that searches a whole config."
        return ""


READER = _Reader()
