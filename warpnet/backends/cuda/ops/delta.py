"""Lowers `GatedDelta`, and the two ops of attention's output gate."""

from dataclasses import replace
from typing import NamedTuple

from warpnet.backends.cuda.interface.common import OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.delta import (
    DELTA_MOST_SHARES,
    DELTA_SIZE,
    DELTA_STEP_ROWS,
    DeltaChunkParams,
    DeltaParams,
    DeltaStepParams,
    GateParams,
)
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch, shifted
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.target import Target
from warpnet.core.ops.delta import L2_EPS, GatedDelta
from warpnet.core.ops.gates import ApplyGates, DropGates
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.tensor import Tensor


class ScanPlan(NamedTuple):
    """The schedule fields of the scan's params."""

    warps: int
    stages: int


def choose_scan(op: GatedDelta, target: Target) -> ScanPlan:
    """A lone sequence has few heads to fill the card with, so each is cut finer if there are SMs for that."""
    finer = 4 * op.sequences.count * op.heads.count <= target.multiprocessors
    return ScanPlan(2 if finer else 4, 4 if target.hopper else 2)


@lowers(GatedDelta)
def _gated_delta(lowering: Lowering, op: GatedDelta, out: Tensor) -> None:
    params, state, most_rows = _params(op, out), op.state, out.shape[0]
    even = op.sequences.table is None
    if _suits_chunks(op) and (params.sequences.length if even else most_rows) > DELTA_STEP_ROWS:
        _emit_chunks(lowering, op, params, out)
        if even:
            return
        most_rows = DELTA_STEP_ROWS
    early = present(op.sequences.table, *((state.lengths, state.slots, state.first_slot) if state else ()))
    weights = [op.filters, *op.norm.vectors]
    step = DeltaStepParams(
        delta=params, overlap=OverlapParams(), most_rows=most_rows, wave=lowering.target.multiprocessors
    )
    lowering.emit(Launch(f"delta_step.{out.dtype}", step, reads_early=early, prefetches=weights))


def _suits_chunks(op: GatedDelta) -> bool:
    heads, x = op.heads, op.inputs[0]
    shaped = heads.size == heads.key_size == DELTA_SIZE and heads.count <= DELTA_MOST_SHARES * heads.key_count
    aligned = x.shape[1] % 8 == 0 and all(map(is_aligned, (x, op.filters, *op.norm.vectors)))
    return x.dtype != "float32" and shaped and aligned and not (op.state and op.state.drafts)


def _emit_chunks(lowering: Lowering, op: GatedDelta, delta: DeltaParams, out: Tensor) -> None:
    heads, rows, count, sms = op.heads, out.shape[0], op.sequences.count, lowering.target.multiprocessors
    params = DeltaChunkParams(
        delta=delta,
        queries_and_keys=scratch(out, (rows, 2, heads.key_count, DELTA_SIZE)),
        mixing=scratch(out, (rows, heads.count, 2, PAGE_TOKENS)),
        decays=scratch(out, (heads.count, rows, 2), "float32"),
    )
    plan = choose_scan(op, lowering.target)
    parts = DELTA_SIZE // (16 * plan.warps)
    for kernel, own in (
        ("prepare", params),
        ("scan", replace(params, blocks=min(count * heads.count * parts, sms), warps=plan.warps, stages=plan.stages)),
        ("norm", params),
    ):
        lowering.emit(Launch(f"delta_{kernel}.{out.dtype}", own))


def _params(op: GatedDelta, out: Tensor) -> DeltaParams:
    heads, sequences, rows, gates = op.heads, op.sequences, out.shape[0], op.inputs[-1]
    params = DeltaParams(
        x=op.inputs[0],
        gates=shifted(gates, gates.shape[1] - 2 * heads.count),
        filters=op.filters,
        log_rates=op.log_rates,
        step_bias=op.step_bias,
        gain=op.norm.weight,
        out=out,
        sequences=SequenceParams(table=sequences.table, count=sequences.count, length=rows // sequences.count),
        rows=rows,
        x_pitch=op.inputs[0].shape[1],
        gate_pitch=gates.shape[1],
        eps=op.norm.eps,
        l2_eps=L2_EPS,
        heads=heads.count,
        key_heads=heads.key_count,
        size=heads.size,
        key_size=heads.key_size,
        taps=heads.taps,
        tiled=heads.tiled,
    )
    if state := op.state:
        params.records, params.lengths, params.slots = state.first_slot, state.lengths, state.slots
        params.slot_floats, params.record_floats = state.pool.size // state.pool.shape[0], state.pool.shape[3]
        params.most_drafts, params.drafts = state.most_drafts, state.drafts
    return params


@lowers(DropGates, ApplyGates)
def _gates(lowering: Lowering, op: DropGates | ApplyGates, out: Tensor) -> None:
    mixed = op.mixed if isinstance(op, ApplyGates) else None
    params = GateParams(
        projected=op.projected, mixed=mixed, out=out, overlap=OverlapParams(), rows=out.shape[0], **vars(op.heads)
    )
    lowering.emit(Launch(f"gates.{out.dtype}", params))
