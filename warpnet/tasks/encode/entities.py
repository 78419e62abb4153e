"""A token classifier's logits to labelled spans, as transformers' pipeline aggregates them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.tasks.encode.scores import softmax
from warpnet.tasks.encode.windows import Plan, window_starts
from warpnet.tasks.text.offsets import Located, Locator
from warpnet.tasks.text.tokenizer import Tokenizer

# From the probabilities of a word's tokens to the word's. "simple" labels each token by itself.
_WORD_RULES: dict[str, Callable[[Array], Array]] = {
    "first": lambda rows: rows[0],
    "max": lambda rows: rows[rows.max(1).argmax()],
    "average": lambda rows: rows.mean(0),
}
AGGREGATIONS = ("simple", *_WORD_RULES)
_OUTSIDE = "O"


class Tagger:
    """Plans `tag` for texts, in windows of `limit` tokens."""

    def __init__(
        self, tokenizer: Tokenizer, locator: Locator, labels: Sequence[str], aggregation: str, limit: int
    ) -> None:
        self._tokenizer, self._locator, self._labels = tokenizer, locator, labels
        self._word_rule = _WORD_RULES.get(aggregation)
        self._room = limit - len(tokenizer.enclose([]))
        self._margin = self._room // 8  # the tokens at a window's edge that its neighbour labels instead
        self._kinds = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]

    def __call__(self, text: str, index: int) -> Plan:
        tokens = self._locator.locate(text, self._tokenizer.ids(text, special_tokens=False, index=index), index)
        starts = window_starts(len(tokens.ids), self._room, 2 * self._margin)
        windows = [self._tokenizer.enclose(tokens.ids[start : start + self._room]) for start in starts]
        return Plan(windows, partial(self._entities, tokens))

    def _entities(self, tokens: Located, outputs: Sequence[Array]) -> list[dict[str, Any]]:
        if not outputs:
            return []
        probabilities = softmax(self._joined(outputs)[: len(tokens.ids)])
        edges = list(range(len(tokens.ids) + 1))
        if self._word_rule:
            edges = [place for place in edges if not self._locator.continues_word(tokens, place)]
            probabilities = np.stack([self._word_rule(probabilities[start:stop]) for start, stop in pairwise(edges)])
        best, scores = probabilities.argmax(1).tolist(), probabilities.max(1)
        firsts = [place for place in range(len(best)) if not place or self._begins(best[place - 1], best[place])]
        entities = []
        for first, stop in pairwise([*firsts, len(best)]):
            label = self._labels[best[first]].split("-", 1)[-1]
            if label == _OUTSIDE:
                continue
            start, end = tokens.span(edges[first], edges[stop])
            if start < end:
                score = float(scores[first:stop].mean())
                entities.append(
                    {"label": label, "score": score, "start": start, "end": end, "text": tokens.text[start:end]}
                )
        return entities

    def _joined(self, outputs: Sequence[Array]) -> Array:
        """Each token's logits, from the window in which it is farthest from an edge. Closing tokens come last."""
        parts = []
        for number, logits in enumerate(outputs):
            start = self._margin if number else 0
            stop = self._room - self._margin if number + 1 < len(outputs) else None
            parts.append(logits[self._tokenizer.text_start() :][start:stop])
        return np.concatenate(parts)

    def _begins(self, before: int, label: int) -> bool:
        return self._kinds[label] != self._kinds[before] or self._labels[label].startswith("B-")
