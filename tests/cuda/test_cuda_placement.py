"""Placed programs: how blocks and threads divide the work, and what a GPU refuses."""

import re

import numpy as np
import pytest
from gpus import build, opcodes, simulate
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, ceildiv, func, tf, tile
from tilewright.backends.cuda.runtime.resources import sass


def test_a_query_in_row_0_of_a_shared_tile():
    queries, keys = Tensor[(2, 1, 4, 128), "f16"], Tensor[(2, 64, 4, 128), "f16"]

    @func
    def scores(q: queries, k: keys):
        with Mesh(("cta",), (2, 4), ("item", "head")) as g:
            held = tf.zeros(Tensor[(64, 128), "f16", "smem"])
            held[0, :] = q[g.item, 0, g.head, :]
            key = tf.reshard(k[g.item, :, g.head], "smem")
            logits = tf.matmul(held, key, b_layout="NK", out_dtype="f32")
            at = (g.item, g.head, 0, 0)
            return tf.insert_slice(tf.empty(Tensor[(2, 4, 64, 64), "f32"]), logits, at)

    q, k = normal(2, 1, 4, 128, dtype=np.float16), normal(2, 64, 4, 128, dtype=np.float16)
    f = simulate(scores)
    actual = f(q, k)
    close(actual[:, :, 0], np.einsum("bhd,bkhd->bhk", q[:, 0].astype(float), k), 1e-4)
    assert not actual[:, :, 1:].any()
    reads = [row for row in f.counts.by_instruction if row.global_read_bytes]
    assert all(re.search(r"v4\.[bu]32|v2\.[bu]64|cp\.async\.cg", row.opcode) for row in reads)
    assert f.counts.global_read_bytes == q.nbytes + k.nbytes
    assert re.search(r"held\w* = \d+;  // 16384 bytes", f.source)


def test_tiles_past_the_shared_memory_are_refused_with_their_lines():
    @func
    def greedy(x: Tensor[(4, 256, 128), "f32"]):
        with Mesh(("cta",), (2,), ("unit",)) as g:
            first = tf.reshard(x[g.unit], "smem")
            second = tf.reshard(x[g.unit + 2], "smem")
            return tf.insert_slice(x, first + second, (g.unit, 0, 0))

    with pytest.raises(tw.ProgramError, match="needs 262,144 bytes of smem") as caught:
        build(greedy)
    line = caught.value.span.line
    assert "second" in caught.value.span.text
    for name, at in (("first", line - 1), ("second", line)):
        assert f"`{name}` (line {at}) takes 131,072 bytes" in str(caught.value)


def test_more_than_65535_blocks_along_an_inner_axis():
    @func
    def marked(x: Tensor[(1, 66000), "i32"]):
        with Mesh(("cta",), (1, 66000), ("outer", "inner")) as g:
            return tf.insert_slice(x, x[g.outer, g.inner] + g.inner, (g.outer, g.inner))

    np.testing.assert_array_equal(
        simulate(marked)(np.ones((1, 66000), np.int32))[0], np.arange(1, 66001)
    )


def test_tiles_that_suggest_12_and_4_warps_share_one_count():
    @func
    def both(x: Tensor[(2, 384, 8), "f32"]):
        with Mesh(("cta",), (2,), ("unit",)) as g:
            with Mesh(("thread",), (384,), ("wide",)) as t:
                doubled = tf.reshard(x, (2 @ g.unit, 384 @ t.wide, 8), "rmem") * 2
            with Mesh(("thread",), (128,), ("narrow",)) as t:
                return tf.sum(tf.reshard(doubled, (2 @ g.unit, 384 @ t.narrow, 8), "rmem"), 1)

    x, f = normal(2, 384, 8), simulate(both)
    close(f(x), 2 * x.astype(float).sum(1), 1e-4)
    assert len(f.kernels) == 1


@pytest.mark.parametrize("threads", [96, 384])
def test_a_thread_mesh_sets_the_threads(threads):
    @func
    def sums(x: Tensor[(3, 768), "f32"]):
        with Mesh(("cta",), (3,), ("row",)) as g, Mesh(("thread",), (threads,), ("lane",)) as t:
            return tf.sum(tf.reshard(x, (3 @ g.row, 768 @ t.lane), "rmem"), 1)

    x, f = normal(3, 768), simulate(sums)
    close(f(x), x.astype(float).sum(1), 1e-4)
    assert [kernel.threads for kernel in f.kernels] == [threads]
    assert any("shfl" in opcode for opcode in opcodes(f))


def test_a_condition_on_the_thread_never_guards_a_barrier():
    @func
    def mixed(x: Tensor[(128, 4, 4), "f32"]):
        with Mesh(("cta",), (2,), ("block",)) as g, Mesh(("thread",), (64,), ("lane",)) as t:
            at = g.block * 64 + t.lane
            own = x[at]
            if t.lane % 3 == 0:
                own = own @ own.T + tf.sum(own)
            return tf.insert_slice(x, own, (at, 0, 0))

    x, f = normal(128, 4, 4), simulate(mixed)
    changed = x @ x.transpose(0, 2, 1) + x.sum((1, 2), keepdims=True)
    close(f(x), np.where((np.arange(128) % 64 % 3 == 0)[:, None, None], changed, x))
    assert sum(launch.blocks * launch.kernel.threads for launch in f.counts.launches) == 128


def test_blocks_that_exchange_data_get_a_new_kernel():
    @func
    def centred(x: Tensor[(100, 48), "f32"]):
        with Mesh(("cta",), (8,), ("unit",)) as g:
            own = tf.reshard(x, (100 @ g.unit, 48), "smem")
            return own - tf.mean(own, 0)

    x, f = normal(100, 48), simulate(centred)
    close(f(x), x - x.mean(0))
    assert [launch.blocks for launch in f.counts.launches].count(8) == 2


def test_a_split_depth_is_summed_over_blocks():
    @func
    def split(a: Tensor[(32, 250), "f16"], b: Tensor[(250, 48), "f16"]):
        with Mesh(("cta",), (4,), ("part",)) as g:
            left = tf.reshard(a, (32, 250 @ g.part), "smem")
            return tf.reshard(left @ tf.reshard(b, (250 @ g.part, 48), "smem"), (32, 48), "gmem")

    a, b = normal(32, 250, dtype=np.float16), normal(250, 48, dtype=np.float16)
    f = simulate(split)
    close(f(a, b), a.astype(float) @ b, 2e-3)
    assert f.counts.launches[0].blocks == 4


def test_values_too_large_for_a_tile():
    rows = DimVar("rows", 1, 100_000)

    @func
    def normed(x: Tensor[(3, rows, 40), "f16"], w: Tensor[(40, 24), "f16"]):
        with Mesh(("cta",), (3,), ("unit",)) as g:
            odds = tf.softmax(tf.matmul(x[g.unit], w, out_dtype="f32") / 8, 0)
            return tf.insert_slice(tf.empty(Tensor[(3, rows, 24), "f32"]), odds, (g.unit, 0, 0))

    x, w = normal(3, 700, 40, dtype=np.float16), normal(40, 24, dtype=np.float16)
    f, mass = simulate(normed), np.exp(x.astype(float) @ w / 8)
    close(f(x, w), mass / mass.sum(1, keepdims=True), 1e-6)
    assert any("global memory" in note for note in f.kernels[0].notes)
    assert f.counts.tensor_core_instructions


@pytest.mark.parametrize("copies", ["early", "late"])
def test_a_pipeline_with_fewer_trips_than_stages(copies):
    depth = DimVar("depth", 0, 1000)

    @func
    def summed(a: Tensor[(2, depth, 32), "f16"], b: Tensor[(depth, 32), "f16"]):
        with Mesh(("cta",), (2,), ("unit",)) as g:
            total = tf.ones(Tensor[(32, 32), "f32", "rmem"])
            for k in tile(depth, 32):
                total += tf.matmul(a[g.unit, k], b[k], a_layout="KM", out_dtype="f32")
            return tf.insert_slice(tf.empty(Tensor[(2, 32, 32), "f32"]), total, (g.unit, 0, 0))

    f = simulate(summed)
    f._simulation.options = {"copies": copies}
    assert "4 pipeline stages" in f.kernels[0].notes
    for size in (0, 1, 32, 70, 300):
        a, b = normal(2, size, 32, dtype=np.float16), normal(size, 32, dtype=np.float16)
        close(f(a, b), 1 + a.transpose(0, 2, 1).astype(float) @ b, 1e-4)


def test_offsets_are_wide_only_where_they_must_be():
    def doubled(count):
        @func
        def doubled(x: Tensor[(count,), "f16"]):
            with Mesh(("cta",), (ceildiv(count, 4096),), ("unit",)) as g:
                at = g.unit * 4096
                return tf.insert_slice(x, x[at : at + 4096] * 2, (at,))

        return build(doubled)

    (narrow, _), (wide, binary) = doubled(1 << 20), doubled(3 << 30)
    assert "(long long)unit" in wide.source and "(long long)unit" not in narrow.source
    assert re.search(r"mul\.wide\.[su]32 .*, 4096;|shl\.b64 .*, 1[23];", binary.ptx)


def test_an_index_from_a_tensor_stays_on_the_device():
    @func
    def stored(cache: Tensor[(50, 16), "f32"], row: Tensor[(16,), "f32"], at: Tensor[(), "i64"]):
        cache[at] = row
        return cache

    f, cache, row = simulate(stored, donate=("cache",)), normal(50, 16), normal(16)
    expected = cache.copy()
    expected[7] = row
    np.testing.assert_array_equal(f(cache, row, 7), expected)
    assert all(type(step).__name__ == "Launch" for step in f._code.program.body)
    with pytest.raises(tw.ExecutionError, match="index 50 is out of range"):
        f(cache, row, 50)


def test_names_stay_text():
    @func
    def smem(tid: Tensor[(8,), "f32"], größe: Tensor[(8,), "f32"]):
        with Mesh(("cta",), (2,), ("int",)) as g:
            shared = tf.reshard(tid, (8 @ g.int,), "smem") + 1  # */ @ \
            return shared * tf.reshard(größe, (8 @ g.int,), "smem")

    x, f = normal(8), simulate(smem)
    close(f(x, x), (x + 1) * x)
    assert "shared_" in f.source


def test_a_loop_over_indices_is_one_launch():
    @func
    def added(x: Tensor[(9, 40), "f32"], at: Tensor[(30,), "i64"], rows: Tensor[(30, 40), "f32"]):
        return tf.index_add(x, at, rows)

    x, rows, at = normal(9, 40), normal(30, 40), np.arange(30) * 5 % 9
    f, expected = simulate(added), x.copy()
    np.add.at(expected, at, rows)
    close(f(x, at, rows), expected)
    assert len(f.counts.launches) < 10


def test_a_clamp_is_not_fused_with_the_comparison_after_it():
    """Older assemblers make one wrong instruction of the two. Only a real Hopper shows it."""
    size = DimVar("size", 1, 900)

    @func
    def marked(x: Tensor[(size,), "i32"]):
        clamped = tf.clamp(x, 0, 4)
        return tf.where(clamped != 4, clamped, -1)

    x, f = np.arange(-5, 14, dtype=np.int32), simulate(marked, "nvidia.h200_sxm")
    np.testing.assert_array_equal(f(x), np.where(x >= 4, -1, np.maximum(x, 0)))
    assert not re.search(r"VIMNMX\S* \w+, P\d", sass(f._binary))
