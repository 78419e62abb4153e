"""Lowers the two ends of a decoder's step."""

from dataclasses import replace

from warpnet.backends.cuda.interface.common import OverlapParams, SequenceParams
from warpnet.backends.cuda.interface.tokens import SAMPLE_GROUP, TokenParams
from warpnet.backends.cuda.launch import Launch, scratch
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.attention import paging_params
from warpnet.backends.cuda.target import ceil_div
from warpnet.core.ops import Recall, Sample
from warpnet.core.paging import Histories
from warpnet.core.tensor import Tensor


def _params(histories: Histories, rows: int) -> TokenParams:
    sequences = SequenceParams(table=histories.sequences.table, count=histories.sequences.count)
    return TokenParams(rows=rows, sequences=sequences, paging=paging_params(histories))


@lowers(Recall)
def _recall(lowering: Lowering, op: Recall, out: Tensor) -> None:
    params = replace(
        _params(op.histories, out.size), ids=op.ids, out=out, tokens=op.cache.tokens, latest=op.cache.latest
    )
    lowering.emit(Launch("recall", params))


@lowers(Sample)
def _sample(lowering: Lowering, op: Sample, out: Tensor) -> None:
    rows, vocab = op.logits.shape
    peaks = scratch(out, (rows, ceil_div(vocab, SAMPLE_GROUP), 2))
    shared = replace(_params(op.histories, rows), vocab=vocab, penalised=scratch(op.logits, (rows, vocab)), peaks=peaks)
    scan = replace(shared, logits=op.logits, tokens=op.cache.tokens, overlap=OverlapParams())
    lowering.emit(Launch("sample_scan", scan, reads_early=[op.histories.rows]))
    lowering.emit(
        Launch("sample_pick", replace(shared, out=out, latest=op.cache.latest), reads_early=[op.histories.rows])
    )
