"""Lays a bound quantized weight out in blocks, before the first call.

Only the codes and the factors are kept, each in the bits that it needs, so nothing reads the weight
again. Where a loop or a gather picks one of a stack of matrices, the whole stack is packed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import Product, loads
from tilewright.backends.cpu.quantized.blocks import Layout, Plan, find_plans, store_factors
from tilewright.backends.cpu.quantized.fields import packed_fields
from tilewright.ir import DType, Op
from tilewright.ir.fingerprint import Fingerprint
from tilewright.lower.buffers import Buffer
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.sym import Int

STREAMS = 4
"""The runs of memory that a packed matrix is dealt into."""
_PARTS = Op("parts")


@dataclass(frozen=True)
class PackedProduct(Product):
    places: tuple[Term, ...]
    """For each sum, a load of the first byte of its right operand's blocks."""


class Packing(NamedTuple):
    """The arguments of the nest's root are the code and the factors. Its last loops are the
    columns and the depth."""

    nest: Nest
    layout: Layout
    low: int


class _Choice(NamedTuple):
    """Which matrix of a stack: `number`, plus the index `picked`, which counts `each` matrices."""

    number: Int = 0
    picked: Term | None = None
    each: int = 0

    @property
    def key(self) -> Hashable:
        """Each gather has its own copy of an index's check."""
        terms = self.picked.walk() if self.picked else ()
        return self.number, self.each, *((x.op, x.dtype, x.access, x.value) for x in terms)


class Packer:
    """The packed quantized weights of one program."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.packings: dict[Hashable, Packing] = {}

    def bind(self, product: Product) -> PackedProduct | None:
        for turned in (product, product.transposed()):
            plans = find_plans(turned, self.isa, is_packed=True) if turned.reads_weights else None
            found = [self._packing(turned, plan) for plan in plans or ()]
            if found and all(found):
                places = tuple(self._place(turned, *each) for each in found if each)
                return PackedProduct(
                    turned.nest, turned.row, turned.column, turned.is_swapped, places
                )
        return None

    def _packing(self, product: Product, plan: Plan) -> tuple[Packing, list[int], _Choice] | None:
        root = Term(_PARTS, DType.u8, (plan.right.code, *plan.varying))
        nest, matrix = replace(product.nest, root=root), [product.column, product.depth]
        changes, choices, counts = {}, {}, []
        for load in _matrix_loads(root, nest, matrix):
            if not (found := _stacked(load, nest)):
                return None
            changes[load], choice, count = found
            if count:
                choices[choice.key] = choice
                counts.append(count)
        nest = replace(nest, extents=(*nest.extents, min(counts, default=1)))
        root = _replaced(root, changes, len(nest.extents))
        nest = replace(nest, root=root, out=Access(None, DType.u8, 0, (None,) * len(nest.extents)))
        batch = [axis for axis in product.batch if axis in nest.axes[root]]
        nest = nest.with_loops([len(nest.extents) - 1, *batch, *matrix])
        if len(choices) > 1 or 0 in nest.extents or sym.free_vars([nest.extents, nest.accesses]):
            return None
        *outer, columns, depth = map(sym.upper_bound, nest.extents)
        column_bytes = depth // plan.layout.length * plan.layout.bytes // self.isa.lanes
        size = -(-columns // self.isa.lanes) * self.isa.lanes * column_bytes
        strides = [size * step for step in sym.row_major(outer)]
        held = sum(sym.upper_bound(buffer.bytes) for buffer in nest.buffers)
        overlap = outer[0] > 1 and math.prod(outer) * columns * column_bytes > 2 * held
        if overlap or not all(buffer.is_constant for buffer in nest.buffers):
            return None
        out = Access(Buffer("packed", [outer[0] * strides[0]]), DType.u8, 0, (*strides, 0, 0))
        packing = Packing(replace(nest, reduced=(), out=out), plan.layout, plan.right.low)
        return packing, batch, next(iter(choices.values()), _Choice())

    def _place(self, product: Product, packing: Packing, batch: list[int], choice: _Choice) -> Term:
        key = (*packing.nest.buffers[:-1], *Fingerprint(packing).tokens)
        out = self.packings.setdefault(key, packing).nest.out
        strides = dict(zip(batch, out.strides[1:], strict=False))
        own = tuple(map(strides.get, range(len(product.nest.extents))))
        access = out._replace(offset=choice.number * out.step(0), strides=own)
        index = (choice.picked,) if choice.picked else ()
        return Term(LOAD, DType.u8, index, access, choice.each * out.step(0))


def _matrix_loads(term: Term, nest: Nest, matrix: Sequence[int]) -> list[Term]:
    """Those whose index, if they have one, is the same for a whole matrix."""
    if term.op is LOAD and all(nest.axes[index].isdisjoint(matrix) for index in term.args):
        return [term]
    return [load for arg in term.args for load in _matrix_loads(arg, nest, matrix)]


def _replaced(root: Term, changes: dict[Term, Term], loops: int) -> Term:
    """With the changes made, and every access given that many loops."""

    def longer(access: Access) -> Access:
        return access._replace(strides=(*access.strides, None)[:loops])

    blank = Access(None, DType.u8, 0, ())
    return Nest((), (), root, blank).replacing(changes).with_accesses(longer).root


def _stacked(load: Term, nest: Nest) -> tuple[Term, _Choice, int] | None:
    """The load with one more loop in place of what picks its matrix; that choice; and
    how many matrices there are, or 0 if there is no choice."""
    access = load.access
    assert access is not None and access.buffer is not None
    if access.guards or sym.free_vars([access.strides, access.jumps]):
        return None
    first = sym.terms_of(access.offset).get((), 0)
    moved, by_index = access.offset - first, load.value if load.args else 0
    if not isinstance(by_index, int):
        return None
    if not (stride := math.gcd(by_index, *sym.terms_of(moved).values())):
        return replace(load, args=()), _Choice(), 0
    if first < 0 or by_index < 0 or (first >= stride and sym.lower_bound(moved) < 0):
        return None
    reach = sum(_reach(access, axis, sym.upper_bound(nest.extents[axis])) for axis in access.axes)
    room = sym.upper_bound(access.buffer.bytes) // access.dtype.itemsize - 1 - first - reach
    if room < 0:
        return None
    own = access._replace(offset=first, strides=(*access.strides, stride))
    choice = _Choice(sym.floordiv(moved, stride), next(iter(load.args), None), by_index // stride)
    return Term(LOAD, load.dtype, access=own), choice, int(room) // stride + 1


def _reach(access: Access, axis: int, extent: int) -> float:
    """How far a loop moves an access at most. It is infinite if that is not known."""
    if not all(jump.counts(axis) for jump in access.jumps if axis in jump.counter.axes):
        return math.inf
    reach = 0
    for (place, stride), (end, _) in itertools.pairwise([*access.digits(axis), (extent, 0)]):
        if end % place or sym.lower_bound(stride) < 0:
            return math.inf
        reach += (end // place - 1) * sym.upper_bound(stride)
    return reach


def packing_kernel(packing: Packing, isa: Isa, choices: SweepChoices) -> KernelText:
    nest, layout, low = packing
    *outer, column, depth = range(len(nest.extents))
    body, (code, *factors) = Body(nest, isa, column), nest.root.args
    columns, length = body.extent(column), layout.length
    vectors = f"tw_ceildiv({columns}, {FULL})"
    blocks = sym.upper_bound(nest.extents[depth]) // length
    with body.units(outer, vector=vectors):
        start, place = body.position(nest.out), f"tw_dealt(vector, {vectors}, {STREAMS})"
        body.add(
            f"const int64_t column = vector * {FULL}, count = tw_min({FULL}, {columns} - column);",
            f"char *to = (char *)({start}) + {place} * {blocks * layout.bytes};",
        )
        header = (
            f"for (int64_t at = 0; at < {blocks * length}; at += {length}, to += {layout.bytes})"
        )
        with body.block(header):
            body.add(f"tw_v32 codes[{length}], words[{layout.bits * length // 32}] = {{0}};")
            _find_codes(body, code, length)
            codes = enumerate(packed_fields(layout.bits, 32, layout.slots).codes)
            rows = [f"{{{at}, {', '.join(map(str, x))}}}" for at, own in codes for x in own]
            sizes = f"{len(rows)}, {layout.bits}, {length}"
            body.add(
                f"static const uint8_t fields[][5] = {{{', '.join(rows)}}};",
                f"tw_pack_codes(words, codes, fields, {sizes}, {low});",
            )
            body.add("__builtin_memcpy(to, words, sizeof words);")
            with body.block("", {column: "column"}, "count"):
                store_factors(body, layout, factors, depth)
    return sweep.launch(body, choices, [body.points(outer), vectors], "0")


def _find_codes(body: Body, code: Term, length: int) -> None:
    """Fills `codes` with a vector of columns for each position, reading along the nearer axis."""
    column, depth = range(len(body.nest.extents))[-2:]

    def value() -> str:
        own = body.value(code)
        if code.dtype.is_float and code.dtype.bits <= 8:
            return f"tw_widen8({spelling.encode(code.dtype, own)})"
        return f"(tw_v32){spelling.cast(code.dtype, DType.i32, own)}"

    accesses: Sequence[Access] = [x.access for x in loads(code) if x.access]
    if any(access.pitch(column) == 1 for access in accesses):
        header = f"for (int j = 0; j < {length}; j++)"
        with body.block(header, {column: "column", depth: "(at + j)"}, "count"):
            body.add(f"codes[j] = {value()};")
        return
    with body.along(depth), body.block(f"for (int j = 0; j < {length}; j += {FULL})"):
        indices = {column: "(column + tw_min(c, count - 1))", depth: "(at + j)"}
        with body.block(f"for (int c = 0; c < {FULL}; c++)", indices):
            body.add(f"codes[j + c] = {value()};")
        body.add("tw_transpose((tw_vf *)codes + j);")
