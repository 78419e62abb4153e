"""What the ops at the two ends of a decoder's step compute."""

import numpy as np

from warpnet.backends.numpy.paged import live_sequences, locate
from warpnet.backends.numpy.rows import Read
from warpnet.backends.numpy.sampling import choose, penalise
from warpnet.core.dtypes import Array
from warpnet.core.ops import Recall, Sample
from warpnet.core.paging import LENGTH, PENALTY, SEED_HIGH, SEED_LOW, SLOT, TEMPERATURE, TOP_K


def recall(op: Recall, read: Read) -> Array:
    """The step's ids, which are also written to the cache."""
    ids, out = read(op.ids), np.zeros(op.ids.shape, np.int32)
    for span, row, pages in live_sequences(op.histories, read):
        out[span] = np.where(ids[span] == -1, read(op.cache.latest)[row[SLOT]], ids[span])
        read(op.cache.tokens)[locate(pages, row[LENGTH] - len(out[span]), row[LENGTH])] = out[span]
    return out


def sample(op: Sample, read: Read) -> Array:
    """Each sequence's token, by the settings in its row of the histories."""
    out = np.zeros(op.logits.shape[0], np.int32)
    for index, (_, row, pages) in enumerate(live_sequences(op.histories, read)):
        if row[SLOT] < 0:
            continue
        logits, bits = read(op.logits)[index], read(op.histories.rows)[index]
        temperature, top_p, min_p, penalty = bits[TEMPERATURE : PENALTY + 1].view(np.float32).tolist()
        seed = (row[SEED_HIGH] % 2**32) << 32 | row[SEED_LOW] % 2**32
        if np.isfinite(logits).all():
            if penalty != 1:
                logits = penalise(logits, read(op.cache.tokens)[pages].reshape(-1)[: row[LENGTH]], penalty)
            out[index] = choose(logits, temperature, row[TOP_K], top_p, min_p, seed, row[LENGTH])
        else:
            out[index] = -1
        read(op.cache.latest)[row[SLOT]] = max(out[index], 0)
    return out
