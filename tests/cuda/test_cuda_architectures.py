"""What an architecture has is stated in one table, and nowhere else."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest
from lowering import generated

from tilewright import Tensor, func
from tilewright.backends import cuda
from tilewright.backends.cuda.architectures import ARCHITECTURES, architecture_of
from tilewright.ir import DType
from tilewright.target import Figure, load_target

FILES = sorted(Path(cuda.__file__).parent.rglob("*.py"))


@func
def product(a: Tensor[(2048, 512), "f16"], b: Tensor[(512, 2048), "f16"]):
    return a @ b


def _is_literal(node):
    is_named = isinstance(node, ast.Name) and node.id.isupper()
    return is_named or isinstance(node, ast.Constant | ast.Tuple)


def test_no_file_compares_a_capability_with_a_number_or_spells_the_warp_size():
    found = []
    for path in (path for path in FILES if path.name != "architectures.py"):
        text = path.read_text("utf-8")
        for node in (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Compare)):
            sides = [node.left, *node.comparators]
            if "capability" in ast.unparse(node) and any(map(_is_literal, sides)):
                found.append(f"{path.name}: {ast.unparse(node)}")
        spelled = r"(?:WARP\w* = |(?:threads|tid|warps) (?:[*%/]|//) )(?:32|128)\b"
        found += (f"{path.name}: {match}" for match in re.findall(spelled, text))
    assert FILES and not found


@pytest.mark.parametrize(
    ("capability", "takes_fp8", "suffix"),
    [(75, False, ""), (87, False, ""), (89, True, ""), (90, True, "a"), (103, True, "")],
)
def test_an_unlisted_capability_inherits_all_but_the_suffix(capability, takes_fp8, suffix):
    architecture = architecture_of(capability)
    assert (architecture.takes(DType.fp8e4m3), architecture.suffix) == (takes_fp8, suffix)
    assert bool(architecture.async_mma) == (capability == 90)


@pytest.mark.parametrize("has_tma", [True, False])
def test_a_new_architecture_is_one_entry(monkeypatch, has_tma):
    monkeypatch.setitem(ARCHITECTURES, 95, replace(ARCHITECTURES[90], has_tma=has_tma))
    base = load_target("nvidia.h200_sxm")
    target = base._replace(figures={**base.figures, "chip.capability": Figure(95, "a test")})
    code = generated(product, target)
    assert code.architecture == "sm_95a" and "wgmma.mma_async" in code.source
    assert ("cp.async.bulk.tensor" in code.source) == has_tma
