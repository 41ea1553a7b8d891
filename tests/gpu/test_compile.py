"""The kernels compile for real GPUs, which needs none. The interpreter must be off."""

import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from optiframe import to_torch
from optiframe.rules import RULES
from optiframe.step.recorded import record_step
from optiframe_torch.step.triton import element_source, jit, scalar_source
from optiframe_torch.step.triton.launch import DeviceLaunch
from optiframe_torch.step.triton.whole_step import WholeStep
from support import EXHAUSTIVE
from support.problem import ELEMENT_WISE, ONE_PASS_STAGES, full_chain

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "hsaco"),
}


def compiled(spec, dtype, target):
    """Each kernel's code, by the part of the step that it does."""
    params = [torch.nn.Parameter(torch.zeros(2, 2, dtype=dtype))]
    optimizer = to_torch(spec, params)
    plan = optimizer.storage.plan
    launch = DeviceLaunch(plan, [0], params, None)
    sources = {n: (x, element_source.ARGUMENTS) for n, x in launch.sources._asdict().items() if x}
    if not plan.needs_survey:  # Its scalars come from torch's operations.
        source = WholeStep(plan, record_step(plan), launch).source
        sources["scalars"] = source, scalar_source.ARGUMENTS
    (target, binary), code = TARGETS[target], {}
    for name, (source, signature) in sources.items():
        kernel = triton.compiler.ASTSource(jit.kernel(source), signature)
        code[name] = triton.compile(kernel, target, jit.OPTIONS).asm
        assert code[name][binary].startswith(b"\x7fELF")
    return code


def assert_moves_16_bytes_at_a_time(code):
    for name in code.keys() - {"scalars"}:
        ptx = code[name]["ptx"]
        wide = set(re.findall(r"\b(ld|st)\.global\.(?:v4\.b32|v2\.b64)", ptx))
        assert wide >= ({"ld", "st"} if name == "update" else {"ld"}), name
        assert not re.search(r"\b(atom|red)\.global", ptx)


@pytest.mark.parametrize("target", TARGETS if EXHAUSTIVE else ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_each_rule(name, target):
    code = compiled({"name": name}, torch.float32, target)
    if target.startswith("sm"):
        assert_moves_16_bytes_at_a_time(code)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw", torch.bfloat16), ("lamb", torch.float16), ("sgd", torch.float64)]
)
def test_each_stage_and_dtype(name, dtype, target):
    spec = full_chain(RULES[name]) | {"clip_norm": {"value": 1, "per_tensor": name == "lamb"}}
    code = compiled(spec, dtype, target)
    if target.startswith("sm"):
        assert_moves_16_bytes_at_a_time(code)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("stages", ONE_PASS_STAGES)
def test_the_further_stages(stages, target):
    assert "update" in compiled({"name": "sgd"} | stages, torch.float32, target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_samples_of_a_step_that_needs_no_squares(target):
    assert "look" in compiled({"name": "ranger", "on_nonfinite": "ignore"}, torch.float16, target)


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


def test_no_warp_zeroes_a_slot_that_another_has_yet_to_read():
    spec = {"name": "adamw", "lookahead": {"period": 2, "reset_state": True}}
    ir = compiled(spec, torch.bfloat16, "sm_90")["update"]["ttgir"]
    assert not unguarded_stores(ir)
    assert unguarded_stores(ir.replace("barrier", ""))
