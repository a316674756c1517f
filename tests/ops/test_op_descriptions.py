"""What each op says of its indexing and its linearity, against what it computes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from op_harness import program

import tilewright as tw
from tilewright import Mesh, Tensor, Topology, frontend, func, tf
from tilewright.ir import Node
from tilewright.ir.indexing import AxisKind
from tilewright.ops.reduce import MEAN, Reduction
from tilewright.schedule.expand import expand


def many_ops(x, w, at):
    rows, image = tf.reshape(x, (8, 6)), tf.reshape(x, (2, 2, 2, 6))
    index = tf.broadcast_to(at[:, None], (2, 4, 6))
    return (
        *(x @ w, tf.transpose(x) * 2.0 - 1.0, -x / (w[:, 0] + 9.0), tf.where(x > 0, x, w[:, 1])),
        *(tf.sum(x, (0, 2)), tf.mean(x, 1), tf.amax(x[:1], (0, 1)), tf.cast(x, "f16")),
        *(tf.softmax(x, 1), tf.rms_norm(x, w[:, 0]), tf.cumsum(x, 1), tf.argmax(x, 2)),
        *(*tf.topk(x, 2), x[:, 1:3, ::2], rows[at], tf.take_along_axis(x, index, 1)),
        *(tf.index_select(x, at, 1, fill_value=1.0), tf.concat([x, x, x], 1)),
        *(tf.repeat_interleave(x, 2, 2), tf.insert_slice(x, x[:, :2], (0, 1, 0))),
        tf.conv2d(image, image[:, :, :, :2]),
        tf.pad(x, ((0, 0), (1, 2), (0, 0))),
    )


@pytest.fixture(scope="module")
def nodes():
    specs = ((2, 4, 6), "f32"), ((6, 3), "f32"), ((4,), "i32")
    function = frontend.trace(program(many_ops, *specs), None)
    found = [*function.walk(), *expand(function).walk()]
    return [node for node in found if node.operands and node.results and not node.variables]


def draw(rng, node):
    """Integers are 0 or 1, so that they do as indices."""
    types = [x.type for x in node.operands]
    arrays = (
        rng.normal(size=t.extents) if t.dtype.is_float else rng.integers(2, size=t.extents)
        for t in types
    )
    return [np.asarray(x, t.dtype.numpy) for x, t in zip(arrays, types, strict=True)]


def evaluate(node, operands):
    with np.errstate(all="ignore"):
        return node.op.evaluate(node, [x.copy() for x in operands], int)


def on_part(node, maps, operands, loop, part):
    parts = [
        x[tuple(part if own == loop else slice(None) for own in loops)]
        for x, loops in zip(operands, maps.cut_by, strict=True)
    ]
    types = [x.type for x in node.results]
    if loop < types[0].rank:
        size = len(range(types[0].extents[loop])[part])
        types = [type.resized(loop, size, size) for type in types]
    return evaluate(
        Node(node.op, node.operands, node.attrs_for(types[0]), types), [*map(np.asarray, parts)]
    )


def test_an_op_on_parts_of_a_loop_gives_the_parts_of_its_results(nodes):
    rng, kinds = np.random.default_rng(0), set()
    for node in (node for node in nodes if node.op.indexing(node)):
        maps, operands, rank = node.op.indexing(node), draw(rng, node), node.results[0].type.rank
        kinds |= {axis.kind for axes in maps.operands for axis in axes}
        for loop in {loop for loops in maps.cut_by for loop in loops} - {None}:
            if loop >= rank and node.op is MEAN:  # its terms have weights
                continue
            halves = (
                on_part(node, maps, operands, loop, part) for part in (slice(1), slice(1, None))
            )
            combine = node.op.combine.function if isinstance(node.op, Reduction) else np.add
            for whole, *pair in zip(evaluate(node, operands), *halves, strict=True):
                joined = np.concatenate(pair, loop) if loop < rank else combine(*pair)
                assert_allclose(joined, whole, atol=1e-5, err_msg=f"{node.op} along {loop}")
    assert kinds == set(AxisKind)


def test_an_op_adds_up_in_the_operands_in_which_it_is_linear(nodes):
    rng, linear = np.random.default_rng(0), set()
    for node in (node for node in nodes if node.operands[0].type.dtype.is_float):
        for first in range(len(node.operands)):
            if first not in (group := node.op.linear_with(first, node.attrs)):
                continue
            linear.add(node.op.name)
            one, fresh = draw(rng, node), draw(rng, node)
            two = [fresh[at] if at in group else x for at, x in enumerate(one)]
            both = [np.asarray(x + two[at]) if at in group else x for at, x in enumerate(one)]
            (a,), (b,), (total,) = (evaluate(node, operands) for operands in (one, two, both))
            assert_allclose(a + b, total, rtol=1e-2, atol=1e-2, err_msg=node.op.name)
    assert linear >= {"add", "mul", "div", "matmul", "reduce_sum", "gather", "concat", "insert"}


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_blocks_gather_from_their_own_columns(backend):
    @func(topologies=(Topology("cta", 4),))
    def rows(x: Tensor[(5, 30), "f32"], at: Tensor[(3,), "i32"]):
        with Mesh(("cta",), (4,), names=("unit",)) as m:
            return tf.reshard(tf.reshard(x, (5, 30 @ m.unit), "smem")[at] + 1.0, "gmem")

    x, compiled = np.arange(150, dtype=np.float32).reshape(5, 30), backend(rows)
    assert_allclose(compiled(x, np.int32([4, 0, 2])), x[[4, 0, 2]] + 1)
    with pytest.raises(tw.ExecutionError, match="error: index 5 is out of range"):
        compiled(x, np.int32([4, 5, 2]))
