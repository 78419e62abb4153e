"""Lowers the ops that only a speech model uses."""

from dataclasses import replace

from warpnet.backends.cuda.interface.speech import (
    MEL_FRAMES,
    CrossAttentionParams,
    EncodedParams,
    MelParams,
    StoreEncodedParams,
    TranscriptParams,
)
from warpnet.backends.cuda.launch import Launch, is_aligned, scratch, shifted
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.attention import paging_params, tensors_of
from warpnet.backends.cuda.ops.rows import sequence_params
from warpnet.backends.cuda.ops.tokens import logit_params
from warpnet.backends.cuda.target import Target, ceil_div
from warpnet.core import dtypes
from warpnet.core.ops.cross_attention import CrossAttention, StoreEncoded
from warpnet.core.ops.speech import FORBIDDEN, LogMel, TranscriptRules
from warpnet.core.tensor import Tensor


@lowers(LogMel)
def _log_mel(lowering: Lowering, op: LogMel, out: Tensor) -> None:
    clips, frames, mels = out.shape
    shared = MelParams(
        logs=scratch(op.samples, out.shape),
        peaks=scratch(op.samples, (clips, ceil_div(frames, MEL_FRAMES))),
        clips=clips,
        length=op.samples.shape[1],
        mels=mels,
    )
    lowering.emit(Launch("mel_power", replace(shared, samples=op.samples, filters=op.filters)))
    lowering.emit(Launch(f"mel_scale.{out.dtype}", replace(shared, frames=op.frames, out=out)))


@lowers(StoreEncoded)
def _store_encoded(lowering: Lowering, op: StoreEncoded) -> None:
    pool, encoded = _layer(op.pool, op.slots, op.layer, op.kv)
    params = StoreEncodedParams(kv=op.kv, pool=pool, encoded=encoded, inputs=op.slots.size)
    lowering.emit(Launch(f"store_encoded.{pool.dtype}", params))


@lowers(CrossAttention)
def _cross_attention(lowering: Lowering, op: CrossAttention, out: Tensor) -> None:
    rows, table = out.shape[0], op.encoded.table
    pool, encoded = _layer(op.encoded.pool, op.encoded.slots, op.layer, op.queries)
    params = CrossAttentionParams(
        q=op.queries,
        pool=pool,
        out=out,
        encoded=encoded,
        sequences=sequence_params(table.sequences, rows),
        paging=paging_params(table),
        rows=rows,
        warps=choose_cross_warps(rows * encoded.heads, lowering.target),
    )
    reads_early = [*tensors_of(table), op.encoded.slots, op.encoded.pool]
    lowering.emit(Launch(f"cross_attention.{out.dtype}", params, reads_early=reads_early))


def choose_cross_warps(blocks: int, target: Target) -> int:
    """With few blocks, each must keep a whole SM's loads in flight. With many, small ones leave a shorter tail."""
    return 32 if blocks <= target.multiprocessors else 16 if blocks <= 2 * target.multiprocessors else 8


@lowers(TranscriptRules)
def _transcript_rules(lowering: Lowering, op: TranscriptRules, out: Tensor) -> None:
    params = TranscriptParams(
        source=logit_params(op, op.history.table),
        tokens=op.history.tokens,
        suppressed=op.suppressed,
        out=out,
        forbidden=FORBIDDEN,
        **op.marks._asdict(),
    )
    lowering.emit(Launch("transcript_rules", params))


def _layer(pool: Tensor, slots: Tensor, layer: int, rows: Tensor) -> tuple[Tensor, EncodedParams]:
    """Where the layer starts, and its layout. `rows` is what the kernel reads beside it."""
    _, layers, _, heads, keys, size = pool.shape
    layer_size = 2 * heads * keys * size
    aligned = dtypes.nbytes((size,), pool.dtype) % 16 == 0 and is_aligned(pool) and is_aligned(rows)
    return shifted(pool, layer * layer_size), EncodedParams(
        slots=slots, slot_size=layers * layer_size, heads=heads, keys=keys, head_size=size, aligned=aligned
    )
