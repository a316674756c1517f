"""Splits a kernel into a producer warp and its consumers. The producer follows the same loops."""

from __future__ import annotations

from collections.abc import Callable

from tilewright import sym
from tilewright.backends.cuda.architectures import BLOCK_REGISTERS, WARPGROUP
from tilewright.backends.cuda.code import Compound, CudaStatement, Line
from tilewright.backends.cuda.hopper.feed import Ring, TmaLoad
from tilewright.backends.cuda.hopper.tensor_maps import TmaBox, each_panel
from tilewright.ir import LOOP, Node, Region
from tilewright.layout.threads import WARP

_PRODUCER_REGISTERS = 40


def block_threads(consumers: int) -> int:
    """Registers are traded between whole warpgroups, and one consumer needs no more of them."""
    return consumers + (WARP if consumers == WARPGROUP else WARPGROUP)


def specialize(ring: Ring, body: Region, statement: Callable[[Node], None]) -> list[CudaStatement]:
    """The whole kernel, around the consumers' statements so far. `statement` writes one."""
    code, consumers = ring.code, ring.code.body
    code.body, code.known = [], type(code.known)()
    with code.block(f"if (tid == {code.threads})"):
        many, (code.threads, code.tid) = (code.threads, code.tid), (1, 0)
        _follow(ring, body, statement)
        code.threads, code.tid = many
    producer, threads = code.body, block_threads(code.threads)
    if threads % WARPGROUP == 0:
        total = BLOCK_REGISTERS // threads // 8 * 8 * threads // WARPGROUP
        each = min(232, (total - _PRODUCER_REGISTERS) // (code.threads // WARPGROUP) // 8 * 8)
        producer.insert(0, Line(f"tw_give_up_registers<{_PRODUCER_REGISTERS}>();"))
        consumers.insert(0, Line(f"tw_claim_registers<{each}>();"))
    for role in (producer, consumers) if ring.cluster > 1 else ():
        role.append(Line("tw_sync_cluster();  // the other block may still signal this one"))
    barriers = f"shared + {code.name(ring.barriers)}"
    return [
        Line(f"tw_ring<{ring.stages}, {ring.cluster}> ring{{{barriers}}};"),
        Line(f"if (tid == 0) ring.set_up({code.threads // WARP});"),
        Line("tw_sync_cluster();" if ring.cluster > 1 else "__syncthreads();"),
        Compound(f"if (warpgroup == {code.threads // WARPGROUP})", body=producer),
        Compound("else", body=consumers),
    ]


def _follow(ring: Ring, region: Region, statement: Callable[[Node], None]) -> None:
    code = ring.code
    for node in (node for node in region.nodes if node in ring.follows):
        code.span, code.loads.at = node.span, node
        if not node.results and not node.regions:
            statement(node)
        for at, inner in enumerate(node.regions):
            if node not in ring.loops and ring.follows.isdisjoint(inner.nodes):
                continue
            with code.block(
                code.loop_header(node) if node.op is LOOP else code.arm_header(node, at)
            ):
                _follow(ring, inner, statement)
                if loads := ring.loops.get(node):
                    size = sum(load.box.rows * load.tile.pitch for load in loads)
                    code.line(f"ring.wait_until_empty({size});")
                    for load in loads:
                        _copy(ring, load)
                    code.line("ring.advance();")


def _copy(ring: Ring, load: TmaLoad) -> None:
    """A tile that both blocks of a cluster need is loaded half by each, and sent to both."""
    code, tile, start = ring.code, load.tile, ring.slot * load.tile.stage_stride
    map, (column, row, *others) = load.box
    code.span = load.value.node.span if load.value.node else None
    is_common = bool(ring.apart) and sym.free_vars(load.box.coordinates).isdisjoint(ring.apart)
    if (
        is_common := is_common
        and tile.rows % 16 == 0
        and map.box[1] == load.box.rows
        and max(map.steps) == 1
    ):
        code.loads.multicast.add(load.value.node)
        half = code.indices.own("ring.rank()", 1) * (tile.rows // 2)
        map = map._replace(box=(map.box[0], tile.rows // 2, *map.box[2:]))
        row, start = row + half, start + half * tile.panel
    call = f"tw_load_box<{str(is_common).lower()}>({{}}, ring.full(), {{}});"
    code.line(each_panel(code, call, tile, start, TmaBox(map, (column, row, *others))))
