# ruff: noqa: RUF012
import tempfile

import peft
import torch
import transformers

import optiframe
import optiframe_torch
from optiframe_torch.hosts.transformers import attach
from support.hosts import AUTO_CHAIN, Outcome

_TOKENS = torch.randint(16, (32, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in _TOKENS]


def gpt2():
    transformers.set_seed(0)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=16, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def arguments(folder, **options):
    usual = {"max_steps": 8, "save_steps": 4, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return transformers.TrainingArguments(folder, **usual | quiet | options)


class Instance:
    # The bias of the keys has no gradient but rounding noise, which a smaller eps would blow up.
    STOCK = {
        "name": "adamw",
        "lr": 0.01,
        "eps": 1e-5,
        "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]},
    }
    UPDATES = 8

    def hook(self, spec, model):
        return {"optimizers": (optiframe.to_torch(spec, model), None)}

    def train(self, spec, folder, resume=False):
        model = gpt2()
        if spec is None:
            args = arguments(folder, learning_rate=0.01, weight_decay=0.1, adam_epsilon=1e-5)
        elif spec is self.STOCK:
            args = arguments(folder)
        else:
            args = arguments(folder, lr_scheduler_type="constant", max_grad_norm=0)
        hook = {} if spec is None else self.hook(spec, model)
        trainer = transformers.Trainer(model, args, train_dataset=DATA, **hook)
        trainer.train(f"{folder}/checkpoint-4" if resume else None)
        return Outcome(list(model.parameters()), [trainer.optimizer.optimizer])

    def run(self, spec, folder=None):
        with tempfile.TemporaryDirectory() as scratch:
            return self.train(spec, str(folder or scratch))

    def resume(self, spec, folder):
        return self.train(spec, str(folder), resume=True)


class Factory(Instance):
    def hook(self, spec, model):
        return {"optimizer_cls_and_kwargs": (lambda: optiframe_torch.Optimizer, {"spec": spec})}


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


class Adapted(Instance):
    """It resumes at the end of an epoch, which the checkpoint comes just before."""

    model_init = staticmethod(gpt2)

    def train(self, spec, folder, resume=False):
        options = {"train_dataset": DATA[:16], "model_init": self.model_init}
        trainer = attach(transformers.Trainer(args=arguments(folder), **options), AUTO_CHAIN)
        trainer.train(f"{folder}/checkpoint-4" if resume else None)
        return Outcome(list(trainer.model.parameters()), [optiframe.unwrap(trainer.optimizer)])


class AdaptedPeft(Adapted):
    model_init = staticmethod(with_lora)
