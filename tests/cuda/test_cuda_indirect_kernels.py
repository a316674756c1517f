"""The kernels that load through an index, against NumPy. What they must not read is NaN."""

import functools

import numpy as np
import pytest
from gpus import opcodes, simulate
from programs import close, normal

import tilewright as tw
from tilewright import kernels

H200 = "nvidia.h200_sxm"
half = functools.partial(normal, dtype=np.float16)
i32 = functools.partial(np.array, dtype=np.int32)


@pytest.fixture(params=["cpu", "nvidia.a100_sxm", H200])
def target(request):
    return request.param


def compiled(program, target):
    return tw.compile(program) if target == "cpu" else simulate(program, target)


def assert_pipelined(f, target):
    if target != "cpu":
        wanted = "cp.async.bulk.tensor" if target == H200 else "cp.async.wait_group"
        assert any(opcode.startswith(wanted) for opcode in opcodes(f))


def attend(q, k, v, sees=True, scale=None):
    """Tensors are (position, head, feature). A query that sees nothing gives 0."""
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = np.einsum("qhd,khd->hqk", q.astype(float), k) * (scale or q.shape[2] ** -0.5)
    mass = np.exp(logits) * sees
    return np.einsum("hqk,khd->qhd", mass / np.maximum(mass.sum(2, keepdims=True), 1e-99), v)


def in_pages(sequences, page):
    """A shuffled pool and its table."""
    counts = [-(-len(x) // page) for x in sequences]
    free = [*np.random.default_rng(0).permutation(sum(counts) + 1)]
    pool = np.full((len(free), page, *sequences[0].shape[1:]), np.nan, np.float16)
    table = np.full((len(sequences), max(counts)), -1, np.int32)
    for row, x, count in zip(table, sequences, counts, strict=True):
        row[:count] = [free.pop() for _ in range(count)]
        at = np.arange(len(x))
        pool[row[at // page], at % page] = x
    return pool, table


def test_paged_decode(target):
    page, lengths = 128 if target == H200 else 16, [300, 0, 64, 1]
    f = compiled(kernels.paged_decode(4, 2, 64, page=page, splits=2), target)
    q = half(len(lengths), 1, 4, 64)
    ks, vs = ([half(n, 2, 64, seed=seed) for n in lengths] for seed in (1, 2))
    (k, table), (v, _) = in_pages(ks, page), in_pages(vs, page)
    close(f(q, k, v, table, i32(lengths)), [*map(attend, q, ks, vs)], 3e-3)
    assert_pipelined(f, target)
    with pytest.raises(tw.ExecutionError, match="a length must be from 0"):
        f(q, k, v, table, i32([385, 0, 0, 0]))
    table[0, 1] = 77
    with pytest.raises(tw.ExecutionError, match=f"index 77 is out of range .* {len(k)} elements"):
        f(q, k, v, table, i32(lengths))


def test_latent_decode(target):
    lengths = [200, 0, 7]
    f = compiled(kernels.latent_decode(64, 64, 64, "f16", scale=0.1, splits=1), target)
    q, caches = half(3, 1, 64, 128), [half(n, 128) for n in lengths]
    kv, table = in_pages(caches, 64)
    expected = [
        attend(x, c[:, None], c[:, None, :64], scale=0.1) for x, c in zip(q, caches, strict=True)
    ]
    close(f(q, kv, table, i32(lengths)), expected, 3e-3)
    assert_pipelined(f, target)
    table[0, 1] = -5
    with pytest.raises(tw.ExecutionError, match="index -5 is out of range"):
        f(q, kv, table, i32(lengths))


def test_grouped_matmul(target):
    f = compiled(kernels.grouped_matmul(5, 72, 96, "f16", (64, 64, 32)), target)
    x, w = half(200, 96), half(5, 72, 96)
    for offsets in ([0, 0, 130, 131, 131, 200], [0, 64, 64, 100, 128, 129], [0] * 6):
        expected = np.zeros((200, 72))
        for own, rows in zip(w, map(slice, offsets, offsets[1:]), strict=True):
            expected[rows] = x[rows].astype(float) @ own.T
        close(f(x, w, i32(offsets)), expected, 1e-2)
        if offsets[-1]:
            assert_pipelined(f, target)
    assert len(f.kernels) == 1 or target == "cpu"
    for offsets, words in (([1] * 6, "start at 0"), ([0] * 5 + [201], "within the rows")):
        with pytest.raises(tw.ExecutionError, match=words):
            f(x, w, i32(offsets))


def test_ragged_attention(target):
    f = compiled(kernels.ragged_attention(2, 1, 32, tiles=(64, 32)), target)
    offsets = [0, 3, 3, 153, 217, 250]
    q, k, v = half(250, 2, 32), half(250, 1, 32, seed=1), half(250, 1, 32, seed=2)
    v[153:217] = np.nan  # one sequence's values must not reach its neighbours
    parts = map(slice, offsets, offsets[1:])
    expected = [attend(q[x], k[x], v[x], np.tri(x.stop - x.start)) for x in parts]
    close(f(q, k, v, i32(offsets)), np.concatenate(expected), 3e-3)
    assert_pipelined(f, target)
    with pytest.raises(tw.ExecutionError, match="the last offset"):
        f(q, k, v, i32([0, 249]))


def test_block_sparse_attention(target):
    f = compiled(kernels.block_sparse_attention(2, 1, 32, tiles=(64, 32)), target)
    q, k, v = half(1, 150, 2, 32), half(1, 150, 1, 32, seed=1), half(1, 150, 1, 32, seed=2)
    lists = [[[1, 0], [], [4, 0, 2, 3]], [[1], [4, 2], [3]]]
    chosen, counts = np.full((1, 2, 3, 4), -1, np.int32), i32([[[*map(len, x)] for x in lists]])
    sees = np.zeros((2, 192, 160))
    for head, block in np.ndindex(2, 3):
        for at, seen in enumerate(lists[head][block]):
            chosen[0, head, block, at] = seen
            sees[head, 64 * block :][:64, 32 * seen :][:, :32] = 1
    expected = attend(q[0], k[0], v[0], sees[:, :150, :150] * np.tri(150))
    close(f(q, k, v, chosen, counts)[0], expected, 3e-3)
    assert_pipelined(f, target)
    counts[0, 0, 2] = 9
    with pytest.raises(tw.ExecutionError, match="a count must be"):
        f(q, k, v, chosen, counts)
    with pytest.raises(tw.ExecutionError, match="index -32 is out of range"):
        f(q, k, v, chosen, np.minimum(counts + 1, 4))
