"""Drives a decoder by hand: without a cache, or step by step through one."""

from functools import partial
from itertools import pairwise

import numpy as np

from warpnet.backends import get_backend
from warpnet.core.batch import pack, unpack
from warpnet.core.dtypes import NUMPY
from warpnet.core.paging import PAGE_TOKENS, Cache
from warpnet.core.step import Entry, pack_step, unpack_step


def sequences_of(stored):
    """The ids of each sequence in a tiny checkpoint's stored inputs."""
    return [stored["ids"][start:stop].tolist() for start, stop in pairwise([0, *np.cumsum(stored["lengths"])])]


def uncached_logits(network, sequences, *, replayed=False):
    """Each sequence's logits after every token: op by op, or padded and through the backend's runner."""
    backend, ids, lengths = get_backend(network.word_table.device), np.concatenate(sequences), list(map(len, sequences))
    capacity, packed = pack(ids, lengths, padded=replayed, positions=network.positions(ids, lengths))
    if replayed:
        runner = backend.runner(lambda key, tensor: network.logits(unpack(key, tensor)))
        logits = runner.submit(capacity, packed, rows=len(ids)).result()
    else:
        logits = network.logits(unpack(capacity, backend.upload(packed))).numpy()
    return np.split(logits, np.cumsum(lengths[:-1], dtype=int))


def _step(network, cache, settings, packed):
    capacity, sampled = settings
    ids, positions, histories = unpack_step(capacity, packed)
    return (network.step if sampled else network.step_logits)(ids, positions, cache, histories)


class Stepper:
    """A cache of NaN, in which sequences that will reach these `lengths` have their pages in a shuffled order."""

    def __init__(self, network, lengths):
        backend, dtype = get_backend(network.word_table.device), network.word_table.dtype
        counts = [-(-length // PAGE_TOKENS) for length in lengths]
        order = np.random.default_rng(0).permutation(sum(counts))
        self._pages = [pages.tolist() for pages in np.split(order, np.cumsum(counts[:-1], dtype=int))]
        self._offsets = list(map(network.position_offset, lengths))
        self.done = [0] * len(lengths)
        arrays = (
            np.full((len(order), network.layers, 2, PAGE_TOKENS, network.heads.widths[1]), np.nan, NUMPY[dtype]),
            np.zeros((len(order), PAGE_TOKENS), np.int32),
            np.zeros(len(lengths), np.int32),
        )
        self._runner = backend.runner(partial(_step, network, Cache(*map(backend.upload, arrays))), ordered=True)

    def submit(self, new, *, sampled=False):
        """Start a padded step. `new` maps a sequence's index to its next ids; the result has a row for each."""
        entries = []
        for index, ids in new.items():
            length = self.done[index] = self.done[index] + len(ids)
            pages = self._pages[index][: -(-length // PAGE_TOKENS)]
            entries.append(Entry(ids, length, pages, index, position_offset=self._offsets[index]))
        capacity, packed = pack_step(entries, padded=True)
        return self._runner.submit((capacity, sampled), packed, rows=len(entries))


def cached_logits(network, sequences, chunk):
    """For each sequence, a dictionary from the place at which a step ended to the logits there.

    All sequences advance together, each by `chunk(index, tokens done)` tokens, until each is used up.
    """
    stepper, found = Stepper(network, list(map(len, sequences))), [{} for _ in sequences]
    while new := {
        index: ids[done : done + chunk(index, done)]
        for index, (ids, done) in enumerate(zip(sequences, stepper.done, strict=True))
        if done < len(ids)
    }:
        for index, logits in zip(new, stepper.submit(new).result(), strict=True):
            found[index][stepper.done[index] - 1] = logits
    return found
