"""Tests verify the IR after each pass, and never touch the user's cache, tuning or calibration."""

import functools
import os

import pytest

os.environ["TILEWRIGHT_VERIFY"] = "1"
# NumPy's threads spin between the interpreter's small products, on cores that other tests need.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
for name in ("TILEWRIGHT_DB", "TILEWRIGHT_CACHE_MIB"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--cuda-everywhere",
        action="store_true",
        help="run every test that takes a `backend` on CUDA too, not only those of tests/faults",
    )


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in m.args[0] for m in marks):
        is_fault = metafunc.definition.path.parent.name == "faults"
        on_cuda = is_fault or metafunc.config.getoption("--cuda-everywhere")
        names = ["interpreter", "cpu", *["cuda", "gpu"] * on_cuda]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """`tw.interpret`, or `tw.compile` for the CPU, for a simulated A100 or for a real GPU."""
    import tilewright as tw

    if request.param in ("interpreter", "cpu"):
        return tw.interpret if request.param == "interpreter" else tw.compile
    request.getfixturevalue("nvrtc")
    if request.param == "cuda":
        return functools.partial(tw.compile, target="nvidia.a100_sxm", simulate=True)
    request.getfixturevalue("gpu")
    return functools.partial(tw.compile, target="cuda")


@pytest.fixture
def nvrtc():
    """Skips the test without the cuda extra."""
    from gpus import need_nvrtc

    need_nvrtc()


@pytest.fixture
def gpu():
    """Skips the test on a machine with no NVIDIA GPU."""
    from tilewright.backends.cuda.runtime.api import driver
    from tilewright.errors import ToolchainError

    try:
        driver()
    except ToolchainError as error:
        pytest.skip(error.message)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty current directory, with a space and an accent in its name."""
    path = tmp_path / "my modèles"
    path.mkdir()
    monkeypatch.chdir(path)
    return path
