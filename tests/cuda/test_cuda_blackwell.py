"""tcgen05, tensor memory, pairs of blocks and block scales, with work that ends early and late."""

import numpy as np
import pytest
from gpus import A100, scheduled
from lowering import code_of, generated, workload_of
from programs import close, normal
from random_cores import random_cores
from test_cuda_hopper import DTYPES, FOUR_UNITS, H200, each_schedule, uses
from test_cuda_kernels import attend
from test_cuda_products import product

import tilewright as tw
from tilewright import DimVar, Tensor, func, kernels, tf
from tilewright.backends.cuda.lowering.tiles import Choices
from tilewright.ir import DType

B200, RTX_5090 = "nvidia.b200_sxm", "nvidia.rtx_5090"


@pytest.mark.parametrize("target", [B200, RTX_5090])
def test_tma_feeds_mma_and_the_store_reuses_its_ring(target):
    choices = Choices(tile=(128, 128, 64), wgmma=False)
    f = scheduled(product(136, 200, 328, "f16"), target, choices)
    a, b = normal(136, 328, dtype=np.float16), normal(328, 200, dtype=np.float16)
    for actual in each_schedule(f, a, b):
        close(actual, a.astype(float) @ b, 2e-3)
    assert uses(f, "mma.sync", "cp.async.bulk.tensor.2d.shared", "tensor.2d.global")
    assert f.counts.launches[0].kernel.kernel.stages == 3


@pytest.mark.parametrize(
    ("dtype", "a_layout", "b_layout", "tiles"),
    [
        ("f16", "MK", "KN", (128, 256, 64)),
        ("bf16", "KM", "NK", (256, 48, 32)),
        ("fp8e4m3", "KM", "KN", (64, 128, 64)),
    ],
)
def test_matmul(dtype, a_layout, b_layout, tiles):
    m, n, k = (DimVar(name, least, 256) * 16 for name, least in zip("mnk", (1, 1, 0), strict=True))
    f = scheduled(product(m, n, k, dtype, a_layout, b_layout, "bf16"), B200, Choices(tile=tiles))
    for rows, columns, depth in [(272, 144, 464), (144, 16, 0)]:
        a, b = normal(rows, depth, dtype=DTYPES[dtype]), normal(depth, columns, dtype=DTYPES[dtype])
        given = a if a_layout == "MK" else a.T, b if b_layout == "KN" else b.T
        for actual in each_schedule(f, *given):
            close(actual, a.astype(float) @ b.astype(float), 1e-2)
        assert not depth or (uses(f, "tcgen05.mma") and not uses(f, "mma.sync"))


@pytest.mark.parametrize(("dtype", "b_layout"), [("f16", "KN"), ("i8", "NK")])
def test_persistent_pairs_load_half_of_the_right_operand_each(tmp_path, dtype, b_layout):
    (target := tmp_path / "small.toml").write_text(FOUR_UNITS.replace(H200, B200))
    into = "i32" if dtype == "i8" else "f32"
    program = product(200, 600, 336, dtype, "MK", b_layout, into)
    f = scheduled(program, str(target), Choices(tile=(128, 128, 64)))
    own = np.int8 if dtype == "i8" else np.float16
    a, b = ((normal(*shape) * 9).round().astype(own) for shape in ((200, 336), (336, 600)))
    for actual in each_schedule(f, a, b if b_layout == "KN" else b.T):
        close(actual, a.astype(float) @ b, 1e-5)
    assert [launch.blocks for launch in f.counts.launches] == [4]
    assert uses(f, "tcgen05.mma.cta_group::2")
    assert f.counts.global_read_bytes == 5 * a.nbytes + b.nbytes


def test_a_depth_of_one_tile_has_persistent_blocks_too(tmp_path):
    (target := tmp_path / "small.toml").write_text(FOUR_UNITS.replace(H200, B200))
    f = scheduled(product(600, 264, 40, "f16"), str(target))
    a, b = normal(600, 40, dtype=np.float16), normal(40, 264, dtype=np.float16)
    for actual in each_schedule(f, a, b):
        close(actual, a.astype(float) @ b, 2e-3)
    assert uses(f, "tcgen05.mma") and "persistent blocks" in f.kernels[0].notes


@pytest.mark.parametrize(("columns", "is_copied"), [(128, False), (1024, True)])
def test_gathered_rows_that_meet_many_columns_are_copied_for_tcgen05(columns, is_copied):
    Rows, Weights = Tensor[(4096, 1024), "f16"], Tensor[(1024, columns), "f16"]

    @func
    def routed(x: Rows, w: Weights, rows: Tensor[(8192,), "i32"]):
        return x[rows] @ w

    code = generated(routed, B200)
    assert (len(code.kernels), "tcgen05.mma" in code.source) == (1 + is_copied, is_copied)


def test_attention_keeps_a_pipeline_in_the_rtx_5090s_shared_memory():
    (wide,) = generated(
        kernels.attention(1, 1, 256, causal=False, tiles=(64, 32)), RTX_5090
    ).kernels
    of_queries = generated(kernels.attention_backward(2, 1, causal=False), RTX_5090).kernels[0]
    assert wide.stages > 1 and of_queries.stages > 1


@pytest.mark.parametrize(("width", "tiles", "warps"), [(128, (128, 128), 8), (64, (128, 64), 4)])
def test_attention(width, tiles, warps):
    f = scheduled(kernels.attention(1, 1, width, tiles=tiles), B200, Choices(warps=warps))
    q, k, v = (normal(1, 330, 1, width, dtype=np.float16) for _ in range(3))
    for actual in each_schedule(f, q, k, v):
        close(actual, attend(q, k, v, True), 5e-3)
    assert uses(f, "tcgen05.mma", "tcgen05.st") and not uses(f, "mma.sync")


FORMATS = {
    "mxfp8": ("fp8e4m3", "f8e8m0", 32),
    "mxfp4": ("f4e2m1", "f8e8m0", 32),
    "nvfp4": ("f4e2m1", "fp8e4m3", 16),
}


def scaled_product(format, m, n, k, dtype="bf16"):
    codes, scales, group = FORMATS[format]
    stored, width = ("u8", k // 2) if codes == "f4e2m1" else (codes, k)
    (left, of_left), (right, of_right) = (
        (Tensor[(rows, width), stored], Tensor[(rows, k // group), scales]) for rows in (m, n)
    )

    @func
    def scaled_product(a: left, a_scales: of_left, b: right, b_scales: of_right):
        x = tf.dequant(tf.bitcast(a, codes), a_scales, None, group, dtype)
        w = tf.dequant(tf.bitcast(b, codes), b_scales, None, group, dtype)
        return tf.matmul(x, w, b_layout="NK", out_dtype="f32")

    return scaled_product


def scaled_operand(format, rows, k):
    """Its codes, its scales, and what they stand for. Some scales of nvfp4 are negative."""
    (codes, scales, group), rng = FORMATS[format], np.random.default_rng(rows)
    factors = 2.0 ** rng.integers(-3, 3, (rows, k // group))
    if scales == "fp8e4m3":
        factors *= rng.choice([1, 1.5, -1.25], factors.shape, p=[0.5, 0.49, 0.01])
    if codes == "f4e2m1":
        nibbles = rng.integers(0, 16, (rows, k), np.uint8)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles % 8] * np.where(nibbles < 8, 1, -1)
        stored = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    else:
        values = stored = rng.standard_normal((rows, k)).astype(DTYPES[codes])
    whole = values.astype(float) * np.repeat(factors, group, 1)
    return stored, factors.astype(DType[scales].numpy), whole


@pytest.mark.parametrize("target", [B200, RTX_5090])
@pytest.mark.parametrize(("format", "k"), [("mxfp8", 416), ("mxfp4", 640), ("nvfp4", 576)])
def test_tensor_cores_apply_block_scales(target, format, k):
    f = scheduled(scaled_product(format, DimVar("m", 1, 4096), 200, k), target)
    (*left, x), (*right, w) = scaled_operand(format, 136, k), scaled_operand(format, 200, k)
    for actual in each_schedule(f, *left, *right):
        close(actual, x @ w.T, 1e-3)
    assert uses(f, "block_scale", "cp.async.bulk.tensor")


def test_activations_that_the_program_quantizes_are_packed_for_tensor_cores():
    @func
    def layer(
        x: Tensor[(2, 70, 256), "f32"],
        w: Tensor[(40, 128), "u8"],
        ws: Tensor[(40, 16), "fp8e4m3"],
    ):
        codes, scales = tf.quant(x, group=16, target_dtype="f4e2m1", scale_dtype="fp8e4m3")
        weights = tf.dequant(tf.bitcast(w, "f4e2m1"), ws)
        return tf.matmul(tf.dequant(codes, scales), weights, b_layout="NK")

    f, arrays = scheduled(layer, B200), (normal(2, 70, 256), *scaled_operand("nvfp4", 40, 256)[:2])
    close(f(*arrays), tw.interpret(layer)(*arrays), 1e-3)
    assert uses(f, "block_scale")


@pytest.mark.parametrize("seed", [4, 12, 15, 26])
def test_computed_operands_chains_and_rescaled_sums(seed, tmp_path):
    program, arrays, _ = random_cores(seed, tmp_path)
    (target := tmp_path / "small.toml").write_text(FOUR_UNITS.replace(H200, B200))
    f = scheduled(program, str(target))
    for actual in each_schedule(f, *arrays):
        np.testing.assert_array_equal(actual, tw.interpret(program)(*arrays))
    assert uses(f, "tcgen05.mma")


def test_a_block_that_fails_a_check_frees_its_tensor_memory():
    f = scheduled(kernels.grouped_matmul(2, 64, 128, "f16", tiles=(128, 64, 64)), B200)
    x, w = normal(150, 128, dtype=np.float16), normal(2, 64, 128, dtype=np.float16)
    expected = np.concatenate([x[:70].astype(float) @ w[0].T, x[70:].astype(float) @ w[1].T])
    close(f(x, w, np.int32([0, 70, 150])), expected, 2e-3)
    assert uses(f, "tcgen05.mma")
    with pytest.raises(tw.TilewrightError, match="offsets"):
        f(x, w, np.int32([0, 170, 150]))


@pytest.mark.parametrize(
    ("steps", "note"),
    [
        (["stages = 4"], "tcgen05 on tensor cores"),
        (["instruction = mma"], "mma.sync on tensor cores"),
        (["tma = no"], "no tcgen05: TMA does not feed its loop"),
        (["cluster = no"], "a producer warp loads by TMA"),
        (["warps = 8", "stages = 8", "vector_bytes = 16"], "4 pipeline stages"),  # as 0.1.0 wrote
    ],
)
def test_schedules(tmp_path, steps, note):
    lines = ["tilewright schedule 1", *(f"mesh0.{step}" for step in steps)]
    (path := tmp_path / "schedule.txt").write_text("\n".join(lines))
    workload = workload_of(kernels.matmul(), B200, dict.fromkeys("mnk", 4096))
    assert note in code_of(workload, path).kernels[0].notes


def test_a_placed_grid_is_paired_down_its_columns():
    (kernel,) = generated(kernels.matmul(), B200, dict.fromkeys("mnk", 4096)).kernels
    assert "a producer warp loads by TMA, for pairs of blocks" in kernel.notes


@pytest.mark.parametrize(("format", "rate"), [("mxfp8", 4.5e15), ("nvfp4", 9e15)])
def test_the_analysis_takes_the_rate_of_block_scaled_products(format, rate):
    program = scaled_product(format, 8192, 8192, 8192)
    totals = tw.analyze(program, target=B200, stage="scheduled").to_dict()["totals"]
    assert totals["roofline_ns"] == pytest.approx(2 * 8192**3 / rate * 1e9, 0.01)
    assert totals["predicted_ns"] < 4 * totals["roofline_ns"]


@pytest.mark.parametrize(("codes", "dtype"), [("fp8e4m3", "f16"), ("f4e2m1", "bf16")])
def test_codes_that_would_be_rounded_or_are_not_packed_are_dequantized(codes, dtype):
    @func
    def square(a: Tensor[(256, 512), codes], scales: Tensor[(256, 16), "f8e8m0"]):
        x = tf.dequant(a, scales, None, 32, dtype)
        return tf.matmul(x, x, b_layout="NK", out_dtype="f32")

    assert "block_scale" not in generated(square, RTX_5090).source


def turned_attention(queries, keys, width):
    Cache, Table = Tensor[(2, keys, width), "f16"], Tensor[(keys, width), "f16"]

    @func
    def turned(q: Tensor[(2, queries, width), "f16"], k: Cache, v: Cache, cos: Table, sin: Table):
        logits = tf.matmul(q, k * cos + tf.flip(k, 2) * sin, b_layout="NK", out_dtype="f32")
        return tf.cast(tf.softmax(logits / 16), "f16") @ v

    return turned


@pytest.mark.parametrize("target", [A100, H200, B200, RTX_5090])
def test_keys_with_rotary_tables_are_made_once_and_leave_attention_its_stages(target):
    length = DimVar("length", 1, 8192)
    assert (
        max(x.stages for x in generated(turned_attention(length, length, 128), target).kernels) > 1
    )


@pytest.mark.parametrize(("queries", "is_stored"), [(300, True), (DimVar("m", 1, 300), False)])
def test_keys_are_stored_only_for_queries_that_are_surely_many(queries, is_stored):
    program = turned_attention(queries, 330, 64)
    *_, last = generated(program, B200).launches
    assert ("cos" not in {x.name for x in last.buffers}) == is_stored
    if is_stored:
        q, k, v = (normal(2, n, 64, dtype=np.float16) for n in (300, 330, 330))
        cos, sin = normal(2, 330, 64, dtype=np.float16)
        odds = np.exp(np.float32(q) @ np.float32(k * cos + k[..., ::-1] * sin).mT / 16)
        expected = odds / odds.sum(-1, keepdims=True) @ np.float32(v)
        close(scheduled(program, B200)(q, k, v, cos, sin), expected, 5e-3)
