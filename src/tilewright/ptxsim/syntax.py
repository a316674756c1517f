"""PTX text to declarations and statements. Operands stay text."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.ptxsim.faults import Fault, Location, Unsupported

Position = tuple[int, int]  # the number of a source file, and a line in it


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    ptx_line: int
    position: Position | None


class Label(NamedTuple):
    name: str
    targets: list[str] | None = None  # of `.branchtargets`


class RegisterDecl(NamedTuple):
    names: list[tuple[str, int | None]]  # `%r<9>`, as ("%r", 9), stands for %r0 to %r8
    bits: int


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    alignment: int
    size: int | None  # in bytes; dynamic shared memory has none
    values: list[str]
    ptx_line: int


Statement = Instruction | Label | RegisterDecl | Variable | str  # "{" and "}" bound a scope


@dataclass
class PtxFunction:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    attributes: dict[str, list[int]]
    body: list[Statement] | None


@dataclass
class PtxProgram:
    target: str = ""
    files: dict[int, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, PtxFunction] = field(default_factory=dict)


_NAME = r"[A-Za-z_$%][\w$]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.S)
_TOP_LEVEL = re.compile(
    rf"""\s*(?:
        \.version\s+[\d.]+ | \.address_size\s+64 | \.pragma\s[^;]*; | \.section\s[^{{]*\{{[^}}]*\}}
      | \.target\s+(?P<target>\w+)(?:\s*,\s*\w+)*
      | \.file\s+(?P<file>\d+)\s+(?P<path>{_STRING})(?:\s*,\s*\d+)*
      | (?:\.(?:visible|extern|weak|common)\s+)*(?:
            \.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})
            \s*(?:\((?P<parameters>[^)]*)\))?(?P<attributes>(?:\.pragma[^;]*;|[^{{;])*)(?P<end>[{{;])
          | (?P<variable>\.(?:global|const|shared)\b[^;]*);)
      | (?P<done>\Z))""",
    re.X,
)
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?:@(?P<guard>!?{_NAME})\s+)?(?P<opcode>[a-z]\w*+(?:\.[\w:]++)*+)(?!\s*:|\$)(?P<operands>[^;]*);
      | \.loc\s+(?P<loc>\d+\s+\d+\s+\d+)(?:[^\n]*inlined_at\s+(?P<caller>\d+\s+\d+\s+\d+))?
      | (?P<brace>[{{}}])
      | (?P<label>{_NAME})\s*:(?:\s*\.branchtargets\s(?P<targets>[^;]*);)?
      | \.reg\s*\.(?P<type>pred|f16x2|[bsuf]\d+)(?P<registers>[^;]*);
      | (?P<variable>\.(?:local|shared|param)\b[^;]*);
      | \.pragma\s[^;]*; | ;)""",
    re.X,
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_VARIABLE = re.compile(
    rf"""\s*\.(?P<space>\w+)\s*(?:\.align\s+(?P<alignment>\d+)\s*)?(?:\.v(?P<lanes>[24])\s*)?
    \.(?P<type>[bsuf](?P<bits>8|16|32|64|128))\s*(?:\.ptr\s*(?:\.(?!align)\w+\s*)?(?:\.align\s+\d+\s*)?)?
    (?P<name>{_NAME})\s*(?P<extents>(?:\[\s*\d*\s*\]\s*)*)(?:=(?P<values>.*))?""",
    re.X | re.S,
)
_REGISTER = re.compile(rf"({_NAME})(?:<(\d+)>)?")
_ATTRIBUTE = re.compile(r"\.(\w+)([^.]*)")
_ATTRIBUTES = {
    *("maxntid", "reqntid", "minnctapersm", "maxnreg", "noreturn", "pragma"),
    *("explicitcluster", "reqnctapercluster", "maxclusterrank"),
}
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|.)")


def parse(text: str) -> PtxProgram:
    return _Parser(text).program()


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def parse_integer(text: str) -> int:
    digits = text.removesuffix("U")
    try:
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    except ValueError:
        raise Unsupported(f"`{text}` is not a number, nor a name that is declared") from None


def literal_bits(text: str, bits: int, is_real: bool) -> int:
    """The encoding of a literal as a value of so many bits."""
    if match := re.fullmatch(r"0[fF](\w{8})|0[dD](\w{16})", text):
        code = parse_integer(f"0x{text[2:]}")
        if not is_real or bits == 4 * len(text[2:]):
            return code
        value = struct.unpack(">f" if match[1] else ">d", bytes.fromhex(text[2:]))[0]
    elif is_real and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", text):
        value = float(text)
    else:
        return parse_integer(text) % 2**64
    return int.from_bytes(struct.pack("<d" if bits == 64 else "<f", value), "little")


def _without_comment(match: re.Match[str]) -> str:
    text = match[0]
    return text if text[0] == '"' else " " + "\n" * text.count("\n")


def _unquoted(text: str) -> str:
    def unescaped(match: re.Match[bytes]) -> bytes:
        if match[1][:1] in b"01234567":
            return bytes([int(match[1], 8) % 256])
        return {b"n": b"\n", b"t": b"\t", b"r": b"\r"}.get(match[1], match[1])

    data = _ESCAPE.sub(unescaped, text[1:-1].encode(errors="surrogateescape"))
    return data.decode(errors="surrogateescape")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_without_comment, text.rstrip("\0"))
        self.end = 0
        self.line, self.counted = 1, 0

    def line_at(self, offset: int) -> int:
        self.line += self.text.count("\n", self.counted, offset)
        self.counted = offset
        return self.line

    def refuse(self, message: str, offset: int) -> Fault:
        return Fault("unsupported", message, Location(self.text.count("\n", 0, offset) + 1))

    def read(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self.text, self.end)
        if not match:
            rest = self.text[self.end :].lstrip()
            found = f"`{rest.splitlines()[0][:80]}`" if rest else "the end of the text"
            raise self.refuse(f"{found} is not understood here", len(self.text) - len(rest))
        self.end = match.end()
        return match

    def program(self) -> PtxProgram:
        program = PtxProgram()
        while (match := self.read(_TOP_LEVEL))["done"] is None:
            if match["target"]:
                program.target = match["target"]
            elif match["file"]:
                program.files[int(match["file"])] = _unquoted(match["path"])
            elif match["variable"]:
                variable = self.variable(match["variable"], match.start("variable"))
                program.variables[variable.name] = variable
            elif match["kind"]:
                function = self.function(match)
                if function.body is not None or function.name not in program.functions:
                    program.functions[function.name] = function
        return program

    def variable(self, text: str, offset: int) -> Variable:
        match = _VARIABLE.fullmatch(text)
        if not match:
            raise self.refuse(f"the declaration `{text.strip()[:80]}` is not understood", offset)
        item = int(match["bits"]) // 8 * int(match["lanes"] or 1)
        values = re.findall(r"[^\s,{}]+", match["values"] or "")
        extents = [int(n or len(values)) for n in re.findall(r"\[\s*(\d*)", match["extents"])]
        size = item * math.prod(extents) or None
        alignment = int(match["alignment"] or item)
        return Variable(
            match["name"],
            match["space"],
            match["type"],
            alignment,
            size,
            values,
            self.line_at(offset),
        )

    def registers(self, match: re.Match[str]) -> RegisterDecl:
        bits = {"pred": 1, "f16x2": 32}.get(match["type"]) or int(match["type"][1:])
        if bits not in (1, 8, 16, 32, 64):
            raise self.refuse(f"registers of {bits} bits are not simulated", match.start("type"))
        names = []
        for text in split_operands(match["registers"]):
            if not (name := _REGISTER.fullmatch(text)):
                raise self.refuse(f"`{text}` is not the name of a register", match.start("type"))
            names.append((name[1], int(name[2]) if name[2] else None))
        return RegisterDecl(names, bits)

    def function(self, match: re.Match[str]) -> PtxFunction:
        offset = match.start("kind")
        results, parameters = (
            [
                self.variable(text, offset)
                for text in (match[group] or "").split(",")
                if text.strip()
            ]
            for group in ("results", "parameters")
        )
        attributes = {}
        for name, numbers in _ATTRIBUTE.findall(match["attributes"]):
            if name not in _ATTRIBUTES:
                raise self.refuse(f"the directive `.{name}` is not simulated", offset)
            attributes[name] = [int(number) for number in re.findall(r"\d+", numbers)]
        body = self.body() if match["end"] == "{" else None
        return PtxFunction(
            match["name"], match["kind"] == "entry", results, parameters, attributes, body
        )

    def body(self) -> list[Statement]:
        statements: list[Statement] = []
        outermost: dict[tuple[int, ...], Position] = {}
        position = None
        depth = 1
        while True:
            match = self.read(_STATEMENT)
            if opcode := match["opcode"]:
                line = self.line_at(match.start("opcode"))
                operands = split_operands(match["operands"])
                statements.append(Instruction(opcode, operands, match["guard"], line, position))
            elif match["loc"]:
                here = tuple(map(int, match["loc"].split()))
                found = (here[0], here[1])
                if match["caller"]:
                    caller = tuple(map(int, match["caller"].split()))
                    found = outermost.get(caller, (caller[0], caller[1]))
                outermost[here] = found
                position = found if found[1] else position
            elif match["brace"]:
                depth += 1 if match["brace"] == "{" else -1
                if not depth:
                    return statements
                statements.append(match["brace"])
            elif match["label"]:
                targets = match["targets"] and split_operands(match["targets"])
                statements.append(Label(match["label"], targets or None))
            elif match["type"]:
                statements.append(self.registers(match))
            elif match["variable"]:
                statements.append(self.variable(match["variable"], match.start("variable")))
