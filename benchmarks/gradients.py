"""A loss and its gradients by `tw.grad`, against PyTorch's autograd in eager and under Inductor.

python benchmarks/gradients.py [NAME ...] [--threads 2] [--no-inductor]
"""

import argparse
import math

import torch
import torch.nn.functional as nn
from timing import duration, machine, print_header, print_row, race

import tilewright as tw
from tilewright import Tensor, func, tf


def f32(*shape):
    return Tensor[shape, "f32"]


Heads = f32(4, 1024, 64)


@func
def attention(q: Heads, k: Heads, v: Heads, target: Heads):
    s = tf.matmul(q, k, b_layout="NK") / 8
    p = tf.softmax(tf.where(tf.arange(1024)[:, None] >= tf.arange(1024), s, -math.inf))
    return tf.sum((p @ v) * target)


def _attention(q, k, v, target):
    return (
        nn.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True) * target
    ).sum()


@func
def classifier(x: f32(1024, 128), w: f32(8192, 128), labels: Tensor[(1024,), "i64"]):
    return -tf.mean(tf.log_softmax(tf.matmul(x, w, b_layout="NK"))[tf.arange(1024), labels])


@func
def mlp(x: f32(4, 256, 256), gain: f32(256), up: f32(1024, 256), down: f32(256, 512)):
    gate, value = tf.split(tf.matmul(tf.rms_norm(x, gain), up, b_layout="NK"), 2, 2)
    return tf.mean(tf.square(x + tf.matmul(tf.silu(gate) * value, down, b_layout="NK")))


def _mlp(x, gain, up, down):
    gate, value = nn.linear(nn.rms_norm(x, (256,), gain, 1e-6), up).chunk(2, 2)
    return (x + nn.linear(nn.silu(gate) * value, down)).square().mean()


@func
def layer_norm(x: f32(4096, 768), gain: f32(768), bias: f32(768)):
    return tf.mean(tf.gelu(tf.layer_norm(x, gain, bias)))


@func
def recurrence(x: f32(64, 32, 128), w: f32(128, 128)):
    state, total = tf.zeros((32, 128)), 0.0
    for t in range(64):
        state = tf.tanh(state @ w + x[t])
        total += tf.mean(state)
    return total


def _recurrence(x, w):
    state, total = torch.zeros(32, 128), 0.0
    for row in x.unbind():
        state = torch.tanh(state @ w + row)
        total = total + state.mean()
    return total


@func
def convolution(x: f32(8, 32, 28, 28), first: f32(64, 32, 3, 3), second: f32(64, 64, 3, 3)):
    pooled = tf.max_pool(tf.relu(tf.conv2d(x, first, padding=1)), 2)
    return tf.mean(tf.square(tf.conv2d(pooled, second, padding=1)))


def _convolution(x, first, second):
    pooled = nn.max_pool2d(nn.conv2d(x, first, padding=1).relu(), 2)
    return nn.conv2d(pooled, second, padding=1).square().mean()


CASES = {
    attention: _attention,
    classifier: lambda x, w, labels: nn.cross_entropy(nn.linear(x, w), labels),
    mlp: _mlp,
    layer_norm: lambda x, *terms: nn.gelu(
        nn.layer_norm(x, (768,), *terms), approximate="tanh"
    ).mean(),
    recurrence: _recurrence,
    convolution: _convolution,
}


def arguments(program):
    for spec in program.definition.parameter_types.values():
        is_float = spec.dtype.is_float
        yield torch.randn(spec.shape) / 10 if is_float else torch.randint(100, spec.shape)


def rivals(program, loss, options):
    tensors = [*arguments(program)]
    ours = tw.compile(tw.grad(program, value=True), threads=options.threads)
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]

    def through(function):
        return lambda: torch.autograd.grad(
            function(*leaves), [x for x in leaves if x.requires_grad]
        )

    calls = {"ours": lambda: ours(*tensors)[1], "eager": through(loss)}
    if not options.no_inductor:
        calls["Inductor"] = through(torch.compile(loss))
    for call in calls.values():
        for actual, expected in zip(call(), calls["eager"](), strict=True):
            assert (actual - expected).norm() < 1e-2 * expected.norm()
    return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(machine(options.threads), end="\n\n")
    print_header(["Loss", "Ours", "Eager", "Inductor", "Against the faster"])
    for program, loss in CASES.items():
        if program.name in (options.names or [program.name]):
            times = race(rivals(program, loss, options), options.rounds)
            ours = times.pop("ours")
            cells = (duration(times[x]) if x in times else "" for x in ("eager", "Inductor"))
            print_row([program.name, duration(ours), *cells, f"{min(times.values()) / ours:.2f}×"])


if __name__ == "__main__":
    main()
