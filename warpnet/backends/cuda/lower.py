"""Turns ops into kernel launches. Nothing here touches a GPU."""

import math
from dataclasses import replace
from functools import singledispatchmethod
from typing import Any

from warpnet.backends.cuda import launch as enums
from warpnet.backends.cuda.choose_attention import Attend, attention_blocks, choose_attention
from warpnet.backends.cuda.choose_gemm import choose_gemm
from warpnet.backends.cuda.choose_rows import Rows, choose_rows
from warpnet.backends.cuda.fold import folded
from warpnet.backends.cuda.gemm_plans import Gemm, ceil_div
from warpnet.backends.cuda.launch import Launch, is_aligned, is_constant, scratch, shifted
from warpnet.backends.cuda.settings import Target
from warpnet.backends.cuda.strides import broadcast_strides, merge_axes
from warpnet.core import dtypes, ops
from warpnet.core.operands import MAX_HEAD_SIZE, Heads, Norm, Rotation, Sequences
from warpnet.core.tensor import Shape, Symbol, Tensor
from warpnet.errors import UnsupportedError


def _sequence_params(sequences: Sequences, rows: int) -> dict[str, Any]:
    return {"table": sequences.table, "count": sequences.count, "length": rows // sequences.count}


def rotary_params(qkv: Tensor, heads: Heads, rotation: Rotation | None) -> dict[str, Any]:
    """The fields of `RotaryParams` that say what to read and how to rotate it."""
    norms = (rotation.query_norm, rotation.key_norm) if rotation else ()
    params: dict[str, Any] = {"qkv": qkv, "rows": qkv.shape[0], "head_size": heads.size}
    params.update(heads=heads.count, kv_heads=heads.kv_count, rotated=rotation.table.shape[1] if rotation else 0)
    params.update(positions=rotation and rotation.positions, angles=rotation and rotation.table)
    params.update(gains=tuple(norm.weight if norm else 0 for norm in norms))
    return params | {"eps": tuple(float(norm.eps) if norm else 0.0 for norm in norms)}


class Lowering:
    """Collects the launches of a run of ops. Scratch space appears in them as new symbols."""

    def __init__(self, target: Target, *, in_graph: bool) -> None:
        self.launches: list[Launch] = []
        self._target = target
        self._in_graph = in_graph
        self._statistics: dict[Symbol, Tensor] = {}  # of each result that feeds a folded norm

    def add(self, op: ops.Op, out: Tensor) -> None:
        """Add the launches that write `op`'s result to `out`."""
        if out.size:
            self._lower(op, out)

    def add_strided(
        self, out: Tensor, a: Tensor, a_strides: Shape, b_strides: Shape | None = None, **params: Any
    ) -> None:
        """Add a launch that fills `out` from operands with these strides along its axes."""
        shape, strides = merge_axes(out.shape, (a_strides, b_strides or a_strides))
        params.update(rank=len(shape), shape=shape, a_strides=strides[0], b_strides=strides[1])
        params.update(in_dtype=enums.DTYPES.index(a.dtype), out_dtype=enums.DTYPES.index(out.dtype))
        self.launches.append(Launch("map_strided", {"a": a, "out": out, "count": out.size, **params}))

    def _turn(self) -> bool:
        """Whether to walk the rows backwards: each kernel starts where the last ended, with the rows still in L2."""
        return bool(self.launches) and not self.launches[-1].params.get("backwards")

    def _emit(self, kernel: str, dtype: str, **params: Any) -> None:
        self.launches.append(Launch(f"{kernel}.{dtype}", params))

    @singledispatchmethod
    def _lower(self, op: ops.Op, out: Tensor) -> None:
        raise UnsupportedError(f"the GPU has no kernel for {type(op).__name__}; use device='cpu'")

    def _operand(self, matrix: Tensor, batch: int, rows: int, k: int, *, transposed: bool = False) -> Tensor:
        """`matrix` as the GEMM kernels read it: `[batch, rows, k]`, with 16-bit rows in whole, aligned vectors."""
        wide = matrix.dtype == "float32"
        pitch = k if wide else ceil_div(k, 8) * 8
        if k and pitch == k and (wide or is_aligned(matrix)) and not (transposed and rows > 1):
            return matrix.reshape(batch, rows, k)
        out = scratch(matrix, (batch, rows, pitch or 8))
        sizes = {"batch": batch, "rows": rows, "columns": k, "pitch": pitch or 8, "transposed": transposed}
        self._emit("repack", out.dtype, out=out, **{"in": matrix}, **sizes)
        return out

    def _gemm(self, op: ops.Linear, out: Tensor) -> None:
        """`op`'s x and weight come from `_operand`."""
        fold = folded(op)
        batch, m, k = op.x.shape
        n = op.weight.shape[1] // (2 if op.gated else 1)
        features = (op.gated, bool(op.activation), op.residual is not None, bool(fold.takes), bool(fold.feeds))
        dtype = op.weight.dtype
        aligned = n % 8 == 0 and is_aligned(out) and is_aligned(op.residual or out)
        problem = Gemm(m, n, k, dtype, batch, *features, self._in_graph, out.dtype != dtype, misaligned=not aligned)
        plan = choose_gemm(problem, self._target)
        params: dict[str, Any] = {"x": op.x, "weight": op.weight, "bias": op.bias, "residual": op.residual, "out": out}
        params.update(m=m, n=n, k=k, batch=batch, gated=op.gated, activation=enums.ACTIVATIONS.index(op.activation))
        if plan.blocks:  # a Hopper kernel
            params.update(plan.schedule, backwards=self._turn(), vector_pitch=n, rows_aligned=aligned)
            if op.bias is not None and (n % 2 or not is_aligned(op.bias)):
                bias = self._operand(op.bias, 1, op.bias.size // n, n)
                params.update(bias=bias, vector_pitch=bias.shape[2])
        params.update(wide=problem.wide, weight_is_constant=self._in_graph and is_constant(op.weight))
        if fold.takes:
            statistics = self._statistics[(op.residual if op.residual and fold.takes_residual else op.x)._memory]
            params.update(stats_in=statistics, stats_in_parts=statistics.shape[0], shift=fold.shift)
            params.update(stats_scale_residual=fold.takes_residual, eps=float(fold.takes.eps))
        if fold.feeds:
            statistics = self._statistics[out._memory] = scratch(out, (n // plan.chunk, m, 2), "float32")
            params.update(stats_out=statistics, gain=fold.feeds.weight, norm=enums.NORMS.index(fold.feeds.kind))
        self._emit(plan.kernel, dtype, **params)

    @_lower.register
    def _linear(self, op: ops.Linear, out: Tensor) -> None:
        rows, k = op.weight.shape
        x, weight = self._operand(op.x, 1, out.size // out.shape[-1], k), self._operand(op.weight, 1, rows, k)
        self._gemm(replace(op, x=x, weight=weight), out)

    @_lower.register
    def _matmul(self, op: ops.Matmul, out: Tensor) -> None:
        a = op.a if op.a.ndim > 1 else op.a.reshape(1, op.a.size)
        b = op.b if op.b.ndim > 1 else op.b.reshape(op.b.size, 1)
        m, (k, n) = a.shape[-2], b.shape[-2:]
        batch = out.size // (m * n)
        if math.prod(b.shape[:-2]) == 1:  # one product, with every row of `a`
            batch, m = 1, batch * m
        elif k:
            leading = out.shape[: max(a.ndim, b.ndim) - 2]
            a, b = (self._broadcast(matrix, (*leading, *matrix.shape[-2:])) for matrix in (a, b))
        self._gemm(ops.Linear(self._operand(a, batch, m, k), self._operand(b, batch, n, k, transposed=True)), out)

    def _broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.size == math.prod(shape):
            return tensor
        out = scratch(tensor, shape)
        self.add_strided(out, tensor, broadcast_strides(tensor.shape, shape))
        return out

    @_lower.register
    def _map(self, op: ops.Map, out: Tensor) -> None:
        other = op.other if isinstance(op.other, Tensor) else None
        params: dict[str, Any] = {"b": other, "combine": enums.COMBINES.index(op.combine)}
        params.update(activation=enums.ACTIVATIONS.index(op.activation))
        if op.other is not None and not isinstance(op.other, Tensor):
            params.update(scalar=float(op.other))
        if op.x.dtype == out.dtype != "int32" and op.x.size == (other or out).size == out.size:
            self._emit("map", out.dtype, a=op.x, out=out, count=out.size, **params)
        else:
            strides = (broadcast_strides(tensor.shape, out.shape) for tensor in (op.x, other or op.x))
            self.add_strided(out, op.x, *strides, **params)

    def _rows(self, family: str, out: Tensor, norm: Norm | None = None, **params: Any) -> None:
        width, per_vector = out.shape[-1], 16 // dtypes.NUMPY[out.dtype].itemsize
        # A row that may start inside a vector can touch one more.
        vectors = ceil_div(width + (per_vector - 1 if width % per_vector else 0), per_vector)
        plan = choose_rows(Rows(family, out.size // width, vectors), self._target)
        if norm:
            params.update(norm=enums.NORMS.index(norm.kind), eps=float(norm.eps), weight=norm.weight, bias=norm.bias)
        params.update(rows=out.size // width, width=width, row_threads=plan.threads, cluster=plan.cluster)
        self._emit(plan.kernel, out.dtype, out=out, backwards=self._turn(), **params)

    @_lower.register
    def _softmax(self, op: ops.Softmax, out: Tensor) -> None:
        self._rows("softmax", out, sources=(op.x,))

    @_lower.register
    def _normalize(self, op: ops.Normalize, out: Tensor) -> None:
        sources = (op.x,) if op.residual is None else (op.x, op.residual)
        self._rows("norm" if len(sources) == 1 else "sumnorm", out, op.norm, sources=sources)

    @_lower.register
    def _embed(self, op: ops.Embed, out: Tensor) -> None:
        tables, ids = zip(*op.lookups, strict=True)
        self._rows("norm" if len(tables) == 1 else "sumnorm", out, op.norm, sources=tables, ids=ids)

    @_lower.register
    def _attention(self, op: ops.Attention, out: Tensor) -> None:
        heads, count, scale = op.heads, op.sequences.count, op.score_scale
        q, k, v = (shifted(tensor, column) for tensor, column in op.operands())
        (rows, q_pitch), (key_rows, kv_pitch) = op.qkv[0].shape, op.qkv[-1].shape
        window = int(op.window) if op.window and op.window < max(rows, key_rows) else 0
        aligned = heads.size % 8 == 0 and all(map(is_aligned, (q, k, v)))
        biased = op.relative_bias is not None or scale < 1e-30
        sizes = (count, ceil_div(rows, count), ceil_div(key_rows, count), heads.count, heads.size)
        problem = Attend(*sizes, out.dtype, op.causal, window, biased, aligned)
        params = _sequence_params(op.sequences, rows)
        params.update(q=q, k=k, v=v, q_pitch=q_pitch, kv_pitch=kv_pitch, key_length=key_rows // count, scale=scale)
        if op.relative_bias is not None:
            params.update(relative_bias=op.relative_bias, bias_reach=op.relative_bias.shape[1] // 2)
        self._attend(problem, heads, out, **params)

    def _attend(self, problem: Attend, heads: Heads, out: Tensor, **params: Any) -> None:
        tile = choose_attention(problem, self._target)
        params.update(out=out, heads=heads.count, kv_heads=heads.kv_count, head_size=heads.size, backwards=self._turn())
        params.update(causal=problem.causal, window=problem.window)
        self._emit(tile.kernel, out.dtype, blocks=attention_blocks(tile, problem, self._target), **params)

    @_lower.register
    def _rotary(self, op: ops.Rotary, out: Tensor) -> None:
        if (op.rotation.query_norm or op.rotation.key_norm) and op.heads.size > MAX_HEAD_SIZE:
            raise UnsupportedError(f"rotary: the GPU normalises heads of up to {MAX_HEAD_SIZE}, not {op.heads.size}")
        self._emit("rotary", out.dtype, out=out, **rotary_params(op.qkv, op.heads, op.rotation))

    @_lower.register
    def _pool(self, op: ops.Pool, out: Tensor) -> None:
        rows, width = op.x.shape
        for index, mode in enumerate(op.modes):
            params = _sequence_params(op.sequences, rows)
            params.update(out=shifted(out, index * width), out_pitch=out.shape[1], mode=enums.POOLINGS.index(mode))
            self._emit("pool", op.x.dtype, x=op.x, width=width, **params)

    @_lower.register
    def _patches(self, op: ops.Patches, out: Tensor) -> None:
        params = dict(zip(("images", "height", "width", "channels"), op.pixels.shape, strict=True))
        params.update(size=op.size, pixel_dtype=enums.DTYPES.index(op.pixels.dtype))
        self._emit("patches", out.dtype, pixels=op.pixels, scale=op.scale, offset=op.offset, out=out, **params)
