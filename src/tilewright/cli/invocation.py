"""The program and the arrays that a command line names."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright import frontend
from tilewright.cli import tensor_files
from tilewright.cli.common import UsageError, load
from tilewright.driver.compile import interpret
from tilewright.driver.stages import measured_dims
from tilewright.errors import ArgumentError, choose_from
from tilewright.frontend.imported import constants_of
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime import memory, signature
from tilewright.runtime.signature import Parameter


class Invocation:
    """The program, and the arrays that the command line names, by parameter. `combinations` are the
    sizes to take in turn, `entry` is the function at the first, and `files` are all that were read.

    Inputs, and weights likewise, are drawn at random where that is asked for; with
    `random_by_default`, also where no file gives any of them.
    """

    def __init__(self, args: argparse.Namespace, *, random_by_default: bool = True) -> None:
        self.program, self.combinations, self.files = load(args)
        self.entry = frontend.trace(self.program, self.combinations[0])
        self.arrays = constants_of(self.program, self.entry)
        self._cast = args.cast
        self._parameters = {p.name: p for p in signature.parameters(self.entry)}
        for name in self.arrays:
            del self._parameters[name]
        self._seen: list[str] = []
        self._origins: dict[str, Path] = {}
        groups = {False: args.inputs, True: args.weights}
        unnamed = {is_const: self._read(specs) for is_const, specs in groups.items()}
        for is_const in (True, False):
            self._in_order(unnamed[is_const], is_const)
        for is_const, specs in groups.items():
            group = [p for p in self._parameters.values() if p.is_const == is_const]
            missing = [p for p in group if p.name not in self.arrays]
            is_untouched = not specs and len(missing) == len(group)
            if missing and "random" not in specs and not (random_by_default and is_untouched):
                raise self._missing(missing[0])

    def trace(self, dims: Mapping[str, int]) -> tuple[Function, dict[str, int]]:
        """The function with every dimension fixed, by `dims` or by the arrays, and their sizes."""
        function = frontend.trace(self.program, dims) if dims else self.entry
        given = signature.named(function, self._origins, "to pass")
        try:
            found = signature.dims_from((p, self.arrays[p.name]) for p in given)
        except ArgumentError as error:
            said = " ".join([error.message, *error.notes])
            blamed = [p.name for p in given if p.label in said]
            error.notes += [f"`{name}` is read from {self._origins[name]}" for name in blamed]
            raise
        is_complete = all(p.name in self._origins for p in function.params if not p.is_const)
        if is_complete and measured_dims(function):
            inputs = {p.name: self.arrays[p.name] for p in given}
            by_name = interpret(self.program, dims).sizes(inputs)
            found = {var: by_name[var.name] for var in function.dims}
        for var in function.dims:
            if var not in found:
                raise ArgumentError(
                    f"the dimension `{var}` has no size",
                    span=function.span,
                    help=f"give it one from {var.lo} to {var.hi} with --dim {var}=SIZE",
                )
        sizes = {**dims, **{var.name: size for var, size in found.items()}}
        function = frontend.trace(self.program, sizes) if found else function
        self.arrays |= constants_of(self.program, function)
        return function, sizes

    def _read(self, specs: Sequence[str]) -> list[tuple[Callable[[], Array], Path]]:
        """Takes the arrays that have a parameter's name, and gives those that have no name."""
        unnamed = []
        for item in (item for spec in specs if spec != "random" for item in split_paths(spec)):
            name, equals, location = item.partition("=")
            if not equals or (name not in self._parameters and os.path.exists(item)):
                name, location = "", item
            path, key = _path_and_key(location)
            found = tensor_files.entries(path)
            self.files += tensor_files.files_in(path)
            if name:
                (parameter,) = signature.named(self.entry, [name], f"to read from {path}")
                self._take(parameter, _one(found, key, name, path), path)
                continue
            if key is not None:
                found = {0: _one(found, key, key, path)}
            names = [key for key in found if isinstance(key, str)]
            self._seen += names
            if not any(isinstance(key, int) or key in self._parameters for key in found):
                raise ArgumentError(
                    f"no array in {path} is named after a parameter of `{self.entry.name}`",
                    notes=[f"the file has: {_some(names)}"],
                    help=f"the parameters are {_some([*self._parameters])}; "
                    f"pick an array for one with NAME={path}:KEY",
                )
            for name in filter(self._parameters.__contains__, names):
                self._take(self._parameters[name], found[name], path)
            unnamed += [(found[at], path) for at in sorted(k for k in found if isinstance(k, int))]
        return unnamed

    def _in_order(self, unnamed: Sequence[tuple[Callable[[], Array], Path]], const: bool) -> None:
        free = [p for p in self._parameters.values() if p.name not in self.arrays]
        if const or len(unnamed) != len(free):
            free = [p for p in free if p.is_const == const]
        if len(unnamed) > len(free):
            raise ArgumentError(
                f"there is no parameter left for the array in {unnamed[len(free)][1]}",
                span=self.entry.span,
                help=f"write NAME=PATH; the parameters are {_some([*self._parameters])}",
            )
        for parameter, (read, path) in zip(free, unnamed, strict=False):
            self._take(parameter, read, path)

    def _take(self, parameter: Parameter, read: Callable[[], Array], path: Path) -> None:
        if parameter.name not in self._parameters:
            raise ArgumentError(
                f"`{parameter.name}` is a constant of `{self.entry.name}`",
                help=f"leave out {path}: the model's own weights are bound already",
            )
        if parameter.name in self.arrays:
            raise UsageError(
                f"{parameter.label} is given twice, the second time by {path}",
                help="give each parameter once",
            )
        dtype = parameter.type.dtype
        array = tensor_files.typed(read(), dtype)
        label = f"{parameter.label}, from {path},"
        if self._cast and tensor_files.holds_real_numbers(array):
            if math.prod(filter(None, array.shape)) * dtype.itemsize > sys.maxsize:
                raise ArgumentError(
                    f"{label} has the shape {array.shape}, which is too large for {dtype}",
                    span=parameter.span,
                    help="check the file, which may be damaged",
                )
            with np.errstate(all="ignore"):
                before, array = array, array.astype(dtype.numpy)
                kept = (
                    np.isfinite(array) == np.isfinite(before) if dtype.is_float else array == before
                )
            if not np.all(kept):
                raise ArgumentError(
                    f"{label} has values that {dtype} cannot hold",
                    span=parameter.span,
                    help=f"save it as {dtype.numpy_name}",
                )
        try:
            signature.check_dtype(array, dtype, label, parameter.span)
        except ArgumentError as error:
            error.help = f"save it as {dtype.numpy_name}, or pass --cast to convert it"
            raise
        self.arrays[parameter.name] = memory.dense_copy(array)
        self._origins[parameter.name] = path

    def _missing(self, parameter: Parameter) -> ArgumentError:
        option = "--weights" if parameter.is_const else "--inputs"
        return ArgumentError(
            f"no array was given for {parameter.label}",
            span=parameter.span,
            notes=[f"the files have: {_some(self._seen)}"] if self._seen else [],
            help=f"pass {option} {parameter.name}=PATH, or {option} random",
        )


def split_paths(spec: str) -> list[str]:
    """The items of `files:A,B`, `ckpt:DIR`, `A,B` or `A`. A file's name may hold a comma."""
    if not os.path.exists(spec):
        spec = spec.removeprefix("files:").removeprefix("ckpt:")
    whole = (spec, spec.partition("=")[2])
    is_one = any(text and os.path.exists(_path_and_key(text)[0]) for text in whole)
    return [spec] if is_one else spec.split(",")


def _path_and_key(location: str) -> tuple[Path, str | None]:
    path, colon, key = location.rpartition(":")
    if colon and not os.path.exists(location) and os.path.exists(os.path.expanduser(path)):
        return Path(os.path.expanduser(path)), key
    if not location:
        raise UsageError("a path is empty", help="write PATH, NAME=PATH or NAME=PATH:KEY")
    return Path(os.path.expanduser(location)), None


def _one(
    found: tensor_files.Entries, key: str | None, name: str, path: Path
) -> Callable[[], Array]:
    if key is None and len(found) == 1:
        return next(iter(found.values()))
    by_name = {k if isinstance(k, str) else f"arr_{k}": read for k, read in found.items()}
    key = name if key is None else key
    if key not in by_name:
        raise ArgumentError(
            f"{path} has no array named `{key}`",
            help=f"write {name}={path}:KEY, and "
            + (
                choose_from(key, by_name)
                if len(by_name) <= 12
                else f"use one of {_some([*by_name])}"
            ),
        )
    return by_name[key]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return (", ".join(names[:12]) or "none") + more
