"""Which kernels a GPU runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from warpnet.errors import InputError


class Target(NamedTuple):
    """All that the choice of kernels may depend on, besides the problem."""

    multiprocessors: int
    hopper: bool
    dependent_launch: bool
    cluster_room: tuple[int, ...]  # on Hopper, for each size of cluster from 0 to 8: the SMs that they can fill at once


# Whether the Hopper kernels, and dependent launch, may be used where the card has them.
allowed: ContextVar[tuple[bool, bool]] = ContextVar("warpnet_kernels", default=(True, True))


@contextmanager
def use_kernels(kernels: str = "auto", *, dependent_launch: bool = True) -> Iterator[None]:
    """Choose the GPU kernels for the calls that this thread makes inside the block.

    `"auto"` takes the fastest that the card runs. `"portable"` takes those that an A100 or an RTX card would.
    Turning `dependent_launch` off makes each kernel of a graph wait for the last to end; results keep their bits.
    """
    if kernels not in ("auto", "portable"):
        raise InputError(f"use_kernels: unknown kernels {kernels!r}; use 'auto' or 'portable'")
    token = allowed.set((kernels == "auto", kernels == "auto" and dependent_launch))
    try:
        yield
    finally:
        allowed.reset(token)
