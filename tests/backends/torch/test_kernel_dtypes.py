"""The CPU kernel converts what it loads and stores as torch does, on old processors too."""

import math
import platform

import pytest
import torch

from optiframe import OptiframeWarning, Spec, to_torch
from optiframe.base.halves import half_of
from optiframe.compiler.graph import KernelGraph
from optiframe.compiler.levels import Item
from optiframe.compiler.lowering import Memory
from optiframe.compiler.planner import Stores, scheduled
from optiframe.compiler.tasks import Address
from optiframe.params import ParamInfo
from optiframe.plan.plan import Plan
from optiframe.step.recording import ANY_LENGTH, GRADIENT, PARAM
from optiframe_torch.ops import TorchOps
from optiframe_torch.step.launch import Launch
from optiframe_torch.step.llvm import codegen, target
from optiframe_torch.step.planner import name_of
from optiframe_torch.step.tables import IS_PRESENT, Tables
from support import codes, falling_back
from support.problem import FULL_CHAIN

pytestmark = pytest.mark.long

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32, torch.float64]
OLDER = {"x86_64": {"sse2": ("x86-64", ""), "avx2": ("x86-64", "+avx2,+f16c")}}
PROCESSORS = {"host": target.host()} | {
    name: codegen.Processor(*older)
    for name, older in OLDER.get(platform.machine(), {}).items()
    if all(target.host().has(feature[1:]) for feature in older[1].split(",") if feature)
}


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: PROCESSORS[request.param])


def launched(function, params, grads, slots=None):
    """Store what `function(xp, p, g, slot)` returns: the parameter, or a dict of arrays."""
    xp, names = KernelGraph(), (PARAM, GRADIENT, "slot")[: 3 if slots else 2]
    new = function(xp, *(xp.array(name, ANY_LENGTH) for name in names))
    stores = {n: x.number for n, x in (new if isinstance(new, dict) else {PARAM: new}).items()}
    plan = Plan(Spec("sgd"), [ParamInfo.of_bare(str(at), ()) for at in range(len(params))])
    items = []
    tables = Tables(plan, dict.fromkeys(range(len(params)), names[2:]), params, None)
    for at, arrays in enumerate(zip(params, grads, *[slots] * bool(slots), strict=True)):
        memory = {n: Memory.dense(name_of(x.dtype), 2) for n, x in zip(names, arrays, strict=True)}
        work = "float64" if arrays[0].dtype == torch.float64 else "float32"
        schedule = scheduled(xp, [Stores({}, stores)], memory, (), work)

        def place(name, at=at):
            return Address(tables.places[at, name])

        items.append(
            Item(schedule, place, tables.places[at, IS_PRESENT], 0, (ANY_LENGTH, len(arrays[0])))
        )
    tables.select([True] * len(params))
    assert tables.bind(grads, [{"slot": x} for x in slots or ()], False)
    Launch(target, tables, items).run()


def computed(x, dtype, operation="copy"):
    """In whole vectors, and for a sample, also in the loop that takes the remaining elements."""
    sample = torch.arange(0, len(x), len(x) // 1500)
    grads = [x, *x[sample].split(3)]
    results = [torch.empty_like(grad, dtype=dtype) for grad in grads]
    launched(lambda xp, p, g: getattr(xp, operation)(g), results, grads)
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

    def split(xp, p, g, slot):
        return dict(zip((PARAM, "slot"), half.split(xp, g), strict=True))

    weight, remainder = torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=torch.int16)
    launched(split, [weight], [x], [remainder])
    expected = half.split(TorchOps(x.device), x)
    assert_same(weight.float(), expected[0])
    assert torch.equal(remainder.float(), expected[1])


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "expm1", "log1p", "cos"])
def test_the_kernels_own_functions_are_within_a_few_roundings(processor, name):
    x = hard_floats()
    expected = getattr(torch, name)(x.double()).float()
    found, least = computed(x, torch.float32, name), 1e-10 if name == "cos" else 2**-149
    torch.testing.assert_close(found, expected, rtol=4 * 2**-23, atol=least, equal_nan=True)


def test_a_power_is_within_a_rounding(processor):
    bases = torch.tensor([0.0, 1e-42, 1e-20, 0.3, 1.0, 7.0, 1e30, math.inf, -2.0, -1.0, math.nan])
    exponents = torch.tensor([0.0, 0.5, 1.0, 2.0, 3.0, -3.0, 0.3, -0.3, 40.0, math.nan])
    x, y = (each.contiguous() for each in torch.cartesian_prod(bases, exponents).T)
    expected = (x.double() ** y.double()).float()
    launched(lambda xp, p, g: p**g, [x], [y])
    torch.testing.assert_close(x, expected, rtol=2**-23, atol=2**-149, equal_nan=True)


def test_binade(processor):
    x = torch.tensor(
        [1.0, 1.99, -2.0, -0.75, 3e38, 2e-38, 1e-39, -0.0, -torch.inf, torch.nan] * 151
    )
    powers = [1.0, 1.0, 2.0, 0.5, 2.0**127, 2.0**-126, 0.0, 0.0, torch.inf, torch.inf]
    assert_same(computed(x, torch.float32, "binade"), torch.tensor(powers * 151))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_nan_comes_through_beside_a_binade(name, order):
    x, y = torch.tensor([[torch.nan, 3.0, 5.0, 1.0] * 9, [3.0, torch.nan, 3.0, 3.0] * 9])
    expected = getattr(torch, name)(x, torch.tensor([2.0, torch.inf, 2.0, 2.0] * 9))
    launched(lambda xp, p, g: getattr(xp, name)(*(g, xp.binade(p))[::order]), [y], [x])
    assert_same(y, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_each_element_is_taken_once_whatever_the_length(processor, dtype):
    lengths = range(1, 400)
    grads = [torch.arange(1, length + 1).remainder(13).add(1).to(dtype) for length in lengths]
    rooms = [torch.ones(length + 1, dtype=dtype) for length in lengths]
    launched(lambda xp, p, g: p + g, [x[:-1] for x in rooms], grads)
    for room, grad in zip(rooms, grads, strict=True):
        assert room.tolist() == [*(1 + grad).tolist(), 1]
    sums = [torch.zeros_like(grad) for grad in grads]
    optimizer = to_torch("sgd", [x.requires_grad_() for x in sums])
    optimizer.step(grads=grads)
    assert optimizer.metrics["grad_norm"] == math.sqrt(torch.cat(grads).double().square().sum())


def test_every_int16_is_loaded_and_stored(processor):
    whole = every(torch.int16)[1:]
    param, slot = torch.empty(len(whole)), torch.zeros_like(whole)
    launched(lambda xp, p, g, slot: {"slot": -g}, [param], [whole.float()], [slot])
    assert torch.equal(slot, -whole)
    launched(lambda xp, p, g, slot: {"slot": abs(slot)}, [param], [param], [slot])
    assert torch.equal(slot, whole.abs())


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_of_all_dtypes_in_one_launch(dtype):
    values = torch.randn(70_001, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    grads = [values.to(each) for each in FLOATS]
    params = [torch.ones_like(values, dtype=dtype) for _ in grads]
    launched(lambda xp, p, g: p + g, params, grads)
    work = torch.promote_types(dtype, torch.float32)
    for param, grad in zip(params, grads, strict=True):
        assert_same(param, (1 + grad.to(work)).to(dtype))


def trained(spec, dtype, grad_dtypes, falls_back):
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
    assert len(falling_back(optimizer)) == (3 if falls_back else 0)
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
    results = [trained(*case, False)]
    request.getfixturevalue("without_llvmlite")
    results.append(trained(*case, True))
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
    ours, entries = trained(spec, dtype, FLOATS, False)
    request.getfixturevalue("without_llvmlite")
    theirs, their_entries = trained(spec, dtype, FLOATS, True)
    remainders = [
        [entry.get("weight_remainder") for entry in each] for each in (entries, their_entries)
    ]
    torch.testing.assert_close([ours, remainders[0]], [theirs, remainders[1]], atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_8_bit_codes_on_each_processor(processor, dtype):
    generator = torch.Generator().manual_seed(0)
    spec = {"name": "adagrad", "precision": {"state": "8bit"}}
    param = torch.nn.Parameter(torch.zeros(20, 250, dtype=dtype))
    param.grad = (2 ** torch.randn(20, 250, generator=generator).mul(6)).bfloat16().to(dtype)
    (optimizer := to_torch(spec, [param])).step()
    wide = to_torch("adagrad", [param])
    with pytest.warns(OptiframeWarning, match="precision"):
        wide.load_state_dict(optimizer.state_dict())
    expected = codes.in_8_bits(param.grad.square().numpy(), codes.share(1), False, 250)
    assert torch.equal(wide.state[param]["sum"], torch.tensor(expected, dtype=dtype))
