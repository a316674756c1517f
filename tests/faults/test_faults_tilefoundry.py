"""Spellings that TileFoundry's own programs use, on each back end."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import close, normal

import tilewright as tw
from tilewright import ConstTensor, DimVar, Mesh, Tensor, Topology, func, module, tf, tile
from tilewright.frontend import trace
from tilewright.frontend.layouts import Layout, Partial, ShardLayout, Split

N = DimVar("n", 1, 40)
X = Tensor[(8, 16), "f32"]
H = Tensor[(1, 4), "f32"]


@pytest.mark.parametrize("dtype", ["f32", "i32"])
def test_tensors_are_joined_one_by_one(backend, dtype):
    @func
    def f(a: Tensor[(2, N), dtype], b: Tensor[(2, 3), dtype]):
        return (
            tf.concat(a, b, axis=1),
            tf.concat(b, a, b, -1),
            tf.concat(b, b),
            tf.stack(b, -b, axis=2),
            tf.concat(tensors=[a, b], axis=1),
        )

    a, b = ((9 * normal(2, n)).astype(tw.DType[dtype].numpy) for n in (5, 3))
    expected = [*map(np.hstack, ([a, b], [b, a, b])), np.vstack([b, b]), np.dstack([b, -b])]
    for actual, wanted in zip(backend(f)(a, b), [*expected, expected[0]], strict=True):
        assert_array_equal(actual, wanted, strict=True)


@module
class Scale:
    @func
    def run(x: H, w: ConstTensor[(1, 4), "f32"]):
        return x * w + 1.0


@module
class Stack:
    first = Scale
    named = tuple(Scale.renamed(f"layer{at}") for at in range(2))
    listed = tw.ModuleList(Scale, 2)

    def forward(self, x):
        for layer in self.modules:
            x = layer(x)
        return x, self.modules[-1](x)


def test_modules_lists_each_child_once_in_order(backend):
    names = ["first", "layer0", "layer1", "listed.0", "listed.1"]
    weights = {f"{name}.w": normal(1, 4, seed=at) for at, name in enumerate(names)}
    x = expected = normal(1, 4, seed=9)
    for w in weights.values():
        expected = expected * w + 1
    close(backend(Stack, weights=weights)(x), (expected, expected * w + 1))
    assert len(Stack.modules) == 5


def test_a_member_named_modules_is_the_programs_own():
    @module
    class Own:
        other = Scale
        modules = tw.ModuleList(Scale, 1)

        def forward(self, x):
            return self.modules[0](x)

    assert [param.name for param in trace(Own).params] == ["x", "modules.0.w"]


@module
class Recurrent:
    @func
    def run(x: H, state: H):
        return x + state


@module
class Attending:
    @func
    def run(x: H, cos: H, k: Tensor[(N, 4), "f32"], v: Tensor[(N, 4), "f32"], scale: H):
        return ((x * cos) @ k.T @ v) * scale


@module
class Hybrid:
    layers = tw.ModuleList((Recurrent, Attending, Recurrent))

    def forward(self, x, extras, caches):
        for layer, extra, cache, at in zip(self.modules, extras, caches, (0, 1, 0), strict=False):
            x = layer(x, *extra[:at], *cache, *extra[at:])
        return x

    def init_caches(self, device):
        import torch

        return (torch.zeros(1, 4),), (torch.zeros(0, 4),) * 2, (torch.zeros(1, 4),)


def test_layers_of_two_kinds_splice_their_caches_in(backend, torch):
    x, cos, scale, first, last = (normal(1, 4, seed=at) for at in range(5))
    k, v = normal(3, 4), normal(3, 4, seed=1)
    actual = backend(Hybrid)(x, [(), (cos, scale), ()], [(first,), (k, v), (last,)])
    close(actual, ((x + first) * cos) @ k.T @ v * scale + last, 1e-4)


def test_a_slice_settles_a_length_only_if_a_call_does():
    @module
    class Sliced:
        layer = Recurrent

        def unbounded(self, x, states):
            x = self.layer(x, x)
            for state in states[1:]:
                x = self.layer(x, state)
            return x

        def tensor(self, x, state):
            return self.layer(x, state[:1])

    for method in (Sliced.unbounded, Sliced.tensor):
        with pytest.raises(tw.ProgramError, match=r"the type of `states?` is unknown"):
            trace(method)


ROW = Mesh(("cta",), (4,))


def test_a_mesh_of_one_axis_stands_for_it(backend):
    @func
    def f(x: Tensor[(8 @ ROW, 16), "f32"]):
        with ROW as cta, Mesh(("thread",), (2,)) as lanes:
            by_columns = tf.reshard(x, (8, 16 @ cta), "smem")
            by_both = tf.reshard(by_columns * 2.0, (x.shape[0] @ (cta, lanes), 16), "rmem")
            return tf.reshard(by_both + 1.0, ((8, 16), (16, 1), {cta @ Partial()}), "gmem")

    close(backend(f)(normal(8, 16)), 2 * normal(8, 16) + 1)
    values = (value for node in trace(f).body.walk() for value in node.results)
    cuts = {tuple((s.axis.level, s.dim) for s in value.type.layout.splits) for value in values}
    assert cuts == {(), (("cta", 1),), (("cta", 0), ("thread", 0))}


def test_a_mesh_of_two_axes_stands_for_neither():
    @func
    def f(x: X):
        with Mesh(("cta",), (2, 4), ("a", "b")) as m:
            return tf.reshard(x, (8 @ m, 16))

    with pytest.raises(tw.ProgramError, match="a mesh of 2 axes cannot stand for one"):
        trace(f)


def test_an_index_is_a_tensor_of_rank_0(backend):
    @func
    def f(x: Tensor[(N, 16), "f32"]):
        total, seen = tf.zeros((1, 16)), tf.zeros((2,), "i64")
        for i in range(N):
            row = tf.index_select(x, tf.reshape(i, new_shape=(1,)), dim=0)
            total = total * 0.5 + row + tf.index_select(x, tf.unsqueeze(N - 1 - i), dim=0)
            seen = seen + tf.stack([i, 2 * i]) + tf.broadcast_to(i, (2,))
        return total, seen, tf.reshape(N, (1, 1)), tf.reshape(N > 3, (1,))

    x, expected = normal(5, 16), np.zeros((1, 16))
    for i in range(5):
        expected = expected * 0.5 + x[i] + x[4 - i]
    total, *rest = backend(f)(x)
    close(total, expected)
    assert [array.tolist() for array in rest] == [[20, 30], [[5]], [True]]


def test_a_coordinate_is_one_too(backend):
    @func
    def f(x: X):
        out = tf.zeros(X)
        with Mesh(("cta",), (8,), ("b",)) as m:
            out[m.b : m.b + 1] = tf.index_select(x, tf.reshape(7 - m.b, (1,)))
        return out

    assert_array_equal(backend(f)(normal(8, 16)), normal(8, 16)[::-1])


LANES = Mesh((Topology("thread", 32),), Layout((4, 8), (1, 4)), ("x", "y"))


@pytest.mark.parametrize(
    ("sizes", "strides", "cut"),
    [((2, 4, 8, 2), (1, 2, 8, 64), (1, 2)), ((8, 4, 4), None, (1, 0)), ((4, 32, 1), None, (0, 1))],
)
def test_factors_may_cross_the_axes_of_a_tile(backend, sizes, strides, cut):
    fragment = ShardLayout(Layout(sizes, strides), tuple(map(Split, cut)), LANES)

    @func(topologies=(Topology("cta", 1), Topology("thread", 32)))
    def f(a: Tensor[(16, 16), "bf16"], b: Tensor[(16, 8), "bf16"]):
        with Mesh(("cta",), (1,)):
            b = tf.reshard(b, fragment, "rmem")
            c = tf.mma_sm80_16x8x16(a, b, "bf16", "bf16", "f32", a_layout="T", b_layout="N")
            return tf.reshard(c, fragment, "gmem")

    a, b = (normal(16, n, dtype=ml_dtypes.bfloat16) for n in (16, 8))
    with pytest.warns(tw.TilewrightWarning, match="interleaves"):
        close(backend(f)(a, b), a.astype(np.float32) @ b.astype(np.float32))
    units = [1, 1]
    for axis, dim in trace(f).body.results[0].type.layout.splits:
        units[dim] *= axis.size
    assert (16 % units[0], 8 % units[1], units[0] * units[1]) == (0, 0, 32)


WARPS = (Topology("cta", 2), Topology("warp", 4))


@pytest.mark.parametrize("lanes", [(), (Topology("thread", 32),)], ids=["implied", "declared"])
def test_warps_are_runs_of_threads(backend, lanes):
    @func(topologies=WARPS + lanes)
    def f(x: Tensor[(256,), "f32"]):
        nested, spanning, whole = (tf.zeros_like(x) for _ in range(3))
        with Mesh(("cta",), (2,), ("b",)) as c:
            with Mesh(("warp",), (4,), ("w",)) as w, Mesh(("thread",), (32,), ("t",)) as t:
                at = c.b * 128 + w.w * 32 + t.t
                nested[at] = x[255 - at]
            with Mesh(("warp", "thread"), (4, 32), ("w", "t")) as m:
                at = c.b * 128 + m.w * 32 + m.t
                spanning[at] = x[at] + tf.cast(m.w, "f32")
            with Mesh(("warp",), (4,), ("w",)) as w:
                at = c.b * 128 + w.w * 32
                whole[at : at + 32] = x[at : at + 32] * 2.0
        return nested, spanning, whole

    x = normal(256)
    close(backend(f)(x), (x[::-1], x + np.arange(256) // 32 % 4, 2 * x))
    assert trace(f).topologies == (Topology("cta", 2), Topology("thread", 128))


def test_warps_cost_what_their_threads_do():
    def totals(topologies, levels):
        @func(topologies=topologies)
        def f(x: Tensor[(8, 64), "f32"]):
            with Mesh(levels, (2, 4, 32), ("b", "w", "t")) as m:
                part = tf.reshard(x, (8 @ (m.b, m.w), 64 @ m.t), "rmem")
                return tf.reshard(tf.sum(part * part, 1, True), (8, 1), "gmem")

        return tw.analyze(f, target="nvidia.h200_sxm").to_dict()["totals"]

    by_threads = totals((WARPS[0], Topology("thread", 128)), ("cta", "thread"))
    assert totals(WARPS, ("cta", "warp", "thread")) == by_threads


@pytest.mark.parametrize(
    ("warps", "threads", "cause"),
    [(5, 32, "needs 5 warp units"), (4, 64, "do not fit in one of the warps")],
)
def test_a_mesh_keeps_to_its_warps(warps, threads, cause):
    @func(topologies=WARPS)
    def f(x: X):
        with Mesh(("warp",), (warps,)), Mesh(("thread",), (threads,)):
            return x

    with pytest.raises(tw.ProgramError, match=cause):
        trace(f)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_result_widens_to_its_annotation(backend, dtype):
    @func
    def row(table: Tensor[(3, 4), dtype]) -> H:
        return table[1:2]

    @func
    def f(table: Tensor[(3, 4), dtype], x: H):
        return row(table) + x

    table, x = normal(3, 4, dtype=tw.DType[dtype].numpy), normal(1, 4)
    assert_array_equal(backend(f)(table, x), table[1:2].astype(np.float32) + x, strict=True)


def test_a_result_never_narrows_to_its_annotation():
    @func
    def f(x: H) -> Tensor[(1, 4), "bf16"]:
        return x

    with pytest.raises(tw.ProgramError, match="its annotation says bf16"):
        trace(f)


@pytest.mark.parametrize(("rows", "kept"), [(10, 2), (N, 3)], ids=["fixed", "open"])
def test_the_last_tile_of_a_loop_is_a_result(backend, rows, kept):
    @func
    def f(x: Tensor[(rows, 4), "f32"], seed: Tensor[(4, 4), "f32"]):
        out = seed + seed
        for row in tile(rows, 4):
            out = x[row, :] + seed
        return out

    x, seed = normal(8 + kept, 4), normal(4, 4)
    close(backend(f)(x, seed), x[8:] + seed[:kept])
