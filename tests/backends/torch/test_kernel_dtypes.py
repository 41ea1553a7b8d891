"""The CPU kernel converts what it loads and stores as torch does, on old processors too."""

import platform
from types import SimpleNamespace

import pytest
import torch

from optiframe import to_torch
from optiframe.base.halves import half_of
from optiframe.compiler.graph import ARRAY
from optiframe.compiler.program import Program, Recording, record
from optiframe.plan.plan import REMAINDER
from optiframe_torch.ops import TorchOps
from optiframe_torch.step.llvm import codegen
from optiframe_torch.step.llvm.launch import Launch
from support.problem import FULL_CHAIN

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32, torch.float64]
OLDER = {"x86_64": {"sse2": ("x86-64", ""), "avx2": ("x86-64", "+avx2,+f16c")}}
PROCESSORS = {"host": codegen.host()} | {
    name: codegen.Processor(*older)
    for name, older in OLDER.get(platform.machine(), {}).items()
    if all(codegen.host().has(feature[1:]) for feature in older[1].split(",") if feature)
}


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    monkeypatch.setattr(codegen, "host", lambda: PROCESSORS[request.param])


def launched(nodes, params, grads, slots=None):
    """A launch that stores its last node in the slots, if there are any, or in the parameters."""
    program = Program(tuple(nodes), (((2 if slots else 0, len(nodes) - 1),),), ())
    arrays = ("p", "g", "slot")[: 3 if slots else 2]
    return run(Recording(program, arrays, (), (), ()), params, grads, slots)


def run(recording, params, grads, slots):
    launch = Launch(recording, range(len(params)), params, None)
    launch.select([True] * len(params))
    tensors = launch.bind_checked(grads, [{recording.arrays[2]: x} for x in slots or ()], False)
    launch.set_scalars(range(len(params)), SimpleNamespace(flags={"applies": True}, k={}))
    launch.update(tensors)
    return launch


def computed(x, dtype, *operations):
    """In whole vectors, and for a sample, also in the loop that takes the remaining elements."""
    nodes = [(ARRAY, 1), *((name, i) for i, name in enumerate(operations))]
    sample = torch.arange(0, len(x), len(x) // 1500)
    grads = [x, *x[sample].split(3)]
    results = [torch.empty_like(grad, dtype=dtype) for grad in grads]
    launched(nodes, results, grads)
    assert_same(torch.cat(results[1:]), results[0][sample])
    return results[0]


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, atol=0, rtol=0, equal_nan=True)
    assert (result.signbit() == expected.signbit())[~expected.isnan()].all()


def every(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def hard_floats():
    """Each value of both types, each tie between two, and their neighbours. NaNs of all kinds."""
    upper = torch.arange(-(2**31), 2**31, 2**12)
    bits = torch.cat([upper, upper + 1, upper + 2**12 - 1])
    return bits.to(torch.int32).view(torch.float32)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_loaded_exactly(processor, dtype):
    assert_same(computed(every(dtype), torch.float32), every(dtype).float())


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_is_torchs(processor, dtype):
    x, node = hard_floats(), f"round_{str(dtype).removeprefix('torch.')}"
    assert_same(computed(x, dtype), x.to(dtype))
    assert_same(computed(x, dtype, node), x.to(dtype))
    assert_same(computed(x, torch.float32, node), x.to(dtype).float())


def test_a_value_rounded_to_one_half_is_rounded_again_for_the_other():
    x = hard_floats()
    assert_same(computed(x, torch.bfloat16, "round_float16"), x.half().bfloat16())


@pytest.mark.parametrize("dtype", HALVES)
def test_the_remainder_is_that_of_the_cores_formula(processor, dtype):
    half, x = half_of(dtype), hard_floats()

    def arithmetic(xp, arrays, _):
        return lambda _: dict(zip(("p", REMAINDER), half.split(xp, arrays["x"]), strict=True))

    weight, remainder = torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=torch.int16)
    run(record(arithmetic, ("p", "x", REMAINDER), (), ()), [weight], [x], [remainder])
    expected = half.split(TorchOps(x.device), x)
    assert_same(weight.float(), expected[0])
    assert torch.equal(remainder.float(), expected[1])


def test_binade(processor):
    x = torch.tensor(
        [1.0, 1.99, -2.0, -0.75, 3e38, 2e-38, 1e-39, -0.0, -torch.inf, torch.nan] * 151
    )
    powers = [1.0, 1.0, 2.0, 0.5, 2.0**127, 2.0**-126, 0.0, 0.0, torch.inf, torch.inf]
    assert_same(computed(x, torch.float32, "binade"), torch.tensor(powers * 151))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("operands", [(1, 2), (2, 1)])
def test_a_nan_comes_through_beside_a_binade(name, operands):
    x, y = torch.tensor([[torch.nan, 3.0, 5.0, 1.0] * 9, [3.0, torch.nan, 3.0, 3.0] * 9])
    nodes = [(ARRAY, 0), (ARRAY, 1), ("binade", 0), (name, *operands)]
    expected = getattr(torch, name)(x, torch.tensor([2.0, torch.inf, 2.0, 2.0] * 9))
    launched(nodes, [y], [x])
    assert_same(y, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_each_element_is_taken_once_whatever_the_length(processor, dtype):
    lengths = range(1, 400)
    grads = [torch.arange(1, length + 1).remainder(13).add(1).to(dtype) for length in lengths]
    rooms = [torch.ones(length + 1, dtype=dtype) for length in lengths]
    launch = launched([(ARRAY, 0), (ARRAY, 1), ("add", 0, 1)], [x[:-1] for x in rooms], grads)
    for room, grad in zip(rooms, grads, strict=True):
        assert room.tolist() == [*(1 + grad).tolist(), 1]
    assert launch.square_sum() == torch.cat(grads).double().square().sum()


def test_every_int16_is_loaded_and_stored(processor):
    whole = every(torch.int16)[1:]
    param, slot = torch.empty(len(whole)), torch.zeros_like(whole)
    launched([(ARRAY, 1), ("neg", 0)], [param], [whole.float()], [slot])
    assert torch.equal(slot, -whole)
    launched([(ARRAY, 2), ("abs", 0)], [param], [param], [slot])
    assert torch.equal(slot, whole.abs())


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_of_all_dtypes_in_one_launch(dtype):
    values = torch.randn(70_001, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    grads = [values.to(each) for each in FLOATS]
    params = [torch.ones_like(values, dtype=dtype) for _ in grads]
    launch = launched([(ARRAY, 0), (ARRAY, 1), ("add", 0, 1)], params, grads)
    work = torch.promote_types(dtype, torch.float32)
    for param, grad in zip(params, grads, strict=True):
        assert_same(param, (1 + grad.to(work)).to(dtype))
    squares = sum(grad.double().square().sum().item() for grad in grads)
    assert launch.square_sum() == pytest.approx(squares, rel=1e-6)


def trained(spec, dtype, grad_dtypes, path):
    """Weights, then slots, after steps on fixed gradients, one of which is not finite."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(301, 233), (7,), ()]
    params = [
        torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes
    ]
    optimizer = to_torch(spec, params)
    for step in range(12):
        for number, param in enumerate(params):
            grad_dtype = grad_dtypes[(step // 3 + number) % len(grad_dtypes)]
            param.grad = param.grad_dtype = None
            param.grad = torch.randn(param.shape, generator=generator).to(grad_dtype)
        if step == 4:
            params[0].grad[200, 7] = torch.nan
        optimizer.step()
    assert {found.partition(":")[0] for found in optimizer.paths().values()} == {path}
    assert optimizer.metrics["skipped"] == 1
    return [param.detach() for param in params], [optimizer.state[param] for param in params]


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("options", "mixed"),
    [({"accumulate": 1}, False), ({"accumulate": 2}, False), ({"name": "lamb"}, True)],
)
def test_halves_agree_with_torch_operations(dtype, options, mixed, request):
    spec = {"name": "adamw", **FULL_CHAIN, "lr": 1e-3, "accumulate": 1} | options
    case = (spec, dtype, FLOATS if mixed else [dtype])
    results = [trained(*case, "one-pass")]
    request.getfixturevalue("without_llvmlite")
    results.append(trained(*case, "multi-tensor"))
    exact = [
        [
            half_of(dtype).joined(TorchOps(p.device), p, s["weight_remainder"])
            for p, s in zip(*result, strict=True)
        ]
        for result in results
    ]
    torch.testing.assert_close(*exact, atol=1e-7, rtol=1e-6)
    averages = [[entry["average"] for entry in entries] for _, entries in results]
    torch.testing.assert_close(*averages, atol=1e-7, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("weights", ["compensated", "nearest"])
def test_exact_arithmetic_gives_the_bits_of_torch_operations(processor, dtype, weights, request):
    # With a power of two for the rate, the order of the operations cannot show.
    spec = {"name": "sgd", "lr": 2**-9, "precision": {"weights": weights}}
    ours, entries = trained(spec, dtype, FLOATS, "one-pass")
    request.getfixturevalue("without_llvmlite")
    theirs, their_entries = trained(spec, dtype, FLOATS, "multi-tensor")
    remainders = [
        [entry.get("weight_remainder") for entry in each] for each in (entries, their_entries)
    ]
    torch.testing.assert_close([ours, remainders[0]], [theirs, remainders[1]], atol=0, rtol=0)
