"""A model small enough to know the right answer of, on a device that checks every access to its cache.

What a place holds is a digest of the tokens up to it and of their position offset, so a stale one is noticed too.
"""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

import warpnet as wn
from warpnet.backends import get_backend
from warpnet.core.kernels import KERNEL_CHOICE
from warpnet.core.operands import STARTS, Heads
from warpnet.core.paging import PAGE_TOKENS, KVState
from warpnet.core.recurrence import DeltaHeads, RecurrentState
from warpnet.core.sampling import DRAW, PARAMETERS, SKIP, Sampling, records
from warpnet.engine import Constraint, Engine, Request, loop
from warpnet.engine.program import StepResults
from warpnet.engine.step import unpack

VOCABULARY, CONTEXT = 23, 16384
POISON = 1000  # a token after which the logits are not finite
PAGE_BYTES = 1 << 20
ALL = (1 << VOCABULARY) - 1  # as a mask
UNWRITTEN = -1

_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 30, CONTEXT + PAGE_TOKENS)
_CPU = get_backend("cpu")


def digests(tokens, offset):
    return np.cumsum((np.asarray(tokens) + 1) * _WEIGHTS[: len(tokens)]) + offset


def draw(digest, mask=ALL):
    allowed = [token for token in range(VOCABULARY) if mask >> token & 1]
    return allowed[digest % 1009 % len(allowed)]


def logprob(digest, token):
    return -float((digest + token) % 997)


class OtherParity(Constraint):
    """A constraint: even and odd tokens take turns."""

    def __init__(self):
        self.last = 0

    def fill_mask(self, row):
        row[0] = ALL & (0x555555 if self.last % 2 else 0xAAAAAA)

    def advance(self, token):
        self.last = token


def continuation(prompt, limit, end_ids=(), position_offset=lambda length: 0, constraint=None):
    """The prompt and all that follows it, without a cache."""
    tokens, mask = list(prompt), [ALL]
    while len(tokens) < limit and (len(tokens) == len(prompt) or tokens[-1] not in end_ids):
        if constraint:
            constraint.fill_mask(mask)
        tokens.append(draw(digests(tokens, position_offset(len(tokens)))[-1], mask[0]))
        if constraint:
            constraint.advance(tokens[-1])
    return tokens


def request(prompt, new, on_end=id, end_ids=(), **options):
    scored = options.get("score_from") is not None
    sampling = Sampling(top_logprobs=0 if scored else None, masked=options.get("constraint") is not None)
    return Request(list(prompt), len(prompt) + new, sampling, frozenset(end_ids), on_end, **options)


class Program:
    """Stands for `StepProgram`. What it records is only the shape and the choice of kernels."""

    def __init__(self, network, draft, layout, tensors, hearing):
        self.draft, self.layout, self.hearing = draft, layout, hearing

    def record(self, shape):
        return (shape, KERNEL_CHOICE.get()), list(StepResults._fields)


class Reservation:
    tensor = None

    def __init__(self, gpu):
        self.gpu, self.committed = gpu, 0

    def commit(self, nbytes):
        if self.gpu.committed - self.committed + nbytes > self.gpu.refuses_over:
            raise wn.OutOfMemoryError("taken by another process")
        self.committed = max(self.committed, nbytes)

    def release(self):
        self.committed, self.gpu.corrupt = 0, False
        for pages in *self.gpu.keys, self.gpu.slots:
            pages.clear()


class Gpu:
    """A backend and its step runner, for a model that has one layer for each of `windows`.

    It has `recurrent` recurrent layers too, each of which makes a slot larger by most of a page.

    `log` has each start and each result, and `faults` has the error, if any, for each of these events or a resumption.
    `steps` has the count of each sequence's rows in each step, with 0 for a decode.
    """

    name = "cuda:0"

    def __init__(self, free=1 << 40, windows=(None,), short=CONTEXT, token_bytes=0, recurrent=False, **traits):
        self.recurrent, self.slots = recurrent, {}
        self.free, self.refuses_over, self.windows, self.token_bytes = free, free, windows, token_bytes
        self.position_offset = lambda length: short if length > short else 0
        usual = {"runs_ahead": True, "step_tokens": 4096, "shared_step_tokens": 1024, "step_sequences": 128}
        self.traits = replace(_CPU.traits, **usual | {"ridge_rows": 256} | traits)
        self.log, self.faults, self.steps, self.graphs, self.reservations = [], {}, [], [], []
        self.scratch_bytes, self.corrupt, self.on_compile = 0, False, id
        self.history, self.rejected, self.keys = {}, {}, [{} for _ in {None, *windows}]

    def engine(self, speculation=None, most_bytes=None, kind=Engine):
        network = SimpleNamespace(
            states=[KVState(Heads(1, 1, 2048), "float32", window) for window in self.windows],
            max_tokens=CONTEXT,
            position_offset=self.position_offset,
            embedding=SimpleNamespace(tokens=None),
        )
        network.states += [RecurrentState(DeltaHeads(12, 1, 128, 128, 4), "float32")] * self.recurrent
        with mock.patch.object(loop, "StepProgram", Program):
            engine = kind(network, self, speculation, most_bytes)
        self.cache = engine._cache
        return engine

    @property
    def committed(self):
        return sum(reservation.committed for reservation in self.reservations)

    def committable_bytes(self):
        return self.free - self.committed - self.scratch_bytes

    def reservable_bytes(self):
        return 1 << 33

    def reserve(self, shape, dtype):
        self.reservations.append(Reservation(self))
        return self.reservations[-1]

    def upload(self, array, lasting):
        return None

    def step_runner(self):
        return self

    def release(self):
        self.scratch_bytes = 0

    def compile(self, program):
        self.on_compile(program[0])
        nbytes = program[0].rows * self.token_bytes
        return SimpleNamespace(scratch_bytes=nbytes, start=lambda packed: self._start(*program, nbytes, packed))

    def _start(self, shape, kernels, nbytes, packed):
        number = len(self.graphs)
        self.graphs.append((shape, kernels))
        self._note("start", number)
        self.scratch_bytes = max(self.scratch_bytes, nbytes)
        assert self.committable_bytes() >= 0
        self.corrupt |= ("result", number) in self.faults or (shape.masked and ("resume", number) in self.faults)
        step = _Step(self, shape, packed)
        masks = np.zeros((shape.sequences, 1), np.int32) if shape.masked else None
        if masks is None:
            step.sample(None)
        return SimpleNamespace(
            late_input=masks,
            resume=lambda: self._note("resume", number) or step.sample(masks),
            results=lambda: self._note("result", number) or step.results,
        )

    def _note(self, *event):
        self.log.append(event)
        if event in self.faults:
            raise self.faults[event]


def _read(memory, table, start, stop):
    pages = table[start // PAGE_TOKENS : (stop - 1) // PAGE_TOKENS + 1]
    assert all(page in memory for page in pages), "a page that is freed or was never written"
    return np.concatenate([memory[page] for page in pages])[start % PAGE_TOKENS :][: stop - start]


def _write(memory, table, start, values):
    for place, value in enumerate(values, start):
        if (page := table[place // PAGE_TOKENS]) not in memory:
            assert page >= 0
            memory[page] = np.full(PAGE_TOKENS, UNWRITTEN)
        memory[page][place % PAGE_TOKENS] = value


class _Step:
    """Does what the ops do. After a step that fails, and until the cache is released, it gives only zeros."""

    def __init__(self, gpu, shape, packed):
        self.gpu, self.shape, self.rows = gpu, shape, []
        counts = shape.sequences * (1 + shape.drafts), shape.sequences
        ints = [np.zeros(count, np.int32) for count in counts]
        self.results = StepResults(*ints, np.zeros(counts[0]), *np.zeros((2, counts[0], 0)))
        if not gpu.corrupt:
            memories = [gpu.history, *gpu.keys, gpu.slots]
            for memory, pager in zip(memories, gpu.cache.pagers[:1] + gpu.cache.pagers, strict=False):
                for page in memory.keys() & pager._free:
                    del memory[page]
            self._forward(unpack(shape, len(gpu.keys), _CPU.upload(packed)))

    def _forward(self, inputs):
        gpu, shape, table = self.gpu, self.shape, inputs.tables[0]
        lengths = [length for length in table.lengths.numpy().tolist() if length]
        firsts, positions = table.first_pages.numpy().tolist(), inputs.positions.numpy().tolist()
        pages = [table.pages.numpy().tolist() for table in inputs.tables]
        previous = inputs.previous.numpy().tolist() if shape.rewinds else [-1] * len(lengths)
        self.masked = records(inputs.parameters.numpy(), PARAMETERS)["masked"]
        starts, ids = range(len(lengths) + 1), [-1] * len(lengths)
        targets = dict.fromkeys(range(len(lengths)), DRAW)
        if shape.tokens:
            starts, ids = table.sequences.table.numpy()[STARTS:].tolist(), inputs.ids.numpy().tolist()
            outputs = zip(inputs.outputs.rows.numpy().tolist(), inputs.outputs.targets.numpy().tolist(), strict=True)
            targets = {row: target for row, target in outputs if target != SKIP}
        gpu.steps.append([])
        rejected, ends, self.written = {}, [*firsts[1 : len(lengths)], None], set()
        self.slots_read = set()
        for index, planned in enumerate(lengths):
            rows = range(starts[index], starts[index + 1])
            tables = [own[firsts[index] : ends[index]] for own in pages]
            offset = positions[rows[-1]] + 1 - planned
            length = planned - (gpu.rejected[previous[index]] if previous[index] >= 0 else 0)
            start, is_chunk = length - len(rows), ids[rows[0]] >= 0
            gpu.steps[-1].append(len(rows) * is_chunk)
            if is_chunk:
                _write(gpu.history, tables[0], start, ids[rows.start : rows.stop])
            tokens = _read(gpu.history, tables[0], 0, length).tolist()
            assert UNWRITTEN not in tokens
            wanted = [(start + row - rows[0], targets[row]) for row in rows if row in targets]
            if shape.drafts:
                rejected[index] = self._draft(index, tokens, offset)
                wanted = [(place, DRAW) for place in range(start, len(tokens))]
            keys = digests(tokens, offset)
            self._attend(tables, keys, start)
            if gpu.recurrent:
                self._recur(inputs.slots.numpy()[index].tolist(), keys, start)
            poison = tokens.index(POISON) if POISON in tokens else len(tokens)
            self.rows += [(index, tables[0], place, keys[place], target, place >= poison) for place, target in wanted]
        gpu.rejected = rejected or gpu.rejected

    def _draft(self, index, tokens, offset):
        """Add the drafts to `tokens`, a quarter of them wrong, and return how many are rejected."""
        accepted = 0
        for done in range(self.shape.drafts):
            digest = digests(tokens, offset)[-1]
            wrong = digest % 1013 % 4 == 0
            tokens.append((draw(digest) + wrong) % VOCABULARY)
            accepted += accepted == done and not wrong
        self.results.accepted[index] = accepted
        return self.shape.drafts - accepted

    def _recur(self, row, keys, start):
        """A slot holds its settled place, and the digests from the last one before that place on."""
        gpu, (own, source, *snapshots) = self.gpu, row
        assert ("slot", source) not in self.written
        if start:
            settled, held = gpu.slots[source]
            assert settled <= start and held[start - settled] == keys[start - 1]
        for place, slot in (len(keys) - self.shape.drafts, own), *zip(snapshots[::2], snapshots[1::2], strict=True):
            if place:
                assert start < place <= len(keys) and ("slot", slot) not in self.written and slot not in self.slots_read
                assert (slot + 1) * gpu.cache.layout.pools[-1].page_bytes <= gpu.reservations[-1].committed
                self.written.add(("slot", slot))
                gpu.slots[slot] = place, keys[place - 1 : place + self.shape.drafts]
        self.slots_read.add(source)

    def _attend(self, tables, keys, start):
        gpu = self.gpu
        pools = gpu.cache.layout.pools[: -1 if gpu.recurrent else None]
        for pool, reservation in zip(pools, gpu.reservations, strict=False):
            table, window = tables[pool.group], gpu.cache.layout.windows[pool.group]
            first = max(start - window + 1, 0) if window else 0
            seen = table[first // PAGE_TOKENS : (len(keys) - 1) // PAGE_TOKENS + 1]
            assert (max(seen) + 1) * pool.page_bytes <= reservation.committed
            written = {(pool.group, page) for page in seen[start // PAGE_TOKENS - first // PAGE_TOKENS :]}
            assert self.written.isdisjoint(written)
            self.written |= written
            _write(gpu.keys[pool.group], table, start, keys[start:])
            assert np.array_equal(_read(gpu.keys[pool.group], table, first, len(keys)), keys[first:])

    def sample(self, masks):
        for row, (index, table, place, digest, target, poisoned) in enumerate(self.rows):
            token = target
            if target == DRAW:
                token = draw(digest, masks[index, 0] if self.masked[index] else ALL)
                _write(self.gpu.history, table, place + 1, [0 if poisoned else token])
            self.results.tokens[row] = -1 if poisoned else token
            self.results.logprobs[row] = logprob(digest, token)
