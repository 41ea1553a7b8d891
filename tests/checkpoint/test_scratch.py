"""What a killed write leaves behind goes with the next one, and a write in progress stays."""

import signal
import subprocess
import sys

import numpy as np

from optiframe.base import atomic
from optiframe.checkpoint import file

KILLED = """
import resource, signal, sys
import numpy as np
from optiframe.checkpoint import file
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
file.write(sys.argv[1], "thing", {}, {"large": np.ones(2**20)})
"""


def test_a_later_save_removes_what_a_killed_one_left(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "step_1"])
    assert killed.returncode == -signal.SIGXFSZ and list(tmp_path.iterdir())
    file.write(tmp_path / "step_2", "thing", {}, {"small": np.ones(1)})
    assert [path.name for path in tmp_path.iterdir()] == ["step_2"]


def test_a_write_in_progress_is_left_alone(tmp_path):
    with atomic.replacing(tmp_path / "run") as slow:
        slow.write_text("slow")
        with atomic.replacing(tmp_path / "run") as quick:
            quick.write_text("quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]
