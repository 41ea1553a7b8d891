"""The rules that keep the source's parts apart, and what a type checker sees from outside."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from support import ROOT, earlier_roles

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


def is_upgrade(module):
    return "upgrade" in module.split(".")


@pytest.mark.parametrize("depth", [2, 9], ids=["folders", "files"])
def test_imports_run_one_way(depth):
    """An upgrade sits among the files whose data it upgrades, so it counts only as a file."""
    graph = {}
    for module in FILES:
        names = [x for x in imports(module) if depth > 2 or not is_upgrade(x)]
        here, *there = (".".join(name.split(".")[:depth]) for name in (module, *names))
        graph.setdefault(here, set()).update(set(there) - {here})
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


LOADING = {
    "optiframe.approximators.model": {"__setstate__"},
    "optiframe.approximators.saving": {"restore"},
    "optiframe.backend.driver": {"__setstate__"},
    "optiframe.chain": {""},
    # A pinned run is saved in the layouts in which it will be loaded, so saving uses `as_in_file`.
    "optiframe.checkpoint.state": {"import_state", "write", "as_in_file"},
    "optiframe.optimizer": {"__setstate__"},
    "optiframe.reference": {"__setstate__"},
    "optiframe.spec.extending": {"_extended"},
    "optiframe.spec.spec": {"__init__", "__setstate__"},
    "optiframe_jax.pure": {"__new__"},
    "optiframe_keras.legacy": {"__setstate__", "_restore", "write", "_take_named_values"},
    "optiframe_keras.optimizer": {"_restore"},
    "optiframe_torch.optimizer": {"__setstate__", "prepare"},
    "optiframe_torch.state.state_dict.stock": {"_stamped_rule"},
}
"""The functions that may use an upgrade, beside those in the modules that do nothing but load."""
ONLY_LOADING = (
    "optiframe_jax.state.restoring",
    "optiframe_keras.state.loading",
    "optiframe_torch.state.state_dict.loading",
)


def users_of_upgrades(module):
    """The names of the innermost functions that use one."""
    names = {
        alias.asname or alias.name
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if is_upgrade(f"{node.module}.{alias.name}")
    }

    def users(node, function):
        if isinstance(node, ast.Name) and node.id in names:
            yield function
        for child in ast.iter_child_nodes(node):
            yield from users(child, node.name if isinstance(node, ast.FunctionDef) else function)

    return set(users(TREES[module], ""))


def test_only_loading_functions_use_the_upgrades():
    others = (x for x in FILES if not (is_upgrade(x) or x in ONLY_LOADING))
    assert {x: found for x in others if (found := users_of_upgrades(x))} == LOADING


@pytest.mark.filterwarnings("ignore:.*had other roles")
@pytest.mark.parametrize(
    "name", ["portable.safetensors", "torch.pt", "optax.msgpack", "keras3.keras"]
)
def test_a_run_goes_on_from_an_earlier_file_without_running_an_upgrade(name):
    case, files = earlier_roles.RUNS[name], set()
    with earlier_roles.precision(case):
        run = case.load(earlier_roles.FOLDER / name)
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            case.train(run, 2)
        finally:
            sys.setprofile(None)
    ran = {module for module, path in FILES.items() if str(path) in files}
    assert "optiframe.step.run" in ran
    assert not any(map(is_upgrade, ran))


def test_importing_the_keras_optimizer_changes_no_class_of_kerass():
    import keras

    import optiframe_keras

    assert optiframe_keras.Optimizer
    for cls in (keras.optimizers.LossScaleOptimizer, keras.optimizers.Optimizer):
        codes = (getattr(x, "__code__", None) for x in vars(cls).values())
        assert not any(code.co_filename in map(str, FILES.values()) for code in codes if code)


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
