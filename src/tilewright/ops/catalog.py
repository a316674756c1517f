"""Every op by the name that programs call it. Each takes a builder, then the user's arguments."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, one_of
from tilewright.ir import Builder, DType, Value
from tilewright.ops import (
    assignment,
    blocks,
    conv,
    einsum,
    gather,
    generate,
    instructions,
    join,
    matmul,
    norms,
    packing,
    pool,
    quant,
    random,
    ranking,
    reduce,
    reshape,
    reshard,
    rope,
    scan,
    scatter,
    slicing,
    specs,
)
from tilewright.ops import elementwise as ew
from tilewright.ops.indices import ON_INDICES
from tilewright.ops.specs import Operand
from tilewright.ops.stop_gradient import stop_gradient
from tilewright.sym import Int


def _binary(op: ew.Elementwise) -> Callable[..., Any]:
    def call(b: Builder, lhs: Operand, rhs: Operand) -> Value | Int:
        if op in ON_INDICES and specs.is_index(lhs) and specs.is_index(rhs):
            return ON_INDICES[op](lhs, rhs)
        return op(b, lhs, rhs)

    return call


def _unary(op: ew.Elementwise) -> Callable[..., Any]:
    return lambda b, x: op(b, x)


def _quantifier(name: str, kind: str) -> Callable[..., Any]:
    def call(b: Builder, x: Value, axes: object = None, keepdim: bool = False) -> Value:
        truth = ew.as_dtype(b, specs.tensor(x, name), DType.bool)
        return reduce.reduce(b, truth, axes, keepdim, kind)

    return call


def _on_scalars_too(op: Callable[..., Value]) -> Callable[..., Value]:
    """An op on one tensor, which takes a number or an index as a tensor of rank 0."""

    @functools.wraps(op)
    def call(b: Builder, x: Any, *args: Any, **options: Any) -> Value:
        return op(b, _lifted(b, x), *args, **options)

    return call


def _lifted(b: Builder, x: Any) -> Any:
    is_scalar = isinstance(x, int | float | sym.Sym | specs.Predicate)
    return generate.constant(b, x) if is_scalar else x


def _joining(op: Callable[..., Value]) -> Callable[..., Value]:
    """An op on a list of tensors, which may also be given one by one: `concat(a, b, axis=1)`."""

    @functools.wraps(op)
    def call(b: Builder, *args: Any, **options: Any) -> Value:
        if args and isinstance(args[0], tuple | list):
            return op(b, [_lifted(b, x) for x in args[0]], *args[1:], **options)
        count = sum(1 for _ in itertools.takewhile(lambda x: isinstance(x, Value), args))
        if count > 1:
            return op(b, args[:count], *args[count:], **options)
        return op(b, *args, **options)

    return call


_BINARY = {op.name: _binary(op) for op in ew.BINARY}
_BINARY |= {"max": _BINARY["maximum"], "min": _BINARY["minimum"]}
_UNARY = {op.name: _unary(op) for op in ew.UNARY}


def _kinds(name: str, ops: dict[str, Any]) -> Any:
    """An enum with a member per op, under its own name and without a `cmp_` or `logical_`."""
    short = {op.removeprefix("cmp_").removeprefix("logical_"): op for op in ops}
    return enum.StrEnum(
        name, {key.upper(): op for key, op in ({op: op for op in ops} | short).items()}
    )


BinaryKind = _kinds("BinaryKind", _BINARY)
UnaryKind = _kinds("UnaryKind", _UNARY)
ReduceKind = _kinds("ReduceKind", reduce.BY_KIND)


def shape_of(b: Builder, x: Value) -> tuple[Int, ...]:
    """The valid extents."""
    return blocks.global_type(specs.tensor(x, "shape_of").type).extents


def tuple_get_item(b: Builder, t: Sequence[Any], index: int) -> Any:
    at = specs.integer(index, "the index")
    if not isinstance(t, tuple | list) or not -len(t) <= at < len(t):
        raise ProgramError(
            f"{specs.describe(t)} is not a tuple with an item {at}",
            help="give the results of an op or a call, and a position among them",
        )
    return t[at]


CATALOG: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **_UNARY,
    "binary": lambda b, lhs, rhs, kind: _BINARY[one_of(_BINARY, kind, "kind of op")](b, lhs, rhs),
    "unary": lambda b, x, kind: _UNARY[one_of(_UNARY, kind, "kind of op")](b, x),
    "pow": ew.power,
    "sum": reduce.SUM,
    "mean": reduce.MEAN,
    "amax": reduce.MAX,
    "amin": reduce.MIN,
    "prod": reduce.PROD,
    **{op.name: op for op in (norms.SOFTMAX, norms.LOG_SOFTMAX, ranking.ARGMAX, ranking.ARGMIN)},
    "any": _quantifier("any", "max"),
    "all": _quantifier("all", "min"),
    "concat": _joining(join.concat),
    "stack": _joining(join.stack),
    "reshape": _on_scalars_too(reshape.reshape),
    "unsqueeze": _on_scalars_too(reshape.unsqueeze),
    "broadcast_to": _on_scalars_too(reshape.broadcast_to),
    "reshard": _on_scalars_too(reshard.reshard),
    "zeros_like": _on_scalars_too(generate.zeros_like),
    "full_like": _on_scalars_too(generate.full_like),
    "rank": lambda b, x: specs.tensor(x, "rank").type.rank,
    **{
        function.__name__: function
        for function in (
            *(ew.cast, ew.where, ew.gelu, ew.clamp, reduce.reduce, matmul.matmul),
            *(ew.isnan, ew.isinf, ew.isfinite, ew.reciprocal, ew.logical_xor),
            *(norms.rms_norm, norms.layer_norm, einsum.einsum),
            *(random.random_bits, random.uniform, random.normal),
            *(reshape.transpose, reshape.squeeze, slicing.slice, slicing.insert_slice),
            *(slicing.split, join.repeat_interleave, gather.index_select),
            *(generate.zeros, generate.ones, generate.full),
            *(generate.arange, generate.empty, shape_of, tuple_get_item),
            *(rope.rope, quant.quant, quant.dequant, scan.cumsum),
            *(conv.conv, conv.conv2d, conv.conv_transpose, pool.max_pool, pool.avg_pool),
            *(pool.adaptive_avg_pool, pool.adaptive_max_pool),
            *(scan.scan, ranking.sort, ranking.topk, gather.take_along_axis, slicing.flip),
            *(assignment.set_at, assignment.add_at),
            *(scatter.index_add, scatter.index_copy, scatter.cache_update),
            *(packing.pad, packing.pack, packing.unpack),
            *(blocks.local, instructions.bitcast, stop_gradient),
            instructions.matrix_instruction("mma_sm80_16x8x16", 16, 8, 16),
            instructions.matrix_instruction("wgmma_sm90_64x128x16", 64, 128, 16),
        )
    },
}
