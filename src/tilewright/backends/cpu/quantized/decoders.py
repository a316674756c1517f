"""The inner loops on blocks. They mention no size, so matmuls of one format share them.

Lanes are columns, and the left operand is broadcast. One row multiplies the codes in registers.
More rows decode them into a panel in the L1 cache, which register tiles then run over. Either way,
a group's products are summed first, and its scales applied once.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence

from tilewright.backends import c_text
from tilewright.backends.cpu import spelling
from tilewright.backends.cpu.body import FULL
from tilewright.backends.cpu.isa import LINE_BYTES, Isa
from tilewright.backends.cpu.matmul.dots import pairs_in_16_bits
from tilewright.backends.cpu.quantized.blocks import Plan
from tilewright.backends.cpu.quantized.codes import FACTOR, LEAST_GROUP, combined, whole_range
from tilewright.ir import DType
from tilewright.lower.nest import CONSTANT, Term
from tilewright.ops import elementwise as ew

_AHEAD = 1024
"""The bytes by which packed weights are fetched ahead. A long block takes more, since its factors
lie at its end and are read first."""
_IN_PLACE = '__asm__ volatile("");'
"""Or GCC moves all of a block's fetches to its start, and such a burst stalls."""
_CHAINS = 4
"""Independent sums, which hide the latency of an FMA."""
_ADDITIONS = {"vpmaddubsw": "vpaddw", "vpmaddwd": "vpaddd"}
"""For the dots that only multiply."""
_BLOCKS = "int64_t blocks, const char *w, const tw_v32 *fixed, const float *table"


class Decoder:
    """For tiles of `high` rows by `vectors`. The left operand has an *entry* for each group of each
    row: its elements, and then the words that `sums` lists. A tile's entries lie together."""

    def __init__(self, plan: Plan, isa: Isa, total: DType, is_thin: bool) -> None:
        self.plan, self.lanes, self.total, self.fields = plan, isa.lanes, total, plan.fields
        self.type = spelling.vector_type(total)
        self.is_thin = is_thin and not plan.right.rounds
        dot, right = plan.dot, plan.right
        self.high = 1 if self.is_thin else 4 if dot else isa.tile_rows
        self.vectors = 1 if self.is_thin else isa.tile_vectors
        self.element = dot.element if dot else DType.f32
        self.group = plan.group if dot or self.is_thin else LEAST_GROUP
        self.order = self.fields.order(self.group, plan.layout.slots)
        self.steps = self.group * self.element.itemsize // 4
        self.bias = 128 * (dot is not None and dot.name == "sdot" and right.bits == 8)
        """What makes the codes signed bytes, for a dot that needs them so."""
        self.zero = whole_range(right.zero) if right.zero else (0, 0)
        self.start, self.offset = self.bias, right.offset
        """The multiple of an entry's sum that an integer dot starts at; the factor of that sum."""
        if dot and self.zero and 0 <= self.zero[0] == self.zero[1] < 256:
            self.start -= self.zero[0]
        elif dot and right.zero:
            self.offset = combined(ew.SUB, right.offset, combined(ew.MUL, right.scale, right.zero))
        chain = pairs_in_16_bits(dot, right.most) if dot else 0
        is_centred = self.start == -(1 << right.bits - 1) and self.order == (*range(self.group),)
        self.wraps = bool(chain) and is_centred and self.steps <= 256 >> right.bits
        """Centred codes have half the magnitude, so a whole group's products are subtracted from
        its start in 16 bits. That may wrap around on the way, but the negated total fits."""
        self.chain = self.steps if self.wraps else min(self.steps, chain)
        """The steps whose products are added up in 16 bits."""
        needed = {"scale": plan.left.scales, "start": self.start, "sum": self.offset}
        self.sums = [name for name, x in needed.items() if x and (dot or self.is_thin)]
        self.entry = 4 * (self.steps + len(self.sums))
        self.panel_group = self.steps + 2 * bool(dot)
        """A group's vectors in a panel: those of its steps, and for a dot its scale and offset."""
        self.group_bytes = plan.layout.bytes * self.group / plan.layout.length
        self.fetches = 0 if plan.traced else math.ceil(self.group_bytes / LINE_BYTES / 2)
        """For each group and vector of a tile, so that two tiles fetch a whole panel."""
        self._lines: list[str] = []
        self._known: dict[object, str] = {}

    def named(self, type: str, value: str) -> str:
        if value not in self._known:
            self._known[value] = f"f{len(self._known)}"
            self._lines.append(f"const {type} {self._known[value]} = {value};")
        return self._known[value]

    def factor(self, term: Term, position: int) -> str:
        plan = self.plan
        if term.op is CONSTANT:
            assert isinstance(term.value, int | float)
            return spelling.constant(self.total, term.value)
        if term.op is not FACTOR:
            args = [self.factor(arg, position) for arg in term.args]
            value = spelling.compute(term.op, self.total, args)
        elif term.args[0] in plan.fixed:
            value = f"({self.type})fixed[{plan.fixed.index(term.args[0])}]"
        else:
            own = plan.layout.factors[plan.varying.index(term.args[0])]
            place = f"w + {own.place(position, self.lanes)}"
            raw = f"tw_load{spelling.stored_bits(own.dtype)}({place}, {FULL})"
            value = spelling.cast(own.dtype, self.total, spelling.decode(own.dtype, raw))
        return self.named(self.type, value)

    def spread(self, positions: Sequence[int]) -> str:
        for word in (field.word for position in positions for field in self.fields.codes[position]):
            if (word,) not in self._known:
                self._known[word,] = f"w{word}"
                flips = f" ^ {mask:#x}" if (mask := self.fields.flips[word]) else ""
                load = f"tw_load32(w + {4 * self.lanes * word}, {FULL})"
                self._lines.append(f"const tw_v32 w{word} = {load}{flips};")
        return self.fields.spread(positions)

    def step(self, first: int, step: int) -> tuple[list[int], str]:
        """The positions that one word of a dot holds, in the group from `first`, and that word."""
        slots = self.plan.layout.slots
        positions = [first + at for at in self.order[step * slots : (step + 1) * slots]]
        word = self.spread(positions)
        return positions, f"({word} ^ (int32_t)0x80808080)" if self.bias else word

    def floats(self, first: int) -> Iterator[tuple[int, str]]:
        """Each position of a group, with its value less the zero."""
        right, zero = self.plan.right, self.zero
        value = right.zero and self.factor(right.zero, first)
        is_small = zero is not None and max(-zero[0], zero[1]) <= 1 << 15
        for step in range(self.group // 4):
            positions, spread = self.step(first, step)
            how = "tw_look_up(table, " if right.bits < 8 else "tw_four_fp8e4m3("
            values = self.named("tw_four", f"{how}{spread})") if right.table else ""
            for byte, position in enumerate(positions):
                word, shift = self.fields.in_one_word(position) or (None, 8 * byte)
                if right.table:
                    own = f"{values}.of[{byte}]"
                else:
                    source = self.named("tw_vi", spread) if word is None else f"w{word}"
                    half = self.named("tw_v32", f"tw_topped((tw_v32){source} >> {shift & 16})")
                    base = (
                        f"tw_float(0x1p{23 - shift % 16}){f' + {value}' * bool(value and is_small)}"
                    )
                    own = f"tw_above_power({half}, {shift % 16}, {right.bits})"
                    own = f"({own} - {self.named('tw_vf', base)})"
                is_done = not value or (is_small and not right.table)
                yield position, own if is_done else f"({own} - {value})"

    def left(self, word: int, type: str, row: int = 0, first: int = 0) -> str:
        """A word of an entry, in every lane."""
        at = (first // self.group * self.high + row) * self.entry + 4 * word
        return f"tw_splat({type}, *(const {'float' if type == 'tw_vf' else 'int32_t'} *)(x + {at}))"

    def after(self, name: str, row: int, first: int = 0) -> str:
        type = "tw_vi" if name == "start" else self.type
        return self.left(self.steps + self.sums.index(name), type, row, first)

    def dots(self, high: int, first: int, word: Callable[[int, int], str]) -> None:
        """Leaves a group's integer sums for `whole`. `word` takes a step and a vector."""
        add, vectors, chain = self._lines.append, range(self.vectors), self.chain
        span = 2 if chain == 2 else 1  # so that no 16-bit sum needs a register of its own
        for begin in range(0, self.steps, span):
            steps = range(begin, begin + span)
            words = [f"b{s}_{v} = {word(s, v)}" for s in steps for v in vectors]
            add(f"{{ const tw_vi {', '.join(words)};")
            for r in range(high):
                lefts = (f"x{s} = {self.left(s, 'tw_vi', r, first)}" for s in steps)
                start = self.after("start", r, first) if self.start else "(tw_vi){0}"
                lines = [f"const tw_vi {', '.join(lefts)};"]
                for s in steps:
                    lines += self.dot_step(r, s, chain, start)
                add(f"  {{ {' '.join(lines)} }}")
            add("}")

    def dot_step(self, r: int, s: int, chain: int, start: str) -> list[str]:
        """A row's products come before their additions, which else take the multipliers' ports."""
        assert self.plan.dot is not None
        name, products, sums = self.plan.dot.name, [], []
        for v in range(self.vectors):
            total, half, pair = f"s{r}_{v}", f"h{r}_{v}", f"b{s}_{v}, x{s}"
            if name not in _ADDITIONS:
                sums.append(f"{total} = tw_{name}({total if s else start}, {pair});")
                continue
            products.append(f'const tw_vi p{s}_{v} = tw_binary("{name}", {pair});')
            if self.wraps:
                sums.append(f'{half} = tw_binary("vpsubw", {half if s else start}, p{s}_{v});')
                continue
            own, is_first = (half, s % chain == 0) if chain else (total, not s)
            added = f'tw_binary("{_ADDITIONS[name]}", {own}, p{s}_{v})'
            sums.append(f"{own} = {f'p{s}_{v}' if is_first else added};")
            if chain and (s + 1) % chain == 0 and s + 1 < self.steps:
                wide = f"tw_widen_pairs({half}, 1)"
                wide = f'tw_binary("vpaddd", {total}, {wide})' if s >= chain else wide
                sums.append(f"{total} = {wide};")
        return [*products, *sums]

    def whole(self, r: int, v: int, first: int = 0) -> str:
        """What `dots` left for a cell, in the dtype of the sums."""
        assert self.plan.dot is not None
        parts = [f"s{r}_{v}"] * (self.chain < self.steps)
        parts += [f"tw_widen_pairs(h{r}_{v}, {-1 if self.wraps else 1})"] * bool(self.chain)
        if self.start and self.plan.dot.name in _ADDITIONS and not self.wraps:
            parts.append(self.after("start", r, first))
        return f"tw_convert({' + '.join(parts)}, {self.type})"

    def scaled(self, value: str, scale: str | None, row: int, first: int = 0) -> str:
        scales = [scale, self.after("scale", row, first) if "scale" in self.sums else None]
        return f"{value} * ({' * '.join(filter(None, scales))})" if any(scales) else value

    def block_loop(self, group: Callable[[int], None], advance: str) -> list[str]:
        self._lines, self._known, layout = [], {}, self.plan.layout
        lines, groups = -(-layout.bytes // LINE_BYTES), layout.length // self.group
        ahead = max(_AHEAD, layout.bytes + _AHEAD // 4)
        for at in range(groups):
            own = range(at * lines // groups, (at + 1) * lines // groups)
            fetches = (f"__builtin_prefetch(w + {ahead + LINE_BYTES * line});" for line in own)
            self._lines += () if self.plan.traced else [_IN_PLACE, *fetches]
            group(at * self.group)
        return c_text.block(f"for (; blocks--; w += {layout.bytes}, {advance})", self._lines)

    def row(self) -> tuple[str, str]:
        """A function that gives the sums of one row over some blocks."""
        right = self.plan.right

        def group(first: int) -> None:
            add = self._lines.append
            if self.plan.dot:
                self.dots(1, first, lambda step, _: self.step(first, step)[1])
                value = self.whole(0, 0, first)
            else:
                for at, (position, value) in enumerate(self.floats(first)):
                    x = self.left(position - first, "tw_vf", 0, first)
                    part = f"p[{at % _CHAINS}]"
                    add(f"{part} = tw_keep({f'{part} + ' * (at >= _CHAINS)}{value} * {x});")
                value = _sum([f"p[{(self.group + at) % _CHAINS}]" for at in range(_CHAINS)])
            scale = self.factor(right.scale, first) if right.scale else None
            add(f"total += {self.scaled(value, scale, 0, first)};")
            if self.offset:
                add(f"more += {self.factor(self.offset, first)} * {self.after('sum', 0, first)};")

        loop = self.block_loop(group, f"x += {self.plan.layout.length // self.group * self.entry}")
        start = [
            f"{self.type} total = {{0}}, more = {{0}};",
            f"tw_vf p[{_CHAINS}];",
            "tw_vi s0_0, h0_0;",
        ]
        lines = [*start, *loop, "*sums += total + more;"]
        return _function("decode_row", f"{_BLOCKS}, const char *x, {self.type} *sums", lines)

    def panel(self) -> tuple[str, str]:
        """A function that fills one vector of each step of a panel."""
        right, total = self.plan.right, self.total

        def group(first: int) -> None:
            def store(at: int, value: str) -> None:
                at += first // self.group * self.panel_group
                self._lines.append(f"panel[{at * self.vectors}] = (tw_v32)({value});")

            scale, offset = (x and self.factor(x, first) for x in (right.scale, self.offset))
            if self.plan.dot:
                for step in range(self.steps):
                    store(step, self.step(first, step)[1])
                for at, value in enumerate((scale, offset), self.steps):
                    store(at, value) if value else None
                return
            for position, value in self.floats(first):
                value += (f" * {scale}" if scale else "") + (f" + {offset}" if offset else "")
                store(position - first, spelling.narrowed(right.rounds or total, value))

        size = self.plan.layout.length // self.group * self.panel_group * self.vectors
        loop = self.block_loop(group, f"panel += {size}")
        return _function("decode_panel", f"{_BLOCKS}, tw_v32 *panel", loop)

    def tile(self, high: int, pitch: int) -> tuple[str, str]:
        """A function that adds a panel's products to sums whose rows are `pitch` vectors apart.
        Meanwhile it fetches the next panel's blocks, `step` bytes at a time, from `soon + done`."""
        cells = [(r, v) for r in range(high) for v in range(self.vectors)]
        self._lines = [
            f"__builtin_prefetch(x + {at});"
            for at in range(512, 512 + self.high * self.entry, LINE_BYTES)
        ]
        add, type = self._lines.append, self.type
        for _ in range(self.fetches):
            add(
                " ".join(
                    f"__builtin_prefetch(soon[{v}] + done, 0, 2);" for v in range(self.vectors)
                )
            )
            add("done += step;")

        def vector(step: int, v: int, type: str = type) -> str:
            return f"({type})panel[{step * self.vectors + v}]"

        if self.plan.dot:
            before, after = [f"tw_vi {', '.join(f's{r}_{v}, h{r}_{v}' for r, v in cells)};"], []
            self.dots(high, 0, lambda step, v: vector(step, v, "tw_vi"))
            for r, v in cells:
                scale = vector(self.steps, v) if self.plan.right.scale else None
                value = self.scaled(self.whole(r, v), scale, r)
                more = (
                    f" + {vector(self.steps + 1, v)} * {self.after('sum', r)}"
                    if self.offset
                    else ""
                )
                add(f"sums[{r * pitch + v}] = sums[{r * pitch + v}]{more} + {value};")
        else:
            before = [f"tw_vf {', '.join(f's{r}_{v} = {{0}}' for r, v in cells)};"]
            after = [f"sums[{r * pitch + v}] += s{r}_{v};" for r, v in cells]
            for step in range(self.steps):
                words = (f"b{v} = {vector(step, v)}" for v in range(self.vectors))
                add(f"{{ const tw_vf {', '.join(words)};")
                for r in range(high):
                    adds = " ".join(f"s{r}_{v} += a * b{v};" for v in range(self.vectors))
                    add(f"  {{ const tw_vf a = {self.left(step, type, r)}; {adds} }}")
                add("}")
        advance = f"x += {self.high * self.entry}, panel += {self.panel_group * self.vectors}"
        loop = c_text.block(f"for (; groups--; {advance})", self._lines)
        parameters = f"int64_t groups, const char *x, const tw_v32 *panel, {type} *sums"
        parameters += ", const char *const *soon, int64_t done, int64_t step" * bool(self.fetches)
        return _function("group_tile", parameters, [*before, *loop, *after])


def _sum(parts: Sequence[str]) -> str:
    half = len(parts) // 2
    return f"({_sum(parts[:half])} + {_sum(parts[half:])})" if half else parts[0]


def _function(stem: str, parameters: str, lines: Sequence[str]) -> tuple[str, str]:
    """Its name, which follows from its text, and its definition."""
    name = f"{stem}_{hashlib.sha256(''.join([parameters, *lines]).encode()).hexdigest()[:10]}"
    header = f"static __attribute__((noinline)) void {name}({parameters})"
    return name, "\n".join(c_text.block(header, lines))
