"""Turns the ops on quantised matrices into launches, and leaves the rest to `DecoderLowering`."""

from dataclasses import replace

from warpnet.backends.cuda.choose_packed import choose_packed
from warpnet.backends.cuda.choose_project import MAX_ROWS, Projection
from warpnet.backends.cuda.launch import is_aligned, scratch
from warpnet.backends.cuda.lower_decoder import DecoderLowering
from warpnet.core import ops
from warpnet.core.decoder_ops import Project
from warpnet.core.operands import Quantized
from warpnet.core.quantized import Lookup, Quantize
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError

# Up to this many rows, reading the codes once for every 16 moves fewer bytes than writing the values and reading them.
_MOST_SLICED_ROWS = 4 * MAX_ROWS
# A larger vocabulary head is sliced for any number of rows: its values would take much of what quantising has saved.
_MOST_UNPACKED_LOGIT_WEIGHTS = 1 << 28


class QuantizedLowering(DecoderLowering):
    """A `Lowering` of every op."""

    def add(self, op: ops.Op, out: Tensor) -> None:
        if not out.size:
            return
        if isinstance(op, Quantize):
            params = {"in": op.weight, "rows": op.weight.shape[0], "columns": op.weight.shape[1]}
            self._emit(f"quantize_int{op.bits}", op.weight.dtype, out=out, importance=op.importance, **params)
        elif isinstance(op, Lookup):
            self._unpack("lookup", op.table, out, op.ids)
        elif isinstance(op, Project) and isinstance(op.weight, Quantized):
            self._project_quantized(op, op.weight, out)
        else:
            return super().add(op, out)
        self._written.add(out._memory)

    def _unpack(self, family: str, matrix: Quantized, out: Tensor, ids: Tensor | None = None) -> None:
        if not is_aligned(matrix.data):
            raise InputError("the data of a quantised matrix must start on 16 bytes")
        params = {"in": matrix.data, "rows": out.size // matrix.shape[1], "columns": matrix.shape[1]}
        self._emit(f"{family}_int{matrix.bits}", matrix.dtype, out=out, ids=ids, **params)

    def _project_quantized(self, op: Project, weight: Quantized, out: Tensor) -> None:
        m, n = out.shape
        problem = Projection(m, n, weight.shape[1], op.gated, bits=weight.bits)
        large_head = op.norm and out.dtype == "float32" and n * problem.k > _MOST_UNPACKED_LOGIT_WEIGHTS
        if weight.dtype != "float32" and (m <= _MOST_SLICED_ROWS or large_head) and is_aligned(weight.data):
            if op.norm:
                fusable = all(map(is_aligned, (op.x, *op.norm.vectors)))
                if fusable and (plan := choose_packed(problem._replace(normed=True), self._target)):
                    return self._emit_projection(op, out, plan, (weight.data, *op.norm.vectors))
                op = replace(op, x=self._normalised(op.x, op.norm, weight.dtype), norm=None)
            spans = [(start, min(start + MAX_ROWS, m)) for start in range(0, m, MAX_ROWS)]
            plans = [choose_packed(problem._replace(m=stop - start), self._target) for start, stop in spans]
            if all(plans) and is_aligned(op.x):
                for span, plan in zip(spans, filter(None, plans), strict=True):
                    part = replace(op, x=op.x.rows(*span), residual=op.residual and op.residual.rows(*span))
                    self._emit_projection(part, out.rows(*span), plan, (weight.data,))
                return
        self._unpack("dequantize", weight, values := scratch(out, weight.shape, weight.dtype))
        self._project(replace(op, weight=values), out)
