"""Equal kernels are generated once, unequal ones never, and each launch has the user's names."""

import re
import warnings

import numpy as np
import pytest
from commands import tilewright
from lowering import generated

import tilewright as tw

H200 = "nvidia.h200_sxm"
MODEL = """from tilewright import *
Rows = Tensor[(8, 32), "f32"]
@module
class Mlp:
    @func
    def forward(x: Rows, up: ConstTensor[(32, 64), "f32"], down: ConstTensor[(64, 32), "f32"]):
        hidden = tf.relu(x @ up)
        mixed = tf.transpose(down.T @ hidden.T)
        return mixed
@module
class Layer:
    mlp = Mlp
    @func
    def forward(x: Rows):
        return mlp(x)
@module(entry="run")
class Model:
    layers = ModuleList(Layer, 4)
    @func
    def run(x: Rows):
        for i in range(4):
            x = layers[i](x)
        return x
    def method(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
"""
NAMES = [f"layers.{at}.mlp.{name}" for at in range(4) for name in ("hidden", "mixed")]


@pytest.fixture(params=["cpu", H200])
def options(request):
    if request.param == "cpu":
        return {}
    request.getfixturevalue("nvrtc")
    return {"target": request.param, "simulate": True}


@pytest.fixture
def load(tmp_path):
    def written(text, name=""):
        (path := tmp_path / "prog.py").write_text(text)
        return tw.load(f"{path}{name}")

    return written


def function(parameters, *lines):
    head = f'from tilewright import *\nV = Tensor[(64,), "f32"]\n@func\ndef f({parameters}):'
    return "\n    ".join([head, *lines]) + "\n"


@pytest.mark.parametrize("target", ["cpu", H200])
def test_layers_share_their_kernels(load, target):
    few, many = (
        generated(load(re.sub(r"\b4\b", str(count), MODEL), ":Model"), target) for count in (3, 12)
    )
    assert len(many.launches) > 3 * len(few.launches)
    assert len({x.kernel for x in many.launches}) == len({x.kernel for x in few.launches})


def test_work_that_differs_in_one_thing_has_its_own_kernel(load, options):
    cases = {
        "a * 0.0": lambda a, b: a * np.float32(0),
        "b * -0.0": lambda a, b: b * -np.float32(0),
        "a + 2": lambda a, b: a + 2,
        "b + 3": lambda a, b: b + 3,
        "(a - b) * a": lambda a, b: (a - b) * a,
        "(b - a) * a": lambda a, b: (b - a) * a,
        "a * a": lambda a, b: a * a,
        "a * b": lambda a, b: a * b,
        "a[:32] - 1": lambda a, b: a[:32] - 1,
        "b[32:] - 1": lambda a, b: b[32:] - 1,
        "b[::2] - 1": lambda a, b: b[::2] - 1,
        'tf.cast(tf.cast(a, "f16"), "f32")': lambda a, b: a.astype("f2").astype("f4"),
        'tf.cast(tf.cast(b, "i16"), "f32")': lambda a, b: b.astype("i2").astype("f4"),
        "tf.amax(tf.reshape(a, (8, 8)), 0)": lambda a, b: a.reshape(8, 8).max(0),
        "tf.amax(tf.reshape(b, (8, 8)), 1)": lambda a, b: b.reshape(8, 8).max(1),
    }
    # Each has arguments of its own, so that none are fused.
    parameters = ", ".join(f"a{at}: V, b{at}: V" for at in range(len(cases)))
    results = (re.sub(r"\b[ab]\b", rf"\g<0>{at}", text) for at, text in enumerate(cases))
    f = tw.compile(load(function(parameters, f"return {', '.join(results)}")), **options)
    arrays = np.random.default_rng(0).uniform(1, 9, (len(cases), 2, 64)).astype("f4")
    for got, (text, right), pair in zip(
        f(*arrays.reshape(-1, 64)), cases.items(), arrays, strict=True
    ):
        assert got.tobytes() == right(*pair).tobytes(), text


def test_dimensions_with_one_range_are_not_confused(load, options):
    rows = [f'{x}: Tensor[(DimVar("{x}", 1, 99),), "f32"]' for x in "ab"]
    f = tw.compile(load(function(", ".join(rows), "return tf.sum(a), tf.sum(b)")), **options)
    assert [*f(np.ones(7, "f4"), np.ones(90, "f4"))] == [7, 90]


@pytest.mark.parametrize("count", [2, 20])
def test_a_failed_check_names_its_own_line(load, options, count):
    parameters = ", ".join(f'x{at}: V, i{at}: Tensor[(4,), "i32"]' for at in range(count))
    lines = [f"y{at} = x{at}[i{at}] + {at}" for at in range(count)]
    results = ", ".join(f"y{at}" for at in range(count))
    f = tw.compile(load(function(parameters, *lines, f"return {results}")), **options)
    for wrong in (0, count - 1):
        pairs = [(np.ones(64, "f4"), np.full(4, 64 * (at == wrong), "i4")) for at in range(count)]
        with pytest.raises(tw.ExecutionError) as caught:
            f(*(array for pair in pairs for array in pair))
        assert caught.value.span.text.strip() == lines[wrong]


@pytest.mark.parametrize("entry", ["Model", "Model.method"])
def test_launches_and_symbols_have_the_users_names(load, options, entry):
    f = tw.compile(load(MODEL, f":{entry}"), **options)
    assert [launch.name for launch in f.kernels][: len(NAMES)] == NAMES
    assert re.search(r"\blayers_0_mlp_hidden_k\d", f.source)


@pytest.mark.parametrize("target", ["cpu", H200])
@pytest.mark.parametrize("command", ["emit --dispatches", "analyze --stage scheduled --json"])
def test_commands_show_those_names(tmp_path, target, command):
    (path := tmp_path / "prog.py").write_text(MODEL)
    verb, *words = command.split()
    outcome = tilewright(verb, f"{path}:Model", "--target", target, *words)
    assert outcome.status == 0
    assert [name for name in NAMES if name not in outcome.out] == []


@pytest.mark.parametrize("route", ["from_torch", "torch.compile"])
def test_a_torch_model_has_its_names(torch, route, monkeypatch):
    from tilewright.torch import runner

    class Mlp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = (torch.nn.Parameter(torch.ones(32, 32)) for _ in range(2))

        def forward(self, x):
            hidden = torch.relu(x @ self.up)
            mixed = hidden @ self.down
            return mixed

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.ModuleDict({"mlp": Mlp()}) for _ in "1234")

        def forward(self, x):
            for layer in self.layers:
                x = layer.mlp(x)
            return x

    def compiled(*args, **options):
        made.append(tw.compile(*args, **options))
        return made[-1]

    made, x = [], torch.ones(8, 32)
    if route == "from_torch":
        compiled(tw.from_torch(Model(), (x,)))
    else:
        monkeypatch.setattr(runner, "compile", compiled)
        with torch.no_grad():
            torch.compile(Model(), backend="tilewright")(x)
    assert [launch.name for launch in made[0].kernels] == NAMES


@pytest.mark.parametrize("stage", ["written", "scheduled"])
def test_layers_repeat_no_warning_and_no_advice(load, stage):
    risky = "if tf.sum(x) > 0:\n            x = x + x[8]\n        hidden ="
    program = load(MODEL.replace("hidden =", risky), ":Model")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tw.compile(program)
    assert len(caught) == 1
    with warnings.catch_warnings(action="ignore"):
        advice = tw.analyze(program, target=H200, stage=stage).to_dict()["advice"]
    assert advice
    assert len({(x["message"], x["line"]) for x in advice}) == len(advice)
