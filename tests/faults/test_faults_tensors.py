"""A call keeps PyTorch's contracts: storages, wrapper subclasses, versions and gradients."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf

N = DimVar("n", 0, 1 << 22)
Vector = Tensor[(N,), "f32"]


@func
def double(x: Vector):
    return x + x


@func
def scale(x: Tensor[(4,), "bf16"], w: Tensor[(4,), "bf16"]):
    return x * w, x > w


@func
def store(cache: Tensor[(4,), "f32"], row: Tensor[(1,), "f32"]):
    return tf.insert_slice(cache, row, (2,))


def is_resizable(*tensors):
    return all(tensor.untyped_storage().resizable() for tensor in tensors)


def test_every_storage_can_still_be_resized(backend, torch):
    x, w, out = (torch.full((4,), k, dtype=torch.bfloat16) for k in (3, 2, 0))
    w, wide = torch.nn.Parameter(w), torch.ones(8, dtype=torch.bfloat16)
    f, bound = backend(scale), backend(scale, weights={"w": w})
    for _ in range(2):  # the second call is a familiar one
        results = [*f(x, w), *bound(x), *f(wide[::2], w), *f(x, w, out=(out, None))]
        assert is_resizable(x, w, wide, *results)
        assert [y[0].item() for y in results] == [6, True, 6, True, 2, False, 6, True]
    assert results[2].resize_(100)[3] == 6 and results[2]._base is None


def test_a_storage_that_is_freed_and_filled_again(backend, torch):
    f, whole = backend(double), torch.ones(8)
    for x in (whole, whole[4:], whole[1::2]):
        assert f(x).tolist() == f(x).tolist() == [2] * len(x)
        whole.untyped_storage().resize_(0)
        with pytest.raises(tw.ArgumentError, match="storage has been freed"):
            f(x)
        whole.untyped_storage().resize_(32)
        whole.fill_(1)


def test_large_empty_and_misaligned_tensors(torch):
    f = tw.compile(double)
    odd = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).fill_(3)
    for x in (torch.ones(1 << 21), torch.ones(0), torch.ones(4), odd) * 2:
        y = f(x)
        assert torch.equal(y, x + x) and is_resizable(y) and y.data_ptr() % 64 == 0


def test_a_result_in_the_memory_of_a_donated_tensor(torch):
    @func
    def folded(cache: Tensor[(4,), "f32"], row: Tensor[(1,), "f32"]):
        return tf.reshape(store(cache, row), (2, 2))

    f = tw.compile(folded, donate="cache")
    for cache in (torch.zeros(4), torch.zeros(8)[::2]):
        y = f(cache, torch.ones(1))
        assert y.tolist() == [[0, 0], [1, 0]] and is_resizable(y, cache)


def test_a_familiar_donation_is_checked_again(torch):
    @func
    def shifted(cache: Tensor[(4,), "f32"], other: Tensor[(4,), "f32"]):
        return tf.insert_slice(cache, other[::-1][:3], (1,))

    f, whole = tw.compile(shifted, donate="cache"), torch.arange(8.0)
    for _ in range(2):
        cache = torch.zeros(4)
        assert f(cache, whole[4:]) is cache and cache.tolist() == [0, 7, 6, 5] and cache._version
    assert f(whole[1:5], whole[:4]).tolist() == [1, 3, 2, 1]
    with pytest.raises(tw.ArgumentError, match="donated argument `cache` cannot be written"):
        f(torch.zeros(4, requires_grad=True), whole[4:])


def test_a_collective_is_awaited(backend, torch, monkeypatch):
    from torch.distributed import _functional_collectives as collectives

    monkeypatch.setattr(collectives, "wait_tensor", lambda tensor: tensor.fill_(5))
    f = backend(double)
    f(torch.ones(3))
    x, out = (collectives.AsyncCollectiveTensor(torch.zeros(3)) for _ in range(2))
    assert f(x).tolist() == [10] * 3
    assert f(x, out=out) is out and out.elem.tolist() == [10] * 3 and out._version


def test_tensors_that_hold_no_elements_are_refused(backend, torch):
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    f, x = backend(double), torch.ones(3)
    f(x)
    hollow = [TwoTensor(x, x), FakeTensorMode().from_tensor(x), x.to("meta"), x.to_sparse()]
    for bad in (*hollow, torch._efficientzerotensor(3), torch._to_functional_tensor(x)):
        with pytest.raises(tw.ArgumentError, match="`x` cannot be read"):
            f(bad)
        with pytest.raises(tw.ArgumentError, match="`out` cannot be read"):
            f(x, out=bad)
    with pytest.raises(tw.ArgumentError, match="`x` cannot be read"):
        torch.vmap(f)(torch.ones(2, 3))
    with torch.device("meta"):
        assert f(x).tolist() == [2, 2, 2]


def test_a_gradient_is_never_wrong(backend, torch):
    f, x = backend(double), torch.ones(3, requires_grad=True)
    for y in (f(x), f(x), f(x=x * 1), f(x).add_(1), f(x, out=torch.empty(3)), f(x, out=x * 5)):
        assert y.tolist() in ([2] * 3, [3] * 3)
        assert torch.autograd.grad((x + y).sum(), x)[0].tolist() == [3] * 3
    assert torch.autograd.grad((x + f(x.detach())).sum(), x)[0].tolist() == [1] * 3
    with torch.no_grad():
        assert not f(x).requires_grad
    assert torch.autograd.grad(f(x.detach(), out=x * 1).sum(), x)[0].tolist() == [0] * 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_never_dropped(torch):
    from torch.autograd import forward_ad

    f, x = tw.compile(double), torch.ones(3)
    with forward_ad.dual_level():
        assert f(x).tolist() == [2] * 3
        with pytest.raises(tw.ArgumentError, match="only the reverse mode"):
            f(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace the builtin")
def test_a_call_inside_torch_compile_is_one_step(torch):
    f, graphs = tw.compile(double), []
    g = torch.compile(lambda x: (x + f(x)).sum(), backend=lambda m, _: graphs.append(m) or m)
    assert g(torch.ones(3)) == g(torch.ones(3)) == 9 and len(graphs) == 1
    x = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(g(x), x)[0].tolist() == [3] * 3


def test_a_donated_tensor_takes_rows_that_require_a_gradient(torch):
    f, cache = tw.compile(store, donate="cache"), torch.zeros(4)
    row = torch.ones(1, requires_grad=True)
    for k in (1, 2, 3):
        assert f(cache, row * k) is cache and cache.tolist() == [0, 0, k, 0]
    assert torch.autograd.grad(cache.sum(), row)[0].tolist() == [3]
    with pytest.raises(tw.ArgumentError, match="requires a gradient"):
        f(torch.zeros(8, requires_grad=True)[:4], np.ones(1, np.float32))
