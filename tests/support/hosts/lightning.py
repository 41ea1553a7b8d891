# ruff: noqa: RUF012
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import optiframe
from optiframe_torch.hosts.lightning import SpecCallback
from support.hosts import AUTO_CHAIN, Outcome

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self, spec):
        super().__init__()
        torch.manual_seed(0)
        self.spec = spec
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1)
        )

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.net(batch[:, :4]), batch[:, 4:])

    def configure_optimizers(self):
        if self.spec is None:
            return torch.optim.AdamW(self.parameters(), lr=0.01)
        return optiframe.to_torch(self.spec, self)


class Validated(Model):
    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    test_step = validation_step


class ManualModel(Model):
    def __init__(self, spec):
        super().__init__(spec)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def loader():
    data = torch.randn(32, 5, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(data, batch_size=4)


class Automatic:
    STOCK = {"name": "adamw", "lr": 0.01}
    UPDATES = 8
    model = Model
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}

    def fit(self, spec, epochs, checkpoint=None):
        model = self.model(spec)
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            enable_checkpointing=False,
            **QUIET,
            **self.options,
        )
        trainer.fit(model, loader(), ckpt_path=checkpoint)
        return trainer, Outcome(list(model.parameters()), trainer.optimizers)

    def run(self, spec, folder=None):
        if folder:
            self.fit(spec, 1)[0].save_checkpoint(folder / "model.ckpt")
        return self.fit(spec, 2)[1]

    def resume(self, spec, folder):
        return self.fit(spec, 2, folder / "model.ckpt")[1]


class Manual(Automatic):
    UPDATES = 16
    model = ManualModel
    options = {}


class Adapted:
    """It resumes from a checkpoint that was kept for its score, and so shows the average."""

    UPDATES = 16

    def fit(self, folder, checkpoint=None):
        model = Validated(AUTO_CHAIN)
        saver = ModelCheckpoint(folder, "{epoch}", "val_loss", save_top_k=-1)
        callbacks = [saver, SpecCallback()]
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=callbacks, **QUIET)
        trainer.fit(model, loader(), loader(), ckpt_path=checkpoint)
        return Outcome(list(model.parameters()), trainer.optimizers)

    def run(self, spec, folder):
        return self.fit(folder)

    def resume(self, spec, folder):
        return self.fit(folder, folder / "epoch=0.ckpt")
