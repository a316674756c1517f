"""Programs over devices. Each function takes the number of devices, and gives a program."""

from pathlib import Path

import tilewright as tw
from tilewright import ConstTensor, DimVar, Mesh, Tensor, func, tf, tile

EXAMPLES = Path(__file__).parents[2] / "examples"
N = DimVar("n", 0, 4096)


def line(count):
    return Mesh(("gpu",), layout=(count,), names=("rank",))


def example_mlp(count):
    return tw.load(str(EXAMPLES / "tp_mlp.py"))


def block(count):
    import runpy

    return runpy.run_path(str(EXAMPLES / "parallel_block.py"))["transformer_block"](5, 4, 23, "f32")


def mlp(count):
    @func
    def mlp(
        x: Tensor[(N, 10), "f32"], a: ConstTensor[(10, 13), "f32"], b: ConstTensor[(13, 7), "f32"]
    ):
        with line(count) as m:
            hidden = tf.relu(x @ tf.reshard(a, (10, 13 @ m.rank)))
            return hidden @ tf.reshard(b, (13 @ m.rank, 7)) + 1.0

    return mlp


def data_by_tensor(count):
    @func
    def mlp(
        x: Tensor[(N, 10), "f32"], a: ConstTensor[(10, 13), "f32"], b: ConstTensor[(13, 7), "f32"]
    ):
        with Mesh(("gpu",), layout=(2, count // 2), names=("data", "tensor")) as m:
            hidden = tf.relu(tf.reshard(x, (N @ m.data, 10)) @ tf.reshard(a, (10, 13 @ m.tensor)))
            y = tf.reshard(hidden @ tf.reshard(b, (13 @ m.tensor, 7)), (N @ m.data, 7))
            return y, tf.mean(y * y)

    return mlp


def written_chunks(count):
    @func
    def chunks(a: Tensor[(3, 7, 6), "f32"], w: ConstTensor[(6, 5), "f32"]):
        with line(count) as m:
            a = tf.reshard(a, (3, 7 @ m.rank, 6))
            w = tf.reshard(w, (6, 5 @ m.rank))
            out = tf.reshard(tf.zeros((3, 7, 5)), (3, 7, 5 @ m.rank))
            for j in range(3):
                gathered = tf.reshard(a[j : j + 1], (1, 7, 6))
                out[j] = tf.unsqueeze(gathered[0], 0) @ w
            return out

    return chunks


def backwards(count):
    @func
    def backwards(a: Tensor[(5, 7, 6), "f32"], w: Tensor[(6, 4), "f32"]):
        with line(count) as m:
            a, out = tf.reshard(a, (5, 7 @ m.rank, 6)), tf.zeros((5, 7, 4))
            for j in range(4, -1, -2):
                out[j] = tf.reshard(tf.exp(a[j : j + 1]), (1, 7, 6)) @ w
            return out, tf.reshard(a[:, :, ::-1], (5, 7, 6))

    return backwards


def written_tiles(count):
    @func
    def tiles(x: Tensor[(N, 9), "f32"], w: ConstTensor[(9, 5), "f32"]):
        with line(count) as m:
            x = tf.reshard(x, (N, 9 @ m.rank))
            rows = tf.reshard(w, (9 @ m.rank, 5))
            sums, squares = tf.zeros((N, 5)), tf.zeros((N, 9))
            for t in tile(N, 4):
                whole = tf.reshard(x[t], (4, 9))
                squares[t] = whole * whole
                sums[t] = tf.reshard(x[t] @ rows, (4, 5))
            return sums, squares

    return tiles


def statistics(count):
    @func
    def statistics(x: Tensor[(N,), "f32"]):
        with line(count) as m:
            x = tf.reshard(x, (N @ m.rank,))
            return (
                tf.mean(x),
                tf.reduce(x, keepdim=False, kind="max"),
                tf.softmax(x, 0),
                tf.argmax(x, 0),
            )

    return statistics


def gathered(count):
    rows, columns = DimVar("rows", 1, 64), DimVar("columns", 1, 64)

    @func
    def gathered(x: Tensor[(rows, columns), "f32"]):
        with line(count) as m:
            return tf.reshard(tf.reshard(x, (rows @ m.rank, columns)), (rows, columns))

    return gathered


def lookup(count):
    @func
    def lookup(table: Tensor[(5, 3), "f32"], index: Tensor[(2 * count,), "i64"]):
        with line(count) as m:
            return tf.sum(table[tf.reshard(index, (2 * count @ m.rank,))], 0)

    return lookup


def by_coordinates(count):
    @func
    def by_coordinates(x: Tensor[(11, 4), "f32"], places: Tensor[(count,), "i64"]):
        with line(count) as m:
            top = m.rank * 3
            scaled = tf.insert_slice(x, x[top : top + 2] * (m.rank + 2), (top, 0))
            total = tf.zeros((1, 4))
            for i in range(m.rank + 1):
                total += x[i : i + 1]
            moved = tf.insert_slice(x, total, (places[m.rank], 0))
            return scaled, moved

    return by_coordinates


def cache_update(count):
    @func
    def update(cache: Tensor[(10, 3), "f32"], new: Tensor[(3, 3), "f32"], at: Tensor[(), "i64"]):
        with line(count) as m:
            cache = tf.insert_slice(tf.reshard(cache, (10 @ m.rank, 3)), new, (at, 0))
            return cache, tf.sum(cache, 0) * tf.reshard(cache, (10, 3))[at]

    return update


def with_blocks(count):
    @func
    def with_blocks(x: Tensor[(21, 32), "f32"], w: ConstTensor[(32, 16), "f32"]):
        with line(count) as m:
            terms = tf.reshard(x, (21, 32 @ m.rank)) @ tf.reshard(w, (32 @ m.rank, 16))
            y = tf.reshard(terms, (21 @ m.rank, 16))
            with Mesh(("cta",), layout=(2,), names=("block",)) as c:
                tiles = tf.reshard(y, (21 @ (m.rank, c.block), 16), "smem")
                return tf.reshard(tf.softmax(tiles, 1), (21, 16), "gmem")

    return with_blocks


def lanewise(count):
    @func
    def lanewise(x: Tensor[(5, 6), "f32"], index: Tensor[(4,), "i64"]):
        with line(count) as m:
            x = tf.reshard(x, (5 @ m.rank, 6))
            values, places = tf.topk(x, 2)
            joined = tf.concat([x, tf.cumsum(x, 1)], 1)
            return values, places, joined, tf.index_select(x, index, 1), tf.reshape(x.T.T, (30,))

    return lanewise


def cache_write(count):
    @func
    def write(cache: Tensor[(10, 3), "f32"], new: Tensor[(3, 3), "f32"]):
        with line(count) as m:
            return tf.insert_slice(tf.reshard(cache, (10 @ m.rank, 3)), new, (4, 0))

    return write


def scattered(count):
    @func
    def scattered(x: Tensor[(count, 2, 4), "f32"], at: Tensor[(count, 2), "i64"]):
        total, placed = tf.ones((5, 4)), tf.ones((2 * count + 1, 4))
        with line(count) as m:
            total[at[m.rank]] += x[m.rank]
            placed[m.rank :: count + 1] = x[m.rank]
        return total, placed

    return scattered
