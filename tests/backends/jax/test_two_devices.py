"""JAX takes its number of devices at the start, so these checks run in a process of their own."""

import os
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.long
def test_samples_alarms_and_a_model_on_each_device():
    command = [sys.executable, "-m", "support.devices.jax_members"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
