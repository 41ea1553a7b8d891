"""Stock optimizers round 16-bit weights to nearest, and so do the dialects."""

import warnings

import pytest
import torch

from optiframe import OptiframeWarning, Spec, SpecError, from_native, to_stock, to_torch
from optiframe.cli import main
from support import native

NEAREST = {"name": "sgd", "precision": {"weights": "nearest"}}


@pytest.mark.parametrize(
    "config",
    [
        {"dialect": "torch", "name": "Adam"},
        {"dialect": "keras", "name": "Adam"},
        {"dialect": "tfa", "name": "LAMB"},
        {"dialect": "optax", "name": "adam", "learning_rate": 0.1},
        {"dialect": "tensorforce", "type": "adam"},
        {"dialect": "d3rlpy", "type": "adam"},
    ],
    ids=lambda config: config["dialect"],
)
def test_a_dialect_reads_as_nearest_unless_it_says_otherwise(config):
    assert Spec(config).precision.weights == "nearest"
    assert (
        Spec(config | {"precision": {"weights": "compensated"}}).precision == Spec("sgd").precision
    )
    compact = Spec(config | {"precision": {"state": "8bit"}}).precision
    assert (compact.weights, compact.state) == ("nearest", "8bit")


def test_a_ported_optimizer_loses_the_steps_that_the_stock_one_loses():
    weights = [native("torch", [1.5, 2**-6], "bfloat16") for _ in range(2)]
    stock = torch.optim.SGD(weights[:1], lr=2**-10)
    for weight, optimizer in zip(
        weights, (stock, to_torch(from_native(stock), weights[1:])), strict=True
    ):
        weight.grad = torch.ones_like(weight)
        for _ in range(8):
            optimizer.step()
        assert weight.tolist() == [1.5, 2**-7]


def test_to_stock_refuses_to_lose_the_remainder(framework):
    library = "optax" if framework == "jax" else framework
    narrow, wide = ([native(framework, [1], dtype)] for dtype in ("bfloat16", "float32"))
    with pytest.raises(SpecError, match=r"precision\.weights: .* from bfloat16 weights"):
        to_stock("sgd", library, narrow)
    warnings.simplefilter("error", OptiframeWarning)
    assert type(to_stock(NEAREST, library, narrow)) is type(to_stock("sgd", library, wide))


def test_keras_variables_may_come_from_a_generator():
    kernel, bias = native("keras", [[1.0]], "float32"), native("keras", [1.0], "float32")
    spec = {"name": "adamw", "eps_mode": "raw", "weight_decay": {"value": 0.1, "exclude": "bias"}}
    optimizer = to_stock(spec, "keras", iter([kernel, bias]))
    optimizer.apply([kernel * 0, bias * 0], [kernel, bias])
    assert kernel.numpy() < bias.numpy() == 1


def test_the_command_line_shows_the_precision_and_notes_its_loss(capsys):
    assert main(["show", "sgd"]) == 0
    assert "weights: compensated" in capsys.readouterr().out
    assert main(["convert", "--to", "torch", "sgd"]) == 0
    assert "precision.weights: compensated here, but nearest" in capsys.readouterr().err
