"""Random inputs that WarpNet and its peers share, rotated so that no call finds them in the L2 cache."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch

import warpnet as wn
from benchmarks.harness import accuracy, timing
from benchmarks.harness.cases import WARPNET

ROTATION_BYTES = 150_000_000
_ALIGNMENT = 256  # elements; each tensor starts as aligned as a fresh allocation


class Operands:
    """Sets of 16-bit tensors of these shapes, normally distributed with the given deviations, by default 1.

    Every call, whoever makes it, takes the next set. Outputs are not rotated: each side allocates from its own pool.
    """

    def __init__(
        self, *shapes: Sequence[int], deviations: Mapping[int, float] | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        widths = [math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT for shape in shapes]
        count = max(2, math.ceil(ROTATION_BYTES / (2 * sum(widths))))
        columns = torch.randn(count, sum(widths), dtype=dtype, device="cuda").split(widths, dim=1)
        for index, deviation in (deviations or {}).items():
            columns[index].mul_(deviation)
        self._theirs = [
            [column[row, : math.prod(shape)].view(tuple(shape)) for column, shape in zip(columns, shapes, strict=True)]
            for row in range(count)
        ]
        self._ours = [[wn.from_dlpack(tensor) for tensor in tensors] for tensors in self._theirs]
        self._turns = itertools.cycle([*range(1, count), 0])  # `check` leaves set 0 in the cache

    def warpnet(self, function: Callable[..., wn.Tensor]) -> Callable[[], object]:
        """A call of `function` on the next set, as WarpNet tensors."""
        return lambda: function(*self._ours[next(self._turns)])

    def peer(self, function: Callable[..., torch.Tensor]) -> Callable[[], object]:
        """A call of `function` on the next set, as PyTorch tensors."""
        return lambda: function(*self._theirs[next(self._turns)])

    def check(self, function: Callable[..., wn.Tensor], reference: Callable[..., torch.Tensor]) -> None:
        """Raise unless WarpNet's `function` agrees with `reference` run in float32."""
        answer = torch.from_dlpack(function(*self._ours[0])).float()
        accuracy.check(WARPNET, answer, reference(*(tensor.float() for tensor in self._theirs[0])), accuracy.BFLOAT16)

    def race(
        self,
        function: Callable[..., wn.Tensor],
        reference: Callable[..., torch.Tensor],
        peers: Mapping[str, Callable[..., torch.Tensor]],
    ) -> dict[str, float]:
        """Check WarpNet's `function`, then give its device microseconds and each peer's."""
        self.check(function, reference)
        calls = {WARPNET: self.warpnet(function), **{name: self.peer(peer) for name, peer in peers.items()}}
        return timing.device_times(calls)


@functools.cache
def start() -> None:
    """Start the profiler and both libraries on the GPU."""
    timing.start()
    wn.tensor([0.0], device="cuda")
