"""Compact state among torch's layouts, state dicts and sparse gradients."""

import copy
import io
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.profiler import ProfilerActivity, profile

import optiframe
from optiframe import to_torch
from optiframe_torch.step import kernels
from support import codes, devices, falling_back

OTHER_SPEC = "ignore:the run goes on under another spec"


def spec(state, name="adamw", **more):
    return {"name": name, "lr": 0.01, **more, "precision": {"state": state}}


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))


def train(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for param in params:
            values = torch.randn(param.shape, generator=torch.Generator().manual_seed(step + 1))
            param.grad = torch.empty_like(param).copy_(values**3)
        optimizer.step()
    return {name: x for name, x in optimizer.state[params[0]].items() if x.ndim}


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((8, 768), (8, 3)),
        ((8, 1000), (8, 4)),
        ((2, 4099), (2, 1)),
        ((8, 64, 3, 3), (8, 4)),
        ((3, 3, 8, 64), (3, 3, 8, 1)),
        ((2**16,), (256,)),
        ((128, 32), (128, 1)),
        ((512, 8), None),
        ((4, 512), None),
        ((8192,), None),
    ],
)
def test_blocks_suit_each_shape_and_the_kernel_equals_torchs_operations(shape, scales, monkeypatch):
    """SGD's momentum takes one product and one sum, so both ways round alike."""
    ours, plain = (to_torch(spec("8bit", "sgd", momentum=0.9), [parameter(*shape)]) for _ in "ab")
    found = train(ours, range(3))
    (path,) = ours.paths().values()
    assert path.startswith("2 passes" if shape == (2, 4099) else "one-pass")
    if scales:
        assert found["momentum_buffer_scales"].shape == scales and "momentum_buffer" not in found
    else:
        assert found["momentum_buffer"].dtype == torch.bfloat16
    monkeypatch.setattr(kernels, "cpu_module", lambda: None)
    torch.testing.assert_close(train(plain, range(3)), found, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adamw", "lamb", "muon"])
def test_channels_last_has_the_same_codes_and_stays_in_the_kernel(name):
    layers = [nn.Conv2d(64, 8, 3, bias=False).double() for _ in "ab"]
    layers[1].load_state_dict(layers[0].state_dict())
    layers[1].to(memory_format=torch.channels_last)
    usual, turned = (to_torch(spec("8bit", name), layer) for layer in layers)
    torch.testing.assert_close(train(turned, range(3)), train(usual, range(3)), rtol=0, atol=0)
    assert not falling_back(turned)


@pytest.mark.parametrize("name", ["lamb", "muon"])
def test_the_slices_of_a_fused_projection_stay_in_the_kernel(name, monkeypatch):
    layer = nn.MultiheadAttention(64, 2, bias=False).double()
    ours, plain = (to_torch(spec("8bit", name), x) for x in (layer, copy.deepcopy(layer)))
    found = train(ours, range(3))
    assert not falling_back(ours) and any(x.dtype == torch.int8 for x in found.values())
    monkeypatch.setattr(kernels, "cpu_module", lambda: None)
    torch.testing.assert_close(train(plain, range(3)), found, rtol=0, atol=0)


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_16_bit_weights_keep_their_remainders_beside_compact_slots(state):
    narrow = parameter(16, 512, dtype=torch.bfloat16)
    wide = nn.Parameter(narrow.detach().float())
    a, b = to_torch(spec(state, lr=1e-4), [narrow]), to_torch(spec(state, lr=1e-4), [wide])
    for _ in range(30):
        narrow.grad = torch.ones_like(narrow)
        wide.grad = narrow.grad.float()
        a.step(), b.step()
    assert torch.equal(narrow, wide.bfloat16()) and not falling_back(a)
    assert not torch.equal(narrow, parameter(16, 512, dtype=torch.bfloat16))


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
@pytest.mark.parametrize("options", [{}, {"name": "sgd", "momentum": 0.9, "dampening": 0.5}])
def test_a_state_dict_resumes_bit_for_bit(either_place, state, options):
    whole = to_torch(spec(state, **options), [weight := parameter(16, 512)])
    train(whole, range(3))
    torch.save(whole.state_dict(), file := io.BytesIO())
    resumed = to_torch(spec(state, **options), [other := nn.Parameter(weight.detach().clone())])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(train(resumed, [3, 4]), train(whole, [3, 4]), rtol=0, atol=0)
    assert torch.equal(other, weight)


@pytest.mark.filterwarnings(OTHER_SPEC)
@pytest.mark.parametrize("is_stock", [False, True])
def test_a_state_dict_goes_into_8_bits_and_out_again(is_stock):
    params = [parameter(16, 512)]
    source = torch.optim.AdamW(params, 0.01) if is_stock else to_torch(spec("float32"), params)
    exact = train(source, range(3))
    small, wide = (to_torch(spec(x), [parameter(16, 512)]) for x in ("8bit", "float32"))
    small.load_state_dict(saved := source.state_dict())
    assert saved["state"][0]["exp_avg"] is exact["exp_avg"]
    assert train(small, [])["exp_avg_codes"].dtype == torch.int8
    wide.load_state_dict(small.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        expected = codes.in_8_bits(exact[name].numpy(), 0.5, name == "exp_avg", 256)
        np.testing.assert_array_equal(train(wide, [])[name], expected)
    assert "exp_avg_codes" not in train(wide, []) and "exp_avg" not in train(small, [])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (spec("float32"), spec("8bit")),
        (spec("8bit"), spec("float32")),
        (
            spec("8bit", groups=[{"match": "kernel", "precision": {"state": "bfloat16"}}]),
            spec("8bit"),
        ),
        (
            spec("float32", groups=[{"match": "kernel", "precision": {"state": "8bit"}}]),
            spec("float32"),
        ),
    ],
)
def test_a_partial_load_of_another_precision_is_refused(old, new, tmp_path):
    model = nn.Linear(512, 16)
    source, target = (to_torch(each, model) for each in (old, new))
    train(source, [0])
    dcp.save(get_optimizer_state_dict(model, source), checkpoint_id=tmp_path)
    model.zero_grad()
    saved, partial = (
        get_optimizer_state_dict(model, target),
        dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    dcp.load(saved, checkpoint_id=tmp_path, planner=partial)
    with pytest.raises(optiframe.CheckpointError, match=r"another precision\.state"):
        set_optimizer_state_dict(model, target, saved)


def test_adopt_takes_a_stock_optimizers_moments():
    params = [parameter(16, 512)]
    exact = train(stock := torch.optim.AdamW(params, 0.01), range(3))["exp_avg"].numpy()
    (ours := optiframe.Optimizer(spec("8bit"), params)).adopt(stock)
    (saved,) = ours.state_dict()["params"].values()
    found = torch.from_numpy(saved["slots"]["exp_avg"]).view(torch.bfloat16).float()
    np.testing.assert_array_equal(found, codes.in_8_bits(exact, 0.5, True, 256))


def test_adopt_copies_one_parameter_at_a_time():
    params = [parameter(64, 1024) for _ in range(32)]
    train(stock := torch.optim.AdamW(params), [0])
    ours = optiframe.Optimizer(spec("8bit"), params)
    tracemalloc.start()  # It sees NumPy's memory, and not torch's.
    ours.adopt(stock)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.25 < peak / (32 * 64 * 1024) < 2


def test_a_resized_parameter_is_refused():
    optimizer = to_torch(spec("8bit"), [param := parameter(16, 512)])
    train(optimizer, [0])
    param.data, param.grad = torch.ones(17, 512), None
    del optimizer.state[param]
    with pytest.raises(ValueError, match="build a new optimizer"):
        train(optimizer, [0])


@pytest.mark.parametrize("is_whole_entry", [False, True])
def test_moments_that_a_host_assigns_are_encoded(either_place, is_whole_entry):
    optimizer = to_torch(spec("8bit", "sgd", momentum=0.5, lr=1.0), [param := parameter(16, 512)])
    train(optimizer, range(3))
    if is_whole_entry:
        optimizer.state[param] = {}
    optimizer.state[param]["momentum_buffer"] = torch.full_like(param, 4.0)
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(param.detach(), before - 2)


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_a_sparse_gradient_recodes_only_its_rows(state):
    tables = [
        nn.Embedding(200, 64, sparse=x, _weight=parameter(200, 64).data) for x in (True, False)
    ]
    optimizers = [to_torch(spec(state, "lazyadam"), table) for table in tables]
    for rows in ([1, 5, 5], [5, 9], [1, 199]):
        for table, optimizer in zip(tables, optimizers, strict=True):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
    sparse, dense = (x.state[table.weight] for x, table in zip(optimizers, tables, strict=True))
    torch.testing.assert_close(sparse, dense)
    torch.testing.assert_close(tables[0].weight, tables[1].weight)


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
def test_a_nan_that_is_ignored_stays_one(state):
    optimizer = to_torch(spec(state, on_nonfinite="ignore"), [param := parameter(16, 512)])
    param.grad = torch.ones_like(param)
    param.grad.view(torch.int32)[0, 0] = 0x7FFFFFFF  # A GPU's NaN, which any dither would overflow.
    optimizer.step()
    param.grad, param.data[0, 0] = torch.ones_like(param), 0.0
    optimizer.step()
    assert param[0, 0].isnan() and param.isnan().sum() == 1


def peak_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found:
        action()
    events = (x for x in found.profiler.kineto_results.events() if x.name() == "[memory]")
    return np.cumsum([0, *(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))]).max()


@pytest.mark.filterwarnings(OTHER_SPEC)
def test_no_float32_copy_of_the_state_is_made():
    def new(state):
        params = [parameter(64, 1024) for _ in range(32)]
        for param in params:
            param.grad = torch.ones_like(param)
        return to_torch(spec(state), params)

    count, (wide, small, loaded) = 32 * 64 * 1024, map(new, ("float32", "8bit", "8bit"))
    assert peak_bytes(wide.step) > 8 * count
    assert peak_bytes(small.step) < 2.5 * count
    assert peak_bytes(lambda: loaded.load_state_dict(wide.state_dict())) < 5 * count


@pytest.mark.long
def test_shards_equal_one_device_and_resume_on_it(tmp_path):
    assert len([*devices.launch("torch_compact", tmp_path).glob("done-*")]) == 3
