"""TF-Agents' PPO learns CartPole with Ranger, and plays with the averaged weights.

It needs TensorFlow 2.15, as in requirements/legacy.txt.
"""

import tensorflow as tf
from tf_agents.agents import PPOClipAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import BatchedPyEnvironment, TFPyEnvironment, suite_gym
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.utils import common

import optiframe

RANGER = {"name": "ranger", "lr": 3e-2, "moving_average": {"decay": 0.95}}
COPIES = 16


def cartpoles(seed: int) -> TFPyEnvironment:
    envs = [suite_gym.load("CartPole-v1") for _ in range(COPIES)]
    for number, env in enumerate(envs):
        env.seed(seed * COPIES + number)
    return TFPyEnvironment(BatchedPyEnvironment(envs, multithreading=False))


def main(seed: int = 0) -> tuple[float, float]:
    """The mean return of 16 episodes, before and after training. The most possible is 500."""
    tf.keras.utils.set_random_seed(seed)
    env = cartpoles(seed)
    layers = {"fc_layer_params": [64], "activation_fn": tf.tanh}
    optimizer = optiframe.to_keras(RANGER, legacy=True)
    agent = PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        optimizer,
        ActorDistributionNetwork(env.observation_spec(), env.action_spec(), **layers),
        ValueNetwork(env.observation_spec(), **layers),
        importance_ratio_clipping=0.2,
        discount_factor=0.98,
        lambda_value=0.8,
        use_gae=True,
        use_td_lambda_return=True,
        normalize_observations=False,
        normalize_rewards=False,
        num_epochs=1,  # Each further epoch would be traced anew.
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, COPIES, max_length=128)
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=COPIES * 64)
    collect, train = common.function(driver.run), common.function(agent.train)
    act = common.function(agent.collect_policy.action)

    def score(seed: int) -> float:
        games = cartpoles(seed)
        now, playing, total = games.reset(), tf.ones(COPIES, tf.bool), 0
        with optimizer.averaged():
            while tf.reduce_any(playing):
                now = games.step(act(now).action)
                total += int(tf.math.count_nonzero(playing))
                playing &= ~now.is_last()
        return total / COPIES

    before = score(seed + 1000)
    for number in range(1, 151):
        collect()
        experience = buffer.gather_all()
        for _ in range(20):
            train(experience)
        buffer.clear()
        if number % 10 == 0 and score(seed + 2000) > 450:
            break
    return before, score(seed + 1000)


if __name__ == "__main__":
    print("mean return: {:.0f} before, {:.0f} after".format(*main()))
