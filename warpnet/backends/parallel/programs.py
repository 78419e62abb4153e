"""Turns a program that was recorded once for all the ranks into the program of one device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from warpnet.core.backend import Backend
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear, Op
from warpnet.core.ops.all_reduce import AllReduce
from warpnet.core.ops.experts import Experts
from warpnet.core.program import Node, Program, with_tensors
from warpnet.core.tensor import Symbol, Tensor, stand_in


@dataclass(frozen=True, eq=False)
class Shards:
    """The memory of a tensor: each rank's own. Ranks on one device have the same if their values are the same."""

    memories: Sequence[Any]
    summed: bool = False
    """It is some columns of a matrix, so that a product with it is the sum of all the ranks' products."""


def program_of(program: Program, device: Backend, ranks: Sequence[int], *, linked: bool) -> Program:
    """What `device` runs for its `ranks`. If it is `linked`, other devices run the rest.

    An op whose operands are the same for all these ranks runs once. The others run rank after rank, up to the next sum.
    There each rank takes the result of the one before as its residual, so that the last has the device's total.
    """
    placed: dict[Symbol, dict[int, Symbol]] = {}

    def local(rank: int, tensor: Tensor) -> Tensor:
        memory = tensor._memory
        own = placed[memory][rank] if isinstance(memory, Symbol) else memory.memories[rank]
        return Tensor(tensor.shape, tensor.dtype, device, own, tensor._offset)

    def fresh(tensors: Sequence[Tensor], owners: Sequence[int]) -> list[Tensor]:
        made = [stand_in(tensor.shape, tensor.dtype, device) for tensor in tensors]
        for tensor, own in zip(tensors, made, strict=True):
            placed.setdefault(tensor._memory, {}).update(dict.fromkeys(owners, own._memory))
        return made

    def differs(tensor: Tensor) -> bool:
        return len({id(local(rank, tensor)._memory) for rank in ranks}) > 1

    inputs = fresh(program.inputs, ranks)
    nodes: list[Node] = []
    waiting: dict[int, list[Node]] = {rank: [] for rank in ranks}
    for op, results in program.nodes:
        if _is_summed(op):
            total = None
            for rank in ranks:
                own = with_tensors(op, partial(local, rank))
                nodes += [*waiting[rank], (replace(own, residual=total) if rank else own, fresh(results, ranks))]
                (total,), waiting[rank] = nodes[-1][1], []
            if linked and total is not None:
                nodes.append((AllReduce(total), fresh(results, ranks)))
        elif len(ranks) > 1 and any(map(differs, op.reads())):
            for rank in ranks:
                waiting[rank].append((with_tensors(op, partial(local, rank)), fresh(results, [rank])))
        else:
            nodes.append((with_tensors(op, partial(local, ranks[0])), fresh(results, ranks)))
    assert not any(waiting.values()), "every layer that is split ends in a sum"
    return Program(tuple(inputs), tuple(nodes), tuple(local(ranks[0], output) for output in program.outputs))


def _is_summed(op: Op) -> bool:
    if not isinstance(op, Linear | Experts):
        return False
    weight = op.weight if isinstance(op, Linear) else op.down
    memory = (weight.data if isinstance(weight, Quantized) else weight)._memory
    return isinstance(memory, Shards) and memory.summed
