"""A matmul with many rows.

A task owns a block of the output. For each step along the depth it packs the block's columns into
its core's L2 cache, then runs one register tile's rows at a time along those columns. Partial sums
wait in scratch; after the last step, each band of rows feeds the fused elementwise ops.

A packed weight comes from memory once, so its blocks are narrow, and each tile fetches a slice of
the next. A thread that has to copy the left operand then keeps that copy from task to task.
"""

from __future__ import annotations

import math

from tilewright import sym
from tilewright.backends import c_text
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import MatmulChoices, weight_bytes
from tilewright.backends.cpu.isa import LINE_BYTES, Isa
from tilewright.backends.cpu.matmul.bands import Bands
from tilewright.backends.cpu.matmul.dots import best_dot
from tilewright.backends.cpu.matmul.epilogue import store_rows
from tilewright.backends.cpu.matmul.microkernel import Tile
from tilewright.backends.cpu.matmul.operands import Matrix, Operands
from tilewright.backends.cpu.matmul.product import Product
from tilewright.backends.cpu.matmul.weights import is_in_panels
from tilewright.lower.nest import Term

_SHORT_RUN = 9


def _constant(number: str) -> int | None:
    return int(number) if number.removeprefix("-").isdigit() else None


class TiledKernel:
    def __init__(self, product: Product, isa: Isa, choices: MatmulChoices) -> None:
        self.product, self.nest, self.isa, self.choices = product, product.nest, isa, choices
        self.body = body = Body(product.nest, isa, product.column)
        self.dot = best_dot(product, isa)
        self.operands = Operands(body, product, self.dot, choices.prefetches)
        self.operands.most_depth = choices.depth
        self.high, self.wide = choices.tile_rows, choices.tile_vectors * isa.lanes
        self.rows, self.columns, self.depth = map(
            body.extent, (product.row, product.column, product.depth)
        )
        self.row_tiles = f"tw_ceildiv({self.rows}, {self.high})"
        self.column_tiles = f"tw_ceildiv({self.columns}, {self.wide})"
        out = self.nest.out
        is_matrix = out.strides[product.column] == 1 and not out.jumps
        self.is_plain = self.nest.root in product.operands and is_matrix
        self.has_whole_vectors = sym.is_multiple(self.nest.extents[product.column], isa.lanes)
        self.is_deep = product.most(product.depth) > choices.depth * self.dot.group
        self.has_weights = is_in_panels(product.source(product.rights[0]))
        self.streams = self.has_weights and weight_bytes(product) > choices.panel_bytes
        """The weights take several blocks."""
        self.areas: dict[str, str] = {}
        """The parts of scratch, and the words in each."""
        self.bands = Bands(self.operands, choices, self.areas, self.streams)
        self.third = self.bands.third

    def write(self) -> KernelText:
        body, product, high, wide = self.body, self.product, self.high, self.wide
        blocks = [("down", "cut.row_blocks"), ("across", "cut.column_blocks")]
        with body.units(product.batch, **dict(blocks[:: 1 if self.has_weights else -1])):
            sweep.share(body, "top", "bottom", "down", "cut.row_blocks", self.rows, high)
            sweep.share(body, "left", "right", "across", "cut.column_blocks", self.columns, wide)
            self.bands.begin_task()
            with body.block(f"for (int64_t k = 0; k == 0 || k < {self.depth}; k += cut.depth)"):
                deep = f"tw_min(cut.depth, {self.depth} - k)" if self.is_deep else self.depth
                is_last = f"k + deep >= {self.depth}" if self.is_deep else 1
                body.add(f"const int64_t deep = {deep};", f"const int is_last = {is_last};")
                self.depth_step()
        sizes = [
            f"const int64_t panel_words = cut.depth / {self.dot.group};",
            f"const int64_t block_tiles = tw_ceildiv({self.column_tiles}, cut.column_blocks);",
            f"const int64_t block_width = block_tiles * {wide};",
        ]
        starts, size = sweep.carve(self.areas, self.dot.word)
        body.begin_with("const tw_blocking cut = args->cut;", *sizes, *starts)
        tasks = body.points(product.batch)
        units = f"{tasks} * cut.row_blocks * cut.column_blocks"
        return body.finish([*self.cut(tasks), *sizes], units, size, ["tw_blocking cut;"])

    def cut(self, tasks: str) -> list[str]:
        """Chooses the threads and the blocks, once the sizes are known."""
        product, choices, group = self.product, self.choices, self.dot.group
        points = self.body.points(range(len(self.nest.extents)), "double")
        products = c_text.product([points, str(len(product.operands))])
        cycles = f"{products} * (0.5 / {FULL} + 0.25 / {self.rows})"
        budget = choices.panel_bytes * group // (4 * self.wide * len(product.rights))
        column_cost = 2 if "panels0" in self.areas else 1
        limits = [
            max(1, choices.block_rows // self.high)
            if self.is_deep or self.has_weights
            else 1 << 40,
            choices.depth * group,
            self.isa.lanes * group,
        ]
        rows, columns, depth = product.sizes
        by_rows = int(self.has_weights and 2 * rows * (columns + depth) >= columns * depth)
        sizes = [tasks, self.row_tiles, self.column_tiles, self.depth, "threads"]
        arguments = ", ".join(map(str, [*sizes, *limits, budget, 1, column_cost, by_rows]))
        return [
            f"const int threads = tw_threads(cx, {cycles}, {choices.thread_cycles});",
            f"const tw_blocking cut = args->cut = tw_block({arguments});",
        ]

    def area(self, name: str, words: str) -> str:
        self.areas[name] = words
        return name

    def depth_step(self) -> None:
        body, product, high, wide = self.body, self.product, self.high, self.wide
        rights = {term: self.right(term, at) for at, term in enumerate(product.rights)}
        if self.is_deep:
            rows = f"tw_ceildiv({self.row_tiles}, cut.row_blocks) * {high * len(product.operands)}"
            sums = self.area("sums", f"({self.depth} > cut.depth ? {rows} * block_width : 0)")
            body.add(f"uint32_t *partial = (uint32_t *){sums};")
        if self.streams and self.choices.prefetches:
            body.add(f"const int64_t slices = tw_max(1, (bottom - top) / {high});")
        with body.block(
            "for (int64_t row = top, high, band = 0; row < bottom; row += high, band++)"
        ):
            body.add(f"high = {self.bands.height('row')};")
            if self.nest.most_points > sweep.LONG_UNIT << 6:
                sweep.poll(body, f"(right - left) * deep * {high} / {FULL}")
            lefts = {
                term: self.bands.band(term, f"rows{at}") for at, term in enumerate(product.lefts)
            }
            bands = {
                term: self.area(f"band{at}", f"{high} * block_width")
                for at, term in enumerate(product.operands)
            }
            body.add("int64_t ahead = high;")
            with body.block(f"for (int64_t column = left; column < right; column += {wide})"):
                body.add(f"const int64_t wide = tw_min({wide}, right - column);")
                for term, (left, right) in product.operands.items():
                    self.tile(lefts[left], rights[right], bands[term], left, right)
            if not self.is_plain:
                with body.block("if (is_last)"):
                    store_rows(body, product, bands, "block_width", "row", "high", "left")
            elif not self.has_whole_vectors:
                with body.block(f"if (is_last && right % {FULL})"):
                    start = f"right - right % {wide}"
                    store_rows(body, product, bands, "block_width", "row", "high", start)

    def right(self, term: Term, at: int) -> Matrix:
        """Packs a right operand if that is needed, and gives its panel at `column`."""
        product, group = self.product, self.dot.group
        place = self.operands.in_place(term, product.column, "column")
        if term.access and any(jump.size % self.wide for jump in term.access.jumps):
            place = None  # its panels were made for another tile
        is_fit = self.has_whole_vectors and not self.choices.packs_right
        if place and place.pitch == "1" and (is_fit or is_in_panels(term.access)):
            if self.choices.packs_right:
                self.body.unmet["packs_right"] = "the weight is packed before the first call"
            return place
        if not self.choices.packs_right:
            self.body.unmet["packs_right"] = "its rows are not whole vectors of 32-bit words"
        panels = self.area(f"panels{at}", "block_width * panel_words")
        spare = self.area("spare", f"{FULL} * panel_words") if group > 1 else ""
        self.operands.panels(term, panels, spare, self.wide)
        return Matrix(f"{panels} + (column - left) * panel_words", "1", str(self.wide))

    def tile(
        self, left: Matrix, right: Matrix, band: str, left_term: Term, right_term: Term
    ) -> None:
        body, product, out = self.body, self.product, self.nest.out
        result = body.position(out, {product.row: "row", product.column: "column"})
        out_pitch = body.number(out.step(product.row))
        to, to_pitch = f"(uint32_t *){band} + (column - left)", "block_width"
        if self.is_plain and self.has_whole_vectors:
            to, to_pitch = result, out_pitch
        elif self.is_plain:
            to = f"(wide % {FULL} ? {to} : {result})"
            to_pitch = f"(wide % {FULL} ? {to_pitch} : {out_pitch})"
        earlier, fetched = "0", [f"(char *)({result})", f"{out_pitch} * {out.dtype.itemsize}LL"]
        if self.is_deep:
            earlier = f"k ? ({spelling.vector_type(self.dot.total)} *)partial : 0"
            to, to_pitch = f"is_last ? {to} : partial", f"is_last ? {to_pitch} : {self.wide}"
            fetched = [
                f"is_last ? {fetched[0]} : (char *)partial",
                f"is_last ? {fetched[1]} : {4 * self.wide}",
            ]
        arguments = [
            f"{self.operands.words}, high, {left.start}, {left.pitch}, {right.start}, {right.step}",
            f"{earlier}, {to}, {to_pitch}",
        ]
        if self.choices.prefetches:
            soon = self.next_weights(right_term) or f"{self.next_row(left_term, left)}, 4"
            arguments += [*fetched, soon]
        lines = ",\n".join(arguments).split("\n")
        body.add(f"{self.choose_tile(left, right)}(", *(f"  {line}" for line in lines), ");")
        if self.is_deep:
            body.add(f"partial += {self.high * self.wide};")

    def next_row(self, term: Term, left: Matrix) -> str:
        """Each of the first calls in a band fetches one row of the next band."""
        product, present = self.product, f"(char *)({left.start})"
        if (source := product.source(term)) is None or source.step(product.depth) != 1:
            return present
        soon = self.body.position(source, {product.row: "(row + ahead - 1)", product.depth: "k"})
        return f"ahead++ < high + {self.high} ? (char *)({soon}) : {present}"

    def next_weights(self, term: Term) -> str:
        """Each band fetches its slice of the panel that takes this one's place in the next block,
        which the first band of that block would otherwise have to wait for."""
        product, source = self.product, self.product.source(term)
        if not (self.streams and source and is_in_panels(source)):
            return ""
        at = {
            product.column: "(is_last ? column + right - left : column)",
            product.depth: "(is_last ? 0 : k + deep)",
        }
        step = f"tw_ceildiv({self.panel_row_bytes(term)}, slices)"
        panel = f"(char *)({self.body.position(source, at)})"
        return f"{panel} + band * {step} * {self.operands.words}, {step}"

    def panel_row_bytes(self, term: Term) -> int:
        source = self.product.source(term)
        return self.wide * self.dot.group * (source.dtype.itemsize if source else 4)

    def fetches(self, unroll: int) -> int:
        """In each trip of a tile's loop: enough for a slice of the next weights to miss no line."""
        rows, choices = self.nest.extents[self.product.row], self.choices
        if not (choices.prefetches and self.streams):
            return int(choices.prefetches)
        slices = (
            max(1, min(rows, choices.block_rows // 2) // self.high) if isinstance(rows, int) else 1
        )
        lines = -(-self.panel_row_bytes(self.product.rights[0]) // slices) * unroll / LINE_BYTES
        return min(math.ceil(lines), 2 * unroll)

    def heights(self) -> dict[int, int]:
        """The heights of the tiles that are needed, and the fewest rows that each may be given."""
        rows, high, third = self.nest.extents[self.product.row], self.high, self.third
        if not isinstance(rows, int):
            return {min(top + third, high): top + 1 for top in range(0, high, third)}
        rest = rows % high
        needed = {rest, high if rows >= high else 0}
        if rows > high and 0 < rest <= third:
            needed |= {high - third, rest + third}
        return {height: height for height in sorted(needed - {0}) or [high]}

    def unrolls_evenly(self, unroll: int) -> bool:
        """Each step along the depth but the last is a whole number of vectors."""
        depth = self.nest.extents[self.product.depth]
        return self.isa.lanes % unroll == 0 and sym.is_multiple(depth, unroll * self.dot.group)

    def choose_tile(self, left: Matrix, right: Matrix) -> str:
        """A register tile for `high` by `wide`: a shorter or a narrower one at the edges."""
        choices, lanes, full = self.choices, self.isa.lanes, self.choices.tile_vectors
        strides = _constant(left.pitch), int(left.step), _constant(right.step)

        def call(rows: int, least: int, vectors: int) -> str:
            is_main = vectors == full and rows > self.third
            unroll = choices.unroll if is_main else 1
            if left.run and is_main:  # a divisor leaves no steps over
                evenly = (n for n in (unroll, 3, 5, 7, 2) if left.run % n == 0)
                unroll = left.run if left.run <= _SHORT_RUN else next(evenly, unroll)
            is_even = left.run % unroll == 0 if left.run else self.unrolls_evenly(unroll)
            tile = Tile(
                self.dot,
                lanes,
                rows,
                least,
                vectors,
                full,
                *strides,
                unroll,
                self.fetches(unroll),
                choices.panel_lookahead,
                unroll > 1 and not is_even,
                self.is_deep,
                left.run,
            )
            self.body.helpers[tile.name] = tile.source()
            return tile.name

        columns, heights = self.nest.extents[self.product.column], self.heights()
        narrow = [*range(1, full)]
        if isinstance(columns, int):
            narrow = [size for size in narrow if 0 < columns % self.wide <= size * lanes][:1]
        *shorter, tallest = heights
        least = min(heights.values())
        options = [f"wide <= {size * lanes} ? {call(tallest, least, size)} : " for size in narrow]
        options += [f"high <= {rows} ? {call(rows, heights[rows], full)} : " for rows in shorter]
        return f"({''.join(options)}{call(tallest, heights[tallest], full)})"
