"""`bitcast` between widths, 4-bit dtypes and block scales."""

import functools

import ml_dtypes
import numpy as np
import pytest
from gpus import simulate
from numpy.testing import assert_allclose, assert_array_equal
from op_harness import M, draw, numpy_dtype, program, refused, run

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, ceildiv, func, tf

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
VALUES = {"u4": np.arange(16.0), "i4": np.r_[0:8, -8:0] * 1.0, "f4e2m1": E2M1}
BUILDS = {"interpreter": tw.interpret, "cpu": tw.compile, "cuda": simulate}
everywhere = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def codes(packed):
    return np.stack([packed % 16, packed // 16], -1).reshape(*packed.shape[:-1], -1)


def same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@everywhere
def test_bitcast_is_numpys_view(build):
    wider = ("i8", "i16", "f32", "u64")

    def body(x, y, z):
        return (
            *[tf.bitcast(x, name) for name in wider],
            *[tf.bitcast(y, name) for name in ("u8", "i16", "i64")],
            *[tf.bitcast(z, name) for name in ("u8", "u16", "u32")],
            tf.bitcast(x[:, 1:37], "u32"),
            tf.bitcast(tf.transpose(x)[:, :4], "i16"),
            tf.bitcast(z * 2.0, "i16"),
            tf.bitcast(tf.bitcast(z * 2.0, "u16") ^ 0x8000, "f16"),
            tf.bitcast(x > 9, "u16"),
        )

    x, y, z = draw("u8", 5, 72), draw("f32", 3, 38), draw("u16", 3, 38).view("f2")
    z[0, :2] = np.array([0x7C01, 0xFE55], "u2").view("f2")
    with np.errstate(all="ignore"):
        *exact, doubled, negated, flags = run(build, body, x, y, z)
        is_number = ~np.isnan(z)
        same_bits(doubled[is_number], (z * 2).view("i2")[is_number])
        same_bits(negated[is_number], -(z * 2)[is_number])
    expected = [
        *(x.view(numpy_dtype(name)) for name in wider),
        *map(y.view, ("u1", "i2", "i8")),
        *map(z.view, ("u1", "u2", "u4")),
        x[:, 1:37].copy().view("u4"),
        x.T[:, :4].copy().view("i2"),
    ]
    for pair in zip([*exact, flags], [*expected, (x > 9).view("u2")], strict=True):
        same_bits(*pair)


@everywhere
def test_every_byte_unpacks_and_packs_again(build):
    kinds = [(name, to) for name in VALUES for to in ("f32", "f16", "bf16")]

    def body(x, words):
        return (
            *[tf.cast(tf.bitcast(x, name), to) for name, to in kinds],
            *[tf.bitcast(tf.bitcast(x, name), "u8") for name in VALUES],
            tf.cast(tf.bitcast(words, "i4"), "i32"),
            tf.bitcast(tf.bitcast(tf.bitcast(x[:, :16], "i4"), "f4e2m1"), "u32"),
        )

    x, words = np.arange(280).astype("u1").reshape(4, 70), draw("u64", 3, 5)
    *results, of_words, repacked = run(build, body, x, words)
    for (name, to), result in zip(kinds, results, strict=False):
        same_bits(result, VALUES[name][codes(x)].astype(numpy_dtype(to)))
    for result in results[len(kinds) :]:
        same_bits(result, x)
    assert_array_equal(of_words, VALUES["i4"][codes(words.view("u1"))])
    same_bits(repacked, x[:, :16].copy().view("u4"))


@everywhere
def test_a_cast_to_four_bits_saturates_a_float_and_wraps_an_integer(build):
    def body(x, n):
        return tuple([tf.cast(tf.cast(y, to), "i32") for y in (x, n) for to in ("i4", "u4")])

    x, n = np.float32([-99, -7.9, -0.5, 7.9, 15.5, np.nan]), np.int32([-9, -1, 7, 8, 16, 300])
    expected = (
        [-8, -7, 0, 7, 7, 0],
        [0, 0, 0, 7, 15, 0],
        [7, -1, 7, -8, 0, -4],
        [7, 15, 7, 8, 0, 12],
    )
    assert_array_equal(run(build, body, x, n), expected)


@everywhere
def test_dequant_gives_each_block_its_scale(build):
    def body(w, s, z):
        signed, small = tf.bitcast(w, "i4"), tf.cast(s, "fp8e4m3")
        return (
            tf.dequant(tf.bitcast(w, "u4"), s, tf.bitcast(z, "u4"), dtype="f16"),
            tf.dequant(tf.bitcast(w, "f4e2m1"), small, dtype="bf16"),
            tf.dequant(signed[:, :100], s[:3, :5], group=(2, 24)),
            tf.dequant(signed, s[0, 0]),
        )

    w, s, z = draw("u8", 5, 96), draw("f16", 5, 6), draw("u8", 5, 3)
    grouped, tiny, blocked, overall = run(build, body, w, s, z)
    each, small = (
        functools.partial(np.repeat, repeats=32, axis=1),
        s.astype(ml_dtypes.float8_e4m3fn),
    )
    same_bits(grouped, (codes(w) * 1.0 - each(codes(z))).astype("f2") * each(s))
    assert_array_equal(tiny.astype("f4"), E2M1[codes(w)] * each(small).astype("f4"))
    signed = VALUES["i4"][codes(w)]
    assert_array_equal(blocked, signed[:, :100] * np.kron(s, np.ones((2, 24)))[:5, :100])
    assert_array_equal(overall, signed * s[0, 0])


@everywhere
def test_quant_to_each_format(build):
    def body(x):
        signed, steps = tf.quant(x, group=32, target_dtype="i4")
        shifted, *affine = tf.quant(x, group=32, target_dtype="u4", scale_dtype="f16")
        mx, powers = tf.quant(x, group=32, target_dtype="f4e2m1", scale_dtype="f8e8m0")
        nv, scales = tf.quant(x, group=16, target_dtype="f4e2m1", scale_dtype="fp8e4m3")
        packed = [tf.bitcast(q, "u8") for q in (signed, mx, nv)]
        return (*packed, steps, powers, scales, tf.dequant(shifted, *affine))

    x = draw("f32", 3, 64) * np.float32([[1], [40], [0]])
    signed, mx, nv, steps, powers, scales, restored = run(build, body, x)
    peaks = {n: np.abs(x).reshape(3, -1, n).max(-1) for n in (16, 32)}
    assert_array_equal(steps, np.where(peaks[32] > 0, peaks[32] / 7, 1))
    assert_array_equal(VALUES["i4"][codes(signed)], np.rint(x / steps.repeat(32, 1)))
    assert_array_equal(powers[:2].astype("f4"), 2 ** (np.floor(np.log2(peaks[32][:2])) - 2))
    same_bits(scales[:2], (peaks[16][:2] / 6).astype(ml_dtypes.float8_e4m3fn))
    for packed, scale in ((mx, powers.repeat(32, 1)), (nv, scales.repeat(16, 1))):
        nearest = np.clip(x / scale.astype("f4"), -6, 6).astype(ml_dtypes.float4_e2m1fn)
        assert_array_equal(E2M1[codes(packed)], nearest.astype("f4"))
    reach = np.ptp(x.reshape(3, 2, 32), axis=-1).repeat(32, 1)
    assert (np.abs(restored - x) <= reach / 15 * 0.52).all()


K = DimVar("groups", 1, 64) * 32


@func
def plain(x: Tensor[(M, K), "f32"], w: Tensor[(40, K // 2), "u8"], s: Tensor[(40, K // 32), "f16"]):
    return tf.matmul(x, tf.dequant(tf.bitcast(w, "i4"), s), b_layout="NK")


@pytest.mark.parametrize("way", ["cpu", "bound", "cuda"])
def test_a_plain_product_of_dequantized_weights(way):
    w, s = draw("u8", 40, 80), draw("f16", 40, 5)
    weights = VALUES["i4"][codes(w)] * s.repeat(32, 1)
    if way == "bound":
        f = tw.compile(plain, weights={"w": w, "s": s})
    else:
        f = functools.partial(BUILDS[way](plain), w=w, s=s)
    for rows in (1, 19):
        assert_allclose(f(x := draw("f32", rows, 160)), x @ weights.T, atol=1e-4)


@func
def placed(x: Tensor[(M, 96), "f16"]):
    with Mesh(("cta",), (ceildiv(M, 16),), ("block",)) as g:
        rows = slice(g.block * 16, g.block * 16 + 16)
        packed = tf.bitcast(tf.cast(tf.reshard(x[rows], "rmem"), "f4e2m1"), "u32")
        twice = tf.dequant(tf.bitcast(packed, "f4e2m1"), x[rows, :4], dtype="f16")
        return tf.insert_slice(tf.empty(Tensor[(M, 96), "f16"]), twice, (g.block * 16, 0))


@everywhere
def test_a_block_packs_and_unpacks_its_own_tile(build):
    x = draw("f16", 21, 96)
    rounded = x.astype("f4").astype(ml_dtypes.float4_e2m1fn).astype("f2")
    assert_array_equal(build(placed)(x), rounded * x[:, :4].repeat(24, 1))


@pytest.mark.parametrize("target", ["cpu", "nvidia.h200_sxm"])
@pytest.mark.parametrize("stage", ["written", "scheduled"])
def test_only_the_packed_bytes_and_the_scales_are_read(stage, target):
    def body(w, s):
        return tf.dequant(tf.bitcast(w, "u4"), s, dtype="f16")

    unpack = program(body, ((64, 2048), "u8"), ((64, 512), "f16"))
    totals = tw.analyze(unpack, target=target, stage=stage).to_dict()["totals"]
    assert (totals["gmem_read_bytes"], totals["gmem_write_bytes"]) == (64 * 3072, 64 * 8192)


def test_pytorch_passes_its_packed_floats(torch):
    w = torch.from_numpy(draw("u8", 3, 8))
    f = tw.compile(program(lambda x: tf.cast(tf.bitcast(x, "f4e2m1"), "f32"), ((3, 8), "u8")))
    for _ in range(2):
        assert_array_equal(f(w.view(torch.float4_e2m1fn_x2)), E2M1[codes(w.numpy())])


def test_pytorchs_view_as_another_dtype_is_compiled(torch):
    def fields(x):
        return (x.view(torch.int16) >> 3).view(torch.int64) + 1

    x = torch.from_numpy(draw("f32", 3, 8))
    compiled = torch.compile(fields, backend="tilewright", options={"strict": True})
    assert torch.equal(compiled(x), fields(x))


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("cannot read 6 elements of u8 as f32", lambda x: tf.bitcast(x, "f32")),
        ("cannot read a scalar", lambda x: tf.bitcast(x[0, 0], "u4")),
        ("cannot take or return i4", lambda x: tf.bitcast(x, "i4")),
        ("`add` does not take u4", lambda x: tf.bitcast(x, "u4") + 1),
        ("a scale of \\(2, 5\\)", lambda x: tf.dequant(x, tf.ones((2, 5)))),
        ("2 blocks, and 3 scales", lambda x: tf.dequant(x, tf.ones((2, 3)), group=4)),
        ("does not take u8", lambda x: tf.dequant(x, x)),
        ("cannot scale", lambda x: tf.quant(tf.ones((4,)), group=2, scale_dtype="i8")),
    ],
)
def test_mistakes_are_refused(message, body):
    refused(message, body, ((2, 6), "u8"))
