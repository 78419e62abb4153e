"""Removes a norm that stands between linear layers by handing its work to them.

csrc/hopper/folded_norm.cuh has the algebra. The vectors that it needs are computed once from the weights, so this is
only for programs whose weights never change.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np

from warpnet.backends.cuda.launch import is_aligned, is_constant
from warpnet.core import dtypes
from warpnet.core.operands import Norm
from warpnet.core.ops import Linear, Map, Normalize, Op
from warpnet.core.ops.cost import norm_name
from warpnet.core.program import Program
from warpnet.core.tensor import Tensor

_MOST_ROWS = 4096  # beyond this the longer epilogues cost more than the launch and the pass over L2 that they save


@dataclass(frozen=True)
class FoldedLinear(Linear):
    """A `Linear` that does part of a norm's work."""

    feeds: Norm | None = None  # store the result times this norm's weight, with its rows' statistics
    takes: Norm | None = None  # x, or the residual, was stored by a Linear that feeds this norm
    takes_residual: bool = False
    shift: Tensor | None = None

    def stages(self) -> list[str | None]:
        _, product, activation, residual = super().stages()
        if self.takes_residual:
            return [product, activation, "normed residual", "stats" if self.feeds else None]
        return [norm_name(self.takes), product, activation, residual, "stats" if self.feeds else None]


def _is_plain(op: Op | None) -> TypeGuard[Linear]:
    """Whether `op` is a `Linear` that works in one dtype throughout."""
    return isinstance(op, Linear) and isinstance(op.weight, Tensor) and not op.pre_norm and not op.dtype


def _is(view: Tensor | None, result: Tensor) -> bool:
    return (
        view is not None
        and view._memory is result._memory
        and view.size == result.size
        and view.shape[-1:] == result.shape[-1:]
    )


def _folded(op: Linear) -> FoldedLinear:
    """`op` with the fields of a fold, empty if it has none."""
    return op if isinstance(op, FoldedLinear) else FoldedLinear(**vars(op))


class NormFolder:
    """Folds the programs of one model, which share the derived vectors."""

    def __init__(self) -> None:
        self._vectors: dict[tuple[object, ...], tuple[Tensor, Tensor | None]] = {}

    def fold(self, program: Program) -> Program:
        """`program` without the norms that can be folded."""
        ops: dict[int, Op] = {index: op for index, (op, _) in enumerate(program.nodes)}
        results = [own for _, own in program.nodes]
        makers = {result._memory: index for index, own in enumerate(results) for result in own}
        readers = defaultdict(list)
        for index, op in ops.items():
            for tensor in op.reads():
                readers[tensor._memory].append(index)
        kept = {output._memory for output in program.outputs}

        for index, (op, own) in enumerate(program.nodes):
            if not (isinstance(op, Normalize) and self._suits(op)) or own[0]._memory in kept:
                continue
            (result,) = own
            source = makers.get(op.x._memory, -1)
            maker = ops.get(source)
            if not (_is_plain(maker) and _is(op.x, results[source][0])) or maker.gated or _folded(maker).feeds:
                continue
            # The norm's weight is multiplied into what is stored, so nothing else may read that.
            if op.norm.weight is not None and (readers[op.x._memory] != [index] or op.x._memory in kept):
                continue
            takers = {reader: self._taker(ops[reader], op, result) for reader in readers[result._memory]}
            if all(takers.values()):
                ops.update({reader: taker for reader, taker in takers.items() if taker})
                ops[source] = replace(_folded(maker), feeds=op.norm)
                del ops[index]
        return replace(program, nodes=tuple((op, results[index]) for index, op in ops.items()))

    @staticmethod
    def _suits(op: Normalize) -> bool:
        constant = all(is_constant(vector) and is_aligned(vector) for vector in op.reads()[1:])
        plain = op.norm.kind != "l2" and op.residual is None
        whole = op.x.dtype != "float32" and op.x.size > 0 and op.x.shape[-1] % 64 == 0
        return constant and plain and whole and op.x.size // op.x.shape[-1] <= _MOST_ROWS

    def _taker(self, reader: Op, op: Normalize, result: Tensor) -> FoldedLinear | None:
        """`reader` as it would take the norm's stored input in place of its result, if it can."""
        if not _is_plain(reader) or _folded(reader).takes:
            return None
        if reader.check()[0].shape[-1] % 8:  # the kernels read `shift` in aligned pairs
            return None
        as_x, as_residual = _is(reader.x, result), _is(reader.residual, result)
        reads_once = sum(tensor._memory is result._memory for tensor in reader.reads()) == 1
        constant = all(is_constant(tensor) for tensor in (reader.weight, reader.bias) if isinstance(tensor, Tensor))
        if not (reads_once and constant and (as_x or (as_residual and not reader.activation and not reader.gated))):
            return None
        key = (reader.weight, reader.bias, op.norm, as_x)
        if key not in self._vectors:
            self._vectors[key] = self._derive(reader, op, as_x)
        shift, bias = self._vectors[key]
        taker = replace(_folded(reader), takes=op.norm, takes_residual=not as_x, shift=shift, bias=bias)
        return replace(taker, x=op.x.reshape(reader.x.shape)) if as_x else replace(taker, residual=op.x)

    @staticmethod
    def _derive(reader: Linear, op: Normalize, as_x: bool) -> tuple[Tensor, Tensor | None]:
        """The `shift` and `bias` with which `reader` takes the norm."""
        gain, offset, bias = op.norm.weight, op.norm.bias, reader.bias
        if gain is None:
            gain = op.x._backend.upload(np.ones(op.x.shape[-1], dtypes.NUMPY[op.x.dtype]))
        if as_x:
            shift = Linear(gain, reader.weight).run()
            return shift, bias if offset is None else Linear(offset, reader.weight, bias).run()
        if offset is None or bias is None:
            return gain, offset if bias is None else bias
        return gain, Map(bias, "add", offset).run()
