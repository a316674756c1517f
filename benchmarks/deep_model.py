"""Times the compilation of a transformer of 4 and of 40 layers, each with its own weights.

    python benchmarks/deep_model.py
    python benchmarks/deep_model.py --spellings modules --targets cpu --sizes fixed

Each figure is the CPU time of a new process and its compilers, from the program's definition to
code that is ready to call. Imports are left out, and PyTorch's own tracing has a column to itself.
The first process has an empty cache, and the second has what the first left. No GPU is needed.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from timing import duration, print_header, print_row

import tilewright as tw
from tilewright import backends
from tilewright.runtime.call import Runnable

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, TOKENS = 4096, 14336, 32, 8, 128, 1024
FEW, MANY = 4, 40
WEIGHTS = {
    "attention_norm": (WIDTH,),
    "wq": (HEADS * HEAD, WIDTH),
    "wk": (KV_HEADS * HEAD, WIDTH),
    "wv": (KV_HEADS * HEAD, WIDTH),
    "wo": (WIDTH, HEADS * HEAD),
    "mlp_norm": (WIDTH,),
    "w_gate": (HIDDEN, WIDTH),
    "w_up": (HIDDEN, WIDTH),
    "w_down": (WIDTH, HIDDEN),
}
_HEAD = f"""
from tilewright import ConstTensor, DimVar, ModuleList, Tensor, func, module, tf

SEQ = DimVar("seq", 1, 8192)
Rows, Angles = Tensor[(SEQ, {WIDTH}), "bf16"], Tensor[(SEQ, {HEAD}), "bf16"]
"""
_LAYER = f"""
normed = tf.rms_norm(x, attention_norm#)
q = tf.transpose(tf.reshape(normed @ wq#.T, (SEQ, {HEADS}, {HEAD})), (1, 0, 2))
k = tf.transpose(tf.reshape(normed @ wk#.T, (SEQ, {KV_HEADS}, {HEAD})), (1, 0, 2))
v = tf.transpose(tf.reshape(normed @ wv#.T, (SEQ, {KV_HEADS}, {HEAD})), (1, 0, 2))
q = q * cos + tf.concat((-q[..., {HEAD // 2}:], q[..., :{HEAD // 2}]), axis=2) * sin
k = k * cos + tf.concat((-k[..., {HEAD // 2}:], k[..., :{HEAD // 2}]), axis=2) * sin
groups = tf.reshape(q, ({KV_HEADS}, {HEADS // KV_HEADS}, SEQ, {HEAD}))
scores = tf.matmul(groups, k[:, None], b_layout="NK", out_dtype="f32") * {HEAD**-0.5}
scores = tf.where(tf.arange(SEQ)[:, None] >= tf.arange(SEQ), scores, float("-inf"))
mixed = tf.cast(tf.softmax(scores), "bf16") @ v[:, None]
x = x + tf.reshape(tf.transpose(mixed, (2, 0, 1, 3)), (SEQ, {WIDTH})) @ wo#.T
normed = tf.rms_norm(x, mlp_norm#)
hidden = tf.silu(normed @ w_gate#.T) * (normed @ w_up#.T)
x = x + hidden @ w_down#.T
"""


def _text(layer: str, indent: int) -> tuple[str, str]:
    """The parameters and the statements of one layer, with `layer` after each weight's name."""
    weights = (f'{name}{layer}: ConstTensor[{shape}, "bf16"]' for name, shape in WEIGHTS.items())
    return ", ".join(weights), _LAYER.replace("#", layer).replace("\n", "\n" + " " * indent)


def modules_text(layers: int) -> str:
    weights, body = _text("", 8)
    return f"""{_HEAD}
@module
class Layer:
    @func
    def step(x, cos, sin, {weights}):{body}return x

@module(entry="run")
class model:
    layers = ModuleList(Layer, {layers})

    @func
    def run(x: Rows, cos: Angles, sin: Angles):
        for i in range({layers}):
            x = layers[i](x, cos, sin)
        return x
"""


def flat_text(layers: int) -> str:
    weights, bodies = zip(*(_text(str(at), 4) for at in range(layers)), strict=True)
    return f"""{_HEAD}
@func
def model(x: Rows, cos: Angles, sin: Angles, {", ".join(weights)}):{"".join(bodies)}return x
"""


def torch_model(layers: int) -> tuple[object, tuple[object, ...]]:
    """Its weights are never written, so they take no memory."""
    import torch
    from torch.nn import functional

    def rotated(x, cos, sin):
        return x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name, shape in WEIGHTS.items():
                empty = torch.empty(shape, dtype=torch.bfloat16)
                self.register_parameter(name, torch.nn.Parameter(empty, requires_grad=False))

        def forward(self, x, cos, sin):
            normed = functional.rms_norm(x, x.shape[-1:], self.attention_norm, 1e-6)
            q, k, v = (
                functional.linear(normed, w).unflatten(-1, (-1, HEAD)).transpose(0, 1)[None]
                for w in (self.wq, self.wk, self.wv)
            )
            mixed = functional.scaled_dot_product_attention(
                rotated(q, cos, sin), rotated(k, cos, sin), v, is_causal=True, enable_gqa=True
            )
            x = x + functional.linear(mixed[0].transpose(0, 1).flatten(1), self.wo)
            normed = functional.rms_norm(x, x.shape[-1:], self.mlp_norm, 1e-6)
            gate, up = (functional.linear(normed, w) for w in (self.w_gate, self.w_up))
            return x + functional.linear(functional.silu(gate) * up, self.w_down)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(Layer() for _ in range(layers))

        def forward(self, x, cos, sin):
            for layer in self.layers:
                x = layer(x, cos, sin)
            return x

    sizes = (WIDTH, HEAD, HEAD)
    return Model(), tuple(torch.empty(TOKENS, size, dtype=torch.bfloat16) for size in sizes)


def clock() -> float:
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


class Ready(Exception):
    """The compiled program was about to run."""


def of_text(spelling: str, target: str, is_open: bool, layers: int) -> tuple[float, float]:
    path = Path(f"{spelling}.py")
    path.write_text((modules_text if spelling == "modules" else flat_text)(layers))
    start = clock()
    tw.compile(tw.load(f"{path}:model"), target, {} if is_open else {"seq": TOKENS})
    return clock() - start, 0.0


def of_torch(spelling: str, target: str, is_open: bool, layers: int) -> tuple[float, float]:
    """Our part begins where PyTorch hands over a graph of the ops that we take."""
    import torch

    from tilewright.torch import backend, exported

    def then_mark(function):
        return lambda *args: (function(*args), marks.append(clock()))[0]

    model, inputs = torch_model(layers)
    marks = [clock()]
    if spelling == "from_torch":
        shapes = [{0: torch.export.Dim("seq", min=2, max=8192)}] * len(inputs) if is_open else None
        with mock.patch.object(exported, "functional", then_mark(exported.functional)):
            tw.compile(tw.from_torch(model, inputs, shapes), target)
    else:
        options = {} if target == "cpu" else {"target": target, "simulate": True}
        for tensor in inputs if is_open else ():
            torch._dynamo.mark_dynamic(tensor, 0)
        compile_graph = backend.compile_graph
        with (
            mock.patch.object(
                backend, "compile_graph", lambda *x: marks.append(clock()) or compile_graph(*x)
            ),
            mock.patch.object(Runnable, "__call__", side_effect=Ready),
            contextlib.suppress(Ready),
            torch.no_grad(),
        ):
            torch.compile(model, backend="tilewright", fullgraph=True, options=options)(*inputs)
    start, handed_over = marks
    return clock() - handed_over, handed_over - start


SPELLINGS = {"modules": of_text, "flat": of_text, "from_torch": of_torch, "torch.compile": of_torch}


def in_a_process(case: tuple[str, ...], layers: int, folder: str) -> list[float]:
    env = os.environ | {"TILEWRIGHT_CACHE_DIR": str(Path(folder, f"cache{layers}"))}
    command = [sys.executable, Path(__file__).absolute(), "--one", *case, str(layers)]
    done = subprocess.run(command, check=True, cwd=folder, env=env, stdout=subprocess.PIPE)
    return [*map(float, done.stdout.split())]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--spellings", nargs="+", choices=SPELLINGS, default=[*SPELLINGS])
    parser.add_argument("--targets", nargs="+", default=["nvidia.h200_sxm", "cpu"])
    parser.add_argument("--sizes", nargs="+", choices=("fixed", "open"), default=["fixed", "open"])
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        spelling, target, sizes, layers = args.one
        importlib.import_module("tilewright.driver.compile")
        backends.find(target)
        print(*SPELLINGS[spelling](spelling, target, sizes == "open", int(layers)))
        return
    times = (f"{FEW} layers", f"{MANY} layers", "Ratio", "Second process", "Share")
    print_header(["Spelling", "Target", "Sizes", *times, f"PyTorch's tracing of {MANY}"])
    for case in itertools.product(args.spellings, args.targets, args.sizes):
        with tempfile.TemporaryDirectory() as folder:
            runs = [in_a_process(case, layers, folder) for layers in (FEW, MANY, MANY)]
        (few, _), (many, tracing), (again, _) = runs
        first = (duration(few), duration(many), f"{many / few:.2f}×")
        second = (duration(again), f"{again / many:.0%}")
        print_row([*case, *first, *second, duration(tracing) if tracing else ""])


if __name__ == "__main__":
    main()
