"""The speech ops in float64, written apart from their definitions."""

import numpy as np


def mel_levels(samples, filters):
    """log10 of each band's power, by the sums of the Fourier transform."""
    length, n = samples.shape[1], np.arange(400)
    at = np.abs(160 * np.arange(length // 160)[:, None] + n - 200)
    frames = samples[:, np.where(at < length, at, 2 * length - 2 - at)] * np.sin(np.pi * n / 400) ** 2
    angles = 2 * np.pi * np.outer(n, np.arange(201)) / 400
    power = (frames @ np.cos(angles)) ** 2 + (frames @ np.sin(angles)) ** 2
    return np.log10((power @ filters).clip(1e-10))


def log_mel(samples, filters):
    return np.stack([(levels.clip(levels.max() - 8) + 4) / 4 for levels in mel_levels(samples, filters)])


def cross_attention(query, keys, values):
    """One row's `[heads, size]` over `[heads, keys, size]`."""
    scores = np.einsum("hd,hkd->hk", query, keys) / np.sqrt(query.shape[1])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("hk,hkd->hd", weights / weights.sum(1, keepdims=True), values)


def allowed_tokens(logits, prompt, reply, always, at_start, marks):
    """Whether each token may follow."""
    ids, zero = np.arange(len(logits)), marks.no_timestamps + 1
    allowed, is_time = ~np.isin(ids, [*always, *([] if reply else at_start)]), ids >= zero
    if prompt[-1] == marks.no_timestamps:
        return allowed
    allowed &= ids != marks.no_timestamps
    kinds, times = "".join("T" if token >= zero else "w" for token in reply), [t for t in reply if t >= zero]
    if kinds == "":
        allowed &= is_time & (ids <= marks.latest_start)
    if kinds == "T" or kinds.endswith("TT"):
        allowed &= ~is_time
    if kinds.endswith("wT"):
        allowed &= ids >= marks.end
    if times:
        allowed &= ~is_time | (ids >= times[-1] + (not kinds.endswith("wT")))
    weights = np.exp(logits - logits.max()) * allowed
    return allowed & is_time if weights[is_time].sum() > weights[~is_time].max() else allowed
