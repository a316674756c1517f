"""Gathers, scatters and cache updates against NumPy."""

import numpy as np
import pytest
from op_harness import M, N, draw, program, refused, same, table

import tilewright as tw
from tilewright import Tensor, func, tf


def indices(limit, *shape, dtype="i4"):
    return np.random.default_rng(shape).integers(0, limit, shape, dtype)


def filled(x, index):
    rows = [x[at] if 0 <= at < len(x) else np.full_like(x, 9, shape=5) for at in index]
    return np.array(rows, x.dtype).reshape(-1, 5)


@pytest.mark.parametrize("dtype", ["f32", "u8"])
def test_gathers(backend, dtype):
    cases = {
        "rows": (lambda x, i: tf.index_select(x, i[:, 0]), lambda x, i: x[i[:, 0]]),
        "columns": (lambda x, i: tf.index_select(x, i[:, 1], -1), lambda x, i: x[:, i[:, 1]]),
        "subscript": (lambda x, i: x[i],) * 2,
        "along 0": (
            lambda x, i: tf.take_along_axis(x, i, 0),
            lambda x, i: np.take_along_axis(x, i, 0),
        ),
        "along 1": (
            lambda x, i: tf.take_along_axis(x, i.T[:1]),
            lambda x, i: np.take_along_axis(x, i.T[:1], 1),
        ),
    }
    check = table(backend, cases, ((7, 5), dtype), ((N, 5), "i32"))
    for count in (0, 1, 19):
        check(draw(dtype, 7, 5), indices(5, count, 5))


@pytest.mark.parametrize("index_dtype", ["i8", "u64"])
def test_an_index_out_of_range_gives_the_fill_value(backend, index_dtype):
    cases = {"filled": (lambda x, i: tf.index_select(x, i, 0, fill_value=9), filled)}
    check = table(backend, cases, ((M, 5), "f32"), ((N,), index_dtype))
    index = np.append(draw(index_dtype, 5), np.arange(-2, 6).astype(draw(index_dtype).dtype))
    for rows in (0, 1, 4):
        check(draw("f32", rows, 5), index)


def scattered(dst, index, src, adds):
    result = dst.copy()
    for at, row in zip(index, src, strict=True):
        result[at] = result[at] + row if adds else row
    return result


@pytest.mark.parametrize("dtype", ["f32", "bf16", "i8"])
def test_scatters_go_in_order(backend, dtype):
    def body(dst, index, src):
        across = tf.index_add(dst.T, index, src.T, -1).T
        return tf.index_add(dst, index, src), across, tf.index_copy(dst, index, src), dst

    f = backend(program(body, ((M, 19), dtype), ((N,), "i64"), ((N, 19), dtype)))
    for rows, count in [(0, 0), (4, 0), (1, 3), (6, 25)]:
        given = draw(dtype, rows, 19), indices(rows or 1, count, dtype="i8"), draw(dtype, count, 19)
        dst, index, src = given
        wide = np.float32 if dtype == "bf16" else dst.dtype
        added = scattered(dst.astype(wide), index, src.astype(wide), adds=True).astype(dst.dtype)
        copied = scattered(*given, adds=False)
        for result, wanted in zip(f(*given), (added, added, copied, given[0].copy()), strict=True):
            same(result, wanted)


@pytest.mark.parametrize(
    "body",
    [
        tf.index_select,
        tf.take_along_axis,
        lambda x, i: tf.index_add(x, i, x),
        lambda x, i: tf.index_copy(x, i, x),
    ],
)
def test_an_index_out_of_range_is_an_error(backend, body):
    f = backend(program(body, ((3,), "f32"), ((3,), "i64")))
    for index in (-1, 3, 2**62):
        with pytest.raises(tw.TilewrightError, match=f"index {index} is out of range"):
            f(draw("f32", 3), np.array([0, index, 1]))


@func
def update(
    cache: Tensor[(2, 8, 2, 3), "f32"],
    at: Tensor[(), "i32"],
    s: Tensor[(1,), "i32"],
    new: Tensor[(2, 4, 2, 3), "f32"],
):
    return tf.cache_update(cache, at, s, new)


def test_cache_update(backend):
    f, cache, new = backend(update), draw("f32", 2, 8, 2, 3), draw("f32", 2, 4, 2, 3)
    for at, rows in [(0, 4), (7, 1), (3, 2), (8, 0)]:
        expected = cache.copy()
        expected[:, at : at + rows] = new[:, :rows]
        same(f(cache, at, np.array([rows], "i4"), new), expected)
    for at, rows in [(-1, 1), (7, 2), (0, 5), (2, -1)]:
        with pytest.raises(
            tw.TilewrightError, match=f"write {rows} of 4 new rows at row {at} of 8"
        ):
            f(cache, at, np.array([rows], "i4"), new)


def test_a_donated_cache_is_updated_in_place():
    assert len(tw.compile(update, donate=("cache",)).kernels) == 1


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("must have one axis", lambda x, i: tf.index_select(x, i[None])),
        ("does not take f32", lambda x, i: tf.index_select(x, x[0])),
        ("a fill value must be a constant", lambda x, i: tf.index_select(x, i, 0, x)),
        ("does not have the rank", lambda x, i: tf.take_along_axis(x, i)),
        (r"needs new data of shape \(2, 4\)", lambda x, i: tf.index_add(x, i, x)),
        ("one dtype", lambda x, i: tf.index_copy(x[0], i, i)),
        ("needs new data", lambda x, i: tf.cache_update(x, 0, 1, x[:2])),
        ("cannot write 2 of 4 new rows at row 3", lambda x, i: tf.cache_update(x, 3, 2, x)),
    ],
)
def test_refusals(message, body):
    refused(message, body, ((3, 4), "f32"), ((2,), "i32"))
