"""Rules that need whole matrices: batches, the form of the products, and devices."""

import collections

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from optiframe import OptiframeWarning, to_torch
from optiframe_torch import ops
from optiframe_torch.step.eager import executor
from optiframe_torch.step.llvm import target
from support import make, run
from support.problem import FULL_CHAIN, draw, relative_error

ALIKE = {"a": (3, 8), "b": (4, 4), "c": (3, 8), "d": (8, 3), "e": (3, 8), "f": (4, 4)}
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class Calls(TorchDispatchMode):
    """The arguments and keywords of each operation, by its name."""

    def __init__(self):
        super().__init__()
        self.of = collections.defaultdict(list)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.of[function.overloadpacket.__name__].append((args, kwargs or {}))
        return function(*args, **(kwargs or {}))


def products(spec, shapes):
    """The factors of each product in a step."""
    params = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = to_torch(spec, params)
    optimizer.step()
    with Calls() as calls:
        optimizer.step()
    return [args[-2:] for name in PRODUCTS for args, _ in calls.of[name]]


@pytest.mark.parametrize("path", [None, "without_llvmlite", "as_on_a_device"])
@pytest.mark.parametrize("name", ["muon", "adafactor", "soap"])
def test_a_batch_gives_each_matrix_its_own_update(name, path, request, monkeypatch):
    if path:
        request.getfixturevalue(path)
    monkeypatch.setattr(executor, "HOST_BATCH_ELEMENTS", 50)  # Three alike make two batches.
    monkeypatch.setattr(target, "BATCH_ELEMENTS", 50)
    spec = {"name": name, **FULL_CHAIN, "clip_norm": {"value": 8.0, "per_tensor": True}}
    spec |= {"lr": 0.02, "groups": []}
    start, grads = draw(14, ALIKE)
    for grad in grads[:4]:
        grad["b"] = None  # From here on the counts differ within a batch.
    expected = run(make("numpy", spec, start), grads)
    assert relative_error(run(make("torch", spec, start), grads), expected, start) < (
        1e-10 if name == "soap" else 1e-12
    )


def test_a_batch_keeps_the_remainders_of_16_bit_weights():
    spec = {"name": "muon", "lr": 1e-3, "precision": {"weights": "compensated"}}
    start, grads = draw(20, ALIKE)
    together = run(make("torch", spec, start, "bfloat16"), grads)
    for name in start:
        alone = make("torch", spec, {name: start[name]}, "bfloat16")
        assert np.array_equal(together[name], run(alone, [{name: g[name]} for g in grads])[name])


def test_matrices_of_one_shape_share_their_products():
    assert len(products("muon", [(4, 4)] * 6)) == len(products("muon", [(4, 4)])) == 15
    for name in ("normuon", "soap"):
        assert len(products(name, [(4, 4)] * 6)) == len(products(name, [(4, 4)] * 2)) > 0


def test_a_skipped_update_leaves_soaps_preconditioners_alone():
    start, grads = draw(4, {"w": (3, 8)})
    grads[2]["w"][0, 0] = np.inf
    expected = run(make("numpy", "soap", start), grads[:2] + grads[3:])
    with pytest.warns(OptiframeWarning, match="skipped"):
        found = run(optimizer := make("torch", "soap", start), grads)
    assert relative_error(found, expected, start) < 1e-10
    assert np.isfinite(optimizer.state_dict()["params"]["w"]["slots"]["gram0"]).all()


@pytest.mark.parametrize("shape", [(4, 16), (16, 4)])
def test_the_gram_form_needs_exact_products(shape):
    def long_ones(spec):
        return sum(16 in (*a.shape, *b.shape) for a, b in products(spec, [shape]))

    assert long_ones("muon") == 4
    assert long_ones({"name": "muon", "ns_precision": "bfloat16"}) == 10
    torch.set_float32_matmul_precision("high")
    try:
        assert long_ones("muon") == 10
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_widened_product_is_rounded_like_torchs():
    generator = torch.Generator().manual_seed(0)
    # Sums of such numbers are exact in float32, whatever their order.
    x, a, b = torch.randint(-99, 99, (3, 9, 9), generator=generator).bfloat16()
    xp = ops.TorchOps(x.device)
    assert torch.equal(xp.add_product(0.5, x, 2.0, a, b), torch.addmm(x, a, b, beta=0.5, alpha=2))
    assert torch.equal(xp.gram(a), a @ a.T)


def test_a_constant_is_not_freed_before_mps_has_read_it():
    with FakeTensorMode(), Calls() as calls:
        like = torch.empty(2, device="mps")
        ops.TorchOps(like.device).constant(np.ones(2), like.dtype, like)
    _, options = calls.of["_to_copy"][-1]
    assert options["device"].type == "mps"
    assert not options.get("non_blocking")


def test_the_host_decomposes_for_mps():
    with FakeTensorMode(), Calls() as calls:
        x = torch.empty(3, 3, device="mps")
        xp = ops.TorchOps(x.device)
        results = [*xp.eigh(x), xp.orthonormal(x)]
    given = [args[0] for args, _ in calls.of["_linalg_eigh"] + calls.of["linalg_qr"]]
    assert [x.device.type for x in given + results] == ["cpu"] * 2 + ["mps"] * 3


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_autocast_does_not_reach_the_step(name):
    start, grads = draw(3, {"w": (3, 8)})
    expected = run(make("torch", name, start, "float32"), grads)
    with torch.autocast("cpu", torch.bfloat16):
        result = run(make("torch", name, start, "float32"), grads)
    np.testing.assert_array_equal(result["w"], expected["w"])


def test_an_empty_matrix_is_not_taken_for_an_expanded_one():
    param = nn.Parameter(torch.empty_strided((0, 2), (0, 0)))
    param.grad, optimizer = torch.zeros(0, 2), to_torch("adam", [param])
    optimizer.step()
    assert optimizer.metrics["step"] == 1
