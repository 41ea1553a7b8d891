"""Under JAX_PLATFORMS=cuda there is no CPU device, which JAX's own callbacks need."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import xla_bridge

import optiframe
from optiframe import OptiframeWarning, to_optax
from support import DEVICE

SGD, NAN = {"name": "sgd", "lr": 1, "max_skips": 3}, jnp.nan


@pytest.fixture(autouse=True)
def no_cpu_device(monkeypatch):
    def local_devices(process_index=None, backend=None, host_id=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return original(process_index, backend, host_id)

    original = xla_bridge.local_devices
    if DEVICE == "cpu":  # `make test-gpu` sets the variable.
        monkeypatch.setattr(xla_bridge, "local_devices", local_devices)
        monkeypatch.setattr(jax, "local_devices", local_devices)


def trainer(spec):
    tx = to_optax(spec)

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return lambda grads: jax.lax.scan(step, (jnp.zeros(()), tx.init(jnp.zeros(()))), grads)[0][0]


def test_jaxs_own_callback_fails():
    with pytest.raises(Exception, match="local CPU device"):
        jax.pure_callback(np.sin, jnp.ones(()), 1.0).block_until_ready()


def test_a_warning_stays_a_warning():
    rate = {"schedule": "constant", "peak": 1, "warmup_steps": 2, "unit": "epochs"}
    with pytest.warns(OptiframeWarning, match="counts epochs"):
        assert jax.jit(trainer(SGD | {"lr": rate}))(jnp.ones(7)) == 0


@pytest.mark.parametrize(
    ("settings", "message"), [({}, "skipped the last 3"), ({"on_nonfinite": "raise"}, "finite")]
)
def test_an_error_is_ours(settings, message):
    with pytest.raises(Exception, match=message):
        jax.jit(trainer(SGD | settings))(jnp.full(4, NAN)).block_until_ready()


def test_the_layers_go_unwatched_and_parity_is_checked_all_the_same():
    def loss(network, x):
        return network(x) ** 2

    networks = [nnx.Linear(4, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1)]
    with pytest.warns(OptiframeWarning, match="JAX_PLATFORMS"):
        optiframe.check_parity("sgd", networks=networks, loss=loss, batch=np.eye(4), steps=2)


def test_a_rate_may_be_plain_python():
    train = trainer(SGD | {"lr": lambda step: 1.0 if step < 2 else 0.25})
    assert jax.jit(train)(jnp.ones(4)) == -2.5
    grads = jnp.array([[1, 1, 1, 1], [NAN, 1, 1, 1]])
    assert jax.jit(jax.vmap(train))(grads).tolist() == [-2.5, -2.25]
