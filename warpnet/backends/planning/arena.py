"""Places a program's temporaries in one block of memory, reusing the space of those that are dead."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warpnet.core.background import give_way
from warpnet.core.program import Program
from warpnet.core.tensor import Symbol, Tensor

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


def plan_arena(stages: Sequence[Iterable[Tensor]], inputs: Iterable[Symbol], outputs: Iterable[Symbol]) -> Arena:
    """First fit, in order of birth. `stages` has the tensors that each kernel touches, of which no two will overlap.

    Inputs come first, end to end, and like outputs they live throughout.
    """
    last_use = dict.fromkeys(inputs, len(stages))
    born = dict.fromkeys(last_use, -1)
    for index, tensors in enumerate(stages):
        for tensor in tensors:
            if isinstance(symbol := tensor._memory, Symbol):
                born.setdefault(symbol, index)
                last_use[symbol] = max(last_use.get(symbol, 0), index)
    for symbol in outputs:
        born.setdefault(symbol, len(stages))  # an empty result, which no kernel writes
        last_use[symbol] = len(stages)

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
        give_way()
    return Arena(offsets, max((offset + aligned(symbol.nbytes) for symbol, offset in offsets.items()), default=0))


def peak_bytes(program: Program) -> int:
    """The size of an arena for the results of `program`'s ops, without any scratch that its kernels add."""
    stages = [[*op.reads(), *results] for op, results in program.nodes]
    return plan_arena(stages, (tensor._memory for tensor in program.inputs), ()).nbytes
