"""Writes a `transformers` model as llama.cpp's converter would."""

import gguf
import numpy as np

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def write_gguf(model, path, kind_of, quantize=gguf.quantize, add_tokenizer=None):
    """`kind_of` gives a matrix's format by its name in the file. The model's own weights become
    those that the file holds."""
    c = model.config
    architecture = _ARCHITECTURES.get(c.model_type, c.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, c)
    (add_tokenizer or _no_tokenizer)(writer)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, c.num_hidden_layers)
    for name, array in _arrays(model):
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = gguf.GGMLQuantizationType[kind_of(own) if array.ndim > 1 else "F32"]
        raw = quantize(array, kind)
        array[...] = gguf.dequantize(raw, kind)
        if architecture == "gemma3" and "norm" in name:
            raw = raw + 1
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = raw.reshape(len(raw) // c.head_dim, 2, c.head_dim // 2, -1)
            raw = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(raw.shape)
        writer.add_tensor(own, raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _arrays(model):
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(array, 2, 1), strict=True):
                yield f"{name.replace('gate_up', part)}.weight", half
        else:
            yield name + ".weight" * name.endswith("_proj"), array


def _no_tokenizer(writer):
    writer.add_tokenizer_model("none")


def _describe(writer, c):
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    rope = c.rope_parameters.get("full_attention", c.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    for key, add in (
        ("sliding_window", writer.add_sliding_window),
        ("final_logit_softcapping", writer.add_final_logit_softcapping),
        ("num_experts", writer.add_expert_count),
        ("num_experts_per_tok", writer.add_expert_used_count),
        ("moe_intermediate_size", writer.add_expert_feed_forward_length),
    ):
        if value := getattr(c, key, None):
            add(value)
