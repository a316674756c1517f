"""The helpers in `include/`, and the macros that they take from the instruction set."""

from __future__ import annotations

import functools
import re

from tilewright.backends.cpu.isa import Isa
from tilewright.backends.prelude import NAME, Helpers, read_header

header = functools.partial(read_header, __package__)
_HEADERS = (
    *("index.h", "vector.h", "convert.h", "math.h"),
    *("guards.h", "blocking.h", "dots.h", "codes.h", "clock.h"),
)
_DEFINED = re.compile(r"#define (tw_\w+)|\b(tw_\w+)(?:\(| __attribute__|;)")


@functools.cache
def _helpers() -> Helpers:
    return Helpers(map(header, _HEADERS), lambda text: map("".join, _DEFINED.findall(text)[:1]))


def inlined_size(code: str) -> int:
    """Its characters, with those of the helpers that it calls: a guide to its compile time."""
    return len(code) + sum(map(_helper_size, NAME.findall(code)))


@functools.cache
def _helper_size(name: str) -> int:
    paragraph = _helpers().definitions.get(name, "")
    return inlined_size(paragraph.replace(name, "")) // 2 if "TW_INLINE" in paragraph else 0


def prelude(program: str, isa: Isa) -> str:
    lanes = ", ".join(f"f({lane}, x)" for lane in range(isa.lanes))
    head = (
        "#include <stdint.h>\n"
        f"#define TW_{isa.name.upper()} 1\n"
        f"#define TW_LANES {isa.lanes}\n"
        f"#define TW_EACH_LANE(f, x) {lanes}\n"
        "#define TW_INLINE static inline __attribute__((always_inline))\n"
        '#define TW_UNROLL _Pragma("GCC unroll 16")'
    )
    return "\n\n".join([head, header("abi.h"), *_helpers().needed_by(program)])
