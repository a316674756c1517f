"""Programs and functions survive `pickle` and `deepcopy`, here and in a new process."""

import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf
from tilewright.frontend import trace
from tilewright.frontend.pickling import Packed
from tilewright.ir import print_function

N = DimVar("n", 1, 64)
X, W, B = (
    np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
    for shape in ((20, 32), (32, 48), (48,))
)
Y = np.maximum(X @ W + B, 0)

FILE = """
from __future__ import annotations
from tilefoundry import func, module
from tilefoundry.dsl import Tensor, DimVar, tf
from tilefoundry.dsl.tf import relu
import sibling

@module
class Net:
    @func
    def step(x: Tensor[(N + 1, 32), "f32"]):
        y: Tensor[(N + 1, WIDTH), "f32"] = relu(x)
        return y * sibling.factor()

    def forward(self, x: Tensor[(N + 1, 32), "f32"]):
        from tilefoundry.dsl.tf import neg

        return {"plus": self.step(x), "minus": neg(self.step(x))}

N, WIDTH = DimVar("n", 1, 64), 32
"""


def again(value):
    return pickle.loads(pickle.dumps(value))


def layer_of(shift):
    @func
    def layer(x: Tensor[(N, 32), "f32"], w: ConstTensor[(32, 48), "f32"], b: Tensor[(48,), "f32"]):
        return tf.relu(x @ w + b) + shift[0]

    return layer


@pytest.mark.parametrize("weights", [{}, {"b": B}, {"w": W, "b": B}], ids=len)
def test_a_function_and_its_weights(backend, weights):
    shift = [1.0]
    f = backend(layer_of(shift), weights=weights)
    shift[0] = 2.0
    rest = {name: x for name, x in (("w", W), ("b", B)) if name not in weights}
    for twin in (again(again(f)), copy.deepcopy({"f": f})["f"], copy.copy(f)):
        assert type(twin) is type(f)
        assert_array_equal(twin(X, **rest), Y + 1)
        assert_array_equal(twin(X[:3], **rest), Y[:3] + 1)


def test_the_options_and_the_checks_are_kept(tmp_path):
    @func
    def put(
        cache: Tensor[(N, 48), "f32"],
        x: Tensor[(20, 32), "f32"],
        w: ConstTensor[(32, 48), "f32"],
        at: Tensor[(1,), "i64"],
    ):
        return tf.insert_slice(cache, (x @ w)[at], (0, 0))

    for weights in ({}, {"w": W}):
        (path := tmp_path / "schedule").write_text("tilewright schedule 1\nmatmul0.unroll = 7\n")
        options = {"dims": {"n": 2}, "donate": iter(["cache"]), "isa": "generic", "schedule": path}
        f = tw.compile(put, weights=weights, **options)
        path.unlink()
        twin, cache, rest = again(f), np.zeros((2, 48), "f"), {} if weights else {"w": W}
        assert twin.source == f.source and twin(cache, X, at=np.array([5]), **rest) is cache
        assert_array_equal(cache[0], X[5] @ W)
        with pytest.raises(tw.ExecutionError, match=r"(?s)test_faults_pickling.*index 20"):
            twin(cache, X, at=np.array([20]), **rest)


def test_a_schedule_that_picks_a_choice():
    rows = tw.Choice("rows", (4, 5))

    @func
    def head(x: Tensor[(20, 32), "f32"]):
        return tf.sum(x[:rows], 0)

    f = tw.compile(head, schedule="tilewright schedule 1\nprogram.rows = 5\n")
    assert_array_equal(again(f)(X), X[:5].sum(0))


def test_a_model_from_pytorch(torch):
    model, x = torch.nn.Linear(32, 48, bias=False), torch.tensor(X)
    model.weight.data.copy_(torch.tensor(W.T))
    program = tw.from_torch(model, (x,))
    with pytest.raises(tw.ArgumentError, match="pickle the model"):
        again(copy.deepcopy(program))
    for make in (tw.compile, tw.interpret):
        assert torch.equal(again(make(program, weights=program.weights))(x), torch.tensor(X @ W))


@pytest.mark.parametrize(
    "source", ["gemm_tiled.py:GemmSplit", "tp_mlp.py", "parallel_block.py:block", "matmul.py"]
)
def test_a_loaded_program_traces_to_the_same_ir(source):
    program = tw.load(Path(__file__).parents[2] / "examples" / source)
    text = print_function(trace(program))
    for twin in (again(program), copy.deepcopy(program)):
        assert print_function(trace(twin)) == text
    assert print_function(again(Packed(trace(program)))) == text


def call(program, *args):
    return tw.interpret(program)(*args)


def test_in_a_spawned_worker_after_the_file_is_gone(tmp_path):
    (tmp_path / "net.py").write_text(FILE)
    (tmp_path / "sibling.py").write_text("def factor():\n    return 3.0\n")
    program = tw.load(tmp_path / "net.py")
    functions = [tw.compile(program), tw.compile(layer_of([0.0]), weights={"w": W, "b": B})]
    for name in ("net.py", "sibling.py"):
        (tmp_path / name).unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        nested, dense = pool.map(operator.call, functions, [X, X])
        for y in (nested, pool.submit(call, program, X).result()):
            assert_array_equal(y["minus"], -3 * np.maximum(X, 0))
        assert_array_equal(pool.submit(call, layer_of([1.0]), X, W, B).result(), Y + 1)
    assert_array_equal(dense, Y)
