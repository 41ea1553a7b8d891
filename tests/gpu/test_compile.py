"""The kernels compile for real GPUs, which needs none. The interpreter must be off."""

import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from optiframe import to_torch
from optiframe.rules import RULES
from optiframe_torch.step import kernels, probe
from optiframe_torch.step.triton import jit
from support import EXHAUSTIVE, random_rules
from support.problem import FURTHER_STAGES, ONE_PASS_STAGES, WITHOUT_CALLS, full_chain

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "hsaco"),
}
TYPES = {torch.int64: "*i64", torch.float64: "*fp64", torch.float32: "*fp32"}


@pytest.fixture
def compiled(as_on_a_device, monkeypatch):
    """A function that gives the code of each kernel that a step launches, and runs none."""
    monkeypatch.setattr(kernels, "gpu_obstacle", lambda device: None)
    monkeypatch.setattr(probe, "check", lambda *_: None)

    def code_of(spec, dtype, target, shape=(2, 2)):
        (target, binary), code = TARGETS[target], {}

        def launch(source, grid, *tables):
            kernel = jit.kernel(source)
            types = dict(zip(kernel.arg_names, (TYPES[x.dtype] for x in tables), strict=True))
            code[source] = triton.compile(ASTSource(kernel, types), target, jit.OPTIONS).asm
            assert code[source][binary].startswith(b"\x7fELF")
            ptx = code[source].get("ptx", "")
            assert not re.search(r"\b(atom|red)\.global", ptx)
            assert not re.search(r"\b(div|sqrt|cvt\.rmi)[\w.]*\.ftz\.f32", ptx)

        monkeypatch.setattr(jit, "launch", launch)
        param = torch.nn.Parameter(torch.zeros(shape, dtype=dtype))
        param.grad = torch.zeros_like(param)
        to_torch(spec, [param]).step()
        assert len(code) > 1
        return [*code.values()]

    return code_of


def wide_moves(code):
    """For each kernel, whether it loads or stores 16 bytes at a time."""
    return [{*re.findall(r"\b(ld|st)\.global\.(?:v4\.b32|v2\.b64)", x["ptx"])} for x in code]


@pytest.mark.parametrize("target", TARGETS if EXHAUSTIVE else ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", WITHOUT_CALLS)
def test_each_rule(compiled, name, target):
    code = compiled({"name": name}, torch.float32, target, (2, 8192))
    if target.startswith("sm"):
        squares, *rest = wide_moves(code)
        assert "ld" in squares and {"ld", "st"} in rest


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw", torch.bfloat16), ("lamb", torch.float16), ("sgd", torch.float64)]
)
def test_each_stage_and_dtype(compiled, name, dtype, target):
    spec = full_chain(RULES[name]) | {"clip_norm": {"value": 1, "per_tensor": name == "lamb"}}
    code = compiled(spec, dtype, target)
    if target.startswith("sm"):
        assert wide_moves(code).count({"ld", "st"}) >= 2  # The sum of gradients, and the update.


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("stages", [*ONE_PASS_STAGES, FURTHER_STAGES])
def test_the_further_stages(compiled, stages, target):
    compiled({"name": "sgd"} | stages, torch.float32, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("spec", "shape"),
    [("adafactor", (150, 140)), ("sm3", (70, 4, 3)), ("normuon", (4, 40)), ("drawn", (3, 4, 2))],
)
def test_the_passes_along_axes_and_around_calls(compiled, spec, shape, target):
    with random_rules.registered():
        compiled(spec, torch.float32, target, shape)


def unguarded_stores(ir):
    """Places that are loaded in one layout and stored in another, with no barrier between."""
    loads, found = {}, []
    for line in ir.splitlines():
        if access := re.search(r"tt\.(load|store) %(v\d+).*(#blocked\d*)>", line):
            action, place, layout = access.groups()
            if action == "load":
                loads[place] = layout
                pending = dict(loads)
            elif pending.get(place, layout) != layout:
                found.append(place)
        elif "scf.if" in line:
            pending = dict(loads)
        elif "convert_layout" in line or "barrier" in line:
            pending = {}
    return found


def test_no_warp_zeroes_a_slot_that_another_has_yet_to_read(compiled):
    spec = {"name": "adamw", "lookahead": {"period": 2, "reset_state": True}}
    ir = compiled(spec, torch.bfloat16, "sm_90")[-2]["ttgir"]  # The last one takes the sample.
    assert "barrier" in ir and not unguarded_stores(ir)
    assert unguarded_stores(re.sub("barrier|convert_layout", "", ir))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("state", "dtype"),
    [("bfloat16", torch.float32), ("8bit", torch.bfloat16), ("8bit", torch.float64)],
)
def test_compact_state(compiled, state, dtype, target):
    compiled({"name": "adamw", "precision": {"state": state}}, dtype, target, (8, 768))
