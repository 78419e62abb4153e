"""Places a graph's temporaries in one block of memory, reusing the space of those that are dead."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warpnet.backends.cuda.launch import Launch
from warpnet.core.tensor import Symbol

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    """`nbytes` rounded up to `ALIGNMENT`."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Arena:
    """Where each symbol lies in a block of `nbytes` bytes."""

    offsets: dict[Symbol, int]
    nbytes: int

    def at(self, base: int) -> dict[Symbol, int]:
        """Each symbol's address when the arena starts at `base`."""
        return {symbol: base + offset for symbol, offset in self.offsets.items()}


def plan_arena(launches: Sequence[Launch], inputs: Iterable[Symbol], outputs: Iterable[Symbol]) -> Arena:
    """First fit, in order of birth. Inputs come first, end to end, and like outputs they live throughout.

    Two symbols that one launch touches never overlap. That is enough under dependent launch too, since a kernel
    touches no temporary until the one before it has ended.
    """
    last_use = dict.fromkeys(inputs, len(launches))
    born = dict.fromkeys(last_use, -1)
    for index, launch in enumerate(launches):
        for tensor in launch.tensors():
            if isinstance(symbol := tensor._memory, Symbol):
                born.setdefault(symbol, index)
                last_use[symbol] = max(last_use.get(symbol, 0), index)
    for symbol in outputs:
        born.setdefault(symbol, len(launches))  # an empty result, which no launch writes
        last_use[symbol] = len(launches)

    offsets: dict[Symbol, int] = {}
    live: list[Symbol] = []
    for symbol, birth in born.items():
        live = sorted((other for other in live if last_use[other] >= birth), key=offsets.__getitem__)
        offset = 0
        for other in live:
            if offset + symbol.nbytes <= offsets[other]:
                break
            offset = max(offset, offsets[other] + aligned(other.nbytes))
        offsets[symbol] = offset
        live.append(symbol)
    return Arena(offsets, max((offset + aligned(symbol.nbytes) for symbol, offset in offsets.items()), default=0))
