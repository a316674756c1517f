"""The programs that the files of 0.1.0 are about. A change here orphans their tuning records."""

from tilewright import Choice, ConstTensor, Mesh, ModuleList, Tensor, func, module, tf, tile

ROWS = Choice("rows", (32, 16, 64))


@func
def linear(x: Tensor[(40, 64), "f16"], w: ConstTensor[(64, 96), "f16"]):
    return tf.relu(tf.matmul(x, w, out_dtype="f32"))


@func
def total(x: Tensor[(2, 16384), "f32"]):
    return tf.sum(x * x, 1)


@func
def attention(
    q: Tensor[(1, 160, 32), "f16"], k: Tensor[(1, 160, 32), "f16"], v: Tensor[(1, 160, 32), "f16"]
):
    scores = tf.matmul(q, k, b_layout="NK", out_dtype="f32") / 8
    is_past = tf.arange(160)[:, None] >= tf.arange(160)
    weights = tf.softmax(tf.where(is_past, scores, float("-inf")))
    return tf.matmul(tf.cast(weights, "f16"), v, out_dtype="f32")


@func
def placed(a: Tensor[(64, 64), "f16"], b: Tensor[(64, 32), "f16"]):
    with Mesh(("cta",), (64 // ROWS,), ("row",)) as grid:
        top = grid.row * ROWS
        sums = tf.zeros(Tensor[(ROWS, 32), "f32", "rmem"])
        for k in tile(64, 16):
            left, right = tf.reshard(a[top : top + ROWS, k], "smem"), tf.reshard(b[k], "smem")
            sums += tf.matmul(left, right, out_dtype="f32")
        return tf.insert_slice(tf.empty(Tensor[(64, 32), "f32"]), sums, (top, 0))


@module
class Layer:
    @func
    def step(x, gain: ConstTensor[(32,), "f32"], w: ConstTensor[(32, 32), "f32"]):
        return x + tf.tanh(tf.rms_norm(x, gain) @ w)


@module(entry="run")
class Model:
    layers = ModuleList(Layer, 3)

    @func
    def run(x: Tensor[(24, 32), "f32"]):
        for i in range(3):
            x = layers[i](x)
        return x


@func
def affine(x: Tensor[(2, 3), "f32"], w: ConstTensor[(3, 2), "f32"], count: Tensor[(2,), "i32"]):
    return x @ w, count + 1


@func
def looped(x: Tensor[(64, 256), "f32"]):
    for step in range(8):
        with Mesh(("cta",), (8,), ("row",)) as grid:
            x[8 * step + grid.row, :] = x[8 * step + grid.row, :] * 2.0
    return x


Rows, Picks = Tensor[(64, 96), "f32"], Tensor[(64,), "i64"]


@func
def scanned(x: Rows, at: Picks):
    return tf.amax(tf.cumsum(x, 1), 1)


@func
def ranked(x: Rows, at: Picks):
    return tf.amax(tf.topk(tf.index_add(x, at, tf.index_select(x, at)), 8)[0], 1)


@func
def running(x: Rows):
    return tf.cumsum(x)
