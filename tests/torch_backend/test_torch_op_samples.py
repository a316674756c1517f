"""PyTorch's own op samples pass for every ATen op that has a rule.

By default a seeded share runs. `TILEWRIGHT_OP_SAMPLES=all` runs each sample in each dtype.
"""

import collections
import os
import random

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest", reason="PyTorch's op samples need expecttest")

import op_samples  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import runner  # noqa: E402
from tilewright.torch.rules import RULES  # noqa: E402
from tilewright.torch.types import DTYPES  # noqa: E402

BATCH = 32


def run(calls):
    """How many calls of each op ran in our kernels."""
    failures, taken = [], collections.Counter()
    for start in range(0, len(calls), BATCH):
        wrong, ours, _ = op_samples.check(calls[start : start + BATCH])
        failures += wrong
        taken += ours
    assert not failures
    return taken


@pytest.fixture(scope="module")
def one_call_of_each_op():
    by_op, choose = collections.defaultdict(list), random.Random(0).choice
    for info in op_samples.infos():
        for dtype in (torch.float32, choose([*DTYPES])):
            for call in op_samples.record(info, dtype, most=2):
                by_op[call.op].append(call)
    return [*map(choose, by_op.values())]


def test_a_sample_of_each_op_in_the_interpreter(one_call_of_each_op, monkeypatch):
    monkeypatch.setattr(runner, "compile", lambda program, **_: tw.interpret(program))
    assert len(run(one_call_of_each_op)) > 0.75 * len(op_samples.CLAIMED)


def test_some_of_them_compiled(one_call_of_each_op):
    assert run(random.Random(0).sample(one_call_of_each_op, BATCH))


def test_a_wrong_rule_fails(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, RULES[torch.ops.aten.cos.default])
    (info,) = (info for info in op_samples.infos() if info.name == "sin")
    assert op_samples.check(op_samples.record(info, torch.float32))[0]


@pytest.mark.skipif(
    os.environ.get("TILEWRIGHT_OP_SAMPLES") != "all", reason="set TILEWRIGHT_OP_SAMPLES=all"
)
def test_every_sample_compiled():
    calls = (
        call
        for info in op_samples.infos()
        for dtype in DTYPES
        for call in op_samples.record(info, dtype)
    )
    assert run([*{repr(call): call for call in calls}.values()]).keys() >= op_samples.CLAIMED
