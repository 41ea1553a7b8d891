# ruff: noqa: RUF012
import torch
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers import Trainer

import optiframe
from support.hosts import Outcome


class Dqn:
    STOCK = {"name": "adam", "lr": 0.01}
    UPDATES = 16
    checkpoint = Checkpoint

    def build(self, spec, frames, file=None):
        torch.manual_seed(0)
        env = GymEnv("CartPole-v1")
        env.set_seed(0)
        actor = QValueActor(MLP(4, 2, num_cells=[8]), spec=env.action_spec)
        loss = DQNLoss(actor, action_space=env.action_spec)
        SoftUpdate(loss, eps=0.9)
        collector = Collector(env, actor, frames_per_batch=16, total_frames=-1)
        batch = env.rollout(16, actor, break_when_any_done=False)
        trainer = Trainer(
            collector=collector,
            total_frames=frames,
            frame_skip=1,
            optim_steps_per_batch=4,
            loss_module=loss,
            optimizer=torch.optim.Adam(actor.parameters(), lr=0.01)
            if spec is None
            else optiframe.to_torch(spec, actor),
            progress_bar=False,
            save_trainer_file=file,
            checkpoint=self.checkpoint() if file and self.checkpoint else None,
        )
        # A checkpoint does not hold the environment's state, so every update gets the same data.
        trainer.register_op("process_optim_batch", lambda _: batch.clone())
        return trainer, Outcome(list(actor.parameters()), [trainer.optimizer])

    def run(self, spec, folder=None):
        if folder:
            self.build(spec, 32, folder / "trainer")[0].train()
        trainer, outcome = self.build(spec, 64)
        trainer.train()
        return outcome

    def resume(self, spec, folder):
        trainer, outcome = self.build(spec, 64)
        trainer.load_from_file(folder / "trainer")
        assert trainer.collected_frames == 32
        trainer.train()
        return outcome


class DqnInTheOlderFormat(Dqn):
    checkpoint = None
