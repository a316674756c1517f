"""Whole graphs: open sizes, control flow, and the spellings of exporters."""

import math
import pickle

import numpy as np
import pytest
from onnx_cases import check, write_model

import tilewright as tw
from tilewright import frontend

pytestmark = pytest.mark.usefixtures("scratch")
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def ops_of(path):
    return [node.op.name for node in frontend.trace(tw.load(path)).walk()]


def test_shape_arithmetic_folds_into_sizes():
    path = write_model(
        """g (float[n, 6, h] x) => (float y, float z, int64 count) {
            shape = Shape(x)
            rows = Gather(shape, zero)
            last = Slice(shape, two, three)
            twice = Mul(rows, double)
            new = Unsqueeze(twice, first)
            wanted = Concat<axis = 0>(new, unknown, last)
            y = Reshape(x, wanted)
            real = Cast<to = 1>(last)
            scaled = Mul(real, share)
            rounded = Ceil(scaled)
            end = Cast<to = 7>(rounded)
            z = Slice(x, first, end, two)
            count = ReduceProd<keepdims = 0>(shape)
        }""",
        **{"zero": 0, "double": 2, "first": [0], "two": [2], "three": [3], "unknown": [-1]},
        share=np.float32(0.75),
    )
    assert set(ops_of(path)) <= {"reshape", "window", "fill"}
    function = tw.interpret(tw.load(path))
    for shape in ((1, 6, 1), (3, 6, 7), (2, 6, 8)):
        check(function, path, floats(*shape))


def test_two_names_for_one_size_are_checked_at_each_call():
    path = write_model(
        """g (float[past, 4] cache, float[n, 4] new, float[total, 1] mask) => (float y) {
            both = Concat<axis = 0>(cache, new)
            y = Mul(both, mask)
        }"""
    )
    function = tw.interpret(tw.load(path))
    for past in (0, 3):
        check(function, path, floats(past, 4), floats(2, 4), floats(past + 2, 1))
    with pytest.raises(tw.ExecutionError, match=r"(?s)onnx:2:.*`Mul` have the sizes 5 and 6"):
        function(floats(3, 4), floats(2, 4), floats(6, 1))


def test_a_group_norm_leaves_its_image_as_it_lies(backend):
    path = write_model(
        """g (float[n, 6, h, 5] x) => (float y) {
            groups = Reshape(x, grouped)
            normal = InstanceNormalization(groups, scale, shift)
            shape = Shape(x)
            y = Reshape(normal, shape)
        }""",
        **{"grouped": [0, 2, -1], "scale": floats(2), "shift": floats(2)},
    )
    reshapes = (x for x in frontend.trace(tw.load(path)).walk() if x.op.name == "reshape")
    assert not any("h" in str(node.result.type.shape) for node in reshapes)
    check(backend(tw.load(path)), path, floats(2, 6, 3, 5) + 3)


def test_blocks_are_folded_into_an_image(backend):
    path = write_model(
        """g (float[n, 8, 6] x) => (float tiled, float overlapping) {
            tiled = Col2Im<strides = [2, 2]>(x, large, block)
            overlapping = Col2Im<strides = [1, 2], dilations = [2, 1], pads = [1, 1, 0, 0]>(
                x, small, block)
        }""",
        **{"large": [4, 6], "small": [3, 5], "block": [2, 2]},
    )
    check(backend(tw.load(path)), path, floats(2, 8, 6))


def test_a_shape_from_an_input_is_made_for_each_value():
    path = write_model("g (float[6] x, int64[2] shape) => (float y) { y = Reshape(x, shape) }")
    function, x = tw.interpret(tw.load(path)), floats(6)
    for shape in ((2, 3), (6, 1), (2, 3)):
        assert np.array_equal(function(x, shape=np.array(shape)), x.reshape(shape))
    assert tw.interpret(tw.load(path), weights={"shape": np.array([3, 2])})(x).shape == (3, 2)
    with pytest.raises(tw.ArgumentError, match="`shape` must be i64"):
        function(x, np.array([2.0, 3.0]))
    with pytest.raises(tw.ArgumentError, match="the arguments are x, shape"):
        function(x)
    with pytest.raises(tw.ProgramError, match="bind `shape` in `weights`"):
        tw.analyze(tw.load(path))


def test_a_window_at_an_offset_from_data(backend):
    path = write_model(
        """g (float[9, 2] x, int64[1] at) => (float y) {
            end = Add(at, three)
            y = Slice(x, at, end)
        }""",
        three=[3],
    )
    function = backend(tw.load(path))
    for at in (0, 6, -5):
        check(function, path, floats(9, 2), np.array([at]))
    for at in (7, -3):  # ONNX would give fewer rows
        with pytest.raises(tw.ExecutionError, match="a slice of 3 elements"):
            function(floats(9, 2), np.array([at]))


def test_sizes_from_data_are_measured_between_stages(backend):
    path = write_model(
        """g (float[n, 3] x) => (float kept, float ramp, float all) {
            all = MatMul(x, w)
            sums = ReduceSum<keepdims = 0>(all, one)
            is_kept = Greater(sums, zero)
            kept = Compress<axis = 0>(all, is_kept)
            total = ReduceSum<keepdims = 0>(kept)
            ramp = Range(zero, total, step)
        }""",
        **{"w": np.float32([[1, 0], [0, 2], [1, 1]]), "one": [1]},
        **{"zero": np.float32(0), "step": np.float32(2)},
    )
    function = backend(tw.load(path))
    for x in (np.float32([[1, 1, 1], [0, -1, 0], [0, 3, 0]]), -np.ones((70, 3), np.float32)):
        check(function, path, x)
    assert "3 stages" in repr(pickle.loads(pickle.dumps(function)))


def test_a_branch_in_a_loop_that_ends_on_data(backend):
    path = write_model(
        """g (int64 start) => (int64 last, int64 steps) {
            goes = Greater(start, one)
            last, steps = Loop<body = b (int64 i, bool c, int64 n, int64 count) =>
                    (bool more, int64 next, int64 counted) {
                rest = Mod(n, two)
                is_odd = Equal(rest, one)
                next = If<
                    then_branch = t () => (int64 up) { m = Mul(n, three) up = Add(m, one) },
                    else_branch = e () => (int64 down) { down = Div(n, two) }>(is_odd)
                counted = Add(count, one)
                more = Greater(next, one)
            }>(, goes, start, zero)
        }""",
        **{"zero": 0, "one": 1, "two": 2, "three": 3},
    )
    function = backend(tw.load(path))
    assert [function(start)[1] for start in (1, 6, 27)] == [0, 8, 111]


def test_a_loop_that_grows_a_tensor_or_a_sequence_is_unrolled():
    path = write_model(
        """g (float[n] x) => (float grown, float joined, int64 length, float second) {
            none = SequenceEmpty()
            grown, items = Loop<body = b (int64 i, bool c, float so_far, seq(float) held) =>
                    (bool d, float longer, seq(float) more) {
                d = Identity(c)
                longer = Concat<axis = 0>(so_far, x)
                more = SequenceInsert(held, so_far)
            }>(three, , x, none)
            fewer = SequenceErase(items, zero)
            joined = ConcatFromSequence<axis = 0>(fewer)
            length = SequenceLength(items)
            second = SequenceAt(fewer, zero)
        }""",
        zero=0,
        three=3,
    )
    grown, joined, length, second = tw.interpret(tw.load(path))(x := floats(2))
    assert length == 3
    for result, times in ((grown, 4), (joined, 5), (second, 2)):
        assert np.array_equal(result, np.tile(x, times))


def test_functions_with_attributes_call_each_other():
    path = write_model(
        """g (float[n] x) => (float y, float z) {
            y = own.outer<slope = 0.5>(x)
            z = own.inner(x)
        }
        <domain: "own", opset_import: ["" : 20, "own" : 1]>
        outer <slope> (a) => (b) { c = own.inner<leak: float = @slope>(a) b = Neg(c) }
        <domain: "own", opset_import: ["" : 20]>
        inner <leak: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @leak>(a) }"""
    )
    y, z = tw.interpret(tw.load(path))(np.float32([-4, 2]))
    assert (y.tolist(), z.tolist()) == ([2, -2], [-1, 2])


@pytest.mark.parametrize("opset", [6, 9])
def test_old_opsets(opset):
    path = write_model(
        """g (float[2, 3, 4] x) => (float[2, 12] y) {
            cut = Slice<starts = [1], ends = [9], axes = [2]>(x)
            padded = Pad<pads = [0, 0, 1, 0, 0, 0], value = 0.5>(cut)
            clipped = Clip<min = -1.0>(padded)
            shares = Softmax(clipped)
            y = Flatten(shares)
        }""",
        opset,
    )
    x = floats(2, 3, 4)
    mass = np.exp(np.dstack([np.full((2, 3), 0.5), x[..., 1:]]).clip(-1).reshape(2, 12))
    result = tw.interpret(tw.load(path))(x)
    np.testing.assert_allclose(result, mass / mass.sum(1, keepdims=True), rtol=1e-5)


def test_decomposed_activations_and_norms_become_ours():
    numbers = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": math.sqrt(2), "eps": 1e-5}
    numbers |= {"cubic": 0.044715, "slope": math.sqrt(2 / math.pi)}
    path = write_model(
        """g (float[n, 8] x) => (float a, float b, float c, float d, float other) {
            a1 = Div(x, root) a2 = Erf(a1) a3 = Add(a2, one) a4 = Mul(x, a3) a = Mul(a4, half)
            b1 = Pow(x, three) b2 = Mul(cubic, b1) b3 = Add(x, b2) b4 = Mul(slope, b3)
            b5 = Tanh(b4) b6 = Add(one, b5) b7 = Mul(half, x) b = Mul(b7, b6)
            c1 = Sigmoid(x) c = Mul(c1, x)
            d1 = Pow(x, two) d2 = ReduceMean<axes = [-1]>(d1) d3 = Add(d2, eps) d4 = Sqrt(d3)
            d = Div(x, d4)
            e1 = Div(x, two) e2 = Erf(e1) e3 = Add(e2, one) e4 = Mul(x, e3) other = Mul(e4, half)
        }""",
        13,
        **{name: np.float32(number) for name, number in numbers.items()},
    )
    ops = ops_of(path)
    assert [*map(ops.count, ("gelu_erf", "gelu_tanh", "silu", "rsqrt", "erf"))] == [1] * 5
    check(tw.interpret(tw.load(path)), path, floats(3, 8))


def test_the_attention_that_pytorch_exports_is_one_kernel():
    path = write_model(
        """g (float[2, 3, 40, 8] q, float[2, 3, 40, 8] k, float[2, 3, 40, 8] v, float[40, 40] mask)
                => (float y) {
            k1 = Reshape(k, merged) k2 = Transpose<perm = [0, 2, 1]>(k1) k3 = Reshape(k2, split)
            keys = Mul(k3, scale) queries = Mul(q, scale)
            scores = MatMul(queries, keys) masked = Add(scores, mask) p = Softmax(masked)
            is_blind = IsNaN(p) weights = Where(is_blind, zero, p)
            y = MatMul(weights, v)
        }""",
        **{"merged": [-1, 40, 8], "split": [2, 3, 8, 40]},
        **{"scale": np.float32(8**-0.25), "zero": np.float32(0)},
    )
    function, mask = tw.compile(tw.load(path)), np.triu(np.full((40, 40), -np.inf, np.float32))
    assert len(function.kernels) == 1
    check(function, path, *floats(3, 2, 3, 40, 8), mask)  # the first row sees no key


def test_a_product_between_quantizations_is_of_integers():
    path = write_model(
        """g (float[n, 32] x) => (float y) {
            bytes = QuantizeLinear(x, step, zero)
            left = DequantizeLinear(bytes, step, zero)
            right = DequantizeLinear<axis = 0>(w, steps, zeros)
            y = Gemm<transB = 1>(left, right)
        }""",
        **{"step": np.float32(0.03), "zero": np.uint8(120), "steps": floats(5) / 100},
        **{"w": RNG.integers(-128, 128, (5, 32), np.int8), "zeros": np.int8([0, 1, -7, 127, -128])},
    )
    products = [x for x in frontend.trace(tw.load(path)).walk() if x.op.name == "matmul"]
    assert [x.result.type.dtype for x in products] == [tw.DType.i32]
    check(tw.compile(tw.load(path)), path, floats(7, 32))


def test_weights_of_four_bits_stay_two_to_a_byte():
    import ml_dtypes

    path = write_model(
        """g (float[n, 32] x) => (float y) {
            right = DequantizeLinear<axis = 0, block_size = 16>(w, steps)
            y = MatMul(x, right)
        }""",
        21,
        w=RNG.integers(-8, 8, (32, 7)).astype(ml_dtypes.int4),
        steps=floats(2, 7),
    )
    function = tw.interpret(program := tw.load(path))
    assert program.constants["w"].nbytes == 32 * 4
    check(function, path, floats(3, 32))


def test_inverse_functions_over_their_whole_range():
    names = ["Asin", "Acos", "Atan", "Asinh", "Acosh"]
    nodes = " ".join(f"y{name} = {name}(x)" for name in names)
    path = write_model(f"g (float[n] x) => (float y{', float y'.join(names)}) {{ {nodes} }}")
    sizes = np.r_[np.logspace(-30, 38, 999), np.linspace(0, 2, 1001), np.inf, np.nan]
    x = np.r_[sizes, -sizes].astype(np.float32)
    for name, result in zip(names, tw.interpret(tw.load(path))(x), strict=True):
        with np.errstate(invalid="ignore"):
            right = getattr(np, f"arc{name[1:]}")(x.astype(np.float64))
        np.testing.assert_allclose(result, right, rtol=5e-7, err_msg=name)


def test_random_numbers_warn_and_have_their_moments():
    path = write_model(
        """g (float[n] x) => (float y, float z) {
            y = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
            z = RandomUniform<low = 1.0, high = 5.0, shape = [4000]>()
        }"""
    )
    with pytest.warns(tw.TilewrightWarning, match="the same numbers at each call"):
        y, z = tw.interpret(tw.load(path))(floats(4000))
    moments = [y.mean(), y.std(), z.min(), z.mean(), z.max()]
    np.testing.assert_allclose(moments, [3, 2, 1, 3, 5], atol=0.1)


def test_its_weights_are_bound_and_travel_with_it():
    path = write_model("g (float[n, 3] x) => (float y) { y = MatMul(x, w) }", w=(w := floats(3, 2)))
    program, x = tw.load(path), floats(4, 3)
    for function in (
        tw.interpret(pickle.loads(pickle.dumps(program))),
        pickle.loads(pickle.dumps(tw.interpret(program))),
    ):
        np.testing.assert_allclose(function(x), x @ w, atol=1e-6)
    with pytest.raises(tw.ArgumentError, match="`w` is a constant of `model`"):
        tw.interpret(program, weights={"w": w})


def test_a_gather_by_tuples_that_the_graph_joins():
    """As `transformers` reads a padding mask. The kernel that makes the indices also uses them."""
    path = write_model(
        """g (float[n, 9] x, int64[n, m, 1] rows, int64[n, m, 1] columns) => (float y) {
            pairs = Concat<axis = -1>(rows, columns)
            y = GatherND(x, pairs)
        }"""
    )
    check(tw.compile(tw.load(path)), path, floats(3, 9), *RNG.integers(-3, 3, (2, 3, 5, 1)))


def test_a_rank_that_would_depend_on_an_open_size_is_an_error():
    path = write_model("g (float[n, 1, 3] x) => (float y) { y = Squeeze(x) }")
    assert tw.interpret(tw.load(path))(floats(2, 1, 3)).shape == (2, 3)
    assert tw.interpret(tw.load(path), dims={"n": 1})(floats(1, 1, 3)).shape == (3,)
    with pytest.raises(tw.ExecutionError, match="names no axes"):
        tw.interpret(tw.load(path))(floats(1, 1, 3))


def test_nodes_in_any_order():
    text = """g (float[3] x, bool c) => (float y) {
        y = If(c) <
            then_branch = a () => (float z) { own = Neg(twice) z = Identity(own) },
            else_branch = b () => (float z) { z = Identity(x) }
        >
        twice = Add(once, once)
        once = %s
    }"""
    x = np.arange(3, dtype="f4")
    result = tw.interpret(tw.load(write_model(text % "Sqrt(x)")))(x, np.array(True))
    np.testing.assert_allclose(result, -2 * np.sqrt(x))
    with pytest.raises(tw.ProgramError, match="no earlier node gives `twice`"):
        tw.interpret(tw.load(write_model(text % "Sqrt(twice)")))


def test_constant_scalars_are_no_launches():
    text = "g (float[999] x) => (float y) { a = Clip(x, low, high) y = Add(a, high) }"
    program = tw.load(write_model(text, low=np.float32(0), high=np.float32(6)))
    assert "fill" not in str(tw.analyze(program, target="nvidia.h200_sxm"))


def test_a_gelu_with_its_constants_rounded_to_f16():
    text = """g (float16[9] x) => (float16 y) {
        a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)
    }"""
    root, one, half = np.float16([2**0.5, 1, 0.5])
    assert ops_of(write_model(text, root=root, one=one, half=half)) == ["gelu_erf"]


def test_products_of_bytes_with_weights_are_exact_at_their_extremes(backend):
    """A pair of products with a weight of reduced range only just fits 16 bits."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (7, 64), "u1")
    x[:2], ranges = (
        [[0], [255]],
        {"a": (-64, 64, "i1"), "b": (-128, 127, "i1"), "c": (0, 127, "u1")},
    )
    weights = {k: rng.integers(lo, hi, (64, 19), t, True) for k, (lo, hi, t) in ranges.items()}
    for name, w in weights.items():
        w[:, :2] = ranges[name][:2]
    zeros = {"za": np.zeros(19, "i1"), "zb": np.int8(-3), "zc": rng.integers(0, 256, 19, "u1")}
    nodes = " ".join(f"y{name} = MatMulInteger(x, {name}, zero, z{name})" for name in weights)
    text = f"g (uint8[n, 64] x, uint8 zero) => (int32 ya, int32 yb, int32 yc) {{ {nodes} }}"
    model = backend(tw.load(write_model(text, **weights, **zeros)))
    for rows in (x, x[:1]):
        for y, (name, w) in zip(model(rows, np.array(201, "u1")), weights.items(), strict=True):
            np.testing.assert_array_equal(y, (rows - 201.0) @ (w - 1.0 * zeros[f"z{name}"]))


def test_a_product_of_bytes_without_a_weight():
    text = "g (uint8[n, 4] x, int8[4, m] w) => (int32 y) { y = MatMulInteger(x, w, zero) }"
    x, w = np.arange(200, 208, dtype="u1").reshape(2, 4), np.arange(-6, 6, dtype="i1").reshape(4, 3)
    result = tw.interpret(tw.load(write_model(text, zero=np.uint8(9))))(x, w)
    np.testing.assert_array_equal(result, (x - 9.0) @ w)


def test_a_long_epilogue_of_quantizations_and_rows_of_a_quantized_table():
    rng, stages = np.random.default_rng(0), range(6)
    table, w = rng.integers(-128, 128, (9, 32), "i1"), rng.integers(-9, 9, (32, 117), "i1")
    chain = " ".join(
        f"q{at} = QuantizeLinear(x{at}, s{at}, z) x{at + 1} = DequantizeLinear(q{at}, s{at}, z)"
        for at in stages
    )
    text = f"""g (int64[n] ids) => (float x6) {{
        all = DequantizeLinear(table, s0) rows = Gather(all, ids)
        wide = DequantizeLinear(w, s0) x0 = MatMul(rows, wide) {chain}
    }}"""
    scales = {f"s{at}": np.float32((at + 2) / 8) for at in stages}
    path = write_model(text, table=table, w=w, z=np.int8(5), **scales)
    check(tw.compile(tw.load(path)), path, rng.integers(-9, 9, 11), atol=0)


@pytest.mark.parametrize(("mode", "make"), [("avg", tw.compile), ("max", tw.interpret)])
def test_regions_with_their_own_numbers_of_samples(mode, make):
    path = write_model(
        f"""g (float[2, 3, h, 9] x, float[n, 4] boxes, int64[n] images) => (float y) {{
            y = RoiAlign<mode = "{mode}", output_height = 3, output_width = 2>(x, boxes, images)
        }}"""
    )
    boxes = np.array([[0.2, 1, 8, 6.5], [-4, -3, 2, 1.1], [3, 3, 3.4, 12], [2, 2, 2, 5]], "f4")
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 9), "f4")
    check(make(tw.load(path)), path, x, boxes, np.array([1, 0, 1, 0]))
