"""Opening a config file, a saved Keras model or a model card as plain data. No code is run."""

import ast
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from optiframe.base.fields import plain
from optiframe.errors import SpecError, not_installed
from optiframe.spec import files

READ = (
    "The formats that are read: a saved Keras model or optimizer; Hydra, LightningCLI and "
    "torchtune blocks that name a library's class; d3rlpy's params.json; a Tensorforce agent; "
    "transformers' TrainingArguments as JSON or YAML, and its Keras model cards."
)
MAX_BYTES = 64_000_000
"""A Keras model's JSON describes every layer, so it may be far larger than a spec."""
_CODE = (".py", ".ipynb", ".gin", ".sh", ".jsonnet", ".pkl", ".pickle", ".bin", ".pt", ".d3")


def load(source: str | os.PathLike[str]) -> Any:
    path = Path(source)
    path = path / "config.json" if path.is_dir() else path  # An unzipped Keras model.
    try:
        if path.suffix.lower() in _CODE:
            raise SpecError(f"a {path.suffix} file is code or a pickle, and is never run. {READ}")
        with open(path, "rb") as file:
            raw = _bounded(file)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from error
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None
    try:
        if raw.startswith(files.ZIP):
            return plain(without_layers(_from_archive(path)))
        if raw.startswith(files.HDF5):
            return plain(_from_hdf5(path))
        if path.suffix.lower() == ".md":
            return plain(_from_model_card(raw.decode(errors="replace")))
        if path.suffix.lower() == ".json" and (serialized := _serialized(raw)):
            return plain(without_layers(serialized))
    except (ValueError, OSError, RecursionError, zipfile.BadZipFile) as error:
        raise SpecError(f"{path}: {error}") from None
    try:
        return files.read(path)
    except SpecError as error:
        raise SpecError(f"{str(error).rstrip('.')}. {READ}") from None


def _serialized(raw: bytes) -> Any:
    """The JSON's data if it is a Keras object, which the limits on a spec would refuse."""
    try:
        data = files.parse(raw, ".json") if len(raw) <= MAX_BYTES else None
    except (ValueError, RecursionError):
        return None  # Reading it as any other file says what is wrong.
    return data if isinstance(data, dict) and "class_name" in data else None


def without_layers(data: Any) -> Any:
    """Of a Keras model's config, only the part that has the optimizer."""
    match data:
        case {"class_name": _, "compile_config": {"optimizer": optimizer}} if optimizer:
            return _compiled(optimizer)
        case (
            {"class_name": _, "compile_config": _}
            | {"class_name": _, "config": {"layers": _}}
            | {"class_name": _, "keras_version": _}
        ):
            raise _uncompiled()
    return data


def _compiled(optimizer: Any) -> dict[str, Any]:
    """`compile(optimizer="adam")` may be saved as that name."""
    named = {"module": "keras.optimizers", "class_name": optimizer, "config": {}}
    return {"optimizer": named if isinstance(optimizer, str) else optimizer}


def _uncompiled() -> SpecError:
    return SpecError(
        "this Keras model was saved without an optimizer; compile it, and save it whole."
    )


def _bounded(file: Any) -> bytes:
    start = file.read(len(files.HDF5))
    is_binary = start.startswith((files.ZIP, files.HDF5))
    return bytes(start if is_binary else start + file.read(MAX_BYTES))


def _from_archive(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            raise SpecError(f"this archive is no Keras model. {READ}")
        if archive.getinfo("config.json").file_size > MAX_BYTES:
            raise SpecError(f"its config.json is larger than {MAX_BYTES // 10**6} MB")
        return json.loads(archive.read("config.json"))


def _from_hdf5(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise not_installed("h5py", "h5") from None
    with h5py.File(path, "r") as file:
        training = json.loads(file.attrs.get("training_config", "{}"))
    if not (isinstance(training, dict) and training.get("optimizer_config")):
        raise _uncompiled()
    return _compiled(training["optimizer_config"])


def _from_model_card(text: str) -> Any:
    """transformers prints a Keras optimizer's config on one line, as Python literals."""
    if not (line := re.search(r"^\W*optimizer: (\{.{0,20000}\})\s*$", text, re.MULTILINE)):
        raise SpecError(f"this page has no line `optimizer: {{...}}`. {READ}")
    try:
        return ast.literal_eval(re.sub(r"np\.float\d+", "", line[1]))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise SpecError("its optimizer is not written in plain values") from None
