"""GGUF files, as the checkpoints that llama.cpp converted."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.ir import DType
from tilewright.lazy import Array, np
from tilewright.models import families
from tilewright.models.checkpoint import Checkpoint, Stored, library, reading
from tilewright.models.config import Attention, Config, Rotary
from tilewright.models.formats import FORMATS
from tilewright.models.storage import FLOATS, Storage

_MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3")},
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
}
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
}
_TENSORS = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def read(name: str) -> Checkpoint:
    """`name` is a path, or `owner/repository/file.gguf` on the hub."""
    path, parts = Path(name), name.split("/", 2)
    if not path.exists() and len(parts) == 3 and not path.parent.exists():
        with reading(name, "give a file, or `owner/repository/file.gguf` on Hugging Face"):
            path = Path(library("huggingface_hub").hf_hub_download("/".join(parts[:2]), parts[2]))
    if not path.exists():
        raise ArgumentError(f"there is no file {path}", help="check the path")
    with reading(path):
        reader = library("gguf").GGUFReader(path)

        def field(key: str) -> Any:
            return reader.fields[key].contents() if key in reader.fields else None

        families.require("split.count", field("split.count") or 1, (1,))
        architecture, found = field("general.architecture"), {x.name: x for x in reader.tensors}
        families.require("general.architecture", architecture, _MODEL_TYPES)
        config = _config(architecture, lambda key: field(f"{architecture}.{key}"), found)
        tensors = dict(x for each in found.values() for x in _tensors(each, architecture, config))
        stops = {field(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom")} - {None}

    def tokenizer() -> Any:
        with reading(f"the tokenizer in {path}"):
            return _tokenizer(architecture, field)

    return Checkpoint(path, config, tensors, frozenset(stops), tokenizer)


def _tokenizer(architecture: str, field: Any) -> Any:
    """`transformers` builds it. Its own reader of these fields would need PyTorch."""
    theirs = library("transformers.integrations.gguf")
    words, options = (
        _renamed(field, theirs.GGUF_TOKENIZER_MAPPING[group], "tokenizer.")
        for group in ("tokenizer", "tokenizer_config")
    )
    options.setdefault("add_bos_token", words["tokenizer_type"] == "llama")
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
        options[name] = words["tokens"][words[f"{name}_id"]] if f"{name}_id" in words else None
    built, more = theirs.convert_gguf_tokenizer(architecture, words)
    return library("transformers").PreTrainedTokenizerFast(tokenizer_object=built, **options | more)


def _renamed(field: Any, names: dict[str, str], prefix: str = "") -> dict[str, Any]:
    return {new: x for old, new in names.items() if (x := field(prefix + old)) is not None}


def _config(architecture: str, field: Any, tensors: dict[str, Any]) -> Config:
    given, scaling = _renamed(field, _SETTINGS), _renamed(field, _SCALING, "rope.scaling.")
    heads = given["num_attention_heads"]
    given.setdefault("num_key_value_heads", heads)
    size = given.setdefault("head_dim", given["hidden_size"] // heads)
    families.require("rope.dimension_count", field("rope.dimension_count") or size, (size,))
    if scaling.get("rope_type", "none") != "none":
        given["rope_scaling"] = scaling
    if architecture == "qwen3moe":
        given["norm_topk_prob"] = True
    else:
        families.require("expert_count", given.get("num_experts", 0), (0,))
    if architecture == "gemma3":  # files leave the scale out, and llama.cpp tells it by the depth
        is_deepest = given["num_hidden_layers"] == 62
        given["query_pre_attn_scalar"] = given["hidden_size"] // heads if is_deepest else size
    published = library("transformers").AutoConfig.for_model(
        _MODEL_TYPES[architecture],
        vocab_size=int(tensors["token_embd.weight"].shape[1]),
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **given,
    )
    config = replace(families.convert(published), norm_offset=0.0)
    if (slowing := tensors.get("rope_freqs.weight")) is None:
        return config

    def slowed(mixer: Any) -> Any:
        speeds = np.divide(mixer.rotary.speeds, slowing.data).tolist()
        return replace(mixer, rotary=Rotary(tuple(speeds), mixer.rotary.gain))

    return replace(config, layers=tuple(replace(x, mixer=slowed(x.mixer)) for x in config.layers))


def _tensors(tensor: Any, architecture: str, config: Config) -> Iterator[tuple[str, Stored]]:
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", tensor.name)
    second_norm = "pre_feedforward" if config.has_output_norms else "post_attention"
    names = _TENSORS | {"ffn_norm": f"{second_norm}_layernorm"}
    if tensor.name == "rope_freqs.weight":
        return
    families.require("tensor", found[2] if found else tensor.name, names)
    assert found
    name = f"layers.{found[1]}." * bool(found[1]) + f"{names[found[2]]}.{found[3]}"
    kind, data = tensor.tensor_type.name, np.asarray(tensor.data)
    families.require(f"type of {tensor.name}", kind, ("F32", *FORMATS))
    storage = Storage(kind.lower() if kind.lower() in FLOATS else kind)
    data = data.view(DType.from_name(storage.dtype).numpy)
    shape = tuple(map(int, tensor.shape[::-1]))
    if "{}" in name:
        for expert, own in enumerate(data):
            yield name.format(expert), Stored(shape[1:], storage, own)
    elif architecture == "llama" and found[2] in ("attn_q", "attn_k"):
        mixer = config.layers[0].mixer
        assert isinstance(mixer, Attention)
        arrange = functools.partial(_in_halves, head_size=mixer.head_size)
        yield name, Stored(shape, storage, data, arrange=arrange)
    else:
        yield name, Stored(shape, storage, data)


def _in_halves(rows: Array, head_size: int) -> Array:
    """The file has the two rows of each rotary pair next to each other."""
    return (
        rows.reshape(len(rows) // head_size, head_size // 2, 2, -1)
        .swapaxes(1, 2)
        .reshape(rows.shape)
    )
