"""A real language model: its tokens, its perplexity and its speed, against peers.

pip install ".[models,torch]"
python benchmarks/language_model.py tokens perplexity speed [--llama-bench PATH]
"""

import argparse
import functools
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import language_model_peers as peers
import numpy as np
import roofs
import torch
from gguf_writer import write_gguf
from timing import machine, print_header, print_row
from transformers import AutoTokenizer

from tilewright import models

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Tell me a story about a lighthouse keeper.",
    "What are the main causes of inflation?",
    "Give me a recipe for crêpes, step by step.",
)
NEW_TOKENS, PREFILL, WINDOWS = 64, 512, ("execmodel", "objects", "try", "naming")
BYTES = {"f32": 4, "bf16": 2, "f16": 2, "fp8": 1, "i8": 34 / 32, "i4": 18 / 32}


def tokens(args):
    theirs, ours = peers.reference(args.model), models.load(args.model, "f32", threads=args.threads)
    asked = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    ids = ours.tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    replies = ours.generate(ids, NEW_TOKENS, stops=())
    for prompt, start, reply in zip(PROMPTS, ids, replies, strict=True):
        with torch.inference_mode():
            logits = theirs(torch.tensor([start + reply[:-1]]), logits_to_keep=NEW_TOKENS).logits
        if reply != (best := logits[0].argmax(-1).tolist()):
            sys.exit(f"other tokens for {prompt!r}:\n{reply}\n{best}")
        print(f"the same {len(reply)} tokens for {prompt!r}", flush=True)


def perplexity(args):
    """Over the starts of some chapters of the Python reference, which comes with Python."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    windows = [np.array(tokenizer.encode(topics[name])[:PREFILL]) for name in WINDOWS]

    def report(name, logits):
        losses = [
            torch.nn.functional.cross_entropy(
                torch.as_tensor(logits(ids))[:-1], torch.from_numpy(ids[1:]), reduction="none"
            )
            for ids in windows
        ]
        print_row([name, f"{torch.cat(losses).double().mean().exp():.4f}"])

    print_header(["Weights", f"Perplexity over {sum(map(len, windows)) - len(windows)} tokens"])
    model = peers.reference(args.model).requires_grad_(False)
    report("transformers, f32", lambda ids: model(torch.from_numpy(ids)[None]).logits[0])
    for name, ours in variants(args):
        report(name, ours.logits)


def variants(args):
    for name in args.weights:
        weights, _, activations = name.partition(":")
        options = {"activations": activations or None, "threads": args.threads}
        yield name, models.load(args.model, weights, **options)


def our_speed(model, firsts, prompt, count, batch=1):
    """Each prompt starts with another token, so that none finds its start in the cache."""
    start = time.perf_counter()
    model.generate([[next(firsts), *prompt[1:]] for _ in range(batch)], count, stops=())
    return batch * (len(prompt) + count - 1) / (time.perf_counter() - start)


def speed(args, scratch):
    """Each row is a pair of calls that give tokens a second. The rows take turns."""
    ids = np.random.default_rng(0).integers(0, 1000, PREFILL)
    steps, rows, streamed = ids[: args.decode], {}, {}
    for dtype in (torch.bfloat16, torch.float32):
        model = peers.reference(args.model, dtype)
        rows[f"transformers, {dtype}"] = [
            functools.partial(peers.torch_decode, model, steps),
            functools.partial(peers.torch_prefill, model, ids),
        ]
    for name, ours in variants(args):
        own = functools.partial(our_speed, ours, itertools.count())
        rows[name] = [functools.partial(own, ids[:1], len(steps)), functools.partial(own, ids, 1)]
        own(ids, 2)
        print(f"{name}, a batch of 8: {max(own(ids[:1], 16, 8) for _ in range(2)):.0f}", flush=True)
        read = model.num_parameters(exclude_embeddings=True)
        read += ours.config.is_tied * ours.config.vocabulary * ours.config.width
        streamed[name] = read * BYTES[name.partition(":")[0]]
    for kind in ("BF16", "F16", "Q8_0", "Q4_0") if args.llama_bench else ():
        path = Path(scratch, f"{kind}.gguf")
        write_gguf(peers.reference(args.model), path, lambda _, kind=kind: kind)
        bench = functools.partial(peers.llama_bench, args.llama_bench, path, args.threads)
        rows[f"llama.cpp, {kind}"] = [
            functools.partial(bench, *n) for n in ((0, len(steps)), (PREFILL, 0))
        ]

    print("measuring", flush=True)
    speeds, bandwidths = {name: ([], []) for name in rows}, []
    for column in range(2):
        for _ in range(args.rounds):
            if column == 0:
                bandwidths.append(roofs.measure(args.threads).bytes)
            for name, calls in rows.items():
                own = speeds[name][column]
                if own and max(own) < max(max(s[column]) for s in speeds.values()) / 5:
                    continue
                time.sleep(0.1)
                own.append(calls[column]())

    bandwidth = statistics.median(bandwidths)
    print(f"{machine(args.threads)}, reading memory at {bandwidth / 1e9:.1f} GB/s")
    print_header(["", f"Decode of {len(steps)}", f"Prefill of {PREFILL}", "Of the bandwidth"])
    for name, own in speeds.items():
        share = statistics.median(own[0]) * streamed.get(name, 0) / bandwidth
        cells = (f"{statistics.median(x):.0f} ({min(x):.0f} to {max(x):.0f})" for x in own)
        print_row([name, *cells, f"{share:.0%}" if share else ""])


def main():
    parser = argparse.ArgumentParser(description="A language model against its peers.")
    parser.add_argument("parts", nargs="+", choices=("tokens", "perplexity", "speed"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--weights",
        nargs="+",
        default=("bf16", "i8", "i8:i8", "i4", "i4:i8"),
        help="formats, each with any for the activations after a colon",
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode", type=int, default=64, help="tokens, from an empty cache")
    parser.add_argument("--llama-bench", help="the path of llama.cpp's benchmark")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "tokens": tokens,
            "perplexity": perplexity,
            "speed": functools.partial(speed, scratch=scratch),
        }
        for part in args.parts:
            parts[part](args)


if __name__ == "__main__":
    main()
