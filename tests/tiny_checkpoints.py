"""Small random checkpoints, and what `transformers` computes from them."""

import json

import numpy as np
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 600,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 150, "rope_theta": 500.0}
_BLEND = {"low_freq_factor": 1.0, "high_freq_factor": 8.0}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", **_STRETCHED, **_BLEND},
    },
    "mistral": {"sliding_window": 7, "num_key_value_heads": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", **_STRETCHED},
    },
    "qwen3_moe": {**_EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [0]},
    "gemma3_text": {
        "num_hidden_layers": 5,
        "layer_types": [*["sliding_attention", "full_attention"] * 2, "sliding_attention"],
        "sliding_window": 6,
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 9.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": False,
    },
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 32},
}
IDS = np.random.default_rng(1).integers(0, 101, 600).tolist()
RAGGED = [IDS[:2], IDS[2:72], IDS[72:75]]


def randomized(model):
    torch.manual_seed(0)
    for x in model.eval().requires_grad_(False).parameters():
        x.copy_(x + torch.randn_like(x) * 0.3 if x.ndim == 1 else torch.randn_like(x) * 0.15)
    return model


def write(folder, family, shard="1GB", **changes):
    """Gives `transformers`' model."""
    config = transformers.AutoConfig.for_model(family, **_SHAPE | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def reread(folder, **options):
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, **options).requires_grad_(False)


def edit(path, *dropped, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in settings.items() if key not in dropped}))


def logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def assert_greedy(model, prompts, replies, count):
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply) == count
        assert reply == logits(model, prompt + reply[:-1])[-count:].argmax(-1).tolist()
