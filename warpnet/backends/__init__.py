"""Finds the backend for a device name. Nothing here starts CUDA until a GPU is asked for."""

import re
import warnings
from collections.abc import Sequence

from warpnet.backends.numpy import CPU
from warpnet.core.backend import Backend
from warpnet.errors import DeviceError, InputError, WarpNetWarning

_MOST_RANKS = 64


def get_model_backend(device: str | Sequence[str]) -> Backend:
    """As `get_backend`, or the `Ranks` of devices in a list or with commas between them."""
    names = [name.strip() for name in device.split(",")] if isinstance(device, str) and "," in device else device
    if not isinstance(names, list | tuple):
        names = [device]  # type: ignore[list-item]
    if len(names) == 1:
        return get_backend(names[0])
    if not 0 < len(names) <= _MOST_RANKS or "auto" in names:
        raise InputError(f"a list of devices names 1 to {_MOST_RANKS}, each 'cpu' or 'cuda:N'; got {device!r:.100}")
    from warpnet.backends.parallel import join

    return join(list(map(get_backend, names)))


def get_backend(device: str) -> Backend:
    """The backend of `"cpu"`, `"cuda"`, `"cuda:N"` or `"auto"`, which takes a usable GPU or else the CPU."""
    if device == "cpu":
        return CPU
    if not isinstance(device, str) or not re.fullmatch(r"auto|cuda(:\d{1,4})?", device):
        raise InputError(f"unknown device {device!r}; use 'cpu', 'cuda', 'cuda:N' or 'auto'")
    from warpnet.backends.cuda import probe

    if device != "auto":
        return probe.open_device(int(device.partition(":")[2] or 0))
    if not probe.gpu_present():
        return CPU
    try:
        return probe.open_device(0)
    except DeviceError as error:
        warnings.warn(f"running on the CPU although this machine has a GPU: {error}", WarpNetWarning, stacklevel=3)
        return CPU
