"""Drives a decoder by hand: without a cache, or step by step through one."""

from array import array
from functools import cache
from itertools import pairwise

import numpy as np

from warpnet.backends import get_backend
from warpnet.core.batch import pack, unpack
from warpnet.core.dtypes import NUMPY
from warpnet.core.paging import PAGE_TOKENS, pages_for
from warpnet.core.program import record
from warpnet.core.recurrence import Slots
from warpnet.engine import step
from warpnet.engine.cache import CacheLayout, CacheTensors
from warpnet.engine.program import StepProgram


def backend_of(network):
    return get_backend(network.embedding.tokens.device)


def sequences_of(stored):
    """The ids of each sequence in a tiny checkpoint's stored inputs."""
    return [stored["ids"][start:stop].tolist() for start, stop in pairwise([0, *np.cumsum(stored["lengths"])])]


def uncached_logits(network, sequences, *, replayed=False):
    """Each sequence's logits after every token: op by op, or padded and through the backend's runner."""
    backend, ids, lengths = backend_of(network), np.concatenate(sequences), list(map(len, sequences))
    capacity, packed = pack(ids, lengths, padded=replayed, positions=network.positions(ids, lengths))
    if replayed:
        runner = backend.runner(lambda key, tensor: network.logits(unpack(key, tensor)))
        logits = runner.submit(capacity, packed, rows=len(ids)).result()
    else:
        logits = network.logits(unpack(capacity, backend.upload(packed))).numpy()
    return np.split(logits, np.cumsum(lengths[:-1], dtype=int))


class Stepper:
    """Runs the engine's steps on a cache of NaN, in which the `sequences` have their pages in a shuffled order.

    The device is given their tokens beforehand, so that a decode follows them. Steps that are `sampled` write their
    own over those, and give tokens where others give logits.
    """

    def __init__(self, network, sequences, *, sampled=False):
        backend, layout = backend_of(network), CacheLayout(network.states)
        counts = [pages_for(len(ids) + 1) for ids in sequences]
        order = np.random.default_rng(0).permutation(sum(counts))
        self._pages = [array("i", pages) for pages in np.split(order, np.cumsum(counts[:-1], dtype=int))]
        self._offsets = [network.position_offset(len(ids)) for ids in sequences]
        tokens = np.zeros((len(order), PAGE_TOKENS), np.int32)
        for ids, pages in zip(sequences, self._pages, strict=True):
            tokens[pages] = np.pad(ids, (0, len(pages) * PAGE_TOKENS - len(ids))).reshape(-1, PAGE_TOKENS)
        pools = [np.full((len(order), *pool.page_shape), np.nan, NUMPY[pool.dtype]) for pool in layout.pools]
        tokens, rejected, *pools = map(backend.upload, (tokens, np.zeros(len(sequences), np.int32), *pools))
        self.program = StepProgram(network, None, layout, CacheTensors(tokens, rejected, pools))
        self.done, self._groups, self._sampled = [0] * len(sequences), len(layout.windows), sampled
        self._backend, self._runner, self._compiled = backend, backend.step_runner(), cache(self._compile)

    def _compile(self, shape):
        def logits(packed):
            return [self.program.logits(shape, step.unpack(shape, self._groups, packed))]

        if self._sampled:
            return self._runner.compile(self.program.record(shape)[0])
        return self._runner.compile(
            record(logits, self._backend, [((step.packed_size(shape, self._groups),), "int32")])
        )

    def start(self, decodes, chunks):
        """Start a padded step. `decodes` lists sequences by index, and `chunks` maps an index to its next ids.

        Returns a function that waits for the step, and maps each index to its result.
        """
        new, entries = dict.fromkeys(decodes, ()) | chunks, []
        for index, ids in new.items():
            length = self.done[index] = self.done[index] + (len(ids) or 1)
            pages = [self._pages[index][: pages_for(length + 1)]] * self._groups
            slots = Slots(pages[0][0], pages[0][0]) if self.program.layout.recurrent else None
            entries.append(step.Entry(length, pages, position_offset=self._offsets[index], ids=ids, slots=slots))
        shape = step.shape_of(entries).bucket()
        pending = self._compiled(shape).start(step.pack(entries, shape))
        return lambda: dict(zip(new, pending.results()[0][: len(new)].copy(), strict=True))


def cached_logits(network, sequences, chunk):
    """For each sequence, a dictionary from the place at which a step ended to the logits there.

    All sequences advance together, each by `chunk(index, tokens done)` tokens, until each is used up. A lone token
    is a decode, unless it is the first.
    """
    stepper, found = Stepper(network, sequences), [{} for _ in sequences]
    while new := {
        index: ids[done : done + chunk(index, done)]
        for index, (ids, done) in enumerate(zip(sequences, stepper.done, strict=True))
        if done < len(ids)
    }:
        decodes = [index for index, ids in new.items() if len(ids) == 1 and stepper.done[index]]
        wait = stepper.start(decodes, {index: ids for index, ids in new.items() if index not in decodes})
        for index, logits in wait().items():
            found[index][stepper.done[index] - 1] = logits
    return found
