# ruff: noqa: RUF012
import tensorflow as tf
from tf_agents.agents import DqnAgent, PPOClipAgent
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks import actor_distribution_network, q_network, value_network
from tf_agents.trajectories import trajectory
from tf_agents.utils import common

import optiframe
from support.hosts import Outcome


class Dqn:
    STOCK = {"name": "adam", "lr": 0.01, "eps": 1e-7, "eps_mode": "raw"}
    UPDATES = 16

    def agent(self, env, optimizer):
        network = q_network.QNetwork(env.observation_spec(), env.action_spec(), fc_layer_params=[8])
        agent = DqnAgent(env.time_step_spec(), env.action_spec(), network, optimizer)
        return agent, network.trainable_variables

    def shaped(self, steps):
        return tf.nest.map_structure(lambda x: tf.reshape(x, [-1, 2, *x.shape[1:]]), steps)

    def build(self, spec):
        tf.keras.utils.set_random_seed(0)
        cartpole = suite_gym.load("CartPole-v1")
        cartpole.seed(0)
        env = tf_py_environment.TFPyEnvironment(cartpole)
        stock = tf.keras.optimizers.legacy.Adam(0.01)
        optimizer = stock if spec is None else optiframe.to_keras(spec, legacy=True)
        agent, params = self.agent(env, optimizer)
        agent.initialize()
        now, steps = env.reset(), []
        for _ in range(16):
            action = agent.collect_policy.action(now)
            before, now = now, env.step(action.action)
            steps.append(trajectory.from_transition(before, action, now))
        batch = self.shaped(tf.nest.map_structure(lambda *x: tf.concat(x, 0), *steps))
        step = common.function(agent.train)

        def train():
            for _ in range(8):
                step(batch)
            return Outcome(params, [optimizer])

        return agent, train

    def run(self, spec, folder=None):
        agent, train = self.build(spec)
        train()
        if folder:
            common.Checkpointer(str(folder), agent=agent).save(agent.train_step_counter)
        return train()

    def resume(self, spec, folder):
        agent, train = self.build(spec)
        common.Checkpointer(str(folder), agent=agent)  # Restores the latest checkpoint.
        return train()


class Ppo(Dqn):
    def agent(self, env, optimizer):
        observation, action = env.observation_spec(), env.action_spec()
        actor = actor_distribution_network.ActorDistributionNetwork(
            observation, action, fc_layer_params=[8]
        )
        critic = value_network.ValueNetwork(observation, fc_layer_params=[8])
        agent = PPOClipAgent(
            env.time_step_spec(),
            action,
            optimizer,
            actor,
            critic,
            importance_ratio_clipping=0.2,
            num_epochs=1,
        )
        return agent, actor.trainable_variables + critic.trainable_variables

    def shaped(self, steps):
        return tf.nest.map_structure(lambda x: x[None], steps)
