"""`generate()` through `torch.compile`, with a dynamic and a static cache, against eager's tokens.

It fails if a token differs or an op stays in PyTorch. It needs `transformers`, and downloads the
models.
"""

import argparse
import time

import torch
import transformers
from timing import duration, machine, print_header, print_row

from tilewright.torch import Report


def _chat(repository):
    message = {"role": "user", "content": "Why is the sky blue?"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    return tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")


def _sentences(repository):
    texts = ["The house is wonderful, and its garden is older than the town.", "Good morning."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    prompts = [f"translate English to German: {text}" for text in texts]
    return tokenizer(prompts, padding=True, return_tensors="pt")


def _sweep(repository):
    """Three seconds of a rising tone."""
    seconds = torch.arange(48_000) / 16_000
    sound = torch.sin(2000 * seconds + 1500 * seconds**2).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    return extractor(sound, sampling_rate=16_000, return_tensors="pt")


MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", _chat),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", _sentences),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _sweep),
}


def compare(name, cache, count, freeze):
    """Prints a row, and tells whether it passes."""
    repository, kind, make_inputs = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()
    inputs, report = make_inputs(repository), Report()

    def generate():
        start = time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        tokens = model.generate(**inputs, **lengths, do_sample=False, cache_implementation=cache)
        return tokens, time.perf_counter() - start

    expected, eager_time = generate()
    torch.compiler.reset()
    options = {"report": report, "freeze": freeze}
    for part in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        part.forward = torch.compile(
            part.forward, backend="tilewright", fullgraph=True, options=options
        )
    (first, first_time), (second, second_time) = generate(), generate()
    is_same = torch.equal(first, expected) and torch.equal(second, expected)
    left = ", ".join(each.op for each in report.fallbacks) or "None"
    times = map(duration, (eager_time, second_time, first_time))
    print_row([name, cache, "Same" if is_same else "DIFFERENT", report.graphs, left, *times])
    return is_same and report.graphs > 0 and not report.fallbacks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--caches", nargs="+", default=["dynamic", "static"])
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--freeze", action="store_true")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"{machine(torch.get_num_threads())}, PyTorch {torch.__version__}")
    print_header(
        ["Model", "Cache", "Tokens", "Graphs", "Left to PyTorch", "Eager", "Ours", "First call"]
    )
    runs = [(name, cache) for name in args.models for cache in args.caches]
    passes = [compare(*run, args.tokens, args.freeze) for run in runs]
    if not all(passes):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
