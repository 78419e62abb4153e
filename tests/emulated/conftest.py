"""These tests run the CUDA backend's Python with no GPU: `"cuda"` names an emulated one while they last."""

import pytest

from tests.emulated import limits
from tests.emulated.device import EmulatedDevice
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.backend import CudaBackend
from warpnet.backends.native import library


@pytest.fixture(scope="package", autouse=True)
def _numpy_on_the_cpu():
    """What these tests compute on the CPU is their reference, so it comes from the definitions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "variants", tuple)
        yield


@pytest.fixture
def backend(monkeypatch):
    """An emulated H100."""
    backend = CudaBackend(EmulatedDevice(), 132, hopper=True)
    monkeypatch.setitem(probe._opened, 0, backend)
    return backend


@pytest.fixture(params=["hopper", "portable"])
def either_backend(request, backend):
    """An emulated card with each set of kernels in turn."""
    backend._hopper = request.param == "hopper"
    backend.gpu.card = None if backend._hopper else limits.LEAST
    return backend
