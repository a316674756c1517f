"""Checkpoints as Hugging Face publishes them: a config, safetensors and a tokenizer."""

from __future__ import annotations

import contextlib
import importlib
import json
import mmap
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import ArgumentError, TilewrightError, ToolchainError
from tilewright.lazy import Array, np
from tilewright.models import families
from tilewright.models.config import Config
from tilewright.models.storage import FLOATS, Storage

_TEXT_MODEL = re.compile(r"^(model\.|language_model\.)*")
_DTYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "fp8e4m3"}
_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


class Stored(NamedTuple):
    shape: tuple[int, ...]
    storage: Storage
    mapped: Array
    scales: Callable[[], Array] | None = None
    """Of fp8, for each row."""
    arrange: Callable[[Array], Array] | None = None

    def read(self) -> Array:
        return self.arrange(self.mapped) if self.arrange else self.mapped

    def evict(self) -> None:
        """Takes what has been read of its file out of the process's resident memory."""
        owner = self.mapped
        while not isinstance(owner, mmap.mmap):
            owner = owner.base
        owner.madvise(mmap.MADV_DONTNEED)


class Checkpoint(NamedTuple):
    path: Path
    config: Config
    tensors: Mapping[str, Stored]
    """By their names in `transformers`' model for text, with each expert apart."""
    stops: frozenset[int]
    tokenizer: Callable[[], Any]


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ToolchainError(
            f"reading a model needs `{name}`, which is not installed",
            help='run `pip install "tilewright[models]"`',
        ) from None


@contextlib.contextmanager
def reading(
    what: object, remedy: str = "if it is damaged or cut short, get it again"
) -> Iterator[None]:
    try:
        yield
    except (TilewrightError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ArgumentError(f"cannot read {what}", notes=[cause[:400]], help=remedy) from None


def find(name: str, patterns: list[str]) -> Path:
    """The folder `name`, or else those files of the model of that name on the hub."""
    if Path(name).is_dir():
        return Path(name)
    hub = library("huggingface_hub")
    with reading(name, "give a folder, a .gguf file, or a model's name on Hugging Face"):
        return Path(hub.snapshot_download(name, allow_patterns=patterns))


def _published(name: str) -> tuple[Any, Config]:
    path = find(name, ["config.json"]) / "config.json"
    with reading(path, "it must be a config that `transformers` accepts"):
        path.stat()
        published = library("transformers").AutoConfig.from_pretrained(
            path.parent, trust_remote_code=False
        )
        return published, families.convert(published)


def read_config(name: str) -> Config:
    return _published(name)[1]


def read(name: str) -> Checkpoint:
    transformers, (published, config) = library("transformers"), _published(name)
    quantization = getattr(published, "quantization_config", None) or {}
    methods = (None, "fp8", "fbgemm_fp8", "compressed-tensors")
    families.require("quant_method", quantization.get("quant_method"), methods)
    families.require("format", quantization.get("format"), (None, "float-quantized"))
    folder = find(name, _FILES)
    with reading(path := folder / "generation_config.json"):
        settings = transformers.GenerationConfig
        own = settings.from_pretrained(folder) if path.exists() else None
        stops = (own or settings.from_model_config(published)).eos_token_id

    def tokenizer() -> Any:
        with reading(f"the tokenizer in {folder}"):
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    arrays = dict(_arrays(folder))
    block = quantization.get("weight_block_size")
    tensors = {name: _stored(name, arrays, block) for name in arrays if "weight_scale" not in name}
    stops = frozenset([stops] if isinstance(stops, int) else stops or ())
    return Checkpoint(folder, config, tensors, stops, tokenizer)


def _arrays(folder: Path) -> Iterator[tuple[str, Array]]:
    from tilewright.runtime.mapped import mapped_floats

    files, index = ["model.safetensors"], folder / "model.safetensors.index.json"
    if index.exists() and not (folder / files[0]).exists():
        with reading(index):
            files = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
    for file in files:
        with reading(folder / file):
            arrays = mapped_floats(folder / file)
        for name, array in arrays.items():
            yield from _apart(_TEXT_MODEL.sub("", name), array)


def _apart(name: str, array: Array) -> Iterator[tuple[str, Array]]:
    """Some checkpoints stack the experts, and join their first two matrices."""
    if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv)?", name)):
        yield name, array
        return
    prefix, parts, suffix = found[1], found[2].split("_"), found[3] or ""
    for expert, joined in enumerate(array):
        for part, own in zip(parts, np.array_split(joined, len(parts)), strict=True):
            yield f"{prefix}.{expert}.{part}_proj.weight{suffix}", own


def _stored(name: str, arrays: Mapping[str, Array], block: list[int] | None) -> Stored:
    array = arrays[name]
    dtype = _DTYPES.get(array.dtype.name, array.dtype.name)
    if dtype in FLOATS:
        return Stored(array.shape, Storage(dtype), array)
    families.require(f"dtype of {name}", dtype, (*FLOATS, "fp8e4m3"))
    with reading(f"the scales of {name}"):
        key = f"{name}_scale_inv" if f"{name}_scale_inv" in arrays else f"{name}_scale"
        rows, columns = array.shape
        scales = arrays[key] if arrays[key].ndim == 2 else arrays[key].reshape(-1, 1)
        tall, wide = block or (rows // len(scales), columns // scales.shape[1])
        if scales.shape != (-(-rows // tall), -(-columns // wide)):
            raise ValueError(f"{scales.shape} scales do not fit a matrix of {array.shape}")
    storage = Storage("fp8", wide if wide < columns else 0)
    return Stored(
        array.shape, storage, array, lambda: scales.astype(np.float32).repeat(tall, 0)[:rows]
    )
