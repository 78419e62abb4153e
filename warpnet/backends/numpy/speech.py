"""The definitions of the ops that only a speech model uses."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from warpnet.backends.numpy.attention import softmax
from warpnet.backends.numpy.paged import live_sequences
from warpnet.backends.numpy.rows import Read, upcast
from warpnet.backends.numpy.tokens import output_rows
from warpnet.core.dtypes import Array
from warpnet.core.ops.cross_attention import CrossAttention, StoreEncoded
from warpnet.core.ops.speech import (
    ALWAYS,
    AT_START,
    FORBIDDEN,
    FRAME_SAMPLES,
    HOP_SAMPLES,
    LogMel,
    Marks,
    TranscriptRules,
)
from warpnet.core.sampling import PARAMETERS, records


def log_mel(op: LogMel, read: Read) -> Array:
    """The frame that is centred on the clip's very end is left out."""
    samples, reach = read(op.samples), FRAME_SAMPLES // 2
    padded = np.pad(samples, ((0, 0), (reach, reach)), "reflect")
    frames = sliding_window_view(padded, FRAME_SAMPLES, 1)[:, ::HOP_SAMPLES][:, : samples.shape[1] // HOP_SAMPLES]
    spectrum = np.fft.rfft(frames * np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32))
    logs = np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ read(op.filters), 1e-10))
    scaled: Array = np.maximum(logs, logs.max((1, 2), keepdims=True) - 8) / 4 + 1
    scaled[np.arange(scaled.shape[1]) >= read(op.frames)[:, None]] = 0
    return scaled


def store_encoded(op: StoreEncoded, read: Read) -> tuple[()]:
    """Each head's keys lie together, as do its values."""
    pool, slots = read(op.pool), read(op.slots)
    heads, keys, size = pool.shape[3:]
    pool[slots, op.layer] = read(op.kv).reshape(len(slots), keys, 2, heads, size).transpose(0, 2, 3, 1, 4)
    return ()


def cross_attention(op: CrossAttention, read: Read) -> Array:
    """Padding rows are zeros."""
    pool, slots = read(op.encoded.pool), read(op.encoded.slots)
    heads, _, size = pool.shape[3:]
    queries = upcast(read(op.queries)).reshape(-1, heads, size) * np.float32(size**-0.5)
    out = np.zeros(queries.shape, np.float32)
    for sequence in live_sequences(op.encoded.table, len(queries), read):
        keys, values = upcast(pool[slots[sequence.number], op.layer])
        weights = softmax(queries[sequence.rows].swapaxes(0, 1) @ keys.swapaxes(1, 2))
        out[sequence.rows] = (weights @ values).swapaxes(0, 1)
    return out


def transcript_rules(op: TranscriptRules, read: Read) -> Array:
    """Each live row by its own history."""
    out, history = read(op.logits).copy(), read(op.history.tokens)
    starts = records(read(op.parameters), PARAMETERS)["reply_start"]
    for index, sequence, length, _ in output_rows(op.history.table, op.outputs, len(out), read):
        if length >= (start := int(starts[sequence.number])):
            tokens = history[sequence.locate(max(start - 1, 0), length)].tolist()
            forbid(out[index], tokens, read(op.suppressed), op.marks)
    return out


def forbid(logits: Array, tokens: list[int], suppressed: Array, marks: Marks) -> None:
    """Apply the rules to one row, in place. `tokens` are the prompt's last one and the reply so far."""
    reply, first_time = tokens[1:], marks.no_timestamps + 1
    logits[suppressed & (ALWAYS if reply else ALWAYS | AT_START) != 0] = FORBIDDEN
    if tokens[0] == marks.no_timestamps:
        return
    logits[marks.no_timestamps] = FORBIDDEN
    times = [token for token in reply if token >= first_time]
    if not reply:
        logits[:first_time] = logits[marks.latest_start + 1 :] = FORBIDDEN
    elif reply[-1] < first_time:  # within a segment
        logits[first_time : max(times, default=0) + 1] = FORBIDDEN
    elif min(reply[-2:]) >= first_time:  # one has just been opened
        logits[first_time:] = FORBIDDEN
    else:  # one has just been closed
        logits[: marks.end] = logits[first_time : max(times)] = FORBIDDEN
    if np.logaddexp.reduce(logits[first_time:], initial=-np.inf) > logits[:first_time].max():
        logits[:first_time] = FORBIDDEN
