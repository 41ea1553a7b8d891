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
    ending = path.suffix.lower()
    if ending in _CODE:
        raise SpecError(
            f"{path}: a {path.suffix} file is code or a pickle, and is never run. {READ}"
        )
    try:
        with open(path, "rb") as file:
            raw = file.read(len(files.HDF5))
            if not raw.startswith((files.ZIP, files.HDF5)):
                raw += file.read(MAX_BYTES)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from error
    try:
        if raw.startswith(files.ZIP):
            return plain(without_layers(_from_archive(path)))
        if raw.startswith(files.HDF5):
            return plain(_from_hdf5(path))
        return _from_model_card(raw) if ending == ".md" else _from_text(raw, ending)
    except (ValueError, OSError, RecursionError, zipfile.BadZipFile) as error:
        raise SpecError(f"{path}: {error}") from None


def _from_text(raw: bytes, ending: str) -> Any:
    """The data of a JSON, YAML or TOML file. Only a Keras object may exceed a spec's limits."""
    try:
        if ending != ".json" or len(raw) > MAX_BYTES:
            files.check_size(raw)
        data = files.parse(raw, ending)
        if not (ending == ".json" and isinstance(data, dict) and "class_name" in data):
            files.check_size(raw)
            return files.checked(data, raw)
    except SpecError as error:
        raise SpecError(f"{str(error).rstrip('.')}. {READ}") from None
    return files.checked(without_layers(data), raw)


def without_layers(data: Any) -> Any:
    """A Keras model's config reduced to its optimizer. Other data is returned as it is."""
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
    """A config that holds a model's optimizer. `compile("adam")` may have saved only the name."""
    named = {"module": "keras.optimizers", "class_name": optimizer, "config": {}}
    return {"optimizer": named if isinstance(optimizer, str) else optimizer}


def _uncompiled() -> SpecError:
    return SpecError(
        "this Keras model was saved without an optimizer; compile it, and save it whole."
    )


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


def _from_model_card(raw: bytes) -> Any:
    """transformers prints a Keras optimizer's config on one line, as Python literals."""
    text = raw.decode(errors="replace")
    if not (line := re.search(r"^\W*optimizer: (\{.{0,20000}\})\s*$", text, re.MULTILINE)):
        raise files.unreadable(f"this page has no line `optimizer: {{...}}`. {READ}", raw)
    try:
        data = ast.literal_eval(_NumpyScalars().visit(ast.parse(line[1], mode="eval")))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise files.unreadable("its optimizer is not written in plain values", raw) from None
    return files.checked(data, raw)


class _NumpyScalars(ast.NodeTransformer):
    """Reads `np.float32(0.9)`, as NumPy 2 prints a scalar, as the number inside."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_scalar = re.fullmatch(r"np\.float\d+", ast.unparse(node.func)) and len(node.args) == 1
        return node.args[0] if is_scalar else node
