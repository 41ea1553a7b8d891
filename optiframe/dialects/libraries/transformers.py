"""transformers: the Trainer's arguments, and AdamWeightDecay of its TensorFlow models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from optiframe.base.fields import read
from optiframe.dialects.libraries import keras2, transformers_arguments
from optiframe.dialects.libraries.keras_configs import KerasFamily, is_serialized
from optiframe.dialects.table import Data, Key, name_in, sparing, tell
from optiframe.errors import SpecError
from optiframe.spec import Spec

_EXCLUDE, _INCLUDE = "exclude_from_weight_decay", "include_in_weight_decay"
_UNSAID: Any = object()
_USUAL = ("LayerNorm", "layer_norm", "bias")
"""What `create_optimizer` excludes. It always gives the optimizer a schedule."""


def _exclude(given: Data, native: Data) -> None:
    if not native["weight_decay"] or "exclude" in native["weight_decay"]:
        return
    patterns = given[_EXCLUDE]
    if patterns is _UNSAID:
        patterns = _USUAL if isinstance(native["lr"], Mapping) else ()
        spared = f"{', '.join(_USUAL)}, as create_optimizer does" if patterns else "nothing"
        tell(
            f"{_EXCLUDE}: AdamWeightDecay does not save it. The spec spares {spared}. To say "
            "otherwise, add that key."
        )
    if excluded := "|".join(read(patterns or [], tuple[str, ...], _EXCLUDE)):
        included = "|".join(read(given[_INCLUDE] or [], tuple[str, ...], _INCLUDE))
        pattern = f"^(?!.*({included})).*({excluded})" if included else excluded
        native["weight_decay"] |= sparing([f"re:{pattern}"])


_KEYS = {"weight_decay_rate": Key(0.0, "weight_decay"), _EXCLUDE: Key(_UNSAID), _INCLUDE: Key(None)}
_ADAM = replace(keras2.ENTRIES["Adam"].plus(_KEYS, _exclude), rule="adamw", decay="decoupled")


class Transformers(KerasFamily):
    name = "transformers"
    title = "transformers"
    has_name_key = False
    entries: ClassVar = {"AdamWeightDecay": _ADAM}

    def owns(self, config: Mapping[str, Any]) -> bool:
        is_named = name_in(config) in self.entries and self.fits(config)
        return is_named or super().owns(config) or transformers_arguments.is_marked(config)

    def lend(self, config: Data) -> tuple[str, Data] | None:
        is_keras = "name" in config and not transformers_arguments.is_marked(config)
        if is_keras or is_serialized(config):
            return None
        return "torch", transformers_arguments.as_torch(config)

    def propose(self, spec: Spec, name: str) -> Data:
        raise SpecError("this dialect is only read. Give the Trainer the result of to_torch")
