"""Runs one op, or a recorded program, on the compiled kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpnet.backends.native import library
from warpnet.backends.native.lowering import has_kernel, lower
from warpnet.backends.native.operands import CONSTANTS
from warpnet.backends.numpy.replay import Replay, view
from warpnet.backends.planning.arena import plan_arena
from warpnet.core import dtypes
from warpnet.core.dtypes import Array
from warpnet.core.ops import Op, Spec
from warpnet.core.program import Program
from warpnet.core.tensor import Symbol, Tensor

if TYPE_CHECKING:
    from warpnet.backends.numpy.definitions import Definition

_CACHE_LINE = 64
_STRETCH_VALUES = 1 << 22  # a call ends once it has written this many, since Python sees Ctrl-C only between calls
# A run's base addresses: 0 for constants, whose addresses are known, then the arena, then each input.
_ARENA, _INPUTS = CONSTANTS + 1, CONSTANTS + 2


def execute(op: Op, spec: Spec, variant: str) -> Array:
    """The result of an op that has a kernel."""
    memory = _aligned_bytes(dtypes.nbytes(*spec)).view(dtypes.NUMPY[spec.dtype])
    calls = library.extension().Program(variant)
    calls.add(*lower(op, Tensor(*spec, op.reads()[0]._backend, memory), _locate_constant))
    calls.run(0, 1, (0,), library.threads())
    return memory.reshape(spec.shape)


def replay_of(program: Program, variant: str | None, *, op_by_op: bool = False) -> "Replay | NativeReplay":
    """A function from the arrays of a program's inputs to fresh arrays of its outputs."""
    if variant and any(has_kernel(*node) for node in program.nodes):
        return NativeReplay(program, variant, op_by_op)
    return Replay(program)


class _Stretch(NamedTuple):
    """Neighbouring kernels, which run in one call."""

    start: int
    stop: int


class _Defined(NamedTuple):
    """An op that runs in NumPy."""

    function: "Definition"
    op: Op
    results: Sequence[Tensor]


class NativeReplay:
    """Each run has an arena of its own, so any number of threads may call it at once, and it holds nothing between.

    With `op_by_op` every op is a step of its own, for the profiler to time.
    """

    def __init__(self, program: Program, variant: str, op_by_op: bool) -> None:
        self._program = program  # which keeps the constants' memory alive
        self._places = {tensor._memory: (_INPUTS + index, 0) for index, tensor in enumerate(program.inputs)}
        stages = [self._temporaries([*op.reads(), *results]) for op, results in program.nodes]
        arena = plan_arena(stages, (), (tensor._memory for tensor in self._temporaries(program.outputs)))
        self._places |= {symbol: (_ARENA, offset) for symbol, offset in arena.offsets.items()}
        self._arena_bytes = arena.nbytes

        self._calls = library.extension().Program(variant)
        self._steps: list[_Stretch | _Defined] = []
        added = 0
        for native, nodes in groupby(program.nodes, lambda node: has_kernel(*node)):
            if not native:
                from warpnet.backends.numpy.definitions import definition  # which most programs do without

                self._steps += [_Defined(definition(op, results), op, results) for op, results in nodes]
                continue
            start, values = added, 0
            for op, (result,) in nodes:
                if added > start and (op_by_op or values >= _STRETCH_VALUES):
                    self._steps.append(_Stretch(start, added))
                    start, values = added, 0
                self._calls.add(*lower(op, result, self._locate))
                added += 1
                values += result.size
            self._steps.append(_Stretch(start, added))

    def __call__(self, inputs: Sequence[Array], walk: Callable[[list[Any]], Iterator[Any]] = iter) -> list[Array]:
        """`walk` hands out the steps, as it does for `Replay`."""
        memories = [_aligned_bytes(self._arena_bytes)]
        for array, tensor in zip(inputs, self._program.inputs, strict=True):
            memories.append(np.ascontiguousarray(array, dtypes.NUMPY[tensor.dtype]).reshape(tensor.size).view(np.uint8))
        bases = (0, *(memory.ctypes.data for memory in memories))
        read = partial(self._read, memories)
        with np.errstate(all="ignore"):
            for step in walk(self._steps):
                if type(step) is _Stretch:
                    self._calls.run(*step, bases, library.threads())
                    continue
                found = step.function(step.op, read)
                for array, result in zip(found if type(found) is tuple else (found,), step.results, strict=True):
                    if array.dtype is not dtypes.NUMPY[result.dtype]:
                        array = dtypes.convert(array, result.dtype)
                    read(result)[...] = array.reshape(result.shape)
        return [read(output).copy() for output in self._program.outputs]

    def _temporaries(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [each for each in tensors if isinstance(each._memory, Symbol) and each._memory not in self._places]

    def _locate(self, tensor: Tensor) -> tuple[int, int]:
        return self._places[tensor._memory] if isinstance(tensor._memory, Symbol) else _locate_constant(tensor)

    def _read(self, memories: list[Array], tensor: Tensor) -> Array:
        if not isinstance(symbol := tensor._memory, Symbol):
            return view(tensor)
        base, start = self._places[symbol]
        return view(tensor, memories[base - _ARENA][start : start + symbol.nbytes].view(dtypes.NUMPY[tensor.dtype]))


def _locate_constant(tensor: Tensor) -> tuple[int, int]:
    memory: Array = tensor._memory
    assert memory.flags.c_contiguous and memory.size >= tensor._offset + tensor.size
    return CONSTANTS, memory.ctypes.data


def _aligned_bytes(count: int) -> Array:
    memory = np.empty(count + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + count]
