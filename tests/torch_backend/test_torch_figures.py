"""The figures of ops that have no translation: right, or not called exact."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as collectives  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import Report  # noqa: E402

FP8 = torch.float8_e4m3fn


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def program_of(function, *tensors):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    return tw.from_torch(Model(), tensors)


def report_of(function, *tensors):
    return tw.analyze(program_of(function, *tensors), target="nvidia.h200_sxm").to_dict()


@pytest.mark.parametrize(
    ("left", "right", "flops", "precision"),
    [
        ((4096, 4096), (8, 4096, 14336), 481_036_337_152, "upper_bound"),
        ((64, 512), (512, 32), 2 * 64 * 512 * 32, "upper_bound"),
        ((8, 64, 16), (16, 256), 2 * 64 * 16 * 256, "upper_bound"),
        ((8, 64, 16), (8, 16, 32), 8 * 2 * 64 * 16 * 32, "exact"),
    ],
)
def test_grouped_products(left, right, flops, precision):
    """The last offset may leave rows out."""
    offsets = [meta(8, dtype=torch.int32)] * (precision != "exact")
    report = report_of(torch._grouped_mm, meta(*left), meta(*right), *offsets)
    assert (report["totals"]["flops"], report["precision"]) == (flops, precision)


@pytest.mark.parametrize(("dtype", "name"), [(FP8, "fp8e4m3"), (torch.int8, "i8")])
def test_products_of_bytes_run_at_their_own_rate(dtype, name):
    def product(x, w, scale):
        if dtype is torch.int8:
            return torch._int_mm(x, w.t())
        return torch._scaled_mm(x, w.t(), scale, scale, out_dtype=torch.bfloat16)

    n = 8192
    operands = meta(n, n, dtype=dtype), meta(n, n, dtype=dtype), meta(dtype=torch.float32)
    report = report_of(product, *operands)
    assert report["compute-cost"]["flops"] == {name: 2 * n**3}
    assert report["roofline"]["compute_ns"] == pytest.approx(2 * n**3 / 1979e3, rel=1e-3)
    assert report["totals"]["gmem_read_bytes"] == pytest.approx(2 * n * n, abs=8)
    assert report["precision"] == "exact"


def test_an_op_that_cannot_be_counted_makes_its_figures_estimates():
    def function(x):
        y = x @ x
        return torch.linalg.matrix_exp(y)

    analysis = tw.analyze(program_of(function, torch.eye(8)), target="nvidia.h200_sxm")
    report = analysis.to_dict()
    assert report["precision"] == report["memory"]["distinct_precision"] == "estimate"
    assert report["functions"][0]["function_records"]["compute-cost"]["precision"] == "estimate"
    assert "estimate" in [line["precision"] for line in report["lines"]]
    assert "roughly" in str(analysis)


@pytest.fixture
def sixteen_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=16)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def in_place(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


@pytest.mark.parametrize(
    ("collective", "share"),
    [
        (in_place, 2 * 7 / 8),
        (lambda x, group: collectives.all_reduce(x, "sum", group), 2 * 7 / 8),
        (lambda x, group: collectives.all_reduce_coalesced([x, x + 1], "sum", group), 4 * 7 / 8),
        (lambda x, group: collectives.all_gather_tensor(x, 0, group), 7),
        (lambda x, group: collectives.reduce_scatter_tensor(x, "sum", 0, group), 7 / 8),
        (lambda x, group: collectives.all_to_all_single(x, None, None, group), 7 / 8),
        (lambda x, group: collectives.broadcast(x, 0, group), 1),
    ],
)
def test_collectives_go_over_the_link(collective, share, sixteen_ranks):
    group, size = dist.new_group(range(8)), 1 << 28
    program = program_of(lambda x: collective(x, group), meta(8192, size // 2 // 8192))
    dist.destroy_process_group()
    report = tw.analyze(program, target="nvidia.h200_sxm").to_dict()
    assert report["memory"]["communication"] == {"gpu": share * size}
    assert report["roofline"]["link_ns"] == pytest.approx(share * size / 450, rel=1e-5)
    assert (report["roofline"]["bound_by"], report["precision"]) == ("link", "exact")


def test_a_group_that_spans_hosts_goes_over_the_network(sixteen_ranks):
    near, far = (
        report_of(lambda x, g=group: collectives.all_reduce(x, "sum", g), meta(1 << 27))
        for group in (dist.new_group([0, 1]), dist.new_group([0, 8]))
    )
    assert far["totals"]["predicted_ns"] > 5 * near["totals"]["predicted_ns"]


def share_of(function, *tensors):
    report = Report()
    torch.compile(function, backend="tilewright", options={"report": report})(*tensors)
    return report


def test_the_share_counts_the_products_that_stay_in_pytorch():
    x, w = torch.randn(64, 32).double(), torch.randn(32, 16).double()
    report = share_of(lambda x, w, y: (x @ w, y * 2), x, w, torch.randn(64, 16))
    assert report.share == pytest.approx(1 / (2 * 32 + 1))


def test_the_share_takes_an_unknown_op_to_be_heavy():
    @torch.library.custom_op("figures::hidden", mutates_args=())
    def hidden(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x @ w

    hidden.register_fake(lambda x, w: x @ w)
    report = share_of(lambda x, w: hidden(x, w) * 2, torch.randn(8, 32), torch.randn(32, 16))
    assert report.share == pytest.approx(1 / (2 * 32 + 1))
    assert "FLOPs are unknown" in str(report)
