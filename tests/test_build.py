"""When the build asks for nvcc from PyPI, where it then finds it, and what it compiles for."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import build_backend


def program(path, version="13.0"):
    """It answers as an nvcc that knows cards up to sm_120."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho 'release {version}, sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120'")
    path.chmod(0o755)
    return str(path)


def run_setup(monkeypatch, setup=lambda **_: None):
    """The globals of setup.py, run with this function in the place of setuptools'."""
    monkeypatch.delenv("WARPNET_STRICT_BUILD", raising=False)
    monkeypatch.setattr("setuptools.setup", setup)
    return runpy.run_path(str(Path(build_backend.__file__).with_name("setup.py")))


def extensions(monkeypatch):
    options = {}
    run_setup(monkeypatch, options.update)
    return [extension.name for extension in options["ext_modules"]]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with a CUDA 13 driver, g++ and Python's headers, whose only programs are those under `tmp_path`."""
    which = build_backend.shutil.which

    def within(name, path=f"{tmp_path}/bin"):
        return which(name, path=":".join(folder for folder in path.split(":") if folder.startswith(str(tmp_path))))

    monkeypatch.setattr(build_backend.shutil, "which", within)
    monkeypatch.setattr(build_backend, "driver_version", lambda: 13000)
    monkeypatch.setattr(build_backend, "cards_present", set)
    monkeypatch.setattr(build_backend.sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("WARPNET_CUDA_ARCHS", raising=False)
    program(tmp_path / "bin/g++")
    (tmp_path / "Python.h").touch()
    return tmp_path


def test_a_driver_without_a_toolkit_takes_nvcc_from_pypi(host):
    assert build_backend.get_requires_for_build_wheel() == [build_backend.TOOLKIT]
    assert program(host / "site/nvidia/cu13/bin/nvcc") == build_backend.find_nvcc()


def test_the_hosts_own_nvcc_wins(host):
    own = program(host / "bin/nvcc")
    assert build_backend.get_requires_for_build_wheel() == []
    program(host / "site/nvidia/cu13/bin/nvcc")
    assert build_backend.find_nvcc() == own


def test_an_old_nvcc_is_passed_over_by_name(host, monkeypatch):
    old = program(host / "bin/nvcc", "12.4")
    assert build_backend.get_requires_for_build_wheel() == [build_backend.TOOLKIT]
    monkeypatch.setattr(build_backend, "driver_version", lambda: 12040)
    assert build_backend.find_nvcc() is None and f"{old} is older than 12.5" in build_backend.why_no_nvcc()
    assert extensions(monkeypatch) == ["warpnet._cpu"]
    assert program(host / "site/nvidia/cu13/bin/nvcc") == build_backend.find_nvcc()


def test_a_toolkit_on_windows_leaves_a_build_for_the_cpu(host, monkeypatch):
    program(host / "bin/nvcc")
    assert extensions(monkeypatch) == ["warpnet._cpu", "warpnet._kernels"]
    monkeypatch.setattr(build_backend, "sys", SimpleNamespace(platform="win32"))
    assert extensions(monkeypatch) == ["warpnet._cpu"] and "WSL" in build_backend.why_no_nvcc()


@pytest.mark.parametrize(
    ("cards", "names"),
    [
        ({89}, ["89"]),
        ({90}, ["90a"]),
        ({75, 120, 86}, ["86", "120"]),
        ({130}, ["80", "90a"]),  # newer than nvcc, so it needs the PTX
        (set(), ["80", "90a"]),
    ],
)
def test_the_default_is_to_build_for_the_cards_that_are_there(host, monkeypatch, cards, names):
    program(host / "bin/nvcc")
    monkeypatch.setattr(build_backend, "cards_present", lambda: cards)
    assert run_setup(monkeypatch)["ARCHITECTURES"] == names


def test_a_build_for_the_cpu_takes_nothing(host, monkeypatch):
    monkeypatch.setenv("WARPNET_CUDA_ARCHS", "none")
    assert build_backend.get_requires_for_build_wheel() == []


@pytest.mark.parametrize(
    ("driver", "absent", "cause"),
    [
        (0, None, "no NVIDIA driver"),
        (12080, None, "too old"),
        (13000, "bin/g++", "g++"),
        (13010, "Python.h", "headers"),
    ],
)
def test_a_host_that_could_not_use_it_takes_nothing_and_says_why(host, monkeypatch, driver, absent, cause):
    monkeypatch.setattr(build_backend, "driver_version", lambda: driver)
    if absent:
        (host / absent).unlink()
    assert build_backend.get_requires_for_build_wheel() == []
    assert cause in build_backend.why_not_from_pypi()


@pytest.mark.parametrize(
    ("setting", "folder", "codes"),
    [
        ("", "portable", ["sm_80", "sm_90a", "compute_80"]),
        ("120 8.9", "portable", ["sm_89", "sm_120", "compute_89"]),
        ("", "hopper", ["sm_90a"]),  # PTX for 90a would run on no later card
    ],
)
def test_portable_kernels_ship_the_oldest_architectures_ptx_for_newer_cards(monkeypatch, setting, folder, codes):
    monkeypatch.setenv("WARPNET_CUDA_ARCHS", setting)
    monkeypatch.setattr(build_backend, "cards_present", set)
    flags_for = run_setup(monkeypatch)["flags_for"]
    targets = [flag for flag in flags_for(Path("csrc", folder, "kernel.cu")) if flag.startswith("-gencode")]
    assert targets == [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes]
