"""The least that each op must do for the live tokens: its FLOPs, and the bytes that it reads or writes, each once.

Products of matrices count two FLOPs for each multiply-add, and nothing for what is fused with them. Tables of lengths
and pages are left out of the bytes.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from warpnet.backends.cuda.fold import FoldedLinear
from warpnet.core import dtypes, ops
from warpnet.core.decoder_ops import CachedAttention, Project, Recall, Sample
from warpnet.core.operands import Heads, Norm, Quantized, Rotation
from warpnet.core.program import Step
from warpnet.core.quantized import Lookup, Quantize
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError
from warpnet.profiler.workloads import Workload

# FLOPs for each element. A function such as exp or GELU counts as one.
_NORM_FLOPS = {"layer": 5, "rms": 3, "l2": 3}
_SOFTMAX_FLOPS, _ROTATION_FLOPS = 5, 3


class Cost(NamedTuple):
    """`dtype` is that of the arithmetic's operands."""

    name: str
    shape: str
    dtype: str
    flops: int
    bytes: int


def costs(workload: Workload, steps: Sequence[Step]) -> Iterator[Cost]:
    """The cost of each step. A model's tensors have a row for each token up to its `Pool`, then one for each input."""
    rows = workload.live and sum(workload.live.lengths)
    for op, out in steps:
        yield _Counter(workload, out, rows).cost(op)
        if workload.live and isinstance(op, ops.Pool):
            rows = len(workload.live.lengths)


def _name(*parts: object) -> str:
    return " + ".join(part for part in parts if isinstance(part, str))


def _shape(*sizes: object) -> str:
    return " x ".join(map(str, sizes or [1]))


def _heads(heads: Heads) -> str:
    return _shape(heads.count if heads.kv_count == heads.count else f"{heads.count}/{heads.kv_count}", heads.size)


def _norm_name(norm: Norm | None) -> str | None:
    return f"{norm.kind}_norm" if norm else None


def _vectors(norm: Norm | None) -> list[Tensor]:
    return norm.vectors if norm else []


def _norm_flops(norm: Norm | None) -> int:
    return _NORM_FLOPS[norm.kind] + len(norm.vectors) if norm else 0


def _whole(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in set(tensors) if tensor is not None)


def _row_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // max(tensor.shape[0], 1)


def _seen(queries: int, keys: int, causal: bool, window: int | None) -> tuple[int, int]:
    """The pairs of a query and a key that it sees, and the keys that any query sees."""
    places, reach = np.arange(keys - queries, keys), min(window or keys + queries, keys + queries)
    first, stop = np.maximum(places - reach + 1, 0), np.minimum(places + (1 if causal else reach), keys)
    return int(np.maximum(stop - first, 0).sum()), keys - int(first.min(initial=keys))


class _Counter:
    """Counts for the op that gives `out`, of which only the first `rows` rows are live; all, if that is None."""

    def __init__(self, workload: Workload, out: Tensor, rows: int | None) -> None:
        self._workload, self._live, self._out = workload, workload.live, out
        self._dims = out.shape if rows is None else (rows, *out.shape[1:])
        self._rows = rows
        self._size = out.size if rows is None else rows * (out.size // out.shape[0])

    def cost(self, op: ops.Op) -> Cost:
        match op:
            case ops.Linear() | Project():
                return self._linear(op)
            case ops.Matmul():
                flops, shape = 2 * self._size * op.a.shape[-1], _shape(*self._dims, op.a.shape[-1])
                return Cost("matmul", shape, op.a.dtype, flops, self._moved(op))
            case ops.Attention():
                return self._attention(op)
            case CachedAttention():
                return self._cached_attention(op)
            case ops.Embed():
                return self._embed(op)
            case ops.Pool():
                return self._pool(op)
            case ops.Normalize():
                name = _name(op.residual and "residual", _norm_name(op.norm))
                each = _norm_flops(op.norm) + (op.residual is not None)
                return self._by_element(name, each, self._moved(op, op.x, op.residual))
            case ops.Softmax():
                return self._by_element("softmax", _SOFTMAX_FLOPS, self._moved(op, op.x))
            case ops.Map():
                other = op.other if isinstance(op.other, Tensor) and op.other.shape == self._out.shape else None
                name, each = _name(op.combine, op.activation) or "convert", bool(op.combine) + bool(op.activation)
                return self._by_element(name, each, self._moved(op, op.x, other))
            case ops.Rotary():
                turned = self._dims[0] * (op.heads.count + op.heads.kv_count)
                flops = turned * op.rotation.table.shape[1] * _ROTATION_FLOPS
                nbytes = self._of_rows(op.qkv, self._out) + self._rotation_bytes(op.rotation)
                return Cost("rotary", _shape(*self._dims), op.qkv.dtype, flops, nbytes)
            case ops.Patches():
                images = len(self._live.lengths) if self._live else op.pixels.shape[0]
                nbytes = images * _row_bytes(op.pixels) + _whole([op.scale, op.offset]) + self._of_rows(self._out)
                return self._by_element("patches", 2, nbytes)
            case Lookup():
                nbytes = self._of_rows(op.ids, self._out) + self._dims[0] * op.table.nbytes // op.table.shape[0]
                return self._by_element(f"int{op.table.bits} embed", 0, nbytes)
            case Quantize():
                return Cost(f"quantize to int{op.bits}", _shape(*op.weight.shape), "float32", 0, self._moved(op))
            case Recall():
                return self._by_element("recall", 0, self._of_rows(op.ids, self._out) + self._of_rows(self._out))
            case Sample():
                rows, vocab = self._dims[0], op.logits.shape[1]
                return Cost("sample", _shape(rows, vocab), "float32", rows * vocab, self._of_rows(op.logits, self._out))
        raise UnsupportedError(f"profile: the cost of {type(op).__name__} is not known")

    def _of_rows(self, *tensors: Tensor | None) -> int:
        if self._rows is None:
            return _whole(tensors)
        return self._rows * sum(_row_bytes(tensor) for tensor in set(tensors) if tensor is not None)

    def _moved(self, op: ops.Op, *by_row: Tensor | None) -> int:
        """The live rows of these inputs and of the result, and all of every other input."""
        return self._of_rows(*by_row, self._out) + _whole(set(op.inputs()) - set(by_row))

    def _by_element(self, name: str, flops_each: int, nbytes: int) -> Cost:
        return Cost(name, _shape(*self._dims), self._out.dtype, flops_each * self._size, nbytes)

    def _linear(self, op: ops.Linear | Project) -> Cost:
        norm = op.norm if isinstance(op, Project) else None
        m, n, k = self._size // max(self._dims[-1], 1), self._dims[-1] * (1 + op.gated), op.x.shape[-1]
        product = f"int{op.weight.bits} linear" if isinstance(op.weight, Quantized) else "linear"
        activation = f"gated {op.activation or 'product'}" if op.gated else op.activation
        before, residual, after = _norm_name(norm), op.residual and "residual", None
        if isinstance(op, FoldedLinear):
            before, residual = (None, "normed residual") if op.takes_residual else (_norm_name(op.takes), residual)
            after = op.feeds and "stats"
        name = _name(before, product, activation, residual, after)
        return Cost(name, _shape(m, n, k), op.weight.dtype, 2 * m * n * k, self._moved(op, op.x, op.residual))

    def _embed(self, op: ops.Embed) -> Cost:
        nbytes = self._of_rows(self._out, *(ids for _, ids in op.lookups)) + _whole(_vectors(op.norm))
        for table, ids in op.lookups:
            values = self._workload.read(ids)
            distinct = self._dims[0] if values is None else len(np.unique(values.reshape(-1)[: self._rows]))
            nbytes += min(distinct, table.shape[0]) * _row_bytes(table)
        each = len(op.lookups) - 1 + _norm_flops(op.norm)
        return self._by_element(_name("embed", _norm_name(op.norm)), each, nbytes)

    def _pool(self, op: ops.Pool) -> Cost:
        count, tokens = (len(self._live.lengths), self._dims[0]) if self._live else (op.sequences.count, op.x.shape[0])
        sums = sum(mode not in ("first", "last") for mode in op.modes)
        read = tokens if sums else min(count * len(op.modes), tokens)
        nbytes, width = read * _row_bytes(op.x) + count * _row_bytes(self._out), op.x.shape[1]
        return Cost(f"pool {', '.join(op.modes)}", _shape(tokens, width), op.x.dtype, sums * tokens * width, nbytes)

    def _attention(self, op: ops.Attention) -> Cost:
        count = op.sequences.count
        even = [op.qkv[0].shape[0] // count] * count, [op.qkv[-1].shape[0] // count] * count
        name = _name(f"{'causal ' * op.causal}attention", op.window and "window", op.relative_bias and "bias")
        return self._attend(op, name, op.causal, *(self._live or even), _whole([op.relative_bias]))

    def _cached_attention(self, op: CachedAttention) -> Cost:
        """A new key or value is read from `qkv` in place of the cache, and written to the cache besides."""
        assert self._live is not None
        appended = self._dims[0] * sum(op.heads.widths[1:]) * dtypes.NUMPY[op.qkv.dtype].itemsize
        name = _name(op.rotation and "rotary", "cached attention", op.window and "window")
        return self._attend(op, name, True, *self._live, appended + self._rotation_bytes(op.rotation))

    def _attend(
        self,
        op: ops.Attention | CachedAttention,
        name: str,
        causal: bool,
        queries: list[int],
        keys: list[int],
        other_bytes: int,
    ) -> Cost:
        seen = [_seen(*sizes, causal, op.window) for sizes in zip(queries, keys, strict=True)]
        (width, kv_width, _), dtype = op.heads.widths, self._out.dtype
        elements = 2 * sum(queries) * width + 2 * sum(count for _, count in seen) * kv_width
        nbytes = elements * dtypes.NUMPY[dtype].itemsize + other_bytes
        shape = _shape(sum(queries), max(keys), _heads(op.heads))
        return Cost(name, shape, dtype, 4 * sum(pairs for pairs, _ in seen) * width, nbytes)

    def _rotation_bytes(self, rotation: Rotation | None) -> int:
        """The positions, the table's row for each distinct one, and the norms' weights."""
        if rotation is None:
            return 0
        positions = self._workload.read(rotation.positions)
        distinct = self._dims[0] if positions is None else len(np.unique(positions[: self._rows]))
        norms = _whole([*_vectors(rotation.query_norm), *_vectors(rotation.key_norm)])
        return self._of_rows(rotation.positions) + distinct * _row_bytes(rotation.table) + norms
