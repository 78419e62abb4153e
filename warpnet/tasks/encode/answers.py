"""The span of a context that answers a question, chosen as by the question-answering pipeline of transformers 4."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from warpnet.core.dtypes import Array
from warpnet.errors import InputError
from warpnet.tasks.encode.scores import softmax
from warpnet.tasks.encode.windows import Plan, window_starts
from warpnet.tasks.faults import blame, context_length_error
from warpnet.tasks.text.offsets import Located, Locator
from warpnet.tasks.text.tokenizer import Tokenizer

WINDOW_TOKENS = 384  # what such models are trained with
_OVERLAP_TOKENS = 128


class Answerer:
    """Plans `answer` for pairs of a question and a context, in windows of `limit` tokens."""

    def __init__(self, tokenizer: Tokenizer, locator: Locator, max_answer_tokens: int, limit: int) -> None:
        self._tokenizer, self._locator, self._limit = tokenizer, locator, limit
        self._longest = min(max_answer_tokens, limit)
        self._last_context: Located | None = None  # several questions often share one

    def __call__(self, pair: tuple[str, str], index: int) -> Plan:
        tokenizer, (question, context) = self._tokenizer, pair
        asked = tokenizer.ids(question, special_tokens=False, index=index)
        tokens = self._last_context
        if tokens is None or tokens.text != context:
            ids = tokenizer.ids(context, special_tokens=False, index=index)
            tokens = self._last_context = self._locator.locate(context, ids, index)
        if not question.strip() or not asked:
            raise blame(InputError, index, "has an empty question")
        if not any(map(tokens.has_text, range(len(tokens.ids)))):
            raise blame(InputError, index, "has an empty context")
        room = self._limit - len(tokenizer.enclose(asked, []))
        if room < min(len(tokens.ids), max(self._limit // 4, 1)):
            reason = f"has a question of {len(asked):,} tokens, which leaves too few of {self._limit} for the context"
            raise context_length_error(
                index, f"{reason}; shorten it, or check that it was not swapped with the context"
            )
        starts = window_starts(len(tokens.ids), room, min(_OVERLAP_TOKENS, room // 2))
        windows = [tokenizer.enclose(asked, tokens.ids[start : start + room]) for start in starts]
        return Plan(windows, partial(self._best, tokens, starts, room, tokenizer.text_start(asked)))

    def _best(self, tokens: Located, starts: range, room: int, offset: int, outputs: Sequence[Array]) -> dict[str, Any]:
        filled = np.array([tokens.has_text(place) for place in range(len(tokens.ids))])
        found = []
        for start, logits in zip(starts, outputs, strict=True):
            score, first, stop = self._best_in_window(logits, offset, filled[start : start + room])
            found.append((score, start + first, start + stop))
        score, first, stop = max(found, key=lambda span: span[0])
        while self._locator.continues_word(tokens, first):
            first -= 1
        while self._locator.continues_word(tokens, stop):
            stop += 1
        start, end = tokens.span(first, stop)
        return {"answer": tokens.text[start:end], "score": score, "start": start, "end": end}

    def _best_in_window(self, logits: Array, offset: int, filled: Array) -> tuple[float, int, int]:
        """The highest p(first) * p(last), and that span. The opening token, which means no answer, takes its share."""
        rows = [0] * bool(self._tokenizer.text_start()) + list(range(offset, offset + len(filled)))
        as_first, as_last = softmax(logits[rows].T)[:, -len(filled) :]

        def ahead(values: Array, beyond: int) -> Array:
            return sliding_window_view(np.pad(values, (0, self._longest - 1), constant_values=beyond), self._longest)

        has_text = np.logical_or.accumulate(ahead(filled, 0), axis=1)
        scores = np.where(has_text, as_first[:, None] * ahead(as_last, 0), -1)
        first, extra = divmod(int(scores.argmax()), self._longest)
        return float(scores[first, extra]), first, first + extra + 1
