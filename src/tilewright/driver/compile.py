"""`compile` and `interpret`: from a program to something that can be called on arrays."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright import frontend, interp
from tilewright.driver.recipe import PackedRecipe, Recipe
from tilewright.errors import ArgumentError, TilewrightWarning, render
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime import arrays, signature
from tilewright.runtime.call import Runnable
from tilewright.runtime.memory import address, dense_copy, shape_only
from tilewright.runtime.nested import nested
from tilewright.sym.memo import clear_memos

if TYPE_CHECKING:
    from tilewright.backends.cpu.backend import Build
    from tilewright.backends.cuda.compiled import OnGpu, Simulated
    from tilewright.distributed.runtime.sharded import Sharded
    from tilewright.pipeline.workload import Workload
    from tilewright.target import Target

BUILDING = threading.RLock()
"""Symbolic integers are interned in one table, which two threads must not extend at once."""


class Bound(NamedTuple):
    """A function, and private copies of its weights by parameter position."""

    function: Function
    weights: dict[int, Array]
    kind: arrays.Kind
    dims: Mapping[str, int]


class Interpreted(Runnable):
    """A program that NumPy runs op by op. It defines the right answer."""

    def __init__(self, bound: Bound) -> None:
        function, weights, kind, _ = bound
        count = len(function.params)

        def run(buffers: list[Array], dims: tuple[int, ...]) -> None:
            rest = iter(buffers)
            arguments = [weights[at] if at in weights else next(rest) for at in range(count)]
            results = interp.run(function, arguments, dict(zip(function.dims, dims, strict=True)))
            for buffer, result in zip(rest, results, strict=True):
                buffer[...] = result

        super().__init__(function, run, weights, kind)


class Compiled(Runnable):
    """A program as native code. `source` is its C, and `kernels` has an entry per dispatch."""

    def __init__(
        self,
        bound: Bound,
        build: Build,
        donated: frozenset[int],
        threads: int | None,
        packed: Array | None = None,
    ) -> None:
        function, weights, kind, _ = bound
        self.source = build.source
        self.kernels = build.kernels
        fixed = {at: address(weights[at]) for at in sorted(weights)}

        def run(buffers: list[Array], dims: tuple[int, ...]) -> None:
            addresses = [*map(address, buffers)]
            for at in fixed:
                addresses.insert(at, fixed[at])
            executable.run(addresses, dims)

        kept = {at: shape_only(x) if at in build.code.unread else x for at, x in weights.items()}
        super().__init__(function, run, kept, kind, donated, build.aliases)
        executable = build.load(fixed, threads, packed)
        self._call_directly(executable)
        if not build.code.unread.isdisjoint(weights):
            lean = build.without_statements()
            self.recipe = PackedRecipe(lean, donated, threads, executable.packed)


def interpret(
    program: Any,
    dims: Mapping[str, int] | None = None,
    weights: Mapping[str, Any] | None = None,
) -> Interpreted:
    """The program's reference meaning, as a function of arrays. The options are `compile`'s."""
    bound = _bind(program, dims, weights)
    flat = Interpreted(bound)
    flat.recipe = Recipe.of(interpret, bound.function, (program, bound.dims))
    return nested(flat, bound.function)


def compile(
    program: Any,
    target: Any = None,
    dims: Mapping[str, int] | None = None,
    weights: Mapping[str, Any] | None = None,
    donate: Iterable[str] = (),
    threads: int | None = None,
    isa: str | None = None,
    simulate: bool = False,
    matmul_strategy: str | None = None,
    schedule: Any = None,
    devices: Any = None,
    overlap: bool | int = True,
) -> Compiled | OnGpu | Simulated | Sharded:
    """Compiles a @func or a @module to a function of arrays.

    `target` is "cpu", which is the default, "cuda" for the GPU that is present, a GPU's name or a
    target file. With `simulate`, a GPU's code runs on the CPU, and "cuda" is the default.

    `dims` fixes sizes; the rest are read from the arguments of each call. `weights` binds
    parameters by name to copies of these arrays, and the call leaves them out. `donate` names the
    parameters whose memory a call may overwrite. `threads` and `isa` default to what the host has.
    `matmul_strategy` forces "pack", "pad" or "mask" on each matmul that the program does not place.
    `schedule` is a schedule's text or file, or "default"; without it, a tuned one is looked up.

    `devices` runs the program's `gpu` level on the ranks of a ProcessGroup, of a DeviceMesh, or
    with True of the default group. `overlap` is then False, True, or a number of chunks.
    """
    if devices is not None and devices is not False:
        from tilewright.cli.local_ranks import require_torch

        require_torch()
        from tilewright.distributed.runtime.sharded import compile_sharded

        chip = _chip(target, threads, isa, simulate, not simulate)
        given = (dims, weights, donate, overlap, matmul_strategy, schedule)
        return compile_sharded(program, devices, chip, simulate, threads, isa, *given)
    options = (donate, threads, isa, simulate)
    workload, bound = prepare(program, target, dims, weights, *options, needs_gpu=not simulate)
    workload.strategy = matmul_strategy
    with BUILDING:
        build = workload.build(schedule)
    flat: Compiled | OnGpu | Simulated
    if workload.gpu is None:
        flat = Compiled(bound, build, workload.donated, threads)
    else:
        from tilewright.backends.cuda import compiled

        kind = compiled.Simulated if simulate else compiled.OnGpu
        code = compiled.GpuCode(build, workload.gpu)
        flat = kind(bound.function, bound.weights, bound.kind, code, workload.donated)
    flat.recipe = flat.recipe or Recipe.of(
        compile,
        bound.function,
        (program, bound.dims),
        target=workload.gpu,
        donate=[bound.function.params[at].name for at in workload.donated],
        threads=threads,
        isa=isa,
        simulate=simulate,
        matmul_strategy=matmul_strategy,
        schedule=schedule and (workload.trace(schedule) or schedule),
    )
    return nested(flat, bound.function)


def prepare(
    program: Any,
    target: Any,
    dims: Mapping[str, int] | None,
    weights: Mapping[str, Any] | None,
    donate: Iterable[str],
    threads: int | None,
    isa: str | None,
    simulate: bool,
    *,
    needs_gpu: bool,
) -> tuple[Workload, Bound]:
    """Checks the options of `compile`, and traces the program under them."""
    from tilewright.pipeline.workload import Workload

    chip = _chip(target, threads, isa, simulate, needs_gpu)
    if chip and isinstance(weights, Mapping):
        from tilewright.backends.cuda.runtime.transfer import to_host

        weights = {name: to_host(x, f"argument `{name}`") for name, x in weights.items()}
    bound = _bind(program, dims, weights, stacklevel=4)
    positions = (frozenset(bound.weights), _donated(bound, donate))
    return Workload(program, bound.dims, bound.function, *positions, chip, isa, threads), bound


def _chip(
    target: Any, threads: int | None, isa: str | None, simulate: bool, needs_gpu: bool
) -> Target | None:
    """The GPU that the options name, or None for this CPU."""
    if not is_cpu(target, simulate):
        if threads is not None or isa is not None:
            raise ArgumentError(
                "the threads and the instruction set are options of the target `cpu`",
                help="leave them out for a GPU",
            )
        from tilewright.backends.cuda import compiled

        return compiled.find_target(
            compiled.PRESENT if target is None else target, needs_gpu=needs_gpu
        )
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ArgumentError(
            f"`threads` must be a positive integer, not {threads!r}",
            help="leave it out to use every core",
        )
    return None


def is_cpu(target: Any, simulate: bool = False) -> bool:
    if target is None:
        return not simulate
    is_named = (target if isinstance(target, str) else getattr(target, "name", None)) == "cpu"
    if is_named and simulate:
        raise ArgumentError(
            "only code for a GPU is simulated, and the target is `cpu`",
            help="name a GPU, such as nvidia.a100_sxm, or leave the target out",
        )
    return is_named


def warn_about(function: Function, stacklevel: int = 1) -> None:
    for message, span in function.warnings:
        warnings.warn(render("warning", message, span), TilewrightWarning, stacklevel + 1)


def check_named(dims: object, weights: object) -> None:
    for option, value in (("dims", dims), ("weights", weights)):
        if value is not None and not isinstance(value, Mapping):
            raise ArgumentError(
                f"`{option}` must be a dict by name, but it is a {type(value).__name__}",
                help=f'write it as {option}={{"name": value}}',
            )


def _bind(
    program: Any,
    dims: Mapping[str, int] | None,
    weights: Mapping[str, Any] | None,
    stacklevel: int = 3,
) -> Bound:
    """Traces the program, with the dimensions fixed that the weights determine."""
    check_named(dims, weights)
    weights = weights or {}
    with BUILDING:
        clear_memos()
        function = frontend.trace(program, dims)
        parameters = signature.named(function, weights, "to bind a weight to")
        views = [(p, *p.view(weights[p.name])) for p in parameters]
        if found := signature.dims_from((p, view) for p, view, _ in views):
            dims = {**(dims or {}), **{var.name: size for var, size in found.items()}}
            function = frontend.trace(program, dims)
            parameters = signature.named(function, weights, "at the sizes of these weights")
            views = [(p, *p.view(weights[p.name])) for p in parameters]
    warn_about(function, stacklevel)
    kind = next((kind for _, _, kind in views if kind), arrays.NUMPY)
    copies = {p.position: dense_copy(view) for p, view, _ in views}
    return Bound(function, copies, kind, dims or {})


def _donated(bound: Bound, donate: Any) -> frozenset[int]:
    names = donate if isinstance(donate, Iterable) and not isinstance(donate, str) else [donate]
    parameters = signature.named(bound.function, names, "to donate")
    for parameter in parameters:
        if parameter.position in bound.weights:
            raise ArgumentError(
                f"`{parameter.name}` is both bound as a weight and donated",
                span=parameter.span,
                help="a bound weight never changes: name it in only one of the two",
            )
    return frozenset(parameter.position for parameter in parameters)
