"""Each way in which the GPU path can be missing has a message with its cure, and is never passed over in silence."""

import os
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import warpnet as wn
from tests.emulated.device import EmulatedDevice
from warpnet.backends import get_backend
from warpnet.backends.cuda import backend, probe

KERNELS, DEVICE = "warpnet._kernels", "warpnet.backends.cuda.runtime.device"


@pytest.fixture
def machine(monkeypatch):
    """A machine with a driver, the extension, CuPy and one H100, for a test to break."""
    card = {"name": "Card", "major": 9, "minor": 0, "multiprocessors": 132, "virtual_memory": True, "integrated": False}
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
    "CUDA 12.4 cannot compile the PTX of 12.8, so update the driver": lambda m: (
        setattr(m, "driver", 12040),
        vars(m.kernels).update(cuda_version=12080, loaded_architecture=failing(RuntimeError("unsupported toolchain"))),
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


@pytest.mark.parametrize(("driver", "dependent"), [(12000, False), (12020, False), (12030, True)])
def test_dependent_launch_waits_for_a_driver_that_has_it(machine, driver, dependent):
    machine.driver, machine.kernels.cuda_version = driver, 12080
    target = get_backend("cuda").target
    assert (target.hopper, target.dependent_launch) == (True, dependent)


def test_an_integrated_gpu_may_have_what_the_page_cache_holds(machine):
    machine.card["integrated"] = True
    machine.patch.setattr(backend, "free_memory", lambda: 100 << 30)
    assert get_backend("cuda").committable_bytes() == 100 << 30


def test_a_gpu_without_virtual_memory_management_generates(machine):
    machine.card["virtual_memory"] = False
    machine.patch.setattr(EmulatedDevice, "reserve", failing(RuntimeError("cuMemAddressReserve failed with 801")))
    get_backend("cuda").gpu.capacity = 64 << 20
    folder, prompt = Path(__file__).parents[1] / "data/tiny/decoders/llama", [1, 2, 3] * 23
    on_gpu, on_cpu = (wn.load(folder, device, "float32") for device in ("cuda", "cpu"))
    assert on_gpu.generate(prompt, max_new_tokens=6).token_ids == on_cpu.generate(prompt, max_new_tokens=6).token_ids
    with pytest.raises(wn.UnsupportedError, match="max_memory: cuda:0 has no virtual memory management"):
        wn.load(folder, "cuda", max_memory="32MB").generate(prompt)


@pytest.mark.parametrize("before", [None, 2])
def test_a_second_gpu_opens_no_context_on_the_first(monkeypatch, before):
    """CUDA opens a context on each device that is made current, and takes device 0 if a thread has chosen none."""
    chosen = [] if before is None else [before]

    def current():
        chosen.extend([] if chosen else [0])
        return chosen[-1]

    @contextmanager
    def on_device(index):
        previous = current()
        chosen.append(index)
        yield
        chosen.append(previous)

    cupy = mock.Mock(**{"cuda.Device": on_device, "cuda.runtime.setDevice": chosen.append})
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    source = str(Path(probe.__file__).with_name("runtime") / "device.py")
    device = runpy.run_path(source)["Device"](1, SimpleNamespace(thread_has_context=lambda: bool(chosen)))
    device.wait(SimpleNamespace(synchronize=current))
    with device.active():
        assert current() == 1
    assert 0 not in chosen and current() == (before or 1)
