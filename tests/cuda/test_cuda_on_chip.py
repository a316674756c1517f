"""Placed programs use all their blocks, launch once, and keep their tiles on the chip."""

import numpy as np
import pytest
from gpus import A100, build, simulate
from lowering import generated
from programs import close, normal

from tilewright import DimVar, Mesh, Tensor, func, tf, tile
from tilewright.backends.cuda.runtime.resources import resources
from tilewright.target import load_target

H200 = "nvidia.h200_sxm"
X = Tensor[(4, 32, 8), "f32"]


def blocks(program, **options):
    return [launch.blocks for launch in generated(program, A100, **options).launches]


@pytest.mark.parametrize("name", ["i", "j"])
def test_the_names_of_two_meshes_change_nothing(name):
    @func
    def both(x: X):
        y, z = tf.empty(X), tf.empty(X)
        with Mesh(("cta",), (4, 32), ("b", "i")) as m:
            y[m.b, m.i] = x[m.b, m.i] * 2
        with Mesh(("cta",), (4, 32), ("b", name)) as m:
            last, total = getattr(m, name), tf.zeros((8,))
            for row in range(last + 1):
                total += x[m.b, row]
            z[m.b, last] = total
        return y, z

    x = normal(4, 32, 8)
    y, z = simulate(both)(x)
    close(y, 2 * x)
    close(z, x.cumsum(1), 1e-5)
    assert blocks(both) == [128]


def test_writers_of_other_shapes_each_get_all_their_blocks():
    @func
    def several(x: X):
        y, firsts = tf.empty(X), tf.empty(Tensor[(4, 8), "f32"])
        with Mesh(("cta",), (4, 32), ("b", "i")) as m:
            first = x[m.b, 0] * 3
            y[m.b, m.i] = x[m.b, m.i] * first
            firsts[m.b] = first
        with Mesh(("cta",), (4, 8, 4), ("b", "j", "k")) as m:
            y[m.b, 31 - 4 * m.j - m.k, :2] = x[m.b, m.j, :2]
        return y, firsts

    x = normal(4, 32, 8)
    y, firsts = simulate(several)(x)
    expected = x * (3 * x[:, :1])
    expected[:, ::-1, :2] = np.repeat(x[:, :8, :2], 4, 1)
    close(y, expected)
    close(firsts, 3 * x[:, 0])
    assert sorted(blocks(several)) == [4, 128, 128]


def test_each_block_repeats_small_work_that_all_share():
    @func
    def scaled(x: X, s: Tensor[(), "f32"], w: Tensor[(8,), "f32"]):
        y = tf.empty(X)
        with Mesh(("cta",), (4,), ("b",)) as m:
            y[m.b] = x[m.b] * (s + 1.0) + s * 2.0 + tf.clamp(w, 0, 1) / tf.sum(w * w) * (w[3] + s)
        return y

    x, s, w = normal(4, 32, 8), np.float32(0.5), normal(8, seed=1)
    close(simulate(scaled)(x, s, w), x * 1.5 + 1 + w.clip(0, 1) / (w @ w) * (w[3] + s), 1e-5)
    assert blocks(scaled) == [4]


def test_no_block_repeats_work_of_which_it_needs_only_a_part():
    @func
    def parted(x: X):
        y, mass = tf.empty(X), tf.exp(x)
        with Mesh(("cta",), (4,), ("b",)) as m:
            y[m.b] = mass[m.b] * 2
        return y

    assert len(blocks(parted)) == 2


def moved(t, xp, pad):
    shifted = t + pad(t[:-1], ((1, 0), (0, 0)))
    joined = xp.concat([shifted[:, 5:], xp.flip(t, 1)[:, :5]], axis=1)
    return joined + pad(shifted[::-1, 3:], ((0, 0), (1, 2)))


@pytest.mark.parametrize("storage", ["rmem", "smem"])
def test_a_tile_is_padded_shifted_flipped_and_joined_on_the_chip(storage):
    tiles = Tensor[(3, 32, 16), "f32"]

    @func
    def shuffled(x: tiles):
        y = tf.empty(tiles)
        with Mesh(("cta",), (3,), ("b",)) as m:
            y[m.b] = moved(tf.reshard(x[m.b], storage), tf, tf.pad)
        return y

    x, f = normal(3, 32, 16), simulate(shuffled)
    close(f(x), np.stack([moved(t, np, np.pad) for t in x]), 1e-6)
    assert f.counts.global_read_bytes == f.counts.global_write_bytes == x.nbytes


def test_a_clipped_tile_is_packed_and_padded_on_the_chip():
    rows = DimVar("rows", 1, 64)

    @func
    def packed(x: Tensor[(2, rows, 10), "f32"]):
        y = tf.empty(Tensor[(2, rows, 10), "f32"])
        with Mesh(("cta",), (2,), ("b",)) as m:
            parts = tf.pack(tf.pad(x[m.b, :, 1:] * 2, ((0, 0), (1, 0)), 7), (4, 4))
            y[m.b] = tf.unpack(parts + 1, (rows, 10))
        return y

    x, f = normal(2, 13, 10), simulate(packed)
    close(f(x), np.pad(x[..., 1:] * 2, ((0, 0), (0, 0), (1, 0)), constant_values=7) + 1, 1e-6)
    assert f.counts.global_write_bytes == x.nbytes


@pytest.mark.parametrize(("target", "depth"), [(A100, 32), (H200, 32), (H200, 24)])
def test_products_read_the_slices_of_a_shared_tile(target, depth):
    length = DimVar("length", 1, 512)

    @func
    def sliced(q: Tensor[(64, 128), "f16"], kv: Tensor[(length, 128), "f16"]):
        with Mesh(("cta",), (1,), ("b",)) as m:
            query = tf.reshard(q[m.b * 64 : m.b * 64 + 64], "smem")
            total = tf.zeros(Tensor[(64, 64), "f32", "rmem"])
            for seen in tile(length, 64):
                both = tf.reshard(kv[seen], "smem")
                scores = tf.matmul(
                    query[:, depth : 2 * depth], both[:, :depth], b_layout="NK", out_dtype="f32"
                )
                total += tf.matmul(tf.cast(scores, "f16"), both[:, 64:], out_dtype="f32")
            for k in tile(128, depth):
                total += tf.matmul(query[:, k], query[:, k], b_layout="NK", out_dtype="f32")
            return tf.insert_slice(tf.empty(Tensor[(64, 64), "f32"]), total, (m.b * 64, 0))

    q, kv = normal(64, 128, dtype=np.float16), normal(150, 128, seed=1, dtype=np.float16)
    a, b, f = q.astype(float), kv.astype(float), simulate(sliced, target)
    close(f(q, kv), a[:, depth : 2 * depth] @ b[:, :depth].T @ b[:, 64:] + a @ a.T, 0.1)
    assert f.counts.global_read_bytes == q.nbytes + kv.nbytes
    assert ("constexpr int window" in f.source) == (depth % 16 != 0)  # such a slice is copied first


def test_slices_are_loaded_anew_where_their_tile_leaves_no_room():
    @func
    def crowded(x: Tensor[(2, 160, 256), "f32"]):
        y = tf.empty(Tensor[(2, 64, 64), "f32"])
        with Mesh(("cta",), (2,), ("b",)) as m:
            whole = tf.reshard(x[m.b], "smem")
            y[m.b] = (whole[:64, :64] + 1) @ whole[64:128, :64]
        return y

    (kernel,) = generated(crowded, A100).kernels
    assert kernel.shared_bytes == 2 * 64 * 64 * 4


def test_four_products_in_a_loop_take_8_warps_and_do_not_spill():
    rows = Tensor[(8, 1024, 128), "f16"]

    @func
    def four(q: rows, k: rows, v: rows, do: rows):
        dk, dv = tf.empty(rows), tf.empty(rows)
        with Mesh(("cta",), (8, 8), ("head", "block")) as m:
            own = slice(m.block * 128, m.block * 128 + 128)
            key, value = tf.reshard(k[m.head, own], "smem"), tf.reshard(v[m.head, own], "smem")
            left = right = tf.zeros(Tensor[(128, 128), "f32", "rmem"])
            for at in tile(1024, 64):
                query, grad = tf.reshard(q[m.head, at], "smem"), tf.reshard(do[m.head, at], "smem")
                p = tf.exp2(tf.matmul(key, query, b_layout="NK", out_dtype="f32"))
                left += tf.matmul(tf.cast(p, "f16"), grad, out_dtype="f32")
                ds = p * tf.matmul(value, grad, b_layout="NK", out_dtype="f32")
                right += tf.matmul(tf.cast(ds, "f16"), query, out_dtype="f32")
            dv[m.head, own], dk[m.head, own] = tf.cast(left, "f16"), tf.cast(right, "f16")
        return dk, dv

    code, binary = build(four, H200)
    (kernel,) = code.kernels
    assert kernel.threads == 8 * 32 + 128  # and the producer's
    assert not resources(binary, kernel, load_target(H200)).spill_store_bytes


def test_a_loop_shorter_than_its_step_is_not_peeled():
    @func
    def short(a: Tensor[(64, 48), "f16"], b: Tensor[(48, 64), "f16"]):
        with Mesh(("cta",), (1,), ("unit",)) as m:
            total = tf.zeros(Tensor[(64, 64), "f32", "rmem"])
            for k in tile(48, 128):
                total += tf.matmul(a[m.unit * 64 :, k] * 2, b[k], out_dtype="f32")
            return tf.insert_slice(tf.empty(Tensor[(64, 64), "f32"]), total, (m.unit * 64, 0))

    a, b = normal(64, 48, dtype=np.float16), normal(48, 64, dtype=np.float16)
    close(simulate(short, H200)(a, b), 2 * a.astype(float) @ b, 1e-4)
