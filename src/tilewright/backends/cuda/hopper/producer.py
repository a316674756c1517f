"""Splits a kernel into a producer warp and its consumers. The producer follows the same loops."""

from __future__ import annotations

from collections.abc import Collection

from tilewright import sym
from tilewright.backends.cuda import spelling
from tilewright.backends.cuda.architectures import BLOCK_REGISTERS, WARPGROUP
from tilewright.backends.cuda.code import Compound, CudaStatement, KernelCode, Line
from tilewright.backends.cuda.hopper.feed import Ring, TmaLoad
from tilewright.backends.cuda.lowering.tiles import LET, global_view
from tilewright.cost import work
from tilewright.ir import BRANCH, LOOP, READ_INDEX, Region
from tilewright.layout.threads import WARP
from tilewright.sym import Var

_PRODUCER_REGISTERS = 40


def block_threads(consumers: int) -> int:
    """Registers are traded between whole warpgroups, and one consumer needs no more of them."""
    return consumers + (WARP if consumers == WARPGROUP else WARPGROUP)


def specialize(ring: Ring, body: Region, apart: Collection[Var]) -> list[CudaStatement]:
    """The whole kernel, around the consumers' statements so far. `apart` are the variables that
    differ between the blocks of a cluster."""
    code, consumers = ring.code, ring.code.body
    code.body, code.known = [], type(code.known)()
    with code.block(f"if (tid == {code.threads})"):
        _Producer(code, ring, apart).region(body)
    producer, threads = code.body, block_threads(code.threads)
    if threads % WARPGROUP == 0:
        total = BLOCK_REGISTERS // threads // 8 * 8 * threads // WARPGROUP
        each = min(232, (total - _PRODUCER_REGISTERS) // (code.threads // WARPGROUP) // 8 * 8)
        producer.insert(0, Line(f"tw_give_up_registers<{_PRODUCER_REGISTERS}>();"))
        consumers.insert(0, Line(f"tw_claim_registers<{each}>();"))
    for role in (producer, consumers) if ring.cluster > 1 else ():
        role.append(Line("tw_sync_cluster();  // the other block may still signal this one"))
    return [
        Line(ring.declaration()),
        Line(f"if (tid == 0) ring.set_up({ring.warps});"),
        Line("tw_sync_cluster();" if ring.cluster > 1 else "__syncthreads();"),
        Compound(f"if (warpgroup == {code.threads // WARPGROUP})", body=producer),
        Compound("else", body=consumers),
    ]


class _Producer:
    def __init__(self, code: KernelCode, ring: Ring, apart: Collection[Var]) -> None:
        self.code, self.ring, self.apart = code, ring, apart

    def feeds(self, region: Region) -> bool:
        return any(node in self.ring.loops for node in region.walk())

    def region(self, region: Region) -> None:
        code = self.code
        for node in region.nodes:
            code.span, attrs = node.span, node.attrs
            if node.op is LET:
                code.bind(attrs["var"], code.text(attrs["value"]))
            elif node.op is READ_INDEX and (view := global_view(node.operands[0])):
                code.traffic.at = node
                code.traffic.note(work.Load(view, node.operands[0].type))
                buffer = f"tw_as<{spelling.stored_type(view.dtype)}>({code.name(view.buffer)})"
                code.bind(attrs["var"], f"{buffer}[{code.text(view.offset)}]")
            elif node.op is BRANCH:
                for header, arm in zip(code.branch_headers(node), node.regions, strict=True):
                    if self.feeds(arm):
                        with code.block(header):
                            self.region(arm)
            elif node.op is LOOP and (node in self.ring.loops or self.feeds(node.regions[0])):
                with code.block(code.loop_header(node)):
                    if loads := self.ring.loops.get(node):
                        self.fill(loads)
                    else:
                        self.region(node.regions[0])

    def fill(self, loads: list[TmaLoad]) -> None:
        code = self.code
        code.line(f"ring.wait_until_empty({sum(x.tile.rows * x.tile.pitch for x in loads)});")
        for load in loads:
            code.span = load.value.node.span if load.value.node else None
            self.copy(load)
        code.line("ring.advance();")

    def copy(self, load: TmaLoad) -> None:
        """A tile that both blocks of a cluster need is loaded half by each, and sent to both."""
        code, ring, tile = self.code, self.ring, load.tile
        map, (column, row, *others) = load.box
        is_common = ring.cluster > 1 and sym.free_vars(load.box.coordinates).isdisjoint(self.apart)
        start = ring.slot * tile.stage_stride
        if is_common := is_common and tile.rows % 16 == 0:
            code.traffic.multicast.add(load.value.node)
            half = code.indices.own("ring.rank()", 1) * (tile.rows // 2)
            map = map._replace(box=(map.box[0], tile.rows // 2, *map.box[2:]))
            row, start = row + half, start + half * tile.panel
        name = code.tensor_map(map)

        def statement(i: sym.Int) -> str:
            target = f"shared + {code.name(tile)} + {code.text(start + i * tile.rows * tile.panel)}"
            at = ", ".join(code.text(x) for x in (column + i * map.box[0], row, *others))
            return f"tw_load_box<{str(is_common).lower()}>({target}, ring.full(), {name}, {at});"

        code.line(code.each(tile.pitch // tile.panel, statement))
