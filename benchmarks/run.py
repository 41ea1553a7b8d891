"""Runs the named benchmarks, or all but the long ones, each in its own process.

That keeps their thread pools from competing. `compact_loss` takes an hour, so it must be named.
"""

import subprocess
import sys
from pathlib import Path

ALL = [
    "torch_cpu",
    "torch_half",
    "compact_state",
    "compact_agreement",
    "keras_cpu",
    "jax_cpu",
    "jax_compact",
    "first_step",
    "passes",
    "costly_work",
    "owners",
    "jax_owners",
    "new_rules",
    "other_rules",
    "comparing",
    "ensemble",
    "decision_transformer",
    "fine_tuning",
]

if __name__ == "__main__":
    for name in sys.argv[1:] or ALL:
        print(f"\n## {name}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
