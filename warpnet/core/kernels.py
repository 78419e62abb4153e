"""Which kernels the calls of a thread may use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from warpnet.errors import InputError

_CPU_KERNELS = ("numpy", "avx2", "avx512", "avx512_vnni", "amx", "neon", "neon_dotprod")


@dataclass(frozen=True)
class KernelChoice:
    """Whether the Hopper kernels, and dependent launch, may be used where the card has them; and the CPU's kernels."""

    hopper: bool = True
    dependent_launch: bool = True
    cpu: str = "auto"
    wmma: bool = False  # the WMMA GEMM in place of the portable one


KERNEL_CHOICE = ContextVar("warpnet_kernels", default=KernelChoice())  # noqa: B039


def use_kernels(kernels: str = "auto", *, dependent_launch: bool = True) -> AbstractContextManager[None]:
    """Choose the kernels for the calls that this thread makes inside a `with` block.

    The CPU's kernels can also be chosen without `with`, for all of the thread's later calls.

    `"auto"` takes the fastest that the device runs. On a GPU, `"portable"` takes those that an A100 or an RTX card
    would, and `"wmma"` the same with the WMMA GEMM.
    On the CPU, `"numpy"` takes the NumPy definitions, and a name such as `"avx2"` that instruction set.
    Turning `dependent_launch` off makes each kernel of a graph wait for the last to end; results keep their bits.
    """
    if kernels not in ("auto", "portable", "wmma", *_CPU_KERNELS):
        for_cpu = ", ".join(map(repr, _CPU_KERNELS))
        known = f"'auto' or 'portable', on a GPU 'wmma', or on the CPU {for_cpu}"
        raise InputError(f"use_kernels: unknown kernels {kernels!r}; use {known}")
    hopper = kernels not in ("portable", "wmma")
    cpu = kernels if kernels in _CPU_KERNELS else "auto"
    before = _choose_for_cpu(cpu)
    return _block(KernelChoice(hopper, hopper and dependent_launch, cpu, wmma=kernels == "wmma"), before)


def _choose_for_cpu(kernels: str) -> str:
    """Returns the choice that it replaces."""
    before = KERNEL_CHOICE.get()
    KERNEL_CHOICE.set(replace(before, cpu=kernels))
    return before.cpu


@contextmanager
def _block(choice: KernelChoice, cpu_afterwards: str) -> Iterator[None]:
    token = KERNEL_CHOICE.set(choice)
    try:
        yield
    finally:
        KERNEL_CHOICE.reset(token)
        _choose_for_cpu(cpu_afterwards)
