"""What a loaded file can import, and what the packages that it imports cannot."""

import site
import sys

from programs import close, normal, run
from sources import load_text

SCALED = "@func\ndef f(x: X):\n    return x * GAIN\n"


def test_a_file_imports_from_its_own_package(tmp_path):
    for gain in (2, 3):
        root = tmp_path / str(gain) / "zoo"
        (folder := root / "models").mkdir(parents=True)
        for package in (root, folder):
            (package / "__init__.py").touch()
        (root / "sizes.py").write_text(f"GAIN = {gain}\n")
        program = load_text(folder, f"from zoo.sizes import GAIN\n{SCALED}")
        close(run(program, normal(8, 4)), gain * normal(8, 4))
    assert not [name for name in sys.modules if name.startswith("zoo")]


def test_a_sibling_is_not_a_packages_optional_dependency(tmp_path, monkeypatch):
    (installed := tmp_path / "venv").mkdir()
    (installed / "a_library.py").write_text(
        "import importlib.util\nEXTRA = 100 if importlib.util.find_spec('accelerated') else 1\n"
    )
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(installed)])
    (tmp_path / "accelerated.py").write_text("OWN = 2\n")
    text = "from a_library import EXTRA\nfrom accelerated import OWN\nGAIN = EXTRA + OWN\n"
    program = load_text(tmp_path, text + SCALED)
    del sys.modules["a_library"]
    close(run(program, normal(8, 4)), 3 * normal(8, 4))
