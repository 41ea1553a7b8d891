"""transformers' schedulers, read from the live objects and from their keywords."""

import numpy as np
import pytest
import torch
from transformers import TrainingArguments, optimization

from optiframe import Spec, from_native
from optiframe.dialects.libraries import transformers_schedules
from support.dialects import rates

WARM = {"num_warmup_steps": 7}
SPAN = WARM | {"num_training_steps": 50}
WSD = SPAN | {"num_decay_steps": 11, "min_lr_ratio": 0.1}
CALLS = [
    ("get_constant_schedule", {}),
    ("get_constant_schedule_with_warmup", WARM),
    ("get_linear_schedule_with_warmup", SPAN),
    ("get_cosine_schedule_with_warmup", SPAN),
    ("get_cosine_schedule_with_warmup", SPAN | {"num_cycles": 1.7}),
    ("get_cosine_with_hard_restarts_schedule_with_warmup", SPAN | {"num_cycles": 3}),
    ("get_polynomial_decay_schedule_with_warmup", SPAN | {"lr_end": 0.01, "power": 2}),
    ("get_inverse_sqrt_schedule", WARM),
    ("get_inverse_sqrt_schedule", WARM | {"timescale": 3}),
    ("get_inverse_sqrt_schedule", {"num_warmup_steps": 0}),
    ("get_cosine_with_min_lr_schedule_with_warmup", SPAN | {"min_lr": 0.1}),
    ("get_cosine_with_min_lr_schedule_with_warmup_lr_rate", SPAN | {"min_lr_rate": 0.1}),
    (
        "get_cosine_with_min_lr_schedule_with_warmup_lr_rate",
        SPAN | {"min_lr_rate": 0.1, "warmup_lr_rate": 0.3},
    ),
    ("get_wsd_schedule", WSD),
    ("get_wsd_schedule", WSD | {"warmup_type": "cosine", "decay_type": "1-sqrt"}),
    ("get_wsd_schedule", WSD | {"warmup_type": "1-sqrt", "decay_type": "linear"}),
    ("get_wsd_schedule", WSD | {"num_cycles": 1.25}),
    ("get_wsd_schedule", WARM | {"num_decay_steps": 9, "num_stable_steps": 5}),
]


@pytest.mark.parametrize(("name", "keywords"), CALLS)
def test_the_rates_are_transformers_also_past_the_end(name, keywords):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler, expected = getattr(optimization, name)(optimizer, **keywords), []
    for _ in range(70):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    saved = from_native(optimizer, scheduler).to_dict()
    config = {"dialect": "torch", "name": "SGD", "lr": 0.5}
    for spec in (saved, config | {"lr_scheduler": {"name": name, **keywords}}):
        np.testing.assert_allclose(rates(spec), expected, rtol=1e-12, atol=1e-15)


def test_every_row_is_tested():
    assert {name for name, _ in CALLS} == set(transformers_schedules.SCHEDULERS)


def test_a_warmup_ratio_is_rounded_as_the_trainer_rounds_it(tmp_path):
    lr = {"schedule": "linear", "peak": 1, "steps": 45, "warmup_ratio": 0.07}
    arguments = TrainingArguments(tmp_path, warmup_steps=0.07, use_cpu=True)
    assert Spec({"name": "sgd", "lr": lr}).lr.warmup_steps == arguments.get_warmup_steps(45) == 4
