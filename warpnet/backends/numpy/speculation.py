"""What the ops of speculative decoding compute."""

import numpy as np

from warpnet.backends.numpy.paged import live_sequences
from warpnet.backends.numpy.rows import Read
from warpnet.core.dtypes import Array
from warpnet.core.ops import Accept, NgramDraft, Rewind
from warpnet.core.ops.speculate import LONGEST_NGRAM, SHORTEST_NGRAM


def rewind(op: Rewind, read: Read) -> tuple[Array, Array]:
    """The corrected lengths and positions. Padding keeps its length of 0."""
    lengths, previous, positions = read(op.lengths), read(op.previous), read(op.positions).copy()
    change = np.where(lengths > 0, op.drafts - np.where(previous >= 0, read(op.rejected)[previous], 0), 0)
    positions[: len(change)] += change[: len(positions)]
    positions = positions[:, None] + np.arange(1 - op.queries, 1, dtype=np.int32)
    return lengths + change, positions.clip(0, op.last_position)


def ngram_draft(op: NgramDraft, read: Read) -> tuple[Array, ...]:
    """Writes the guesses to the history."""
    table, tokens = op.history.table, read(op.history.tokens)
    for sequence in live_sequences(table, table.sequences.count, read):
        guesses = continuation(tokens[sequence.locate(0, sequence.length)], op.count)
        tokens[sequence.locate(sequence.length, sequence.length + op.count)] = guesses
    return ()


def continuation(history: Array, count: int) -> Array:
    """`count` tokens that followed the best earlier match of the history's end, or zeros."""
    ends, matched = np.arange(1, len(history)), 0  # a match is the tokens before one of `ends`
    while matched < LONGEST_NGRAM:
        longer = ends[ends > matched]
        if not len(longer) or not len(longer := longer[history[longer - 1 - matched] == history[-1 - matched]]):
            break
        ends, matched = longer, matched + 1
    return np.resize(history[ends[-1] :], count) if matched >= SHORTEST_NGRAM else np.zeros(count, np.int32)


def accept(op: Accept, read: Read) -> Array:
    """The count of each sequence's accepted drafts."""
    ids, sampled = read(op.ids), read(op.sampled)
    accepted: Array = (ids[:, 1:] == sampled[:, :-1]).cumprod(axis=1).sum(axis=1)
    read(op.rejected)[: len(ids)] = ids.shape[1] - 1 - accepted
    return accepted
