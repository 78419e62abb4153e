"""Tokenises only as much of a long text as is kept, and counts tokens without holding them all.

Both rest on one property of tokenizers: text changes the tokens near it, not those far away. That fails inside a long
run such as "1111...", whose grouping can depend on where it starts or ends, so a prefix is used only if a longer one
begins with the same tokens.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from warpnet.checkpoint.keys import warn

_CHARACTERS_PER_TOKEN = 6  # for the first guess; English has 4 to 5
_SPARE_TOKENS = 128  # beyond those kept, since the last word may be cut. WordPiece makes at most 100 tokens of a word
_EXTRA_CHARACTERS = 1009  # in the longer prefix. A prime, so that the two end at different places of a repeating run
_BLOCK = 1 << 14  # characters that are tokenised at a time when a whole text is scanned
_LONGEST_WHOLE = 1 << 21  # characters that may be tokenised at once, at about 100 bytes of memory each
_LONGEST_RUN = 1 << 17  # characters of a run that are tried in a longer text
_CONTEXT = 1 << 9  # characters on either side of a block that may affect its tokens
_ENDLESS_RUN = (
    "a text has a very long run of repeated characters, of which only a part is tokenised; the tokens that are kept "
    "may be grouped differently from those of the whole run"
)


class Excerpt(NamedTuple):
    """A text that stands in for a longer one, and its ids. Those that truncation keeps are the same for both."""

    text: str
    ids: list[int]


class LongTexts:
    """The long texts of one call, which keeps `keep` tokens of each: the first, or with `cut_left` the last.

    `encode` gives the ids of texts, without special tokens.
    """

    def __init__(self, encode: Callable[[list[str]], list[list[int]]], keep: int, cut_left: bool) -> None:
        self._encode = encode
        self._keep = keep
        self._cut_left = cut_left
        self._first_size = _CHARACTERS_PER_TOKEN * (keep + _SPARE_TOKENS)
        self.threshold = 2 * self._first_size + _EXTRA_CHARACTERS
        """The length up to which tokenising a whole text is cheaper."""

    # A query is paired with every document. Making a cache takes longer than tokenising a short text, so it waits.
    @cached_property
    def query_excerpt(self) -> Callable[[str], Excerpt]:
        """As `excerpts`, for one text that comes again and again."""
        return lru_cache(maxsize=2)(lambda text: self.excerpts([text])[0])

    @cached_property
    def _count(self) -> Callable[[str, int], int]:
        return lru_cache(maxsize=32)(partial(count_tokens, self._encode))

    def excerpts(self, texts: list[str]) -> list[Excerpt]:
        """For texts longer than `threshold`. The first guess is tried on all of them in one batch."""
        sizes = (self._first_size, self._first_size + _EXTRA_CHARACTERS)
        ends = [text[-size:] if self._cut_left else text[:size] for text in texts for size in sizes]
        rows = self._encode(ends)
        return [
            Excerpt(longer, longer_ids) if self._agree(ids, longer_ids) else self._search(text)
            for text, longer, ids, longer_ids in zip(texts, ends[1::2], rows[::2], rows[1::2], strict=True)
        ]

    def has_more_tokens(self, first: str, second: str) -> bool:
        """Whether `first` has more tokens than `second`. The time follows the shorter of them."""
        if first == second:
            return False
        bound = 4 * (self._keep + _SPARE_TOKENS)
        while self._count(first, bound) == self._count(second, bound) == bound:
            bound *= 8
        return self._count(first, bound) > self._count(second, bound)

    def _agree(self, ids: list[int], longer_ids: list[int]) -> bool:
        kept = slice(-self._keep, None) if self._cut_left else slice(self._keep)
        return min(len(ids), len(longer_ids)) >= self._keep + _SPARE_TOKENS and ids[kept] == longer_ids[kept]

    def _search(self, text: str) -> Excerpt:
        """Double the excerpt until it is enough, or until it has shown that the kept tokens lie in a very long run."""
        excerpt, size = "", 2 * self._first_size
        for block in self._blocks_that_matter(text):
            excerpt = block + excerpt if self._cut_left else excerpt + block
            if len(excerpt) >= size:
                shorter = excerpt[_EXTRA_CHARACTERS:] if self._cut_left else excerpt[:-_EXTRA_CHARACTERS]
                ids, longer_ids = self._encode([shorter, excerpt])
                if self._agree(ids, longer_ids):
                    return Excerpt(excerpt, longer_ids)
                has_enough = len(ids) >= self._keep + _SPARE_TOKENS
                if has_enough and len(excerpt) > _LONGEST_RUN and len(text) > _LONGEST_WHOLE:
                    warn(_ENDLESS_RUN)
                    return Excerpt(excerpt, longer_ids)
                size = 2 * len(excerpt)
        return Excerpt(excerpt, self._encode([excerpt])[0])

    def _blocks_that_matter(self, text: str) -> Iterator[str]:
        """The text from its kept end on, less the blocks whose removal changes no token.

        Such blocks lie in a long run of white space that the tokenizer drops, or in one long unknown word.
        """
        starts = range(0, len(text), _BLOCK)
        kept_context, last_removed = "", None
        for start in reversed(starts) if self._cut_left else starts:
            block = text[start : start + _BLOCK]
            if self._cut_left:
                before, after = text[max(start - _CONTEXT, 0) : start], kept_context
            else:
                before, after = kept_context, text[start + _BLOCK : start + _BLOCK + _CONTEXT]
            if (before, block, after) == last_removed:
                continue
            with_block, without_block = self._encode([before + block + after, before + after])
            if with_block == without_block and before and after:
                last_removed = before, block, after
            else:
                kept_context = block[:_CONTEXT] if self._cut_left else block[-_CONTEXT:]
                yield block


def count_tokens(encode: Callable[[list[str]], list[list[int]]], text: str, bound: int) -> int:
    """The number of tokens in a text, or `bound` if that is less. It can be a few off for a long repeating run."""
    count, last, added = 0, None, 0
    for start in range(0, len(text), _BLOCK):
        context_start = max(start - _CONTEXT, 0)
        pair = [text[context_start:start], text[context_start : start + _BLOCK]]
        if pair != last:
            context_ids, ids = encode(pair)
            last, added = pair, len(ids) - len(context_ids)
        count += added
        if count >= bound + _SPARE_TOKENS:
            break
    return min(count, bound)
