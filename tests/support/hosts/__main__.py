"""The new process: `python -m support.hosts FOLDER JOB...` resumes each job from its files."""

import sys
from pathlib import Path

import numpy as np

from support import hosts

for name in sys.argv[2:]:
    folder = Path(sys.argv[1], name)
    outcome = hosts.load(name).resume(hosts.FULL_CHAIN, folder)
    np.savez(folder / "resumed.npz", **hosts.summary(outcome))
