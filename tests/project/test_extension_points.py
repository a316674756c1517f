"""An op and a back end that the package knows nothing of, through each of its commands."""

import numpy as np
import pytest
from commands import tilewright

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, Topology, backends, func, sym, tf
from tilewright.backends.base import Backend, Code
from tilewright.frontend.namespace import expose
from tilewright.lower import host
from tilewright.lower.nest import CONSTANT, LOAD
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.reduce import Reduction
from tilewright.ops.shapes import FLOATS
from tilewright.runtime.call import Runnable
from tilewright.target import load_target

GPU = "nvidia.a100_sxm"
N = DimVar("n", 1, 64)

# A new elementwise op, and a reduction that combines with it.

HYPOT = Elementwise(
    "hypot",
    "hypot",
    FLOATS,
    unit="special",
    spellings={"c": "tw_sqrt({0} * {0} + {1} * {1})", "cuda": "hypotf({0}, {1})"},
    derivatives=(lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
)
NORM = Reduction("reduce_norm", HYPOT, lambda dtype: 0, FLOATS)
hypot, norm = expose("hypot", HYPOT), expose("norm", NORM)


@func
def lengths(x: Tensor[(N, 37), "f32"], y: Tensor[(37,), "f32"]):
    return norm(hypot(x * 2.0, y) + 1.0, 1)


def lengths_in_numpy(x, y):
    return np.linalg.norm(np.sqrt(4 * x**2 + y**2) + 1, axis=1)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("backend", ["interpreter", "cpu", "cuda"], indirect=True)
def test_a_new_op_runs(backend):
    x, y = normal((5, 37), 37)
    np.testing.assert_allclose(backend(lengths)(x, y), lengths_in_numpy(x, y), rtol=1e-5)


@pytest.mark.parametrize("backend", ["interpreter", "cpu", "cuda"], indirect=True)
def test_a_new_reduction_is_merged_across_blocks(backend):
    @func(topologies=(Topology("cta", 4),))
    def spread(x: Tensor[(3, 50), "f32"]):
        with Mesh(("cta",), (4,), names=("unit",)) as m:
            return norm(hypot(tf.reshard(x, (3, 50 @ m.unit), "smem"), 1.0), 1)

    (x,) = normal((3, 50))
    np.testing.assert_allclose(backend(spread)(x), np.sqrt((x**2 + 1).sum(1)), rtol=1e-5)


def test_a_new_op_brings_its_derivatives():
    @func
    def length(x: Tensor[(), "f32"]):
        return hypot(x, 4.0)

    assert tw.interpret(tw.grad(length, "x"))(3.0) == np.float32(0.6)
    with pytest.raises(tw.ProgramError, match="`reduce_norm` has no gradient"):
        tw.interpret(tw.grad(lengths, cotangents=True))


@pytest.mark.parametrize("stage", ["written", "scheduled"])
@pytest.mark.parametrize("target", ["cpu", GPU])
def test_a_new_op_is_analyzed(stage, target):
    report = tw.analyze(lengths, {"n": 8}, target, stage).to_dict()
    elements = 8 * 37
    assert report["totals"]["flops"] == 3 * elements  # the product, the sum and the reduction
    assert report["compute-cost"]["other_ops"] == {"special": elements}
    temporaries = 3 * elements if stage == "written" else 0
    assert report["totals"]["gmem_write_bytes"] == 4 * (temporaries + 8)


@pytest.mark.parametrize(("target", "spelling"), [("cpu", "tw_sqrt("), (GPU, "hypotf(")])
def test_a_new_op_is_emitted_in_one_kernel_with_its_neighbours(target, spelling):
    report = tilewright("emit", f"{__file__}:lengths", "--target", target, "--json").json()
    assert [kernel["summary"] for kernel in report["kernels"]] == ["mul, hypot, add, reduce_norm"]
    assert spelling in report["c" if target == "cpu" else "cuda"]


@pytest.mark.parametrize(
    ("target", "language", "spellings"),
    [("cpu", "c", {"cuda": "cbrtf({0})"}), (GPU, "cuda", {"c": "{0}"}), (GPU, "cuda", {})],
)
def test_an_op_with_no_spelling_for_the_target_is_refused(target, language, spellings):
    cbrt = expose("cbrt", Elementwise("cbrt", "cbrt", FLOATS, spellings=spellings))

    @func
    def roots(x: Tensor[(4,), "f32"]):
        return cbrt(x)

    message = f"`cbrt` has no spelling in the language `{language}`"
    with pytest.raises(tw.ProgramError, match=message):
        tw.compile(roots, target=target, simulate=target == GPU)


# A back end that writes each loop nest as one NumPy expression. It knows only f32.


def place(access):
    steps = (f" + ({sym.render(access.step(axis))}) * i[{axis}]" for axis in sorted(access.axes))
    return f"{sym.render(access.offset)}{''.join(steps)}"


class Writer:
    def __init__(self, program):
        buffers = (*program.arguments, *program.frame.slots)
        self.names = {buffer: f"b{at}" for at, buffer in enumerate(buffers)}
        slots = {self.names[slot]: sym.render(slot.bytes) for slot in program.frame.slots}
        self.lines = [f"{name} = np.empty(({size}) // 4, 'f')" for name, size in slots.items()]
        self.lines += self.statements(program.body)

    def statements(self, body):
        for step in body:
            if isinstance(step, host.For):
                yield f"for {step.var.name} in range({', '.join(map(sym.render, step[1:4]))}):"
                yield from (f"    {line}" for line in self.statements(step.body))
                continue
            nest = step.kernel.body.nest
            extents = ", ".join(map(sym.render, step.own(nest.extents)))
            yield f"i = np.indices([{extents}], sparse=True)"
            yield f"{self.element(step.own(nest.out))} = {self.term(nest.root, nest, step)}"

    def element(self, access):
        return f"{self.names[access.buffer]}[{place(access)}]"

    def term(self, term, nest, launch):
        args = [self.term(arg, nest, launch) for arg in term.args]
        if term.op is LOAD:
            return self.element(launch.own(term.access))
        if term.op is CONSTANT:
            return repr(term.value)
        if term.reduces:
            return (
                f"np.{term.op.combine.reference}.reduce({args[0]}, {nest.reduced}, keepdims=True)"
            )
        return f"np.{term.op.reference}({', '.join(args)})"


class NumpyBackend(Backend):
    language = "python"

    @classmethod
    def create(cls, target, settings):
        return cls(target or load_target("cpu")._replace(name="numpy"))

    def generate(self, program):
        return Code(program, "\n".join(Writer(program).lines))

    def load(self, code, function, weights, kind, donated):
        def run(buffers, dims):
            for at in sorted(weights):
                buffers = [*buffers[:at], weights[at], *buffers[at:]]
            names = {f"b{at}": array.reshape(-1) for at, array in enumerate(buffers)}
            sizes = {var.name: size for var, size in zip(function.dims, dims, strict=True)}
            exec(code.source, {"np": np, **names, **sizes})

        return Runnable(function, run, weights, kind, donated, code.program.aliases)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(backends.REGISTRY, "numpy", NumpyBackend)
    return "numpy"


@func
def layers(x: Tensor[(N, 6), "f32"], w: Tensor[(6, 6), "f32"]):
    for _ in range(3):
        x = tf.tanh(x @ w)
    return tf.amax(x * 2.0, 1)


def test_a_new_back_end_compiles(toy):
    x, w = normal((5, 6), (6, 6))
    expected = 2 * np.tanh(np.tanh(np.tanh(x @ w) @ w) @ w).max(1)
    np.testing.assert_allclose(tw.compile(layers, toy)(x, w), expected, atol=1e-5)
    np.testing.assert_allclose(tw.compile(layers, toy, weights={"w": w})(x), expected, atol=1e-5)


def test_a_new_back_end_compiles_a_new_op(toy):
    x, y = normal((5, 37), 37)
    np.testing.assert_allclose(tw.compile(lengths, toy)(x, y), lengths_in_numpy(x, y), rtol=1e-5)


def test_a_new_back_end_is_analyzed(toy):
    report = tw.analyze(lengths, {"n": 8}, toy, "scheduled").to_dict()
    assert report["target"] == toy
    assert (report["totals"]["flops"], report["totals"]["gmem_write_bytes"]) == (3 * 8 * 37, 4 * 8)


def test_a_new_back_end_emits(toy):
    words = ("emit", f"{__file__}:layers", "--target", toy)
    assert "np.tanh(np.add.reduce(np.multiply(" in tilewright(*words).out
    summaries = [kernel["summary"] for kernel in tilewright(*words, "--json").json()["kernels"]]
    assert "matmul, tanh" in summaries and summaries[-1] == "mul, reduce_max"
