"""setuptools' build backend, which also asks for nvcc from PyPI on a host that has a driver and no toolkit.

Run as a script, it prints those requirements.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from setuptools.build_meta import *  # noqa: F403

TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"
_TOOLKIT_DRIVER = 13000  # PyPI has no nvcc for CUDA 12
OLDEST_NVCC = (12, 5)  # the first with cudaGetDriverEntryPointByVersion
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def find_nvcc() -> str | None:
    """The host's own nvcc, or else one that pip has installed, if it can build the kernels."""
    if sys.platform != "linux":
        return None
    return next((nvcc for nvcc in _every_nvcc() if _version(nvcc) >= OLDEST_NVCC), None)


def _version(nvcc: str) -> tuple[int, ...]:
    found = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    return tuple(map(int, found.groups())) if found else ()


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def _every_nvcc() -> Iterator[str]:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    folders += [f"{folder}/nvidia/cu13/bin" for folder in sys.path if folder]
    return filter(None, (shutil.which("nvcc", path=folder) for folder in folders))


def why_no_nvcc() -> str:
    """Why `find_nvcc` gives none."""
    if sys.platform != "linux":
        return "the GPU kernels build on Linux only; on Windows, use WSL"
    cure = why_not_from_pypi() or f"run: pip install '{TOOLKIT}'"
    if old := next(_every_nvcc(), None):
        return f"{old} is older than {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} ({cure})"
    return f"nvcc was not found ({cure})"


def cards_present() -> set[int]:
    """The compute capability of each card, such as 89."""
    if not driver_version():
        return set()
    driver, count, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return set()
    found = set()
    for index in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, index)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, index)
        found.add(10 * major.value + minor.value)
    return found


def default_architectures() -> str:
    """Those of the cards here. With none, or one that nvcc does not know, a list that serves every card."""
    cards, nvcc = {card for card in cards_present() if card >= 80}, find_nvcc()
    if cards and nvcc and cards <= set(map(int, re.findall(r"sm_(\d+)", _output(nvcc, "--list-gpu-code")))):
        return " ".join(map(str, sorted(cards)))
    return "80 90a"


def driver_version() -> int:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor; 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def why_not_from_pypi() -> str | None:
    """What makes nvcc from PyPI useless on this host, if anything does."""
    if not (version := driver_version()):
        return "there is no NVIDIA driver"
    if version < _TOOLKIT_DRIVER:
        return "the driver is too old for PyPI's, which is CUDA 13; install a CUDA 12.8 toolkit"
    if not shutil.which("g++"):
        return "PyPI's needs g++; install it"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "PyPI's needs Python's headers; install them (python3-dev)"
    return None


def toolkit_requirements() -> list[str]:
    """What pip must add for the kernels to compile."""
    needless = os.environ.get("WARPNET_CUDA_ARCHS") == "none" or find_nvcc() or why_not_from_pypi()
    return [] if needless else [TOOLKIT]


def get_requires_for_build_wheel(config_settings=None):
    """setuptools would run setup.py to answer, and a strict build fails there until nvcc has been installed."""
    return toolkit_requirements()


get_requires_for_build_editable = get_requires_for_build_wheel

if __name__ == "__main__":
    print(*toolkit_requirements(), sep="\n")
