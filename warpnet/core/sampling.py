"""How a sequence's next token is chosen: the settings, and their layout on a device."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array

MOST_TOP_LOGPROBS = 20

# What a step does with a row of logits, unless it names the token that follows.
DRAW, SKIP = -1, -2

# One sequence's row of a step's sampling parameters, which travels as int32.
PARAMETERS = np.dtype(
    [
        ("top_k", "i4"),
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("reply_start", "i4"),
        ("seed", "u8"),
        ("top_logprobs", "i4"),
        ("masked", "i4"),
    ]
)
PARAMETER_COLUMNS = PARAMETERS.itemsize // 4
_PARAMETERS = struct.Struct("=i6fiQ2i")

BIAS = np.dtype([("token", "i4"), ("value", "f4"), ("until", "i4")])
BIAS_COLUMNS = BIAS.itemsize // 4


class Bias(NamedTuple):
    """`value` is added to the logit of `token` while the sequence has fewer than `until` tokens."""

    token: int
    value: float
    until: int = 2**31 - 1


@dataclass(frozen=True)
class Sampling:
    """The defaults take the likeliest token. `backends.numpy.sampling` gives the rule."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    reply_start: int = 0
    """The index in the sequence from which the presence and frequency penalties count tokens."""
    biases: tuple[Bias, ...] = ()
    """At most one for each token."""
    top_logprobs: int | None = None
    """How many alternatives come with each token's log-probability; None if that is not wanted."""
    masked: bool = False
    """Whether the host says which tokens are allowed, before each is drawn."""

    @cached_property
    def row(self) -> bytes:
        """As `PARAMETERS`."""
        filters = self.top_k, self.temperature, self.top_p, self.min_p
        penalties = self.penalty, self.presence_penalty, self.frequency_penalty, self.reply_start
        top_logprobs = -1 if self.top_logprobs is None else self.top_logprobs
        return _PARAMETERS.pack(*filters, *penalties, self.seed, top_logprobs, self.masked)

    @cached_property
    def bias_rows(self) -> bytes:
        """Each as `BIAS`."""
        return np.array(list(self.biases), BIAS).tobytes()

    @cached_property
    def adjusts(self) -> bool:
        """Whether it has biases, or a presence or frequency penalty."""
        return bool(self.biases or self.presence_penalty or self.frequency_penalty)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it needs none of a step's optional inputs and results."""
        return not (self.adjusts or self.masked) and self.top_logprobs is None


def records(rows: Array, layout: np.dtype[np.void]) -> Array:
    """Int32 rows as records of `PARAMETERS` or `BIAS`."""
    return np.ascontiguousarray(rows).view(layout)[:, 0]


def mask_words(vocab_size: int) -> int:
    """The int32 words in one row's mask. Bit `t % 32` of word `t // 32` allows token `t`."""
    return -(-vocab_size // 32)
