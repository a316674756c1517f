"""`einsum`, as views, sums and matmuls of two operands at a time."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Builder, DType, Value
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.gather import take_along_axis
from tilewright.ops.generate import positions
from tilewright.ops.matmul import matmul
from tilewright.ops.reduce import SUM

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    value: Value
    labels: list[str]
    """One for each axis. Those of an ellipsis are -1, -2 and so on, from its end."""

    def axis(self, label: str) -> shapes.Axis:
        return shapes.axis_of(blocks.global_type(self.value.type), self.labels.index(label))

    def arranged(self, b: Builder, labels: Sequence[str]) -> Value:
        """With these axes. One that it lacks has size 1, as must one that is left out."""
        dims = [self.labels.index(x) if x in self.labels else None for x in labels]
        return views.permute(b, self.value, dims)


def einsum(b: Builder, spec: str, *operands: Value) -> Value:
    """As NumPy's. Of several operands, the pair with the cheapest product goes first."""
    values = [specs.tensor(x, "einsum") for x in operands]
    inputs, output = _parse(spec, [x.type.rank for x in values])
    shapes.same_dtype("einsum", [x.type.dtype for x in values])
    terms = [_distinct(b, spec, _Term(*pair)) for pair in zip(values, inputs, strict=True)]
    sizes: dict[str, int] = {}
    for label in dict.fromkeys(x for term in terms for x in term.labels):
        axes = [term.axis(label) for term in terms if label in term.labels]
        for other in axes:
            _common(spec, label, axes[0], other)
        sizes[label] = sym.upper_bound(axes[0][0])

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(terms[at].labels) for at in pair)
        return left.isdisjoint(right), math.prod(sizes[label] for label in left | right)

    while True:
        counts = Counter(itertools.chain(output, *(term.labels for term in terms)))
        terms = [_summed(b, x, [label for label in x.labels if counts[label] == 1]) for x in terms]
        if len(terms) == 1:
            return terms[0].arranged(b, output)
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        left, right = terms[first], terms.pop(second)
        depth = [x for x in left.labels if x in right.labels and counts[x] == 2]
        terms[first] = _product(b, left, right, depth, output)


def _refuse(spec: object, problem: str, help: str) -> NoReturn:
    raise ProgramError(f"`einsum` cannot take {specs.describe(spec)}: {problem}", help=help)


def _parse(spec: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    given, arrow, wanted = str(spec).replace(" ", "").partition("->")
    *terms, result = found = [*map(_SUBSCRIPTS.fullmatch, [*given.split(","), wanted])]
    if not isinstance(spec, str) or not all(found) or len(terms) != len(ranks):
        problem = f"it is not the subscripts of {len(ranks)} operands"
        _refuse(spec, problem, 'write a letter for each axis, as in `"...ij,jk->...ik"`')
    inputs, dots = [], list[str]()
    for term, rank in zip(filter(None, terms), ranks, strict=True):
        spare = rank - len(term[1] + term[3])
        if spare < 0 or (spare and not term[2]):
            problem = f"`{term[0]}` stands for a tensor of rank {rank}"
            _refuse(spec, problem, "write one letter for each axis, or `...` for the rest")
        own = [*map(str, range(-spare, 0))]
        inputs.append([*term[1], *own, *term[3]])
        dots = max(dots, own, key=len)
    counts = Counter(itertools.chain(*inputs))
    if not arrow:
        return inputs, [*dots, *sorted(x for x in counts if counts[x] == 1 and x not in dots)]
    assert result
    output = [*result[1], *dots, *result[3]]
    if len(set(output)) < len(output) or not set(output) <= set(counts) or (dots and not result[2]):
        problem = f"`{wanted}` is not the subscripts of a result"
        _refuse(spec, problem, "name letters of the operands once each, and `...` if they have it")
    return inputs, output


def _common(spec: str, label: str, one: shapes.Axis, two: shapes.Axis) -> shapes.Axis:
    if (axis := shapes.intersect(one, two)) is None:
        name = f"`{label}`" if label.isalpha() else f"axis {label} of `...`"
        _refuse(spec, f"{name} has the sizes {one[0]} and {two[0]}", "give one label one size")
    return axis


def _distinct(b: Builder, spec: str, term: _Term) -> _Term:
    """The diagonal along each repeated label, without the axes of size 1, which broadcast."""
    x, labels = term.value, [*term.labels]
    while repeated := [label for label in labels if labels.count(label) > 1]:
        x = blocks.settle(b, x)
        kept, gone, *_ = (dim for dim, label in enumerate(labels) if label == repeated[0])
        axis = _common(spec, repeated[0], *(shapes.axis_of(x.type, dim) for dim in (kept, gone)))
        x = views.window(b, x, x.type.resized(kept, *axis))
        x = take_along_axis(b, x, positions(b, x.type, kept, DType.i64), gone)
        x = views.permute(b, x, [dim for dim in range(len(labels)) if dim != gone])
        del labels[gone]
    term = _Term(x, labels)
    labels = [label for label in labels if term.axis(label) != (1, 1)]
    units = [dim for dim, label in enumerate(term.labels) if label not in labels]
    return _Term(term._replace(value=blocks.settle(b, x, units)).arranged(b, labels), labels)


def _summed(b: Builder, term: _Term, labels: Collection[str]) -> _Term:
    if not labels:
        return term
    total = SUM(b, term.value, [*map(term.labels.index, labels)])
    return _Term(total, [label for label in term.labels if label not in labels])


def _product(
    b: Builder, left: _Term, right: _Term, depth: list[str], output: Sequence[str]
) -> _Term:
    """Sums over `depth`, or over its longest axis where they cannot be merged. Further rows and
    columns are batch axes that one side repeats, which the back ends take for what they are.
    Where there are several of all three, each group is merged, so that a tile can be whole."""
    labels = [x for x in dict.fromkeys([*output, *left.labels, *right.labels]) if x not in depth]
    labels = [x for x in labels if x in left.labels or x in right.labels]
    if not depth:
        return _Term(ew.MUL(b, left.arranged(b, labels), right.arranged(b, labels)), labels)
    if labels and labels[-1] not in right.labels:  # so that the result needs no transpose
        left, right = right, left
    types = [term.value.type for term in (left, right)]
    if any(type.shape != type.extents or type.layout.blocks for type in types):
        longest = max(depth, key=lambda label: sym.upper_bound(left.axis(label)[0]))
        labels, depth = [*(x for x in depth if x != longest), *labels], [longest]
    groups = [[x for x in labels if x not in other.labels] for other in (right, left)]
    row, column = groups if all(x[1:] for x in (depth, *groups)) else (x[-1:] for x in groups)
    batch = [x for x in labels if x not in row + column]
    sides, at = [], len(batch)
    for term, own in ((left, row), (right, column)):
        x = term.arranged(b, [*batch, *(own or ["none"]), *depth])
        for dim, count in ((at, len(own)), (at + 1, len(depth))):
            size = sym.product(x.type.extents[dim : dim + count])
            x = views.regroup(b, x, dim, count, [size]) if count > 1 else x
        sides.append(x)
    product = matmul(b, sides[0], sides[1], b_layout="NK")
    for dim, term, own in ((at + 1, right, column), (at, left, row)) if row[1:] else ():
        product = views.regroup(b, product, dim, 1, [term.axis(x)[1] for x in own])
    made = _Term(product, [*batch, *(row or ["row"]), *(column or ["column"])])
    return _Term(made.arranged(b, labels), labels)
