"""Every test here needs NVRTC. `mock` puts a simulated GPU behind the real bindings."""

import ctypes
import functools
import gc
import sys

import pytest

from tilewright.backends.cuda.runtime import api, device, nvrtc, releases, stream


@pytest.fixture(autouse=True)
def _needs_nvrtc(nvrtc):
    pass


@functools.cache
def _mock_library():
    if sys.platform != "linux":
        return None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        import mock_driver

        return mock_driver.library()
    return None


def _forget():
    stream.support.cache_clear()
    device._DEVICES.clear()
    api.driver.cache_clear()
    gc.collect(1)


@pytest.fixture
def mock(monkeypatch):
    """The mock driver, with one sm_80 GPU. Set its `capabilities` first for others."""
    library = _mock_library()
    if library is None:
        pytest.skip("the mock needs Linux, and cannot stand in where a real driver is installed")
    from mock_driver import Driver

    driver, compile = Driver(), nvrtc.compile

    def recorded(*args):
        driver.binaries.append(compile(*args))
        return driver.binaries[-1]

    monkeypatch.setattr(nvrtc, "compile", recorded)
    monkeypatch.setattr(library, "driver", driver)
    monkeypatch.setattr(releases.Releases, "_try", _only_under(library, releases.Releases._try))
    _forget()
    yield driver
    _forget()
    assert not driver.problems, driver.problems[0]
    assert not driver.contexts


def _only_under(library, release):
    """What one test leaves behind is not released into the next one's driver."""
    own = library.driver
    return lambda *args: release(*args) if library.driver is own else None


@pytest.fixture
def fake_torch(torch, mock, monkeypatch):
    from device_arrays import FakeTorch

    return FakeTorch(torch, mock, monkeypatch)
