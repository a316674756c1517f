"""Counter-based random numbers: each element is a function of the seed and of its own position.

The generator is Philox4x32-10, of Salmon, Moraes, Dror and Shaw (SC 2011). The key is the seed, and
the counter's low words are the position. It is one elementwise op, so it fuses like any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Node, Storage, TensorType, Value, Work
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, generate, shapes, views
from tilewright.ops import elementwise as ew
from tilewright.ops.reshard import reshard
from tilewright.ops.specs import Operand, Placement

_ROUNDS, _OPS_A_ROUND = 10, 8
_PRECISION = {DType.f32: 24, DType.f16: 11, DType.bf16: 8}
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    """Four words from four and two. Each is the low half of a u64."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(_ROUNDS):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = q >> 32 ^ b ^ first, q & _WORD, p >> 32 ^ d ^ second, p & _WORD
        first, second = (first + 0x9E3779B9) & _WORD, (second + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def _first_words(seed: Array, offset: Array, position: Array) -> Array:
    counter, zero = offset + position.astype(np.uint64), np.uint64(0)
    words = philox((counter & _WORD, counter >> 32, zero, zero), (seed & _WORD, seed >> 32))
    return words[0] | words[1] << 32


class _Philox(ew.Elementwise):
    """The first two words for a seed, an offset and a position. They lie where the positions do."""

    def coerce(self, b: Builder, operands: Sequence[Any]) -> list[Value]:
        return [*operands]

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        type = shapes.broadcast("a random op", operands[::-1])
        return (replace(type, dtype=DType.u64, storage=operands[-1].storage),)

    def work(self, node: Node) -> Work:
        words = replace(node.result.type, dtype=DType.u32)
        return (
            super().work(node)._replace(counts=(Count("integer", words, _ROUNDS * _OPS_A_ROUND),))
        )


PHILOX = _Philox(
    "philox",
    _first_words,
    is_costly=True,
    spellings={"c": "tw_philox({0}, {1} + (tw_v64){2})", "cuda": "tw_philox({0}, {1}, {2})"},
)


def random_bits(b: Builder, type: object, seed: Operand, offset: Operand = 0) -> Value:
    """Uniform u32. Element `i`, in row-major order, takes the counter `offset + i`."""
    wanted = _wanted("random_bits", type, [DType.u32])
    return _placed(b, ew.cast(b, _words(b, wanted, seed, offset), DType.u32), wanted)


def uniform(b: Builder, type: object, seed: Operand, offset: Operand = 0) -> Value:
    """From 0 up to but not including 1: the leading bits of `random_bits`, as a fraction."""
    wanted = _wanted("uniform", type, [*_PRECISION])
    bits = _PRECISION[wanted.dtype]
    return _placed(
        b, ew.MUL(b, _leading(b, _words(b, wanted, seed, offset), bits), 2.0**-bits), wanted
    )


def normal(b: Builder, type: object, seed: Operand, offset: Operand = 0) -> Value:
    """Standard normal, by the Box-Muller transform of a counter's first two words."""
    wanted = _wanted("normal", type, [*_PRECISION])
    words = _words(b, wanted, seed, offset)
    above_zero = ew.MUL(b, ew.ADD(b, _leading(b, words, 31), 0.5), 2.0**-31)
    radius = ew.SQRT(b, ew.MUL(b, ew.LOG(b, above_zero), -2.0))
    angle = ew.MUL(b, _leading(b, ew.SHIFT_RIGHT(b, words, 32), 24), math.tau * 2.0**-24)
    return _placed(b, ew.MUL(b, radius, ew.COS(b, angle)), wanted)


def _wanted(op: str, type: object, dtypes: Sequence[DType]) -> TensorType:
    wanted = generate.type_of(type, None, dtypes[0])
    if wanted.dtype not in dtypes or wanted.layout.partial:
        raise ProgramError(
            f"`{op}` cannot draw {wanted}",
            help=f"give it a shape, or a type of {' or '.join(map(str, dtypes))} with no partial",
        )
    return wanted


def _words(b: Builder, wanted: TensorType, seed: Operand, offset: Operand) -> Value:
    """Only the result takes memory: the steps to it are held as indices are, or in registers."""
    like = replace(wanted.padded(max(1, wanted.rank)), dtype=DType.i64, storage=Storage.rmem)
    terms = [generate.fill(b, like, 0)] if like.layout.splits else []
    for dim, step in enumerate(sym.row_major(like.extents)):
        terms.append(generate.positions(b, like, dim, DType.i64, step))
    positions = terms[0]
    for term in terms[1:]:
        positions = ew.ADD(b, positions, term)
    given = _key(b, seed, "seed"), _key(b, offset, "offset")
    words = PHILOX(b, *given, positions)
    if blocks.global_type(words.type).shape != like.shape:
        listed = " and ".join(show_shape(x.type.shape) for x in given)
        raise ProgramError(
            f"a seed and an offset of shapes {listed} do not fit {show_shape(wanted.shape)}",
            help="give scalars, or tensors that broadcast to the shape that is drawn",
        )
    return words


def _key(b: Builder, x: Operand, what: str) -> Value:
    """An integer as 64 bits."""
    if isinstance(x, int) and DType.i64.lowest <= x <= DType.u64.highest:
        return generate.constant(b, x % (1 << 64), DType.u64)
    x = generate.constant(b, x)
    shapes.check_kind(f"the {what} of a random op", x.type.dtype, shapes.INTEGERS)
    return ew.as_dtype(b, x, DType.u64)


def _leading(b: Builder, words: Value, bits: int) -> Value:
    """The leading bits of the low word, as a whole number in f32."""
    top = ew.SHIFT_RIGHT(b, ew.cast(b, words, DType.u32), 32 - bits)
    return ew.cast(b, ew.cast(b, top, DType.i32), DType.f32)


def _placed(b: Builder, x: Value, wanted: TensorType) -> Value:
    placement = Placement(blocks.global_type(x.type).shape, wanted.layout.splits)
    x = reshard(b, ew.as_dtype(b, x, wanted.dtype), placement, wanted.storage)
    return x if wanted.rank else views.permute(b, x, ())
