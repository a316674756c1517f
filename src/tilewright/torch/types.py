"""PyTorch's dtypes, symbolic sizes and source lines, as the IR's."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilewright import sym
from tilewright.errors import Span
from tilewright.frontend import DimVar
from tilewright.ir import DType, TensorType
from tilewright.sym import Int

_NAMES = ("f32", "f16", "bf16", "i8", "i16", "i32", "i64", "u8", "u64", "bool")
"""Casts to the byte floats overflow otherwise in PyTorch, and it has few ops on wide unsigned.
Flash attention saves its random state as u64."""
DTYPES = {getattr(torch, DType[name].numpy_name): DType[name] for name in _NAMES}
_LARGEST = (1 << 31) - 1
_EXACT_FACTOR = 1 << 16
"""Its product with a size is exact in f64."""
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_LIBRARY = os.path.dirname(torch.__file__) + os.sep

_FUNCTIONS: dict[str, Callable[..., Int]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: sym.product(factors),
    "FloorDiv": sym.floordiv,
    "CleanDiv": sym.floordiv,
    "CeilDiv": sym.ceildiv,
    "Mod": sym.mod,
    "PythonMod": sym.mod,
    "Max": sym.maximum,
    "Min": sym.minimum,
}


class Declined(Exception):
    """Why an op has no translation."""


def dtype_of(dtype: Any) -> DType:
    if dtype not in DTYPES:
        raise Declined(f"it works on {str(dtype).removeprefix('torch.')}")
    return DTYPES[dtype]


class SymSizes:
    """Turns symbolic sizes into index expressions. `resolve` gives each symbol's value."""

    def __init__(self, resolve: Callable[[DimVar], Int], names: Mapping[str, str] = {}) -> None:
        self._resolve, self._names = resolve, names
        self.symbols: dict[Any, Int] = {}
        """Each SymPy symbol that has been met."""

    def size(self, size: Any) -> Int:
        if isinstance(size, int):
            return size
        if not isinstance(size, torch.SymInt):
            raise Declined("one of its arguments is a number that changes from call to call")
        return self._expression(size.node.expr, size.node.shape_env)

    def type(self, tensor: Any) -> TensorType:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise Declined("it works on a sparse or nested tensor")
        return TensorType.whole(dtype_of(tensor.dtype), [*map(self.size, tensor.shape)])

    def _expression(self, expr: Any, env: Any) -> Int:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            if expr not in self.symbols:
                self.symbols[expr] = self._resolve(self._dim(expr, env))
            return self.symbols[expr]
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return sym.product([self._expression(expr.args[0], env)] * int(expr.args[1]))
        if kind == "CeilToInt" and type(expr.args[0]).__name__ == "IntTrueDiv":
            kind, expr = "CeilDiv", expr.args[0]
        if kind in ("TruncToInt", "FloorToInt"):  # as of an image that is scaled by 0.5
            factor, scaled = expr.args[0].as_coeff_Mul()
            top, bottom = float(factor).as_integer_ratio()
            if type(scaled).__name__ == "ToFloat" and 0 < top < _EXACT_FACTOR:
                size = top * self._expression(scaled.args[0], env)
                if sym.proves_le(0, size):
                    return sym.floordiv(size, bottom)
        if kind not in _FUNCTIONS:
            raise Declined(f"the size {expr} is no integer expression")
        return _FUNCTIONS[kind](*(self._expression(arg, env) for arg in expr.args))

    def _dim(self, symbol: Any, env: Any) -> DimVar:
        known = env.var_to_range[symbol]
        if known.lower < 0:
            raise Declined("one of its arguments is an integer that changes from call to call")
        name = self._names.get(symbol.name, symbol.name)
        return DimVar(name, int(known.lower), int(min(known.upper, _LARGEST)))


def span_of(node: Any) -> Span | None:
    """The innermost line outside PyTorch that made an FX node, in its module."""
    span = _last_frame(node.meta.get("stack_trace") or "")
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [path for path, _ in modules.values()]
    names = re.findall(
        r"\w+", re.sub(r"^[LG]\['(self|fn)'\]|^[LG]\b", "", paths[-1] if paths else "")
    )
    return span and span._replace(scope=".".join(x for x in names if x != "_modules"))


@functools.lru_cache(maxsize=4096)
def _last_frame(trace: str) -> Span | None:
    frames = _FRAME.findall(trace)
    if not frames:
        return None
    file, line, text = ([f for f in frames if not f[0].startswith(_LIBRARY)] or frames)[-1]
    return Span(file, int(line), text=text)
