"""`cautious` and `adaptive_clip` against timm's."""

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
