"""The rules that keep the source's parts apart, and what a type checker sees from outside."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from support import ROOT

FILES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, pattern in ((ROOT, "optiframe/**/*.py"), (ROOT / "backends", "**/*.py"))
    for path in base.glob(pattern)
}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}
THEIRS = {"_fields", "_optimizer", "_slots", "_slot_names", "_weights", "_name", "_buffers"}
"""Attributes of Python's, Keras's and torch's objects that one of ours happens to share."""
THEIRS |= {"_value", "_lookup_dependency"}


def imports(module):
    """Also those inside functions, and those for the type checker."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("optiframe"):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module


@pytest.mark.parametrize("depth", [2, 9], ids=["folders", "files"])
def test_imports_run_one_way(depth):
    graph = {}
    for module in FILES:
        here, *there = (".".join(name.split(".")[:depth]) for name in (module, *imports(module)))
        graph.setdefault(here, set()).update(set(there) - {here})
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


def test_no_file_uses_anothers_private_names():
    def defined(tree):
        for node in ast.walk(tree):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield getattr(node, "attr", None) or getattr(node, "id", "")

    def used(tree):
        for node in ast.walk(tree):
            if isinstance(node, (ast.Attribute, ast.alias)):
                yield node.attr if isinstance(node, ast.Attribute) else node.name

    names = {module: set(defined(tree)) for module, tree in TREES.items()}
    private = {name for found in names.values() for name in found if re.match("_[A-Za-z]", name)}
    foreign = {
        module: private.intersection(used(tree)) - names[module] for module, tree in TREES.items()
    }
    assert {module: found - THEIRS for module, found in foreign.items() if found - THEIRS} == {}


def test_the_core_names_no_backend():
    """Apart from `to_torch` and its like, a default, and what reads other libraries' objects."""
    exempt = (
        "optiframe.native",
        "optiframe.attribute",
        "optiframe.cli.convert",
        "optiframe.dialects",
        "optiframe.transformer.model",
        "optiframe_",
    )
    for module, tree in TREES.items():
        words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert module.startswith(exempt) or words.isdisjoint({"torch", "keras", "jax"}), module


def test_a_type_checker_knows_the_results_and_catches_a_misspelt_name(tmp_path):
    (tmp_path / "program.py").write_text(
        "import optiframe, optiframe_keras, optiframe_torch\n"
        "reveal_type(optiframe.to_torch('adam', []).paths())\n"
        "reveal_type(optiframe.to_keras('adam'))\n"
        "reveal_type(optiframe.to_keras('adam', legacy=True))\n"
        "reveal_type(optiframe.to_optax('adam').spec)\n"
        "optiframe.to_torhc, optiframe_torch.Optimiser, optiframe_keras.Legacy\n"
    )
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r'Revealed type is "(.*)"', output.replace("builtins.", "")) == [
        "dict[str, str]",
        "optiframe_keras.optimizer.Optimizer",
        "optiframe_keras.legacy.LegacyOptimizer",
        "optiframe.spec.spec.Spec",
    ]
    assert re.findall(r'has no attribute "(\w+)"', output) == ["to_torhc", "Optimiser", "Legacy"]
