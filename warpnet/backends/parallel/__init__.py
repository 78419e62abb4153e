"""Tensor parallelism: several ranks as one backend."""

from collections.abc import Sequence

from warpnet.backends.numpy import CPU
from warpnet.backends.parallel.backend import ParallelBackend
from warpnet.core.backend import Backend
from warpnet.errors import UnsupportedError


def join(ranks: Sequence[Backend]) -> ParallelBackend:
    """The backend whose ranks lie on these devices. Only different GPUs need NCCL."""
    devices = list(dict.fromkeys(ranks))
    if len(devices) == 1:
        return ParallelBackend(ranks)
    if CPU in devices:
        names = " and ".join(device.name for device in devices)
        raise UnsupportedError(f"a model cannot be split between {names}; list only GPUs, or only 'cpu'")
    from warpnet.backends.cuda.runtime.link import link_of

    return ParallelBackend(ranks, link_of(devices))
