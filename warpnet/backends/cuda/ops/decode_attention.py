"""Schedules the attention of csrc/decode/attention.cu, from capacities alone: lengths are divided on the device."""

from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.interface.attention import (
    DECODE_KERNELS,
    DECODE_QUERIES,
    DECODE_SLICE,
    DecodeKernel,
    DecodeParams,
    RotaryParams,
    ScoreParams,
)
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, OverlapParams
from warpnet.backends.cuda.interface.elementwise import CopyParams
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.target import Target, ceil_div
from warpnet.core.operands import Heads, Rotation
from warpnet.core.ops import Attention
from warpnet.core.paging import PAGE_TOKENS, SHORT_PAGES
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError

_UNSPLIT_KEYS = 512  # up to here one block is quicker than splitting the keys and merging the results
_LONG_KEYS = 1024


class Decode(NamedTuple):
    """A problem: `sequences` sequences that bring `rows` rows each, and have at most `pages` pages between them."""

    sequences: int
    pages: int
    heads: Heads
    window: int = 0
    rows: int = 1
    fp8: bool = False
    general: bool = False  # a soft cap, sinks or a norm of the values

    @property
    def queries(self) -> int:
        """Those of a sequence that share one head of keys."""
        return self.rows * self.heads.count // self.heads.kv_count

    @property
    def blocks(self) -> int:
        """The blocks of one split."""
        return self.sequences * self.heads.kv_count * ceil_div(self.queries, DECODE_QUERIES)


class DecodePlan(NamedTuple):
    """A kernel, and the schedule fields of its params."""

    compiled: DecodeKernel
    warps: int
    splits: int
    least_slices: int
    unsplit_slices: int = 0

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return self.compiled.kernel


def _shapes(problem: Decode, target: Target) -> list[DecodePlan]:
    """Unsplit plans, from the fewest warps that can rotate a block's heads to the most that fit."""
    rows = max(problem.rows, 1 + problem.general)
    kernels = (each for each in DECODE_KERNELS if each.fp8 == problem.fp8 and rows <= each.rows)
    kernel = next(each for each in kernels if problem.heads.size <= each.size)
    # A kernel for several rows rotates in as many passes as it needs. A head of 512 takes a pair of warps.
    fewest = ceil_div((2 + min(problem.queries, DECODE_QUERIES)) * kernel.size, 8 * 32) if kernel.rows == 1 else 0
    budget = HOPPER_SHARED_BYTES if kernel.size > 256 and target.hopper else target.shared_budget
    most = min((budget - kernel.fixed_bytes) // kernel.ring_bytes, kernel.most_warps)
    counts = (2, 4, 6, 8) if kernel.size > 256 else (2, 3, 4, 5, 6, 8, 12)
    return [DecodePlan(kernel, warps, 1, kernel.stages * warps) for warps in counts if fewest <= warps <= most]


def decode_plans(problem: Decode, target: Target) -> list[DecodePlan]:
    """A spread of plans that give the right answer."""
    return [plan._replace(splits=splits) for plan in _shapes(problem, target) for splits in (1, 2, 4, 8, 16, 32)]


@lru_cache(maxsize=4096)
def choose_decode(problem: Decode, target: Target) -> DecodePlan:
    """The plan that should be fastest."""
    sms, shapes = target.multiprocessors, _shapes(problem, target)
    longest = SHORT_PAGES if problem.pages <= problem.sequences * SHORT_PAGES else problem.pages
    keys = min(longest * PAGE_TOKENS, problem.window or 1 << 31)
    # Small blocks share an SM when there are many; otherwise one block must keep its SM's loads in flight. Narrow heads
    # and FP8 need twice the warps for that, once histories are long enough to feed them, and so do rings of one stage.
    narrow = keys > _UNSPLIT_KEYS and (problem.heads.size <= 64 or problem.fp8)
    wanted = 8 if problem.blocks <= sms or narrow or problem.heads.size > 128 else 4
    plan = min(shapes, key=lambda plan: abs(plan.warps - wanted))
    if keys <= _UNSPLIT_KEYS and problem.heads.size <= 128:
        return plan
    if problem.blocks <= sms // 2:
        splits = min(sms // problem.blocks, ceil_div(keys, DECODE_SLICE * plan.least_slices), 32)
        return plan._replace(splits=splits, unsplit_slices=2 * plan.warps * (plan.compiled.stages == 1))
    # The card is full, but a history far longer than the rest would be left to finish alone. Merging splits costs as
    # much as reading about a hundred keys, while a split that no history reaches costs nothing that can be measured,
    # except beside an FP8 cache's shorter work.
    if keys <= 2 * _LONG_KEYS:
        return plan
    slices = _LONG_KEYS * plan.warps // (4 * DECODE_SLICE)
    return plan._replace(splits=2 if problem.fp8 else 4, least_slices=slices, unsplit_slices=slices * 3 // 2)


def stored_table(rotation: Rotation) -> Tensor:
    """The kernels read their cosines and sines, and compute none."""
    if not isinstance(rotation.table, Tensor):
        raise UnsupportedError("a rotation on a GPU needs a stored table")
    return rotation.table


def suits(op: Attention) -> bool:
    """Whether the decode kernel can run `op`: it takes 16-bit heads in whole, aligned vectors."""
    rotation = op.rotation
    vectors = [
        op.qkv[0],
        *op.writes(),
        *(present(stored_table(rotation), *(norm.weight for norm in rotation.norms)) if rotation else ()),
    ]
    whole = op.heads.size % (16 if op.cache and op.cache.fp8 else 8) == 0 and (
        rotation is None or rotation.table.shape[1] % 16 == 0
    )
    few = _rows_each(op) <= max(each.rows for each in DECODE_KERNELS)
    return op.qkv[0].dtype != "float32" and whole and few and all(map(is_aligned, vectors))


def _rows_each(op: Attention) -> int:
    return op.qkv[0].shape[0] // op.sequences.count if op.sequences.table is None else 1


def emit_decode(lowering: Lowering, op: Attention, step: RotaryParams, scores: ScoreParams, out: Tensor) -> None:
    """The one launch that rotates a step's decodes, writes them to the cache and attends."""
    assert op.cache
    pages = op.cache.table.pages.size
    general = bool(scores.cap) or scores.sinks is not None or step.value_norm
    problem = Decode(op.sequences.count, pages, op.heads, scores.window, _rows_each(op), op.cache.fp8, general)
    plan = choose_decode(problem, lowering.target)
    # A dry run warms the instruction cache (see csrc/decode/overlap.cuh), which later waves of blocks find warm.
    overlap = OverlapParams(dry_run=problem.blocks * plan.splits <= 2 * lowering.target.multiprocessors)
    params = DecodeParams(
        step=step,
        scores=scores,
        overlap=overlap,
        rows_each=problem.rows,
        warps=plan.warps,
        splits=plan.splits,
        least_slices=plan.least_slices,
        unsplit_slices=plan.unsplit_slices,
    )
    if plan.splits > 1:
        params.counters = _counters(lowering, out, problem.blocks)
        params.partials = scratch(out, (problem.blocks, plan.splits, DECODE_QUERIES, plan.compiled.record), "float32")
    reads_early = [tensor for tensor in op.reads() if tensor is not op.qkv[0] and tensor is not op.cache.pool]
    lowering.emit(Launch(f"{plan.kernel}.{out.dtype}", params, reads_early=reads_early))


def _counters(lowering: Lowering, like: Tensor, count: int) -> Tensor:
    """Zeros, which each launch leaves as zeros, so that all the layers of a step share them."""
    counters = lowering.notes.get("decode counters")
    if counters is None or counters.size < count:
        counters = lowering.notes["decode counters"] = scratch(like, (count,), "int32")
        lowering.emit(Launch("clear", CopyParams(out=counters, count=count)))
    return counters
