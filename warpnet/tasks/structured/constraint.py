"""Holds a reply to a grammar: llguidance says which tokens may come next, and the sampler chooses among them."""

import os
import re
import threading
from collections.abc import Collection, Mapping
from functools import cache, lru_cache, partial
from time import perf_counter
from weakref import WeakSet

import llguidance

from warpnet.core.dtypes import Array
from warpnet.engine import Constraint
from warpnet.errors import InputError
from warpnet.tasks.encode.threads import cores
from warpnet.tasks.text.detokenizer import Detokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 16
_MOST_THREADS = 16
_LEXERS_A_THREAD = 5
_RECOMPILING_SECONDS = 0.25  # for one grammar in all, which also bounds the memory of its lexers
_LEAST_SHARED_MASKS = 4  # fewer take less time than waking other threads does
# Where a grammar allows only one text, the model still chooses its tokens. Otherwise llguidance would tokenise all of
# that text again at each step, in the engine's thread.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class GrammarConstraint(Constraint):
    """One sequence's place in a grammar."""

    def __init__(self, start: llguidance.LLMatcher) -> None:
        self._start, self._matcher = start, start.deep_copy()

    def fill_mask(self, row: Array) -> None:
        self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)  # checks the size, and releases the GIL
        if error := self._error():
            raise error

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # an error shows with the next mask

    @staticmethod
    def fill_masks(constraints: Mapping[int, "GrammarConstraint"], masks: Array) -> dict[int, Exception]:
        if len(constraints) < _LEAST_SHARED_MASKS:
            return Constraint.fill_masks(constraints, masks)
        # A thread takes neighbouring rows, so those that share a lexer go together.
        order = sorted(constraints, key=lambda index: id(constraints[index]._start))
        rows = [(constraints[index]._matcher, index) for index in order]
        _threads(os.getpid()).unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks[0].nbytes, len(masks))
        return {index: error for index, each in constraints.items() if (error := each._error())}

    def _error(self) -> InputError | None:
        """After an error llguidance allows only an end token, which would pass for a valid reply."""
        if not self._matcher.is_error():
            return None
        return InputError(f"the reply cannot be held to its constraint: {_reason(self._matcher.get_error())}")


@cache
def _threads(_process: int) -> llguidance.LLExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return llguidance.LLExecutor(_thread_count())


def _thread_count() -> int:
    return min(max(cores() - 2, 1), _MOST_THREADS)


class _Grammar:
    """A compiled grammar. Copies of a matcher share its lexer under a lock, so they would compute their masks in turn.

    Sequences that run together are therefore spread over several compilations, if those are quick.
    """

    def __init__(self, tokenizer: llguidance.LLTokenizer, text: str) -> None:
        self._compile, began = partial(_started_matcher, tokenizer, text), perf_counter()
        first = self._compile()
        self.error = first.get_error() if first.is_error() else None
        self._most = min(_LEXERS_A_THREAD * (_thread_count() - 1), _RECOMPILING_SECONDS / (perf_counter() - began))
        self._starts, self._lock = [(first, WeakSet[GrammarConstraint]())], threading.Lock()

    def constraint(self) -> GrammarConstraint:
        """A new sequence's constraint, on the lexer that has the fewest."""
        with self._lock:
            if len(self._starts) < self._most and all(users for _, users in self._starts):
                self._starts.append((self._compile(), WeakSet()))
            start, users = min(self._starts, key=lambda pair: len(pair[1]))
            users.add(constraint := GrammarConstraint(start))
            return constraint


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
        self._grammar = lru_cache(_KEPT_GRAMMARS)(partial(_Grammar, tokens))

    def compile(self, grammar: str, subjects: dict[str, str]) -> Constraint:
        """`subjects` has the rule for each argument that went into the grammar, so that an error can name one."""
        compiled = self._grammar(grammar)
        if compiled.error is None:
            return compiled.constraint()
        for subject, rule in subjects.items():
            if error := llguidance.LLMatcher.validate_grammar(f"start: {rule}", self._tokenizer, limits=_LIMITS):
                raise InputError(f"{subject} is not supported: {_reason(error)}")
        raise InputError(f"{' with '.join(subjects):.200} is not supported: {_reason(compiled.error)}")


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
    message = re.split(r"\n *\d+ \| ", error)[0]
    if message.startswith("at "):
        message = message.partition(": ")[2]
    message = message.removeprefix("failed to compile JSON schema: ").partition(". Enable ")[0]
    return " ".join(message.split())[:300]
