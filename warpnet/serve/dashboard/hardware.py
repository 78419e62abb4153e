"""Readings of the GPUs, from NVML, and of this process."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from warpnet.backends.cuda import probe
from warpnet.errors import DeviceError
from warpnet.tasks.encode.threads import cores


def devices() -> list[str]:
    """Where a model could go."""
    with suppress(DeviceError):
        if probe.gpu_present():
            return ["cpu", *(f"cuda:{index}" for index in range(len(probe.gpus())))]
    return ["cpu"]


class Hardware:
    """A reading that the driver does not offer is None, and without a driver there are no GPUs."""

    def __init__(self) -> None:
        self._process = psutil.Process(os.getpid())
        self._process.cpu_percent()
        try:
            pynvml.nvmlInit()
            found = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError:
            found = []
        self._handles = [handle for handle in found if handle is not None]

    def read(self) -> dict[str, Any]:
        """It may take milliseconds, so call it in a thread."""
        host = {
            "busy": min(self._process.cpu_percent() / cores(), 100),
            "cores": cores(),
            "memory": self._process.memory_info().rss,
            "memory_limit": psutil.virtual_memory().total,
        }
        return {"host": host, "gpus": list(map(_gpu, self._handles))}


def _ask(question: Callable[..., Any], *arguments: object) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _gpu(handle: object) -> dict[str, Any]:
    memory, load = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle), _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    power, limit = _ask(pynvml.nvmlDeviceGetPowerUsage, handle), _ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    return {
        "name": _ask(pynvml.nvmlDeviceGetName, handle),
        "busy": None if load is None else load.gpu,
        "celsius": _ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        "watts": power and power / 1000,
        "watts_limit": limit and limit / 1000,
        "memory": None if memory is None else memory.used,
        "memory_limit": None if memory is None else memory.total,
    }
