"""The part of `Model` that only tokenises, and runs no network."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

from warpnet.errors import InputError, InputTypeError, UnsupportedError
from warpnet.tasks.arguments import count, flag
from warpnet.tasks.encode.request import collection
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.faults import blame
from warpnet.tasks.text.token_ids import read_ids

if TYPE_CHECKING:
    from warpnet.tasks.encode.images import ImageEncoder
    from warpnet.tasks.layout import Prompts
    from warpnet.tasks.text.tokenizer import Tokenizer

# What transformers' `clean_up_tokenization_spaces` joins to the word before it.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def decode_as_transformers(tokenizer: Tokenizer, ids: list[int], *, special_tokens: bool) -> str:
    """The text of `ids`, with the spaces cleaned up if the tokenizer's settings ask for that."""
    text = tokenizer.decode(ids, special_tokens=special_tokens)
    if suffix := tokenizer.options.spelling.suffix:  # with which CLIP ends each word
        text = text.replace(suffix, " ").strip()
    if tokenizer.options.cleans_up_spaces:
        for spaced in _JOINED:
            text = text.replace(spaced, spaced.strip())
    return text


class Tokenizing:
    """The methods of a model that has a tokenizer."""

    _encoder: TextEncoder | ImageEncoder
    _prompts: Prompts

    def tokenize(self, text: Any, *, special_tokens: bool = True) -> Any:
        """A text's token ids, which are never cut; or a list of them for a collection of texts.

        `special_tokens` adds those that the tokenizer puts around a text. No prompt or chat template is added.
        """
        tokenizer = self._text_encoder().require_tokenizer()
        texts = [text] if isinstance(text, str) else list(collection(text, "a text or a list of texts"))
        for index, item in enumerate(texts):
            if not isinstance(item, str):
                raise blame(InputTypeError, index, f"is {item!r:.60}, not a text; convert it or leave it out")
        rows = tokenizer.many_ids(texts, special_tokens=flag("special_tokens", special_tokens))
        return rows[0] if isinstance(text, str) else rows

    def decode(self, token_ids: Any, *, special_tokens: bool = False) -> str:
        """The text of one sequence of token ids. Special tokens are left out unless `special_tokens` is true."""
        encoder = self._text_encoder()
        tokenizer, keep_special = encoder.require_tokenizer(), flag("special_tokens", special_tokens)
        items = collection(token_ids, "one sequence of token ids")
        if not len(items):
            return ""
        if not isinstance(items[0], numbers.Number):
            raise InputTypeError(f"decode takes one sequence of token ids, got {token_ids!r:.60}")
        ids = read_ids([items], max(encoder.vocab_size, tokenizer.vocab_size), len(items))[0].tolist()
        return decode_as_transformers(tokenizer, ids, special_tokens=keep_special)

    def split(
        self,
        text: str,
        *,
        max_tokens: int | None = None,
        overlap: int = 0,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[str]:
        """Consecutive pieces of a text, each of which `embed` takes uncut. They end between sentences or words.

        `max_tokens`, by default `max_length`, counts special tokens and the prompt, which is chosen as in `embed`.
        Each piece repeats up to `overlap` tokens of the one before; without any, the pieces join to the text.
        """
        from warpnet.tasks.text.splitting import split_text

        encoder = self._text_encoder()
        tokenizer = encoder.require_tokenizer()
        if not isinstance(text, str):
            raise InputTypeError(f"split takes one text, got {text!r:.60}")
        limit = encoder.max_length if max_tokens is None else count("max_tokens", max_tokens, encoder.positions)
        overlap = count("overlap", overlap, least=0)
        chosen = self._prompts.choose(prompt, prompt_name)
        room = limit - encoder.embedded_length("", chosen, limit)
        if room < 1:
            raise InputError(f"max_tokens {limit} leaves no room beside the special tokens and any prompt; raise it")
        if overlap >= room:
            raise InputError(f"overlap must be less than the {room} tokens that a piece has for text, got {overlap}")

        def fits(piece: str) -> bool:
            return encoder.embedded_length(piece, chosen, limit + 1) <= limit

        def may_overlap(end: str) -> bool:
            return tokenizer.count(end, overlap + 1, special_tokens=False) <= overlap

        return split_text(text, fits, may_overlap if overlap else None)

    def _text_encoder(self) -> TextEncoder:
        if not isinstance(self._encoder, TextEncoder):
            raise UnsupportedError(f"{self!r} takes images, so it has no tokenizer")
        return self._encoder
