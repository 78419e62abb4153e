"""The tasks that read every token's output. Each takes checked texts, and gives an array of one object for each."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.errors import InputError
from warpnet.models.token_heads import TokenHeads
from warpnet.tasks.arguments import count
from warpnet.tasks.encode.answers import WINDOW_TOKENS, Answerer
from warpnet.tasks.encode.entities import AGGREGATIONS, Tagger
from warpnet.tasks.encode.masks import MaskFinder, likeliest
from warpnet.tasks.encode.request import Request, Result
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.encode.windows import run_plans
from warpnet.tasks.faults import require_finite
from warpnet.tasks.text.methods import decode_as_transformers
from warpnet.tasks.text.offsets import Locator

_MASKS_AT_ONCE = 64  # each has a row of logits as wide as the vocabulary


class TokenTasks:
    """`tag`, `answer` and `fill_mask` for a network that has their heads."""

    def __init__(self, encoder: TextEncoder, heads: TokenHeads, backend: Backend, dtype: str) -> None:
        self._encoder, self._heads, self._backend, self._dtype = encoder, heads, backend, dtype

    def tag(self, texts: Sequence[str], aggregation: str, progress: bool | None, limit: int | None) -> Result:
        """Each text's labelled spans."""
        if not isinstance(aggregation, str) or aggregation not in AGGREGATIONS:
            raise InputError(f"aggregation must be one of {', '.join(AGGREGATIONS)}, got {aggregation!r:.60}")
        limit = limit or self._encoder.max_length
        tokenizer = self._encoder.require_tokenizer(limit)
        tagger = Tagger(tokenizer, self._locator, self._heads["tag"].labels, aggregation, limit)
        return run_plans(self._encoder, texts, tagger, _request("tag", progress))

    def answer(
        self, pairs: Sequence[tuple[str, str]], max_answer_tokens: int, progress: bool | None, limit: int | None
    ) -> Result:
        """The best span of each pair's context."""
        limit = limit or min(self._encoder.max_length, WINDOW_TOKENS)
        tokenizer = self._encoder.require_tokenizer(limit)
        answerer = Answerer(tokenizer, self._locator, count("max_answer_tokens", max_answer_tokens), limit)
        self._heads["answer"]  # read now, and not while a GPU records the pass
        return run_plans(self._encoder, pairs, answerer, _request("answer", progress)._replace(pairs=True))

    def fill_mask(self, texts: Sequence[str], top_k: int, progress: bool | None, limit: int | None) -> Result:
        """For each text, a list with each mask's likeliest tokens."""
        limit, head = limit or self._encoder.max_length, self._heads["fill_mask"]
        top_k = min(count("top_k", top_k), self._encoder.vocab_size)
        finder = MaskFinder(self._encoder.require_tokenizer(limit), limit)
        result = run_plans(self._encoder, texts, finder, _request("hidden", progress))
        masks = ((index, row) for index, rows in enumerate(result.rows) for row in rows)
        filled: list[list[Any]] = [[] for _ in texts]
        while batch := list(islice(masks, _MASKS_AT_ONCE)):
            owners, hidden = zip(*batch, strict=True)
            logits = head(self._backend.upload(np.stack(hidden))).numpy()
            require_finite(logits, self._dtype, np.array(owners))
            for index, row in zip(owners, logits, strict=True):
                filled[index].append(likeliest(row, top_k, self._token_text))
        return result._replace(rows=np.fromiter(filled, object, len(filled)))

    def _token_text(self, token: int) -> str:
        return decode_as_transformers(self._encoder.require_tokenizer(), [token], special_tokens=True)

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._encoder.require_tokenizer())


def _as_it_is(rows: Array) -> Array:
    return rows


def _request(output: str, progress: bool | None) -> Request:
    return Request(output, 0, progress, None, finish=_as_it_is, per_token=True)
