"""Cohere's `max_tokens_per_doc`. A reranker takes texts, so each document is cut to a text of that many tokens."""

from bisect import bisect_right

from warpnet.tasks.text.long_texts import LongTexts
from warpnet.tasks.text.tokenizer import Tokenizer


def cut_documents(tokenizer: Tokenizer, documents: list[str], max_tokens: int) -> list[str]:
    """Each document's first `max_tokens` tokens, as a text. Only the start of a long one is tokenised."""
    starts = LongTexts(lambda texts: tokenizer.many_ids(texts, special_tokens=False), max_tokens, cut_left=False)
    return [
        document if len(ids) <= max_tokens else _start_of(tokenizer, document, ids[:max_tokens])
        for document, ids in zip(documents, tokenizer.kept_ids(documents, starts), strict=True)
    ]


def _start_of(tokenizer: Tokenizer, document: str, ids: list[int]) -> str:
    """A text with these first `ids` of a document. If they end within a character, it stops before that one."""
    text = tokenizer.decode(ids, special_tokens=True)
    if tokenizer.ids(text, special_tokens=False) == ids:
        return text

    def count(length: int) -> int:
        return tokenizer.count(document[:length], len(ids) + 1, special_tokens=False)

    return document[: bisect_right(range(1, len(document)), len(ids), key=count)]
