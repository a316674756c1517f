"""Splits a kernel into a producer warp and its consumers. The producer follows the same loops, and
so do the warps that issue `tcgen05`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilewright import sym
from tilewright.backends.cuda.architectures import BLOCK_REGISTERS, WARPGROUP
from tilewright.backends.cuda.blackwell.tensor_memory import Script, TensorMemory
from tilewright.backends.cuda.code import Compound, CudaStatement, Line
from tilewright.backends.cuda.tma.feed import Ring, TmaLoad
from tilewright.backends.cuda.tma.tensor_maps import TmaBox, each_panel
from tilewright.ir import LOOP, Node, Region
from tilewright.layout.threads import WARP

_PRODUCER_REGISTERS = 40


def block_threads(consumers: int, issuers: int = 0) -> int:
    """Registers are traded between whole warpgroups, and one consumer needs no more of them."""
    return consumers + (WARP * (1 + issuers) if consumers == WARPGROUP else WARPGROUP)


def specialize(
    ring: Ring, memory: TensorMemory | None, body: Region, statement: Callable[[Node], None]
) -> list[CudaStatement]:
    """The whole kernel, around the consumers' statements so far. `statement` writes one."""
    code, consumers, threads = ring.code, ring.code.body, ring.code.threads
    code.body, code.known = [], type(code.known)()
    many, (code.threads, code.tid) = (threads, code.tid), (1, 0)
    for at, scripts in enumerate(memory.scripts.values() if memory else (), 1):
        leads = " && blockIdx.x % 2 == 0" * ring.is_paired
        with code.block(f"if (warp == {threads // WARP + at}{leads} && tw_is_elected())"):
            _follow(ring, body, statement, scripts)
    # Where one thread is elected, Blackwell's assembler needs no loop over threads for each copy.
    is_elected = ring.architecture.feeds_mma
    elected = f"warp == {threads // WARP} && tw_is_elected()"
    with code.block(f"if ({elected if is_elected else f'tid == {threads}'})"):
        _follow(ring, body, statement, None)
    code.threads, code.tid = many
    producer = code.body
    if (whole := block_threads(threads)) % WARPGROUP == 0:
        total = BLOCK_REGISTERS // whole // 8 * 8 * whole // WARPGROUP
        each = min(232, (total - _PRODUCER_REGISTERS) // (threads // WARPGROUP) // 8 * 8)
        producer.insert(0, Line(f"tw_give_up_registers<{_PRODUCER_REGISTERS}>();"))
        consumers.insert(0, Line(f"tw_claim_registers<{each}>();"))
    for role in (producer, consumers) if ring.cluster > 1 else ():
        role.append(Line("tw_sync_cluster();  // the other block may still signal this one"))
    before, after, first = memory.set_up() if memory else ([], [], "")
    barriers, blocks = f"shared + {code.name(ring.barriers)}", 1 if ring.is_paired else ring.cluster
    opening = [
        f"const int warp = __shfl_sync(0xffffffff, tid / {WARP}, 0);" * is_elected,
        *before,
        f"tw_ring<{ring.stages}, {blocks}> ring{{{barriers}}};",
        f"if (tid == 0) ring.set_up({memory.arrivals() if memory else threads // WARP});",
        "tw_sync_cluster();" if ring.cluster > 1 else "__syncthreads();",
        *after,
    ]
    return [
        *map(Line, opening),
        Compound(f"if (warpgroup == {threads // WARPGROUP})", body=producer),
        Compound("else", body=[Line(first), *consumers]),
    ]


def _follow(
    ring: Ring,
    region: Region,
    statement: Callable[[Node], None],
    scripts: Mapping[Node, Script] | None,
) -> None:
    """As an issuer with these scripts, or else as the loader."""
    code = ring.code
    for node in (node for node in region.nodes if node in ring.follows):
        code.span, code.loads.at = node.span, node
        if not node.results and not node.regions:
            statement(node)
        script = (scripts or {}).get(node, Script())
        code.body += map(Line, script.before)
        for at, inner in enumerate(node.regions):
            if node not in ring.loops and ring.follows.isdisjoint(inner.nodes):
                continue
            with code.block(
                code.loop_header(node) if node.op is LOOP else code.arm_header(node, at)
            ):
                _follow(ring, inner, statement, scripts)
                code.body += map(Line, script.trip)
                if scripts is None and (loads := ring.loops.get(node)):
                    _fill(ring, loads)
        code.body += map(Line, script.after)


def _fill(ring: Ring, loads: Sequence[TmaLoad]) -> None:
    code, size = ring.code, sum(load.box.rows * load.tile.pitch for load in loads)
    if ring.is_paired:  # the first block's barrier counts the bytes of both
        code.line(f"if (blockIdx.x % 2 == 0) ring.wait_until_empty({2 * size});")
        code.line("else tw_wait_for_phase(ring.full() + 8, ring.phase ^ 1);")
    else:
        code.line(f"ring.wait_until_empty({size});")
    for load in loads:
        _copy(ring, load)
    code.line("ring.advance();")


def _copy(ring: Ring, load: TmaLoad) -> None:
    """A tile that both blocks of a cluster need is loaded half by each, and sent to both."""
    code, tile, start = ring.code, load.tile, ring.slot * load.tile.stage_stride
    map, (column, row, *others), pieces = load.box
    code.span = load.value.node.span if load.value.node else None
    mode, barrier = "TW_OWN" if ring.architecture.has_clusters else "TW_NO_CLUSTERS", "ring.full()"
    is_common = ring.apart and sym.free_vars(load.box.coordinates).isdisjoint(ring.apart)
    if ring.is_paired:
        mode, barrier = "TW_PAIRED", f"tw_in_leader({barrier})"
    elif is_common and tile.rows % 16 == 0 and map.box[1] == load.box.rows and max(map.steps) == 1:
        code.loads.multicast.add(load.value.node)
        half = code.indices.own("ring.rank()", 1) * (tile.rows // 2)
        map = map._replace(box=(map.box[0], tile.rows // 2, *map.box[2:]))
        mode, row, start = "TW_BOTH", row + half, start + half * tile.panel
    call = f"tw_load_box<{mode}>({{}}, {barrier}, {{}});"
    code.line(each_panel(code, call, tile, start, TmaBox(map, (column, row, *others), pieces)))
