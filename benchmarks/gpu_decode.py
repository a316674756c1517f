"""Decodes one sequence on a GPU, with random weights of a named shape and no download.

    python benchmarks/gpu_decode.py [qwen3-1.7b ...] [--weights bf16 q4_0] [--tokens 2048]

With a GPU it times greedy generation, which needs PyTorch for the arrays. With none, or with
`--target`, it gives the analysis of a step: a prediction, which leaves out the host's time.
"""

import argparse
import math
import time
from dataclasses import replace

from timing import print_header, print_row

import tilewright as tw
from tilewright.backends.cuda.runtime.api import has_gpu
from tilewright.ir import DType
from tilewright.models.config import Attention, Config, Experts, GatedDelta, Layer, Mlp, Rotary
from tilewright.models.layers.attention import PAGE
from tilewright.models.layers.decoder import cache_types, decoder, rotaries
from tilewright.models.storage import Precision, Scope, Storage


def qwen3(width, layers, heads, mlp, kv_heads=8):
    mixer = Attention(heads, kv_heads, 128, Rotary.plain(128, 1e6), has_qk_norm=True)
    return Config(151936, width, (Layer(mixer, mlp),) * layers, 40960, 1e-6, False, "silu")


def qwen3_5(layers, mlp):
    full = Attention(16, 2, 256, Rotary.plain(64, 1e7), has_qk_norm=True, is_gated=True)
    period = (*[Layer(GatedDelta(16, 32, 128, 128, 4), mlp)] * 3, Layer(full, mlp))
    config = Config(248320, 2048, period * (layers // 4), 262144, 1e-6, False, "silu")
    return replace(config, norm_offset=1.0)


SHAPES = {
    "qwen3-0.6b": qwen3(1024, 28, 16, Mlp(3072)),
    "qwen3-1.7b": qwen3(2048, 28, 16, Mlp(6144)),
    "qwen3-8b": qwen3(4096, 36, 32, Mlp(12288)),
    "qwen3-30b-a3b": qwen3(2048, 48, 32, Experts(128, 8, 768), kv_heads=4),
    "qwen3.5-35b-a3b": qwen3_5(40, Experts(256, 8, 512, shared=Mlp(512))),
}


class Step:
    def __init__(self, config, weights, tokens):
        self.scope = Scope(config, Precision(Storage.named(weights), "bf16"))
        self.program, self.cache = decoder(self.scope), cache_types(config, self.scope.precision)
        self.tokens, self.pages = tokens, -(-tokens // PAGE)
        self.dims = {"batch": 1, "tokens": 1, "kept": 1, "span": self.pages, "pages": self.pages}
        self.dims |= {"slots": 1} if "states" in self.cache else {}

    def predicted(self, target):
        """The seconds of a step, and its launches and the bytes that they read."""
        report = tw.analyze(self.program, self.dims, target, "scheduled", donate=[*self.cache])
        document = report.to_dict()
        read = document["memory"]["distinct_read_bytes"]
        timeline = document["performance"]
        return timeline["predicted_ns"] / 1e9, timeline["launches"], read

    def arguments(self, device):
        import torch

        def random(shape, dtype):
            """Bytes stay below 0x20, so that every scale among them is small."""
            made = torch.empty(
                shape, dtype=getattr(torch, DType.from_name(dtype).numpy_name), device=device
            )
            return made.random_(0x20) if dtype == "u8" else made.normal_(0, 0.02)

        def integers(values):
            return torch.tensor(values, device=device)

        given = {"ids": integers([[0]]), "starts": integers([0]), "kept": integers([0])}
        given["table"] = integers([[*range(self.pages)]])
        given |= {"slots": integers([0])} if "slots" in self.dims else {}
        for name, (shape, dtype) in self.cache.items():
            given[name] = random(
                [x if isinstance(x, int) else self.dims[x.name] for x in shape], dtype
            )
        for name, source in self.scope.sources.items():
            *rows, columns = source.shape
            given[name] = random((*rows, source.storage.length(columns)), source.storage.dtype)
        for at, rotary in enumerate(rotaries(self.scope.config)):
            speeds = torch.tensor(rotary.speeds, device=device)
            given[f"rotary.{at}.speeds"] = torch.stack((-speeds, speeds))
        return given

    def measured(self, device="cuda", **options):
        """The mean seconds of a step, from an empty cache. The host never waits for a token."""
        options = {"target": "cuda", "checks": "deferred", **options}
        step = tw.compile(self.program, dims=self.dims, donate=[*self.cache], **options)
        given, best = self.arguments(device), math.inf
        logits, ids, *_ = step(**given)
        outs = (logits, ids, *[None] * len(self.cache))
        for _ in range(3):
            given["starts"].zero_()
            step.synchronize()
            start = time.perf_counter()
            for _ in range(self.tokens):
                step(**given, out=outs)
                given["ids"].copy_(ids)
                given["starts"] += 1
            step.synchronize()
            best = min(best, time.perf_counter() - start)
        return best / self.tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shapes", nargs="*", default=["qwen3-1.7b"], help=", ".join(SHAPES))
    parser.add_argument("--weights", nargs="+", default=["bf16"], help="such as bf16, q8_0 or q4_k")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--target", help="predict for this chip; with no GPU, an H200")
    args = parser.parse_args()
    for name in (name for name in args.shapes if name not in SHAPES):
        parser.error(f"there is no shape {name}; choose from {', '.join(SHAPES)}")
    is_timed = has_gpu() and not args.target
    target = "cuda" if is_timed else args.target or "nvidia.h200_sxm"
    columns = [
        "Shape",
        "Weights",
        "Launches",
        "GB read",
        f"Tokens a second, predicted for {target}",
    ]
    print_header(columns + ["Measured"] * is_timed)
    for name in args.shapes:
        for weights in args.weights:
            step = Step(SHAPES[name], weights, args.tokens)
            seconds, launches, read = step.predicted(target)
            times = [seconds, *([step.measured()] if is_timed else [])]
            print_row(
                [name, weights, launches, f"{read / 1e9:.2f}", *(f"{1 / x:.0f}" for x in times)]
            )


if __name__ == "__main__":
    main()
