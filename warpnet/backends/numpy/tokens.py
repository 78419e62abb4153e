"""The definitions of `Feed`, `Sample` and `LogProbs`."""

from collections.abc import Iterator

import numpy as np

from warpnet.backends.numpy.paged import LiveSequence, live_sequences
from warpnet.backends.numpy.rows import Read
from warpnet.backends.numpy.sampling import adjust, choose
from warpnet.core.dtypes import Array
from warpnet.core.ops import Feed, LogProbs, Sample
from warpnet.core.ops.sample import Outputs
from warpnet.core.paging import BlockTable
from warpnet.core.sampling import BIAS, DRAW, MOST_TOP_LOGPROBS, PARAMETERS, SKIP, records


def feed(op: Feed, read: Read) -> Array:
    """The step's ids, which are also written to the token history."""
    tokens, out = read(op.history.tokens), np.zeros(op.rows, np.int32)
    ids = np.full(op.rows, -1) if op.ids is None else read(op.ids)
    for sequence in live_sequences(op.history.table, op.rows, read):
        places, given = sequence.locate(sequence.cached, sequence.length), ids[sequence.rows]
        tokens[places] = out[sequence.rows] = np.where(given == -1, tokens[places], given)
    return out


def sample(op: Sample, read: Read) -> Array:
    """Each row's token, by its sequence's parameters."""
    logits, tokens = read(op.logits), read(op.history.tokens)
    parameters, out = records(read(op.parameters), PARAMETERS), np.zeros(len(logits), np.int32)
    drawn = []
    for index, sequence, length, target in output_rows(op.history.table, op.outputs, len(logits), read):
        if not np.isfinite(logits[index]).all():
            out[index] = -1
        elif target != DRAW:
            out[index] = target
        else:
            settings, biases = parameters[sequence.number], None
            if op.biases:
                start, stop = read(op.biases.starts)[sequence.number :][:2]
                biases = records(read(op.biases.entries)[start:stop], BIAS)
            mask = read(op.masks)[sequence.number] if op.masks is not None and settings["masked"] else None
            penalised = settings["penalty"] != 1 or biases is not None
            seen = tokens[sequence.locate(0, length if penalised else 0)]
            out[index] = choose(adjust(logits[index], settings, length, seen, biases, mask), settings, length)
        if target == DRAW:
            drawn.append((sequence.locate(length, length + 1), max(out[index], 0)))
    for place, token in drawn:  # only now, since a draft's row must see the drafts before it
        tokens[place] = token
    return out


def log_probs(op: LogProbs, read: Read) -> tuple[Array, Array, Array]:
    """Sums are float64, and each result is rounded once."""
    logits, tokens, parameters = read(op.logits), read(op.tokens), records(read(op.parameters), PARAMETERS)
    chosen, shape = np.zeros(len(logits), np.float32), (len(logits), MOST_TOP_LOGPROBS)
    top_ids, top_values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for index, sequence, _, _ in output_rows(op.table, op.outputs, len(logits), read):
        row, count = logits[index], min(parameters[sequence.number]["top_logprobs"], logits.shape[1])
        if count < 0 or tokens[index] < 0:
            continue
        log_total = row.max() + np.log(np.exp(row - row.max()).sum(dtype=np.float64))
        chosen[index] = row[tokens[index]] - log_total
        if count:
            rivals = np.flatnonzero(row >= np.partition(row, -count)[-count])
            best = rivals[np.argsort(-row[rivals], kind="stable")[:count]]
            top_ids[index, :count], top_values[index, :count] = best, row[best] - log_total
    return chosen, top_ids, top_values


def output_rows(
    table: BlockTable, outputs: Outputs | None, count: int, read: Read
) -> Iterator[tuple[int, LiveSequence, int, int]]:
    """For each live row of the logits: its index, its sequence, the tokens up to and including it, and its target."""
    rows, targets = (read(outputs.rows), read(outputs.targets)) if outputs else (np.arange(count), np.full(count, DRAW))
    for sequence in live_sequences(table, count, read):
        span = sequence.rows
        for index in np.flatnonzero((span.start <= rows) & (rows < span.stop) & (targets != SKIP)).tolist():
            yield index, sequence, sequence.length - (span.stop - 1 - int(rows[index])), int(targets[index])
