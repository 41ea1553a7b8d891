"""`cautious`, `adaptive_clip` and laprop against timm's."""

import pytest
import torch

from support import timm_models
from support.dialects import distance
from support.stock import torch_run

timm = timm_models.load()
SHAPES = {"w": (5, 7), "b": (7,), "conv": (3, 2, 4, 5)}


@pytest.mark.parametrize(("name", "cls"), [("adamw", "AdamWLegacy"), ("lion", "Lion")])
def test_cautious(name, cls):
    options = {"lr": 0.05, "weight_decay": 0.2, "betas": (0.9, 0.99)}
    stock = torch_run(lambda params: getattr(timm.optim, cls)(params, caution=True, **options))
    assert distance({"name": name, "cautious": True, **options}, stock, shapes=SHAPES) < 1e-12


def test_adaptive_clip():
    def build(params):
        optimizer = torch.optim.SGD(params, 0.1)
        optimizer.register_step_pre_hook(lambda *_: timm.utils.adaptive_clip_grad(params, 0.5, 2))
        return optimizer

    clip = {"value": 0.5, "eps": 2, "bare_outputs": "first"}
    spec = {"name": "sgd", "lr": 0.1, "adaptive_clip": clip}
    assert distance(spec, torch_run(build), shapes=SHAPES) < 1e-12


def test_laprop_with_the_rate_in_its_momentum(monkeypatch):
    monkeypatch.setattr(timm.optim.laprop, "_init_scalar", lambda **_: torch.zeros((), dtype=float))

    def build(params):
        optimizer = timm.optim.LaProp(params, 0.05, betas=(0.8, 0.9), eps=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 10, 1))
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    rate = {"schedule": "constant", "peak": 0.05, "warmup_steps": 10}
    spec = {"name": "laprop", "lr": rate, "betas": (0.8, 0.9), "eps": 0.01, "lr_in_momentum": True}
    assert distance(spec, torch_run(build), shapes=SHAPES) < 1e-12


def test_laprop_has_timms_defaults():
    assert (
        distance("laprop", torch_run(timm.optim.LaProp), shapes=SHAPES) < 1e-6
    )  # Its c2 is float32.
