"""setuptools' build backend, which also asks for nvcc from PyPI on a host that has a driver and no toolkit.

Run as a script, it prints those requirements.
"""

import ctypes
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools.build_meta import *  # noqa: F403

TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"
_TOOLKIT_DRIVER = 13000  # PyPI has no nvcc for CUDA 12


def find_nvcc() -> str | None:
    """The host's own nvcc, or else one that pip has installed."""
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    folders += [f"{folder}/nvidia/cu13/bin" for folder in sys.path if folder]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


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
