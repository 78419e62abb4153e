"""Holds a reply to a grammar: llguidance says which tokens may come next, and the sampler chooses among them."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import llguidance

from warpnet.core.dtypes import Array
from warpnet.errors import InputError
from warpnet.tasks.text.detokenizer import Detokenizer
from warpnet.tasks.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 16


class Constraint:
    """One sequence's place in a grammar. The engine calls `fill_mask`, then `advance`, for each token."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def fill_mask(self, row: Array) -> None:
        """Set bit `t & 31` of word `t >> 5` if token t may come next. `row` is contiguous int32."""
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)  # checks the size, and releases the GIL
        self._raise_any_error()

    def advance(self, token: int) -> None:
        """Move past the token that was chosen."""
        self._matcher.consume_token(token)
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        """After an error llguidance allows only an end token, which would pass for a valid reply."""
        if self._matcher.is_error():
            raise InputError(f"the reply cannot be held to its constraint: {_reason(self._matcher.get_error())}")


class Compiler:
    """Makes constraints for one vocabulary, in the caller's thread. llguidance releases the GIL as it compiles.

    `controls` are tokens that a grammar names by id, and that match no text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        vocab_size: int,
        end_ids: Collection[int],
        controls: Collection[int],
    ) -> None:
        ends = sorted(end_ids)
        vocabulary = _Vocabulary(tokenizer, detokenizer, vocab_size, ends[0], {*ends, *controls})
        self._tokenizer = tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)
        self._matcher = lru_cache(_KEPT_GRAMMARS)(lambda grammar: _started_matcher(tokens, grammar))

    def compile(self, grammar: str, subjects: dict[str, str]) -> Constraint:
        """`subjects` has the rule for each argument that went into the grammar, so that an error can name one."""
        matcher = self._matcher(grammar)
        if not matcher.is_error():
            return Constraint(matcher.deep_copy())
        for subject, rule in subjects.items():
            if error := llguidance.LLMatcher.validate_grammar(f"start: {rule}", self._tokenizer, limits=_LIMITS):
                raise InputError(f"{subject} is not supported: {_reason(error)}")
        raise InputError(f"{' with '.join(subjects):.200} is not supported: {_reason(matcher.get_error())}")


class _Vocabulary:
    """What `llguidance.TokenizerWrapper` reads. Each token has the bytes that a reply's text gets from it."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, detokenizer: Detokenizer, size: int, end_id: int, reserved: Collection[int]
    ) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end_id
        texts = [b"" if token in reserved else detokenizer.token_bytes(token, True) for token in range(size)]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self.tokens = [text or b"\xff<[%d]>" % token for token, text in enumerate(texts)]  # 0xFF marks a special one
        self._ids = {text: token for token, text in enumerate(texts) if text}
        self._longest = max(map(len, self._ids), default=0)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for a text that the grammar forces: the tokenizer's own if they spell just that, else the longest."""
        ids = self._tokenizer.ids(data.decode(), special_tokens=False)
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[token] for token in ids) == data:
            return ids
        ids, start = [], 0
        while start < len(data):
            ends = range(min(start + self._longest, len(data)), start, -1)
            if not (text := next((data[start:end] for end in ends if data[start:end] in self._ids), None)):
                break
            ids.append(self._ids[text])
            start += len(text)
        return ids


def _started_matcher(tokenizer: Any, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some grammars pass their limits only now
    return matcher


def _reason(error: str) -> str:
    """llguidance's message, without its place in the grammar, which the user never sees."""
    message = error.partition(" | ")[0].rstrip("0123456789 \n") if " | " in error else error
    if message.startswith("at "):
        message = message.partition(": ")[2]
    message = message.removeprefix("failed to compile JSON schema: ").partition(". Enable ")[0]
    return " ".join(message.split())[:300]
