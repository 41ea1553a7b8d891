"""The built-in network and its loss on every backend, against the same worked in NumPy."""

import functools
import importlib

import numpy as np
import pytest

import optiframe
import support
from optiframe.transformer.batch import mapped, parts_of
from support import transformer as dt

pytestmark = pytest.mark.usefixtures("float64")

# Between them, the two cases take every branch of the network.
CASES = {
    "discrete": (dt.data(size=3), {"layers": 2}),
    "continuous": (
        dt.data(discrete=False, as_tuple=True),
        {
            "encoder_units": [5],
            "activation": "gelu",
            "embedding_activation": "tanh",
            "position_encoding": "global",
            "observation_scaler": ["min_max", "pixel"],
            "reward_scale": 0.3,
            "heads": 4,
        },
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


def make(backend, case, **options):
    data, own = CASES[case]
    options = dt.NO_DROPOUT | own | options
    model = dt.model(backend, None, lr=0.01, dtype="float64", **options)
    model.build(data, n_steps=21)
    return model


@functools.cache
def _compiled(backend, case):
    model = make(backend, case)
    return model, model.optimizer.state_dict(params=True)


def fresh(backend, case):
    """One model for many tests, since compiling is most of their time."""
    model, state = _compiled(backend, case)
    model.optimizer.load_state_dict(state)
    model.step = 0
    return model


def worked(model, case, weights, batch):
    """The predictions at the real steps, and their mean loss."""
    data, predictions, losses = CASES[case][0], [], []
    for row, real in enumerate(batch.masks):
        x, actions, returns, timesteps, _ = mapped(lambda a, r=row, m=real: a[r, m], batch)
        if case == "discrete":
            x = (x - data.observations.mean(0)) / data.observations.std(0)
            returns = returns / np.sqrt(np.mean(data.returns_to_go**2))
            logits = dt.reference(weights, model.config, x, actions, returns, timesteps)
            predictions += list(logits)
            losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(x)), actions])
        else:
            vector, (low, span) = (
                data.observations[0],
                (data.actions.min(0), np.ptp(data.actions, 0)),
            )
            x = np.c_[2 * (x[0] - vector.min(0)) / np.ptp(vector, 0) - 1, x[1].reshape(-1, 4) / 255]
            actions = 2 * (actions - low) / span - 1
            outputs = dt.reference(weights, model.config, x, actions, returns * 0.3, timesteps)
            predictions += list(low + (outputs + 1) / 2 * span)
            losses += list(np.square(outputs - actions).sum(1))
    return predictions, np.mean(losses)


@every_case
@pytest.mark.long
def test_predictions_and_loss_match_numpy_without_the_padding(framework, case):
    model, batch = fresh(framework, case), CASES[case][0].windows([0, 1, 4, 10, 16, 28], 4)
    assert not batch.masks.all()
    predictions, loss = worked(model, case, dt.scramble(model), batch)
    np.testing.assert_allclose(model.predict(batch)[batch.masks], predictions, rtol=0, atol=1e-12)
    assert model.update(batch) == pytest.approx(loss, abs=1e-12)


@functools.cache
def trained(backend, case):
    model = fresh(backend, case)
    losses = [model.update(CASES[case][0].sample(6, 4, seed)) for seed in range(20)]
    return losses, dt.weights(model)


@every_case
@pytest.mark.parametrize("other", ["keras", "jax"])
@pytest.mark.long
def test_backends_agree_over_twenty_updates(other, case):
    (losses, weights), (their_losses, theirs) = trained("torch", case), trained(other, case)
    np.testing.assert_allclose(their_losses, losses, rtol=0, atol=1e-8)
    assert theirs.keys() == weights.keys()
    start = dt.weights(fresh("torch", case))
    for name, value in weights.items():
        np.testing.assert_allclose(theirs[name], value, rtol=0, atol=1e-8, err_msg=name)
        # A key's bias shifts all of a query's scores alike, so it has no gradient.
        assert name.endswith("key.bias") or np.abs(value - start[name]).max() > 1e-3, name


@every_case
def test_future_tokens_change_no_prediction(framework, case):
    model, data = fresh(framework, case), CASES[case][0]
    dt.scramble(model)
    batch, other = data.windows([6, 7, 8, 9, 10, 28], 4), data.windows(range(22, 28), 4)
    before = model.predict(batch)
    for step in range(4):
        changed = mapped(np.copy, batch)
        changed.actions[:, step:] = other.actions[:, step:]  # A step's own action is future too.
        changed.returns_to_go[:, step + 1 :] += 1
        for part in parts_of(changed.observations):
            part[:, step + 1 :] //= 2
        after = model.predict(changed)
        np.testing.assert_array_equal(after[:, : step + 1], before[:, : step + 1])
        assert step == 3 or (after[:, step + 1 :] != before[:, step + 1 :]).all()


@every_case
def test_what_the_padding_holds_changes_nothing(framework, case):
    model, batch = fresh(framework, case), CASES[case][0].windows([0, 1, 2, 3, 11, 12], 4)
    dt.scramble(model)
    expected, real = model.predict(batch), batch.masks
    np.testing.assert_array_equal(model.predict(mapped(lambda x: x[:, 2:], batch)), expected[:, 2:])
    batch.returns_to_go[~real], batch.actions[~real], batch.timesteps[~real] = np.nan, 99, -5
    np.testing.assert_array_equal(model.predict(batch)[real], expected[real])

    # `predict` clears the padding, so the network is also shown garbage directly.
    _, scalers, learner = model._trainer.built
    inputs = scalers.inputs(CASES[case][0].windows([0, 1, 2, 3, 11, 12], 4), model.config)
    clean = learner.forward(inputs)
    for array in (*parts_of(inputs.observations), *inputs[1:4]):
        array[~real] = 1
    np.testing.assert_array_equal(learner.forward(inputs)[real], clean[real])


@pytest.mark.parametrize("kind", dt.NO_DROPOUT)
@pytest.mark.long
def test_each_dropout_acts_in_training_only(framework, kind):
    model, batch = make(framework, "discrete", **{kind: 0.5}), CASES["discrete"][0].sample(6, 4, 0)
    undropped, _ = worked(model, "discrete", dt.scramble(model), batch)
    network, inputs = model.network, model._trainer.built.scalers.inputs(batch, model.config)
    if framework == "torch":
        inputs = mapped(importlib.import_module("torch").from_numpy, inputs)

    def change(training):
        if framework == "keras":
            outputs = network(inputs._asdict(), training=training)
        else:
            network.train() if training else network.eval()
            outputs = network(inputs._asdict())
        return np.abs(support.to_numpy(outputs)[batch.masks] - undropped).max()

    assert change(training=False) < 1e-12 and change(training=True) > 1e-3


def test_dropout_keeps_the_mean_and_drops_its_share():
    import torch

    from optiframe_torch.networks.transformer_layers import Dropout

    with torch.random.fork_rng():
        torch.manual_seed(0)
        dropped = Dropout(0.1)(torch.ones(999, 1001))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    for lane in range(4):
        assert (dropped.flatten()[lane::4] == 0).double().mean() == pytest.approx(0.1, abs=3e-3)


def test_the_default_optimizer_is_the_gpt_recipe():
    """Against torch's own AdamW, clipping and a schedule written out."""
    import copy

    import torch

    data, model = dt.data(), dt.model("torch", None, lr=0.02, dtype="float64", **dt.NO_DROPOUT)
    model.build(data, n_steps=40)
    dt.scramble(model)
    network = copy.deepcopy(model.network)
    decayed = [layer.weight for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
    rest = [p for p in network.parameters() if not any(p is q for q in decayed)]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0}]
    stock, norms = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step in range(40):
        batch = data.sample(6, 4, step)
        model.update(batch)
        inputs = mapped(torch.from_numpy, model._trainer.built.scalers.inputs(batch, model.config))
        logits = network(inputs._asdict())[inputs.masks]
        stock.zero_grad()
        torch.nn.functional.cross_entropy(logits, inputs.actions[inputs.masks].long()).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0))
        rate = 0.01 * step if step < 2 else 0.002 + 0.009 * (1 + np.cos(np.pi * (step - 2) / 38))
        for group in stock.param_groups:
            group["lr"] = rate
        stock.step()
    assert max(norms) > 1
    for name, value in network.named_parameters():  # torch's clipping adds 1e-6 to the norm.
        np.testing.assert_allclose(dt.weights(model)[name], value.detach(), atol=1e-6, rtol=0)


def test_float64_on_jax_needs_x64():
    with support.precision(32), pytest.raises(ValueError, match="jax_enable_x64"):
        make("jax", "discrete")


def test_features_that_never_vary_and_zero_rewards_are_harmless():
    episode = {
        "observations": [[0.1, 1], [0.1, 2], [0.1, 4]],
        "actions": [[5.0, 0], [5, 1], [5, 2]],
    }
    data = optiframe.Episodes([episode | {"rewards": [0, 0, 0]}])
    model, batch = dt.built(data), data.windows([2], 3)
    assert np.isfinite(model.update(batch))
    before = model.predict(batch)
    batch.observations[..., 0] = 7
    np.testing.assert_array_equal(model.predict(batch), before)
    assert (before[..., 0] == 5).all()


def test_without_scalers_the_network_reads_raw_values():
    episodes = [e | {"actions": e["actions"] / 2} for e in dt.episodes(discrete=False)]
    data = optiframe.Episodes(episodes)
    options = {"observation_scaler": None, "action_scaler": None, "reward_scale": 1}
    model, batch = dt.built(data, dtype="float64", **options), data.windows([9], 4)
    expected = dt.reference(dt.scramble(model), model.config, *(x[0] for x in batch[:4]))
    np.testing.assert_allclose(model.predict(batch)[0], expected, rtol=0, atol=1e-12)
