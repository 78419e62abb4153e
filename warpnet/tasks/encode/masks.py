"""The likeliest tokens for the masks in a text. Only the masks' hidden states are projected to the vocabulary."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.errors import InputError, UnsupportedError
from warpnet.tasks.encode.scores import softmax
from warpnet.tasks.encode.windows import Plan
from warpnet.tasks.faults import blame
from warpnet.tasks.text.tokenizer import Tokenizer


class MaskFinder:
    """Plans texts with masks, in windows of `limit` tokens. A text's result is its masks' hidden states."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._room = tokenizer, limit - len(tokenizer.enclose([]))
        self._mask = tokenizer.options.special_tokens.get("mask_token", "")
        self._mask_id = tokenizer.token_id(self._mask)
        if self._mask_id is None:
            raise UnsupportedError(f"{tokenizer.options.settings.source} names no 'mask_token'; set it, as to [MASK]")

    def __call__(self, text: str, index: int) -> Plan:
        ids, room = self._tokenizer.ids(text, special_tokens=False, index=index), self._room
        masks = [place for place, token in enumerate(ids) if token == self._mask_id]
        if not masks:
            raise blame(InputError, index, f"has no mask; write {self._mask} where the model should put a token")
        rows: dict[int, list[int]] = {}  # by the start of each window, the rows that are read from it
        start = None
        for place in masks:
            centred = max(min(place - room // 2, len(ids) - room), 0)
            if start is None or centred - start > room // 4:  # masks that lie close together share a window
                start = centred
            rows.setdefault(start, []).append(self._tokenizer.text_start() + place - start)
        windows = [self._tokenizer.enclose(ids[start : start + room]) for start in rows]
        return Plan(windows, partial(_masked_rows, list(rows.values())))


def _masked_rows(rows: list[list[int]], outputs: Sequence[Array]) -> Array:
    return np.concatenate([hidden[wanted] for hidden, wanted in zip(outputs, rows, strict=True)], dtype=np.float32)


def likeliest(logits: Array, top_k: int, spell: Callable[[int], str]) -> dict[str, float]:
    """One mask's best tokens. A text that has come before gains its token's id, so that the dict keeps both."""
    best = np.argpartition(-logits, top_k - 1)[:top_k]
    best = best[np.lexsort((best, -logits[best]))]
    found: dict[str, float] = {}
    for token, probability in zip(best.tolist(), softmax(logits[None].copy())[0, best].tolist(), strict=True):
        text = spell(token)
        found[f"{text} ({token})" if text in found else text] = probability
    return found
