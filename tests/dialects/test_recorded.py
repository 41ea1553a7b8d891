"""The recorded trajectories, each from its library's own keywords, on every backend.

Keras and JAX compile each case anew, so they are among the long tests, and run the cases that
between them use every option. OPTIFRAME_TEST_EXHAUSTIVE=1 runs them all.
"""

import pytest

import optiframe
from support import BACKENDS, EXHAUSTIVE, make, recorded, recording, to_numpy

pytestmark = pytest.mark.usefixtures("float64")


def features(data, path):
    """Each choice in a spec, and whether each number is 0."""
    for key, value in data.items():
        if isinstance(value, dict):
            yield from features(value, f"{key}/{value.get('schedule')}")
        else:
            yield path, key, value if isinstance(value, str) else bool(value)


def runs():
    covered = set()
    for case in reversed(recorded.CASES):  # Each library's richest cases come last.
        spec = optiframe.Spec(recorded.spec_of(case))
        new = set(features(spec.to_dict(), spec.name)) - covered
        covered |= new
        for backend in BACKENDS:
            compiles = backend not in ("numpy", "torch")
            if new or not compiles or EXHAUSTIVE:
                label, marks = f"{backend}-{recorded.label(case)}", [pytest.mark.long] * compiles
                yield pytest.param(case, backend, id=label, marks=marks)


@pytest.mark.parametrize(("case", "backend"), list(runs()))
def test_the_trajectory_is_reproduced(case, backend):
    optimizer = make(backend, recorded.spec_of(case), recorded.START)
    for step, grad in enumerate(recorded.gradients(case), 1):
        optimizer.step(grad)
        if str(step) in case["checkpoints"]:
            recorded.check(case, step, to_numpy(optimizer.params))
            if "average" in case:
                recorded.check(case, step, to_numpy(optimizer.average), "average")


def test_what_a_dialect_reads_is_saved_as_a_plain_spec():
    for case in recorded.CASES:
        spec = optiframe.Spec(recorded.spec_of(case))
        assert optiframe.Spec(spec.to_dict()) == spec


@pytest.mark.long
@pytest.mark.parametrize("library", ["torch", "keras", "optax"])
def test_the_recording_script_gives_the_files(library):
    recording.assert_reproduces(library)
