"""How a token is chosen from one row of finite float32 logits. The filters and their order are transformers'."""

from typing import Any

import numpy as np

from warpnet.core.dtypes import Array

_LARGEST = np.finfo(np.float32).max


def adjust(logits: Array, settings: Any, length: int, seen: Array, biases: Array | None, mask: Array | None) -> Array:
    """The logits after the biases, the penalties and the mask. `settings` is a record of `PARAMETERS`.

    The repetition penalty is the same however often a token was `seen`. The other two count from the reply's start.
    """
    logits = logits.copy()
    if biases is not None:
        active = biases[length < biases["until"]]
        logits[active["token"]] = (logits[active["token"]] + active["value"]).clip(-_LARGEST, _LARGEST)
    if (penalty := settings["penalty"]) != 1:
        old = logits[seen]
        logits[seen] = np.where(old > 0, old / penalty, old * penalty).clip(-_LARGEST, _LARGEST)
    if biases is not None:
        tokens, counts = np.unique(seen[settings["reply_start"] :], return_counts=True)
        logits[tokens] -= settings["presence_penalty"] + settings["frequency_penalty"] * counts.astype(np.float32)
    if mask is not None:
        logits[np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def choose(logits: Array, settings: Any, length: int) -> int:
    """The token after `length` others. Equal logits pass or fail a filter together, and the first wins a tie.

    The draw is the largest of the kept scores plus Gumbel noise, which needs no running sum, so a GPU repeats it.
    """
    temperature, top_k, top_p, min_p, seed = settings[["temperature", "top_k", "top_p", "min_p", "seed"]].item()
    if temperature == 0:
        return int(logits.argmax())
    scores = (logits - logits.max()) / temperature
    least = np.partition(scores, -top_k)[-top_k] if 0 < top_k < len(scores) else -np.inf
    if top_p < 1:
        descending = np.sort(scores[scores >= least])[::-1]
        mass = np.exp(descending, dtype=np.float64).cumsum()
        least = descending[mass.searchsorted(top_p * mass[-1])]
    tokens = np.flatnonzero(scores >= least)
    if min_p > 0:
        tokens = tokens[np.exp(scores[tokens]) >= min_p]
    return int(tokens[(scores[tokens] - np.log(-np.log(_uniform(seed, length, tokens)))).argmax()])


def _uniform(seed: int, length: int, tokens: Array) -> Array:
    """For each token, a number strictly between 0 and 1 that depends only on these three."""
    counters = tokens.astype(np.uint64) | np.uint64(length << 32)
    bits = _mix(_mix(np.array([seed], np.uint64)) + counters * np.uint64(0x9E3779B97F4A7C15))
    uniform: Array = ((bits >> 41).astype(np.float32) + 0.5) / 2**23
    return uniform


def _mix(x: Array) -> Array:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ (x >> 31)
    return mixed
