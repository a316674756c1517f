"""The programs of examples/plain_kernels.py, against the same math in PyTorch.

The first table times them on this CPU, beside eager and Inductor. The second says what each
compiles to for an H200 at a model's sizes; its times are predictions. PyTorch's products are in
f32, which is far faster than its 16-bit ones on a CPU without instructions for them.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from peers import with_inductor
from timing import duration, machine, print_header, print_row, race
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.target.host import host_cpu

EXAMPLES = Path(__file__).parents[1] / "examples"
SCALE = 128**-0.5
F16, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn


def normal(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def scores(q, k):
    return q.float() @ k.float().mT * SCALE


def causal_scores(q, k):
    steps = torch.arange(q.shape[1])
    return scores(q, k).masked_fill(steps[:, None] < steps, -math.inf)


def attention_with_lse(q, k, v):
    s = causal_scores(q, k)
    return (s.softmax(-1) @ v.float()).half(), s.logsumexp(-1, keepdim=True)


def attention_backward(q, k, v, o, do, lse):
    p, do = (causal_scores(q, k) - lse).exp(), do.float()
    ds = p * (do @ v.float().mT - (o * do).sum(-1, keepdim=True)) * SCALE
    return (ds @ k.float()).half(), (ds.mT @ q.float()).half(), (p.mT @ do).half()


def paged_decode(q, keys, values, table, lengths):
    k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (keys, values))
    is_held = torch.arange(k.shape[2]) < lengths[:, None, None, None]
    return (scores(q, k).masked_fill(~is_held, -math.inf).softmax(-1) @ v.float()).half()


def latent_decode(q, cache):
    cache = cache.float()
    return (scores(q, cache).softmax(-1) @ cache[:, :, :512]).half()


def int4_linear(x, w, scale):
    nibbles = torch.stack((w & 15, w >> 4), 2).view(len(w), -1, 128)
    weight = (nibbles.half() - 8) * scale[:, :, None]
    return (x.float() @ weight.flatten(1).float().T).half()


def block_scaled_linear(x, w, x_scale, w_scale):
    parts = x.float().transpose(0, 1) @ w.float().permute(1, 2, 0)
    return (parts * x_scale * w_scale.repeat_interleave(128, 2)).sum(0).bfloat16()


def expert_linear(x, w, expert):
    return (x.float() @ w[expert].float()).bfloat16()


def cross_entropy(x, w, labels):
    return functional.cross_entropy(x.float() @ w.float().T, labels[:, 0], reduction="none")[
        :, None
    ]


def add_rms_norm(x, residual, gain):
    total = x + residual
    return functional.rms_norm(total, gain.shape, gain, 1e-6), total


def gate_and_quantize(gate, up):
    groups = (functional.silu(gate) * up).float().view(len(gate), -1, 128)
    scale = groups.abs().amax(-1) / 448
    return (groups / scale[..., None]).to(FP8).view_as(gate), scale


def layer_norm_backward(dy, x, gain):
    dy, x = dy.float(), x.float()
    centred = x - x.mean(1, True)
    scale = torch.rsqrt((centred * centred).mean(1, True) + 1e-5)
    normed, g = centred * scale, dy * gain
    dx = (g - g.mean(1, True) - normed * (g * normed).mean(1, True)) * scale
    return dx.bfloat16(), (dy * normed).sum(0), dy.sum(0)


def conv_relu(x, w):
    return functional.conv2d(x.float(), w.float(), padding=1).relu().half()


def running_sums(x):
    return x.cumsum(-1)


def route(logits):
    best, experts = logits.topk(8)
    return best.softmax(-1), experts


def top_50(logits):
    return (*logits.topk(50),)


def embedding_backward(ids, dy, table):
    return table.index_add(0, ids, dy)


def heads(count):
    return [normal(F16, 4, 1024, 128) for _ in range(count)]


def saved_by_attention():
    *qkv, do = heads(4)
    o, lse = attention_with_lse(*qkv)
    return *qkv, o, do, lse


def pages():
    table = torch.randperm(512, dtype=torch.int32).view(8, 64)
    keys, values = (normal(F16, 512, 16, 8, 128) for _ in range(2))
    return normal(F16, 8, 8, 4, 128), keys, values, table, torch.randint(512, 1025, (8,))


def nibbles(tokens):
    w = torch.randint(256, (4096, 2048), dtype=torch.uint8)
    return normal(F16, tokens, 4096), w, normal(F16, 4096, 32, scale=0.01)


def scaled_blocks(tokens):
    operands = normal(FP8, tokens, 16, 128), normal(FP8, 2048, 16, 128)
    return *operands, torch.rand(16, tokens, 1), torch.rand(16, 1, 16)


def experts():
    chosen = torch.randint(8, (16,), dtype=torch.int32)
    return normal(BF16, 16, 128, 512), normal(BF16, 8, 512, 768), chosen


def labelled():
    w = normal(BF16, 16384, 256, scale=0.1)
    return normal(BF16, 512, 256), w, torch.randint(16384, (512, 1))


def two_and_a_gain():
    return normal(BF16, 2048, 4096), normal(BF16, 2048, 4096), normal(BF16, 4096)


class Case(NamedTuple):
    peer: Callable
    """It has the program's name."""
    arguments: Callable[[], tuple]
    on_gpu: dict[str, int]
    note: str = ""
    file: str = "plain_kernels.py"

    @property
    def name(self):
        return self.peer.__name__ + self.note

    def program(self):
        return tw.load(f"{EXAMPLES / self.file}:{self.peer.__name__}")


CASES = [
    Case(attention_with_lse, lambda: heads(3), {"b": 32, "t": 8192}),
    Case(attention_backward, saved_by_attention, {"b": 64, "t": 4096}),
    Case(paged_decode, pages, {"b": 64, "p": 512, "n": 32768}),
    Case(
        latent_decode,
        lambda: (normal(F16, 4, 128, 576), normal(F16, 4, 2048, 576)),
        {"b": 64, "t": 8192},
    ),
    Case(int4_linear, lambda: nibbles(1), {"t": 1, "n": 8192, "k": 64}, ", 1 token"),
    Case(int4_linear, lambda: nibbles(16), {"t": 16, "n": 8192, "k": 64}, ", 16 tokens"),
    Case(int4_linear, lambda: nibbles(256), {"t": 4096, "n": 8192, "k": 64}, ", 256 tokens"),
    Case(block_scaled_linear, lambda: scaled_blocks(1), {"t": 1, "n": 56, "k": 56}, ", 1 token"),
    Case(block_scaled_linear, lambda: scaled_blocks(256), {"t": 4096, "n": 56, "k": 56}),
    Case(expert_linear, experts, {"b": 640, "e": 128, "k": 2048, "n": 1536}),
    Case(cross_entropy, labelled, {"t": 8192, "n": 128256, "k": 4096}),
    Case(add_rms_norm, two_and_a_gain, {"t": 8192, "n": 4096}),
    Case(gate_and_quantize, lambda: two_and_a_gain()[:2], {"t": 8192, "n": 14336}),
    Case(layer_norm_backward, two_and_a_gain, {"t": 16384, "n": 4096}),
    Case(
        conv_relu,
        lambda: (normal(F16, 4, 64, 56, 56), normal(F16, 64, 64, 3, 3)),
        {"b": 64, "k": 128, "t": 56, "n": 128},
    ),
    Case(running_sums, lambda: (torch.randn(1024, 4096),), {"t": 64, "n": 4096}),
    Case(route, lambda: (torch.randn(8192, 128),), {"t": 8192, "n": 128}),
    Case(top_50, lambda: (torch.randn(32, 151936),), {"t": 64, "n": 151936}),
    Case(
        embedding_backward,
        lambda: (torch.randint(4096, (4096,)), torch.randn(4096, 1024), torch.randn(4096, 1024)),
        {"t": 16384, "n": 32000, "k": 4096},
    ),
]


def check(name, ours, theirs):
    """The two round at different places, so each result's error is held against its norm."""
    for mine, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        allowed = max(1e-3, torch.finfo(other.dtype).eps) if other.is_floating_point() else 1e-3
        error = (mine.double() - other.double()).norm() / other.double().norm()
        if mine.shape != other.shape or not error <= allowed:
            raise SystemExit(f"{name} differs from PyTorch by {error:.2g} of its norm")


def time_on_cpu(cases, threads, rounds):
    print(f"{machine(threads)}; PyTorch {torch.__version__}\n")
    print_header(["Program", "Tilewright", "Eager", "Inductor", "Speed"])
    speeds = []
    for case in cases:
        torch.manual_seed(0)
        arguments, compiled = case.arguments(), tw.compile(case.program(), threads=threads)
        check(case.name, compiled(*arguments), case.peer(*arguments))
        calls = [lambda f=f, xs=arguments: f(*xs) for f in (compiled, case.peer)]
        calls.append(with_inductor(case.peer, arguments))
        if rounds:
            ours, *theirs = race(dict(enumerate(calls)), rounds).values()
            speeds.append(min(theirs) / ours)
            print_row([case.name, *map(duration, (ours, *theirs)), f"{speeds[-1]:.2f}×"])
    if speeds:
        print_row(["Geometric mean", "", "", "", f"{statistics.geometric_mean(speeds):.2f}×"])


def price_on_gpu(cases):
    print_header(["Program", "Sizes", "Launches", "Workspace", "Predicted for an H200"])
    for case in cases:
        report = tw.analyze(
            case.program(), dims=case.on_gpu, target="nvidia.h200_sxm", stage="scheduled"
        ).to_dict()
        sizes = ", ".join(f"{name} = {size:,}" for name, size in case.on_gpu.items())
        workspace = f"{report['memory']['workspace_bytes'] / 1e6:,.0f} MB"
        predicted = duration(report["totals"]["predicted_ns"] / 1e9)
        print_row([case.name, sizes, report["performance"]["launches"], workspace, predicted])


def main(all_cases=CASES, description=__doc__) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=host_cpu().cores)
    parser.add_argument("--rounds", type=int, default=5, help="0 only compiles and checks")
    parser.add_argument("--only", nargs="*", default=[""], help="words in the programs' names")
    parser.add_argument("--table", choices=("cpu", "gpu"), help="default: both")
    args = parser.parse_args()
    cases = [case for case in all_cases if any(word in case.name for word in args.only)]
    if not cases:
        parser.error(f"choose from {', '.join(case.name for case in all_cases)}")
    torch.set_num_threads(args.threads)
    if args.table != "gpu":
        time_on_cpu(cases, args.threads, args.rounds)
        print()
    if args.table != "cpu":
        price_on_gpu(cases)


if __name__ == "__main__":
    main()
