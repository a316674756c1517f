"""Open dimensions are solved from the sizes of arrays."""

import itertools

import pytest

from tilewright import sym
from tilewright.errors import ArgumentError
from tilewright.runtime.dims import SizedAxis, solve

M = sym.Var("m", 0, 9, sym.VarKind.DIM)
N = sym.Var("n", 1, 12, sym.VarKind.DIM)


def axes(extents, sizes):
    pairs = enumerate(zip(extents, sizes, strict=True))
    return [SizedAxis(extent, size, "argument `x`", at, None) for at, (extent, size) in pairs]


@pytest.mark.parametrize(
    "extents",
    [
        (2 * N + 1,),
        (20 - N,),
        (N * N,),
        (sym.ceildiv(N, 4),),
        (M + N, M),
        (M * N, M),
        (M + N, M + 2 * N),
        (N // 4, N % 4),
        (M + N, M * N),
    ],
    ids=str,
)
def test_agrees_with_trying_every_value(extents):
    unknowns = [var for var in (M, N) if var in sym.free_vars(extents)]
    solutions = {}
    for values in itertools.product(*(range(var.lo, var.hi + 1) for var in unknowns)):
        point = dict(zip(unknowns, values, strict=True))
        solutions.setdefault(tuple(sym.evaluate(e, point) for e in extents), []).append(point)
    for sizes in itertools.product(range(14), repeat=len(extents)):
        if sizes not in solutions:
            with pytest.raises(ArgumentError, match="argument `x`"):
                solve(axes(extents, sizes))
        elif len(solutions[sizes]) == 1:
            assert [solve(axes(extents, sizes))] == solutions[sizes]
        else:
            assert len(solve(axes(extents, sizes))) < len(unknowns)


def test_a_wide_range_is_searched_by_halves():
    big = sym.Var("big", 1, 2**40, sym.VarKind.DIM)
    assert solve(axes([big * big], [1_000_003**2])) == {big: 1_000_003}
