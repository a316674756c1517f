"""The loops around the decoders.

A task owns some rows and a strip of columns, which it takes a chunk of the depth at a time. A
thread copies the rows, with the sums that their groups need, once for all its tasks that have them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright import sym
from tilewright.backends import c_text
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import MatmulChoices
from tilewright.backends.cpu.indices import Beyond
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.loads import load
from tilewright.backends.cpu.matmul.epilogue import store_rows
from tilewright.backends.cpu.matmul.product import Product, plain_load
from tilewright.backends.cpu.quantized.blocks import Plan, find_plans, store_factors, store_words
from tilewright.backends.cpu.quantized.decoders import Decoder
from tilewright.backends.cpu.quantized.packing import STREAMS, PackedProduct
from tilewright.ir import DType
from tilewright.lower.intervals import bounds
from tilewright.sym import Int

_PANEL_BYTES = 1 << 14
_TURN_BYTES = 1200
"""One row reads this much of a packed run, and then turns to the next."""
_STRIP = 64
"""The columns whose results are stored together, if there are many rows."""
_MOST_ROWS = 192
_LEFT_BYTES = 1 << 22
"""The most that a task's rows may take."""
_BYTES_PER_CYCLE = 8


def planned(product: Product, isa: Isa, choices: MatmulChoices) -> tuple[Product, list[Plan]]:
    """The product with its quantized operand on the right, and its plans, if it has any."""
    for turned in (product, product.transposed()) if choices.is_default else ():
        if plans := find_plans(turned, isa, isinstance(product, PackedProduct)):
            return turned, plans
    return product, []


def quantized_kernels(
    product: Product, isa: Isa, choices: MatmulChoices
) -> list[tuple[Int, str, KernelText]]:
    """For one row and for more, each with its condition and a suffix for its name."""
    product, plans = planned(product, isa, choices)
    rows = product.nest.extents[product.row]
    forms = [True] * (sym.lower_bound(rows) <= 1) + [False] * (sym.upper_bound(rows) > 1)
    texts = ((x, _Kernel(product, plans, isa, choices, x).write()) for x in forms if plans)
    return [(sym.less_equal(rows, 1) if x else 1, "_thin" * x, text) for x, text in texts]


def _tall(decoder: Decoder) -> str:
    """The rows in a tile. Two rows alone have too few sums to hide the latency of an FMA."""
    high = decoder.high
    return f"(high > {high} && high <= 8 ? 4 : {high})" if high > 4 else str(high)


class _Kernel:
    def __init__(
        self, product: Product, plans: list[Plan], isa: Isa, choices: MatmulChoices, is_thin: bool
    ) -> None:
        self.product, self.choices, self.lanes, self.is_thin = product, choices, isa.lanes, is_thin
        self.body = body = Body(product.nest, isa, product.column)
        self.decoders = [Decoder(plan, isa, product.total, is_thin) for plan in plans]
        self.rows = "1" if is_thin else body.extent(product.row)
        self.columns, self.depth = body.extent(product.column), body.extent(product.depth)
        runs = [run for plan in plans if plan.traced for run in plan.traced.runs]
        self.is_across = any(run.words == 1 for run in runs)
        """Whether the codes lie along the columns, so that only a wide strip reads long runs."""
        self.wide = isa.lanes * max(decoder.vectors for decoder in self.decoders)
        across, along = (1024, STREAMS * isa.lanes) if is_thin else (128, _STRIP)
        self.strip = max(self.wide, across if self.is_across else along)
        self.high = math.lcm(*(decoder.high for decoder in self.decoders))
        self.areas: dict[str, str] = {}
        self.tables: list[str] = []
        self.lefts: dict[object, str] = {}

    def write(self) -> KernelText:
        body, product, strip = self.body, self.product, self.strip
        sums = {term: f"sums{at}" for at, term in enumerate(product.operands)}
        self.areas.update(dict.fromkeys(sums.values(), f"room * {strip}"))
        with body.units(product.batch, down="args->row_blocks", across="args->column_blocks"):
            if self.is_thin:
                body.add("const int64_t top = 0, bottom = 1;")
            else:
                sweep.share(body, "top", "bottom", "down", "args->row_blocks", self.rows, 2)
            body.add(
                "const int64_t high = bottom - top, left = across * args->width;",
                f"const int64_t right = tw_min(left + args->width, {self.columns});",
            )
            with body.block("if (cx->kept != unit - across + 1)"):
                body.add("cx->kept = unit - across + 1;")
                self.tables = [self.table(x.plan, f"table{n}") for n, x in enumerate(self.decoders)]
                lefts = [*map(self.left, self.decoders)]
            if product.nest.most_points > sweep.LONG_UNIT << 6:
                sweep.poll(body, f"high * {self.depth} * args->width / (2 * {FULL})")
            for at, area in enumerate(sums.values()):
                body.add(f"__builtin_memset({area}, 0, 4 * room * {strip});")
                self.multiply(at, lefts[at], area)
            store_rows(body, product, sums, str(strip), "top", "high", "left")
        starts, size = sweep.carve(self.areas, "uint32_t")
        tallest = f"2 * tw_ceildiv({self.rows}, 2 * args->row_blocks)"
        room = f"tw_ceildiv({tallest}, {self.high}) * {self.high}"
        sizes = [f"const int64_t room = {self.high if self.is_thin else room};"]
        body.begin_with(*sizes, *starts)
        tasks = body.points(product.batch)
        units = f"{tasks} * args->row_blocks * args->column_blocks"
        fields = ["int64_t row_blocks, column_blocks, width;"]
        return body.finish([*self.cut(tasks), *sizes], units, size, fields)

    def cut(self, tasks: str) -> list[str]:
        """Strips narrow until threads can share them evenly."""
        read = sum(x.plan.layout.bits for x in self.decoders) / 8 / _BYTES_PER_CYCLE
        row = sum(x.element.itemsize for x in self.decoders) / 8 / self.lanes
        each = f"{read} + {row} * {self.rows}"
        cycles = c_text.product([f"(double){tasks}", self.columns, self.depth, f"({each})"])
        size = max(x.element.itemsize for x in self.decoders)
        most = f"tw_max(24, tw_min({_MOST_ROWS}, {_LEFT_BYTES // size} / tw_max(1, {self.depth})))"
        least = self.strip if self.is_thin and not self.is_across else self.wide
        parts = f"{1 if self.is_across else 16} * threads * {least}"
        fair = f"tw_max(1, {tasks} * args->row_blocks * {self.columns} / ({parts})) * {least}"
        return [
            f"const int threads = tw_threads(cx, {cycles}, {self.choices.thread_cycles});",
            f"args->row_blocks = tw_row_blocks({tasks}, {self.rows}, {most}, threads);",
            f"args->width = threads > 1 ? tw_min({self.strip}, {fair}) : {self.strip};",
            f"args->column_blocks = tw_ceildiv({self.columns}, args->width);",
        ]

    def chunk(self, decoder: Decoder) -> int:
        """How much of the depth is decoded at a time."""
        length = decoder.plan.layout.length
        if decoder.is_thin and not decoder.plan.traced:
            return length << max(0, (_TURN_BYTES // decoder.plan.layout.bytes).bit_length() - 1)
        each = decoder.panel_group * decoder.vectors * 4 * self.lanes / decoder.group
        most = 128 if self.is_across else 1024 if decoder.is_thin else int(_PANEL_BYTES / each)
        blocks = max(1, -(-self.product.most(self.product.depth) // length))
        return -(-blocks // -(-blocks // max(1, most // length))) * length

    def entries(self, decoder: Decoder, area: str, row: str, at: str) -> str:
        """Where the entry of a row and a position is. They lie in the order of their use."""
        chunk, high, group = self.chunk(decoder), decoder.high, decoder.group
        if decoder.is_thin:
            return f"(char *){area} + (uint64_t){at} / {group} * {decoder.entry}"
        tile = f"(uint64_t){at} / {chunk} * room + {row} / {_tall(decoder)} * {high}"
        inside = f"(uint64_t){at} % {chunk} / {group} * {high} + {row} % {_tall(decoder)}"
        return f"(char *){area} + (({tile}) * {chunk // group} + {inside}) * {decoder.entry}"

    def left(self, decoder: Decoder) -> str:
        """Copies the task's rows, unless another sum has them in the same form. A last row that has
        no partner is doubled."""
        body, product, plan, chunk = self.body, self.product, decoder.plan, self.chunk(decoder)
        form = (decoder.element, decoder.order, decoder.high, decoder.start, *decoder.sums)
        if (key := (plan.left, chunk, form)) in self.lefts:
            return self.lefts[key]
        self.lefts[key] = area = f"rows{len(self.lefts)}"
        chunks = f"tw_ceildiv({self.depth}, {chunk})"
        self.areas[area] = f"room * {chunks} * {chunk // decoder.group * decoder.entry // 4}"
        rows = "1" if decoder.is_thin else "high + high % 2"
        along = f"for (int64_t at = 0; at < {self.depth}; at += {decoder.group})"
        with (
            body.block(
                f"for (int64_t r = 0; r < {rows}; r++)",
                {product.row: "(top + tw_min(r, high - 1))"},
            ),
            body.block(along, {product.depth: "at"}),
        ):
            body.add(f"char *const to = {self.entries(decoder, area, 'r', 'at')};")
            self.entry(decoder)
        return area

    def entry(self, decoder: Decoder) -> None:
        body, total, element = self.body, self.product.total, decoder.element
        (code, scales), depth = decoder.plan.left, self.product.depth
        wide, bits = DType.i32 if decoder.plan.dot else DType.f32, element.bits
        is_permuted = decoder.plan.dot and decoder.order != tuple(range(decoder.group))
        body.add(
            f"{spelling.vector_type(wide)} sum = {{0}};", f"uint{bits}_t own[{decoder.group}];"
        )
        for at in range(0, decoder.group, self.lanes):
            index = Beyond("at", decoder.group, at)
            with body.along(depth), body.block("", {depth: index}):
                value = spelling.exact_cast(code.dtype, wide, body.value(code))
                place = f"{'own' if is_permuted else f'(uint{bits}_t *)to'} + {at}"
                raw = spelling.encode(element, value)
                if (own := plain_load(code, element)) and own.digits(depth) == [(1, 1)]:
                    raw = f"tw_load{bits}({body.position(own)}, {FULL})"
                body.add(f"tw_store{bits}({place}, {raw}, {FULL});")
                body.add(f"sum += {value};")
        if is_permuted:
            moves = enumerate(decoder.order)
            body.add(" ".join(f"((uint{bits}_t *)to)[{to}] = own[{at}];" for to, at in moves))
        factors = [f"({spelling.cast(x.dtype, total, body.value(x))})[0]" for x in scales]
        start = "tw_paired_totals(-sum * {})" if decoder.wraps else "tw_total(sum) * {}"
        values = {
            "scale": " * ".join(factors),
            "start": start.format(decoder.start),
            "sum": " * ".join(["tw_total(sum)", *factors]),
        }
        for at, name in enumerate(decoder.sums, decoder.steps):
            type = spelling.scalar_type(DType.i32 if name == "start" else total)
            body.add(f"(({type} *)to)[{at}] = {values[name]};")

    def helper(self, function: tuple[str, str]) -> str:
        name, self.body.helpers[name] = function[0], function[1]
        return name

    def multiply(self, at: int, left: str, sums: str) -> None:
        body, decoder, lanes = self.body, self.decoders[at], self.lanes
        wide, chunk = decoder.vectors * lanes, self.chunk(decoder)
        takes_turns = self.is_across or (decoder.is_thin and not decoder.plan.traced)
        table = self.tables[at]
        loops = [
            f"for (int64_t k = 0; k < {self.depth}; k += {chunk})",
            f"for (int64_t panel = left; panel < right; panel += {wide})",
        ]
        outer, inner = loops if takes_turns else loops[::-1]
        with body.block(outer), body.block(inner):
            body.add(f"const uint64_t deep = tw_min({chunk}, {self.depth} - k);")
            place = f"({decoder.type} *)({sums} + (panel - left)"
            if decoder.is_thin:
                with self.blocks(at, "panel") as blocks:
                    x = self.entries(decoder, left, "0", "k")
                    body.add(f"{self.helper(decoder.row())}({blocks}, {table}, {x}, {place}));")
                return
            self.areas[f"panel{at}"] = str(chunk // decoder.group * decoder.panel_group * wide)
            column = f"tw_min(panel + v * {FULL}, (right - 1) / {FULL} * {FULL})"
            each = f"for (int v = 0; v < {decoder.vectors}; v++)"
            with body.block(each), self.blocks(at, column) as blocks:
                name = self.helper(decoder.panel())
                body.add(f"{name}({blocks}, {table}, (tw_v32 *)panel{at} + v);")
            soon = self.next_blocks(at) if decoder.fetches else ""
            tiles = f"r = 0, tile = 0; r < high; r += {_tall(decoder)}, tile++"
            with body.block(f"for (int64_t {tiles})"):
                x, to = self.entries(decoder, left, "r", "k"), f"{place} + r * {self.strip})"
                given = f"deep / {decoder.group}, {x}, (tw_v32 *)panel{at}, {to}"
                body.add(f"{self.choose_tile(decoder)}({given}{soon});")

    def next_blocks(self, at: int) -> str:
        """The arguments with which each tile fetches its share of the next panel's blocks."""
        decoder = self.decoders[at]
        column = f"panel + (k + deep < {self.depth} ? 0 : {decoder.vectors * self.lanes})"
        k = f"(k + deep < {self.depth} ? k + deep : 0)"
        starts = (self.packed(at, f"({column} + {v} * {FULL})", k) for v in range(decoder.vectors))
        each = math.ceil(decoder.group_bytes / decoder.fetches)
        self.body.add(
            f"const char *const soon[] = {{{', '.join(starts)}}};",
            f"const int64_t step = tw_ceildiv({each}, tw_ceildiv(high, {_tall(decoder)}));",
        )
        return f", soon, tile * step * deep / {decoder.group} * {decoder.fetches}, step"

    def packed(self, at: int, column: str, k: str) -> str:
        """Where the block of a vector of columns is."""
        product, layout = self.product, self.decoders[at].plan.layout
        assert isinstance(product, PackedProduct)
        vector = f"tw_dealt({column} / {FULL}, tw_ceildiv({self.columns}, {FULL}), {STREAMS})"
        block = f"({vector} * {self.depth} + {k}) / {layout.length}"
        return f"(const char *)({self.body.address(product.places[at])}) + {block} * {layout.bytes}"

    def choose_tile(self, decoder: Decoder) -> str:
        most = 1 if self.is_thin else self.product.most(self.product.row)
        *shorter, tallest = range(2, min(decoder.high, most + 1) + 1, 2)

        def tile(high: int) -> str:
            return self.helper(decoder.tile(high, self.strip // self.lanes))

        options = (f"tw_min(high - r, {_tall(decoder)}) <= {n} ? {tile(n)} : " for n in shorter)
        return f"({''.join(options)}{tile(tallest)})"

    def table(self, plan: Plan, name: str) -> str:
        """The values of the codes, as floats."""
        body, term = self.body, plan.right.table
        if term is None or plan.right.bits == 8:
            return "0"
        self.areas[name] = "32"
        indices = None if term is plan.right.code else bounds(plan.right.code)
        count = indices[1] + 1 if indices else 16
        for at in range(0, count, self.lanes):
            raw = f"tw_narrow8((tw_v32)tw_lanes + {at})"
            if indices and term.access and not isinstance(term.value, float):
                step, bits = body.number(term.value), spelling.stored_bits(term.dtype)
                start = f"{body.position(term.access)} + {at} * {step}"
                raw = load(bits, start, step, str(min(self.lanes, count - at)))
            value = spelling.cast(term.dtype, DType.f32, spelling.decode(term.dtype, raw))
            body.add(f"tw_store32({name} + {at}, (tw_v32){value}, {FULL});")
        body.add(f"tw_arrange_table({name});")
        return f"(float *){name}"

    @contextmanager
    def blocks(self, at: int, column: str) -> Iterator[str]:
        """The first arguments of a decoder, for a vector of columns and the present chunk."""
        body, product, decoder = self.body, self.product, self.decoders[at]
        plan, layout = decoder.plan, decoder.plan.layout
        body.add(f"const int64_t column = {column};", f"tw_v32 fixed[{len(plan.fixed) + 1}];")
        is_even = sym.is_multiple(product.nest.extents[product.column], self.lanes)
        cases = (
            {"": FULL}
            if is_even
            else {f"if (right - column >= {FULL})": FULL, "else": "(right - column)"}
        )
        for header, lanes in cases.items():
            with body.block(header, {product.column: "column"}, lanes):
                for slot, term in enumerate(plan.fixed):
                    value = spelling.cast(term.dtype, product.total, body.value(term))
                    body.add(f"fixed[{slot}] = (tw_v32){value};")
                if plan.traced:
                    self.gather(plan, f"blocks{at}", self.chunk(decoder))
        start = f"(const char *)blocks{at}" if plan.traced else self.packed(at, "column", "k")
        yield f"deep / {layout.length}, {start}, fixed"

    def gather(self, plan: Plan, area: str, chunk: int) -> None:
        body, layout, product = self.body, plan.layout, self.product
        assert plan.traced is not None
        self.areas[area] = str(chunk // layout.length * layout.bytes // 4 + 1)
        body.add(f"char *to = (char *){area};")
        advance = f"at += {layout.length}, to += {layout.bytes}"
        with body.block(f"for (int64_t at = k; at < k + deep; {advance})"):
            store_words(body, plan.traced, product.depth, product.column)
            store_factors(body, layout, plan.varying, product.depth)
