import pytest

import tilewright as tw
from tilewright.models import steps


@pytest.fixture
def interpreted(monkeypatch):
    """Models are loaded with the interpreter in place of the compiler."""

    def interpret(program, dims=None, weights=None, **_):
        return tw.interpret(program, dims, weights)

    monkeypatch.setattr(steps, "compile", interpret)
