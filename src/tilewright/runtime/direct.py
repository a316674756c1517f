"""The Python side of `direct.c`, which makes a whole call without leaving C."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np


class Direct(NamedTuple):
    """The built-ins. Each gives None, and runs nothing, if what it is given does not fit."""

    on_arrays: Callable[[tuple[bytes, ...], tuple[Any, ...], Any], Any]
    """Takes plans, arguments and `out`, and gives the call's result."""
    at_addresses: Callable[..., bytes | None]
    """Takes a plan, and the address of each argument and of each result."""


_PYTHON_FUNCTIONS = (
    *("Py_IncRef", "Py_DecRef", "PyTuple_Size", "PyTuple_GetItem", "PyTuple_New"),
    *("PyTuple_SetItem", "PyBytes_AsString", "PyLong_AsVoidPtr", "PyObject_CallFunction"),
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals"),
)
_NUMPY_ABI = 2
_ABI_VERSION, _NEW_FROM_DESCR, _SET_BASE_OBJECT = 0, 94, 282
"""Places in NumPy's table of C functions."""
_BYTE = np.dtype(np.uint8)


class ArraySpec(NamedTuple):
    """An argument or a result. `alias` is the argument whose memory a result is left in."""

    shape: tuple[int, ...]
    dtype: Any
    is_written: bool
    alias: int = -1


class EntryPoint(NamedTuple):
    """A loaded C function that takes one array of words, the last of which are the dimensions."""

    address: int
    fail: Callable[[int], None]
    """Raises the error that the function left in the words at this address."""
    words: Sequence[int]
    open_words: Sequence[int] = ()
    """Where it takes each unbound argument, then each result."""

    def plan(
        self,
        dims: Sequence[int],
        arguments: Sequence[ArraySpec] = (),
        results: Sequence[ArraySpec] = (),
        returns_tuple: bool = False,
    ) -> bytes | None:
        """A `plan_t`, unless a size is too large for one. It borrows `fail` and the dtypes."""
        numbers = [self.address, id(self.fail), returns_tuple, len(arguments), len(results)]
        numbers += [len(self.words) + len(dims), *self.words, *dims]
        for word, spec in zip(self.open_words, (*arguments, *results), strict=True):
            shape, dtype, is_written, alias = spec
            size = math.prod(shape) * dtype.itemsize
            if size > sys.maxsize // 2:
                return None
            numbers += [word, is_written, alias, size, dtype.itemsize, id(dtype), len(shape)]
            numbers += shape
        return array("q", numbers).tobytes()


def source() -> str:
    return (files(__package__) / "direct.c").read_text("utf-8")


@functools.cache
def connect(library: ctypes.CDLL) -> Direct:
    """On a NumPy whose objects may be laid out otherwise, no arrays fit."""
    pointer, thing = ctypes.c_void_p, ctypes.py_object
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(pointer), thing, pointer)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = open_capsule(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    is_known = ctypes.PYFUNCTYPE(ctypes.c_uint)(table[_ABI_VERSION])() >> 24 == _NUMPY_ABI
    fields = [
        object.__basicsize__,
        *map(id, (None, tuple, np.ndarray, _BYTE)),
        *(ctypes.cast(ctypes.pythonapi[name], pointer).value for name in _PYTHON_FUNCTIONS),
        table[_NEW_FROM_DESCR],
        table[_SET_BASE_OBJECT],
        threading.main_thread().ident,
    ]
    (pointer * len(fields)).in_dll(library, "tw_python")[:] = fields
    new_function = ctypes.PYFUNCTYPE(thing, pointer, pointer, pointer)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    methods = (pointer.in_dll(library, name) for name in ("tw_direct", "tw_at_addresses"))
    on_arrays, at_addresses = (new_function(ctypes.addressof(x), None, None) for x in methods)
    return Direct(on_arrays if is_known else lambda *_: None, at_addresses)
