"""`warpnet info`: what was built, what the machine has, and which kernels will run."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

from warpnet import __version__
from warpnet.backends import get_model_backend
from warpnet.backends.cuda import probe
from warpnet.backends.native import library
from warpnet.errors import DeviceError

_LIBRARIES = ("numpy", "tokenizers", "cupy-cuda13x", "cupy-cuda12x", "cupy", "pillow")


def report(options: argparse.Namespace) -> None:
    """Prints one fact a line. A missing GPU is a fact like any other, not a failure."""
    facts = [
        ("WarpNet", __version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("Libraries", ", ".join(_libraries())),
        ("Build", _build()),
        ("CPU", _cpu()),
        ("Driver", _driver()),
        *_gpus(),
        ("Runs on", _choice(options.device)),
    ]
    for name, fact in facts:
        print(f"{name + ':':<11}{fact}")


def _libraries() -> Iterator[str]:
    for name in _LIBRARIES:
        for found in metadata.distributions(name=name):
            yield f"{name} {found.version}"
            break


def _build() -> str:
    try:
        kernels = probe.extension()
    except DeviceError:
        return "CPU only"
    return f"CUDA {probe.version_text(kernels.cuda_version)}, kernels for {kernels.architectures}"


def _cpu() -> str:
    if not library.extension():
        return "NumPy, since the native kernels were not built; install g++ and Python's headers, then WarpNet again"
    if not library.variants():
        return "NumPy, since the native kernels need AVX2, which this processor lacks"
    threads = library.threads()
    return f"native kernels for {', '.join(library.variants())}, on {threads} thread{'s' * (threads > 1)}"


def _driver() -> str:
    version = probe.driver_version()
    return "no NVIDIA driver" if version is None else f"supports CUDA {probe.version_text(version)}"


def _gpus() -> Iterator[tuple[str, str]]:
    try:
        gpus = probe.gpus()
    except DeviceError as error:
        yield "GPU", f"none usable: {error}"
        return
    if not gpus:
        yield "GPU", "none usable: the driver lists no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    for index, gpu in enumerate(gpus):
        card = f"{gpu['name']}, compute capability {gpu['major']}.{gpu['minor']}"
        size = f"{gpu['multiprocessors']} multiprocessors, {gpu['memory_bytes'] / 2**30:.1f} GiB"
        yield f"cuda:{index}", f"{card}, {size}"
        try:
            yield "", f"{_kernel_set(probe.open_device(index))} kernels"
        except DeviceError as error:
            yield "", f"not usable: {error}"


def _choice(device: str) -> str:
    try:
        backend = get_model_backend(device)
    except DeviceError as error:
        return f"nothing with --device {device}: {error}"
    return f"{backend.name} ({_kernel_set(backend)} kernels)"


def _kernel_set(backend: object) -> str:
    return getattr(getattr(backend, "first", backend), "kernel_set", "NumPy")
