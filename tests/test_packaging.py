"""What is imported when, and what an installed copy holds."""

import ast
import os
import subprocess
import sys
import sysconfig

import pytest

from support import ROOT

FRAMEWORKS = {
    "torch": {"torch", "llvmlite"},
    "keras": {"keras", "tensorflow", "tf_keras"},
    "jax": {"jax", "optax", "flax"},
}
EVERY = set().union(*FRAMEWORKS.values())


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_the_core_loads_no_framework():
    code = (
        "import sys, numpy, optiframe; from optiframe import *; optiframe.backend.installed();"
        "Optimizer('gpt2', {'kernel': numpy.ones((2, 2))}); print(*sys.modules)"
    )
    assert EVERY.isdisjoint(python(code).split())


def test_no_core_module_imports_a_framework_or_a_backend():
    forbidden = EVERY | {f"optiframe_{name}" for name in FRAMEWORKS}
    for path in (ROOT / "optiframe").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            assert forbidden.isdisjoint(name.partition(".")[0] for name in names), path


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.long
def test_one_extra_works_without_the_others(name):
    calls = {
        "torch": "to_torch('adam', [])",
        "keras": "to_keras('adam')",
        "jax": "to_optax('adam')",
    }
    code = f"""
import sys
from importlib.machinery import PathFinder

class Blind(PathFinder):
    @classmethod
    def find_spec(cls, name, *args):
        hidden = {sorted(EVERY - FRAMEWORKS[name])}
        return None if name in hidden else super().find_spec(name, *args)

sys.meta_path[sys.meta_path.index(PathFinder)] = Blind
import optiframe
print(*optiframe.check_parity("sac", steps=3).differences)
for call in {[call for other, call in calls.items() if other != name]}:
    try:
        eval("optiframe." + call)
    except ImportError as error:
        print(error)
"""
    ran, *errors = python(code).splitlines()
    assert ran == name
    assert ["pip install '.[" in error for error in errors] == [True, True]


@pytest.mark.long
def test_a_wheel_runs_a_preset_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")],
        check=True,
    )
    # -S leaves out the editable install of the checkout.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    }
    command = [sys.executable, "-S", "-m", "optiframe", "parity", "ppo", "--backend", "torch"]
    assert "OK" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert (tmp_path / "site/optiframe/specs/schema.json").is_file()
