"""Calling a program: keywords, array kinds, `out`, weights and donation."""

import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf
from tilewright.errors import ArgumentError, TilewrightWarning
from tilewright.runtime import conversion, dlpack

N = DimVar("n", 0, 4096)
Square = Tensor[(N, N), "f32"]


@func
def product(x: Square, w: ConstTensor[(N, N), "f32"]):
    return x @ w


@func
def both(x: Square, y: Square):
    return x + y, x - y


@func
def double(x: Tensor[(N,), "bf16"]):
    return x + x


@func
def put_row(cache: Square, row: Tensor[(1, N), "f32"]):
    return tf.insert_slice(cache, row[:, ::-1], (0, 0))


def whole(*shape, seed=0):
    """Small whole numbers, whose sums and products are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def test_arguments_by_position_or_name(backend):
    f, x, w = backend(product), whole(5, 5), whole(5, 5, seed=1)
    for result in (f(x, w), f(x, w=w), f(w=w, x=x)):
        assert_array_equal(result, x @ w)
        assert result.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x), "no argument for `w`"),
        (lambda f, x: f(x, x, x), "got 3 arguments, but takes 2"),
        (lambda f, x: f(x, x=x), "`x` twice"),
        (lambda f, x: f(x, ww=x), "did you mean `w`"),
        (lambda f, x: f(x.tolist(), x), "`x` must be an array, but it is a list"),
        (lambda f, x: f(x, None), "`w` must be an array"),
        (lambda f, x: f(np.ma.masked_less(x, 0), x), "mask would be ignored"),
        (lambda f, x: f(x, x, out=whole(3, 4)), r"`out` must have shape \(3, 3\)"),
        (lambda f, x: f(x, x, out=np.zeros((3, 3))), "`out` must be f32, but it is float64"),
        (lambda f, x: f(x, x, out=np.broadcast_to(x, (3, 3))), "`out` is read-only"),
        (lambda f, x: f(x, x, out=(x, x)), "an array for each result"),
    ],
)
def test_a_bad_call(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(tw.interpret(product), whole(3, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "apple.m2_pro"}, "cannot generate code"),
        ({"threads": 0}, "positive integer"),
        ({"isa": "avx9"}, "avx9"),
        ({"dims": [3]}, "must be a dict"),
        ({"weights": {"v": whole(3, 3)}}, "no parameter `v`"),
        ({"weights": {"w": whole(3, 4)}}, "axis 1 of argument `w` must have size n = 3"),
        ({"weights": {"w": whole(3, 3)}, "dims": {"n": 4}}, "must have size 4"),
        ({"weights": {"w": whole(3, 3)}, "donate": ["w"]}, "both bound as a weight and donated"),
        ({"donate": ["y"]}, "no parameter `y` to donate"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(product, **options)


def test_python_numbers_stand_for_scalars(backend):
    @func
    def scale(by: Tensor[(), "f32"], x: Tensor[(3,), "f32"], step: Tensor[(), "i8"]):
        return x * by + tf.cast(step, "f32")

    f, x = backend(scale), whole(3)
    assert_array_equal(f(0.5, x, -3), x / 2 - 3)
    assert_array_equal(f(np.float32(2), x, np.int8(1)), x * 2 + 1)
    for by, step in ((1, 128), (1, 1.5), (1e39, 0), (10**400, 0)):
        with pytest.raises(ArgumentError, match="cannot hold"):
            f(by, x, step)


def test_a_size_that_no_argument_shows(backend):
    @func
    def halves(x: Tensor[(N // 2,), "f32"]):
        return tf.zeros(Tensor[(N,), "f32"])

    with pytest.raises(ArgumentError, match="do not determine the dimension `n`"):
        backend(halves)(whole(3))
    assert backend(halves, dims={"n": 7})(whole(3)).shape == (7,)


def test_results_own_their_memory(backend):
    @func
    def same(x: Square):
        return x, x

    x = whole(3, 3)
    first, second = backend(same)(x)
    first[...] = 9
    assert_array_equal(second, whole(3, 3))
    assert_array_equal(x, whole(3, 3))


@pytest.mark.parametrize(
    "place",
    [
        lambda memory: np.empty((20, 20), np.float32),
        lambda memory: np.empty((20, 20), np.float32).T,
        lambda memory: np.empty((20, 20), ">f4"),
        lambda memory: memory[:20],
        lambda memory: memory[10:30],
        lambda memory: memory[::-2],
    ],
    ids=["dense", "transposed", "swapped", "an argument", "across both", "strided across both"],
)
def test_out_may_lie_anywhere(backend, place):
    memory = whole(40, 20)
    expected, out = memory[:20] @ memory[20:], place(memory)
    assert backend(product)(memory[:20], memory[20:], out=out) is out
    assert_array_equal(out, expected)


def test_several_outs(backend):
    f, x, y = backend(both), whole(4, 4), whole(4, 4, seed=1)
    expected, memory = (x + y, x - y), whole(4, 8)
    f(x, y, out=(memory[:, ::2], memory[:, 1::2]))
    assert_array_equal((memory[:, ::2], memory[:, 1::2]), expected)
    assert_array_equal(f(x, y, out=(None, memory[:, :4])), expected)
    with pytest.raises(ArgumentError, match=r"`out\[0\]` and `out\[1\]` share memory"):
        f(x, y, out=(memory[:, :4], memory[:, 3:7]))
    f(x, y, out=(y, x))
    assert_array_equal((y, x), expected)


def test_a_parameter_named_out(backend):
    @func
    def add(x: Square, out: Square):
        return x + out

    f, x, y, z = backend(add), whole(2, 2), whole(2, 2, seed=1), whole(2, 2)
    assert_array_equal(f(x, out=y), x + whole(2, 2, seed=1))
    assert_array_equal(y, whole(2, 2, seed=1))
    assert f(x, y, out_=z) is z


def test_weights_are_copied_when_bound(backend):
    x, w = whole(33, 33), whole(33, 33, seed=1)
    expected = x @ w
    f, g = backend(product, weights={"w": w}), backend(product, weights={"x": x.T.copy().T})
    w_before = w.copy()
    w[...] = 0
    assert_array_equal(f(x), expected)
    assert_array_equal(g(w_before), expected)
    with pytest.raises(ArgumentError, match="a weight is bound to it"):
        f(x, w=w)


@pytest.mark.parametrize("lay", [np.copy, np.asfortranarray, lambda x: x.astype(">f4")])
def test_a_donated_argument_is_updated_in_place(lay):
    cache, row, expected = lay(whole(5, 5)), whole(1, 5, seed=1), whole(5, 5)
    expected[0] = row[0, ::-1]
    assert tw.compile(put_row, donate=("cache",))(cache, row) is cache
    assert_array_equal(cache, expected)


def test_a_donated_argument_may_overlap_another():
    f, cache, expected = tw.compile(put_row, donate="cache"), whole(70, 70), whole(70, 70)
    expected[0] = expected[0, ::-1].copy()
    assert_array_equal(f(cache, cache[:1]), expected)
    out = whole(70, 70)
    assert f(cache, cache[:1], out=out) is out
    assert_array_equal(out, whole(70, 70))


def test_what_cannot_be_donated():
    f, x = tw.compile(both, donate=("x", "y")), whole(3, 3)
    with pytest.raises(ArgumentError, match="`x` and donated argument `y` share memory"):
        f(x, x)
    with pytest.raises(ArgumentError, match="donated argument `y` is read-only"):
        f(x, np.frombuffer(bytes(36), np.float32).reshape(3, 3))
    with pytest.raises(ArgumentError, match="elements share memory"):
        f(x, np.lib.stride_tricks.as_strided(whole(5), (3, 3), (4, 4)))
    assert_array_equal(x, whole(3, 3))


def test_torch_in_torch_out(backend, torch):
    x, w = torch.tensor(whole(6, 6)), torch.nn.Parameter(torch.tensor(whole(6, 6, seed=1)))
    f, out = backend(product), torch.empty(6, 6)
    assert torch.equal(f(x.T, w), x.T @ w)
    assert torch.equal(f(x[0].expand(6, 6), w), x[0].expand(6, 6) @ w)
    assert torch.equal(f(torch.complex(x, x).conj().imag, w), -x @ w)
    assert f(x, w, out=out) is out
    assert torch.equal(out, x @ w)
    assert isinstance(f(x.numpy(), w), np.ndarray)
    half = x[:, 0].bfloat16()
    torch.testing.assert_close(backend(double)(half), half * 2, rtol=0, atol=0)


def test_torch_tensors_that_do_not_fit(torch):
    f, x = tw.interpret(product), torch.ones(2, 2)
    for bad in (x.to("meta"), x.to_sparse()):
        with pytest.raises(ArgumentError, match="`w` cannot be read as an array"):
            f(x, bad)
    with pytest.raises(ArgumentError, match="requires a gradient"):
        f(x, x, out=torch.nn.Parameter(x.clone()))


def test_autograd_notices_an_overwritten_tensor(torch):
    saved, leaf = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (saved * leaf).sum()
    tw.interpret(product)(saved, saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_dense_arrays_are_not_copied(torch):
    for tensor in (torch.ones(9)[1:], torch.ones(9, dtype=torch.bfloat16)[1:]):
        assert conversion.view_of(tensor, "x")[0].ctypes.data == tensor.data_ptr()
        assert dlpack.to_numpy(tensor).ctypes.data == tensor.data_ptr()


class Foreign:
    """An array of some other library, known only through DLPack and the array API."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array_namespace__(self):
        import torch

        return types.SimpleNamespace(from_dlpack=lambda x: Foreign(torch.from_dlpack(x)))


def test_any_dlpack_array(backend, torch):
    x = torch.tensor(whole(4, 4))
    assert torch.equal(backend(product)(Foreign(x), Foreign(x.T)).tensor, x @ x.T)
    half = x[1].bfloat16()
    torch.testing.assert_close(backend(double)(Foreign(half)).tensor, half * 2, rtol=0, atol=0)


def test_numpy_bf16(backend):
    x = whole(7).astype(ml_dtypes.bfloat16)
    assert_array_equal(backend(double)(x), x + x, strict=True)


def test_calls_from_several_threads(backend):
    @func
    def cube(x: Square):
        return x @ x @ x

    f = backend(cube)
    inputs = [whole(size, size, seed=size) for size in range(1, 200, 3)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(f, inputs), strict=True):
            assert_array_equal(result, x @ x @ x)


def test_a_warning_of_the_program_reaches_the_caller(backend):
    @func
    def outside(x: Tensor[(4,), "f32"]):
        return x[8:12]

    with pytest.warns(TilewrightWarning, match=r"(?s)wholly outside.*x\[8:12\]") as caught:
        backend(outside)
    assert caught[0].filename == __file__


def test_a_compiled_program_shows_its_code():
    f = tw.compile(product)
    assert f.kernels
    assert all(kernel.name in f.source for kernel in f.kernels)
    assert repr(f) == "<compiled product(x: f32[n, n], w: f32[n, n]) -> f32[n, n]>"
