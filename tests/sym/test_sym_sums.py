"""Closed-form sums against plain loops."""

import random

import pytest

from tilewright import sym
from tilewright.sym import Var, VarKind
from tilewright.sym.relax import bound
from tilewright.sym.sums import Range, total

N = Var("n", 0, 1 << 40, VarKind.DIM)


def loop(start, stop, step=1):
    lo, hi = (start, stop - 1) if step > 0 else (stop + 1, start)
    return Range(Var("t", lo, hi, VarKind.LOOP), start, stop, step)


def added(value, ranges, bindings):
    if not ranges:
        return sym.evaluate(value, bindings)
    var, *bounds = ranges[0]
    points = range(*(sym.evaluate(bound, bindings) for bound in bounds))
    return sum(added(value, ranges[1:], bindings | {var: point}) for point in points)


def window(size, room):
    return sym.maximum(0, sym.minimum(size, room))


def random_nest(rng, n):
    """Tiled, triangular, strided and reversed loops, and a product of extents and conditions."""
    ranges = []
    for _ in range(rng.randint(1, 3)):
        outer = rng.choice(ranges).var if ranges else 0
        step = rng.choice([1, 2, 3, 8, 16])
        shapes = [(0, n, step), (0, outer + step, step), (outer, n, step), (n - 1, outer, -step)]
        shapes += [(0, rng.choice([2, 4]), 1), (outer, sym.minimum(outer + 16, n), 6)]
        ranges.append(loop(*rng.choice(shapes)))
    value = 1
    for _ in range(rng.randint(0, 2)):
        a, b = (rng.choice(ranges).var for _ in range(2))
        size = rng.choice([2, 3, 8, 16])
        factors = [window(size, n - a), window(size, n - a - 2 * b), sym.less(a, b), a + 1]
        factors += [sym.equal(a % 3, 1), window(size, n - (a // 4) * size), sym.maximum(a, size)]
        value = value * rng.choice(factors)
    return value, tuple(ranges)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_open", [False, True])
def test_random_nests(seed, is_open):
    rng = random.Random(seed)
    exact = 0
    for _ in range(25):
        sizes = [rng.randint(0, 30) for _ in range(3)] if is_open else [rng.randint(30, 50)]
        value, ranges = random_nest(rng, N if is_open else sizes[0])
        found = total(value, ranges)
        exact += found.exact
        for size in sizes:
            got, expected = sym.evaluate(found.value, {N: size}), added(value, ranges, {N: size})
            assert got == expected if found.exact else got >= expected, (value, ranges, size)
    assert exact >= (20 if is_open else 25)


def test_tiles_cover_their_axis():
    tiles = loop(0, N, 16)
    parts = loop(tiles.var, sym.minimum(tiles.var + 16, N), 6)
    assert total(window(16, N - tiles.var), (tiles,)) == (N, True)
    extent = window(6, sym.minimum(tiles.var + 16, N) - parts.var)
    assert sym.evaluate(total(extent, (tiles, parts)).value, {N: 100}) == 100


@pytest.mark.parametrize("size", [N, 1000, 731])
def test_tiles_within_tiles_stay_exact_and_short(size):
    ranges, extent = (), size
    for step in (244, 82, 28, 10, 4):
        ranges += (loop(0, extent, step),)
        extent = sym.minimum(step, extent - ranges[-1].var)
    assert total(extent, ranges) == (size, True)
    trips = total(1, ranges)
    assert trips.exact and len(str(trips.value)) < 200
    for n in (0, 1, 243, 244, 245, 1000):
        assert eval(str(trips.value), {"n": n}) == added(1, ranges, {N: n})


def test_shifted_windows_meet_in_the_shortest():
    t = loop(0, 10**6, 7).var
    assert sym.minimum(*(window(7, N - t - shift) for shift in range(30))) == window(7, N - t - 29)


def test_units_that_take_turns_cover_the_axis():
    unit, sweep = loop(0, 4), loop(0, N, 128)
    assert total(window(32, N - sweep.var - 32 * unit.var), (unit, sweep)) == (N, True)


def test_a_huge_triangle():
    n = 10**12 + 7
    rows = loop(0, n)
    assert total(1, (rows, loop(0, rows.var + 1))) == (n * (n + 1) // 2, True)
    whole, rest = divmod(n, 1000)
    blocks = 1000 * whole * (whole + 1) // 2 + rest * (whole + 1)
    assert total(1, (rows, loop(0, rows.var + 1, 1000))) == (blocks, True)


def test_a_persistent_kernel_visits_each_ragged_tile_once():
    m, n = 10**6 + 1, 3999
    columns = -(-n // 128)
    unit = loop(0, 132)
    tiles = loop(unit.var, -(-m // 128) * columns, 132)
    area = window(128, m - tiles.var // columns * 128) * window(128, n - tiles.var % columns * 128)
    assert total(area, (unit, tiles)) == (m * n, True)


def test_no_closed_form_gives_a_marked_bound():
    steps = loop(1, 10**6)
    found = total(sym.floordiv(1000, steps.var), (steps,))
    assert not found.exact
    assert found.value >= sum(1000 // step for step in range(1, 1001))


def test_bounds_keep_the_known_variables():
    data = Var("d", -5, 20, VarKind.DATA)
    for value in (window(8, N - data), data * N - 3 * (data // 2), sym.less(data, N) * (data % 4)):
        low, high = (bound(value, {data}, above) for above in (False, True))
        for n in range(12):
            values = [sym.evaluate(value, {N: n, data: d}) for d in range(-5, 21)]
            assert sym.evaluate(low, {N: n}) <= min(values)
            assert sym.evaluate(high, {N: n}) >= max(values)
