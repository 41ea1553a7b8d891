"""laprop and cautious weight decay against HeavyBall's."""

import heavyball
import pytest

from support.dialects import distance
from support.stock import torch_run

# HeavyBall rounds the rate to float32, and its epsilon is a floor where ours is added.
OPTIONS = {"lr": 0.0625, "betas": (0.75, 0.875), "eps": 1e-14}


@pytest.mark.parametrize("cautious", [False, True])
@pytest.mark.parametrize("cls", ["AdamW", "LaProp"])
def test_rule_and_decay(cls, cautious, monkeypatch):
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)
    options = OPTIONS | {"cautious_weight_decay": cautious, "storage_dtype": "float64"}
    stock = torch_run(lambda params: getattr(heavyball, cls)(params, weight_decay=0.5, **options))
    spec = {"name": cls, **OPTIONS, "weight_decay": {"value": 0.5, "cautious": cautious}}
    assert distance(spec, stock) < 1e-12
