"""Texts to embed or rerank, sent through a chat template as sentence-transformers sends them.

A text becomes a "user" message, a pair becomes a "query" and a "document", and a prompt becomes a "system" message.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from warpnet.errors import InputError, UnsupportedError
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import Layout
from warpnet.tasks.text.chat import ChatTemplate, Message
from warpnet.tasks.text.long_texts import LongTexts
from warpnet.tasks.text.tokenizer import Encoded, Encoding, Text, Tokenizer, TokenList

# sentence-transformers gives a content as a list of parts if the template holds any of these.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_REFUSED_OPTIONS = ("chat_template", "continue_final_message", "max_length", "padding", "truncation", "tokenize")


class MessageEncoder:
    """Gives the same as `Tokenizer.encode`, for texts within the template."""

    def __init__(self, layout: Layout, tokenizer: Tokenizer) -> None:
        self._folder = layout.transformer.folder
        self._tokenizer = tokenizer
        self._template = ChatTemplate(layout.transformer, tokenizer.options.special_tokens)
        options = layout.settings.section("processing_kwargs").section("chat_template")
        for key in _REFUSED_OPTIONS:
            if options.values.get(key):
                raise options.unsupported(key, "it passes only variables to a chat template")
        self._variables = options.values
        self._keeps_suffix = options.flag("restore_suffix", True)
        message = layout.settings.section("modality_config").section("message")
        self._format = message.choice("format", ("auto", "flat", "structured"), "auto")
        self._suffix = lru_cache(maxsize=16)(self._find_suffix)

    @property
    def names_pair_roles(self) -> bool:
        """Whether the template picks out the roles "query" and "document", as only a reranker's does."""
        return all(re.search(f"[\"']{role}[\"']", self._template.all_text) for role in ("query", "document"))

    def render(self, text: Text, prompt: str, index: int = 0) -> str:
        """The template's text for input `index`."""
        turns = [("user", text)] if isinstance(text, str) else [("query", text[0]), ("document", text[1])]
        if prompt:
            turns.insert(0, ("system", prompt))
        return self._template.run([self._message(*turn) for turn in turns], self._variables, index)

    def encode(
        self, texts: Sequence[Text], prompt: str, max_length: int, first_index: int, long_texts: LongTexts
    ) -> Encoded:
        """The inputs' tokens. One that is cut still ends in the template's last tokens, where a decoder is read."""
        if not all(isinstance(text, str) for text in texts) and self._pair_failure:
            raise UnsupportedError(
                f"the chat template of {self._folder} cannot carry a 'query' and a 'document' message: "
                f"{self._pair_failure}; save a template that shows both, or remove it to score plain pairs"
            )
        rendered = []
        for index, text in enumerate(texts, first_index):
            if not isinstance(text, str) and len(text[0]) > long_texts.threshold:
                text = self._tokenizer.query_excerpt(text[0], long_texts, index), text[1]
            rendered.append(self.render(text, prompt, index))
        rows: list[Encoding] = []
        cut = 0
        for text, ids in zip(texts, self._tokenizer.kept_ids(rendered, long_texts, first_index), strict=True):
            if not ids:
                raise blame(InputError, first_index + len(rows), "has no tokens; leave out empty texts")
            if len(ids) > max_length:
                cut += 1
                ids = ids[-max_length:] if self._tokenizer.options.cut_left else ids[:max_length]
                suffix = self._suffix(isinstance(text, str), prompt)[-max_length:] if self._keeps_suffix else []
                ids[max_length - len(suffix) :] = suffix
            rows.append(TokenList(ids))
        return Encoded(rows, list(map(len, rows)), cut)

    def _message(self, role: str, text: str) -> Message:
        content: Any = [{"type": "text", "text": text}] if self._takes_parts else text
        return {"role": role, "content": content}

    @cached_property
    def _takes_parts(self) -> bool:
        if self._format == "auto":
            return any(sign in self._template.text() for sign in _SIGNS_OF_PARTS)
        return self._format == "structured"

    @cached_property
    def _pair_failure(self) -> str:
        """Why the template cannot show a pair, if it cannot. One made for chats may skip unknown roles."""
        try:
            usual, *changed = (self.render(pair, "") for pair in (("a", "b"), ("query", "b"), ("a", "document")))
        except InputError as error:
            return f"it raises {error.__cause__}"
        return "it leaves one out" if usual in changed else ""

    def _find_suffix(self, single: bool, prompt: str) -> list[int]:
        """The tokens that end the template's text whatever the input."""
        first, second = (
            self._tokenizer.ids(self.render(text if single else (text, text), prompt), special_tokens=False)
            for text in ("0", "1 2 3 4")
        )
        shared = next((n for n in range(1, min(len(first), len(second)) + 1) if first[-n] != second[-n]), 1) - 1
        return first[len(first) - shared :]
