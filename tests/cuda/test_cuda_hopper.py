"""wgmma, TMA, producer warps and clusters, with copies that land early and late."""

import ml_dtypes
import numpy as np
import pytest
from gpus import build, opcodes, scheduled
from programs import close, normal
from test_cuda_kernels import attend
from test_cuda_products import product

from tilewright import DimVar, Mesh, Tensor, func, kernels, tf, tile
from tilewright.backends.cuda.lowering.tiles import Choices
from tilewright.backends.cuda.runtime import packing
from tilewright.lower.host import Launch, walk

H200 = "nvidia.h200_sxm"
FOUR_UNITS = 'version = 1\nextends = "nvidia.h200_sxm"\n[chip]\nunits = 4\n'
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8e4m3": ml_dtypes.float8_e4m3fn}
SCHEDULES = [{"copies": "early"}, {"copies": "late"}, {"copies": "early", "schedule_seed": 7}]


def each_schedule(f, *arrays):
    for f._simulation.options in SCHEDULES:
        yield f(*arrays)


def uses(f, *parts):
    return all(any(part in opcode for opcode in opcodes(f)) for part in parts)


@pytest.mark.parametrize(
    ("dtype", "a_layout", "b_layout"),
    [("f16", "MK", "KN"), ("bf16", "KM", "NK"), ("fp8e4m3", "MK", "NK")],
)
def test_matmul(dtype, a_layout, b_layout):
    m, n, k = DimVar("m", 1, 4096), DimVar("n", 1, 4096), DimVar("k", 0, 256) * 16
    program = product(m, n, k, dtype, a_layout, b_layout, "bf16")
    f = scheduled(program, H200, Choices(tile=(128, 128, 64)))
    for rows, columns, depth in [(200, 136, 400), (8, 264, 16), (136, 8, 0)]:
        a, b = normal(rows, depth, dtype=DTYPES[dtype]), normal(depth, columns, dtype=DTYPES[dtype])
        for actual in each_schedule(
            f, a if a_layout == "MK" else a.T, b if b_layout == "KN" else b.T
        ):
            close(actual, a.astype(float) @ b.astype(float), 1e-2)
        assert not depth or uses(
            f, "wgmma.mma_async", "cp.async.bulk.tensor.2d.shared", "tensor.2d.global"
        )
    assert "serialized" not in f._binary.log


def test_persistent_clusters_share_their_loads(tmp_path):
    (target := tmp_path / "small.toml").write_text(FOUR_UNITS)
    f = scheduled(
        product(300, 1000, 328, "f16"), str(target), Choices(tile=(128, 256, 64), cluster=True)
    )
    a, b = normal(300, 328, dtype=np.float16), normal(328, 1000, dtype=np.float16)
    for actual in each_schedule(f, a, b):
        close(actual, a.astype(float) @ b, 2e-3)
    assert [launch.blocks for launch in f.counts.launches] == [4]
    assert uses(f, "multicast", "setmaxnreg")
    assert f.counts.global_read_bytes == 2 * a.nbytes + 3 * b.nbytes


@pytest.mark.parametrize("choices", [Choices(tma=False), Choices(wgmma=False), Choices(warps=4)])
def test_each_feature_can_be_left_out(choices):
    f = scheduled(kernels.matmul("f16", (128, 128, 64)), H200, choices)
    a, b = normal(130, 328, dtype=np.float16), normal(328, 72, dtype=np.float16)
    close(f(a, b), a.astype(float) @ b, 2e-3)
    assert uses(f, "wgmma") == (choices.wgmma is None)
    assert uses(f, "bulk") == (choices.warps == 4)


def test_odd_strides_fall_back_and_say_why():
    f = scheduled(product(130, 67, 201, "f16"), H200, Choices(tile=(64, 64, 64)))
    a, b = normal(130, 201, dtype=np.float16), normal(201, 67, dtype=np.float16)
    close(f(a, b), a.astype(float) @ b, 2e-3)
    assert any("16-byte boundaries" in note for note in f.kernels[0].notes)


@pytest.mark.parametrize("width", [120, 125])
def test_a_store_leaves_the_rest_of_its_rows_alone(width):
    """The copy engine writes whole runs of 16 bytes."""

    @func
    def inset(a: Tensor[(64, 64), "f16"], b: Tensor[(64, 128), "f16"]):
        out = tf.ones(b.shape, dtype="f16")
        with Mesh(("cta",), (2,), ("unit",)) as g:
            left = g.unit * 64
            total = tf.zeros(Tensor[(64, 64), "f32", "rmem"])
            for k in tile(64, 32):
                total += tf.matmul(a[:, k], b[k, left : left + 64], out_dtype="f32")
            kept = tf.maximum(tf.cast(total, "f16"), b[:, :width][:, left : left + 64])
            return tf.insert_slice(out, kept, (0, left))

    f = scheduled(inset, H200)
    a, b = normal(64, 64, dtype=np.float16), normal(64, 128, dtype=np.float16)
    close(f(a, b), np.where(np.arange(128) < width, np.maximum(a.astype(float) @ b, b), 1), 2e-3)
    assert uses(f, "d.global.shared") == (width == 120)


def test_the_null_address_of_an_empty_tensor_gets_no_map():
    program = product(64, 64, DimVar("k", 0, 64) * 16, "f16")
    plan = build(program, H200, choices=Choices(tile=(64, 64, 64)))[0].program
    launch = next(step for step in walk(plan.body) if isinstance(step, Launch))
    slots = {buffer: at for at, buffer in enumerate(plan.arguments)}
    dispatch, encoded = packing.resolve(launch, dict.fromkeys(plan.dims, 0), slots), []
    dispatch.pack([0, 0, 4096], lambda *tiled: encoded.append(tiled[2]) or bytes(128))
    assert len(dispatch.maps) == 3 and encoded == [4096]


def test_fp8_of_depth_one():
    @func
    def outer(a: Tensor[(2, 64, 1), "fp8e4m3"], b: Tensor[(32, 1), "fp8e4m3"]):
        with Mesh(("cta",), (2,), ("unit",)) as g:
            own = tf.matmul(a[g.unit], b, b_layout="NK", out_dtype="f32")
            return tf.insert_slice(tf.empty(Tensor[(2, 64, 32), "f32"]), own, (g.unit, 0, 0))

    a, b = normal(2, 64, 1, dtype=DTYPES["fp8e4m3"]), normal(32, 1, dtype=DTYPES["fp8e4m3"])
    close(scheduled(outer, H200)(a, b), a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize(("causal", "width"), [(True, 128), (False, 64), (False, 80)])
def test_attention(causal, width):
    f = scheduled(kernels.attention(2, 1, width, causal=causal), H200)
    for length in (450, 3):
        q = normal(2, length, 2, width, dtype=np.float16)
        k, v = (normal(2, length, 1, width, seed=seed, dtype=np.float16) for seed in (1, 2))
        for actual in each_schedule(f, q, k, v):
            close(actual, attend(q, k, v, causal), 4e-3)
        assert uses(f, "wgmma.mma_async", "cp.async.bulk.tensor", "bar.arrive")
    assert "serialized" not in f._binary.log


def test_decode():
    f = scheduled(kernels.decode(8, 2, 128, splits=2), H200)
    for length in (700, 5):
        q = normal(1, 1, 8, 128, dtype=np.float16)
        k, v = (normal(1, length, 2, 128, seed=seed, dtype=np.float16) for seed in (1, 2))
        for actual in each_schedule(f, q, k, v):
            close(actual, attend(q, k, v), 4e-3)
    assert any("no wgmma" in note for note in f.kernels[0].notes)
