"""Whether this process can use a GPU and, if it cannot, why and what cures it."""

import ctypes
import glob
import importlib
import os
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from warpnet.core.backend import Backend
from warpnet.errors import DeviceError

_OLDEST = (8, 0)
_DEPENDENT_LAUNCH_DRIVER = 12030  # the first whose graphs have such edges
_lock = threading.Lock()
_opened: dict[int, Backend] = {}
_cuda_process: int | None = None


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int | None:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor; None without a driver."""
    version, driver = ctypes.c_int(), _driver()
    return version.value if driver and driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def version_text(version: int) -> str:
    """13000 as "13.0"."""
    return f"{version // 1000}.{version % 1000 // 10}"


def gpu_present() -> bool:
    """Whether the machine seems to have an NVIDIA GPU that the user has not hidden. Starts no CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(glob.glob("/dev/nvidia[0-9]*")) or driver_version() is not None


def extension() -> ModuleType:
    """The compiled kernels. Importing them needs no driver."""
    try:
        return importlib.import_module("warpnet._kernels")
    except ModuleNotFoundError:
        raise DeviceError(
            "this WarpNet was built without nvcc, so it has no GPU kernels; put the CUDA toolkit's nvcc on PATH and "
            "install WarpNet again"
        ) from None
    except ImportError as error:
        raise DeviceError(f"WarpNet's GPU kernels do not load ({error}); install WarpNet again") from error


def require_same_process() -> None:
    """CUDA does not survive a fork; fail at once rather than hang."""
    if _cuda_process not in (None, os.getpid()):
        raise DeviceError(
            "this process was forked from one that had used the GPU, which CUDA does not allow; start workers with "
            "multiprocessing's 'spawn' method"
        )


def _ask(question: Callable[..., Any], *arguments: int) -> Any:
    try:
        return question(*arguments)
    except RuntimeError as error:
        raise DeviceError(
            f"the NVIDIA driver offers no GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from error


def gpus() -> list[dict[str, Any]]:
    """Each GPU's properties, as csrc/bindings.cpp lists them. Starts CUDA."""
    global _cuda_process
    require_same_process()
    kernels, driver = extension(), driver_version()
    if driver is None:
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1); install one, or use device='cpu'")
    if driver // 1000 < kernels.cuda_version // 1000:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version_text(driver)} but WarpNet was built with CUDA "
            f"{version_text(kernels.cuda_version)}; update the driver, or rebuild with an older toolkit"
        )
    _cuda_process = os.getpid()
    return [_ask(kernels.device_properties, index) for index in range(_ask(kernels.device_count))]


def open_device(index: int) -> Backend:
    """The backend of GPU `index`, or a `DeviceError` that says what is missing."""
    require_same_process()
    with _lock:
        if index not in _opened:
            _opened[index] = _open(index)
        return _opened[index]


def _open(index: int) -> Backend:
    found = gpus()
    if index >= len(found):
        raise DeviceError(f"there is no cuda:{index}; this process sees {len(found)} GPU(s)")
    gpu, kernels, driver = found[index], extension(), driver_version() or 0
    card = f"{gpu['name']} has compute capability {gpu['major']}.{gpu['minor']}"
    if (gpu["major"], gpu["minor"]) < _OLDEST:
        raise DeviceError(f"{card} and WarpNet needs {_OLDEST[0]}.{_OLDEST[1]} or newer; use device='cpu'")
    try:
        from warpnet.backends.cuda.backend import CudaBackend
        from warpnet.backends.cuda.runtime.device import Device
    except ImportError as error:
        raise DeviceError(
            f"CuPy, which manages WarpNet's GPU memory, does not import ({error}); "
            f"run: pip install cupy-cuda{kernels.cuda_version // 1000}x"
        ) from error
    try:
        loaded = kernels.loaded_architecture(index)
    except RuntimeError as error:
        cure = "install WarpNet again on this machine with WARPNET_CUDA_ARCHS unset"
        if driver < kernels.cuda_version:
            versions = f"CUDA {version_text(driver)} cannot compile the PTX of {version_text(kernels.cuda_version)}"
            cure = f"a driver for {versions}, so update the driver, or {cure}"
        raise DeviceError(
            f"{card}, and this build for {kernels.architectures} does not run on it ({error}); {cure}"
        ) from error
    return CudaBackend(
        Device(index, kernels),
        gpu["multiprocessors"],
        hopper=loaded == 90,
        dependent_launch=driver >= _DEPENDENT_LAUNCH_DRIVER,
        virtual_memory=gpu["virtual_memory"],
        integrated=gpu["integrated"],
    )
