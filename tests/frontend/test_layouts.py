"""The long spellings of placements and meshes say what the short ones do."""

import numpy as np
import pytest
from programs import close, normal, run
from sources import load_text, refusal

import tilewright as tw
from tilewright.frontend import trace
from tilewright.ir import MESH

HEADER = """\
from __future__ import annotations
from tilefoundry.dsl import *
X = Tensor[(8, 16), "f32"]
GRID = Mesh((Topology("cta", 8),), Layout((2, 4), (4, 1)), ("a", "b"))
"""


def resharding(layout):
    return f"""
    @func
    def f(x: X):
        with Mesh(("cta",), (2, 4), ("a", "b")) as m:
            return tf.reshard(x, {layout}, "smem")  # here
    """


@pytest.mark.parametrize(
    ("layout", "type"),
    [
        ("((8, 16), (1, 8))", "8, 16]"),
        ("((8 @ m.a, 16), (16, 1))", "8 @ a, 16]"),
        ("(8, 16) @ {B()}", "8, 16]"),
        ("((8, 16) + 4 | Swizzle(2, 4, 3)) @ {m.a @ B()}", "8, 16]"),
        ("Layout(((2, 4), 16), ((64, 16), 1)) | Swizzle(3, 4, 3)", "8, 16]"),
        ("(2 @ m.a, 4 @ m.b, 16)", "8 @ a @ b, 16]"),
        ("ShardLayout(Layout((8, 16), (16, 1)), (Split(1), Split(0)), m)", "8 @ b, 16 @ a]"),
        ("ShardLayout(Layout((8, 4, 4)), attrs=(B(), S(1)), mesh=GRID)", "8, 16 @ b]"),
        (
            "ShardLayout(ComposedLayout(None, 0, Layout((8, 16))), (S(0), S(0)), m)",
            "8 @ a @ b, 16]",
        ),
        ("((8 @ m.a, 16), {m.b @ P('sum')})", "8 @ a, 16] partial(b)"),
        ("(8, 16) @ {m.a @ P('sum'), m.b @ Partial()}", "8, 16] partial(a, b)"),
        ("ShardLayout(Layout((8, 16)), (P(), S(1)), GRID)", "8, 16 @ b] partial(a)"),
    ],
)
def test_a_long_placement(tmp_path, layout, type):
    program = load_text(tmp_path, resharding(layout), header=HEADER)
    function = trace(program)
    assert str(function.body.nodes[0].result.type).replace(" smem", "") == f"f32[{type}"
    assert not function.warnings
    close(run(program, normal(8, 16)), normal(8, 16))


def test_interleaved_ownership_is_taken_as_blocks_with_a_warning(tmp_path):
    function = trace(load_text(tmp_path, resharding("(8, 4, 4 @ m.b)"), header=HEADER))
    assert str(function.body.results[0].type) == "f32[8, 16 @ b] smem"
    assert ["interleaves" in message for message, _ in function.warnings] == [True]


@pytest.mark.parametrize("use", ["part + tf.cast(m.b, 'f32')", "tf.local(part)"])
def test_interleaved_ownership_never_decides_a_value(tmp_path, use):
    text = f"""
    @func
    def f(x: X):
        with Mesh(("cta",), (2, 4), ("a", "b")) as m:
            part = tf.reshard(x, (8, 4, 4 @ m.b), "smem")
            return {use}  # here
    """
    assert "along `b` holds" in refusal(tmp_path, text, header=HEADER).message


def test_the_other_axes_of_an_interleaved_layout_may_decide_one(tmp_path):
    text = """
    @func
    def f(x: X):
        with Mesh(("cta",), (2, 4), ("a", "b")) as m:
            return tf.reshard(x, (8 @ m.a, 4, 4 @ m.b), "smem") + tf.cast(m.a, "f32")
    """
    x = normal(8, 16)
    close(run(load_text(tmp_path, text, header=HEADER), x), x + np.arange(8)[:, None] // 4)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("Layout((8, 16), (1,))", "cannot have 1 strides"),
        ("(3, 3, 16)", "has shape (3, 3, 16)"),
        ("ShardLayout(Layout((8, 16)), (S(0),), m)", "cannot have 1 attrs"),
        ("ShardLayout(Layout((8, 16)), (S(0), S(2)), m)", "not an attr"),
        ("(8 @ m.a, 16) @ {m.a @ P('sum')}", "both split and partial"),
        ("(8, 16) @ {m.a @ P('mean')}", "partial `'mean'`"),
        ("(8, 16) @ {P('sum')}", "not the state of a mesh axis"),
        ("(8, 16) | Swizzle(3, 0, 1)", "not a swizzle"),
    ],
)
def test_a_bad_layout(tmp_path, layout, cause):
    assert cause in refusal(tmp_path, resharding(layout), header=HEADER).message


def test_layouts_in_annotations(tmp_path):
    text = """
    @func(mesh=GRID)
    def f(
        x: Tensor[(8, 16), "f32", ShardLayout(Layout((8, 16)), (S(0), B()), GRID), "smem"],
        y: Tensor[(8 @ GRID.a, 16) @ {GRID.b @ P("sum")}, "f32"],
    ):
        hinted: where(layout=(_, 16 @ cta)) = x + y
        return hinted
    """
    types = [str(x.type) for x in trace(load_text(tmp_path, text, header=HEADER)).body.params]
    assert types == ["f32[8 @ a, 16] smem", "f32[8 @ a, 16] partial(b)"]


def test_terms_that_stay_partial_are_summed_between_devices_once(tmp_path):
    text = """
    def product(state):
        @func(target="nvidia.h200_sxm", topologies=[Topology("gpu", 4)])
        def f(x: X):
            with Mesh(("gpu",), (4,), ("k",)) as m:
                part = tf.reshard(x, (8, 16 @ m.k))
                total = tf.zeros(Tensor[(8, 8) @ {m.k @ P("sum")}, "f32"])
                for _ in range(5):
                    total = total + tf.reshard(part @ part.T, (8, 8) @ {m.k @ state})
                return tf.reshard(total, (8, 8))
        return f

    late, early = product(P("sum")), product(B())
    """
    late, early = (load_text(tmp_path, text, name, HEADER) for name in ("late", "early"))
    x = normal(8, 16)
    close(run(late, x), 5 * x @ x.T)
    sent = [
        tw.analyze(f).to_dict()["functions"][0]["totals"]["communication"]["gpu"]["write"]
        for f in (late, early)
    ]
    assert sent[1] == 6 * sent[0] > 0


def opening(mesh):
    return f"""
    @func(topologies=[Topology("thread", 24)])
    def f(out: Tensor[(24,), "i64"]):
        with Mesh(("thread",), (3, 8), ("group", "lane")) as threads:
            with {mesh} as m:  # here
                out[m.i * 4 + tf.meshcoord(m, 1)] = 1
        return out
    """


@pytest.mark.parametrize(
    ("mesh", "units"),
    [
        ("Mesh(('thread',), Layout((2, 4), (1, 2)), ('i', 'j'))", [0, 2, 4, 6, 1, 3, 5, 7]),
        ("Mesh(('thread',), ComposedLayout(None, 8, Layout((2, 4))), ('i', 'j'))", range(8, 16)),
        ("Mesh(threads[1:3, :], layout=(4, 4), names=('i', 'j'))", range(8, 24)),
        ("Mesh(threads[2], layout=((2, 4), (4, 1)), names=('i', 'j'))", range(16, 24)),
    ],
)
def test_a_mesh_numbers_the_units_that_its_layout_says(tmp_path, mesh, units):
    program = load_text(tmp_path, opening(mesh), header=HEADER)
    i, j = [node for node in trace(program).body.walk() if node.op is MESH][1].attrs["mesh"].axes
    cells = np.ndindex(i.size, j.size)
    assert [i.offset + j.offset + a * i.stride + b * j.stride for a, b in cells] == list(units)
    assert run(program, np.zeros(24, np.int64)).sum() == len(units)


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ("Mesh(('thread',), Layout((2, 4), (1, 1)), ('i', 'j'))", "cannot have the strides"),
        ("Mesh(('thread',), Layout((2, 4)) + 20, ('i', 'j'))", "needs 28 thread units"),
        ("Mesh(threads[1:], (2, 4), ('i', 'j'))", "a selection of 16"),
        ("Mesh(threads[1:, :4], (2, 4), ('i', 'j'))", "evenly spaced"),
    ],
)
def test_a_bad_mesh_layout(tmp_path, mesh, cause):
    assert cause in refusal(tmp_path, opening(mesh), header=HEADER).message
