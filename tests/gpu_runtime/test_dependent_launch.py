"""Kernels that start while the one before them drains."""

import re

import numpy as np
import pytest
from gpus import A100
from programs import close, normal

import tilewright as tw
from tilewright import Tensor, func, tf
from tilewright.backends.cuda.runtime import nvrtc

H200 = "nvidia.h200_sxm"
X, W = normal(1, 520), normal(3, 520, 520) / 23
EXPECTED = np.tanh(np.tanh(np.tanh(X @ W[0].T) @ W[1].T) @ W[2].T)


@func
def chain(x: Tensor[(1, 520), "f32"], w: Tensor[(3, 520, 520), "f32"]):
    x = tf.tanh(tf.matmul(x, w[0], b_layout="NK"))
    x = tf.tanh(tf.matmul(x, w[1], b_layout="NK"))
    return tf.tanh(tf.matmul(x, w[2], b_layout="NK"))


def simulated(monkeypatch, mutate):
    def mutated(*args):
        binary = compile(*args)
        return binary._replace(ptx=mutate(binary.ptx))

    compile = nvrtc.compile
    monkeypatch.setattr(nvrtc, "compile", mutated)
    return tw.compile(chain, target=H200, simulate=True)


def test_a_kernel_asks_for_its_weights_and_then_waits():
    f = tw.compile(chain, target=H200, simulate=True)
    close(f(X, W), EXPECTED, 1e-4)
    assert re.search(r"tw_prefetch\(w_ \+.*\n *tw_follow\(\);", f.source)
    assert "griddepcontrol" not in tw.compile(chain, target=A100, simulate=True).source


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("griddepcontrol.wait;", "", "missing wait: .* before griddepcontrol.wait"),
        ("ld.global.", "ld.global.nc.", "race: .* an earlier kernel's write"),
    ],
)
def test_the_simulator_reports_an_access_that_may_precede_the_wait(monkeypatch, old, new, report):
    with pytest.raises(tw.ExecutionError, match=report):
        simulated(monkeypatch, lambda ptx: ptx.replace(old, new))(X, W)


def test_streams_and_graphs_let_each_kernel_start_early(mock, fake_torch, torch):
    mock.capabilities = (90,)
    f = tw.compile(chain, target=H200)
    x, w, out = (fake_torch.cuda(torch.tensor(each)) for each in (X, W, X))
    fake_torch.reuses_memory = True
    for _ in range(3):
        f(x, w, out=out.zero_())
        mock.wait()
        close(out.numpy(), EXPECTED, 1e-4)
    assert (mock.calls["cuLaunchKernelEx"], mock.calls["cuGraphLaunch"]) == (6, 1)
    assert [x.dependent for x in mock.ran] == [True] * 6 + [False, True, True]
