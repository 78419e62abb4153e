"""Which kernels the calls of a thread may use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from warpnet.errors import InputError


class KernelChoice(NamedTuple):
    """Whether the Hopper kernels, and dependent launch, may be used where the card has them."""

    hopper: bool = True
    dependent_launch: bool = True


KERNEL_CHOICE = ContextVar("warpnet_kernels", default=KernelChoice())  # noqa: B039


@contextmanager
def use_kernels(kernels: str = "auto", *, dependent_launch: bool = True) -> Iterator[None]:
    """Choose the GPU kernels for the calls that this thread makes inside the block.

    `"auto"` takes the fastest that the card runs. `"portable"` takes those that an A100 or an RTX card would.
    Turning `dependent_launch` off makes each kernel of a graph wait for the last to end; results keep their bits.
    """
    if kernels not in ("auto", "portable"):
        raise InputError(f"use_kernels: unknown kernels {kernels!r}; use 'auto' or 'portable'")
    token = KERNEL_CHOICE.set(KernelChoice(kernels == "auto", kernels == "auto" and dependent_launch))
    try:
        yield
    finally:
        KERNEL_CHOICE.reset(token)
