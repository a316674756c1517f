"""Arrays in files: .npy, .npz and safetensors both ways, and PyTorch's .pt to read."""

from __future__ import annotations

import contextlib
import functools
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilewright.cli.common import UsageError, open_output
from tilewright.errors import ArgumentError, TilewrightError
from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime import conversion
from tilewright.runtime.mapped import mapped_floats

Entries: TypeAlias = "dict[str | int, Callable[[], Array]]"
"""A reader for each array of a file: by name, or by position if it has none."""

WRITABLE = (".npy", ".npz", ".safetensors")
_FORMATS = "save it with `numpy.save`, `numpy.savez`, `safetensors` or `torch.save`"
_OLD_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"
"""How PyTorch's format from before 1.6 starts: a pickle of its magic number."""


def entries(path: Path) -> Entries:
    """The arrays in a file, whose format is told from its first bytes, or in a folder's files."""
    with _reading(path):
        if path.is_dir():
            return _folder(path)
        if path.is_fifo():
            raise ArgumentError(
                f"{path} is a pipe, and arrays are read from files", help="save it to a file first"
            )
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"\x93NUMPY"):
            return {0: _reader(path, lambda: np.load(path))}
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            is_torch = any(name.endswith("/data.pkl") for name in names)
            return _torch(path) if is_torch else _npz(path, names)
        if start.startswith(_OLD_TORCH):
            return _torch(path)
        if start[8:9] == b"{":
            return _safetensors(path)
    if start.startswith(b"version https://git-lfs"):
        raise ArgumentError(f"{path} is a Git LFS pointer, not the data", help="run `git lfs pull`")
    problem = "is not a .npy, .npz, safetensors or .pt file" if start else "is empty"
    raise ArgumentError(f"{path} {problem}", help=_FORMATS)


def files_in(path: Path) -> list[Path]:
    """The files that `entries` reads for this path."""
    if not path.is_dir():
        return [path]
    return sorted(
        file for file in path.iterdir() if file.suffix in WRITABLE and file.name[0] != "."
    )


def holds_real_numbers(array: Array) -> bool:
    return array.dtype.kind in "biuf" or any(array.dtype == dtype.numpy for dtype in DType)


def check_format(path: Path, count: int) -> None:
    if path.suffix.lower() not in WRITABLE:
        raise UsageError(
            f"cannot tell which format to write from the name {path}",
            help=f"end it in one of {', '.join(WRITABLE)}",
        )
    if path.suffix.lower() == ".npy" and count != 1:
        raise ArgumentError(
            f"the program has {count} results, and {path} can hold one",
            help="write a .npz or a .safetensors file",
        )


def write(path: Path, named: Mapping[str, Array], *, protect: Iterable[Path]) -> None:
    with open_output(path, protect=protect) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, *map(_untyped, named.values()))
        elif path.suffix.lower() == ".npz":
            untyped: dict[str, Any] = {name: _untyped(array) for name, array in named.items()}
            np.savez(file, **untyped)
        elif any(array.dtype == DType.f4e2m1.numpy for array in named.values()):
            raise ArgumentError(
                f"{path} cannot hold f4e2m1 with one element to a byte", help="write a .npz file"
            )
        else:
            import safetensors.numpy

            file.write(safetensors.numpy.save(dict(named)))


def _untyped(array: Array) -> Array:
    """NumPy's formats have no names for the floats of one byte, so they go as bytes of no type."""
    return array.view("V1") if array.itemsize == 1 and array.dtype.kind not in "biu" else array


def typed(array: Array, dtype: DType) -> Array:
    """Bytes of no type as `dtype`, if that is a float of one byte. Other arrays stay."""
    fits = array.dtype == np.dtype("V1") and dtype.is_float and dtype.itemsize == 1
    return array.view(dtype.numpy) if fits else array


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except TilewrightError:
        raise
    except MemoryError as error:
        raise ArgumentError(
            f"cannot read {path}: it is damaged, or holds more than fits in memory",
            notes=str(error).splitlines()[:1],
            help="save it again, or use smaller arrays",
        ) from None
    except OSError as error:
        raise ArgumentError(
            f"cannot read {path}: {error.strerror or error}", help="check the path"
        ) from None
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise ArgumentError(
            f"cannot read {path}: it is damaged, or holds something other than arrays of numbers",
            notes=str(error).splitlines()[:1],
            help=_FORMATS,
        ) from None


def _reader(path: Path, load: Callable[[], Array]) -> Callable[[], Array]:
    def read() -> Array:
        with _reading(path):
            array = load()
        # NumPy's formats have no name for bf16, and record it as two bytes of no type.
        return array.view(DType.bf16.numpy) if array.dtype == np.dtype("V2") else array

    return read


def _npz(path: Path, members: Iterable[str]) -> Entries:
    def load(name: str) -> Array:
        with zipfile.ZipFile(path) as archive, archive.open(name + ".npy") as file:
            return np.lib.format.read_array(file)

    names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    numbered = {f"arr_{at}": at for at in range(len(names))}
    return {
        numbered.get(name, name): _reader(path, functools.partial(load, name)) for name in names
    }


def _safetensors(path: Path) -> Entries:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    from safetensors import safe_open

    def load(name: str) -> Array:
        with safe_open(path, framework="np") as file:
            if not file.get_slice(name).get_dtype().startswith("F8_"):
                return file.get_tensor(name)
        return mapped_floats(path)[name].copy()

    with safe_open(path, framework="np") as file:
        names = file.keys()
    return {name: _reader(path, functools.partial(load, name)) for name in names}


def _torch(path: Path) -> Entries:
    try:
        import torch
        from torch.torch_version import TorchVersion
    except ImportError:
        raise ArgumentError(
            f"{path} was saved by PyTorch, which is not installed",
            help="install `torch`, or save the tensors as safetensors",
        ) from None

    if TorchVersion(torch.__version__) < (2, 10):
        raise ArgumentError(
            f"refusing to read {path}: PyTorch {torch.__version__} would let such a file run code",
            notes=["before 2.10, `torch.load` has known holes even with `weights_only`"],
            help="upgrade to `torch>=2.10`, or use safetensors or .npz files",
        )

    def view(value: Any, key: object) -> Array:
        return conversion.view_of(value, f"entry `{key}` of {path}")[0]

    content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, Mapping):
        content = dict(enumerate(content if isinstance(content, list | tuple) else [content]))
    return {key: functools.partial(view, value, key) for key, value in _flattened(content)}


def _flattened(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str | int, Any]]:
    """A training checkpoint nests its weights, as in `state_dict.w`."""
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}" if prefix else key, value


def _folder(path: Path) -> Entries:
    """A checkpoint: its shards together, and each .npy file under its own name."""
    found: Entries = {}
    for file in files_in(path):
        for key, read in entries(file).items():
            name = key if isinstance(key, str) else file.stem
            if name in found:
                raise ArgumentError(
                    f"{path} holds more than one array named `{name}`",
                    help="name the file that you mean",
                )
            found[name] = read
    return found
