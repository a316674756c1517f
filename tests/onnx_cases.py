"""Runs the node tests of the `onnx` package."""

import warnings

import numpy as np
import onnx

import tilewright as tw


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def narrowed(value):
    """Tilewright takes a double as a float."""
    array = np.asarray(as_array(value))
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype == np.float64 else array


def compare(case, results, expected):
    """As the package's own runner does."""
    for result, right in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        rtol = max(case.rtol, 2**-6) if right.dtype.name == "bfloat16" else case.rtol
        if right.dtype.kind in "iub":
            np.testing.assert_array_equal(result, right)
        else:
            wide = (x.astype(np.float64) for x in (result, right))
            np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)


def run_case(case, folder, make=tw.interpret):
    onnx.save(case.model, path := folder / "case.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tw.TilewrightWarning)
        function = make(tw.load(path))
        for inputs, expected in case.data_sets:
            results = function(*map(narrowed, inputs))
            results = results if isinstance(results, tuple) else (results,)
            flat = (x for each in expected for x in (each if isinstance(each, list) else [each]))
            compare(case, results, [*map(narrowed, flat)])
