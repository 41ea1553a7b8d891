"""The one-pass kernel works on raw pointers. Whatever happens to the tensors, it must be right."""

import copy
import multiprocessing
import threading

import pytest
import torch
from torch import nn

from optiframe import to_torch
from optiframe.rules import RULES
from optiframe_torch.step.eager import fused
from optiframe_torch.step.llvm import target, threads
from support import falling_back
from support.problem import FULL_CHAIN, WITHOUT_CALLS, full_chain

SPEC = {"name": "adamw", **FULL_CHAIN, "lr": 0.01, "accumulate": 1}
SHAPES = [(4, 3, 5, 2), (301, 233), (7,), ()]  # Several chunks, with ragged ends.


def parameters():
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(s, dtype=torch.float64, generator=generator)) for s in SHAPES]


def trajectory(disturb=None, spec=SPEC):
    params = parameters()
    optimizer = to_torch(spec, params)
    for step in range(9):
        for param in params:
            param.grad = (param.detach() + step).sin()
        if disturb and step in (3, 6):
            disturb(optimizer, params)
        optimizer.step()
    with optimizer.averaged():
        averages = [param.detach().clone() for param in params]
    return [param.detach() for param in params] + averages


def swap_data(optimizer, params):
    params[1].data = params[1].data * 2


def transpose_in_place(optimizer, params):
    params[1].data = params[1].data.t().contiguous().t()
    params[1].grad = params[1].grad.t().contiguous().t()


def change_dtype(optimizer, params):
    nn.ParameterList(params).float().double()
    nn.ParameterList(params[2:]).float()


def channels_last(optimizer, params):
    nn.ParameterList(params[:1]).to(memory_format=torch.channels_last)


def strided_parameter(optimizer, params):
    params[2].data = params[2].data.repeat_interleave(2)[::2]


def strided_gradient(optimizer, params):
    params[1].grad = params[1].grad.t().contiguous().t()


def expanded_gradient(optimizer, params):
    params[1].grad = torch.ones((), dtype=torch.float64).expand(SHAPES[1])


def sparse_gradient(optimizer, params):
    params[1].grad = params[1].grad.to_sparse()


def vanished_gradient(optimizer, params):
    params[1].grad = None


def shared_memory(optimizer, params):
    params[1].share_memory_()
    optimizer.state[params[1]]["exp_avg"].share_memory_()


def replaced_slot(optimizer, params):
    optimizer.state[params[1]]["exp_avg"] = torch.ones(SHAPES[1][::-1]).t()


def swapped_slot_data(optimizer, params):
    optimizer.state[params[1]]["exp_avg_sq"].data = torch.ones_like(params[1])


def replaced_entry(optimizer, params):
    optimizer.state[params[1]] = {}


def loaded_state(optimizer, params):
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][1]["exp_avg"].zero_()
    optimizer.load_state_dict(state)


def replaced_parameter(optimizer, params):
    old, params[1] = params[1], nn.Parameter(params[1].detach().clone())
    params[1].grad, optimizer.state[params[1]] = old.grad, optimizer.state.pop(old)
    optimizer.param_groups[0]["params"][1] = params[1]


@pytest.mark.parametrize(
    "disturb",
    [
        swap_data,
        transpose_in_place,
        change_dtype,
        channels_last,
        strided_parameter,
        strided_gradient,
        expanded_gradient,
        sparse_gradient,
        vanished_gradient,
        shared_memory,
        replaced_slot,
        swapped_slot_data,
        replaced_entry,
        loaded_state,
        replaced_parameter,
    ],
)
@pytest.mark.parametrize("private_guards", [True, False])
def test_the_kernel_agrees_with_torch_operations(disturb, private_guards, request, monkeypatch):
    if not private_guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    result = trajectory(disturb)
    request.getfixturevalue("without_llvmlite")
    tolerance = 1e-6 if disturb is change_dtype else 1e-12
    torch.testing.assert_close(result, trajectory(disturb), atol=tolerance, rtol=0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["adamw", "lamb", "adafactor", "sm3"])
def test_results_do_not_depend_on_the_number_of_threads(two_threads, name):
    results = []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        results.append(trajectory(spec=SPEC | {"name": name}))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


def test_without_openmp_python_threads_share_the_chunks(two_threads, monkeypatch):
    expected = trajectory()
    monkeypatch.setattr(threads, "_parallel", lambda: None)
    threads._pool.cache_clear()
    torch.testing.assert_close(trajectory(), expected, atol=0, rtol=0)
    assert threads._pool.cache_info().currsize == 1


def test_two_python_threads(two_threads):
    shared = nn.Parameter(torch.zeros(100_000))
    shared.grad = torch.ones_like(shared)
    optimizer, results = to_torch({"name": "sgd", "lr": 1}, [shared]), []

    def work():
        results.append(trajectory())
        for _ in range(50):
            optimizer.step()

    workers = [threading.Thread(target=work) for _ in range(2)]
    for thread in workers:
        thread.start()
    for thread in workers:
        thread.join()
    torch.testing.assert_close(results, [trajectory()] * 2, atol=0, rtol=0)
    assert (shared.unique().tolist(), optimizer.metrics["step"]) == ([-100], 100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_steps_shared_weights(two_threads):
    param = nn.Parameter(torch.zeros(200_000).share_memory_())
    param.grad = torch.ones_like(param)
    optimizer = to_torch({"name": "sgd", "lr": 1}, [param])
    optimizer.step()
    worker = multiprocessing.get_context("fork").Process(target=optimizer.step, daemon=True)
    worker.start()
    worker.join(60)
    worker.kill()
    assert param.unique().tolist() == [-2]


def test_beside_tensorflow_and_jax(two_threads):
    import jax.numpy as jnp
    import tensorflow as tf

    def compile_elsewhere(optimizer, params):
        double = tf.function(lambda x: 2 * x, jit_compile=True)
        assert float(double(tf.constant(1.0))) == jnp.ones(2).sum() == 2

    torch.testing.assert_close(trajectory(compile_elsewhere), trajectory(), atol=0, rtol=0)


def test_autograd_notices_the_update():
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    loss = param.square().sum()
    to_torch("adam", [param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (torch.zeros(9), ValueError, "now has shape"),
        (torch.zeros(1).expand(3), ValueError, "expanded"),
        (torch.zeros(3, dtype=torch.complex64), TypeError, "real floating point"),
    ],
)
def test_data_that_cannot_be_updated_is_refused(value, error, message):
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    optimizer = to_torch("adam", [param])
    optimizer.step()
    param.data = value
    param.grad = torch.ones_like(value)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert optimizer.metrics["step"] == 1


def test_paths_say_what_runs_and_why(request):
    memory = torch.zeros(6)
    tensors = {
        "plain": torch.zeros(3),
        "half": torch.zeros(3, dtype=torch.bfloat16),
        "strided": torch.zeros(6)[::2],
        "left": memory[:4],
        "right": memory[2:],
        "empty": torch.zeros(0),
        "matrix": torch.zeros(2, 2),
        "fixed": torch.zeros(1),
    }
    params = {name: nn.Parameter(x) for name, x in tensors.items()}
    optimizer = to_torch({"name": "muon", "groups": [{"match": "fixed", "frozen": True}]}, params)
    for param in params.values():
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert list(optimizer.paths().values()) == [
        "one-pass",
        "one-pass",
        "multi-tensor: the parameter is strided or expanded",
        *["multi-tensor: it shares memory with another parameter"] * 2,
        "multi-tensor: no elements in memory",
        "3 passes: sum, element-wise, [orthogonalize], update",
        "frozen",
    ]
    request.getfixturevalue("without_llvmlite")
    assert optimizer.paths()["plain"] == "multi-tensor: llvmlite is not installed"


@pytest.mark.parametrize("name", WITHOUT_CALLS)
def test_rules_without_calls_take_the_kernels_and_allocate_nothing(name):
    params = parameters()
    optimizer = to_torch(full_chain(RULES[name]), params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step(), optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(8):
            optimizer.step()
    assert not falling_back(optimizer)
    assert max(event.cpu_memory_usage for event in profile.events()) == 0


def test_new_values_and_second_optimizers_compile_nothing():
    def retune(optimizer, params):
        optimizer.param_groups[0].update(lr=0.5, betas=(0.1, 0.0), eps=1.0, weight_decay=0.0)

    trajectory()
    compiled = target.kernel.cache_info().misses
    trajectory(retune, SPEC | {"clip_norm": 0.1, "lookahead": {"period": 2, "step_size": 1}})
    assert target.kernel.cache_info().misses == compiled
    trajectory(
        spec=SPEC | {"amsgrad": True, "eps_root": 0.5, "moving_average": {"overwrite_every": 5}}
    )
    assert target.kernel.cache_info().misses > compiled


@pytest.mark.parametrize(
    "spec",
    [{"name": "adamw"}, *(full_chain(RULES[n]) for n in ("nadam", "lamb", "muon", "adafactor"))],
)
def test_a_step_on_a_device_never_waits_for_it(spec):
    # Meta tensors hold no values, so reading one raises.
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in SHAPES]
    optimizer = to_torch(spec, params)
    for _ in range(4):
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
    assert optimizer.state[params[0]]["step"].is_meta
    assert set(optimizer.paths().values()) == {"multi-tensor: on meta"}


@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": {"mode": "l2"}}]
)
def test_a_spec_that_is_torchs_own_takes_its_fused_kernel(as_on_a_device, monkeypatch, options):
    calls, adam = [], getattr(fused, name := "adam" if options else "adamw")
    monkeypatch.setattr(fused, name, lambda *a, **k: calls.append(adam(*a, **k)))
    ours, theirs = (nn.Parameter(torch.ones(40)) for _ in range(2))
    optimizer = to_torch({"name": "adamw", **options}, [ours])
    stock = torch.optim.AdamW([theirs], fused=True)
    if options:
        stock = torch.optim.Adam(
            [theirs], weight_decay=0.01, amsgrad=True, maximize=True, fused=True
        )
    for value in (1.0, torch.nan, 0.01, -2.0):
        ours.grad = theirs.grad = torch.full((40,), value)
        optimizer.step()
        if value is not torch.nan:
            stock.step()
    assert (len(calls), optimizer.metrics["skipped"]) == (4, 1)
    torch.testing.assert_close(ours, theirs, atol=2e-7, rtol=0)
