"""`tw.from_torch` takes what `torch.export` takes: every declared size, and any kind of state."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.export import Dim  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tilewright as tw  # noqa: E402


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("lowest", [0, 1])
def test_a_dimension_runs_at_the_least_size_that_it_declares(lowest, backend):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Flatten())
    shapes = [{0: Dim("b", min=lowest, max=256), 1: Dim("n", min=1, max=9)}]
    program = tw.from_torch(model, (torch.randn(5, 3, 4),), shapes)
    run = backend(program, weights=program.weights)
    for shape in [(lowest, 1), (1, 9), (256, 1)]:
        x = torch.randn(*shape, 4)
        assert_close(run(x), model(x))
    assert tw.analyze(program).to_dict(["compute-cost"])["open_dims"]["b"] == [lowest, 256]


def test_a_size_at_which_the_trace_is_wrong_stays_refused():
    shapes, x = [{0: Dim("b", min=0, max=9)}], torch.randn(5, 4)
    last = tw.compile(tw.from_torch(Function(lambda x: x[-1] * 2), x, shapes))
    assert_close(last(x[:1]), x[0] * 2)
    with pytest.raises(tw.ArgumentError, match="from 1 to 9"):
        last(x[:0])
    with pytest.warns(tw.TilewrightWarning, match="`b` must be at least 2"):
        second = tw.compile(tw.from_torch(Function(lambda x: x[1] * 2), x, shapes))
    with pytest.raises(tw.ArgumentError, match="from 2 to 9"):
        second(x[:1])


class Counter(nn.Module):
    """Writes its buffer through what `reference` makes of it."""

    def __init__(self, reference):
        super().__init__()
        self.register_buffer("counts", torch.arange(12.0).view(3, 4))
        self.references = [reference(self.counts)]

    def forward(self, x):
        before = self.counts.sum()
        self.references[0].add_(x.sum())
        return self.counts * x + before


@pytest.mark.parametrize(
    "reference", [lambda x: x, lambda x: x[1:, 1:3].T, lambda x: x.view(-1)[3:9], lambda x: x[:, 3]]
)
def test_a_buffer_that_is_written_through_a_second_reference(reference):
    model, x = Counter(reference), torch.randn(4)
    program = tw.from_torch(model, x)
    assert [*program.weights] == ["counts"]
    result, counts = tw.compile(program, weights=program.weights)(x)
    assert_close((result, counts), (model(x), model.counts))


def test_a_buffer_of_two_modules_and_a_tensor_that_is_no_buffer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
            self.second.running_mean, self.steps = self.first.running_mean, torch.zeros(())

        def forward(self, x):
            self.steps += 1
            return self.second(self.first(x) + 1) + self.first.running_mean * self.steps

    model, x = Model(), torch.randn(8, 4)
    program = tw.from_torch(model, x)
    result = tw.interpret(program, weights=program.weights)(x)[0]
    assert_close(result, model(x))


def test_references_that_overlap_in_part_are_refused_with_a_remedy():
    model, whole = Counter(lambda x: x), torch.zeros(4, 4)
    model.counts, model.references = whole[:3], [whole[1:]]
    with pytest.raises(tw.ProgramError, match=r"(?s)shares memory.*one buffer"):
        tw.from_torch(model, torch.ones(4))


def test_a_model_that_takes_and_returns_a_cache():
    class Cache:
        """It makes a tensor of its own when it is built, as `DynamicCache` does."""

        def __init__(self, keys):
            self.keys = torch.cat([torch.tensor([]), keys])

    class Step(nn.Module):
        def forward(self, x, cache):
            return x * cache.keys.sum(), Cache(torch.cat([cache.keys, x]))

    x, keys = torch.randn(2), torch.randn(3)
    with pytest.raises(tw.ProgramError, match="register_pytree_node"):
        tw.from_torch(Function(Cache), x)
    with pytest.raises(tw.ProgramError, match="register_pytree_node"):
        tw.from_torch(Step(), (x, Cache(keys)))
    torch.utils._pytree.register_pytree_node(
        Cache,
        lambda cache: ([cache.keys], None),
        lambda leaves, _: Cache(*leaves),
        flatten_with_keys_fn=lambda c: ([(torch.utils._pytree.GetAttrKey("keys"), c.keys)], None),
    )
    program = tw.from_torch(Step(), (x, Cache(keys)))
    result = tw.compile(program, weights=program.weights)(x, keys)
    assert_close(result, (x * keys.sum(), torch.cat([keys, x])))


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_program_that_is_exported_already(is_decomposed):
    model, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    exported = torch.export.export(model, (x,))
    program = tw.from_torch(exported.run_decompositions() if is_decomposed else exported)
    result, *state = tw.interpret(program, weights=program.weights)(x)
    assert_close((result, state), (model(x), [*model.buffers()]))
