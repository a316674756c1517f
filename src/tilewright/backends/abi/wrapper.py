"""The header of an exported program, and the C that defines what it declares.

A device's own part goes between `tables` and `definitions`. It defines `abi_open`, `abi_close` and
`abi_execute`. They see the tensors as `x`, an array of pointers, and the dimensions as `dims`.
With a file of weights, it also defines `abi_place`, which puts the file where the device reads it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright._version import __version__
from tilewright.backends.abi.arguments import CTensor, Role, checks, slots_of
from tilewright.backends.abi.spelling import failure, number
from tilewright.backends.abi.weights import WeightsFile
from tilewright.backends.c_text import block, identifier, remark
from tilewright.backends.prelude import read_header
from tilewright.errors import ArgumentError
from tilewright.ir import Function, Node
from tilewright.ir.printer import Namer
from tilewright.sym import Var

_TENSORS = "const tilewright_tensor *const *x"


class CParam(NamedTuple):
    type: str
    name: str
    remark: str


class DeviceHooks(NamedTuple):
    alignment: int
    state: Sequence[str] = ()
    """The members that it adds to a handle."""
    to_create: Sequence[CParam] = ()
    to_run: Sequence[CParam] = ()
    guard: Sequence[str] = ()
    """The first statements of `create`."""


class Sources(NamedTuple):
    header: str
    source: str
    suffix: str
    flags: tuple[str, ...]
    """What the source must be compiled with."""
    build: tuple[str, ...] = ()
    """If the C compiler cannot make the library: the command that does, up to the paths."""
    weights: WeightsFile | None = None


class _Declared(NamedTuple):
    remark: str
    start: str
    parameters: Sequence[CParam]
    body: Sequence[str]

    def prototype(self) -> str:
        if not self.parameters:
            return f"{self.start}(void)"
        last = len(self.parameters) - 1
        lines = (
            f"    {p.type}{p.name}{',' * (at < last)} {remark(p.remark) if p.remark else ''}"
            for at, p in enumerate(self.parameters)
        )
        return "\n".join([f"{self.start}(", *map(str.rstrip, lines), ")"])


class Wrapper:
    def __init__(
        self,
        name: str,
        function: Function,
        donated: Collection[int],
        aliases: Mapping[int, int],
        dims: Sequence[Var],
        device: DeviceHooks,
        file: WeightsFile | None = None,
    ) -> None:
        self.name, self.function, self.device, self.file = name, function, device, file
        self.slots = slots_of(function, donated, aliases)
        self.dims = {var: f"dims[{at}]" for at, var in enumerate(dims)}
        namer = Namer()
        self._names = [f"{namer(slot, identifier(slot.name))}_" for slot in self.slots]
        self._weights = self._having(Role.WEIGHT)
        self._inputs = self._having(Role.INPUT, Role.DONATED)
        self._results = self._having(Role.RESULT)

    def _having(self, *roles: Role) -> list[CTensor]:
        return [slot for slot in self.slots if slot.role in roles]

    def header(self, how_to_build: str) -> str:
        guard = f"TILEWRIGHT_{self.name}_H"
        ranges = (f"{v.name} from {sym.lower_bound(v)} to {sym.upper_bound(v)}" for v in self.dims)
        remarks = [f"`{self.function.name}`, exported by Tilewright {__version__}.", how_to_build]
        remarks += [f"It serves {', '.join(ranges)}."] if self.dims else []
        paragraphs = [
            "\n".join([*map(remark, remarks), f"#ifndef {guard}", f"#define {guard}"]),
            "#include <stdint.h>",
            read_header(__package__, "types.h"),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            f"typedef struct {self.name}_handle {self.name}_handle;",
            *(f"{remark(f.remark)}\n{f.prototype()};" for f in self._functions()),
            "#ifdef __cplusplus\n}\n#endif\n#endif",
        ]
        return "\n\n".join(paragraphs) + "\n"

    def tables(self, status_words: int, failures: Sequence[Node], **counts: int) -> str:
        """Check number `n` is `failures[n - 1]`. The `counts` become macros."""
        counts |= {"tensors": len(self.slots), "dims": len(self.dims), "status_words": status_words}
        counts |= {"weights": len(self._weights)} if self.file else {}
        kept = len(self._weights) + 1
        state = [f"tilewright_tensor weights[{kept}];", f"int64_t shapes[{kept}][ABI_MOST_AXES];"]
        state += ["char *file, *placed;"] if self.file else []
        cases = [
            f"case {n}: {failure(check, [f'status[{at}]' for at in range(1, status_words)])}"
            for n, check in enumerate(failures, 1)
        ]
        declared = (slot.declared(self.device.alignment) for slot in self.slots)
        homes = ", ".join(str(slot.home) for slot in self.slots)
        unknown = 'return abi_fail(TILEWRIGHT_BAD_DATA, "a check failed");'
        lines = [
            *(f"#define ABI_{name.upper()} {count}" for name, count in counts.items()),
            read_header(__package__, "checks.h"),
            "\n".join(block(f"typedef struct {self.name}_handle", [*state, *self.device.state]))
            + " abi_state;",
            "\n".join(block("static const abi_declared abi_tensors[] =", declared)) + ";",
            f"static const int abi_homes[] = {{{homes}}};",
            *([*self.file.tables(), read_header(__package__, "weights.h")] if self.file else ()),
            *block(
                "static int abi_explain(const int64_t *status)",
                [*block("switch (status[0])", cases), unknown],
            ),
        ]
        return "\n".join(lines)

    def definitions(self) -> str:
        known: set[Var] = set()
        fit = checks([*self._weights, *self._inputs], self.dims, known)
        for var in self.dims:
            if var not in known:
                raise ArgumentError(
                    f"no argument's size is a multiple of the dimension `{var}` plus a known size",
                    span=self.function.span,
                    help=f"exported code cannot find it; fix it with --dim {var}=SIZE",
                )
        start = f"static int abi_fit({_TENSORS}, abi_int *dims)"
        functions = [block(start, [*fit, "return 0;"])]
        functions += (block(f.prototype(), f.body) for f in self._functions())
        return "\n\n".join(map("\n".join, functions))

    def _functions(self) -> list[_Declared]:
        name, file = self.name, self.file
        unmap = "if (handle && handle->file) munmap(handle->file, ABI_FILE_BYTES);"
        return [
            _Declared(
                "The TILEWRIGHT_ABI_VERSION that the library was built with.",
                f"int {name}_abi_version",
                [],
                ["return TILEWRIGHT_ABI_VERSION;"],
            ),
            *([] if file and file.are_own else [self._create()]),
            *([self._load()] if file else []),
            self._shapes(),
            self._run(),
            _Declared(
                "Frees a handle, which may be null.",
                f"void {name}_destroy",
                [CParam(f"{name}_handle *", "handle", "")],
                ["if (handle) abi_close(handle);", *[unmap] * bool(file), "free(handle);"],
            ),
            _Declared(
                "Why this thread's last failed call failed.",
                f"const char *{name}_error",
                [],
                ["return abi_message;"],
            ),
        ]

    def _tensor(self, slot: CTensor) -> CParam:
        remark = f"{slot.dtype} [{', '.join(map(str, slot.shape))}]"
        if slot.role is Role.DONATED:
            held = [other.name for other in self._having(Role.ALIAS) if other.home == slot.at]
            remark += f", updated in place to {held[0]}" if held else ", overwritten"
        return CParam("const tilewright_tensor *", self._names[slot.at], remark)

    def _pointers(self, state: str, given: Sequence[CTensor]) -> str:
        """Declares `x`. The weights that are not `given` are those of `state`."""
        places = {slot.at: f"{state}->weights + {n}" for n, slot in enumerate(self._weights)}
        places |= {slot.at: self._names[slot.at] for slot in given}
        pointers = ", ".join(places.get(slot.at, "NULL") for slot in self.slots)
        return f"const tilewright_tensor *const x[] = {{{pointers}}};"

    def _gather(self, given: Sequence[CTensor]) -> list[str]:
        """Declares `x` and `dims`."""
        return [
            'if (!handle) return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "the handle is null");',
            self._pointers("handle", given),
            "abi_int dims[ABI_DIMS + 1];",
        ]

    def _opening(self, checked: Sequence[str], filled: Sequence[str]) -> list[str]:
        """Makes a handle. The lines that fill in its `state` give `x`, and may set `code`."""
        arguments = ", ".join(["state", *(p.name for p in self.device.to_create), "x"])
        return [
            "if (handle) *handle = NULL;",
            *self.device.guard,
            *checked,
            "abi_state *const state = (abi_state *)calloc(1, sizeof *state);",
            'if (!state) return abi_fail(TILEWRIGHT_NO_MEMORY, "there is no memory for a handle");',
            "int code = 0;",
            *filled,
            f"if (!code) code = abi_open({arguments});",
            f"if (code) {self.name}_destroy(state);",
            "else *handle = state;",
            "return code;",
        ]

    def _create(self) -> _Declared:
        weights = self._weights
        checked = [
            *self._gather(weights),
            "(void)dims;",
            *checks(weights, self.dims, set()),
            "ABI_TRY(abi_check_memory(x, abi_tensors, ABI_TENSORS));",
        ]
        kept = [
            f"abi_keep(state->weights + {n}, state->shapes[{n}], x[{slot.at}]);"
            for n, slot in enumerate(weights)
        ]
        remark = (
            "Makes a handle."
            + " The weights' data must stay as it is until it is destroyed." * bool(weights)
        )
        handle = CParam(f"{self.name}_handle **", "handle", "")
        parameters = [handle, *self.device.to_create, *map(self._tensor, weights)]
        return _Declared(
            remark, f"int {self.name}_create", parameters, self._opening(checked, kept)
        )

    def _load(self) -> _Declared:
        sizes = [size for slot in self._weights for size in slot.shape]
        starts = itertools.accumulate((len(slot.shape) for slot in self._weights), initial=0)
        types = (
            f"{{NULL, TILEWRIGHT_{slot.dtype.name.upper()}, {len(slot.shape)}, sizes + {start}}},"
            for slot, start in zip(self._weights, starts, strict=False)
        )
        checked = [
            "if (!handle || !path)",
            '  return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "the handle or the path is null");',
            f"static const int64_t sizes[] = {{{', '.join(map(str, [*sizes, 0]))}}};",
            "\n".join(block("static const tilewright_tensor types[] =", types)) + ";",
        ]
        filled = [
            self._pointers("state", ()),
            "if (!(code = abi_map_weights(state, path)) && !(code = abi_place(state)))",
            "  abi_find_weights(state, state->placed, types, ABI_WEIGHTS);",
        ]
        remark = (
            "Makes a handle from a file of weights, which must not change until it is destroyed."
        )
        path = CParam("const char *", "path", f"that of {self.name}.weights")
        parameters = [CParam(f"{self.name}_handle **", "handle", ""), *self.device.to_create, path]
        return _Declared(
            remark, f"int {self.name}_load", parameters, self._opening(checked, filled)
        )

    def _shapes(self) -> _Declared:
        body = [*self._gather(self._inputs), "ABI_TRY(abi_fit(x, dims));"]
        parameters = [self._handle(), *map(self._tensor, self._inputs)]
        for slot in self._results:
            name = f"{self._names[slot.at]}shape"
            parameters.append(CParam("int64_t *", name, f"room for {len(slot.shape)}, or null"))
            body += (
                f"if ({name}) {name}[{axis}] = (int64_t)({number(size, self.dims)});"
                for axis, size in enumerate(slot.shape)
            )
        remark = "Gives the shape of each result for these arguments, whose data is not read."
        return _Declared(remark, f"int {self.name}_shapes", parameters, [*body, "return 0;"])

    def _run(self) -> _Declared:
        own, given = self.device.to_run, [*self._inputs, *self._results]
        body = [
            *self._gather(given),
            "ABI_TRY(abi_fit(x, dims));",
            *checks(self._results, self.dims, set(self.dims)),
            "ABI_TRY(abi_check_memory(x, abi_tensors, ABI_TENSORS));",
            f"return abi_execute({', '.join(['handle', *(p.name for p in own)])}, x, dims);",
        ]
        remark = "Writes the results. Any number of threads may run one handle at once."
        parameters = [self._handle(), *own, *map(self._tensor, given)]
        return _Declared(remark, f"int {self.name}_run", parameters, body)

    def _handle(self) -> CParam:
        return CParam(f"const {self.name}_handle *", "handle", "")
