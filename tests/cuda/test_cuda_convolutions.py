"""Convolutions as implicit GEMMs, against PyTorch's. The inputs are small integers, so that every
sum is exact."""

import pytest
from gpus import A100, build, opcodes, simulate
from lowering import generated

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf
from tilewright.frontend.context import current
from tilewright.frontend.values import unwrap, wrap
from tilewright.ops import sliding
from tilewright.ops.conv import CONV_WEIGHT_GRAD

torch = pytest.importorskip("torch")
F, H200 = torch.nn.functional, "nvidia.h200_sxm"
BATCH, HEIGHT = DimVar("batch", 1, 1024), DimVar("height", 1, 300)


@pytest.fixture
def chip(request, tmp_path):
    """With two SMs, small tensors get the tiles of large ones."""
    path = tmp_path / "two.toml"
    path.write_text(f'version = 1\nextends = "{request.param}"\n[chip]\nunits = 2\n')
    return str(path), request.param == H200


def program(body, first, second):
    @func
    def layer(x: Tensor[first, "f16"], w: Tensor[second, "f16"]):
        return body(x, w)

    return layer


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, shape, generator=generator).half() for shape in shapes]


def forward(kind="", **options):
    ours = getattr(tf, f"conv{kind}")
    return (
        lambda x, w: tf.relu(ours(x, w, **options)),
        lambda x, w: getattr(F, f"conv{kind}{x.ndim - 2}d")(x, w, **options).relu(),
    )


LAYERS = {
    "strided": (forward(stride=2, padding=1), (3, 40, 13, 12), (72, 40, 3, 3), True),
    "dilated": (forward(padding=(2, 0), dilation=2), (2, 32, 13, 12), (24, 32, 3, 2), True),
    "stem": (forward(stride=2, padding=3), (2, 3, 20, 21), (24, 3, 7, 7), False),
    "three axes": (forward(padding=1), (1, 32, 4, 5, 6), (16, 32, 3, 3, 3), True),
    "grouped": (forward(padding=1, groups=4), (4, 32, 60), (48, 8, 3), False),
    "transposed": (forward("_transpose", stride=2, padding=1), (2, 32, 5, 6), (32, 72, 4, 3), True),
    "in phases": (forward("_transpose", stride=2, padding=1), (2, 32, 9, 9), (32, 24, 4, 4), True),
}


@pytest.mark.parametrize(
    ("chip", "name"),
    [(A100, "strided"), (A100, "stem"), *((H200, x) for x in LAYERS)],
    indirect=["chip"],
)
def test_layers_run_on_tensor_cores(chip, name):
    (target, is_hopper), ((ours, theirs), *shapes, has_tma) = chip, LAYERS[name]
    f, (x, w) = simulate(program(ours, *shapes), target), drawn(*shapes)
    assert torch.equal(f(x, w), theirs(x.float(), w.float()).half())
    assert len(f.kernels) <= {"transposed": 5, "in phases": 4}.get(name, 3)
    ran = " ".join(opcodes(f))
    assert ("wgmma" if is_hopper else "mma.sync") in ran
    assert ("tensor" in ran and "mbarrier" in ran) == (is_hopper and has_tma)


@pytest.mark.parametrize("chip", ["nvidia.b200_sxm"], indirect=True)
@pytest.mark.parametrize(
    "layer", [LAYERS["in phases"][:3], (forward(stride=2), (4, 32, 20, 20), (72, 32, 1, 1))]
)
def test_rows_in_pieces_and_a_depth_of_one_tile_have_tcgen05(chip, layer):
    (ours, theirs), *shapes = layer
    f, (x, w) = simulate(program(ours, *shapes), chip[0]), drawn(*shapes)
    assert torch.equal(f(x, w), theirs(x.float(), w.float()).half())
    assert any("tcgen05.mma" in opcode for opcode in opcodes(f))


@pytest.mark.parametrize("chip", [H200], indirect=True)
def test_open_sizes_and_a_residual(chip):
    def block(x, w):
        return tf.relu(tf.conv2d(x, w, w[:, 0, 0, 0], padding=1) + x)

    f = simulate(program(block, (BATCH, 32, HEIGHT, 10), (32, 32, 3, 3)), chip[0])
    for shape in ((1, 32, 1, 10), (3, 32, 9, 10)):
        x, w = drawn(shape, (32, 32, 3, 3))
        wide = F.conv2d(x.float(), w.float(), w[:, 0, 0, 0].float(), padding=1)
        assert torch.equal(f(x, w), (wide + x).relu().half())


class Gradients(torch.nn.Module):
    def forward(self, y, x, w):
        options = ([2, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False])
        return torch.ops.aten.convolution_backward(y, x, w, None, *options)[:2]


@pytest.mark.parametrize("chip", [A100, H200], indirect=True)
def test_gradients(chip):
    y, x, w = given = drawn((5, 40, 7, 16), (5, 64, 13, 16), (40, 64, 3, 3))
    f = simulate(tw.from_torch(Gradients(), (y, x, w)), chip[0])
    for result, theirs in zip(f(*given), Gradients()(*(x.float() for x in given)), strict=True):
        assert torch.equal(result, theirs.half())


def test_a_long_sum_over_an_open_batch_is_split():
    def weight_gradient(x, y):
        slides = sliding.slides_of((3, 3), 1, 1, 1)
        return wrap(
            current().builder.emit(CONV_WEIGHT_GRAD, unwrap(x), unwrap(y), slides=slides, groups=1)
        )

    f = simulate(program(weight_gradient, (BATCH, 16, 7, 7), (BATCH, 16, 7, 7)))
    assert any("merge" in launch.summary for launch in f.kernels)
    for batch in (1, 37):
        x, y = drawn((batch, 16, 7, 7), (batch, 16, 7, 7))
        expected = torch.nn.grad.conv2d_weight(x.float(), (16, 16, 3, 3), y.float(), padding=1)
        assert torch.equal(f(x, y), expected.half())


def test_overlapping_windows_read_their_image_once():
    def layers(x, w):
        last = tf.transpose(tf.reshape(x, (2, 20, 30, 8)), (0, 3, 1, 2))
        return tf.conv2d(x, w, None, 1, 2, 2, 8), tf.max_pool(last, 3, 2, 1)

    x, w = drawn((2, 8, 20, 30), (8, 1, 3, 3))
    f = simulate(program(layers, x.shape, w.shape))
    mixed, peaks = f(x, w)
    assert torch.equal(mixed, F.conv2d(x.float(), w.float(), None, 1, 2, 2, 8).half())
    assert torch.equal(peaks, F.max_pool2d(x.view(2, 20, 30, 8).permute(0, 3, 1, 2), 3, 2, 1))
    assert f.counts.global_read_bytes < 3 * x.nbytes


def test_a_large_layer_stores_no_windows_and_a_shared_weight_stays_narrow():
    def twice(x, w):
        return tf.conv2d(tf.relu(tf.conv2d(x, w, padding=1)), w, padding=1)

    layer = program(twice, (64, 128, 56, 56), (128, 128, 3, 3))
    code, binary = build(layer, H200)
    assert sum("wgmma on tensor cores" in x.kernel.notes for x in code.launches) == 2
    assert "serialized" not in binary.log
    report = tw.analyze(layer, target=H200, stage="scheduled").to_dict()
    assert report["memory"]["workspace_bytes"] < 2.1 * 2 * 64 * 128 * 56 * 56


def test_sums_whose_innermost_loop_is_two_phases_fit_in_shared_memory():
    (ours, _), shapes = LAYERS["transposed"][0], ((64, 256, 14, 14), (256, 128, 4, 4))
    code = generated(program(ours, *shapes), H200)
    assert max(kernel.stages for kernel in code.kernels) >= 3


def test_a_schedule_chooses_the_sides_of_the_boxes():
    (ours, theirs), *shapes, _ = LAYERS["strided"]
    layer, (x, w) = program(ours, *shapes), drawn(*shapes)
    text = "tilewright schedule 1\nmatmul0.rows = {}\nmatmul0.columns = 48\n"
    with pytest.raises(tw.ArgumentError, match="a box takes powers of two"):
        simulate(layer, schedule=text.format(64))
    text = text.replace("48", "32\nmatmul0.warps = 3\nmatmul0.depth = 32")
    f = simulate(layer, schedule=text.format(128))
    assert torch.equal(f(x, w), theirs(x.float(), w.float()).half())
