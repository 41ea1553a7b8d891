"""How `make test-gpu` and `make bench-gpu` start."""

import os
import re
import subprocess
import sys

import pytest
import tomllib

from support import ROOT


def python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_wheels_cover_the_dependencies_that_jax_does_not_bring():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = (ROOT / "requirements" / "gpu.txt").read_text().lower().splitlines()
    assert {re.match(r"[\w-]+", x)[0] for x in needed} - {*listed} == {"numpy"}


@pytest.mark.long
def test_the_checkouts_backends_are_found_and_not_an_installed_copys(tmp_path):
    (stale := tmp_path / "site" / "optiframe-0.0.1.dist-info").mkdir(parents=True)
    (stale / "METADATA").write_text("Metadata-Version: 2.1\nName: optiframe\nVersion: 0.0.1\n")
    (stale / "entry_points.txt").write_text("[optiframe.backends]\nold = no_such_module\n")
    done = python(ROOT / "tests/cuda/prepare.py", tmp_path / "wheels", tmp_path / "made")
    assert done.returncode == 0, done.stderr
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "backends", tmp_path / "made", stale.parent]))
    done = python("-c", "import optiframe; print(*optiframe.backend.installed())", PYTHONPATH=paths)
    assert done.stdout.split() == ["torch", "keras", "jax"], done.stderr


@pytest.mark.long
@pytest.mark.parametrize("blind", ["torch", "JAX"])
def test_one_framework_that_sees_no_gpu_is_a_failure(blind):
    done = python(
        "-c",
        "import jax, runpy, torch\n"
        f"torch.cuda.is_available = lambda: {blind != 'torch'}\n"
        f"jax.default_backend = lambda: {'cpu' if blind == 'JAX' else 'gpu'!r}\n"
        f"runpy.run_path({str(ROOT / 'tests/cuda/require_gpu.py')!r}, run_name='__main__')",
    )
    assert done.returncode == 1
    assert re.findall(r"(\w+) does not see a GPU", done.stderr) == [blind]
