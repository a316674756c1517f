"""Tracing does work in proportion to the text, and refuses what is past its limits."""

import cProfile
import pstats

import numpy as np
import pytest
from programs import close, normal, run
from sources import load_text, refusal

import tilewright as tw
from tilewright.checking.reference import Reference
from tilewright.frontend import limits, trace


def function(lines):
    return "@func\ndef f(x: X):\n" + "".join(f"    {line}\n" for line in [*lines, "return x"])


def many_functions(count):
    helpers = "".join(f"    @func\n    def g{i}(x: X):\n        return -x\n" for i in range(count))
    calls = "".join(f"        x = g{i}(x)\n" for i in range(count))
    entry = f"    @func\n    def f(x: X):\n{calls}        return x"
    return f"@module(entry='f')\nclass M:\n{helpers}{entry}"


SHAPES = {
    "chain": lambda n: function(["x = x + tf.exp(x)"] * n),
    "loops": lambda n: function(["for i in range(3):", "    x = x * x"] * n),
    "branches": lambda n: function(["if x[0, 0] > 0:", "    x = x * x"] * n),
    "writes": lambda n: function(["for t in tile(8, 3):", *["    x[t] = -x[t]"] * n]),
    "functions": many_functions,
    "layers": lambda n: (
        f"""
        @module
        class Layer:
            @func
            def f(x: X, w: ConstTensor[(4,), "f32"]):
                return x * w

        @module
        class Model:
            layers = ModuleList(Layer, {n})

            def forward(self, x, biases):
                for layer, (bias,) in zip(self.layers, biases):
                    x = layer(x) + layer(bias)
                return x
        """
    ),
}


@pytest.mark.parametrize("text", SHAPES.values(), ids=SHAPES)
def test_the_work_is_linear_in_the_text(tmp_path, text):
    def python_calls(count):
        with cProfile.Profile() as profile:
            trace(load_text(tmp_path, text(count)))
        return pstats.Stats(profile).total_calls

    python_calls(2)
    assert python_calls(240) < 8.4 * python_calls(30)


def test_ten_thousand_dependent_ops(tmp_path):
    program = load_text(tmp_path, function(["x = -x"] * 10_001))
    close(run(program, normal(8, 4)), -normal(8, 4))


def nest(depth, leaf="x + 1"):
    """Each function calls the one before it twice, so 2**depth calls run."""
    text = f"@func\ndef f0(x: X):\n    return {leaf}\n"
    for level in range(1, depth + 1):
        mark = "  # here" if level == 1 else ""
        text += f"@func\ndef f{level}(x: X):\n    return f{level - 1}(f{level - 1}(x)){mark}\n"
    return text


def test_the_deepest_nest_is_analyzed_without_being_expanded(tmp_path):
    depth = limits.MAX_DEPTH
    program = load_text(tmp_path, nest(depth), f"f{depth}")
    report = tw.analyze(program, target="nvidia.h200_sxm").to_dict()
    assert report["totals"]["flops"] == 32 * 2**depth


@pytest.mark.parametrize("leaf", ["x + 1", "x"])
def test_a_nest_too_large_to_write_out_is_neither_compiled_nor_checked(tmp_path, leaf):
    program = load_text(tmp_path, nest(40, leaf), "f40")
    with pytest.raises(tw.ProgramError, match="once its calls are written out"):
        tw.compile(program)
    with pytest.raises(tw.ProgramError, match="once its calls are written out"):
        Reference(trace(program), {})


def multiplying(depth, leaf, calls):
    text = f"@func\ndef f0(x, i):\n    return {leaf}\n"
    for level in range(1, depth + 1):
        line = calls.format(f"f{level - 1}") + "  # here" * (level == 1)
        text += f"@func\ndef f{level}(x, i):\n    return {line}\n"
    return text + function(["for i in range(8):", f"    x = f{depth}(x, i)"])


@pytest.mark.parametrize(
    ("leaf", "calls"),
    [("x + i", "{0}({0}(x, 2 * i), 2 * i + 1)"), ("x + x[tf.argmax(x[0])]", "{0}({0}(x, i), i)")],
)
def test_traces_that_multiply_are_refused_early(tmp_path, monkeypatch, leaf, calls):
    monkeypatch.setattr(limits, "MAX_OPS", 5000)
    assert (
        "`f0` is traced more than" in refusal(tmp_path, multiplying(30, leaf, calls), "f").message
    )


def test_a_function_may_be_traced_often_from_a_few_levels(tmp_path):
    text = multiplying(3, "x + i", "sum({0}(x, 7 * i + at) for at in range(7))")
    assert trace(load_text(tmp_path, text, "f")).body.results


def test_the_deepest_nest_runs(tmp_path, backend):
    depth = limits.MAX_DEPTH // 2
    text = "@func\ndef f0(x: X):\n    return x + 1\n" + "".join(
        f"@func\ndef f{at + 1}(x: X):\n    for _ in range(1):\n        x = f{at}(x)\n    return x\n"
        for at in range(depth)
    )
    program = load_text(tmp_path, text, f"f{depth}")
    close(backend(program)(np.zeros((8, 4), np.float32)), np.ones((8, 4)))


def test_a_deeper_nest_is_refused(tmp_path):
    depth = limits.MAX_DEPTH + 1
    error = refusal(tmp_path, nest(depth), f"f{depth}")
    assert "nested more than 48 deep" in error.message
    assert len(str(error).splitlines()) < 15


@pytest.mark.parametrize(
    "line",
    [
        "x = sum([x for _ in range(10**12)])",
        "x = sum(x for _ in tile(10**12, 2))",
        "x = sum(x for _ in __import__('itertools').count())",
        "for _ in [1] * 10**6: x = -x",
    ],
)
def test_an_endless_unrolling_is_refused(tmp_path, line, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPS", 1000)
    assert "more than 1,000 items" in refusal(tmp_path, function([f"{line}  # here"])).message


def test_too_many_ops_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPS", 1000)
    lines = ["for _ in [1] * 40:", "    for _ in [1] * 40:", "        x = -x  # here"]
    assert "more than 1,000 ops" in refusal(tmp_path, function(lines)).message
