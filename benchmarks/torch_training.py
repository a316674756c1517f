"""A training step through `torch.compile`: Tilewright against Inductor and eager.

A step is the forward pass, the backward pass, gradient clipping and the optimizer. A compiler gets
all four. Eager's optimizer is the fused one, which is its fastest. `--memory` runs each in a new
process, for its peak memory and its losses. It needs `transformers`, and downloads nothing.
"""

import argparse
import ctypes
import functools
import gc
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from timing import duration, machine, print_header, print_row, race

from tilewright.backends.cpu import native
from tilewright.torch import Report

PEERS, OURS = ("eager", "inductor"), "tilewright"
BATCHES = 4
_CLASSES = {"num_labels": 10, "problem_type": "single_label_classification"}


def _tokens(words, batch, length):
    ids = torch.randint(words, (batch, length))
    return {"input_ids": ids, "labels": ids}


def _pictures(batch, side):
    pixels = torch.randn(batch, 3, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(10, (batch,))}


def _decoder(kind, width, layers, words, **more):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=more.pop("intermediate_size", width * 11 // 4),
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        use_cache=False,
        **more,
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config), lambda: _tokens(words, 1, 1024)


def _gpt2(width, layers, words):
    config = transformers.GPT2Config(
        vocab_size=words, n_embd=width, n_layer=layers, n_head=width // 64, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    return model, lambda: _tokens(words, 2, 512)


def _vit(width, layers, _):
    config = transformers.ViTConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        image_size=128,
        **_CLASSES,
    )
    return transformers.ViTForImageClassification(config), lambda: _pictures(16, 128)


def _resnet(width, layers, _):
    config = transformers.ResNetConfig(
        embedding_size=width // 8,
        hidden_sizes=[width // 8, width // 4, width // 2, width],
        depths=[-(-layers // 4)] * 4,
        layer_type="basic",
        **_CLASSES,
    )
    return transformers.ResNetForImageClassification(config), lambda: _pictures(16, 128)


_ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3)
MODELS = {
    "llama": (functools.partial(_decoder, "Llama"), _ADAMW),
    "gpt2": (_gpt2, _ADAMW),
    "mixtral": (functools.partial(_decoder, "Mixtral", intermediate_size=256), _ADAMW),
    "vit": (_vit, _ADAMW),
    "resnet": (_resnet, functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)),
}


def training(name, form, args, report=None):
    """A function that takes the next step and gives its loss."""
    build, kind = MODELS[name]
    torch.manual_seed(0)
    model, draw = build(args.width, args.layers, args.words)
    batches, parameters = [draw() for _ in range(BATCHES)], [*model.parameters()]
    optimizer = kind(parameters, **({"fused": True} if form == "eager" else {"foreach": True}))

    def update():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    if form != "eager":
        options = {"report": report or Report()} if form == OURS else None
        model, update = (torch.compile(f, backend=form, options=options) for f in (model, update))

    def step():
        batches.append(batch := batches.pop(0))
        loss = model(**batch).loss
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.item()

    return step


def compare_speed(args):
    print_header(["Model", "FLOPs ours", *args.peers, "ours", "Of the fastest peer's time"])
    for name in args.models:
        torch._dynamo.reset()
        report = Report()
        steps = {form: training(name, form, args, report) for form in (*args.peers, OURS)}
        for step in [*steps.values()] * 2:
            step()
        times = race(steps, args.rounds)
        ratio = times[OURS] / min(map(times.get, args.peers))
        print_row([name, f"{report.share:.1%}", *map(duration, times.values()), f"{ratio:.2f}"])


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def train_alone(args):
    """Prints the losses, and how far the last steps raise the memory of a process that is at rest:
    one that holds the model, the optimizer's state and the compilers, and no free memory."""
    step = training(args.models[0], args.alone, args)
    losses = [step(), step()]
    gc.collect()
    native._runtime().tw_trim()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    rest = _resident("VmRSS")
    losses += [step() for _ in range(args.steps - 2)]
    print(json.dumps([_resident("VmHWM") - rest, losses]))


def compare_memory(args):
    print_header(["Model", "Eager", "Inductor", "Ours", "Loss", "Ours off eager's by at most"])
    sizes = [f"--{name}={getattr(args, name)}" for name in ("width", "layers", "words", "steps")]
    for name in args.models:
        commands = (
            [sys.executable, __file__, name, "--alone", form, *sizes] for form in (*PEERS, OURS)
        )
        peaks, losses = zip(
            *(json.loads(subprocess.check_output(c)) for c in commands), strict=True
        )
        eager, _, ours = losses
        error = max(abs(own - right) for own, right in zip(ours, eager, strict=True))
        cells = [f"{peak / 2**20:.0f} MiB" for peak in peaks]
        print_row([name, *cells, f"{eager[0]:.3f} to {eager[-1]:.3f}", f"{error:.0e}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--words", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if args.alone:
        return train_alone(args)
    print(f"{machine(torch.get_num_threads())}, PyTorch {torch.__version__}")
    return compare_memory(args) if args.memory else compare_speed(args)


if __name__ == "__main__":
    main()
