"""`check` passes right code, fails wrong code, and compares something worth comparing."""

import ml_dtypes
import numpy as np
import pytest
from commands import LINEAR, tilewright, write_program

import tilewright as tw
from tilewright import frontend, pipeline
from tilewright.backends.cpu.compiled import Compiled
from tilewright.checking import compare
from tilewright.checking.reference import Reference
from tilewright.checking.rounding import rounding_noise

pytestmark = pytest.mark.usefixtures("scratch")

DEEP = """
def deep(x: Tensor[(N, 64), "{dtype}"], w: ConstTensor[({depth}, 64, 64), "{dtype}"]):
    for layer in range({depth}):
        x = x + tf.tanh(x @ w[layer]) * 0.25
    return x
"""


def traced(body, name="prog.py", **dims):
    return frontend.trace(tw.load(write_program(body, name)), dims)


def only_test(outcome):
    ((output,),) = (run["outputs"] for run in outcome.json()["runs"])
    (test,) = output["tests"]
    return test


@pytest.fixture
def plant(monkeypatch):
    """Makes compiled code edit its result."""

    def install(edit):
        call = Compiled.__call__

        def wrong(self, *args):
            edit(result := call(self, *args))
            return result

        monkeypatch.setattr(Compiled, "__call__", wrong)

    return install


@pytest.mark.parametrize("more", [[], ["--dynamic"], ["--isa", "generic", "--threads", "1"]])
def test_right_code_passes_at_each_size(more):
    status, out, err = tilewright("check", write_program(LINEAR), "--dim", "n=1,37", *more)
    assert (status, err) == (0, "")
    assert "f32[1, 40]" in out
    assert "f32[37, 40]" in out
    assert out.endswith("passed\n")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (LINEAR, ("1.0", "1.0001")),
        (LINEAR, ("x @ w", "x[:, :23] @ w[:23]")),
        (DEEP.format(dtype="f32", depth=24), ("0.25", "0.2501")),
        (DEEP.format(dtype="bf16", depth=24), ("range(24)", "range(23)")),
        (DEEP.format(dtype="f16", depth=24), ("0.25", "0.26")),
    ],
    ids=["a constant", "a lost term", "deep f32", "a lost bf16 layer", "deep f16"],
)
def test_a_miscompiled_program_fails(monkeypatch, right, wrong):
    words = ("check", write_program(right), "--dim", "n=37")
    assert tilewright(*words).status == 0
    other, build = traced(right.replace(*wrong), "wrong.py", n=37), pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda function, *rest: build(other, *rest))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "spoiled")
    status, out, _ = tilewright(*words)
    assert status == 1
    assert "worst at [" in out
    assert out.endswith("FAILED\n")


@pytest.mark.parametrize(("error", "shown"), [(1e-3, None), (np.nan, "nan"), (-np.inf, "-inf")])
def test_one_wrong_element_is_found(plant, error, shown):
    plant(lambda result: np.add.at(result, (36, 39), error))
    outcome = tilewright("check", write_program(LINEAR), "--dim", "n=37", "--json")
    test = only_test(outcome)
    assert (outcome.status, test["figures"]["mismatched"]) == (1, 1)
    assert test["worst"]["index"] == [36, 39]
    assert test["worst"]["actual"] == (
        shown or pytest.approx(test["worst"]["expected"] + error, abs=1e-5)
    )


def test_a_small_error_everywhere_is_found(plant):
    plant(lambda result: np.copyto(result, (result * np.float32(1.07)).astype(result.dtype)))
    source = write_program(DEEP.format(dtype="bf16", depth=24))
    test = only_test(tilewright("check", source, "--dim", "n=99", "--json"))
    assert (test["passed"], test["figures"]["mismatched"]) == (False, 0)


def test_a_large_mask_value_hides_no_error(plant):
    plant(lambda result: np.add.at(result, np.argmax(result), 1e-3))
    source = write_program("""
        def masked(x: Tensor[(999,), "f32"], keep: Tensor[(999,), "bool"]):
            return tf.where(keep, tf.tanh(x), -1e9)
    """)
    assert tilewright("check", source).status == 1


def test_moved_values_must_be_exact(plant):
    plant(lambda result: np.put(result, 5, np.nextafter(result[5], np.float32(9))))
    source = write_program('def flip(x: Tensor[(9,), "f32"]):\n    return x[::-1]')
    assert tilewright("check", source).status == 1


def test_the_tolerance_follows_dtype_and_depth():
    def noise(dtype, depth):
        return rounding_noise(
            traced(DEEP.format(dtype=dtype, depth=depth), f"{dtype}{depth}.py", n=2)
        )[0]

    assert noise("f32", 1) < 1e-6 < noise("f16", 1) == pytest.approx(noise("bf16", 1) / 8, rel=0.01)
    assert noise("bf16", 1) == pytest.approx(2 * 2**-8, rel=0.01)  # four roundings
    assert noise("bf16", 100) == pytest.approx(10 * noise("bf16", 1))


def test_a_cancellation_is_no_failure():
    """Compiled code may keep f32 inside, where the interpreter rounds each op to bf16."""
    function = traced("""
        def steep(a: Tensor[(20000,), "bf16"], b: Tensor[(20000,), "bf16"]):
            return 1.0 / (a * b - 0.3)
    """)
    reference = Reference(function, {})
    a, b = (x.astype("f4") for x in reference.arguments.values())
    a[:] = np.where(np.abs(a * b - 0.3) < 0.01, np.nan, a)
    (expected,) = reference.results
    wide = np.where(np.isnan(a), expected, (1 / (a * b - 0.30078125)).astype(ml_dtypes.bfloat16))
    verdict = reference.judge(0, wide, expected)
    assert verdict.passed
    assert verdict.figures["ill_conditioned"] > 0
    assert not reference.judge(0, (wide * 1.1).astype(wide.dtype), expected).passed


@pytest.mark.parametrize("formula", ["a / (a * b - 0.3)", "tf.tanh(a * 0.01) - a * 0.01"])
def test_compiled_cancellations_pass(formula):
    row = 'Tensor[(40000,), "f32"]'
    source = write_program(f"def steep(a: {row}, b: {row}):\n    return {formula}")
    assert tilewright("check", source).status == 0


def test_weights_keep_a_deep_program_in_range():
    function = traced("""
        def chain(x: Tensor[(8, 256), "f16"], w: ConstTensor[(30, 256, 256), "f16"]):
            for layer in range(30):
                x = tf.matmul(x, w[layer], b_layout="NK")
            return x
    """)
    assert 0.3 < Reference(function, {}).results[0].astype("f4").std() < 3


def test_a_logarithm_gets_positive_inputs():
    function = traced('def log(x: Tensor[(99,), "f32"]):\n    return tf.log(x)')
    assert np.isfinite(Reference(function, {}).results[0]).all()


def test_nothing_but_nan_is_no_pass():
    source = write_program('def bad(x: Tensor[(9,), "f32"]):\n    return tf.sqrt(-1.0 - x * x)')
    status, out, _ = tilewright("check", source)
    assert status == 1
    assert "inconclusive" in out


def test_indices_cover_their_axis_and_stay_inside():
    function = traced("""
        def embed(
            table: ConstTensor[(500, 4), "f32"], ids: Tensor[(8, 250), "i32"],
            small: Tensor[(7,), "f32"], at: Tensor[(), "i64"], shifted: Tensor[(99,), "u8"],
        ):
            return table[ids], small[at], small[shifted + 3]
    """)
    arguments = Reference(function, {}).arguments
    assert 0 <= arguments["ids"].min() < 200 < arguments["ids"].max() < 500
    assert set(arguments["shifted"].tolist()) >= {0, 1, 2}
    assert tilewright("check", "prog.py").status == 0


def test_the_seed_decides_the_inputs():
    words = ("check", write_program(LINEAR), "--dim", "n=9", "--seed")
    assert tilewright(*words, 1) == tilewright(*words, 1)
    function = traced(LINEAR, n=9)
    assert (Reference(function, {}, 1).results[0] != Reference(function, {}, 2).results[0]).all()


@pytest.mark.parametrize(
    ("test", "bound", "figure"),
    [
        ("max_abs", "max", 1.0),
        ("max_rel", "max", 0.25),
        ("rel_l2", "max", 0.2),
        ("ulp", "max", 2**21),
        ("cosine", "min", (9 + 20) / (34**0.5 * 5)),
    ],
)
def test_each_figure(test, bound, figure):
    actual, expected = np.array([3, 5, np.nan], "f4"), np.array([3, 4, np.nan], "f4")
    slack = 1e-6 * figure * (1 if bound == "max" else -1)
    assert compare.by_name(test, actual, expected, {bound: figure + slack}).passed
    assert not compare.by_name(test, actual, expected, {bound: figure - slack}).passed
    for wrong in (0, np.inf):
        actual[2] = wrong
        assert not compare.by_name(test, actual, expected, {bound: 1e30 * slack}).passed


def test_wide_integers_are_compared_exactly():
    assert not compare.by_name("equal", np.array([2**62 + 1]), np.array([2**62]), {}).passed
    assert compare.distance(np.array([-128], "i1"), np.array([127], "i1")) == 255


@pytest.mark.parametrize(
    "sources",
    ["--inputs files:x.pt --weights ckpt:ckpt --device cpu", "--input x.pt --ckpt ckpt"],
    ids=["new", "old"],
)
def test_tilefoundry_flags(torch, scratch, sources):
    from safetensors.numpy import save_file

    x, w = torch.arange(72.0).reshape(3, 24) % 5, torch.ones(24, 40)
    torch.save(x, "x.pt")
    torch.save(x @ w + 1.5, "y.pt")
    (scratch / "ckpt").mkdir()
    save_file({"w": w.numpy(), "unused": np.ones(3)}, "ckpt/model.safetensors")
    words = ("check", write_program(LINEAR), *sources.split(), "--out", "output", "--fn")
    assert tilewright(*words, "equal", "--fn", "nan_inf").status == 0
    words = (*words, "allclose", "--rtol", "0", "--expected", "y.pt", "--atol")
    assert tilewright(*words, "0.5").status == 0
    assert tilewright(*words, "0.4", "--json", "report.json").status == 1
    assert '"mismatched": 120' in (scratch / "report.json").read_text()


def test_each_result_has_its_own_tests():
    source = write_program('def pair(x: Tensor[(9,), "f32"]):\n    return x + x, x > 0.0')
    outcome = tilewright("check", source, "--out", "output[1]", "--fn", "equal", "--json")
    outputs = outcome.json()["runs"][0]["outputs"]
    assert [output["tests"][0]["test"] for output in outputs] == ["default", "equal"]
    assert "no output[2]" in tilewright("check", source, "--out", "output[2]", "--fn", "equal").err
