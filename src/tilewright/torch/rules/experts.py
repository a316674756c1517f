"""Mixtures of experts: counting the tokens of each, and their products."""

from __future__ import annotations

from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import generate, scatter, views
from tilewright.ops.matmul import matmul
from tilewright.ops.reduce import reduce
from tilewright.torch.grouped import GROUPED_MATMUL
from tilewright.torch.rules.table import OpCall, library_rule, rule
from tilewright.torch.types import Declined


@rule("histc")
def _histogram(cx: OpCall, x: Value, bins: int, min: Any, max: Any) -> Value:
    """Equal bounds stand for those of the data. The last bin has its upper edge."""
    if x.type.dtype is not DType.f32:
        raise Declined("PyTorch places its elements in another precision than `float32`")
    b, x = cx.b, cx.reshape(x, [x.type.elements])
    low, high = cx.wide(min), cx.wide(max)
    if min == max:
        low, high = (reduce(b, x, 0, False, kind) for kind in ("min", "max"))
        margin = cx.wide(ew.CMP_EQ(b, low, high))
        low, high = ew.SUB(b, low, margin), ew.ADD(b, high, margin)
    is_inside = ew.AND(b, ew.CMP_GE(b, x, low), ew.CMP_LE(b, x, high))
    place = ew.DIV(b, ew.MUL(b, ew.SUB(b, x, low), bins), ew.SUB(b, high, low))
    index = ew.clamp(b, cx.cast(place, DType.i32), 0, bins - 1)
    zeros = generate.zeros(b, [bins], DType.i32)
    return scatter.index_add(b, zeros, index, cx.cast(is_inside, DType.i32), 0)


def _grouped(cx: OpCall, left: Value, right: Value, ends: Value) -> Value:
    if cx.node.args[0].meta["val"].is_cuda:
        raise Declined("a GPU would wait for the offsets of each group")
    if sym.lower_bound(ends.type.elements) < 1:
        raise Declined("it may have no groups")
    return cx.b.emit(GROUPED_MATMUL, left, right, ends, dtype=cx.out.dtype)


@rule("_grouped_mm")
@library_rule("transformers::grouped_mm_fallback")
def _grouped_product(
    cx: OpCall, left: Value, right: Value, ends: Value | None, bias: Any = None, *_: Any
) -> Value:
    if bias:
        raise Declined("it has a bias")
    if ends is None:
        return matmul(cx.b, left, right, out_dtype=cx.out.dtype)
    return _grouped(cx, left, right, ends)


@library_rule("transformers::grouped_mm_fallback_backward")
def _grouped_gradients(cx: OpCall, x: Value, weight: Value, ends: Value, grad: Value) -> Any:
    of_x = _grouped(cx, grad, views.permute(cx.b, weight, (0, 2, 1)), ends)
    return of_x, _grouped(cx, views.permute(cx.b, x, (1, 0)), grad, ends)
