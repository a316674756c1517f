"""Where the bits of each code of a block lie, among the 32-bit words of one column.

A bound weight is packed as suits the kernel. The words of an argument are used as they are: each
bit of each code is traced back through the program's shifts and masks, to its place in memory.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from tilewright import sym
from tilewright.backends.cpu.quantized.codes import Coded
from tilewright.ir import DType
from tilewright.lower.nest import CONSTANT, INDEX, LOAD, Access, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import NIBBLE
from tilewright.sym import Int


class Field(NamedTuple):
    """`width` bits from bit `shift` of a word are those of a code from bit `to` on."""

    word: int
    shift: int
    width: int
    to: int


class Run(NamedTuple):
    """Adjacent words in memory, from `skip` bytes after what `load` reads at `position`."""

    load: Term
    position: int
    skip: int
    words: int


class Fields(NamedTuple):
    codes: Sequence[Sequence[Field]]
    flips: Sequence[int]
    """For each word, the bits that are stored inverted."""
    runs: Sequence[Run] = ()
    """Where the words are, if they are an argument's."""

    def order(self, group: int, slots: int) -> tuple[int, ...]:
        """A group's positions, such that one shift and mask is apt to give each `slots` of them."""

        def rank(position: int) -> tuple[int, ...]:
            word, shift, _, _ = self.codes[position][0]
            return word, shift % (32 // slots), shift

        return tuple(sorted(range(group), key=rank if self.runs else None))

    def in_one_word(self, position: int) -> tuple[int, int] | None:
        """The word and the shift of a code whose bits lie together."""
        first, *others = self.codes[position]
        return None if others else (first.word, first.shift)

    def spread(self, positions: Sequence[int]) -> str:
        """C for a word that holds these codes, evenly spaced. Word `n` is the variable `wn`."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for slot, position in enumerate(positions):
            for word, shift, width, to in self.codes[position]:
                to += slot * 32 // len(positions)
                masks[word, shift - to] |= (1 << width) - 1 << to
        parts = (
            f"(w{word} {'>>' if by >= 0 else '<<'} {abs(by)} & {mask:#x})"
            for (word, by), mask in masks.items()
        )
        return f"(tw_vi)({' | '.join(parts)})"


def packed_fields(bits: int, length: int, slots: int) -> Fields:
    """Each `slots` codes in a row are evenly spaced in a word. A slot takes as many whole codes as
    it can, and the bits that several words have to spare make up one more."""
    size, word, shift = 32 // slots, 0, 0
    spare: list[tuple[int, int]] = []
    codes: list[list[Field]] = []
    while len(codes) < length:
        if len(spare) >= bits:
            own, spare = spare[:bits], spare[bits:]
        else:
            own, shift = [(word, shift + at) for at in range(bits)], shift + bits
            if shift + bits > size:
                spare += [(word, at) for at in range(shift, size)]
                word, shift = word + 1, 0
        codes += [_fields([(x, at + slot * size) for x, at in own]) for slot in range(slots)]
    return Fields(codes, [0] * word)


def _fields(places: Sequence[tuple[int, int]]) -> list[Field]:
    """From the word and the shift of each bit of a code."""
    runs = itertools.groupby(enumerate(places), lambda bit: (bit[1][0], bit[1][1] - bit[0]))
    spans = ((word, by, [to for to, _ in run]) for (word, by), run in runs)
    return [Field(word, by + own[0], len(own), own[0]) for word, by, own in spans]


class _Stored(NamedTuple):
    """Bit `number` of a stream, which is the memory that some loads walk through together."""

    stream: int
    number: int
    is_flipped: bool = False


_Bit: TypeAlias = "_Stored | int | None"
"""None is not known."""


def traced_fields(coded: Coded, length: int, depth: int, column: int) -> Fields | None:
    """None unless the codes are bits of whole words, in the same places for every block."""
    codes: list[list[_Stored]] = []
    starts: dict[Hashable, tuple[int, Run]] = {}
    for position in range(length):
        tracer = _Tracer(position, length, depth, column, starts)
        bits = tracer.bits(coded.code)[: coded.bits]
        bits[-1] = _flipped(bits[-1]) if coded.low else bits[-1]
        codes.append([bit for bit in bits if isinstance(bit, _Stored)])
        if len(codes[-1]) < coded.bits:
            return None
    used = {(bit.stream, bit.number // 8) for code in codes for bit in code}
    places: dict[tuple[int, int], tuple[int, int]] = {}
    runs: list[Run] = []
    for stream, start in starts.values():
        own = sorted(byte for source, byte in used if source == stream)
        for at in range(0, len(own), 4):
            if own[at : at + 4] != [*range(own[at], own[at] + 4)]:
                return None
            word = len(places) // 4
            places.update({(stream, own[at] + byte): (word, 8 * byte) for byte in range(4)})
            if at and own[at - 1] + 1 == own[at]:
                runs[-1] = runs[-1]._replace(words=runs[-1].words + 1)
            else:
                runs.append(start._replace(skip=start.skip + own[at]))
    flips: dict[tuple[int, int], bool] = {}
    fields = []
    for code in codes:
        bytes = (places[bit.stream, bit.number // 8] for bit in code)
        own_places = [(x, at + bit.number % 8) for (x, at), bit in zip(bytes, code, strict=True)]
        for place, bit in zip(own_places, code, strict=True):
            if flips.setdefault(place, bit.is_flipped) != bit.is_flipped:
                return None
        fields.append(_fields(own_places))
    masks = [0] * (len(places) // 4)
    for (word, shift), is_flipped in flips.items():
        masks[word] |= is_flipped << shift
    return Fields(fields, masks, runs)


def _flipped(bit: _Bit) -> _Bit:
    if isinstance(bit, _Stored):
        return bit._replace(is_flipped=not bit.is_flipped)
    return None if bit is None else 1 - bit


def _sized(bits: list[_Bit], source: DType, size: int) -> list[_Bit]:
    return (bits + [bits[-1] if source.kind == "signed" else 0] * size)[:size]


def _value(bits: Sequence[_Bit], dtype: DType = DType.u64) -> int | None:
    known = [bit for bit in bits if isinstance(bit, int)]
    if len(known) < len(bits):
        return None
    number = sum(bit << at for at, bit in enumerate(known))
    return number - (known[-1] << len(known)) * (dtype.kind == "signed")


def _either(a: _Bit, b: _Bit) -> _Bit:
    return b if a == 0 else a if b == 0 else 1 if 1 in (a, b) else None


_BITWISE = {
    ew.BIT_AND: lambda a, b: _flipped(_either(_flipped(a), _flipped(b))),
    ew.BIT_OR: _either,
    ew.BIT_XOR: lambda a, b: _flipped(b) if a == 1 else _flipped(a) if b == 1 else _either(a, b),
}


class _Tracer:
    """The bits of terms at one position of any block, lowest first."""

    def __init__(
        self,
        position: int,
        length: int,
        depth: int,
        column: int,
        starts: dict[Hashable, tuple[int, Run]],
    ) -> None:
        self.position, self.length, self.depth, self.column = position, length, depth, column
        self.starts = starts
        """The number of each stream, and where its byte 0 is."""
        self.known: dict[Term, list[_Bit]] = {}

    def bits(self, term: Term) -> list[_Bit]:
        if term not in self.known:
            self.known[term] = self.traced(term) or [None] * term.dtype.bits
        return [*self.known[term]]

    def moved(self, access: Access, position: int) -> Int:
        return position * access.step(self.depth) + sum(
            position // jump.size * jump.stride for jump in access.jumps
        )

    def is_periodic(self, access: Access, may_skip: bool) -> bool:
        """Whether each block moves alike. One that `may_skip` may start anywhere."""
        return not access.guards and all(
            jump.counts(self.depth)
            and (self.length % jump.size == 0 or (may_skip and jump.size % self.length == 0))
            for jump in access.jumps
        )

    def traced(self, term: Term) -> list[_Bit] | None:
        op, access, size = term.op, term.access, term.dtype.bits

        def constant(number: int, known: int = size) -> list[_Bit]:
            return [number >> at & 1 if at < known else None for at in range(size)]

        if op is NIBBLE:
            word, count = self.bits(term.args[1]), term.args[1].dtype.bits // 4
            at = _value(self.bits(term.args[0])[: count.bit_length() - 1])
            return None if at is None else _sized(word[4 * at : 4 * at + 4], term.dtype, size)
        is_number = term.dtype.is_float and op not in (LOAD, ew.REINTERPRET)
        if is_number or any(arg.dtype.is_float for arg in term.args):
            return None
        if op is CONSTANT and isinstance(term.value, int):
            return constant(term.value)
        if op is INDEX and access and access.axes <= {self.depth}:
            first, stride = (self.moved(access, at) for at in (self.position, self.length))
            first += access.offset
            if isinstance(first, int) and isinstance(stride, int):
                known = (stride & -stride).bit_length() - 1 if stride else size
                return constant(first, known) if self.is_periodic(access, False) else None
        if op is LOAD and access and self.is_periodic(access, True):
            return self.loaded(term, access)
        return self.computed(term) if isinstance(op, ew.Elementwise) and not term.check else None

    def loaded(self, term: Term, access: Access) -> list[_Bit] | None:
        indices = (x.access for arg in term.args for x in arg.walk() if x.access)
        if any(not index.axes.isdisjoint({self.depth, self.column}) for index in indices):
            return None
        place, size = access.offset + self.moved(access, self.position), term.dtype.itemsize
        fixed = sym.terms_of(place).get((), 0)
        key = access._replace(offset=place - fixed), term.args, term.value
        first = len(self.starts), Run(term, self.position, -fixed * size, 1)
        stream, _ = self.starts.setdefault(key, first)
        return [_Stored(stream, 8 * fixed * size + at) for at in range(term.dtype.bits)]

    def computed(self, term: Term) -> list[_Bit] | None:
        op, dtype, size = term.op, term.dtype, term.dtype.bits
        assert isinstance(op, ew.Elementwise)
        first, *others = args = [*map(self.bits, term.args)]
        values = [_value(bits, arg.dtype) for bits, arg in zip(args, term.args, strict=True)]
        if op in (ew.CAST, ew.REINTERPRET):
            return None if dtype is DType.bool else _sized(first, term.args[0].dtype, size)
        if op is ew.WHERE:
            return None if values[0] is None else others[0 if values[0] else 1]
        if op in _BITWISE:
            return [*map(_BITWISE[op], *args)]
        by = values[-1]
        if op is ew.MUL and by and by > 0 and by.bit_count() == 1:
            op, by = ew.SHIFT_LEFT, by.bit_length() - 1
        if op is ew.SHIFT_LEFT and by is not None and 0 <= by < size:
            return [0] * by + first[: size - by]
        if op is ew.SHIFT_RIGHT and by is not None and 0 <= by < size:
            return _sized(first[by:], dtype, size)
        if op in _ARITHMETIC and values[0] is not None and by is not None:
            return [_ARITHMETIC[op](values[0], by) >> at & 1 for at in range(size)]
        is_disjoint = op is ew.ADD and all(0 in pair for pair in zip(*args, strict=True))
        return [*map(_either, *args)] if is_disjoint else None


_ARITHMETIC = {
    ew.ADD: operator.add,
    ew.SUB: operator.sub,
    ew.MUL: operator.mul,
    ew.CMP_EQ: operator.eq,
    ew.CMP_LT: operator.lt,
}
