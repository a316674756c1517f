"""Lets one C file be compiled as several, so that a build uses more than one core.

Each large function is a piece. Small kernels stay with the entry function, which may inline them.
After one of the prefixes that `deal` gives, a compiler sees a share of the pieces. With no prefix
it sees the whole file.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tilewright.backends.cpu.headers import inlined_size

_LEAST_SIZE = 2000
_LEAST_SHARED = 5000
"""Starting another compiler takes about as long as compiling this many characters."""
_LOOP_COST, _UNROLLED_COST = 1800, 11000
"""What a loop, and one that is unrolled over a vector's lanes, add to GCC's time, in characters."""
_SWITCHES = """\
#ifdef TW_SOME_PIECES
#define TW_HAS(piece) TW_PIECE_##piece
#define TW_KERNEL __attribute__((visibility("hidden")))
#else
#define TW_HAS(piece) 1
#define TW_KERNEL static
#endif"""


def _cost_of_loops(code: str) -> int:
    return code.count("for (") * _LOOP_COST + code.count("TW_UNROLL") * _UNROLLED_COST


def assemble(
    functions: Mapping[str, str], hosts: set[str], entry: str
) -> tuple[str, tuple[int, ...]]:
    """The code, and the cost of compiling each piece. `hosts` names those that launch kernels."""
    sizes = {name: inlined_size(code) for name, code in functions.items()}
    large = {n: size for n, size in sizes.items() if size >= _LEAST_SIZE and n not in hosts}
    large[""] = len(entry) + sum(sizes.values()) - sum(large.values())
    if sum(large.values()) - max(large.values()) < _LEAST_SHARED:
        return "\n\n".join([*functions.values(), entry]), ()
    pieces = {name: at for at, name in enumerate(large)}
    rest = "".join([entry, *(code for name, code in functions.items() if name not in pieces)])
    costs = tuple(size + _cost_of_loops(functions.get(name, rest)) for name, size in large.items())

    def switched(name: str, code: str) -> str:
        if name not in pieces:
            return code
        arguments = re.match(r"(typedef .*\n)?", code)
        header = re.search(rf"^static (.*\b{name}\(.*\)) {{$", code, re.MULTILINE)
        assert arguments and header
        code = code[arguments.end() :].replace(header[0], f"TW_KERNEL {header[1]} {{")
        return f"{arguments[0]}TW_KERNEL {header[1]};\n#if TW_HAS({pieces[name]})\n{code}\n#endif"

    texts = [switched(name, code) for name, code in functions.items()]
    texts.append(f"#if TW_HAS({pieces['']})\n{entry}\n#endif")
    return "\n\n".join([_SWITCHES, *texts]), costs


def deal(costs: Sequence[int], compilers: int) -> list[str]:
    """A prefix to the code for each compiler that gets work. The dearest piece that is left goes
    to the one that has the least."""
    prefixes = ["#define TW_SOME_PIECES\n"] * min(compilers, len(costs))
    loads = [0] * len(prefixes)
    for piece in sorted(range(len(costs)), key=lambda piece: -costs[piece]):
        least = loads.index(min(loads))
        loads[least] += costs[piece]
        prefixes[least] += f"#define TW_PIECE_{piece} 1\n"
    return prefixes
