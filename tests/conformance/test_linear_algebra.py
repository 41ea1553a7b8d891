"""The array interface's decompositions and reductions, through a user's rule, against NumPy."""

import numpy as np
import pytest

import optiframe
from optiframe.rules import RULES
from support import make, run, to_numpy
from support.problem import draw, relative_error

SHAPES = {"tall": (5, 3), "wide": (3, 5)}
TRIPLES = [(3.0, -3.5, 1.5), (1.875, -1.25, 0.375)]


class Algebra(optiframe.Rule, frozen=True):
    canonical = True
    decomposes = True

    def update(self, xp, p, g, s, k):
        rows, columns = g.shape
        u, values, vt = xp.svd(g)
        weights = xp.reshape(xp.tanh(values), (1, min(rows, columns)))
        # This matrix is not symmetric, so a solution of the transposed system would show.
        a = 30 * xp.eye(rows, g) + g @ xp.transpose(p)
        cube = xp.reshape(g, (rows, 1, columns))
        terms = [
            (u * weights) @ vt,
            u[:, :1] @ vt[:1],
            xp.solve(a, g),
            xp.reshape(xp.solve(a, g[:, 0]), (rows, 1)),
            xp.max(xp.eigh(g @ xp.transpose(g))[0]) / 30,
            xp.orthogonalize(g),
            xp.orthogonalize(g, TRIPLES, scale=k["lr"]),
            xp.mean(g) * xp.max(g),
            xp.mean(g, 0) * xp.max(g, -1),
            xp.mean(g, ()) * xp.max(g, ()),
            xp.reshape(xp.mean(cube, (1, 2)), (rows, 1)) * xp.max(cube, (0, 1))[0],
        ]
        return -k["lr"] * sum(terms), {}


def expected_change(p, g, lr):
    u, values, vt = np.linalg.svd(g, full_matrices=False)

    def iterated(triples):
        x = values / np.linalg.norm(values)
        for a, b, c in triples:
            x = a * x + b * x**3 + c * x**5
        return x

    inverse = np.linalg.inv(30 * np.eye(len(g)) + g @ p.T)
    spectrum = np.tanh(values) + (values == values.max())
    spectrum += iterated([(3.4445, -4.775, 2.0315)] * 5) + lr * iterated(TRIPLES)
    total = (u * spectrum) @ vt + inverse @ g + inverse @ g[:, :1] + values.max() ** 2 / 30
    total += g.mean() * g.max() + np.outer(g.max(1), g.mean(0)) + np.outer(g.mean(1), g.max(0))
    return -lr * (total + g * g)


def expected(start, grads, lr=0.1):
    for grad in grads:
        start = {name: p + expected_change(p, grad[name], lr) for name, p in start.items()}
    return start


@pytest.fixture
def spec():
    optiframe.register_rule("algebra")(Algebra)
    yield {"name": "algebra", "lr": 0.1, "parameters": [{"match": "kernel", "outputs": 0}]}
    del RULES["algebra"]


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_each_operation_equals_numpys_and_survives_a_skipped_update(backend, spec):
    start, grads = draw(2, SHAPES)
    broken = {"tall": np.full((5, 3), np.nan), "wide": np.full((3, 5), np.inf)}
    result = run(make(backend, spec, start), [grads[0], broken, grads[1]])
    assert relative_error(result, expected(start, grads), start) < 1e-12


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_each_member_gets_its_own_while_another_skips(backend, spec):
    start, grads = draw(2, {"w": (2, 5, 3)})
    grads[0]["w"][1] = np.nan
    result = run(make(backend, spec, start, members=2), grads)
    for member in range(2):
        first, ours, *steps = ({"w": x["w"][member]} for x in (start, result, *grads))
        assert relative_error(ours, expected(first, steps[member:]), first) < 1e-12


@pytest.mark.long
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("jit", "members"), [(False, None), (True, None), (True, 2)])
def test_inside_a_tensorflow_function(jit, members, spec):
    """XLA's own SVD would be off by 1e-8 here, and by 1e-4 on larger matrices."""
    import tensorflow as tf

    start, grads = draw(1, {"w": (2, 6, 4) if members else (6, 4)})
    optimizer = make("keras", spec, start, members=members)
    step = tf.function(optimizer.step, jit_compile=jit, autograph=False)
    step({"w": tf.constant(grads[0]["w"])})
    for at in range(members) if members else [...]:
        first, ours, grad = ({"w": x["w"][at]} for x in (start, to_numpy(optimizer.params), *grads))
        assert relative_error(ours, expected(first, [grad]), first) < 1e-12
