"""Moving reshapes and windows changes no value, and saves work."""

import random

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import runner  # noqa: E402
from tilewright.torch.backend import compile_graph  # noqa: E402
from tilewright.torch.decompose import decompositions  # noqa: E402


@pytest.fixture
def interpreted(monkeypatch):
    """Checks a function against eager, and gives the FLOPs of its program."""
    flops = []

    def compile(program, **_):
        flops.append(tw.analyze(program, target="nvidia.a100_sxm").to_dict()["totals"]["flops"])
        return tw.interpret(program)

    def run(function, *args):
        module = make_fx(function, tracing_mode="fake")(*args)
        result = compile_graph(module, {"strict": True}, set())(*args)
        torch.testing.assert_close(result, function(*args), rtol=1e-4, atol=1e-4)
        return flops[-1]

    monkeypatch.setattr(runner, "compile", compile)
    return run


def test_only_the_token_that_is_read_is_computed(interpreted):
    def last_token(x, w):
        return (x @ w).relu()[:, -1] * 2

    assert interpreted(last_token, torch.randn(3, 20, 8), torch.randn(8, 5)) == 3 * 5 * (2 * 8 + 2)


def test_the_window_moves_up_through_any_op_that_keeps_its_axis(interpreted):
    def last_token(x, w):
        return torch.cat([x @ w, x], -1)[:, -1] * 2

    assert interpreted(last_token, torch.randn(3, 20, 8), torch.randn(8, 5)) == 3 * (5 * 16 + 13)


def step(rng, x, earlier, pool):
    """One more op. `pool` supplies the elements of other operands."""

    def other(*shape):
        return pool[: torch.Size(shape).numel()].view(shape)

    dim, size = rng.choice([*enumerate(x.shape)])
    width = x.shape[-1]
    cut = slice(rng.randrange(size), None, rng.choice([1, 2, size]))
    partners = [y for y in earlier if y.shape == x.shape]
    choices = [
        lambda: x @ other(width, rng.choice([1, 4, 6])) / width,
        lambda: x @ other(*x.shape[:-2], width, 4) / width,
        lambda: x + other(*(rng.choice([1, n]) for n in x.shape[rng.randrange(x.ndim) :])),
        lambda: x * rng.choice(partners).tanh(),
        lambda: x.transpose(dim, -1),
        lambda: x.flatten(max(dim - 1, 0), dim) if x.ndim > 2 else x.unsqueeze(dim),
        lambda: x.unflatten(dim, (2 - size % 2, -1)),
        lambda: x[(*[slice(None)] * dim, cut)],
        lambda: x.softmax(dim),
        lambda: x - x.mean(dim, keepdim=True),
        lambda: functional.layer_norm(x, (width,), other(width), other(width), 0.1),
    ]
    return rng.choices(choices, [2, 1, 2, 1, 1, 1, 1, 3, 1, 1, 1])[0]()


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(interpreted, seed):
    def chains(x, pool):
        rng, ends = random.Random(seed), []
        for _ in range(6):
            values = [x @ pool[:24].view(4, 6)]
            for _ in range(6):
                values.append(step(rng, values[-1], values, pool))
            ends.append(values[-1] * 2)
        return ends

    interpreted(chains, torch.randn(2, 3, 4, 4), torch.randn(4096))


def test_indices_of_separate_axes_and_of_shared_ones(interpreted):
    def picks(x, i, j):
        grown = x[:, i[:, None], j], x[:, i[:, None, None], j.view(2, 3)], x[i[:, None] % 2, j]
        return *grown, x[:, i, j[:, None]], x[:, i, i], x[i[:, None] % 2, :, j], x[:, i[:2], j[:1]]

    interpreted(picks, torch.randn(2, 4, 5), torch.randint(-4, 4, (7,)), torch.randint(-4, 4, (6,)))


@pytest.mark.parametrize(("mode", "flops_each"), [("bilinear", 4 + 3), ("nearest", 1)])
def test_the_channels_share_the_arithmetic_of_a_grid(interpreted, mode, flops_each):
    def sample(x, grid):
        return torch.nn.functional.grid_sample(x, grid, mode, align_corners=False)

    def flops(channels):
        x, grid = torch.randn(2, channels, 4, 5), torch.randn(2, 3, 6, 2)
        return interpreted(make_fx(sample, decompositions(), tracing_mode="fake")(x, grid), x, grid)

    assert flops(3) - flops(2) == 2 * 3 * 6 * flops_each
