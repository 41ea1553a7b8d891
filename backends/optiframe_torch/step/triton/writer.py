"""Writes Triton source: indented lines, and a graph's operations as expressions."""

import contextlib
from collections.abc import Iterator, Sequence

import triton

from optiframe.compiler.program import CONDITIONS

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_ARITHMETIC | _COMPARISONS).items()},
    **{name: f"tl.{name}({{0}})" for name in ("sqrt", "abs", "floor", "exp", "log", "cos")},
    **{name: f"{name}({{0}}, {{1}})" for name in ("power", "dither_bfloat16", "to_level")},
    "from_level": "from_level({0})",
    "neg": "{0} * -1.0",  # Triton's minus subtracts from 0, which loses the sign of a zero.
    "maximum": "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",  # A NaN comes through.
    "minimum": "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    "sign": "tl.where({0} < 0.0, -1.0, tl.where({0} > 0.0, 1.0, {0}))",
    "where": "tl.where({0}, {1}, {2})",
    "logical_and": "({0}.to(tl.int32) & {1}.to(tl.int32)) != 0",  # The interpreter needs the casts.
    "logical_not": "{0} == 0",
}
THROUGH_FLOAT64 = {
    **{
        name: f"tl.{name}({{0}}.to(tl.float64)).to(tl.float32)"
        for name in ("exp", "log", "cos", "floor", "sqrt")
    },
    "div": "({0}.to(tl.float64) / {1}.to(tl.float64)).to(tl.float32)",
}
"""Triton's usual float32 functions are approximations, or flush subnormal numbers."""
_ROUNDED = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
"""The same numbers at less cost. Before Triton 3.6, these flush subnormal numbers too."""
FLOAT32_FORMS = _FORMS | {
    **THROUGH_FLOAT64,
    **(_ROUNDED if [*map(int, triton.__version__.split(".")[:2])] >= [3, 6] else {}),
    "power": "power({0}.to(tl.float64), {1}.to(tl.float64)).to(tl.float32)",
    "round_bfloat16": "bfloat16_bits({0}).to(tl.float32, bitcast=True)",
    "round_float16": "{0}.to(tl.float16).to(tl.float32)",
    "binade": "({0}.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)",
}


class Writer:
    """The source of one function, `kernel`. No name is assigned twice unless a loop carries it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._lines, self._depth = [f"def kernel({', '.join(arguments)}):"], 1
        self._flags: set[str] = set()

    def source(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def number(self, value: str, dtype: str) -> str:
        """`value` as a number. A comparison's result becomes 0 or 1."""
        return f"{value}.to(tl.{dtype})" if value in self._flags else value

    def operation(self, name: str, args: Sequence[str], dtype: str) -> str:
        flags = CONDITIONS.get(name, 0)
        operands = [x if x in self._flags else f"({x} != 0.0)" for x in args[:flags]]
        operands += [self.number(x, dtype) for x in args[flags:]]
        result = self.let((FLOAT32_FORMS if dtype == "float32" else _FORMS)[name].format(*operands))
        if name in _COMPARISONS or name.startswith("logical"):
            self._flags.add(result)
        return result
