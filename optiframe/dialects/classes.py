"""Blocks that name a class by its import path, as Hydra, LightningCLI and torchtune write them.

The path is only compared with the libraries' names. Nothing is imported.
"""

import re
from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import join, squash
from optiframe.dialects.questions import needs_partial
from optiframe.dialects.table import Data
from optiframe.errors import SpecError

_PATH_KEYS = ("_target_", "_component_", "class_path")
_NESTS = ("init_args", "dict_kwargs")
_KERAS = r"(tensorflow(\.keras)?|tf(\.keras)?|(tf_keras|keras_core|keras)(\.src)?)\.optimizers"
_OPTIMIZERS = {
    "torch": r"(torch\.optim\.((?!lr_scheduler|swa_utils)[a-z_]+\.)?)[A-Z]\w+",
    "keras2": rf"{_KERAS}\.legacy\.([a-z_]+\.)?\w+",
    "keras": rf"{_KERAS}\.((?!schedules)[a-z_]+\.)?\w+",
    "tfa": r"(tensorflow_addons|tfa)\.optimizers\.(?!\w*LearningRate)\w+",
    "optax": r"optax\.(contrib\.|_src\.alias\.)?(?!\w*(schedule$|schedules|decay|chain|clip))\w+",
    "d3rlpy": r"d3rlpy\.(models\.)?optimizers\.(optimizers\.)?(SGD|Adam|RMSprop|GPT)\w*Factory",
    "transformers": r"transformers\.(\w+\.)?((Seq2Seq)?TrainingArguments|AdamWeightDecay)",
}
_PARTS = re.compile(
    r"torch\.optim\.lr_scheduler\.\w+|transformers\.(\w+\.)?(get_\w*schedule\w*|WarmUp)"
    r"|torchtune\.[\w.]+\.get_cosine_schedule_with_warmup|optax\.(schedules\.)?\w+"
    rf"|{_KERAS}\.schedules\.(learning_rate_schedule\.)?\w+"
    r"|(tensorflow_addons|tfa)\.optimizers\.\w+|d3rlpy\.[\w.]+Factory"
)
"""Schedules and the like, which the dialects know by the last part of the path."""
_D3RLPY_SCHEDULERS = {"WarmupScheduler": "warmup", "CosineAnnealingLR": "cosine_annealing"}


def path_of(block: Any) -> str | None:
    if not isinstance(block, Mapping):
        return None
    return next((x for key in _PATH_KEYS if isinstance(x := block.get(key), str)), None)


def dialect_of(block: Any) -> str | None:
    """The library whose optimizer the block names."""
    path = path_of(block) or ""
    return next((name for name, known in _OPTIMIZERS.items() if re.fullmatch(known, path)), None)


def is_known(block: Any) -> bool:
    path = path_of(block) or ""
    is_short = "class_path" in block and "." not in path  # LightningCLI looks in torch for these.
    return bool(is_short or dialect_of(block) or _PARTS.fullmatch(path))


def is_scheduler(block: Any) -> bool:
    """Whether the block names a class or function that is called as torch's schedulers are."""
    return bool(re.search(r"lr_sched|LR$|Restarts$|Plateau$|get_\w*schedule", path_of(block) or ""))


def without_groups(block: Mapping[str, Any], where: str) -> tuple[Data, list[str]]:
    """The block without its param groups, and their paths. Only the program can resolve them."""
    data, paths = dict(block), []
    if isinstance(data.get("params"), (list, Mapping)) and data.pop("params"):
        paths.append(join(where, "params"))
    for nest in _NESTS:
        if isinstance(data.get(nest), Mapping):
            data[nest], inner = without_groups(data[nest], join(where, nest))
            paths += inner
    return data, paths


def unknown(block: Any, where: str) -> SpecError:
    return SpecError(
        f"{where or 'the config'}: {path_of(block)} is not a class of torch, Keras, Addons, optax, "
        "d3rlpy or transformers that can be read, so its arithmetic is not known."
    )


def keywords(block: Mapping[str, Any], where: str = "") -> Data:
    """The block as a dialect has it: the class's `name` beside its keywords."""
    if not is_known(block):
        raise unknown(block, where)
    if block.get("_args_"):
        raise SpecError(f"{join(where, '_args_')}: write positional arguments as keywords.")
    if groups := without_groups(block, where)[1]:
        raise needs_partial(groups)
    data = {k: x for k, x in block.items() if not re.fullmatch(r"_\w+_|class_path", str(k))}
    for nest in _NESTS:
        inner = data.pop(nest, None)
        data |= inner if isinstance(inner, Mapping) else {}
    path = str(path_of(block))
    name = path.rpartition(".")[2]
    data.pop("params", None)
    if dialect_of(block) != "tfa":  # Only in Addons' wrappers is `optimizer` a setting.
        data.pop("optimizer", None)
    data.pop("verbose", None)
    data = {key: _inner(value, join(where, key)) for key, value in data.items()}
    if path.startswith("d3rlpy."):
        name = name.removesuffix("Factory")
        return data | {"name": _D3RLPY_SCHEDULERS.get(name, squash(name))}
    return data if name.endswith("Arguments") else data | {"name": name}


def _inner(value: Any, where: str) -> Any:
    if isinstance(value, list):
        return [_inner(item, f"{where}[{i}]") for i, item in enumerate(value)]
    return keywords(value, where) if path_of(value) else value
