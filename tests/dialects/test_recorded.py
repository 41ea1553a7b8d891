"""Every recorded trajectory, from its library's own keywords, on every backend."""

import pytest

import optiframe
from support import make, recorded, to_numpy

pytestmark = pytest.mark.usefixtures("float64")
every_case = pytest.mark.parametrize("case", recorded.CASES, ids=recorded.label)


@every_case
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
