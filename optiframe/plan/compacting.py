"""Which slots are compact under `precision.state`, and the arrays that then hold them."""

import numpy as np

from optiframe.base.codes import NEAREST, Bfloat16, Code, EightBits, Shape
from optiframe.base.ops import NUMPY, known
from optiframe.rules import Slot


def code_for(slot: Slot, shape: Shape, precision: str) -> Code | None:
    """The code of a slot whose parameter has this shape, or None if the slot stays as it is."""
    if precision == "float32" or slot.is_exact or slot.kind is None or not known(slot.start):
        return None
    start, is_signed = float(slot.start), slot.kind == "signed"  # type: ignore[arg-type]
    if start < 0:  # A checkpoint holds the start in bfloat16.
        start = float(NUMPY.dither_bfloat16(np.array(start), NEAREST))
    shape = shape if slot.shape is None else slot.shape
    return (precision == "8bit" and EightBits.for_shape(shape, is_signed, start)) or Bfloat16()


def stored(name: str, slot: Slot, code: Code | None, shape: Shape) -> dict[str, Slot]:
    """The arrays that hold a slot, by their names in the state."""
    if code is None:
        return {name: slot}
    if isinstance(code, Bfloat16):
        (start,) = code.encode(NUMPY, np.array(slot.start, np.float32), NEAREST)
        return {name: Slot(float(start), slot.shape, "bfloat16")}
    one = np.full((1,) * (code.axes - 1) + (code.size,), slot.start, np.float32)
    first_code, first_scale = (float(x.flat[0]) for x in code.encode(NUMPY, one, NEAREST))
    of_scales = code.shape_of_scales(shape if slot.shape is None else slot.shape)
    # float16 holds each level exactly, and neither NCCL nor gloo can send int16.
    arrays = Slot(first_code, slot.shape, "int8"), Slot(first_scale, of_scales, "float16")
    return dict(zip(code.names(name), arrays, strict=True))
