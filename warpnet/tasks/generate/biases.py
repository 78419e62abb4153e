"""What is added to tokens' logits: a caller's `logit_bias`, a checkpoint's, and bans that last for part of a reply."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from warpnet.checkpoint import Config
from warpnet.core.dtypes import Array
from warpnet.core.sampling import Bias, Sampling
from warpnet.engine import Constraint
from warpnet.errors import InputError, InputTypeError

BANNED = -1e30  # finite, so that the sampler can still subtract and divide
_MOST = 1e6


def read_logit_bias(value: Any, vocab_size: int) -> dict[int, float]:
    """A dict by token id. JSON's keys are texts, so an id may be one. Minus infinity bans a token."""
    if not isinstance(value, Mapping):
        raise InputTypeError(f"logit_bias must be a dict of token ids to numbers, got {value!r:.60}")
    biases: dict[int, float] = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        if not _is_token(token, vocab_size):
            raise InputError(f"logit_bias has the key {key!r:.60}, which is not a token id from 0 to {vocab_size - 1}")
        if isinstance(bias, bool) or not isinstance(bias, numbers.Real) or not bias <= _MOST:
            raise InputError(f"logit_bias must give token {token} a number of at most 1e6, got {bias!r:.60}")
        if int(token) in biases:
            raise InputError(f"logit_bias has token {token} twice; give it once")
        biases[int(token)] = BANNED if bias < BANNED else float(bias)
    return biases


class SavedBiases(NamedTuple):
    """What generation_config.json says of single tokens."""

    always: dict[int, float]
    banned_at_first: list[int]
    unapplied: list[str]
    """The keys that also hold sequences of several tokens, which are left out."""

    @classmethod
    def read(cls, saved: Config, vocab_size: int, end_ids: frozenset[int]) -> "SavedBiases":
        """As in transformers, an end token is never a bad word, and ids past the vocabulary mean nothing."""
        bad_words = _entries(saved, "bad_words_ids", _is_ids, "lists of token ids")
        sequences = _entries(saved, "sequence_bias", _is_sequence_bias, "pairs of token ids and a number")
        suppressed, at_first = (
            _entries(saved, key, lambda entry: type(entry) is int, "token ids")
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        always = {ids[0]: float(min(max(bias, BANNED), -BANNED)) for ids, bias in sequences if len(ids) == 1}
        always |= {ids[0]: BANNED for ids in bad_words if len(ids) == 1 and ids[0] not in end_ids}
        always |= dict.fromkeys(suppressed, BANNED)
        lists = {"bad_words_ids": bad_words, "sequence_bias": [ids for ids, _ in sequences]}
        return cls(
            {token: bias for token, bias in always.items() if _is_token(token, vocab_size)},
            [token for token in at_first if _is_token(token, vocab_size)],
            [key for key, entries in lists.items() if any(len(ids) > 1 for ids in entries)],
        )


class BanMask(Constraint):
    """A constraint that rules each token out while the sequence is shorter than the length given for it."""

    def __init__(self, bans: Mapping[int, int], prompt_length: int) -> None:
        self._bans, self._length = bans, prompt_length

    def fill_mask(self, row: Array) -> None:
        """Allow every token but those that are still banned."""
        row.fill(-1)
        for token, until in self._bans.items():
            if self._length < until:
                row.view("u4")[token // 32] ^= 1 << token % 32

    def advance(self, token: int) -> None:
        """Count a token."""
        self._length += 1


def with_bans(sampling: Sampling, bans: Mapping[int, int], prompt_length: int) -> tuple[Sampling, BanMask | None]:
    """`sampling`, changed so that no token in `bans` is drawn while the sequence is shorter than its length there.

    The sampler takes one bias for each token. So a token that has one already is banned by a mask, which is slower.
    """
    if not bans:
        return sampling, None
    values = {bias.token: bias.value for bias in sampling.biases}
    added = [Bias(token, BANNED, until) for token, until in bans.items() if token not in values]
    masked = {token: until for token, until in bans.items() if values.get(token, BANNED) > BANNED}
    sampling = replace(sampling, biases=(*sampling.biases, *added), masked=bool(masked))
    return sampling, BanMask(masked, prompt_length) if masked else None


def _entries(saved: Config, key: str, is_valid: Callable[[Any], bool], expected: str) -> list[Any]:
    entries = saved.values.get(key) or []
    if not isinstance(entries, list) or not all(map(is_valid, entries)):
        raise saved.invalid(key, f"a list of {expected}")
    return entries


def _is_token(token: object, vocab_size: int) -> bool:
    return isinstance(token, numbers.Integral) and not isinstance(token, bool) and 0 <= int(token) < vocab_size


def _is_ids(entry: object) -> bool:
    return isinstance(entry, list) and all(type(token) is int for token in entry)


def _is_sequence_bias(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and _is_ids(entry[0]) and type(entry[1]) in (int, float)
