"""From ops to launches whose overlap and memory are planned."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import warpnet.backends.cuda.ops  # noqa: F401  (which registers the lowerings)
from warpnet.backends.cuda.launch import Launch, is_constant
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.overlap import plan_overlap
from warpnet.backends.cuda.target import Target
from warpnet.backends.planning.arena import Arena, plan_arena
from warpnet.core.program import Node, Program
from warpnet.core.tensor import Tensor


class Compiled(NamedTuple):
    """`launches` keep the weights that they read alive."""

    launches: list[Launch]
    arena: Arena


def lower(nodes: Iterable[Node], inputs: Sequence[Tensor], target: Target, *, in_graph: bool) -> list[list[Launch]]:
    """The launches of each op."""
    lowering, groups = Lowering(target, in_graph=in_graph), []
    for op, results in nodes:
        done = len(lowering.launches)
        lowering.add(op, results)
        groups.append(lowering.launches[done:])
    plan_overlap(lowering.launches, lowering.state_writes, inputs, in_graph and target.dependent_launch)
    return groups


def compile_program(program: Program, target: Target) -> Compiled:
    """The launches of `program` as one graph, and the arena that they need."""
    launches = [launch for group in lower(program.nodes, program.inputs, target, in_graph=True) for launch in group]
    return Compiled(launches, arena_of(program, launches))


def arena_of(program: Program, launches: Sequence[Launch]) -> Arena:
    """The arena for `program`'s inputs and outputs, and for the temporaries of these launches of it.

    Two symbols that one launch touches never overlap. That is enough under dependent launch too, since a kernel writes
    nothing until the one before it has ended.
    """
    outputs = (tensor._memory for tensor in program.outputs if not is_constant(tensor))
    return plan_arena([launch.tensors() for launch in launches], (tensor._memory for tensor in program.inputs), outputs)
