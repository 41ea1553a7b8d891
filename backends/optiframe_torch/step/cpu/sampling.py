"""Takes the samples that reveal replaced weights from CPU tensors, in two calls of machine code.

Indexing each tensor from Python would take longer than a small model's whole step. The code only
copies and compares. Where an element has changed since the last update, the core judges the change.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import NUMPY, Array
from optiframe.plan.plan import SAMPLE, SAMPLE_SIZE, Plan
from optiframe.state import replacement
from optiframe_torch.step import sampling
from optiframe_torch.step.cpu import codegen

PARAM, HELD, DTYPE, PRECISION, APPLIES, DIFFERS, OFFSETS = range(7)
FOUND = OFFSETS + SAMPLE_SIZE
LAST = FOUND + SAMPLE_SIZE
WIDTH = LAST + SAMPLE_SIZE
"""The words of a row. Each tensor has one row, or in an ensemble one for each member.

PARAM and HELD are the addresses of the parameter and of its sample. DTYPE is a place in `_READERS`,
and PRECISION is that dtype's. APPLIES says whether the update applies, and DIFFERS whether the
elements differ from the sample. Then come the elements' OFFSETS, their values as FOUND, and the
values that the LAST update left. With these at hand, taking a sample twice does no harm.
"""

_HALF = """
  %bits{n} = zext i16 %raw{n} to i32
  %sign{n} = and i32 %bits{n}, 32768
  %top{n} = shl i32 %sign{n}, 16
  %rest{n} = and i32 %bits{n}, 32767
  %moved{n} = shl i32 %rest{n}, 13
  %small{n} = bitcast i32 %moved{n} to float
  %scaled{n} = fmul float %small{n}, 0x46F0000000000000
  %finite{n} = bitcast float %scaled{n} to i32
  %is_special{n} = icmp uge i32 %rest{n}, 31744
  %exponent{n} = select i1 %is_special{n}, i32 2139095040, i32 0
  %size{n} = or i32 %finite{n}, %exponent{n}
  %signed{n} = or i32 %size{n}, %top{n}
  %value{n} = bitcast i32 %signed{n} to float"""
_BFLOAT = """
  %bits{n} = zext i16 %raw{n} to i32
  %moved{n} = shl i32 %bits{n}, 16
  %value{n} = bitcast i32 %moved{n} to float"""
_READERS = {
    torch.float32: ("float", "float", "\n  %value{n} = bitcast float %raw{n} to float"),
    torch.float64: ("double", "double", "\n  %value{n} = bitcast double %raw{n} to double"),
    torch.bfloat16: ("i16", "float", _BFLOAT),
    torch.float16: ("i16", "float", _HALF),
}
"""For each dtype: its type in memory, its sample's type, and the IR that converts between them."""

_ROWS = """
define i64 @{name}(ptr %job) nounwind {{
start:
  %count = load i64, ptr %job
  br label %check
check:
  %number = phi i64 [0, %start], [%following, %next]
  %any = phi i64 [0, %start], [%any_so_far, %next]
  %following = add i64 %number, 1
  %is_left = icmp slt i64 %number, %count
  br i1 %is_left, label %row, label %end
row:
  %place = getelementptr ptr, ptr %job, i64 %following
  %words = load ptr, ptr %place{words}
  br i1 {condition}, label %choose, label %next
choose:
  switch i64 %DTYPE, label %next [{cases}]{loops}
next:
  %differs = phi i1 [false, %row], [false, %choose], {results}
  %flag = zext i1 %differs to i64
  store i64 %flag, ptr %at_DIFFERS
  %any_so_far = or i64 %any, %flag
  br label %check
end:
  ret i64 %any
}}"""
_ELEMENTS = """
loop{n}:
  %i{n} = phi i64 [0, %choose], [%j{n}, %loop{n}]
  %was{n} = phi i1 [false, %choose], [%is{n}, %loop{n}]
  %at_offset{n} = getelementptr i64, ptr %at_OFFSETS, i64 %i{n}
  %offset{n} = load i64, ptr %at_offset{n}
  %at_raw{n} = getelementptr {memory}, ptr %param, i64 %offset{n}
  %raw{n} = load {memory}, ptr %at_raw{n}{read}
  %at_found{n} = getelementptr double, ptr %at_FOUND, i64 %i{n}
  %at_last_left{n} = getelementptr double, ptr %at_found{n}, i64 {size}
  %at_before{n} = getelementptr {real}, ptr %held, i64 %i{n}
  %at_left{n} = getelementptr {real}, ptr %at_before{n}, i64 {size}{body}
  %j{n} = add i64 %i{n}, 1
  %goes_on{n} = icmp slt i64 %j{n}, {size}
  br i1 %goes_on{n}, label %loop{n}, label %next"""
_LOOK = """
  %found{n} = {widen} {real} %value{n} to double
  store double %found{n}, ptr %at_found{n}
  %left{n} = load {real}, ptr %at_left{n}
  store {real} %left{n}, ptr %at_last_left{n}
  %unequal{n} = fcmp une {real} %left{n}, %value{n}
  %is_number{n} = fcmp ord {real} %value{n}, %value{n}
  %differs{n} = and i1 %unequal{n}, %is_number{n}
  %is{n} = or i1 %was{n}, %differs{n}"""
_TAKE = """
  %found{n} = load double, ptr %at_found{n}
  %before{n} = {narrow} double %found{n} to {real}
  store {real} %before{n}, ptr %at_before{n}
  %earlier{n} = load {real}, ptr %at_last_left{n}
  %at_earlier{n} = getelementptr {real}, ptr %at_left{n}, i64 {size}
  store {real} %earlier{n}, ptr %at_earlier{n}
  store {real} %value{n}, ptr %at_left{n}
  %precision{n} = {narrow} double %precision to {real}
  %at_precision{n} = getelementptr {real}, ptr %held, i64 {last}
  store {real} %precision{n}, ptr %at_precision{n}
  %is{n} = or i1 %was{n}, false"""


def _function(name: str, body: str, condition: str, dtypes: frozenset[torch.dtype]) -> str:
    """The IR of a function that runs `body` on a job's rows, and returns whether any differs."""
    # A job is the number of rows, followed by their addresses.
    columns = {"PARAM": PARAM, "HELD": HELD, "DTYPE": DTYPE, "PRECISION": PRECISION}
    columns |= {"APPLIES": APPLIES, "DIFFERS": DIFFERS, "OFFSETS": OFFSETS, "FOUND": FOUND}
    words = [f"%at_{x} = getelementptr i64, ptr %words, i64 {at}" for x, at in columns.items()]
    words += ["%param = load ptr, ptr %at_PARAM", "%held = load ptr, ptr %at_HELD"]
    words += ["%DTYPE = load i64, ptr %at_DTYPE", "%precision = load double, ptr %at_PRECISION"]
    words += ["%APPLIES = load i64, ptr %at_APPLIES", "%applies = icmp ne i64 %APPLIES, 0"]
    loops = {}
    for n, (dtype, (memory, real, read)) in enumerate(_READERS.items()):
        if dtype in dtypes:
            widen, narrow = ("bitcast", "bitcast") if real == "double" else ("fpext", "fptrunc")
            names = {"n": n, "real": real, "memory": memory, "size": SAMPLE_SIZE}
            own = body.format(widen=widen, narrow=narrow, last=replacement.PRECISION, **names)
            loops[n] = _ELEMENTS.format(read=read.format(n=n), body=own, **names)
    return _ROWS.format(
        name=name,
        condition=condition,
        words="".join(f"\n  {line}" for line in words),
        cases=" ".join(f"i64 {n}, label %loop{n}" for n in loops),
        loops="".join(loops.values()),
        results=", ".join(f"[%is{n}, %loop{n}]" for n in loops),
    )


@functools.cache
def _functions(dtypes: frozenset[torch.dtype]) -> list[Any]:
    source = _function("look", _LOOK, "true", dtypes) + _function("take", _TAKE, "%applies", dtypes)
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64)  # They are too short to be worth releasing the GIL.
    return [*map(kind, codegen.compiled(source, codegen.host(), "look", "take"))]


def takes(param: Tensor) -> bool:
    is_plain = type(param) in (Tensor, torch.nn.Parameter) and param.layout == torch.strided
    return is_plain and param.dtype in _READERS and not param.is_neg() and bool(param.data_ptr())


class CompiledSampler:
    """Samples parameters that `takes` accepts. They must not move while the sampler is in use."""

    def __init__(
        self, plan: Plan, indices: Sequence[int], params: Sequence[Tensor], members: int | None
    ) -> None:
        self._plan, self._params, self._members = plan, params, members
        self._places, count = {index: at for at, index in enumerate(indices)}, members or 1
        self._rows = np.zeros((len(indices), count, WIDTH), np.int64)
        self._reals = self._rows.view(np.float64)
        for index, rows, reals in zip(indices, self._rows, self._reals, strict=True):
            param = params[index]
            rows[:, PARAM], rows[:, DTYPE] = param.data_ptr(), [*_READERS].index(param.dtype)
            rows[:, OFFSETS:FOUND] = sampling.offsets(plan.infos[index], param, members)
            rows[:, APPLIES], reals[:, PRECISION] = 1, replacement.precision(param.dtype)
        self._job = np.zeros(1 + len(indices) * count, np.int64)
        job = ctypes.c_void_p(self._job.ctypes.data)
        look, take = _functions(frozenset(params[index].dtype for index in indices))
        self._look, self.take = functools.partial(look, job), functools.partial(take, job)
        self._held: dict[int, tuple[int, np.ndarray]] = {}
        """Each sample's address and memory, which is kept so that no other tensor gets there."""

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        self._indices = [index for index in self._places if present[index]]
        self._chosen = np.array([*map(self._places.get, self._indices)], int)
        self._names, self._addresses = [SAMPLE] * len(self._indices), list[int]()
        starts = self._chosen[:, None] * self._rows.shape[1] + np.arange(self._rows.shape[1])
        self._job[0] = starts.size
        self._job[1 : 1 + starts.size] = self._rows.ctypes.data + starts.ravel() * WIDTH * 8
        return bool(self._indices)

    def look(self, entries: Sequence[dict[str, Any]]) -> dict[int, Array] | None:
        """The parameters that were replaced, each with True or a flag for each member."""
        samples = map(dict.get, map(entries.__getitem__, self._indices), self._names)
        try:
            is_bound = [*map(Tensor.data_ptr, samples)] == self._addresses
        except TypeError:  # A sample is missing.
            is_bound = False
        if not is_bound:
            self._bind(entries)
        return self._judged() if self._look() else None

    def _bind(self, entries: Sequence[dict[str, Any]]) -> None:
        for index in self._indices:
            sample, (address, _) = entries[index].get(SAMPLE), self._held.get(index, (0, None))
            if sample is None or sample.data_ptr() != address:
                param = self._params[index]
                sample = sampling.held(self._plan, index, param, entries[index], self._members)
                memory = sample.numpy().reshape(self._members or 1, -1)
                self._held[index] = sample.data_ptr(), memory
                starts = np.arange(len(memory)) * memory[0].nbytes
                self._rows[self._places[index], :, HELD] = sample.data_ptr() + starts
        self._addresses = [self._held[index][0] for index in self._indices]

    @np.errstate(all="ignore")
    def _judged(self) -> dict[int, Array]:
        differ = np.flatnonzero(self._rows[self._chosen, :, DIFFERS].any(1))
        indices, reals = [self._indices[at] for at in differ], self._reals[self._chosen[differ]]
        samples = np.array([self._held[index][1] for index in indices], np.float64)
        now, rounding = reals[..., FOUND:LAST], reals[..., PRECISION, None]
        flags = replacement.is_replaced(NUMPY, samples, now, rounding)
        return sampling.on_host(indices, flags, self._members)

    def set_applies(self, indices: Sequence[int], applies: Array) -> None:
        """Note which members the update applies to, since some may be skipped or inactive."""
        self._rows[[self._places[i] for i in indices if i in self._places], :, APPLIES] = applies
