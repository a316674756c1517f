"""A training step through `torch.compile` gives what eager gives, with no op left to PyTorch."""

import copy
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import Report, coverage, releases, runner  # noqa: E402
from tilewright.torch.rules import table  # noqa: E402


def compiled(function, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="tilewright", dynamic=False, options=options)


@pytest.fixture
def interpreted(monkeypatch):
    """Segments run in the interpreter, which needs no C compiler."""
    for module in (runner, coverage):
        monkeypatch.setattr(module, "compile", lambda program, **_: tw.interpret(program))


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def check_gradients(function, inputs, fast=None, **tolerances):
    outcomes = []
    for form in (function, fast or compiled(function)):
        torch.manual_seed(1)
        result = form(*inputs)
        outcomes.append((result, torch.autograd.grad(result, inputs, torch.randn_like(result))))
    assert_close(*outcomes, **tolerances)


def test_clipping_and_adamw_write_in_place():
    models = nn.Linear(5, 3), nn.Linear(5, 3)
    models[1].load_state_dict(models[0].state_dict())
    report, places = Report(), [p.data_ptr() for p in models[1].parameters()]
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, amsgrad=True, foreach=True)

        def update(model=model, optimizer=optimizer):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
            optimizer.step()

        step = update if model is models[0] else compiled(update, report=report)
        for number in range(3):
            optimizer.zero_grad()
            model(torch.arange(5.0) - number).square().sum().backward()
            step()
    assert_close(*([*model.parameters()] for model in models))
    assert places == [p.data_ptr() for p in models[1].parameters()]
    assert (report.graphs, report.share) == (2, 1)


def test_the_other_foreach_ops(interpreted):
    def update(x, y, grad, square):
        torch._foreach_addcdiv_([x, y], [grad, x + 1], [square, square], [0.5, -2.0])
        torch._foreach_add_([x, y], [grad, square], alpha=-0.1)
        torch._foreach_minimum_([grad, square], 0.3)
        return torch._foreach_norm([x, y], float("inf")), torch._foreach_pow(0.5, [x])

    ours = [torch.rand(7) for _ in range(4)]
    theirs = copy.deepcopy(ours)
    assert_close((compiled(update)(*ours), ours), (update(*theirs), theirs))


def test_losses_and_slices(interpreted):
    weight = torch.rand(5)
    rows, planes = torch.tensor([4, -100, 0, 2]), torch.randint(5, (2, 3, 4))

    def loss(x, y):
        return (
            functional.cross_entropy(x, rows, weight, label_smoothing=0.1)
            + functional.cross_entropy(x.flip(0), rows, reduction="none")
            + functional.cross_entropy(y, planes, ignore_index=1, reduction="sum")
            + functional.nll_loss(x[0], rows[0])
            + (x[:, 1:3] * x[:, -2:] * x[:, ::3]).sum(1)
        )

    check_gradients(loss, leaves((4, 5), (2, 5, 3, 4)))


def test_replicated_edges_and_normed_weights(interpreted):
    def function(x, v, gain):
        padded = functional.pad(functional.leaky_relu(x), (2, 1, 0, 3), "replicate")
        return padded @ torch._weight_norm(v, gain, 0)

    check_gradients(function, leaves((2, 3, 4), (7, 5), (7, 1)))


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(*inputs), saved


def test_only_the_results_of_products_are_saved(interpreted):
    def loss(x, gate, up, head, labels):
        normed = x * x.square().mean(-1, True).rsqrt()
        hidden = functional.silu(normed @ gate) * (normed @ up)
        return functional.cross_entropy(hidden @ head, labels)

    inputs, fast = leaves((32, 8), (8, 24), (8, 24), (24, 40)), compiled(loss)
    _, saved = saved_by(fast, *inputs, torch.randint(40, (32,)))
    given = {x.data_ptr() for x in inputs}
    made = [x.shape for x in saved if x.numel() > 32 and x.data_ptr() not in given]
    assert sorted(made) == [(32, 24), (32, 24), (32, 40)]
    with pytest.raises(tw.ExecutionError, match="40"):
        fast(*inputs, torch.full((32,), 40))


def test_a_residual_network_with_its_running_statistics(interpreted):
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1)
    model, x = nn.ModuleList(layers), torch.randn(2, 3, 6, 6)
    twin = copy.deepcopy(model)

    def loss(layers):
        y = functional.max_pool2d(layers[1](layers[0](x)).relu(), 2)
        return (y + layers[2](y)).square().mean()

    result, saved = saved_by(compiled(loss), twin)
    assert [each.stride() for each in saved if each.shape == (2, 4, 6, 6)] == [(144, 1, 24, 4)]
    for each in (result, loss(model)):
        each.backward()
    assert_close(*([*m.buffers(), *(p.grad for p in m.parameters())] for m in (twin, model)))


def test_norms_between_products_of_a_batch(interpreted):
    def function(x, w, gain, places):
        y = functional.layer_norm(x @ w + places, (6,), gain)
        return functional.gelu(y @ w) * y.sum(0) + y.mean((0, 1))

    check_gradients(function, leaves((2, 3, 6), (6, 6), (6,), (3, 6)), atol=1e-4, rtol=1e-4)


def test_a_result_that_the_loss_ignores_costs_no_gradient(interpreted):
    def function(x, w):
        logits = x @ w
        return logits.square().mean(), logits, x.tanh() @ w

    inputs, report = leaves((6, 4), (4, 5)), Report()
    fast, moved = compiled(function, report=report), []
    for used in ([0], [0, 1, 2], [1], [0]):
        losses = [sum(form(*inputs)[at].sum() for at in used) for form in (function, fast)]
        moved.append(report.bytes)
        assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))
        moved[-1] = report.bytes - moved[-1]
    assert moved[1] > moved[0] > moved[3] == 0


def test_activations_are_freed_during_the_backward_pass(interpreted, monkeypatch):
    model = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(16, 16), nn.Tanh())))
    twin, x, seen, alive = copy.deepcopy(model), torch.randn(16, 16), [], []
    monkeypatch.setattr(releases, "_LEAST_SLACK_BYTES", 0)
    result, saved = saved_by(compiled(twin), x)
    given = {each.data_ptr() for each in (x, result, *twin.parameters())}
    seen += [weakref.ref(each) for each in saved if each.data_ptr() not in given]
    saved.clear()
    run = runner.SegmentRunner.__call__

    def counting(*args):
        alive.append(sum(ref() is not None for ref in seen))
        return run(*args)

    monkeypatch.setattr(runner.SegmentRunner, "__call__", counting)
    for each in (result, model(x)):
        each.sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (twin, model)))
    assert alive[0] >= 3 > alive[-1]


def test_dropout_draws_what_eager_draws(interpreted):
    def function(x, w):
        y = functional.dropout(x @ w, 0.3).t()
        return checkpoint(lambda y: functional.dropout(y.sin(), 0.3).exp(), y, use_reentrant=False)

    report = Report()
    fast = compiled(function, strict=False, report=report)
    with torch._functorch.config.patch(aggressive_recomputation=True):
        check_gradients(function, leaves((6, 4), (4, 6)), fast)
    assert "aten.bernoulli.p" in [each.op for each in report.fallbacks]
    assert report.segments == 2


def test_dropout_in_our_kernels(interpreted):
    fast = compiled(lambda x: [functional.dropout(x, 0.25) for _ in "ab"], fallback_random=False)
    x = torch.ones(64, 64, requires_grad=True)
    torch.manual_seed(2)
    (first, second), (third, _) = fast(x), fast(x)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    for other, share in ((first, 0.75), (second, 0.75**2), (third, 0.75**2)):
        assert (first * other != 0).float().mean() == pytest.approx(share, abs=0.03)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(2)
    assert_close(fast(x)[0], first)


def test_a_mixture_of_experts():
    chosen = torch.tensor([3, 0, 0, 3, 2, 3, 3, 0] * 3)  # expert 1 gets no token

    def experts(x, w):
        ids, order = chosen.sort()
        ends = torch.histc(ids.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = torch._grouped_mm(x[order], w.transpose(1, 2), ends)
        return torch.empty_like(rows).index_copy(0, order, rows)

    inputs = leaves((24, 16), (4, 8, 16), dtype=torch.bfloat16)
    check_gradients(experts, inputs, atol=0.05, rtol=0.02)


def test_grouped_columns_and_bad_offsets():
    left, right = torch.randn(2, 3, 8).bfloat16(), torch.randn(24, 8).bfloat16().t()
    fast = compiled(lambda *operands: torch._grouped_mm(*operands))
    parts = left[0] @ right[:, :5], left[1] @ right[:, 5:16], left.new_zeros(3, 8)
    assert_close(fast(left, right, torch.tensor([5, 16], dtype=torch.int32)), torch.cat(parts, 1))
    with pytest.raises(tw.ExecutionError, match="a group runs from 9 to 4 of 24"):
        fast(left, right, torch.tensor([9, 4], dtype=torch.int32))


def test_the_gradients_of_the_grouped_product_of_transformers(interpreted, monkeypatch):
    @torch.library.custom_op("training::grouped", mutates_args=())
    def grouped(
        x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor, grad: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        raise AssertionError("it ran in PyTorch")

    grouped.register_fake(lambda x, w, *_: (torch.empty_like(x), torch.empty_like(w)))
    rule = table._LIBRARY_RULES["transformers::grouped_mm_fallback_backward"]
    monkeypatch.setitem(table._LIBRARY_RULES, "training::grouped", rule)
    (x, w), grad = leaves((5, 3), (2, 3, 4)), torch.randn(5, 4)
    expected = torch.autograd.grad(torch.cat([x[:2] @ w[0], x[2:] @ w[1]]), (x, w), grad)
    with torch.no_grad():
        assert_close(
            compiled(lambda *args: grouped(*args))(x, w, torch.tensor([2, 5]), grad), expected
        )
