"""Runs a recorded program. Its ops were checked when they were recorded, so only their arithmetic is left."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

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
        from warpnet.backends.numpy.definitions import definition  # which the native kernels should not wait for

        self._program = program
        results = (result for _, own in program.nodes for result in own)
        self._owners = {tensor._memory: tensor for tensor in (*program.inputs, *results)}
        self._constants: dict[Tensor, Array] = {}
        last_use: dict[Symbol, int] = {}
        stand_ins: set[Tensor] = set()
        for index, tensors in enumerate([*([*op.reads(), *own] for op, own in program.nodes), program.outputs]):
            for tensor in tensors:
                if isinstance(tensor._memory, Symbol):
                    last_use[tensor._memory] = index
                    stand_ins.add(tensor)
                else:
                    self._constants[tensor] = view(tensor)
        finished: list[list[Tensor]] = [[] for _ in range(len(program.nodes) + 1)]
        for tensor in stand_ins:
            finished[last_use[tensor._memory]].append(tensor)
        self._steps = [
            (definition(op, own), op, own, done) for (op, own), done in zip(program.nodes, finished, strict=False)
        ]

    def __call__(self, inputs: Sequence[Array], walk: Callable[[list[Any]], Iterator[Any]] = iter) -> list[Array]:
        """`walk` hands out the steps, which lets the profiler read its clock between them."""
        arrays = _Arrays(self._constants, self._owners)
        arrays.update(zip(self._program.inputs, inputs, strict=True))
        read = arrays.__getitem__
        with np.errstate(all="ignore"):
            for function, op, results, done in walk(self._steps):
                found = function(op, read)
                for array, result in zip(found if type(found) is tuple else (found,), results, strict=True):
                    if array.dtype is not dtypes.NUMPY[result.dtype] or not array.flags.c_contiguous:
                        array = dtypes.convert(array, result.dtype)
                    arrays[result] = array.reshape(result.shape)
                for tensor in done:
                    arrays.pop(tensor, None)
        return [read(output).copy() for output in self._program.outputs]
