"""A forward pass as a value: the flat list of ops that a function ran on tensors without values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warpnet.core.backend import Backend
from warpnet.core.operands import Operand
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


def evaluate(program: Program, inputs: Sequence[Tensor], run: Callable[[Op], Sequence[Tensor]]) -> list[Tensor]:
    """The program's outputs, from calling `run` with each op in turn, on real tensors."""
    values = {stand_in._memory: tensor for stand_in, tensor in zip(program.inputs, inputs, strict=True)}
    readings = [*(op.reads() for op, _ in program.nodes), program.outputs]
    last_use = {
        tensor._memory: index
        for index, tensors in enumerate(readings)
        for tensor in tensors
        if isinstance(tensor._memory, Symbol)
    }

    for index, (op, results) in enumerate(program.nodes):
        values.update(zip((result._memory for result in results), run(_real(op, values)), strict=True))
        values = {symbol: tensor for symbol, tensor in values.items() if last_use.get(symbol, -1) > index}
    return [_real(output, values) for output in program.outputs]


def _real(value: Any, values: Mapping[Symbol, Tensor]) -> Any:
    """`value`, with a view of its tensor in `values` for each stand-in in it."""

    def real(tensor: Tensor) -> Tensor:
        if not isinstance(tensor._memory, Symbol):
            return tensor
        base = values[tensor._memory]
        return Tensor(tensor.shape, tensor.dtype, base._backend, base._memory, base._offset + tensor._offset)

    return with_tensors(value, real)


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """An op or one of its arguments, with what `change` makes of each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Op | Operand):
        return replace(value, **{name: with_tensors(field, change) for name, field in vars(value).items()})  # type: ignore[type-var]
    return tuple(with_tensors(item, change) for item in value) if type(value) is tuple else value
