"""Lowers `Feed`, `Sample` and `LogProbs`, and the ops of speculative decoding."""

from dataclasses import replace

from warpnet.backends.cuda.interface.common import OverlapParams
from warpnet.backends.cuda.interface.tokens import (
    SAMPLE_GROUP,
    AcceptParams,
    FeedParams,
    LogitParams,
    LogProbParams,
    RewindParams,
    SampleParams,
)
from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.attention import paging_params, tensors_of
from warpnet.backends.cuda.ops.rows import sequence_params
from warpnet.backends.cuda.target import ceil_div
from warpnet.core.ops import Accept, Feed, LogProbs, NgramDraft, Rewind, Sample
from warpnet.core.ops.speech import TranscriptRules
from warpnet.core.paging import BlockTable
from warpnet.core.tensor import Tensor


@lowers(Feed)
def _feed(lowering: Lowering, op: Feed, out: Tensor) -> None:
    table = op.history.table
    sequences, paging = sequence_params(table.sequences, op.rows), paging_params(table)
    params = FeedParams(ids=op.ids, out=out, tokens=op.history.tokens, rows=op.rows, sequences=sequences, paging=paging)
    lowering.emit(Launch("feed", params))


@lowers(Sample)
def _sample(lowering: Lowering, op: Sample, out: Tensor) -> None:
    (rows, vocab), table = op.logits.shape, op.history.table
    scan = SampleParams(
        source=logit_params(op, table),
        tokens=op.history.tokens,
        adjusted=scratch(op.logits, (rows, vocab)),
        peaks=scratch(out, (rows, ceil_div(vocab, SAMPLE_GROUP), 2)),
    )
    pick = replace(scan, out=out, overlap=OverlapParams())
    scan.masks = op.masks
    if op.biases:
        scan.bias_starts, scan.biases = op.biases.starts, op.biases.entries
    reads_early = [*tensors_of(table), op.parameters, *((op.outputs.rows, op.outputs.targets) if op.outputs else ())]
    lowering.emit(Launch("sample_scan", scan, reads_early=reads_early))
    lowering.emit(Launch("sample_pick", pick, reads_early=reads_early))


@lowers(LogProbs)
def _log_probs(lowering: Lowering, op: LogProbs, chosen: Tensor, top_ids: Tensor, top_values: Tensor) -> None:
    source = logit_params(op, op.table)
    params = LogProbParams(source=source, tokens=op.tokens, chosen=chosen, top_ids=top_ids, top_values=top_values)
    lowering.emit(Launch("log_probs", params))


def logit_params(op: Sample | LogProbs | TranscriptRules, table: BlockTable) -> LogitParams:
    """The op's logits, and the sequences that they belong to."""
    rows, vocab = op.logits.shape
    return LogitParams(
        logits=op.logits,
        rows=rows,
        vocab=vocab,
        parameters=op.parameters,
        output_rows=op.outputs.rows if op.outputs else None,
        targets=op.outputs.targets if op.outputs else None,
        sequences=sequence_params(table.sequences, rows),
        paging=paging_params(table),
    )


@lowers(Rewind)
def _rewind(lowering: Lowering, op: Rewind, lengths: Tensor, positions: Tensor) -> None:
    params = RewindParams(
        lengths=op.lengths,
        positions=op.positions,
        previous=op.previous,
        rejected=op.rejected,
        new_lengths=lengths,
        new_positions=positions,
        count=lengths.size,
        rows=op.positions.size,
        drafts=op.drafts,
        queries=op.queries,
        last_position=op.last_position,
    )
    lowering.emit(Launch("rewind", params))


@lowers(NgramDraft)
def _ngram_draft(lowering: Lowering, op: NgramDraft) -> None:
    table = op.history.table
    sequences, paging = sequence_params(table.sequences, table.sequences.count), paging_params(table)
    params = FeedParams(tokens=op.history.tokens, rows=op.count, sequences=sequences, paging=paging)
    lowering.emit(Launch("ngram_draft", params))


@lowers(Accept)
def _accept(lowering: Lowering, op: Accept, out: Tensor) -> None:
    count, queries = op.ids.shape
    params = AcceptParams(ids=op.ids, sampled=op.sampled, rejected=op.rejected, out=out, count=count, queries=queries)
    lowering.emit(Launch("accept", params))
