"""The MLPs of two language models on GGUF's formats, against this machine's roofs.

Each layer is a norm, three matmuls and a residual sum, as plain math on the bytes of the blocks. A
call runs through more layers than the caches hold. With `i8`, the program rounds the activations.
"""

import argparse
import time

import numpy as np
import roofs
from timing import machine, print_header, print_row

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf
from tilewright.ir import DType
from tilewright.models import formats
from tilewright.target.host import host_cpu

MODELS = {"SmolLM2-360M": (960, 2560), "Qwen3-0.6B": (1024, 3072)}
TOKENS = DimVar("tokens", 1, 4096)
_SCALES = {"Q8_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}
"""Where each block has an f16."""
_BYTES = 160 << 20


def random_rows(name, rows, length):
    format, rng = formats.FORMATS[name], np.random.default_rng(0)
    if name not in _SCALES:
        values = rng.standard_normal((rows, length), np.float32) / 32
        return values.astype(DType.from_name(name.lower()).numpy).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, length // format.elements, format.bytes), np.uint8)
    for at in _SCALES[name]:
        blocks[..., at : at + 2] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def mlps(name, width, hidden, layers, rounds):
    format = formats.FORMATS[name]
    decode = format.decode
    Up = ConstTensor[(layers, hidden, format.row_bytes(width)), "u8"]
    Down = ConstTensor[(layers, width, format.row_bytes(hidden)), "u8"]

    def linear(x, w):
        return tf.matmul(formats.rounded(x) if rounds else x, decode(w), b_layout="NK")

    @func
    def mlp(x: Tensor[(TOKENS, width), "f32"], n: Tensor[(), "i64"], gate: Up, up: Up, down: Down):
        for layer in range(tf.minimum(n, layers)):
            h = x * tf.rsqrt(tf.mean(x * x, 1, True) + 1e-6)
            x = x + linear(tf.silu(linear(h, gate[layer])) * linear(h, up[layer]), down[layer])
        return x

    return mlp


def fastest(call, seconds):
    times = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def row(model, name, rounds, args):
    width, hidden = MODELS[model]
    up, down = random_rows(name, hidden, width), random_rows(name, width, hidden)
    size = 3 * up.nbytes
    layers = -(-_BYTES // size)
    weights = {"gate": up, "up": up, "down": down}
    weights = {key: np.broadcast_to(w, (layers, *w.shape)) for key, w in weights.items()}
    f = tw.compile(mlps(name, width, hidden, layers, rounds), weights=weights, threads=args.threads)
    rates = []
    for tokens in (1, 8, 512) if args.seconds else ():
        x, count = np.ones((tokens, width), np.float32), layers if tokens < 512 else 1
        each = fastest(lambda x=x, count=count: f(x, np.int64(count)), args.seconds) / count
        rates.append((size / each, 6 * tokens * width * hidden / each))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=host_cpu().cores)
    parser.add_argument("--only", default="", help="words that a row must have")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure; 0 compiles")
    args = parser.parse_args()
    roof = roofs.measure(args.threads)
    print(f"{machine(args.threads)}: {roof.bytes / 1e9:.1f} GB/s, {roof.flops / 1e9:.0f} GFLOP/s\n")
    columns = ["1 token, GB/s", "of the roof", "8 tokens, GOP/s", "512 tokens", "of the f32 roof"]
    print_header(["Model", "Weights", "Activations", *columns])
    for model, (width, _) in MODELS.items():
        for name in ("F16", "BF16", *_SCALES):
            for rounds in (False, True) if name in _SCALES else (False,):
                labels = [model, name, "i8" if rounds else "f32"]
                is_wanted = all(word in " ".join(labels) for word in args.only.split())
                if width % formats.FORMATS[name].elements or not is_wanted:
                    continue
                if rates := row(model, name, rounds, args):
                    (read, _), (_, few), (_, many) = rates
                    cells = [f"{read / 1e9:.1f}", f"{read / roof.bytes:.0%}", f"{few / 1e9:.0f}"]
                    print_row([*labels, *cells, f"{many / 1e9:.0f}", f"{many / roof.flops:.2f}×"])


if __name__ == "__main__":
    main()
