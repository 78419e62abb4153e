"""What the choice of a kernel may know about the card."""

from typing import NamedTuple

from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES, PORTABLE_SHARED_BYTES


class Target(NamedTuple):
    """All that the choice of kernels may depend on, besides the problem."""

    multiprocessors: int
    hopper: bool
    dependent_launch: bool
    cluster_room: tuple[int, ...]  # on Hopper, for each size of cluster from 0 to 8: the SMs that they can fill at once
    wmma: bool = False  # the caller has asked for the WMMA GEMM

    @property
    def shared_budget(self) -> int:
        """The shared memory that a block of a decoder's step takes at most, as a rule. On Hopper two share an SM."""
        return HALF_SHARED_BYTES if self.hopper else PORTABLE_SHARED_BYTES


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def round_up(a: int, step: int) -> int:
    """The least multiple of `step` that is at least `a`."""
    return ceil_div(a, step) * step
