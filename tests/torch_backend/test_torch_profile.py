"""A `Report` that times what `torch.compile` runs."""

import pytest

import tilewright as tw


def test_a_timed_report_has_both_passes_by_module(torch):
    from tilewright.torch import Report

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(2)))
    report, x = Report(timed=True), torch.randn(8, 16)
    fast = torch.compile(lambda x: model(x), backend="tilewright", options={"report": report})
    for _ in range(2):
        (y := fast(x)).sum().backward()
    torch.testing.assert_close(y, model(x))
    profile = report.profile().to_dict()
    products = [kernel for kernel in profile["kernels"] if "matmul" in kernel["ops"]]
    assert sum(kernel["flops"] for kernel in products) == 5 * 2 * 8 * 16 * 16  # none for x's grad
    assert {kernel["scope"].rpartition(".")[2] for kernel in products} == {"0", "1"}
    assert (profile["function"], profile["calls"]) == ("2 programs", 2)
    with pytest.raises(tw.ArgumentError, match="no call has been timed"):
        report.profile()
