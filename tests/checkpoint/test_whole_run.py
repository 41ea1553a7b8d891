"""The portable file holds all that the run needs, and a load gives all of it back or nothing."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import nn

import optiframe
from optiframe import CheckpointError, OptiframeWarning, Optimizer, checkpoint

pytestmark = pytest.mark.filterwarnings("error::optiframe.OptiframeWarning")

X = np.random.default_rng(0).normal(2, 3, (6, 3)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def with_buffers(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 2))
    model.register_buffer("shift", torch.randn(2))
    model.register_buffer("seen", torch.tensor(2**60 + seed))
    model.register_buffer("mask", torch.rand(9) > 0.5)
    model.register_buffer("phases", torch.randn(2, dtype=torch.complex128))
    model.register_buffer("edges", torch.randn(2, 2).relu().to_sparse())
    model[0].register_buffer("cache", torch.randn(seed + 1), persistent=False)
    return model


def test_torchs_buffers_of_every_kind(path):
    model, other = with_buffers(0), with_buffers(1)
    Optimizer("adam", model).save(path, params=True)
    Optimizer("adam", other).load(path)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    plain = nn.Sequential(nn.Linear(3, 2))
    with pytest.raises(CheckpointError, match="no place for shift"):
        Optimizer("adam", plain).load(path)
    assert not torch.equal(plain[0].bias, model[0].bias)


def test_state_that_is_no_array_is_refused(path):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"calls": 3}

    with pytest.raises(CheckpointError, match="cannot save _extra_state"):
        Optimizer("adam", Counting(1, 1)).save(path, params=True)
    assert not path.exists()


def test_buffers_move_between_frameworks_and_a_constant_needs_no_counterpart(path):
    class Shifted(nnx.Module):
        def __init__(self):
            self.fc, self.shift = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros(2))

    model, other = with_buffers(0), Shifted()
    Optimizer("adam", model).save(path, params=True)
    with pytest.warns(OptiframeWarning, match="no place for seen"):
        Optimizer("adam", other).load(path)
    np.testing.assert_array_equal(other.shift[...], model.shift)
    np.testing.assert_array_equal(other.fc.bias[...], model[0].bias.detach())


def with_frozen_trunk():
    trunk = [keras.layers.Dense(3), keras.layers.BatchNormalization(epsilon=1e-5)]
    model = keras.Sequential([keras.Input((3,)), *trunk, keras.layers.Dense(3)])
    model(X, training=True)
    for layer in trunk:
        layer.trainable = False
    return model


def test_frozen_layers_go_from_keras_to_keras_and_through_torch(path):
    model, other, back = (with_frozen_trunk() for _ in range(3))
    optimizer = Optimizer("adam", model)
    optimizer.minimize(lambda model: keras.ops.mean(model(X) ** 2))
    optimizer.save(path, params=True)
    Optimizer("adam", other).load(path)
    np.testing.assert_equal(other.get_weights(), model.get_weights())

    port = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).eval()
    port[:2].requires_grad_(False)
    in_torch = Optimizer("adam", port)
    in_torch.load(path)
    in_torch.minimize(lambda port: port(torch.tensor(X)).square().mean())
    optimizer.minimize(lambda model: keras.ops.mean(model(X) ** 2))
    Optimizer("adam", back).load_state_dict(in_torch.state_dict(params=True))
    np.testing.assert_allclose(back(X), model(X), atol=1e-5)

    port.requires_grad_(True)
    in_torch.minimize(lambda port: port(torch.tensor(X)).square().mean())
    with pytest.raises(CheckpointError, match="rule adam, but is frozen here"):
        Optimizer("adam", back).load_state_dict(in_torch.state_dict(params=True))


def test_torchs_parameters_outside_the_optimizer(path):
    model, other = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)) for _ in range(2))
    checkpoint.save(path, optiframe.to_torch("adam", model[1].parameters()), model, params=True)
    checkpoint.load(path, optiframe.to_torch("adam", other[1].parameters()), other)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.warns(OptiframeWarning, match="no place for the frozen 0.weight"):
        Optimizer("adam", nn.Linear(3, 2)).load(path)


def test_kerass_other_weights_and_its_dropout(path):
    def make(data):
        scaler = keras.layers.Normalization()
        scaler.adapt(data)
        return keras.Sequential(
            [keras.Input((3,)), scaler, keras.layers.Dense(9), keras.layers.Dropout(0.5)]
        )

    model, other = make(X), make(X[:2])
    model(X, training=True)
    Optimizer("adam", model).save(path, params=True)
    Optimizer("adam", other).load(path)
    np.testing.assert_array_equal(other(X, training=True), model(X, training=True))


def test_nnxs_other_variables_and_its_dropout(path):
    class Net(nnx.Module):
        def __init__(self, seed):
            rngs = nnx.Rngs(seed)
            self.fc, self.dropout = nnx.Linear(3, 9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.calls = nnx.Variable(jnp.array(0))

        def __call__(self, x):
            self.calls[...] += 1
            return self.dropout(self.fc(x)) + self.calls[...]

    model, other = Net(0), Net(1)
    model(X)
    Optimizer("adam", model).save(path, params=True)
    Optimizer("adam", other).load(path)
    np.testing.assert_array_equal(other(X), model(X))


def test_linens_other_collections_and_a_train_state(path):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            shift = self.variable("constants", "shift", jax.random.normal, self.make_rng(), (2,))
            return linen.Dense(2)(x) + shift.value

    def start(seed):
        variables = Net().init(jax.random.key(seed), X)
        return variables, TrainState.create(apply_fn=None, params=variables["params"], tx=tx)

    tx = optiframe.to_optax("adam")
    (variables, state), (fresh, other) = start(0), start(1)
    state = state.apply_gradients(grads=state.params)
    variables["params"] = state.params
    checkpoint.save(path, tx, variables, state=state, params=True)
    fresh, other = checkpoint.load(path, tx, fresh, state=other)
    np.testing.assert_equal(*jax.device_get([fresh, variables]))
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(x) for x in (other, state)]))


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.opt_state], ids=["whole", "opt_state"])
def test_an_nnx_optimizer_loads_in_place_with_its_model_or_not_at_all(path, part):
    def start(seed, tx):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(seed))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))
        return np.array(model.kernel[...])

    tx = optiframe.to_optax("adam")
    chain = optax.chain(tx, optax.scale_by_schedule(lambda n: 1 / (n + 1)))
    (model, optimizer), (other, resumed) = start(0, chain), start(1, chain)
    step(model, optimizer)
    checkpoint.save(path, tx, model, state=optimizer, params=True)
    checkpoint.load(path, tx, other, state=part(resumed))
    np.testing.assert_array_equal(step(other, resumed), step(model, optimizer))
    assert part(resumed) is not resumed or resumed.step[...] == 2

    other, alone = start(1, tx)
    with pytest.raises(CheckpointError, match="held 1/count in the saved run"):
        checkpoint.load(path, tx, other, state=part(alone))
    np.testing.assert_array_equal(other.kernel[...], start(1, tx)[0].kernel[...])


def sgd(lr=1.0):
    return optiframe.to_optax({"name": "sgd", "lr": lr, "momentum": 0.5})


AROUND = {
    "injected": lambda: optax.inject_hyperparams(sgd)(1.0),
    "scheduled": lambda: optax.chain(sgd(), optax.scale_by_schedule(lambda n: 0.5**n)),
    "noisy": lambda: optax.chain(optax.add_noise(1.0, 0.5, key=0), sgd()),
    "accumulated": lambda: optax.MultiSteps(sgd(), 2),
}


@pytest.mark.parametrize("name", AROUND)
def test_the_transformations_around_ours_go_on(path, name):
    outer, params = AROUND[name](), {"w": jnp.ones(2)}
    state = outer.init(params)
    if name == "injected":
        state.hyperparams["lr"] = jnp.float32(0.01)
    _, state = outer.update(params, state, params)
    checkpoint.save(path, sgd(), params, state=state)
    _, resumed = checkpoint.load(path, sgd(), params, state=outer.init(params))
    updates = [outer.update(params, x, params)[0]["w"] for x in (resumed, state)]
    np.testing.assert_array_equal(*updates)

    elsewhere = Optimizer(sgd().spec, {"w": np.ones(2)})
    with pytest.raises(CheckpointError, match="around optiframe's held"):
        elsewhere.load(path)
    elsewhere.save(path)
    with pytest.raises(CheckpointError, match="held nothing in the saved run"):
        checkpoint.load(path, sgd(), params, state=outer.init(params))


def test_an_injected_rate_gives_way_to_an_edited_spec(path):
    params = {"w": jnp.ones(2)}
    checkpoint.save(path, sgd(0.1), params, state=optax.inject_hyperparams(sgd)(0.1).init(params))
    outer = optax.inject_hyperparams(sgd)(0.001)
    with pytest.warns(OptiframeWarning, match="lr was 0.1 and is now 0.001"):
        _, state = checkpoint.load(path, sgd(0.001), params, state=outer.init(params))
    np.testing.assert_allclose(outer.update(params, state, params)[0]["w"], -0.001, 1e-6)


def test_what_is_only_a_record_keeps_no_run_from_moving(path):
    class Sowing(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return super().__call__(x)

    first, second = (Sowing(3, 2, rngs=nnx.Rngs(seed)) for seed in range(2))
    first(X)
    state = nnx.Optimizer(first, optax.chain(optax.zero_nans(), sgd()), wrt=nnx.Param)
    checkpoint.save(path, sgd(), first, state=state, params=True)
    checkpoint.load(path, sgd(), second, state=nnx.Optimizer(second, sgd(), wrt=nnx.Param))
    np.testing.assert_array_equal(second(X), first(X))


def test_adopting_needs_the_count_of_a_schedules_unit():
    model = nn.Linear(1, 1)
    stock = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    stock.step()
    line = {"schedule": "linear", "peak": 1.0, "steps": 4, "unit": "epochs"}
    optimizer = Optimizer({"name": "adam", "lr": line}, model)
    with pytest.raises(CheckpointError, match=r"advance\(epochs=\.\.\.\)"):
        optimizer.adopt(stock)
    optimizer.advance(epochs=3)
    optimizer.adopt(stock)
    optimizer.step()
    assert (optimizer.metrics["step"], optimizer.metrics["lr"]) == (2, 0.25)

    params, tx = {"w": jnp.ones(1)}, optiframe.to_optax(optimizer.spec)
    _, stock = optax.adam(1.0).update(params, optax.adam(1.0).init(params))
    with pytest.raises(CheckpointError, match="back at its start"):
        checkpoint.adopt(stock, tx, params, state=tx.init(params))
    _, state = checkpoint.adopt(stock, tx, params, state=tx.advance(tx.init(params), epochs=0))
    assert tx.metrics(state)["step"] == 1
