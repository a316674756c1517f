"""The peers of `tilewright.models`: `transformers`, and llama.cpp through `llama-bench`."""

import json
import subprocess
import time

import torch
from transformers import AutoModelForCausalLM


def reference(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


@torch.inference_mode()
def torch_prefill(model, ids):
    """Tokens a second."""
    start = time.perf_counter()
    model(torch.from_numpy(ids)[None], logits_to_keep=1)
    return len(ids) / (time.perf_counter() - start)


@torch.inference_mode()
def torch_decode(model, ids):
    """Tokens a second, from an empty cache."""
    cache, start = None, time.perf_counter()
    for token in torch.from_numpy(ids):
        cache = model(token[None, None], past_key_values=cache).past_key_values
    return len(ids) / (time.perf_counter() - start)


def llama_bench(program, path, threads, prefill, decode):
    """Tokens a second, after its own warm-up."""
    command = [program, "-m", path, "-t", threads, "-p", prefill, "-n", decode, "-r", 1]
    done = subprocess.run([*map(str, command), "-o", "json"], capture_output=True, check=True)
    (report,) = json.loads(done.stdout)
    return report["avg_ts"]
