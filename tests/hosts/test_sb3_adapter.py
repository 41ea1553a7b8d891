"""`arguments`, against Stable-Baselines3's own settings and a loop written by hand."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TRPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor

import optiframe
from optiframe import SpecError
from optiframe_torch.hosts.sb3 import arguments
from support.hosts import FULL_CHAIN, flat

LINE = {"schedule": "linear", "peak": 0.01, "steps": "auto"}
OFF_POLICY = {"train_freq": 4, "learning_starts": 10, "batch_size": 8, "buffer_size": 100}
OPTIONS = {
    PPO: {"n_steps": 16, "batch_size": 8, "n_epochs": 2},
    A2C: {"n_steps": 6},
    DQN: OFF_POLICY | {"gradient_steps": -1},
    QRDQN: OFF_POLICY,
    SAC: OFF_POLICY | {"gradient_steps": 2},
    TD3: OFF_POLICY,
    TRPO: {"n_steps": 16, "batch_size": 8},
}


def build(algorithm, spec=None, **others):
    task = "Pendulum-v1" if algorithm in (SAC, TD3) else "CartPole-v1"
    keywords = OPTIONS[algorithm] | {"policy_kwargs": {"net_arch": [8]}} | others
    keywords = keywords if spec is None else arguments(spec, algorithm, **keywords)
    return algorithm("MlpPolicy", task, seed=0, device="cpu", **keywords)


def weights(model):
    return flat(model.policy.parameters())


def test_a_schedule_over_timesteps_and_a_clip_are_the_hosts_own():
    stock = build(PPO, learning_rate=lambda left: 0.01 * left, max_grad_norm=0.7).learn(64)
    spec = {"name": "adam", "eps": 1e-5, "lr": LINE | {"unit": "timesteps"}, "clip_norm": 0.7}
    np.testing.assert_allclose(weights(build(PPO, spec).learn(64)), weights(stock), atol=1e-6)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_updates_and_the_logs_are_those_of_a_loop_by_hand_on_the_same_gradients(algorithm):
    spec = FULL_CHAIN | {"lr": LINE, "clip_norm": None, "groups": [{"match": "*.0", "lr_scale": 3}]}
    model, grads = build(algorithm, spec), []
    twin = copy.deepcopy(model.policy.q_net if algorithm is DQN else model.policy)
    trained = model.policy.optimizer.param_groups[0]["params"]
    for param in trained:  # These see the gradients before the host could clip them.
        param.register_hook(lambda grad: grads.append(grad * 100) or grads[-1].clone())
    order = []
    for index, param in enumerate(trained):
        param.register_hook(lambda _, index=index: order.append(index))
    model.learn(48)

    updates, params = len(grads) // len(trained), list(twin.parameters())
    optimizer = optiframe.to_torch(spec | {"lr": LINE | {"steps": updates}}, twin)
    for number, (index, grad) in enumerate(zip(order, grads, strict=True), 1):
        params[index].grad = grad
        if number % len(params) == 0:
            optimizer.step()
    np.testing.assert_array_equal(flat(trained), flat(params))
    logs, metrics = model.logger.name_to_value, optimizer.metrics
    names = {"learning_rate": "lr", "grad_norm": "grad_norm", "skipped": "skipped"}
    assert {key: logs[f"train/{name}"] for name, key in names.items()} == {
        x: metrics[x] for x in names.values()
    }


@pytest.mark.parametrize("algorithm", [A2C, QRDQN, SAC, TD3])
def test_each_learn_ends_on_the_schedules_last_update(algorithm):
    model = build(algorithm, {"name": "adam", "lr": LINE})
    parts = [model.actor, model.critic] if algorithm in (SAC, TD3) else [model.policy]
    for run in (1, 2):
        model.learn(39)
        for metrics in (part.optimizer.metrics for part in parts):
            assert metrics["lr"] == pytest.approx(0.01 * run / metrics["step"])
    assert model.logger.name_to_value["train/learning_rate"] == metrics["lr"]


def test_a_pattern_may_select_the_critic_alone_but_must_select_something():
    spec = {"name": "adam", "groups": [{"match": "critic", "frozen": True}]}
    model = build(SAC, spec)
    before = [flat(x.parameters()) for x in (model.actor, model.critic)]
    model.learn(16)
    after = [flat(x.parameters()) for x in (model.actor, model.critic)]
    assert [*map(np.array_equal, before, after)] == [False, True]
    with pytest.raises(SpecError, match="Did you mean 'critic'"):
        build(SAC, {"name": "adam", "groups": [{"match": "critc", "frozen": True}]}).learn(16)


def test_a_rate_that_is_written_in_mid_run_stays():
    model = build(A2C, {"name": "sgd", "lr": 0.1})
    model.policy.optimizer.hyperparams["lr"] = 0.5
    assert model.learn(6).policy.optimizer.metrics["lr"] == 0.5


def test_evaluation_and_the_best_model_have_the_average_and_that_model_trains_on():
    model, seen = build(A2C, FULL_CHAIN), []

    class Seeing(gymnasium.Wrapper):
        def reset(self, **options):
            seen.append(weights(model))
            return super().reset(**options)

    env = Monitor(Seeing(gymnasium.make("CartPole-v1")))
    evaluation = EvalCallback(env, n_eval_episodes=1, eval_freq=25, best_model_save_path=".")
    model.learn(25, CallbackList([evaluation]))
    twin = build(A2C, FULL_CHAIN).learn(24)
    best = A2C.load("best_model", gymnasium.make("CartPole-v1"), device="cpu")
    with twin.policy.optimizer.averaged():
        np.testing.assert_array_equal(seen[0], weights(twin))
        np.testing.assert_array_equal(weights(best), weights(twin))
    np.testing.assert_array_equal(weights(best.learn(0)), weights(twin))


def test_a_model_loads_under_another_spec_and_its_policy_loads_alone():
    model = build(A2C, {"name": "adam", "lr": 0.01}).learn(12)
    model.save("model")
    lower = arguments({"name": "adam", "lr": 0.002}, A2C, policy_kwargs={"net_arch": [8]})
    with pytest.warns(optiframe.OptiframeWarning, match="lr was 0.01 and is now 0.002"):
        loaded = A2C.load("model", gymnasium.make("CartPole-v1"), custom_objects=lower)
    metrics = loaded.learn(6).policy.optimizer.metrics
    assert (metrics["step"], metrics["lr"]) == (3, 0.002)
    model.policy.save("policy")
    assert torch.equal(
        type(model.policy).load("policy").value_net.bias, model.policy.value_net.bias
    )
    assert type(pickle.loads(pickle.dumps(build(A2C, "adam")))) is type(model)


@pytest.mark.parametrize(
    "others",
    [
        {"learning_rate": 0.5},
        {"learning_rate": lambda left: 0.01},
        {"max_grad_norm": 0.5},
        {"policy_kwargs": {"optimizer_class": torch.optim.SGD}},
    ],
)
def test_a_setting_that_the_two_have_differently_is_an_error(others):
    with pytest.raises(SpecError, match="but the spec has"):
        arguments(FULL_CHAIN, PPO, **others)
    if "policy_kwargs" not in others:
        with pytest.raises(SpecError, match="but the spec has"):
            PPO("MlpPolicy", "CartPole-v1", **arguments(FULL_CHAIN, PPO) | others)


@pytest.mark.parametrize(
    ("algorithm", "others"),
    [(PPO, {"target_kl": 0.1}), (DQN, {"train_freq": (1, "episode")}), (TRPO, {})],
)
def test_a_number_of_updates_that_cannot_be_known_is_an_error(algorithm, others):
    with pytest.raises(SpecError, match=r"does not know how many updates.*unit timesteps"):
        build(algorithm, {"name": "adam", "lr": LINE}, **others).learn(16)


def test_the_buffers_of_the_trained_network_are_averaged():
    def normalised(space):
        extractor = FlattenExtractor(space)
        extractor.flatten = torch.nn.BatchNorm1d(4)
        return extractor

    spec = {"name": "adam", "moving_average": {"decay": 1, "buffers": True}}
    model = build(DQN, spec, policy_kwargs={"features_extractor_class": normalised})
    optimizer, name = model.policy.optimizer, "q_net.features_extractor.flatten.running_mean"
    assert [x for x in optimizer.average if x.endswith("running_mean")] == [name]
    assert model.learn(24).policy.get_buffer(name).any() and not optimizer.average[name].any()


def test_a_stock_model_goes_on_under_the_specs_settings_and_with_a_larger_batch():
    build(PPO, learning_rate=3e-4).learn(32).save("stock")
    wider = {"policy_kwargs": {"net_arch": [8]}, "n_steps": 32, "batch_size": 32}
    for lr, last in ((1e-3, 1e-3), (LINE, 0.01 / 4), (LINE | {"unit": "timesteps"}, 0)):
        keywords = arguments({"name": "adam", "lr": lr}, PPO, **wider)
        model = PPO.load("stock", gymnasium.make("CartPole-v1"), custom_objects=keywords)
        optimizer = model.learn(32, reset_num_timesteps=False).policy.optimizer
        assert (optimizer.metrics["step"], optimizer.hyperparams["eps"]) == (10, 1e-8)
        assert optimizer.metrics["lr"] == pytest.approx(last)
