"""What a step does for the sake of a GPU's compiler and solver. Any device can run it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optiframe
from optiframe_jax import ops
from support import make, run, to_numpy
from support.problem import draw
from support.scanning import stepper

pytestmark = pytest.mark.filterwarnings("error:Explicitly requested dtype")
SOAP = {"name": "soap", "eps": 1e-2, "lr": 0.02}


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(ops, "_on_gpu", lambda: True)


def train(params, grads):
    tx = optiframe.to_optax(SOAP)
    return jax.lax.scan(stepper(tx), (params, tx.init(params)), grads)[0][0]


@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_close_eigenvalues_keep_their_own_vectors(transform):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    x = np.float32(basis * [*1 + 1e-5 * np.arange(15), 5] @ basis.T)
    x = (x + x.T) / 2
    values, vectors = transform(ops.JaxOps().eigh)(jnp.asarray(x))
    assert values.dtype == vectors.dtype == jnp.ones(()).dtype == jnp.float32
    overlaps = np.linalg.eigh(np.float64(x))[1].T @ to_numpy(vectors)
    np.testing.assert_allclose(np.abs(overlaps), np.eye(16), atol=1e-6)


@pytest.mark.usefixtures("on_gpu")
def test_the_slope_is_that_of_jaxs_own_solver():
    def slopes(eigh):
        return jax.jit(jax.jacobian(lambda x: (eigh(x)[0], eigh(x)[1] ** 2)))(x)

    x = jnp.float32([[1, 2, 0], [2, 5, 1], [0, 1, -3]])
    with ops.full_products():
        for found, expected in zip(slopes(ops.JaxOps().eigh), slopes(jnp.linalg.eigh), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [jax.vmap, lambda f: jax.vmap(jax.grad(lambda *x: f(*x)["kernel"].sum(), 1))],
    ids=["vmap", "grad"],
)
def test_the_float64_solver_is_transformed_without_x64_mode(transform, monkeypatch):
    rng = np.random.default_rng(0)
    trees = [{"kernel": np.float32(rng.normal(size=x))} for x in [(2, 3, 3), (2, 3, 3, 3)]]
    results = []
    for is_gpu in (False, True):
        monkeypatch.setattr(ops, "_on_gpu", lambda is_gpu=is_gpu: is_gpu)
        lowered = jax.jit(transform(lambda *x: train(*x))).lower(*trees)
        assert ("3x3xf64" in lowered.as_text()) == is_gpu
        results.append(lowered.compile()(*trees)["kernel"])
    np.testing.assert_allclose(*results, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_average_is_of_the_weights_as_they_are_stored(dtype):
    spec = {"name": "sgd", "lr": 0.01, "precision": {"weights": "nearest"}}
    start, grads = draw(3)
    optimizer = make("jax", spec | {"moving_average": {"decay": 0}}, start, dtype)
    for name, weight in run(optimizer, grads).items():
        np.testing.assert_array_equal(to_numpy(optimizer.average)[name], weight)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_stored_weight_is_what_a_cast_gives(dtype):
    x = jnp.float32(
        [0, 1 + 2**-8, 1 + 2**-11, -0.3, 3e-8, 1e-6, 65519, 65520, 3.4e38, np.inf, np.nan]
    )
    stored = jax.jit(lambda x: ops.JaxOps().as_stored(x, jnp.zeros((), dtype), dtype))(x)
    np.testing.assert_array_equal(to_numpy(stored), to_numpy(x.astype(dtype)))
