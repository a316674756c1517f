"""Runs PyTorch's own op samples through the back end, and compares them with eager.

Each sample runs in eager, forward and backward, while the ATen calls that have a rule are recorded.
Those calls are then traced and compiled, many to a program.
"""

import collections
import contextlib
import itertools
import random
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tilewright.torch.graphs import with_segments
from tilewright.torch.partition import partition
from tilewright.torch.rules import RULES

aten = torch.ops.aten
CLAIMED = {
    op
    for op in RULES
    if op.namespace == "aten" and ("attention" not in op.name() or "for_cpu" in op.name())
} - {aten._grouped_mm.default}
"""On the CPU, the samples of attention reach only the CPU's kernel. Grouped products have none."""
_NAMES = {op.overloadpacket.__name__.strip("_") for op in CLAIMED}
_CALLERS = {
    *("adaptive_avg_pool2d", "conv1d", "conv2d", "layer_norm", "max_pool2d", "pad", "to", "rmod"),
    *("getitem", "tensor_split", "rpow", "matmul", "bool", "int", "char", "half", "bfloat16"),
    *("interpolate", "linear", "scaled_dot_product_attention"),
}
"""Samples of other names that reach claimed ops."""
_TWINS = {
    aten.index: [aten._unsafe_index],
    aten.index_put: [aten._unsafe_index_put],
    aten.bitwise_left_shift: [aten.__lshift__],
    aten.bitwise_right_shift: [aten.__rshift__],
    aten.clone: [aten.alias, aten.lift_fresh_copy],
    aten.maximum: [aten.copy, aten.fill],
}
"""Ops that no sample reaches borrow the arguments of another."""
_TENSORS = ("Tensor", "Optional[Tensor]")
_UNINITIALIZED = {"empty", "empty_like"}
_TOLERANCES = {
    torch.float32: (2e-5, 2e-5),
    torch.float16: (4e-3, 2e-3),
    torch.bfloat16: (3e-2, 2e-2),
}


class Call(NamedTuple):
    op: object
    args: tuple
    kwargs: dict

    def __repr__(self):
        def outline(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}/{x.stride()}"

        return f"{self.op}{tree_map_only(torch.Tensor, outline, (self.args, self.kwargs))}"

    def run(self):
        return self.op(*self.args, **self.kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        copy = _copy_with_storage if op is aten.as_strided.default else _copy
        kept = tree_map_only(torch.Tensor, copy, (args, kwargs or {})) if op in CLAIMED else None
        result = op(*args, **(kwargs or {}))
        if kept:
            call = Call(op, *kept)
            self.calls.setdefault(repr(call), call)
        return result


def _copy(x):
    return x.detach().clone()


def _copy_with_storage(x):
    """`as_strided` may read what lies around its operand."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name.split(".")[-1].strip("_") in _NAMES | _CALLERS]


# PyTorch walks the stack for a `unittest` case, which takes far longer than the samples.
@mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None)
@mock.patch("torch.testing._internal.opinfo.core.extract_test_fn", lambda: None)
def record(info, dtype, most=None, seed=0):
    """The distinct calls of claimed ops that the samples of one op make."""
    calls = {}
    if dtype not in info.supported_dtypes("cpu"):
        return []
    is_differentiable = dtype is torch.float32 and info.supports_autograd
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        made = info.sample_inputs("cpu", dtype, requires_grad=is_differentiable)
        samples = [*itertools.islice(made, most and 6 * most)]
        for sample in random.Random(seed).sample(samples, min(most or len(samples), len(samples))):
            with _Recorder(calls):
                result = info.op(sample.input, *sample.args, **sample.kwargs)
            if is_differentiable and "attention" in info.name:
                grad = torch.randn_like(result)
                with _Recorder(calls):
                    result.backward(grad)
    variants = (variant for call in calls.values() for variant in _variants(call))
    return [*({repr(variant): variant for variant in variants} | calls).values()]


def _variants(call):
    """The same arguments for the op's twins, and for its overloads that take numbers."""

    def as_numbers(args):
        return tree_map_only(
            torch.Tensor, lambda x: x.flatten()[0].item() if x.numel() else 1, args
        )

    packet, args = call.op.overloadpacket, call.args
    for op in sorted(CLAIMED - {call.op}, key=str):
        own = op.overloadpacket is packet
        forms = [] if own or op.overloadpacket not in _TWINS.get(packet, ()) else [args]
        if (own or forms) and torch.Tag.pointwise in call.op.tags:
            forms += [(*args[:1], *as_numbers(args[1:])), (*as_numbers(args[:1]), *args[1:])]
        for form in forms:
            kinds = zip(op._schema.arguments, form, strict=False)
            if all(x is None or torch.is_tensor(x) == (str(a.type) in _TENSORS) for a, x in kinds):
                with contextlib.suppress(RuntimeError):
                    Call(op, form, call.kwargs).run()
                    yield Call(op, form, call.kwargs)


def check(calls):
    """The failures, and by op how many calls ran in our kernels and how many in PyTorch."""
    leaves, structure = tree_flatten([(call.args, call.kwargs) for call in calls])
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def run_all(*tensors):
        given = dict(zip(places, tensors, strict=True))
        arguments = tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
        results = (
            call.op(*args, **kwargs) for call, (args, kwargs) in zip(calls, arguments, strict=True)
        )
        # A copy makes our kernel read a view or a constant, which PyTorch would otherwise make.
        return [tree_map_only(torch.Tensor, torch.clone, result) for result in results]

    tensors = [leaves[at] for at in places]
    with warnings.catch_warnings(action="ignore"):
        module = make_fx(run_all, tracing_mode="fake")(*tensors)
        expected = run_all(*tensors)
    parts = partition(module.graph)
    results = module.graph.process_outputs(with_segments(module, parts, set(), {})(*tensors))
    failures = [
        f"{call}: {problem}"
        for call, got, wanted in zip(calls, results, expected, strict=True)
        if (problem := _difference(call, got, wanted))
    ]
    left = collections.Counter((node.target, reason) for node, reason in parts.left.items())
    taken = collections.Counter(node.target for node in (*parts.segments, *parts.floating))
    return failures, taken, left


def _difference(call, got, wanted):
    got, wanted = tree_leaves(got), tree_leaves(wanted)
    name = call.op.overloadpacket.__name__
    if name in _UNINITIALIZED:
        got, wanted = ([torch.zeros_like(x) for x in each] for each in (got, wanted))
    if name == "topk" and call.args[0].ndim:  # the order of equal values is open
        dim = call.args[2] if len(call.args) > 2 else -1
        got, wanted = (
            [values.sort(dim)[0], call.args[0].gather(dim, places).sort(dim)[0]]
            for values, places in (got, wanted)
        )
    try:
        for ours, theirs in zip(got, wanted, strict=True):
            rtol, atol = _TOLERANCES.get(theirs.dtype, (0, 0))
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None
