"""TorchRL's segment trees, which its prioritized sampler needs, for the installed torch.

The binary in TorchRL's wheel loads only with the torch that it was built for. The wheel also has
the sources, so they are compiled once, with g++, and kept in the environment.
"""

import importlib
import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
import torchrl

from optiframe.base import atomic


def load():
    try:
        return importlib.import_module("torchrl._torchrl")
    except ImportError:
        binary = Path(sys.prefix) / f"torchrl-{torchrl.__version__}-torch-{torch.__version__}.so"
    if not binary.exists():
        _compile(binary)
    spec = importlib.util.spec_from_file_location("_torchrl", binary)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(binary):
    from torch.utils import cpp_extension

    sources = sorted((Path(torchrl.__file__).parent / "csrc").glob("*.cpp"))
    includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    with atomic.replacing(binary) as scratch:
        # As one unit, so that torch's headers are read once.
        subprocess.run(
            [
                *("g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-o", scratch),
                *(f"-I{folder}" for folder in includes),
                *("-x", "c++", "-"),
                *(f"-L{folder}" for folder in cpp_extension.library_paths()),
                *("-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"),
            ],
            input="".join(f'#include "{source}"\n' for source in sources),
            text=True,
            check=True,
        )
