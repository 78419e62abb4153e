"""`warpnet info` says what will run, or why no GPU will, and succeeds either way."""

import sys
from types import SimpleNamespace

import pytest

import warpnet as wn
from warpnet.backends.cuda import probe
from warpnet.backends.native import library
from warpnet.cli import main


@pytest.fixture
def info(capsys):
    def info(*arguments):
        assert main(["info", *arguments]) == 0
        return capsys.readouterr().out

    return info


def pretend(monkeypatch, driver, capability):
    card = {"name": "Card", "major": capability[0], "minor": capability[1], "multiprocessors": 4, "memory_bytes": 2**33}
    kernels = SimpleNamespace(
        cuda_version=13000, architectures="80 90a", device_count=lambda: 1, device_properties=lambda index: card
    )
    monkeypatch.setattr(probe, "extension", lambda: kernels)
    monkeypatch.setattr(probe, "driver_version", lambda: driver)
    monkeypatch.setattr(probe, "_opened", {})
    monkeypatch.setattr(probe, "_cuda_process", None)


def test_names_the_version_and_the_kernels_in_use(info, device):
    report = info("--device", device)
    assert wn.__version__ in report
    on_cpu = [f"cpu ({[*library.variants(), 'NumPy'][0]} kernels)"]
    endings = on_cpu if device == "cpu" else ["cuda:0 (hopper kernels)", "cuda:0 (portable kernels)"]
    assert report.rstrip().endswith(tuple(endings))


@pytest.mark.parametrize(
    ("driver", "capability", "reason"),
    [
        (None, (9, 0), "no NVIDIA driver was found"),
        (12040, (9, 0), "supports CUDA 12.4 but WarpNet was built with CUDA 13.0; update the driver"),
        (13000, (7, 5), "Card has compute capability 7.5 and WarpNet needs 8.0"),
    ],
)
def test_explains_why_there_is_no_gpu_path(info, monkeypatch, driver, capability, reason):
    pretend(monkeypatch, driver, capability)
    report = info("--device", "cuda")
    assert "CUDA 13.0, kernels for 80 90a" in report
    assert reason in report


def test_explains_a_missing_extension(info, monkeypatch):
    monkeypatch.setitem(sys.modules, "warpnet._kernels", None)
    report = info("--device", "cpu")
    assert "CPU only" in report
    assert "built without nvcc" in report


@pytest.mark.parametrize(("version", "package"), [(12080, "cupy-cuda12x"), (13000, "cupy-cuda13x")])
def test_names_the_cupy_that_the_build_needs(info, monkeypatch, version, package):
    pretend(monkeypatch, 13000, (9, 0))
    probe.extension().cuda_version = version
    monkeypatch.setitem(sys.modules, "warpnet.backends.cuda.runtime.device", None)
    assert f"pip install {package}" in info("--device", "cuda")


def test_lists_each_gpu_with_its_kernels(info, monkeypatch):
    pretend(monkeypatch, 13000, (9, 0))
    monkeypatch.setattr(probe, "open_device", lambda index: SimpleNamespace(name="cuda:0", kernel_set="hopper"))
    report = info("--device", "cuda")
    assert "Card, compute capability 9.0, 4 multiprocessors, 8.0 GiB" in report
    assert "cuda:0 (hopper kernels)" in report
