"""Gradients of programs with loops, branches, meshes and calls, against PyTorch's autograd."""

import linecache
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from programs import close, normal, run

import tilewright as tw
from tilewright import (
    ConstTensor,
    DimVar,
    Mesh,
    ModuleList,
    Tensor,
    ceildiv,
    func,
    module,
    tf,
    tile,
)
from tilewright.frontend import trace

torch = pytest.importorskip("torch")

N = DimVar("n", 1, 4096)
Rows, Square, Scalar = Tensor[(N, 8), "f32"], Tensor[(8, 8), "f32"], Tensor[(), "f32"]
X, W = normal(11, 8), normal(8, 8) / 3


def autograd(loss, *arrays, order=1):
    """The gradients by all the arrays. For `order` 2, those of their sum of squares."""
    inputs = [torch.from_numpy(x).double().requires_grad_() for x in arrays]
    total = loss(*inputs)
    for _ in range(order):
        found = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
        total = sum(each.square().sum() for each in found)
    return [each.detach().numpy() for each in found]


def all_close(actual, expected, tolerance=2e-4):
    for pair in zip(actual, expected, strict=True):
        close(*pair, tolerance)


@func
def recurrent(x: Rows, w: Square):
    states = tf.zeros_like(x)
    states[0] = x[0]
    for t in range(1, N):
        states[t] = tf.tanh(states[t - 1] @ w + x[t])
    return tf.sum(states * states)


def _recurrent(x, w):
    states = [x[0]]
    for row in x[1:]:
        states.append((states[-1] @ w + row).tanh())
    return torch.stack(states).square().sum()


@func
def settling(x: Rows, w: Square):
    steps = 0
    while steps < 20 and tf.amax(tf.abs(x)) > 0.3:
        if tf.sum(x[0]) > 0:
            x = tf.sin(x @ w)
        else:
            x[1:] *= x[:-1] * 0.3
            x[0] = -0.5 * x[0]
        steps += 1
    return tf.sum(x * x)


def _settling(x, w):
    for _ in range(20):
        if x.abs().max() > 0.3:
            x = (x @ w).sin() if x[0].sum() > 0 else torch.cat([-0.5 * x[:1], x[1:] * x[:-1] * 0.3])
    return x.square().sum()


@func
def placed(x: Rows, w: Square):
    y, total = tf.empty(Tensor[(N, 8), "f32"]), tf.zeros(())
    with Mesh(("cta",), layout=(ceildiv(N, 4),), names=("block",)) as m:
        top = m.block * 4
        own = tf.reshard(x[top : top + 4], "smem")
        sums = tf.zeros_like(own)
        for keys in tile(top + 4, 2):  # each block takes its own number of trips
            sums = sums + tf.sigmoid(tf.matmul(own, x[keys], b_layout="NK")) @ x[keys]
        y[top : top + 4] = sums @ w
        total += tf.sum(own * own)
    return tf.sum(tf.sin(y)) + total


def _placed(x, w):
    blocks = torch.arange(len(x)) // 4
    return (((x @ x.T).sigmoid() * (blocks[:, None] >= blocks)) @ x @ w).sin().sum() + (x * x).sum()


@func
def split(x: Rows, w: Square):
    with Mesh(("cta", "thread"), layout=(2, 4), names=("a", "b")) as m:
        left, right = tf.reshard(x, (N, 8 @ m.a), "smem"), tf.reshard(w, (8 @ m.a, 8 @ m.b), "rmem")
        sums = tf.zeros((2,))
        sums[m.a] = tf.sum(tf.cos(tf.local(left)))
        return tf.sum(tf.tanh(left @ right)) + tf.sum(tf.sin(left * (m.a + 1))) + tf.prod(sums)


def _split(x, w):
    scaled = x * torch.tensor([1, 2]).repeat_interleave(4)
    return (x @ w).tanh().sum() + scaled.sin().sum() + x[:, :4].cos().sum() * x[:, 4:].cos().sum()


PROGRAMS = {recurrent: _recurrent, settling: _settling, placed: _placed, split: _split}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: each.name)
def test_first_and_second_derivatives(program):
    gradient = tw.grad(program)

    @func
    def penalty(x: Rows, w: Square):
        dx, dw = gradient(x, w)
        return tf.sum(dx * dx) + tf.sum(dw * dw)

    all_close(run(gradient, X, W, n=11), autograd(PROGRAMS[program], X, W))
    all_close(run(tw.grad(penalty), X, W, n=11), autograd(PROGRAMS[program], X, W, order=2), 2e-3)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
def test_compiled_at_an_open_size(backend):
    @func
    def together(x: Rows, w: Square):
        return recurrent(x, w) + settling(x, w) + placed(x, w)

    def theirs(x, w):
        return _recurrent(x, w) + _settling(x, w) + _placed(x, w)

    compiled = backend(tw.grad(together))
    for x in (X, X[:2]):
        all_close(compiled(x, W), autograd(theirs, x, W))
    assert {kernel.span.file for kernel in compiled.kernels} == {__file__}


@func
def through_views(x: Rows, w: Square):
    y, at = x * 2, tf.arange(N) * 7 % N
    for i in range(N):
        flat, own = tf.reshape(x, (N * 8,)), at[i : i + 1]
        if y[i, 0] > 0:
            y[own] = tf.sin(y[own, own % 8] + flat[i * 8] * x[::-1].T[:, i]) @ w
    return tf.sum(y * y)


def _through_views(x, w):
    y = [*x * 2]
    for i in range(n := len(x)):
        if y[i][0] > 0:
            y[i * 7 % n] = (y[i * 7 % n][i * 7 % n % 8] + x[i, 0] * x[-1 - i]).sin() @ w
    return torch.stack(y).square().sum()


def test_windows_through_other_views():
    all_close(run(tw.grad(through_views), X, W, n=11), autograd(_through_views, X, W))


@pytest.mark.parametrize("program", [recurrent, through_views], ids=lambda each: each.name)
def test_a_loop_costs_the_same_for_each_trip(program):
    few, many = (
        tw.analyze(tw.grad(program), {"n": n}, "nvidia.h200_sxm", "scheduled").totals
        for n in (1024, 4096)
    )
    for key in ("flops", "gmem_read_bytes", "gmem_write_bytes"):
        assert many[key] < 4.1 * few[key]
    assert many["peak_bytes"]["gmem"] < 8 * 4096 * 8 * 4


def test_a_loop_without_a_bound_is_refused():
    @func
    def squared(x: Rows):
        while tf.amax(x) > 0.1:
            x = x * x / 9
        return tf.sum(x)

    @func
    def counted(x: Rows, count: Tensor[(), "i32"]):
        for _ in tile(count, 64):
            x = x * x
        return tf.sum(x)

    for program, word in ((squared, "while"), (counted, "for")):
        with pytest.raises(tw.ProgramError, match="nothing bounds the number of trips") as caught:
            trace(tw.grad(program))
        assert word in caught.value.span.text


@func
def rounded(x, scale):
    return tf.round(x * scale) / scale


@rounded.backward
def straight_through(dy, x, scale, y):
    return tf.where(tf.abs(y) + tf.abs(rounded(x, scale)) < 2, dy, 0.0), None


def test_a_function_names_its_own_backward():
    @func
    def loss(x: Rows, scale: Scalar):
        total = 0.0
        for rows in tile(N, 4):
            total += tf.sum(rounded(x[rows], scale) * x[rows])
        return total

    y = (X * 4).round() / 4
    all_close(run(tw.grad(loss), X, np.float32(4), n=11), [y + X * (abs(y) < 1), 0])


def test_a_backward_that_does_not_fit_is_refused():
    @func
    def double(x: Rows):
        return x * 2

    @double.backward
    def wrong(dy, x):
        return dy[0]

    with pytest.raises(tw.ProgramError, match=r"`wrong` gives .* for `x`"):
        trace(double)


@module
class Layer:
    @func
    def step(x: Rows, w: ConstTensor[(8, 8), "f32"]):
        return tf.tanh(x @ w)


@module(target="nvidia.a100_sxm")
class Model:
    layers = ModuleList(Layer, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return tf.sum(x), {"last": x}


def test_a_model_by_the_path_of_its_weights_and_with_its_value():
    gradient = pickle.loads(pickle.dumps(tw.grad(Model, "layers", value=True)))
    (loss, extra), found = tw.interpret(gradient, weights={"layers.0.w": W, "layers.1.w": W.T})(X)
    close(extra["last"], np.tanh(np.tanh(X @ W) @ W.T))
    close(loss, extra["last"].sum())
    all_close(found, autograd(lambda x, a, b: ((x @ a).tanh() @ b).tanh().sum(), X, W, W.T)[1:])
    assert "a100" in str(tw.analyze(gradient, {"n": 4})).lower()


def test_a_second_derivative_of_a_scalar():
    @func
    def cubed(x: Scalar):
        return x * x * tf.sin(x)

    curvature = tw.interpret(tw.grad(tw.grad(cubed, "x"), "x"))(2.0)
    close(curvature, 8 * math.cos(2) - 2 * math.sin(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": "y"}, "no parameter `y`"),
        ({"wrt": "at"}, "only a float has a gradient"),
        ({"wrt": ()}, "`wrt` cannot be"),
        ({}, "not a float scalar"),
        ({"cotangents": [1]}, "no float result at"),
    ],
)
def test_refusals(options, message):
    @func
    def picked(x: Rows, at: Tensor[(), "i64"]):
        return x[at], at

    with pytest.raises(tw.ArgumentError, match=message) as caught:
        trace(tw.grad(picked, **options))
    assert caught.value.help


def test_the_page_runs(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "gradients.md").read_text(encoding="utf-8")
    code, scope = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    entry = (len(code), None, code.splitlines(True), "<page>")
    monkeypatch.setitem(linecache.cache, "<page>", entry)
    exec(compile(code, "<page>", "exec"), scope)
    assert scope["db"].tolist() == [48] * 4
