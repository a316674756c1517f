"""Loads, stores, atomics, fences and address conversions."""

from __future__ import annotations

from tilewright.ptxsim.encoding import COMBINE, FEATURE, FLAG, SPACE, TYPE_MASK, Type, bits_of
from tilewright.ptxsim.faults import Unsupported
from tilewright.ptxsim.opcodes.form import (
    ADDRESS,
    BITS,
    INTEGERS,
    LONG,
    PREDICATE,
    REALS,
    SCOPES,
    WORD,
    Form,
    Opcode,
    Slot,
    decodes,
    values,
)

SHARED = "shared shared::cta shared::cluster"
_SPACES = f"global local const param param::entry param::func {SHARED}"
_TYPES = f"b8 u8 s8 {BITS} {INTEGERS} f32 f64"
_EVICTIONS = "evict_normal evict_unchanged evict_first evict_last no_allocate"
_MOST_BYTES = 32


def cache_policy(op: Opcode) -> tuple[Slot, ...]:
    """Takes the hints about caching, which change no value. One of them adds an operand."""
    for level in ("L1", "L2"):
        op.take([f"{level}::{eviction}" for eviction in _EVICTIONS.split()])
    op.take("L2::64B L2::128B L2::256B")
    return (LONG,) if op.take("L2::cache_hint") else ()


def _data(op: Opcode, types: str) -> Slot:
    slot = Slot(op.type(types), length=op.vector())
    if slot.length * bits_of(slot.type) > 8 * _MOST_BYTES:
        raise Unsupported(f"`{op.text}` moves more than {_MOST_BYTES} bytes")
    return slot


@decodes("ld ldu st")
def _load_or_store(op: Opcode) -> Form:
    flags = op.flags("volatile")
    if op.take("relaxed release" if op.name == "st" else "relaxed acquire"):
        op.need(SCOPES)
        flags |= FLAG["atomic"]
    op.take("weak")
    op.take("wb cg cs wt" if op.name == "st" else "ca cg cs lu cv")
    if op.name == "ld" and op.take("nc"):
        flags |= FLAG["noncoherent"]
    space, data, policy = op.space(_SPACES), _data(op, _TYPES), cache_policy(op)
    fields = {"type": data.type, "count": data.length, "space": space, "flags": flags}
    if op.name == "st":
        return Form("store", (), (ADDRESS, data, *policy), **fields)
    return Form("load", (data,), (ADDRESS, *policy), **fields)


@decodes("atom red")
def _atomic(op: Opcode) -> Form:
    op.take("relaxed acquire release acq_rel")
    op.take(SCOPES)
    op.take("noftz")
    mode, data = op.need(COMBINE), _data(op, f"{BITS} {INTEGERS} {REALS}")
    return Form(
        "atomic",
        (data,) if op.name == "atom" else (),
        (ADDRESS, *[data] * (2 if mode == "cas" else 1), *cache_policy(op)),
        data.type & TYPE_MASK,
        mode=COMBINE[mode],
        space=op.space(f"global {SHARED}"),
        count=data.length,
    )


@decodes("prefetch prefetchu")
def _prefetch(op: Opcode) -> Form:
    op.space("global local const param")
    op.need("L1 L2 L2::evict_last L2::evict_normal tensormap")
    return Form("nothing", (), (ADDRESS,))


@decodes("createpolicy.fractional")
def _create_policy(op: Opcode) -> Form:
    """A policy is opaque, and changes no value."""
    cache_policy(op)
    cache_policy(op)
    return Form("move", values(op.type("b64")), (op.optional(1, Slot(Type.F32)),))


@decodes("cvta")
def _convert_address(op: Opcode) -> Form:
    handler = "from_generic" if op.take("to") else "to_generic"
    type = op.type("u64")
    return Form(handler, values(type), values(type), type, space=_named_space(op))


@decodes("isspacep")
def _is_in_space(op: Opcode) -> Form:
    return Form("in_space", (PREDICATE,), (LONG,), LONG.type, space=_named_space(op))


def _named_space(op: Opcode) -> int:
    space = op.space(_SPACES)
    if space == SPACE["generic"]:
        raise Unsupported(f"`{op.text}` names no state space")
    return space


@decodes("mapa getctarank")
def _cluster_address(op: Opcode) -> Form:
    op.take("shared::cluster")
    address = Slot(op.type("u32 u64"))
    if op.name == "mapa":
        return Form("map_rank", (address,), (address, WORD))
    return Form("rank_of", (WORD,), (address,))


@decodes("fence membar")
def _fence(op: Opcode) -> Form:
    op.take("mbarrier_init")
    op.take("sc acq_rel acquire release")
    op.take("sync_restrict::shared::cta sync_restrict::shared::cluster")
    op.need(f"{SCOPES} gl")
    return Form("fence")


@decodes("fence.proxy.async")
def _proxy_fence(op: Opcode) -> Form:
    space = op.space("global shared::cta shared::cluster")
    return Form("fence_proxy", space=space, features=FEATURE["async_proxy"])
