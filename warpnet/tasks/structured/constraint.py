"""Holds a reply to a grammar: llguidance says which tokens may come next, and the sampler chooses among them."""

from collections.abc import Collection
from functools import lru_cache

import llguidance

from warpnet.core.dtypes import Array
from warpnet.errors import InputError
from warpnet.tasks.text.detokenizer import Detokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 16
# Where a grammar allows only one text, the model still chooses its tokens. Otherwise llguidance would tokenise all of
# that text again at each step, in the engine's thread.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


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
        self, detokenizer: Detokenizer, vocab_size: int, end_ids: Collection[int], controls: Collection[int]
    ) -> None:
        ends = sorted(end_ids)
        vocabulary = _Vocabulary(detokenizer, vocab_size, ends[0], {*ends, *controls})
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

    def __init__(self, detokenizer: Detokenizer, size: int, end_id: int, reserved: Collection[int]) -> None:
        self.eos_token_id = end_id
        texts = [b"" if token in reserved else detokenizer.token_bytes(token, True) for token in range(size)]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self.tokens = [text or b"\xff<[%d]>" % token for token, text in enumerate(texts)]  # 0xFF marks a special one

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenises only text that it forces, and `_NO_FORCING` turns that off."""
        raise NotImplementedError


def _started_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, _NO_FORCING + grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some grammars pass their limits only now
    return matcher


def _reason(error: str) -> str:
    """llguidance's message, without its place in the grammar, which the user never sees."""
    if error.startswith("NoExtension"):
        return "no text that the model can write fits it"
    error = error.replace("<non-verbose/>", "")
    message = error.partition(" | ")[0].rstrip("0123456789 \n") if " | " in error else error
    if message.startswith("at "):
        message = message.partition(": ")[2]
    message = message.removeprefix("failed to compile JSON schema: ").partition(". Enable ")[0]
    return " ".join(message.split())[:300]
