"""Checkpoints are read as `transformers` and `gguf` read them, or refused by name."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny_checkpoints
from gguf_writer import write_gguf
from numpy.testing import assert_allclose
from tiny_checkpoints import IDS, edit, reread, torch, write

import tilewright as tw
from tilewright import models

save_file = pytest.importorskip("safetensors.torch").save_file
pytestmark = pytest.mark.usefixtures("interpreted")


def assert_same(theirs, path, atol=3e-4, **options):
    got = models.load(path, **options).logits(IDS[:12])
    assert_allclose(got, tiny_checkpoints.logits(theirs, IDS[:12]), atol=atol)


def test_only_the_shards_of_the_index_are_read(tmp_path):
    theirs = write(tmp_path, "llama", shard="60KB")
    stray = {"model.norm.weight": torch.zeros(64)}
    save_file(stray, tmp_path / "model.ema.safetensors")
    assert len([*tmp_path.glob("model-*")]) > 2
    assert_same(theirs, tmp_path)


@pytest.mark.parametrize(
    ("family", "dropped", "changes"),
    [
        ("llama", (), {"tie_word_embeddings": True}),
        ("llama", (), {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("mistral", ("sliding_window",), {"max_position_embeddings": 8192}),
    ],
)
def test_a_config_means_what_it_does_to_transformers(tmp_path, family, dropped, changes):
    write(tmp_path, family)
    edit(tmp_path / "config.json", *dropped, **changes)
    assert_same(reread(tmp_path), tmp_path)
    assert models.read_config(tmp_path).layers[0].mixer.window == (4096 if dropped else None)


def test_the_stops_are_those_of_the_generation_config(tmp_path):
    write(tmp_path, "llama", eos_token_id=7)
    edit(tmp_path / "generation_config.json", eos_token_id=[8, "9"])
    assert models.load(tmp_path).stops == {8, 9}
    (tmp_path / "generation_config.json").unlink()
    assert models.load(tmp_path).stops == {7}


def _in_blocks(x, weights):
    """The largest magnitude of each 32 is 127 steps from 0, or else at the step -8."""
    blocks = x.reshape(-1, 32)
    peak = blocks.gather(1, blocks.abs().argmax(1, True))
    step, most = (peak.abs() / 127, 127) if weights == "i8" else (peak / -8, 7)
    step = step.half().float()
    return ((blocks / step).round().clamp(max=most) * step).reshape(x.shape)


@pytest.mark.parametrize("weights", ["bf16", "i8", "i4"])
def test_weights_are_rounded_as_they_are_loaded(tmp_path, weights):
    theirs = write(tmp_path, "qwen3_moe", num_hidden_layers=2)
    for name, x in theirs.named_parameters():
        if x.ndim > 1 and weights == "bf16":
            x.copy_(x.bfloat16())
        elif x.ndim > 1 and "embed" not in name and "gate.weight" not in name:
            x.copy_(_in_blocks(x, weights))
    assert_same(theirs, tmp_path, 0.05, weights=weights)


@pytest.mark.parametrize("weights", [None, "bf16", "f32"])
def test_a_tied_checkpoint_in_16_bits_in_small_pieces(tmp_path, monkeypatch, weights):
    monkeypatch.setattr("tilewright.models.weights._PIECE", 500)
    write(tmp_path, "qwen3").bfloat16().save_pretrained(tmp_path)
    assert_same(reread(tmp_path), tmp_path, 0.03, weights=weights)


def test_fp8_with_a_scale_for_each_block(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.models.weights._PIECE", 999)
    theirs, stored = write(tmp_path, "llama"), {}
    for name, x in theirs.named_parameters():
        stored[name] = x
        if name.endswith("proj.weight"):
            scales = 0.001 + torch.rand(-(-len(x) // 24), -(-x.shape[1] // 40)) / 99
            spread = scales.repeat_interleave(24, 0).repeat_interleave(40, 1)[
                : len(x), : x.shape[1]
            ]
            codes = (x / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            x.copy_(codes.float() * spread)
    save_file(stored, tmp_path / "model.safetensors")
    quantization = {"quant_method": "fp8", "weight_block_size": [24, 40]}
    edit(tmp_path / "config.json", quantization_config=quantization)
    assert_same(theirs, tmp_path, 0.03)
    assert_same(theirs, tmp_path, weights="f32")


def test_our_own_fp8_has_a_scale_for_each_row(tmp_path):
    theirs = write(tmp_path, "llama")
    for x in (x for name, x in theirs.named_parameters() if x.ndim > 1 and "embed" not in name):
        scales = x.abs().amax(1, True) / 448
        x.copy_((x / scales).to(torch.float8_e4m3fn).float() * scales)
    assert_same(theirs, tmp_path, 0.03, weights="fp8")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": None, "attention_bias": False, "mlp_bias": False}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
        ("gemma3_text", {"layer_types": None, "num_hidden_layers": 6, "query_pre_attn_scalar": 16}),
        ("gemma3_text", {"query_pre_attn_scalar": 16}),
        ("qwen3_5_text", {"linear_value_head_dim": 32}),
        ("qwen3_5_moe_text", {"linear_value_head_dim": 32, "linear_num_value_heads": 6}),
    ],
)
def test_a_gguf_file_of_mixed_formats(tmp_path, family, changes):
    theirs, path = write(tmp_path, family, **changes), tmp_path / "tiny.gguf"
    kinds = {"blk.1.attn_v.weight": "Q8_0", "blk.0.attn_output.weight": "BF16"}
    write_gguf(theirs, path, lambda name: kinds.get(name, "Q4_0"))
    assert_same(theirs, path, 0.05)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(tw.ArgumentError, match=r"cannot read .*tiny\.gguf"):
        models.load(path)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_a_gguf_file_of_super_blocks(tmp_path, kind):
    changes = {"intermediate_size": 256, "rope_parameters": None}
    theirs, path = write(tmp_path, "qwen3", **changes), tmp_path / "tiny.gguf"
    write_gguf(theirs, path, lambda name: kind if "ffn_down" in name else "F16", _random_blocks)
    assert_same(theirs, path, 0.05)
    assert_same(theirs, path, weights="f32")


def test_a_gguf_file_of_joined_tensors(tmp_path, monkeypatch):
    joins = {
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    held, add = {}, gguf.GGUFWriter.add_tensor

    def add_joined(writer, name, array, **options):
        stem = name.split(".")[-2]
        joined = next((whole for whole, parts in joins.items() if stem in parts), None)
        if not joined:
            return add(writer, name, array, **options)
        (own := held.setdefault(name.replace(stem, joined), {}))[stem] = array
        if len(own) == len(joins[joined]):
            array = np.concatenate([own[part] for part in joins[joined]], -2)
            add(writer, name.replace(stem, joined), array, **options)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_joined)
    theirs, path = write(tmp_path, "qwen3_5_moe_text"), tmp_path / "tiny.gguf"
    write_gguf(theirs, path, lambda _: "F32")
    assert_same(theirs, path)


def test_a_gguf_file_in_parts(tmp_path):
    theirs = write(tmp_path, "qwen3", rope_parameters=None)
    write_gguf(theirs, tmp_path / "tiny.gguf", lambda _: "F32", split_max_tensors=9)
    first, second, last = sorted(tmp_path.glob("tiny-*"))
    assert_same(theirs, second)
    last.write_bytes(last.read_bytes()[:-40])
    with pytest.raises(tw.ArgumentError, match=f"cannot read .*{last.name}"):
        models.load(first)
    second.rename(tmp_path / "tiny.gguf")
    with pytest.raises(tw.ArgumentError, match=f"there is no file .*{second.name}"):
        models.load(first)
    with pytest.raises(tw.ArgumentError, match="is part 2 of 3"):
        models.load(tmp_path / "tiny.gguf")


def test_a_gguf_file_has_its_tokenizer_and_its_stops(tmp_path):
    def add_tokenizer(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(["<end>", "<turn>", "a", "b", "ab", "<end_of_turn>"])
        writer.add_token_types([3, 3, 1, 1, 1, 3])
        writer.add_token_merges(["a b"])
        writer.add_eos_token_id(0)
        writer.add_eot_token_id(1)
        writer.add_chat_template("{{ messages[0].content }}<turn>{{ eos_token }}")

    path = tmp_path / "tiny.gguf"
    write_gguf(write(tmp_path, "qwen2"), path, lambda _: "F16", add_tokenizer=add_tokenizer)
    ours = models.load(path)
    given = ours.tokenizer.apply_chat_template([{"role": "user", "content": "bab"}])
    assert (given["input_ids"], ours.stops) == ([3, 4, 1, 0], {0, 1, 5})


def _random_blocks(array, kind):
    """`gguf` cannot encode these formats. Any bytes will do, with small scales."""
    if not kind.name.endswith("_K"):
        return gguf.quantize(array, kind)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    raw = np.random.default_rng(0).integers(0, 256, (len(array), size), np.uint8)
    raw.view(np.float16)[:, slice(0, 2) if kind.name == "Q4_K" else slice(-1, None)] = 1e-4
    return raw


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "`model_type` is 'gpt2'"),
        ({"hidden_act": "relu"}, "`hidden_act` is 'relu'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "awq"}}, "`quant_method` is 'awq'"),
        ({"num_hidden_layers": 4}, r"no floats named `layers\.2"),
        ({"intermediate_size": 32}, r"\(96, 64\) for `layers.0.mlp.gate_proj"),
        ({"num_hidden_layers": "3"}, r"config\.json"),
        ({"num_key_value_heads": 3}, r"config\.json"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, changes, message):
    write(tmp_path, "mistral")
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(tw.ArgumentError, match=message):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./a/b", "no folder ./a/b"),
        (Path("a/b"), "no folder .*/a/b"),
        ("only/config.json", "no folder only/config.json"),
        ("./a/b/c.gguf", "no file a/b/c.gguf"),
        (".", "no file config.json"),
        ("~/only", "no file .*/only/model.safetensors"),
    ],
)
def test_a_wrong_path_is_not_taken_for_a_name(scratch, monkeypatch, name, message):
    for function in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{function}", None)
    monkeypatch.setenv("HOME", str(scratch))
    tiny_checkpoints.transformers.LlamaConfig().save_pretrained("only")
    with pytest.raises(tw.ArgumentError, match=message):
        models.load(name)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    write(tmp_path, "llama")
    for path in (tmp_path / "model.safetensors", tmp_path / "config.json"):
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(tw.ArgumentError, match=f"cannot read .*{path.name}"):
            models.load(tmp_path)
