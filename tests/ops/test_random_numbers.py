"""Random numbers are Philox's, whatever the back end and however the tensor is cut."""

import numpy as np
import pytest
from gpus import on_every_build
from op_harness import compiled_everywhere, program, refused

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, func, tf

ONES = 0xFFFFFFFF
PI = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)


def philox(counter, key):
    """In Python's integers."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def words(shape, seed, offset=0, word=0):
    key = divmod(seed % 2**64, 2**32)[::-1]
    counters = (divmod((offset + i) % 2**64, 2**32)[::-1] for i in range(int(np.prod(shape))))
    return np.array([philox((*x, 0, 0), key)[word] for x in counters], "u4").reshape(shape)


def test_the_generator_gives_the_known_answers_of_random123():
    assert philox([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox([ONES] * 4, [ONES] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    assert philox(*PI) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
    assert tw.interpret(program(lambda x: tf.random_bits((), x), ((), "i32")))(0) == 0x6627E8D5


N = DimVar("n", 1, 100)


@func
def draws(x: Tensor[(N, 7), "f32"], seed: Tensor[(), "i64"], rows: Tensor[(N, 1), "i32"]):
    return (
        tf.random_bits(x.shape, seed, 2**32 - 5),
        tf.uniform(x.shape, 2**64 - 3, seed),
        tf.uniform(Tensor[(N, 7), "bf16"], N),
        tf.normal(x.shape, seed) + x,
        tf.random_bits(x.shape, rows),
    )


@on_every_build
def test_every_back_end_draws_the_same(build):
    shape, seed, rows = (5, 7), -0x123456789AB, np.arange(-2, 3, dtype="i4")[:, None]
    bits, fine, coarse, normal, by_row = build(draws, dims={"n": 5})(
        np.zeros(shape, "f4"), np.int64(seed), rows
    )
    assert bits.dtype == np.uint32 and np.array_equal(bits, words(shape, seed, 2**32 - 5))
    assert np.array_equal(fine, (words(shape, -3, seed) >> 8) / 2**24)
    assert np.array_equal(coarse.astype("f4"), (words(shape, 5) >> 24) / 2**8)
    radius = np.sqrt(-2 * np.log(((words(shape, seed) >> 1) + 0.5) / 2**31))
    angle = 2 * np.pi * (words(shape, seed, word=1) >> 8) / 2**24
    assert np.allclose(normal, radius * np.cos(angle), atol=1e-5)
    assert np.array_equal(by_row, [words(7, int(x), 7 * r) for r, x in enumerate(rows.flat)])


@compiled_everywhere
def test_every_instruction_set_draws_the_same(build):
    bits = build(program(lambda x: tf.random_bits(37, x, -9), ((), "u64")))(np.uint64(2**63 + 1))
    assert np.array_equal(bits, words(37, 2**63 + 1, -9))


@func
def in_parts(x: Tensor[(21, 10), "u32"]):
    with Mesh(("cta",), layout=(3,), names=("b",)) as m:
        top = m.b * 8
        x[top : top + 8] = tf.random_bits(x[top : top + 8].shape, 11, top * 10)
        split = tf.random_bits(Tensor[(21 @ m.b, 10), "u32", "smem"], 11)
        return x, tf.reshard(split, (21, 10), "gmem")


@on_every_build
def test_units_draw_their_parts_of_one_tensor(build):
    for result in build(in_parts)(np.zeros((21, 10), "u4")):
        assert np.array_equal(result, words((21, 10), 11))


def test_dropout_is_one_kernel_that_moves_only_its_tensors():
    body = lambda x: tf.where(tf.uniform(x.shape, 1) < 0.25, 0.0, x)  # noqa: E731
    dropout, target = program(body, ((256, 512), "f32")), "nvidia.h200_sxm"
    compiled = tw.compile(dropout)
    assert len(compiled.kernels) == 1
    assert abs(compiled(np.ones((256, 512), "f4")).mean() - 0.75) < 0.005
    totals = tw.analyze(dropout, target=target, stage="scheduled").to_dict()["totals"]
    assert totals["gmem_read_bytes"] == totals["gmem_write_bytes"] == 256 * 512 * 4
    alone = program(lambda x: tf.normal((256, 512), 1), ((), "f32"))
    totals = tw.analyze(alone, target=target).to_dict()["totals"]
    assert (totals["gmem_read_bytes"], totals["gmem_write_bytes"]) == (0, 256 * 512 * 4)
    values = tw.interpret(alone)(0.0)
    assert np.allclose([np.mean(values**n) for n in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.06)


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("cannot draw i32", lambda x: tf.uniform(Tensor[(4,), "i32"], 0)),
        ("seed of a random op.* does not take f32", lambda x: tf.normal(4, 0.5)),
        ("does not fit", lambda x: tf.uniform(4, 2**64)),
        (r"do not fit \(1,\)", lambda x: tf.uniform(1, x)),
    ],
)
def test_refusals(message, body):
    refused(message, body, ((4,), "i32"))
