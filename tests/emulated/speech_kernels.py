"""What the kernels of csrc/speech do, in NumPy and from their params alone."""

import numpy as np

from tests.emulated.token_kernels import _history, _ints, _logit_rows
from tests.speech import formulas
from warpnet.backends.cuda.interface.speech import FREQUENCIES, HOP_SAMPLES, MEL_FRAMES
from warpnet.backends.numpy.speech import forbid
from warpnet.core.dtypes import NUMPY
from warpnet.core.ops.speech import Marks


def mel(p):
    frames = p.length // HOP_SAMPLES
    blocks = p.clips, -(-frames // MEL_FRAMES)
    if p.name == "mel_power":
        samples = p.read(p.samples, p.clips, p.length, dtype="float32")
        logs = formulas.mel_levels(samples, p.read(p.filters, FREQUENCIES, p.mels, dtype="float32"))
        p.write(p.logs, logs, "float32")
        p.write(p.peaks, np.broadcast_to(logs.max((1, 2))[:, None], blocks), "float32")
    else:
        floors = p.read(p.peaks, *blocks, dtype="float32").max(1)[:, None, None] - 8
        scaled = np.maximum(p.read(p.logs, p.clips, frames, p.mels, dtype="float32"), floors) / 4 + 1
        p.write(p.out, scaled * (np.arange(frames)[:, None] < _ints(p, p.frames, p.clips)[:, None, None]))


def _slot(p, index, log=None):
    assert not p.aligned or (p.pool | p.kv | p.q | p.head_size * NUMPY[p.dtype].itemsize) % 16 == 0
    return p.pool + int(_ints(p, p.slots + 4 * index, 1, log)[0]) * p.slot_size * NUMPY[p.dtype].itemsize


def store(p):
    for index, kv in enumerate(p.read(p.kv, p.inputs, p.keys, 2, p.heads, p.head_size)):
        p.write(_slot(p, index), kv.transpose(1, 2, 0, 3))


def cross(p):
    assert p.head_size <= 32 * p.warps <= 1024
    queries, out = p.read(p.q, p.rows, p.heads, p.head_size), np.full((p.rows, p.heads, p.head_size), np.nan)
    for row, sequence, _ in p.places(p.early_reads):
        stored = p.read(_slot(p, sequence, p.early_reads), 2, p.heads, p.keys, p.head_size, log=p.early_reads)
        out[row] = formulas.cross_attention(queries[row], *stored)
    p.write(p.out, out)


def transcript(p):
    suppressed, marks = p.view(p.suppressed, (p.vocab,), "uint8"), Marks(p.end, p.no_timestamps, p.latest_start)
    for index, sequence, length, _, settings in _logit_rows(p, p.reads):
        logits = p.view(p.logits + 4 * index * p.vocab, (p.vocab,), "float32").copy()
        if length >= (start := settings["reply_start"]):
            forbid(logits, _history(p, sequence, length)[max(start - 1, 0) :].tolist(), suppressed, marks)
        p.write(p.out + 4 * index * p.vocab, logits, "float32")


KERNELS = {function.__name__: function for function in (mel, store, cross, transcript)}
