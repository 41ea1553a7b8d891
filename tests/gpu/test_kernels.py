"""The Triton kernels' numbers, and what a step with them may cost."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import optiframe
from optiframe import to_torch
from optiframe.rules import RULES
from optiframe_torch.step.triton import jit, target, writer
from support import DEVICE, EXHAUSTIVE, falling_back, make, random_rules, run, to_numpy
from support.gpu import Recording
from support.problem import (
    FURTHER_STAGES,
    ONE_PASS_STAGES,
    WITHOUT_CALLS,
    draw,
    full_chain,
    relative_error,
)

pytestmark = pytest.mark.usefixtures("with_kernels")

SHAPES = {"w": (33, 70), "b": (7,), "s": ()}  # Two whole blocks and a ragged end.
START, GRADS = draw(10, SHAPES)
# At the others' rate, their steps would drown in a weight's rounding.
LONGER = {"adadelta": {"lr": 5}, "cocob": {"lr": 1}, "lars": {"lr": 5}, "prodigy": {"d0": 1}}
IN_FLOAT32 = WITHOUT_CALLS if EXHAUSTIVE else ["adamw", "lamb", "sgd", "adafactor", *LONGER]
PER_TENSOR = {"clip_norm": {"value": 2, "per_tensor": True}}


def paths(optimizer):
    return set(optimizer.paths().values())


def parameters(shapes, dtypes=(torch.float32,), seed=0):
    generator, params = torch.Generator().manual_seed(seed), []
    for number, shape in enumerate(shapes):
        value, grad = (
            torch.randn(shape, generator=generator).to(DEVICE, dtypes[number % len(dtypes)])
            for _ in range(2)
        )
        params.append(nn.Parameter(value))
        params[-1].grad = grad
    return params


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        *(pytest.param(full_chain(RULES[x]), "float64", id=x) for x in WITHOUT_CALLS),
        *(
            pytest.param({"name": x, "lr": 0.02} | LONGER.get(x, {}), "float32", id=x)
            for x in IN_FLOAT32
        ),
        (full_chain(RULES["lamb"]) | PER_TENSOR, "float32"),
        *(({"name": "adamw", "lr": 0.02} | x, "float32") for x in ONE_PASS_STAGES),
        ({"name": "adamw", "lr": 0.02} | FURTHER_STAGES, "float64"),
    ],
)
def test_each_rule_is_the_references(spec, dtype):
    optimizer, reference = make("torch", spec, START, dtype), make("numpy", spec, START)
    error = relative_error(run(optimizer, GRADS), run(reference, GRADS), START)
    assert error < (1e-12 if dtype == "float64" else 2e-5)
    assert optimizer.metrics == pytest.approx(reference.metrics, rel=1e-6)
    assert not falling_back(optimizer.native)


@pytest.mark.parametrize(
    ("spec", "stock"),
    [
        ({"name": "adamw"}, torch.optim.AdamW),
        ({"name": "nadam", "lr": 0.002}, torch.optim.NAdam),
        ({"name": "rmsprop", "lr": 0.01}, torch.optim.RMSprop),
    ],
)
def test_against_torchs_own_with_gradients_that_come_and_go(spec, stock):
    ours, theirs = (parameters(SHAPES.values(), [torch.float64]) for _ in range(2))
    optimizer, peer = to_torch(spec | {"clip_norm": {"value": 3, "eps": 1e-6}}, ours), stock(theirs)
    for step in range(6):
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad, b.grad = (None if step % 4 == number else x.detach().cos() for x in (a, b))
        nn.utils.clip_grad_norm_(theirs, 3)
        optimizer.step(), peer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_weight_is_the_float32_runs_rounded(either_path, dtype):
    spec = {"name": "adamw", "lr": 1e-3, "lookahead": {"period": 2}, "moving_average": True}
    narrow = parameters(SHAPES.values(), [dtype])
    wide, start = [nn.Parameter(x.detach().float()) for x in narrow], narrow[0].detach().clone()
    for a, b in zip(narrow, wide, strict=True):
        b.grad = a.grad.float()
    for params in (narrow, wide):
        optimizer = to_torch(spec, params)
        for _ in range(8):
            optimizer.step()
    torch.testing.assert_close(narrow, [x.to(dtype) for x in wide], rtol=0, atol=0)
    assert (narrow[0] != start).float().mean() > 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nearest_rounds_as_torch_does(dtype):
    (param,) = parameters([(2100,)], [dtype])
    expected = (param.detach().float() - 0.25 * param.grad.float()).to(dtype)
    to_torch({"name": "sgd", "lr": 0.25, "precision": {"weights": "nearest"}}, [param]).step()
    assert torch.equal(param, expected)


def test_tensors_that_are_not_aligned_and_their_neighbours():
    memory = torch.zeros(3000, device=DEVICE)
    params = [nn.Parameter(memory[1:2100]), nn.Parameter(memory[2101:2103])]
    for param in params:
        param.grad = torch.ones(len(param) + 3, device=DEVICE)[3:]
    (optimizer := to_torch({"name": "sgd", "lr": 1}, params)).step()
    expected = torch.zeros_like(memory)
    expected[1:2100] = expected[2101:2103] = -1
    assert torch.equal(memory, expected) and paths(optimizer) == {"one-pass"}


@pytest.mark.parametrize("name", ["lamb", "muon"])
@pytest.mark.filterwarnings("ignore:skipped an update")
def test_an_ensemble_that_accumulates_while_members_sit_out(either_path, name):
    spec = full_chain(RULES[name]) | PER_TENSOR | {"lookahead": {"period": 2}}
    start, grads = draw(7, {"w": (3, 5, 7), "b": (3, 7)})
    grads[2]["b"][1, 0], results = np.nan, []
    for backend in ("torch", "numpy"):
        optimizer = make(backend, spec, start, members=3)
        optimizer.hyperparams["lr"] = [0.01, 0.02, 0.03]
        for step, grad in enumerate(grads):
            optimizer.step(grad, active=[step % 3 != 0, True, step > 1])
        results.append((to_numpy(optimizer.params), optimizer.metrics))
    assert relative_error(results[0][0], results[1][0], start) < 1e-10
    assert list(results[0][1]["step"]) == list(results[1][1]["step"]) == [2, 2, 2]


@pytest.mark.parametrize(
    "spec",
    [
        full_chain(RULES["muon"]),
        {"name": "adam", "lr": lambda step: 0.01 / (1 + step), "clip_norm": 1},
        full_chain(RULES["adamw"]) | {"groups": [{"match": "b", "rule": "lamb"}]},
    ],
    ids=["beside matrices", "beside a function", "two rules"],
)
def test_mixed_steps(spec):
    optimizer = make("torch", spec, START)
    expected = run(make("numpy", spec, START), GRADS)
    assert relative_error(run(optimizer, GRADS), expected, START) < 1e-10
    assert not falling_back(optimizer.native)


@pytest.mark.parametrize(
    ("spec", "launches"),
    [
        ({"name": "adamw", "on_nonfinite": "ignore", "precision": {"weights": "nearest"}}, 2),
        ({"name": "adamw", "precision": {"weights": "nearest"}}, 3),
        ({"name": "adamw"}, 6),  # Remainders need the samples: two launches look, and one takes.
        (full_chain(RULES["adamw"]) | PER_TENSOR, 9),
        ({"name": "lamb"}, 7),
        ({"name": "prodigy"}, 10),
        ({"name": "adafactor"}, 10),
        ({"name": "sm3", **FURTHER_STAGES}, 16),
    ],
)
@pytest.mark.parametrize("blocks", [2, 5])
def test_a_step_is_its_launches_however_many_tensors_there_are(spec, launches, blocks):
    params = parameters([(3, 5), (4,), ()] * blocks, [torch.float32, torch.bfloat16])
    optimizer = to_torch(spec, [{"params": params[:5]}, {"params": params[5:], "lr": 0.1}])
    for _ in range(3):
        optimizer.step()
    with Recording.made() as recording:
        optimizer.step()
    assert (recording.launches, len(recording.calls)) == (launches, launches)


def test_new_gradients_and_settings_send_small_tables_and_compile_nothing():
    params = parameters([(40, 50), (30, 40)])
    optimizer = to_torch(full_chain(RULES["lamb"]), params)
    optimizer.step()
    compiled, old = jit.kernel.cache_info().misses, [param.grad for param in params]
    for param, grad in zip(params, old, strict=True):
        param.grad = grad.clone()
    optimizer.param_groups[0].update(lr=0.5, betas=(0.5, 0.6))
    with Recording.made() as recording:
        optimizer.step()
    assert recording.launches == 10 and 0 < recording.largest_result < 100
    assert jit.kernel.cache_info().misses == compiled


def test_the_order_of_blocks_does_not_matter(monkeypatch):
    def weights():
        optimizer = to_torch(
            {"name": "lamb", "clip_norm": 1}, params := parameters([(9000,), (5,)])
        )
        optimizer.step(), optimizer.step()
        return params

    def backwards(source):
        ids = "chunk = tl.program_id(0)", "chunk = (tl.num_programs(0) - 1 - tl.program_id(0))"
        turned.append(ids[0] in source)
        return kernel(source.replace(*ids))

    expected, kernel, turned = weights(), jit.kernel, []
    monkeypatch.setattr(jit, "kernel", backwards)
    torch.testing.assert_close(weights(), expected, rtol=0, atol=0)
    assert sum(turned) == 8


def test_the_kernels_take_the_references_sample():
    optimizer, reference = make("torch", "ranger", START), make("numpy", "ranger", START)
    run(optimizer, GRADS[:2]), run(reference, GRADS[:2])
    found, expected = (x.state_dict()["params"]["w"] for x in (optimizer, reference))
    np.testing.assert_allclose(found["weight_sample"], expected["weight_sample"], atol=1e-12)


def test_chunks_of_many_blocks(monkeypatch):
    monkeypatch.setattr(target, "ENOUGH_CHUNKS", 2)
    start, grads = draw(2, {"w": (7 * target.BLOCK + 5,), "b": (3,)})
    spec = {"name": "lamb", **PER_TENSOR}
    results = (run(make(backend, spec, start), grads) for backend in ("torch", "numpy"))
    assert relative_error(*results, start) < 1e-12


@pytest.mark.parametrize("seed", range(40 if EXHAUSTIVE or DEVICE == "cuda" else 3))
@pytest.mark.filterwarnings("ignore:the role or layout")
def test_a_rule_that_nobody_has_seen(seed):
    error, fallen = random_rules.error_on_torch(seed, shapes=random_rules.SHAPES[seed % 3 :: 3])
    assert error < 1e-12 and not fallen


@pytest.mark.parametrize("shape", [(150, 140), (3, 9000), (2, 70, 5, 3)])
@pytest.mark.parametrize("name", ["adafactor", "sm3"])
def test_reductions_that_are_split_among_chunks(name, shape):
    start, grads = draw(2, {"w": shape})
    results = (run(make(backend, name, start), grads) for backend in ("torch", "numpy"))
    assert relative_error(*results, start) < 1e-12


def test_a_tensor_rate_is_followed_without_being_read(either_path):
    (param,), rate = parameters([(3,)]), torch.tensor(1.0, device=DEVICE)
    optimizer, start = to_torch({"name": "sgd", "lr": rate}, [param]), param.detach().clone()
    optimizer.step()
    rate.fill_(0.5)
    with Recording.made():
        optimizer.step()
    torch.testing.assert_close(param, start - 1.5 * param.grad)
    assert optimizer.hyperparams["lr"] == 0.5


def test_autograd_notices_the_update():
    (param,) = parameters([(3,)])
    loss = param.square().sum()
    to_torch("adam", [param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_division_and_root_for_older_tritons_give_the_same_bits(monkeypatch):
    def stepped():
        param = torch.nn.Parameter(torch.zeros(300, device=DEVICE))
        param.grad = torch.logspace(-21, 3, 300, device=DEVICE)  # Some squares are subnormal.
        optimizer = to_torch({"name": "rmsprop", "eps": 1e-30}, [param])
        optimizer.step()
        assert paths(optimizer) == {"one-pass"}
        return param

    def kernel(source, real=jit.kernel):
        for name, operands in (("div", r"(\w+), (\w+)"), ("sqrt", r"(\w+)")):
            form = writer.THROUGH_FLOAT64[name].format(r"\1", r"\2")
            source = re.sub(rf"tl\.{name}_rn\({operands}\)", form, source)
        assert "_rn(" not in source
        return real(source)

    expected = stepped()
    monkeypatch.setattr(jit, "kernel", kernel)
    assert torch.equal(stepped(), expected)


ROOT = writer.FLOAT32_FORMS["sqrt"].partition("{")[0]


@pytest.fixture
def spoil(monkeypatch):
    def spoiled(right, wrong):
        def faulty(source):
            return kernel(source.replace(right, wrong))

        kernel = jit.kernel
        monkeypatch.setattr(jit, "kernel", faulty)

    monkeypatch.setattr("optiframe_torch.step.probe._passed", set())
    return spoiled


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        (ROOT, "tl.abs(", "disagrees with torch on the weights"),
        ("tl.exp(", "tl.abs(", "disagrees with torch"),
        (ROOT, "tl.no_such_function(", "failed"),
    ],
)
def test_a_faulty_kernel_is_reported_once_and_never_used(spoil, right, wrong, problem):
    spoil(right, wrong)
    expected = run(make("numpy", "adam", START), GRADS)
    with pytest.warns(optiframe.OptiframeWarning, match=problem) as caught:
        for _ in range(2):
            optimizer = make("torch", "adam", START, "float32")
            assert relative_error(run(optimizer, GRADS), expected, START) < 1e-4
    assert sum(x.category is optiframe.OptiframeWarning for x in caught) == 1
    assert all(x.startswith("multi-tensor: the GPU kernel") for x in paths(optimizer.native))


@pytest.mark.parametrize(
    "rate",
    [0, {"schedule": "cosine", "peak": 1, "steps": 10**6, "warmup_steps": 10**4, "unit": "tokens"}],
)
def test_a_fault_shows_in_a_run_that_starts_at_a_rate_of_0(spoil, rate):
    spoil(ROOT, "tl.abs(")
    with pytest.warns(optiframe.OptiframeWarning, match="disagrees with torch on the weights"):
        to_torch({"name": "adam", "lr": rate}, parameters([(3,)])).step()


def test_each_kernel_of_scalars_is_checked(spoil):
    rate = {"schedule": "cosine", "peak": 0.1, "steps": 10}
    to_torch({"name": "sgd", "lr": rate}, parameters([(3,)])).step()
    spoil("tl.cos(", "tl.no_such_function(")
    with pytest.warns(optiframe.OptiframeWarning, match="failed"):
        to_torch({"name": "sgd", "lr": rate | {"warmup_steps": 2}}, parameters([(3,)])).step()


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_compact_state_has_the_references_codes(state, name):
    shapes = {"ragged": (7, 1000), "narrow": (130, 32), "long": (2, 4099), "b": (7,)}
    (start, grads), spec = draw(2, shapes), {"name": name, "precision": {"state": state}}
    ours, reference = (make(backend, spec, start) for backend in ("torch", "numpy"))
    assert relative_error(run(ours, grads), run(reference, grads), start) < 1e-10
    assert not falling_back(ours.native)
    np.testing.assert_equal(
        *([x["slots"] for x in y.state_dict()["params"].values()] for y in (ours, reference))
    )
