"""A GPU multiplies float32 matrices in TF32 unless it is asked for all digits."""

import pytest

from support import make, run
from support.problem import draw, relative_error

START, GRADS = draw(6, {"w": (64, 64)})


@pytest.mark.parametrize(
    ("spec", "limit"), [({"name": "muon"}, 5e-5), ({"name": "soap", "eps": 1e-3}, 1e-3)]
)
def test_a_matrix_rule_keeps_float32s_digits(framework, spec, limit):
    spec = spec | {"lr": 0.02}
    found = run(make(framework, spec, START, "float32"), GRADS)
    error = relative_error(found, run(make("numpy", spec, START), GRADS), START)
    print(f"{framework}, {spec['name']}: {error:.1e}")
    assert error < limit
