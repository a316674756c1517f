"""`torch.compile(model, backend="tilewright")` gives what eager gives."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from tiny_models import Transformer  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import Report, runner  # noqa: E402


def compiled(model, dynamic=False, **options):
    return torch.compile(
        model, backend="tilewright", fullgraph=True, dynamic=dynamic, options=options
    )


@pytest.fixture
def builds(monkeypatch):
    """Each function that the back end compiles."""
    made = []

    def compile(*args, **options):
        made.append(tw.compile(*args, **options))
        return made[-1]

    monkeypatch.setattr(runner, "compile", compile)
    return made


@torch.no_grad()
def test_one_build_serves_every_batch_and_length(builds):
    model = Transformer(layers=2).eval()
    fast = compiled(model, dynamic=True, strict=True, freeze=True)
    for shape in ((3, 11), (2, 37), (5, 4)):
        tokens = torch.randint(0, 50, shape)
        assert_close(fast(tokens), model(tokens))
    (function,) = builds
    summaries = [kernel.summary for kernel in function.kernels]
    assert sum("matmul" in each and "reduce_max" in each for each in summaries) == 2
    assert sum("matmul" in each and "gelu" in each for each in summaries) == 2


def test_a_training_step_gives_the_gradients_of_eager():
    model, tokens = Transformer(), torch.randint(0, 50, (2, 12))
    twin, report = copy.deepcopy(model), Report()
    losses = model(tokens, tokens), compiled(twin, strict=True, report=report)(tokens, tokens)
    for loss in losses:
        loss.backward()
    assert_close(*losses)
    assert_close(*({name: p.grad for name, p in m.named_parameters()} for m in (twin, model)))
    assert (report.graphs, report.share) == (2, 1)


@torch.no_grad()
def test_frozen_weights_are_bound_once_and_again_when_they_change(builds):
    first, second, x = nn.Linear(8, 4), nn.Linear(8, 4), torch.randn(20, 8)
    call = compiled(lambda layer, x: layer(x), freeze=True)
    for layer in (first, second, first, second):
        assert_close(call(layer, x), layer(x))
    assert len(builds) == 2
    first.load_state_dict(nn.Linear(8, 4).state_dict())
    assert_close(call(first, x), first(x))
    second.weight.data = torch.ones(4, 8)
    assert_close(call(second, x), second(x))
    assert len(builds) == 4


@torch.no_grad()
def test_packed_weights_are_freed_with_their_module(builds):
    call = compiled(lambda layer, x: layer(x), freeze=True)
    for _ in range(2):
        call(nn.Linear(8, 4), torch.randn(20, 8))
    last = weakref.ref(builds.pop())
    gc.collect()
    gc.collect()
    assert last() is None


@torch.no_grad()
def test_weights_are_read_at_each_call_unless_frozen():
    layer, x = nn.Linear(8, 4), torch.randn(20, 8)
    fast = compiled(layer)
    fast(x)
    layer.weight.data.mul_(2)
    assert_close(fast(x), layer(x))


def test_rows_share_the_arithmetic_of_their_indices(builds):
    def resample(x):
        larger = nn.functional.interpolate(x, scale_factor=2.5, mode="bilinear")
        return larger, nn.functional.pad(x, (2, 1, 0, 3), "reflect"), x.roll(3, -1)

    x = torch.randn(2, 16, 12, 20)
    assert_close(compiled(resample, strict=True)(x), resample(x), rtol=1e-5, atol=1e-5)
    gathers = [kernel.summary for kernel in builds[0].kernels if "gather" in kernel.summary]
    assert sorted(gathers) == ["gather"] * 4 + ["gather, sub, clamp, mul, add"]


def test_a_length_that_is_halved_and_doubled_meets_itself_in_one_segment(monkeypatch):
    def skip(x):
        small = x[..., ::2] * 2
        up = nn.functional.interpolate(small, scale_factor=2.0)
        return torch.cat([up, x], 1), up + x, nn.functional.interpolate(small, x.shape[-1])

    monkeypatch.setattr(Report, "compile", lambda _, program, **__: tw.interpret(program))
    fast = compiled(skip, dynamic=True, strict=True, report=(report := Report()))
    for length in (8, 14):
        x = torch.randn(1, 1, length)
        assert_close(fast(x), skip(x))
    assert (report.graphs, report.segments) == (1, 1)


def with_an_unknown_op(x, w):
    return torch.erfc(x @ w).exp() + (x * 2)[:, :4]


def test_the_report_names_what_stays_in_pytorch():
    x, w, report = torch.randn(6, 8), torch.randn(8, 4), Report()
    assert_close(compiled(with_an_unknown_op, report=report)(x, w), with_an_unknown_op(x, w))
    (left,) = report.fallbacks
    assert (left.op, left.count, left.flops) == ("aten.erfc.default", 1, 24)
    assert left.span.line == with_an_unknown_op.__code__.co_firstlineno + 1
    assert (report.segments, report.flops) == (2, 2 * 6 * 8 * 4 + 24 + 24 + 48 + 24)
    assert "aten.erfc.default × 1: 4.8% of the FLOPs" in str(report)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"strict": True},
            "(?s)`aten.erfc.default` would stay in PyTorch.*torch.erfc",
        ),
        ({"frezee": True}, "did you mean `freeze`"),
        ({"report": True}, "must be a Report"),
        ({"threads": 0}, "must be a positive integer"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(Exception, match=words):
        compiled(with_an_unknown_op, **options)(torch.randn(6, 8), torch.randn(8, 4))


def test_strides_aliases_and_writes_are_those_of_eager():
    def function(x, y):
        y[1:, ::2] += 1
        z = x.exp()
        return z, z[1:], x[0], x.clone(), (x * y).as_strided((2, 2), (1, 3), 1), torch.zeros(2)

    x, y = torch.randn(5, 4).t(), torch.randn(4, 5)
    ours, theirs = y.clone(), y.clone()
    results = compiled(function)(x, ours)
    assert_close(results, function(x, theirs), check_stride=True)
    assert_close(ours, theirs)
    storages = [each.untyped_storage().data_ptr() for each in (*results, x)]
    assert storages[0] == storages[1]
    assert storages[2] == storages[-1] != storages[3]


def test_random_ops_draw_what_eager_draws():
    def function(x):
        return functional.dropout(x.exp(), 0.5).sin() + torch.rand(x.shape)

    x, results = torch.randn(4, 5), []
    for form in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(form(x))
    assert_close(*results)


def test_numbers_and_sizes_that_change_from_call_to_call(builds):
    def function(x, shift, scale):
        ramp = torch.arange(x.shape[0] * 2)[1::2, None]
        return (x[:, 1:-1] + shift) * scale / x.shape[1] ** 0.5 + ramp, x.flatten()[-3:] * 2

    fast = compiled(function, dynamic=True, strict=True)
    for shape, shift, scale in (((3, 7), 4, 0.5), ((6, 5), -9, 1.25)):
        x = torch.randn(shape)
        assert_close(fast(x, shift, scale), function(x, shift, scale))
    assert len(builds) == 1


def test_sizes_that_depend_on_the_data_and_f64_stay_in_pytorch():
    def function(x):
        y = x * 2
        return y[y > 0].sum() + y.double().exp().float()

    x, report = torch.randn(9), Report()
    assert_close(compiled(function, report=report)(x), function(x))
    assert {"it works on float64", "one of its sizes depends on the data"} <= {
        each.reason for each in report.fallbacks
    }


def test_a_row_that_sees_no_key_gives_zeros():
    q, k, v = torch.randn(3, 2, 2, 300, 8)
    mask = torch.rand(2, 1, 300, 300) > 0.5
    mask[0, 0, 7], mask[1, 0, 9, :280] = False, False
    attend = functional.scaled_dot_product_attention
    result = compiled(attend, strict=True)(q, k, v, mask)
    assert_close(result, attend(q, k, v, mask))
    assert not result[0, :, 7].any()


def test_bad_data_is_an_error_at_its_line():
    def function(x, rows, columns, divisor):
        return x[rows, columns] // divisor

    fast, x, one = compiled(function), torch.arange(12).view(3, 4), torch.tensor([1])
    assert fast(x, -one, -2 * one, one).tolist() == [10]
    for column in (4, -5):
        with pytest.raises(tw.ExecutionError, match=rf"(?s){column}.*x\[rows, columns\]"):
            fast(x, one, column * one, one)
    with pytest.raises(tw.ExecutionError, match="divided by zero"):
        fast(x, one, one, 0 * one)


@torch.no_grad()
def test_a_convolutional_network_in_channels_last():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.GroupNorm(2, 8), nn.Hardswish(), nn.Upsample(scale_factor=2), nn.AvgPool2d(2)),
    )
    model[1].running_var.uniform_(0.5, 2)
    x = torch.randn(2, 3, 10, 10).to(memory_format=torch.channels_last)
    result = compiled(model.eval(), strict=True, freeze=True)(x)
    assert_close(result, model(x), check_stride=True)


@torch.no_grad()
def test_the_same_graph_runs_as_simulated_cuda(nvrtc):
    model, tokens = Transformer().eval(), torch.randint(0, 50, (2, 12))
    fast = compiled(model, strict=True, freeze=True, target="nvidia.a100_sxm", simulate=True)
    assert_close(fast(tokens), model(tokens))


def test_extremes_of_int64_scalars_and_vectors():
    def function(x, y):
        return torch.maximum(x, y), torch.minimum(x[:, None], y), torch.maximum(x[0], y[1])

    x = torch.tensor([-(2**63), 2**63 - 1, -1, 0, 2**62])
    assert_close(compiled(function)(x, x.flip(0)), function(x, x.flip(0)))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:Converting mask")
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fused_encoder_layer(options):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options).eval()
    for weight in layer.parameters():
        weight.normal_(0, 0.4)
    padding, later = torch.arange(7) >= torch.tensor([[7], [4]]), torch.ones(7, 7).triu(1).bool()

    def three_ways(x):
        return layer(x), layer(x, None, padding), layer(x, later, padding)

    x = torch.randn(2, 7, 16)
    assert_close(compiled(three_ways, strict=True)(x), three_ways(x))


def test_angles_and_remainders_at_every_edge():
    def both(x, y):
        return torch.atan2(x, y), x % y, torch.fmod(x, y), x // y

    sizes = torch.tensor([0, 1e-40, 0.1, 0.3, 1, 3, 2**24 - 1, 1e12, torch.inf, torch.nan])
    edges, ordinary = torch.cat([sizes, -sizes]), (10 ** (6 * torch.rand(400, 2) - 3)).neg_()
    x, y = torch.cat([torch.cartesian_prod(edges, edges), ordinary]).T.contiguous()
    angle, _, rest, quotient = ours = compiled(both, strict=True)(x, y)
    exact = torch.fmod(x.double(), y.double()).float()  # eager's own overflows in a huge quotient
    assert_close(rest, exact, rtol=0, atol=0, equal_nan=True)
    assert_close(ours[1], (x.double() % y.double()).float(), equal_nan=True)
    assert_close(angle, torch.atan2(x, y), equal_nan=True)
    assert_close(quotient, (x.double() // y.double()).float(), equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"target": "nvidia.a100_sxm", "simulate": True}])
def test_scattering_extremes(options, request):
    def extremes(x, index, src):
        rows = index[:, :1].expand_as(src)
        least = x.scatter_reduce(0, index, src, "amin", include_self=False)
        return least, x.scatter_reduce(0, rows, src, "amax")

    if options:
        request.getfixturevalue("nvrtc")
    x, index, src = torch.randn(9, 12), torch.randint(8, (30, 12)), torch.randn(30, 12)
    src[0, :3], x[:, 4] = torch.tensor([torch.nan, torch.inf, -torch.inf]), -torch.nan
    ours = compiled(extremes, strict=True, **options)(x, index, src)
    assert_close(ours, extremes(x, index, src), rtol=0, atol=0, equal_nan=True)


def test_distances_and_resampling_with_channels_last():
    def all_three(x, a, b):
        padded = functional.pad(x, (1, 2, 2, 1), "reflect")
        return padded, functional.interpolate(x, (7, 9), mode="bilinear"), torch.cdist(a, b, 1)

    x, a, b = torch.randn(2, 5, 6, 8).permute(0, 3, 1, 2), torch.randn(2, 7, 4), torch.randn(5, 4)
    assert_close(compiled(all_three, strict=True)(x, a, b), all_three(x, a, b))


def test_scaling_open_sizes_by_a_fraction():
    def scaled(x):
        return functional.interpolate(x, scale_factor=(1.5, 0.25))

    fast = torch.compile(scaled, backend="tilewright", dynamic=True, options={"strict": True})
    for x in (torch.randn(2, 3, 5, 19), torch.randn(2, 3, 8, 13)):
        assert_close(fast(x), scaled(x))


@pytest.mark.parametrize(("padding", "is_aligned"), [("zeros", False), ("border", True)])
def test_sampling_a_grid(padding, is_aligned):
    def sample(image, grid):
        return functional.grid_sample(image, grid, padding_mode=padding, align_corners=is_aligned)

    image, grid = torch.randn(2, 3, 5, 6), torch.randn(2, 4, 7, 2)
    grid[0, 0, :2, 0] = torch.tensor([1e30, -1e30])
    assert_close(compiled(sample, strict=True)(image, grid), sample(image, grid))
