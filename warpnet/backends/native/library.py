"""The compiled module, which of its variants to run, and on how many threads."""

import math
import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from warpnet.backends import cgroups
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.errors import DeviceError

_MODULE = "warpnet._cpu"
_THREAD_SETTINGS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")  # as NumPy's BLAS reads them, so one limit holds both


@cache
def extension() -> Any:
    """The compiled module, or None if the package was built without it."""
    try:
        return import_module(_MODULE)
    except ModuleNotFoundError:
        return None


def variants() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor runs, fastest first."""
    return extension().variants if extension() else ()


def chosen_variant() -> str | None:
    """The variant that `use_kernels` asks for, or None for NumPy."""
    choice = KERNEL_CHOICE.get().cpu
    if choice == "numpy":
        return None
    if choice == "auto":
        return next(iter(variants()), None)
    if choice not in variants():
        usable = ", ".join(map(repr, (*variants(), "numpy")))
        raise DeviceError(f"use_kernels: this build cannot run {choice!r} on this processor; use {usable}")
    return choice


@cache
def threads() -> int:
    """The cores that this process may use, within its cgroups' quotas and the limit that the environment sets."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    settings = (os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_SETTINGS)
    limits += [int(setting) for setting in settings if setting.isdecimal() and int(setting)][:1]
    for group in cgroups.folders():
        with suppress(OSError, ValueError):  # the quota reads "max" where there is none
            quota, period = map(int, (group / "cpu.max").read_text().split())
            limits.append(math.ceil(quota / period))
    return min(limits)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=threads.cache_clear)  # a worker process is often given cores of its own
