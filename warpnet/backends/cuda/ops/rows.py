"""Lowers softmax, norms, embeddings and pooling, and picks how many threads share a row.

`python -m tuning.sweep rows` times the plans that the choice rests on.
"""

from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.interface import rows
from warpnet.backends.cuda.interface.common import NormKind, SequenceParams
from warpnet.backends.cuda.interface.rows import MAX_ROW_THREADS, EmbedParams, Pooling, PoolParams, RowKernel, RowParams
from warpnet.backends.cuda.launch import Launch, present, shifted
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.linear import quantized
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core import dtypes
from warpnet.core.operands import Norm, Quantized, Sequences
from warpnet.core.ops import Embed, Gather, Map, Normalize, Pool, Softmax
from warpnet.core.tensor import Tensor

_KERNELS = (*rows.NORMS, *rows.SUM_NORMS, *rows.SOFTMAXES)
_HANDICAPS = {2: 0.12, 3: 0.03, 4: 0, 8: 0.09}  # fewer vectors keep less in flight, and more leave fewer warps


class Rows(NamedTuple):
    """A problem: `rows` rows that each span `vectors` vectors of 16 bytes."""

    family: str
    rows: int
    vectors: int


class RowPlan(NamedTuple):
    """A schedule: `threads` threads in each of `cluster` blocks share one row."""

    family: str
    vectors: int  # for each thread; 0 streams the row instead of holding it
    threads: int
    cluster: int = 1

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return RowKernel(self.family, self.vectors).kernel


def row_plans(problem: Rows, target: Target) -> list[RowPlan]:
    """For each kernel and cluster size, the plan with the fewest threads that holds a row."""
    if problem.family == "logsoftmax":  # which only streams, four vectors a thread at a time
        return [RowPlan(problem.family, 0, min(_row_threads(ceil_div(problem.vectors, 4)), MAX_ROW_THREADS))]
    plans = []
    for cluster in (1, 2, 4, 8) if target.hopper and problem.family == "softmax" else (1,):
        for vectors in (each.vectors for each in _KERNELS if each.family == problem.family):
            threads = _row_threads(ceil_div(problem.vectors, vectors * cluster))
            if threads <= MAX_ROW_THREADS and (cluster == 1 or (threads > 32 and target.cluster_room[cluster])):
                plans.append(RowPlan(problem.family, vectors, threads, cluster))
    return [*plans, RowPlan(problem.family, 0, MAX_ROW_THREADS)]


def _row_threads(needed: int) -> int:
    return 1 << (needed - 1).bit_length() if needed <= 32 else round_up(needed, 32)


def _cost(plan: RowPlan, problem: Rows, target: Target) -> float:
    if not plan.vectors:
        return 1e9
    threads = plan.threads * plan.cluster
    if problem.rows * threads <= target.multiprocessors * 256:
        return plan.vectors / 100 + plan.cluster / 10
    waste = plan.vectors * threads / problem.vectors
    return waste + _HANDICAPS[plan.vectors] + plan.threads / 2000 + plan.cluster / 10


@lru_cache(maxsize=4096)
def choose_rows(problem: Rows, target: Target) -> RowPlan:
    """The plan that should be fastest."""
    return min(row_plans(problem, target), key=lambda plan: _cost(plan, problem, target))


@lowers(Softmax)
def _softmax(lowering: Lowering, op: Softmax, out: Tensor) -> None:
    _emit_rows(lowering, "logsoftmax" if op.log else "softmax", out, (op.x,))


@lowers(Normalize)
def _normalize(lowering: Lowering, op: Normalize, out: Tensor) -> None:
    sources = tuple(present(op.x, op.residual))
    _emit_rows(lowering, "norm" if len(sources) == 1 else "sumnorm", out, sources, norm=op.norm)


@lowers(Embed)
def _embed(lowering: Lowering, op: Embed, out: Tensor) -> None:
    (first, first_ids), *others = op.lookups
    tables = tuple(table for table, _ in op.lookups if isinstance(table, Tensor))
    ids = tuple(ids for _, ids in op.lookups)
    if isinstance(first, Quantized) and not others:
        quantized.lookup(lowering, first, first_ids, out)
    elif len(tables) < len(op.lookups):  # no kernel sums quantised rows with others
        parts = [lowering.compute(Embed(part, dtype="float32")) for part in (op.lookups[:1], op.lookups[1:])]
        lowering.add(Map(parts[0], "add", parts[1]), [out])
    elif out.dtype != first.dtype:
        params = EmbedParams(sources=tables, ids=ids, out=out, rows=first_ids.size, width=out.shape[-1])
        lowering.emit(Launch(f"embed_fp32.{first.dtype}", params))
    else:
        _emit_rows(lowering, "sumnorm" if others else "norm", out, tables, ids, op.norm)


@lowers(Gather)
def _gather(lowering: Lowering, op: Gather, out: Tensor) -> None:
    _emit_rows(lowering, "norm", out, (op.x,), (op.rows,))


@lowers(Pool)
def _pool(lowering: Lowering, op: Pool, out: Tensor) -> None:
    tokens, width = op.x.shape
    for index, mode in enumerate(op.modes):
        params = PoolParams(
            x=op.x,
            out=shifted(out, index * width),
            out_pitch=out.shape[1],
            width=width,
            sequences=sequence_params(op.sequences, tokens),
            mode=Pooling[mode],
        )
        lowering.emit(Launch(f"pool.{op.x.dtype}", params, reads_early=present(op.sequences.table)))


def sequence_params(sequences: Sequences, tokens: int) -> SequenceParams:
    """For a tensor of this many rows."""
    return SequenceParams(table=sequences.table, count=sequences.count, length=tokens // sequences.count)


def _emit_rows(
    lowering: Lowering,
    family: str,
    out: Tensor,
    sources: tuple[Tensor, ...],
    ids: tuple[Tensor, ...] = (),
    norm: Norm | None = None,
) -> None:
    width, per_vector = out.shape[-1], 16 // dtypes.NUMPY[out.dtype].itemsize
    # A row that may start inside a vector can touch one more.
    vectors = ceil_div(width + (per_vector - 1 if width % per_vector else 0), per_vector)
    plan = choose_rows(Rows(family, out.size // width, vectors), lowering.target)
    params = RowParams(
        sources=sources,
        ids=ids,
        out=out,
        rows=out.size // width,
        width=width,
        row_threads=plan.threads,
        cluster=plan.cluster,
        backwards=lowering.backwards(),
    )
    if norm:
        params.norm = NormKind[norm.kind]
        params.eps = float(norm.eps)
        params.weight = norm.weight
        params.bias = norm.bias
    lowering.emit(Launch(f"{plan.kernel}.{out.dtype}", params))
