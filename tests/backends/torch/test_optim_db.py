"""torch's own table of optimizer configs, with our optimizer beside the stock one."""

import copy
import io
import warnings

import pytest
import torch
from torch.testing._internal import common_optimizers

import optiframe_torch
from optiframe import SpecError

INFOS = [x for x in common_optimizers.optim_db if not x.step_requires_closure]
HINTS = ("foreach", "fused", "capturable")
pytestmark = pytest.mark.filterwarnings("ignore::optiframe.errors.OptiframeWarning")


def label(info, config):
    return f"{info.optim_cls.__name__}: {config.desc}"


def configs():
    return [
        pytest.param(info.optim_cls, config.kwargs, id=label(info, config))
        for info in INFOS
        for config in info.optim_inputs_func(device="cpu")
    ]


def ours(cls, params, **kwargs):
    spec = {"dialect": "torch", "name": cls.__name__, **kwargs}
    return optiframe_torch.Optimizer(params, spec=spec)


def stock(cls, params, **kwargs):
    """On the CPU, torch refuses some of the hints that its configs have."""
    return cls(params, **copy.deepcopy({k: x for k, x in kwargs.items() if k not in HINTS}))


def weights(cls):
    torch.manual_seed(0)
    # torch's Adafactor takes its epsilon from the dtype, and a spec has float32's.
    dtype = torch.float32 if cls is torch.optim.Adafactor else torch.float64
    shapes = [(3, 4), (4, 4), (2, 5) if cls is torch.optim.Muon else (5,), (2, 2)]
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]


def train(cls, optimizer, params, steps):
    """The last parameter first has a gradient in step 4, and the first has none before step 1."""
    for step in steps:
        torch.manual_seed(step)
        for param, since in zip(params, (1, 0, 0, 4), strict=True):
            grad = torch.randn_like(param)
            grad = grad.to_sparse(1) if cls is torch.optim.SparseAdam else grad
            param.grad = grad if step >= since else None
        optimizer.step()
    return params


def assert_same(cls, actual, expected, kwargs):
    tolerance = 1e-12
    if cls in (torch.optim.NAdam, torch.optim.ASGD) or any(map(torch.is_tensor, flat(kwargs))):
        tolerance = 1e-6  # torch works out some scalars in float32.
    if cls is torch.optim.Adafactor:  # In float32.
        tolerance = 1e-6
    if cls is torch.optim.Muon:  # Both iterate in bfloat16, whose rounding grows over the steps.
        tolerance = float(kwargs.get("lr", 1e-3)) / 10
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def flat(kwargs):
    return [x for value in kwargs.values() for x in (value if type(value) is tuple else [value])]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("cls", "kwargs"), configs())
@pytest.mark.parametrize("layout", ["one group", "options in a group", "defaults in a group"])
def test_a_config_gives_torchs_numbers(cls, kwargs, layout):
    def run(build):
        params, given = weights(cls), {k: x for k, x in kwargs.items() if k not in HINTS}
        first, second = {"params": params[:2]}, {"params": params[2:]}
        if layout == "one group":
            optimizer = build(cls, params, **kwargs)
        elif layout == "options in a group":
            given.pop("initial_accumulator_value", None)  # torch ignores it there.
            optimizer = build(cls, [first | copy.deepcopy(given), second])
        else:
            defaults = {k: x for k, x in cls(weights(cls)).defaults.items() if k in given}
            defaults.pop("initial_accumulator_value", None)
            optimizer = build(cls, [first, second | defaults], **kwargs)
        return train(cls, optimizer, params, range(7))

    assert_same(cls, run(ours), run(stock), kwargs)


@pytest.mark.parametrize(("cls", "kwargs"), configs())
@pytest.mark.parametrize("named", [False, True])
def test_a_run_moves_between_torchs_optimizer_and_ours(cls, kwargs, named):
    def run(*builds):
        params, saved = weights(cls), None
        given = [(f"w{i}", p) for i, p in enumerate(params)] if named else params
        for build, steps in zip(builds, ([], [0], [1, 2], [3, 4], [5, 6]), strict=True):
            optimizer = build(cls, given, **kwargs)
            if saved:
                optimizer.load_state_dict(saved)
            train(cls, optimizer, params, steps)
            saved = through_a_file(optimizer.state_dict())
        return params

    expected = run(*[stock] * 5)
    assert_same(cls, run(stock, ours, stock, ours, stock), expected, kwargs)
    assert_same(cls, run(ours, stock, ours, stock, ours), expected, kwargs)


ACCEPTED = ("`fused`", "as a Tensor", "either both floats", "2D parameters", "dense parameter")
"""torch refuses these for the sake of its kernels. We run them, or refuse them in a step."""


def error_inputs():
    return [
        pytest.param(info.optim_cls, bad, id=label(info, bad.optimizer_error_input))
        for info in INFOS
        for bad in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        if not any(words in bad.error_regex for words in ACCEPTED)
    ]


@pytest.mark.parametrize(("cls", "bad"), error_inputs())
def test_what_torch_refuses_is_refused(cls, bad):
    given = bad.optimizer_error_input
    params = weights(cls) if given.params is None else given.params
    is_complex = "complex" in bad.error_regex
    kind = (ValueError, TypeError) if is_complex else bad.error_type
    with warnings.catch_warnings(), pytest.raises(kind, match="complex" if is_complex else None):
        warnings.simplefilter("error")
        optimizer = ours(cls, params, **given.kwargs)
        for param in params if is_complex else ():
            param.grad = torch.ones_like(param)
        if is_complex or bad.error_on is common_optimizers.OptimizerErrorEnum.STEP_ERROR:
            optimizer.step()


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.optim_cls.__name__)
def test_differentiable_is_refused_by_name(info):
    with pytest.raises(SpecError, match="differentiable"):
        ours(info.optim_cls, weights(info.optim_cls), differentiable=True)
