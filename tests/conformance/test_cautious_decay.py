"""`weight_decay.cautious` on every path. tests/stages has its meaning with each rule."""

import numpy as np

from support import make, run
from support.problem import draw, relative_error


def test_only_weights_that_the_step_does_not_grow_decay(backend):
    spec = {"name": "sgdw", "lr": 0.5, "weight_decay": {"value": 0.5, "cautious": True}}
    start = {"w": [4, 4, -4, -4, 4, -4, np.inf, 1e-200]}
    result = run(make(backend, spec, start), [{"w": [2, -2, 2, -2, 0, 0, 2, -2e-200]}])
    np.testing.assert_allclose(result["w"], [2, 5, -5, -2, 3, -3, np.inf, 2e-200], rtol=1e-15)


def test_adamw_in_float32_where_torch_has_a_fused_kernel_without_it(backend):
    spec = {"name": "adamw", "lr": 0.1, "weight_decay": {"value": 1.0, "cautious": True}}
    start, grads = draw(3, {"w": (5, 7)})
    result = run(make(backend, spec, start, "float32"), grads)
    assert relative_error(result, run(make("numpy", spec, start), grads), start) < 1e-5
