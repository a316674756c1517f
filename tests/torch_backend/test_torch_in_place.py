"""Through `torch.compile`, a write to an input and a read of a view touch only their elements."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import runner  # noqa: E402

SHAPE = (2, 3, 1024, 8)
SIMULATED = {"target": "nvidia.a100_sxm", "simulate": True}
LAYOUTS = {
    "dense": lambda x: x[: 2 * 3 * 1024 * 8].view(SHAPE),
    "transposed": lambda x: x[: 2 * 3 * 1024 * 8].view(2, 1024, 3, 8).transpose(1, 2),
    "sliced": lambda x: x.view(2, 3, 1030, 8)[:, :, 6:],
}


def compiled(function, dynamic=False, **options):
    return torch.compile(
        function, backend="tilewright", fullgraph=True, dynamic=dynamic, options=options
    )


@pytest.fixture
def calls(monkeypatch):
    """Each compiled function that is called, with its arguments."""
    made = []

    def compile(*args, **options):
        function = tw.compile(*args, **options)
        return lambda *arrays: made.append((function, arrays)) or function(*arrays)

    monkeypatch.setattr(runner, "compile", compile)
    return made


def writes(caches, row, at, batch, n):
    a, b, c, d, e, f, g, h = caches
    a[:, :, at] = row[:, :, None]
    b.index_copy_(2, at, row[:, :, None])
    c[:, :, n : n + 1] = row[:, :, None]
    c[1, :, -1] += row[0]
    d[batch, :, at + batch] = row
    e[batch, 1, at] = row[:, 0]
    f[:, 1, at, 3] = row[:, :1, 0]
    g.scatter_(2, at.expand(2, 3, 1, 8), row[:, :, None])
    old = h[:, :, 5].clone()
    h[:, :, 5] = row
    return old, a[:, :, 3:5] * 2


def reads(caches, row, at, batch, n):
    a, b, c, d, *_ = caches
    repeated = d.gather(2, at.expand(2, 3, 1, 8))
    return a[:, :, -1] * 2, b[:, :, at] + 1, c[batch, :, at], repeated


def check(function, layout, positions=(4,), **options):
    fast = compiled(function, strict=True, **options)
    ours = [torch.randn(2 * 3 * 1030 * 8) for _ in range(8)]
    theirs = copy.deepcopy(ours)
    for n in positions:
        rest = torch.randn(2, 3, 8), torch.tensor([n]), torch.arange(2), n
        results = [
            form([*map(LAYOUTS[layout], memory)], *rest)
            for form, memory in ((fast, ours), (function, theirs))
        ]
        assert_close(*results)
        assert_close(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", [writes, reads])
def test_only_the_rows_move(function, layout, calls, nvrtc):
    check(function, layout, **SIMULATED)
    ((built, arrays),) = calls
    assert all(x.is_contiguous() for x in arrays if x.numel() > 100)
    moved = built.counts.global_read_bytes + built.counts.global_write_bytes
    assert moved < 2 * 3 * 1024 * 8 * 4 / 4


@pytest.mark.parametrize("layout", ["dense", "sliced"])
def test_writes_at_open_sizes_and_positions(layout, calls):
    check(writes, layout, positions=(4, 9), dynamic=True)
    assert calls[0][0] is calls[1][0]


def test_an_expanded_or_overlapping_input_is_read_where_it_lies(calls):
    def function(wide, windows, weight):
        return wide[7] * 2, wide.sum(1), windows[1:] @ weight

    row, signal = torch.randn(16, dtype=torch.bfloat16), torch.randn(64)
    inputs = row.expand(500, 16), signal.unfold(0, 8, 3), torch.randn(9, 20)[1:, ::4]
    assert_close(compiled(function, strict=True)(*inputs), function(*inputs))
    assert {x.numel() for x in calls[0][1]} == {16, 62, 157}


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def crossed(a, b):
    at = torch.arange(1)
    other = a.index_copy(0, at, b[:1])
    a.copy_(b.index_fill(0, at, 7))
    b.mul_(2)
    return other


def returns_what_it_stored(a, b):
    new = b + 1
    a.copy_(new)
    return new, b[1:], a[1:]


def reads_the_old_value_late(a, b):
    late = b.logcumsumexp(0) + a
    a[0] = 5
    return late


def reads_the_new_value_late(a, b):
    a[0] = b[1]
    return a.logcumsumexp(0) * a


def both_rows(a, b):
    a[3] = 1
    b[5] = 2
    b[:, 0] += 1


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        *(swap, crossed, returns_what_it_stored, both_rows),
        *(reads_the_old_value_late, reads_the_new_value_late),
    ],
)
def test_writes_keep_their_order_and_results_their_own_memory(function, is_interleaved):
    outcomes, start = [], torch.randn(2, 40, 4)
    for form in (compiled(function), function):
        memory = start.clone()
        a, b = memory.view(40, 8).chunk(2, 1) if is_interleaved else (x.clone() for x in memory)
        results = tree_leaves(form(a, b))
        written = a.clone(), b.clone()
        a.zero_()
        outcomes.append((written, results))
    assert_close(*outcomes)


def test_an_update_that_stays_in_pytorch_runs_in_place():
    def function(wide, cache, at, back):
        wide[:, at] = 2.5
        cache[:, at[0] : at[0] + 1] = 1
        cache[:, back - 1 : back] = 3

    ours = torch.zeros(2, 4096, dtype=torch.float64), torch.zeros(2, 4096)
    theirs, fast = copy.deepcopy(ours), compiled(function, dynamic=True)
    fast(*ours, torch.tensor([7]), -2)
    with torch.profiler.profile(profile_memory=True) as profile:
        fast(*ours, torch.tensor([9]), -5)
    function(*theirs, torch.tensor([7]), -2)
    function(*theirs, torch.tensor([9]), -5)
    assert_close(ours, theirs)
    assert max(event.cpu_memory_usage for event in profile.events()) < 4096


def test_autograd_sees_a_write():
    def function(x):
        x[0] = 1

    x, weight = torch.zeros(4), torch.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    compiled(function)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_buffers_are_updated_while_training():
    class Decayed(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
            self.register_buffer("scale", torch.ones(4))

        def forward(self, x):
            y = self.norm(self.linear(x)) * (self.scale + 1)
            self.scale.mul_(0.5)
            return (y * (self.scale + 2)).sin().sum()

    model, x = Decayed(), torch.randn(2, 6, 4)
    twin = copy.deepcopy(model)
    for form in (model, compiled(twin, strict=True)):
        (form(x[0]) + form(x[1])).backward()
    assert_close(twin.state_dict(), model.state_dict())
    assert_close(
        *([p.grad for p in each.parameters()] for each in (twin, model)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1000), (torch.float16, 3000)])
def test_narrow_floats_are_scattered_as_f32_sums(dtype, count):
    def scatters(table, index, rows):
        return (
            table.index_add(0, index, rows),
            table.scatter_add(0, index[:, None].expand(rows.shape), rows),
            table.t().scatter_add(1, index.repeat(4, 1), rows.t()).t(),
            table.index_put((index,), rows, accumulate=True),
        )

    def gathers(tables, index):
        a, b, c, d = tables
        picked = c.gather(0, index[:, None].expand(-1, 4)) + d.index_select(0, index)
        return nn.functional.embedding(index, a) + b[index] + picked

    index, rows = torch.ones(count, dtype=torch.long), torch.ones(count, 4, dtype=dtype)
    tables = [torch.zeros(3, 4, dtype=dtype, requires_grad=True) for _ in range(4)]
    compiled(gathers, strict=True)(tables, index).backward(rows)
    sums = compiled(scatters, strict=True)(tables[0].detach(), index, rows)
    for result in (*sums, *(table.grad for table in tables)):
        assert result.tolist() == [[0] * 4, [count] * 4, [0] * 4]


@pytest.mark.parametrize("dynamic", [False, True])
def test_repeated_calls_go_by_addresses_and_keep_their_checks(dynamic, monkeypatch):
    def step(cache, x, at):
        cache[:, at] = x.T[:, None]
        return x.exp(), cache[:, 1] * 2

    def inputs(rows, at=3):
        return torch.randn(rows, 9, 4)[:, 2:], torch.randn(rows, 4).T, torch.tensor([at])

    slow, run = [], runner.SegmentRunner._run
    monkeypatch.setattr(runner.SegmentRunner, "_run", lambda *args: slow.append(1) or run(*args))
    fast, sizes = compiled(step, dynamic), [5] * 4 + [6, 5, 6, 6, 6] * dynamic
    for rows in sizes:
        theirs = copy.deepcopy(ours := inputs(rows))
        assert_close((fast(*ours), ours), (step(*theirs), theirs), check_stride=True)
        assert ours[0]._version == 1
    assert len(slow) == 2 + 2 * dynamic
    with pytest.raises(tw.ExecutionError, match="7"):
        fast(*inputs(sizes[-1], at=7))
    cache, *rest = inputs(sizes[-1])
    cache.untyped_storage().resize_(cache.nbytes + 64)
    with pytest.raises((RuntimeError, tw.ArgumentError), match="storage"):
        fast(cache, *rest)
