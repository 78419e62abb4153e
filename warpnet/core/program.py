"""A forward pass as a value: the flat list of ops that a function ran on tensors without values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warpnet.core.backend import Backend
from warpnet.core.ops import Op
from warpnet.core.tensor import Shape, Symbol, Tensor, stand_in
from warpnet.errors import InputError

Node = tuple[Op, Sequence[Tensor]]
"""An op and its results."""


@dataclass(frozen=True)
class Program:
    """Tensors whose memory is not a `Symbol` are constants, such as weights."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]


def record(function: Callable[..., Sequence[Tensor]], backend: Backend, inputs: Sequence[tuple[Shape, str]]) -> Program:
    """Call `function` once, on stand-ins for tensors of these shapes and dtypes."""
    tape: list[Any] = [None]  # never empty while recording, which is how an op spots a stand-in that escaped
    stand_ins = tuple(stand_in(shape, dtype, backend, tape) for shape, dtype in inputs)
    try:
        outputs = tuple(function(*stand_ins))
        if any(isinstance(out._memory, Symbol) and out._memory.tape is not tape for out in outputs):
            raise InputError("the function returned a tensor that belongs to another recording")
        return Program(stand_ins, tuple(tape[1:]), outputs)
    finally:
        tape.clear()
