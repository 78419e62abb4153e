"""Runs a recorded program. Its ops were checked when they were recorded, so only their arithmetic is left."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from warpnet.backends.cpu.maths import definition
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.program import Program
from warpnet.core.tensor import Symbol, Tensor


def view(tensor: Tensor, flat: Array | None = None) -> Array:
    """The array of `tensor`, in its own memory or in `flat`."""
    memory: Array = tensor._memory if flat is None else flat
    return memory[tensor._offset : tensor._offset + tensor.size].reshape(tensor.shape)


class _Arrays(dict[Tensor, Array]):
    """The array of each tensor. A view of a stand-in is made when it is first read."""

    def __init__(self, constants: dict[Tensor, Array], owners: dict[Symbol, Tensor]) -> None:
        super().__init__(constants)
        self._owners = owners

    def __missing__(self, tensor: Tensor) -> Array:
        array = self[tensor] = view(tensor, self[self._owners[tensor._memory]].reshape(-1))
        return array


class Replay:
    """A function from the arrays of a program's inputs to fresh arrays of its outputs."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._owners = {tensor._memory: tensor for tensor in (*program.inputs, *(out for _, out in program.steps))}
        self._constants: dict[Tensor, Array] = {}
        last_use: dict[Symbol, int] = {}
        stand_ins: set[Tensor] = set()
        for index, tensors in enumerate([*([*op.inputs(), out] for op, out in program.steps), program.outputs]):
            for tensor in tensors:
                if isinstance(tensor._memory, Symbol):
                    last_use[tensor._memory] = index
                    stand_ins.add(tensor)
                else:
                    self._constants[tensor] = view(tensor)
        finished: list[list[Tensor]] = [[] for _ in range(len(program.steps) + 1)]
        for tensor in stand_ins:
            finished[last_use[tensor._memory]].append(tensor)
        self._steps = [
            (definition(op, out.shape), op, out, dtypes.NUMPY[out.dtype], done)
            for (op, out), done in zip(program.steps, finished, strict=False)
        ]

    def __call__(self, inputs: Sequence[Array], walk: Callable[[list[Any]], Iterator[Any]] = iter) -> list[Array]:
        """`walk` hands out the steps, which lets the profiler read its clock between them."""
        arrays = _Arrays(self._constants, self._owners)
        arrays.update(zip(self._program.inputs, inputs, strict=True))
        read = arrays.__getitem__
        with np.errstate(all="ignore"):
            for function, op, out, dtype, done in walk(self._steps):
                result = function(op, read)
                if result.dtype is not dtype or not result.flags.c_contiguous:
                    result = dtypes.convert(result, out.dtype)
                arrays[out] = result.reshape(out.shape)
                for tensor in done:
                    arrays.pop(tensor, None)
        return [read(output).copy() for output in self._program.outputs]
