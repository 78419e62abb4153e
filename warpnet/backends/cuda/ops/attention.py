"""Lowers `Attention` and `Rotary`, and picks the tile of a flash attention kernel.

`python -m tuning.sweep attention` times the tiles that the choice rests on.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.interface import attention
from warpnet.backends.cuda.interface.attention import (
    AttentionParams,
    AttentionTile,
    PagingParams,
    RotaryParams,
    ScoreParams,
)
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch, shifted
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops import decode_attention
from warpnet.backends.cuda.ops.rows import sequence_params
from warpnet.backends.cuda.target import Target, ceil_div
from warpnet.core.operands import Heads, Rotation
from warpnet.core.ops import Attention, Rotary
from warpnet.core.paging import PAGE_TOKENS, BlockTable, PagedKV
from warpnet.core.tensor import Tensor
from warpnet.errors import UnsupportedError

TILES = (*attention.WGMMA_TILES, *attention.GENERAL_TILES, *attention.MMA_TILES, *attention.SIMT_TILES)
_LARGEST_CAP = 1e4  # the 16-bit kernels' error in a score is in proportion to the cap
_TYPICAL_CHUNK = 1024  # tokens; a step's graph does not know how many of its sequences are chunks
_LEAST_SCALE = 1e-30  # the kernels without a bias need a positive one


class Attend(NamedTuple):
    """A problem. For a packed batch, `sequences` is a capacity and the lengths are typical ones."""

    sequences: int
    queries: int
    keys: int
    heads: int
    size: int
    dtype: str
    causal: bool = False
    window: int = 0
    biased: bool = False  # a relative bias, or a scale that is not positive
    aligned: bool = True  # every head starts on 16 bytes
    paged: bool = False  # the keys and values are in a decoder's cache
    general: bool = False  # a soft cap or sinks
    fp8: bool = False  # that cache's


def attention_tiles(problem: Attend, target: Target) -> list[AttentionTile]:
    """Every tile that gives the right answer."""
    plain = problem.aligned and not problem.biased
    usable = {
        "wgmma": plain and target.hopper and problem.keys > 0 and not (problem.fp8 and problem.size % 16),
        "mma": plain,
        "biased": problem.aligned,
        "unaligned": not problem.fp8,
    }

    def suits(tile: AttentionTile) -> bool:
        if tile.family == "simt":
            return problem.dtype == "float32" or tile.size > attention.MOST_VALUES
        reads_the_cache = tile.family != "wgmma" or tile.fp8 == problem.fp8
        return problem.dtype != "float32" and usable[tile.family] and reads_the_cache

    tiles = [tile for tile in TILES if tile.general or not (problem.general or problem.fp8)]
    return [tile for tile in tiles if suits(tile) and tile.size >= problem.size and tile.paged == problem.paged]


def _cost(tile: AttentionTile, problem: Attend, target: Target) -> float:
    tiles = problem.sequences * problem.heads * ceil_div(problem.queries, tile.queries)
    steps = ceil_div(problem.keys, tile.keys) + 0.6  # a tile's start and end cost part of a step
    if problem.causal:  # tiles differ in length, so they even out, but for some tail
        mean = steps - max(problem.queries - tile.queries, 0) / (2 * tile.keys)
        busiest = max(tiles / target.multiprocessors * mean + 0.2 * steps, steps)
    else:
        busiest = ceil_div(tiles, target.multiprocessors) * steps
    rate = {"wgmma": 1, "mma": 1.7, "simt": 1000}.get(tile.family, 4) * {64: 1.1, 192: 0.85}.get(tile.queries, 1)
    return busiest * tile.queries * (tile.keys + 6) * (tile.size + 40) * rate


@lru_cache(maxsize=4096)
def choose_attention(problem: Attend, target: Target) -> AttentionTile:
    """The tile that should be fastest."""
    tiles = attention_tiles(problem, target)
    plain = [tile for tile in tiles if not tile.general]
    return min(plain or tiles, key=lambda tile: _cost(tile, problem, target))


def attention_blocks(tile: AttentionTile, problem: Attend, target: Target) -> int:
    """The grid's size. Any size is right, since blocks walk on until no tile is left."""
    tiles = problem.sequences * problem.heads * ceil_div(problem.queries, tile.queries)
    return min(tiles, tile.blocks_per_sm * target.multiprocessors if tile.family == "wgmma" else 1 << 30)


@lowers(Rotary)
def _rotary(lowering: Lowering, op: Rotary, out: Tensor) -> None:
    lowering.emit(Launch(f"rotary.{out.dtype}", _rotary_params(op.qkv, op.heads, op.rotation, out)))


@lowers(Attention)
def _attention(lowering: Lowering, op: Attention, out: Tensor) -> None:
    if op.cache:
        return _paged_attention(lowering, op, op.cache, out)
    if op.rotation:
        op = Attention((lowering.compute(Rotary(op.qkv[0], op.heads, op.rotation)),), op.heads, op.sequences, op.scores)
    heads, count = op.heads, op.sequences.count
    q, k, v = (shifted(tensor, column) for tensor, column in op.operands())
    (rows, q_pitch), (key_rows, kv_pitch) = op.qkv[0].shape, op.qkv[-1].shape
    params = AttentionParams(
        q=q,
        k=k,
        v=v,
        out=out,
        q_pitch=q_pitch,
        kv_pitch=kv_pitch,
        sequences=sequence_params(op.sequences, rows),
        key_length=key_rows // count,
        heads=heads.count,
        kv_heads=heads.kv_count,
        head_size=heads.size,
        scores=_score_params(op, max(rows, key_rows)),
    )
    aligned = heads.size % 8 == 0 and all(map(is_aligned, (q, k, v)))
    problem = _problem(params, out.dtype, count, ceil_div(rows, count), ceil_div(key_rows, count), aligned)
    _emit_flash(lowering, params, problem, present(op.sequences.table))


def _paged_attention(lowering: Lowering, op: Attention, cache: PagedKV, out: Tensor) -> None:
    """Decodes go to the decode kernel, and chunks through a rotation to flash attention. Each writes its own rows."""
    heads, table, keys, rows = op.heads, cache.table, cache.first_page, out.shape[0]
    most_keys, width, count = table.pages.size * PAGE_TOKENS, heads.widths[1], op.sequences.count
    scores = _score_params(op, most_keys)
    step = _rotary_params(op.qkv[0], heads, op.rotation, out)
    step.cache = keys
    step.sequences = sequence_params(op.sequences, rows)
    step.paging = paging_params(table, cache.pool.shape[1] * 2 * PAGE_TOKENS)
    step.paging.fp8 = cache.fp8
    mixed = op.sequences.table is not None
    if (table.decodes is not None or not mixed) and decode_attention.suits(op):
        step.paging.decodes = table.decodes
        decode_attention.emit_decode(lowering, op, step, scores, out)
        if not mixed:
            return

    queries, tables = scratch(out, out.shape), tensors_of(table)
    lowering.emit(Launch(f"rotary.{out.dtype}", replace(step, out=queries), reads_early=tables))
    params = AttentionParams(
        q=queries,
        k=keys,
        v=shifted(keys, PAGE_TOKENS * width),
        out=out,
        q_pitch=out.shape[1],
        kv_pitch=width,
        sequences=step.sequences,
        paging=step.paging,
        heads=heads.count,
        kv_heads=heads.kv_count,
        head_size=heads.size,
        scores=scores,
    )
    # TMA's coordinates are 32-bit, and the kernels that take any alignment take any size.
    aligned = heads.size % 8 == 0 and is_aligned(keys) and cache.pool.size // width < 1 << 31
    chunks = min(ceil_div(rows, _TYPICAL_CHUNK), count) if mixed else count
    typical = ceil_div(rows, chunks)
    problem = _problem(params, out.dtype, chunks, typical, max(typical, most_keys // (4 * count)), aligned)
    _emit_flash(lowering, params, problem, tables, most_sequences=count)


def paging_params(table: BlockTable, page_rows: int = 0) -> PagingParams:
    """Where the sequences of a step live."""
    return PagingParams(lengths=table.lengths, first_pages=table.first_pages, pages=table.pages, page_rows=page_rows)


def tensors_of(table: BlockTable) -> list[Tensor]:
    """What a kernel reads to find a row's position and page."""
    return present(table.sequences.table, table.lengths, table.first_pages, table.pages, table.decodes)


def _score_params(op: Attention, most_keys: int) -> ScoreParams:
    scores = op.scores
    window = int(scores.window) if scores.window and scores.window < most_keys else 0
    reach = 0 if scores.bias is None else scores.bias.shape[1] // 2
    if (scores.cap or 0) > _LARGEST_CAP:
        raise UnsupportedError(f"attention: the GPU takes soft caps of up to {_LARGEST_CAP:g}, not {scores.cap:g}")
    cap = scores.cap / abs(op.scale) if scores.cap and abs(op.scale) >= _LEAST_SCALE else 0.0
    return ScoreParams(
        scale=op.scale,
        causal=scores.causal,
        window=window,
        bias=scores.bias,
        bias_reach=reach,
        cap=cap,
        sinks=scores.sinks,
    )


def _rotary_params(qkv: Tensor, heads: Heads, rotation: Rotation | None, out: Tensor) -> RotaryParams:
    params = RotaryParams(
        qkv=qkv, out=out, rows=qkv.shape[0], heads=heads.count, kv_heads=heads.kv_count, head_size=heads.size
    )
    if rotation:
        norms = rotation.query_norm, rotation.key_norm
        params.positions = rotation.positions
        params.angles = decode_attention.stored_table(rotation)
        params.rotated = rotation.table.shape[1]
        params.gains = tuple(norm.weight if norm else None for norm in norms)
        params.eps = (*(float(norm.eps) if norm else 0.0 for norm in norms), float(rotation.value_eps or 0))
        params.value_norm = rotation.value_eps is not None
    return params


def _problem(params: AttentionParams, dtype: str, sequences: int, queries: int, keys: int, aligned: bool) -> Attend:
    scores = params.scores
    biased = scores.bias is not None or scores.scale < _LEAST_SCALE
    paged = params.paging.pages is not None
    return Attend(
        sequences,
        queries,
        keys,
        params.heads,
        params.head_size,
        dtype,
        scores.causal,
        scores.window,
        biased,
        aligned,
        paged,
        bool(scores.cap) or scores.sinks is not None,
        params.paging.fp8,
    )


def _emit_flash(
    lowering: Lowering, params: AttentionParams, problem: Attend, tables: list[Tensor], most_sequences: int = 0
) -> None:
    tile = choose_attention(problem, lowering.target)
    busiest = problem._replace(sequences=most_sequences) if most_sequences and tile.family == "wgmma" else problem
    params.blocks = attention_blocks(tile, busiest, lowering.target)
    params.backwards = lowering.backwards()
    lowering.emit(Launch(f"{tile.kernel}.{problem.dtype}", params, reads_early=tables))
