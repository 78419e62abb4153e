"""Each way in which the GPU path can be missing has a message with its cure, and is never passed over in silence."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import warpnet as wn
from tests.emulated.device import EmulatedDevice
from warpnet.backends import get_backend
from warpnet.backends.cuda import probe

KERNELS, DEVICE = "warpnet._kernels", "warpnet.backends.cuda.runtime.device"


@pytest.fixture
def machine(monkeypatch):
    """A machine with a driver, the extension, CuPy and one H100, for a test to break."""
    card = {"name": "Card", "major": 9, "minor": 0, "multiprocessors": 132}
    kernels = SimpleNamespace(cuda_version=13000, architectures="sm_80 sm_90a", device_count=lambda: 1)
    kernels.device_properties, kernels.loaded_architecture = lambda _: card, lambda _: 10 * card["major"]
    machine = SimpleNamespace(card=card, kernels=kernels, driver=13010, patch=monkeypatch)
    monkeypatch.setitem(sys.modules, KERNELS, kernels)
    monkeypatch.setitem(sys.modules, DEVICE, SimpleNamespace(Device=lambda *_: EmulatedDevice()))
    monkeypatch.setattr(probe, "driver_version", lambda: machine.driver)
    monkeypatch.setattr(probe, "glob", SimpleNamespace(glob=lambda _: ["nvidia0"]))
    monkeypatch.setattr(probe, "_opened", {})
    monkeypatch.setattr(probe, "_cuda_process", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return machine


def failing(error):
    def fail(*_):
        raise error

    return fail


FAULTS = {
    "built without nvcc.*on PATH": lambda m: m.patch.setitem(sys.modules, KERNELS, None),
    "do not load.*undefined symbol.*install WarpNet again": lambda m: m.patch.setattr(
        probe, "importlib", SimpleNamespace(import_module=failing(ImportError("undefined symbol")))
    ),
    "no NVIDIA driver.*install one": lambda m: setattr(m, "driver", None),
    "supports CUDA 12.8 .* CUDA 13.0; update the driver": lambda m: setattr(m, "driver", 12080),
    "offers no GPU.*cudaErrorNoDevice.*nvidia-smi": lambda m: setattr(
        m.kernels, "device_count", failing(RuntimeError("cudaErrorNoDevice"))
    ),
    "Card has compute capability 7.5 .* 8.0 or newer": lambda m: m.card.update(major=7, minor=5),
    "pip install cupy-cuda13x": lambda m: m.patch.setitem(sys.modules, DEVICE, None),
    "sm_80 sm_90a does not run on it.*WARPNET_CUDA_ARCHS": lambda m: setattr(
        m.kernels, "loaded_architecture", failing(RuntimeError("no kernel image"))
    ),
    "forked.*'spawn'": lambda m: m.patch.setattr(probe, "_cuda_process", os.getppid()),
}


@pytest.mark.parametrize("message", FAULTS)
def test_cuda_refuses_and_auto_warns(machine, message):
    FAULTS[message](machine)
    with pytest.raises(wn.DeviceError, match=message):
        wn.tensor([1.0], device="cuda")
    with pytest.warns(wn.WarpNetWarning, match=f"running on the CPU.*{message}"):
        assert get_backend("auto").name == "cpu"


@pytest.mark.parametrize(("major", "kernel_set"), [(9, "hopper"), (8, "portable"), (12, "portable")])
def test_a_sound_machine_opens_its_gpu_once(machine, major, kernel_set):
    machine.card["major"] = major
    assert get_backend("auto") is get_backend("cuda") is get_backend("cuda:0")
    assert get_backend("cuda").kernel_set == kernel_set
    with pytest.raises(wn.DeviceError, match="no cuda:1; this process sees 1 GPU"):
        get_backend("cuda:1")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hidden", ["", "-1", None])
def test_auto_is_quiet_without_a_visible_gpu(machine, hidden):
    if hidden is None:
        machine.driver, probe.glob.glob = None, lambda _: []
    else:
        machine.patch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert get_backend("auto").name == "cpu"


def test_what_was_made_before_a_fork_refuses_after_it(machine):
    array = np.ones(4, np.float32)
    tensor, runner = wn.tensor(array, device="cuda"), get_backend("cuda").runner(lambda _, x: x + 1)
    runner.submit(None, array).result()
    machine.patch.setattr(probe, "os", SimpleNamespace(getpid=os.getppid))
    for use in (tensor.numpy, lambda: tensor + 1, lambda: runner.submit(None, array)):
        with pytest.raises(wn.DeviceError, match="forked"):
            use()
