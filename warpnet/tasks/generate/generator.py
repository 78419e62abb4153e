"""Runs a decoder on texts, chat messages or token ids."""

import numbers
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpnet.checkpoint import Checkpoint
from warpnet.checkpoint.keys import warn
from warpnet.core.backend import Backend
from warpnet.core.dtypes import Array
from warpnet.core.sampling import Sampling
from warpnet.engine import Counters, Engine, Request
from warpnet.errors import InputError, InputTypeError, NumericError, OutOfMemoryError
from warpnet.models import DecoderNetwork
from warpnet.tasks.encode.request import collection
from warpnet.tasks.faults import blame, context_length_error
from warpnet.tasks.generate.biases import with_bans
from warpnet.tasks.generate.drafts import load_speculation
from warpnet.tasks.generate.options import Choices, Defaults
from warpnet.tasks.generate.replies import Reply, Stream, require_finished
from warpnet.tasks.generation import Delta, Generation
from warpnet.tasks.recipe import Recipe
from warpnet.tasks.text.chat import ChatTemplate
from warpnet.tasks.text.detokenizer import Detokenizer
from warpnet.tasks.text.token_ids import read_ids
from warpnet.tasks.text.tokenizer import Tokenizer
from warpnet.tasks.text.vocabulary import no_tokenizer

if TYPE_CHECKING:
    from warpnet.tasks.structured.planner import Planner

_PROMPT = "a text, a sequence of token ids or a list of chat messages"
# A prompt longer than both of these may be huge, so its tokens are first counted, which stops at twice the context.
_SHORT_PROMPT = 100_000  # characters
_CHARACTERS_PER_TOKEN = 4  # for each token of the context
_SCORING = Sampling(top_logprobs=0)


class Prompt(NamedTuple):
    """A checked prompt."""

    ids: list[int]
    chat: str | None
    """The template's text, if the prompt is a chat."""
    within: bool
    """Whether what follows is within a text, as `Detokenizer` means it."""
    started: float
    """When its reading began, from which a reply is timed."""


class Generator:
    """A decoder with its tokenizer, template and defaults. Its engine closes when this goes.

    A server needs no thread for each request: it calls `prepare`, which raises for bad input, then `submit`, and
    perhaps `cancel`. None of them waits for the model.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: DecoderNetwork,
        tokenizer: Tokenizer | None,
        backend: Backend,
        recipe: Recipe,
        most_bytes: int | None,
    ) -> None:
        self._checkpoint, self._network, self._tokenizer = checkpoint, network, tokenizer
        speculation = load_speculation(recipe, network, tokenizer, backend, most_bytes)
        if most_bytes is not None and speculation and speculation.draft:
            most_bytes -= speculation.draft.weight_bytes
        self._new_engine = partial(
            Engine, network, backend, speculation, most_bytes, fp8_cache=bool(recipe.cache_dtype)
        )
        special_tokens = tokenizer.options.special_tokens if tokenizer else {}
        self.defaults = Defaults(checkpoint, network.vocab_size)
        self.template = ChatTemplate(checkpoint, special_tokens)
        if tokenizer and tokenizer.options.cleans_up_spaces:
            warn(f"{checkpoint.folder} sets clean_up_tokenization_spaces, which WarpNet does not apply to replies")
        end = special_tokens.get("eos_token")
        end_id = tokenizer.token_id(end) if tokenizer and end else None
        self._chat_end_ids = self.defaults.end_ids | (set() if end_id is None else {end_id})
        self._engine: Engine | None = None
        self._starting = threading.Lock()
        if backend.traits.pads_to_buckets:  # so that no request waits for the first graphs
            self.engine()

    def prepare(
        self,
        prompt: Any,
        choices: Choices,
        on_done: Callable[[Reply], object],
        on_text: Callable[[str], object] | None = None,
        index: int = 0,
        on_delta: Callable[[Delta], object] | None = None,
    ) -> Reply:
        """Check and tokenise input `index`. `choices` come from `defaults.choose`; `Reply` describes the callbacks."""
        if on_text or on_delta or choices.stop:
            self.require_tokenizer()
        ids, chat, within, started = prompt if isinstance(prompt, Prompt) else self.read(prompt, choices, index)
        structure, length = choices.structure, len(ids)
        end_ids = self._chat_end_ids if chat is not None or structure.is_constrained else self.defaults.end_ids
        end_ids = self._stop_ids(choices.stop) | (frozenset() if choices.ignore_eos else end_ids)
        bans = self.defaults.bans(choices, length, end_ids)
        sampling, ban_mask = with_bans(choices.fresh_sampling(length), bans, length)
        reader = grammar = None
        if chat is not None:
            reader, grammar = self._planner.plan_chat(chat, structure, within=within)
        elif structure.is_constrained:
            grammar = self._planner.plan_text(structure)
        return Reply(
            ids,
            min(self.defaults.most_tokens(choices, length), self._network.max_tokens),
            sampling,
            end_ids,
            detokenizer=self.detokenizer,
            continues_text=within,
            stop=choices.stop,
            least_new_tokens=self.defaults.least_new_tokens(choices, length),
            score_from=None if sampling.top_logprobs is None else 1 if choices.scores_prompt else length,
            reader=reader,
            constraint=grammar or ban_mask,
            valid_ends=None if structure.allows_free_text else self._chat_end_ids,
            on_text=on_text,
            on_delta=on_delta,
            on_done=on_done,
            started=started,
        )

    def read(self, prompt: Any, choices: Choices, index: int) -> Prompt:
        """The first half of `prepare`, which also takes its result. Several replies to one prompt need it only once."""
        started = time.perf_counter()
        ids, chat = self._read(prompt, choices, index)
        if choices.structure.tools and chat is None:
            raise blame(InputError, index, "is not a list of chat messages, which tools need")
        if chat is None and any(choices.template_variables.get(key) for key in ("tools", "documents")):
            warn("tools and documents go through the chat template, so only a list of messages shows them to the model")
        if not ids:
            raise blame(InputError, index, "has no tokens; give the model something to continue")
        if len(ids) + (choices.max_new_tokens != 0) > self._network.max_tokens:
            raise self._too_long(index, f"{len(ids):,}")
        detokenizer, starts_message = self.detokenizer, chat is not None and not choices.continue_final_message
        within = not starts_message and detokenizer is not None and bool(detokenizer.decode(ids[-8:], True))
        # A grammar counts the space that SentencePiece drops from a first token.
        return Prompt(ids, chat, within or not choices.structure.allows_free_text, started)

    def submit(self, replies: Sequence[Reply]) -> None:
        """Start prepared replies. Each is submitted once."""
        self.engine().submit([reply.request for reply in replies])

    def cancel(self, replies: Sequence[Reply]) -> None:
        """End those of the replies that have not ended, and free their pages."""
        if self._engine is not None:
            self._engine.cancel([reply.request for reply in replies])

    def require_tokenizer(self) -> Tokenizer:
        """The tokenizer, or an error that names its files."""
        if self._tokenizer is None:
            raise no_tokenizer(self._checkpoint)
        return self._tokenizer

    def counters(self) -> Counters:
        """What the engine holds and has done."""
        return Counters() if self._engine is None else self._engine.counters()

    def generate(self, prompts: Any, options: Mapping[str, Any]) -> list[Generation]:
        """The reply to each prompt. The caller sleeps until one is finished, and so leaves the GIL to the engine."""
        choices, done = self.defaults.choose(options), SimpleQueue[Reply]()
        items = collection(prompts, f"a list of prompts, each {_PROMPT}")
        replies = {self.prepare(prompt, choices, done.put, None, index): index for index, prompt in enumerate(items)}
        results: dict[int, Generation] = {}
        try:
            self.submit(list(replies))
            for _ in replies:
                reply = done.get()
                _blame_failure(reply.request, replies[reply], "continued")
                results[replies[reply]] = reply.result()
        except BaseException:
            self.cancel(list(replies))
            raise
        return [results[index] for index in range(len(replies))]

    def stream(self, prompt: Any, options: Mapping[str, Any]) -> Stream:
        """The reply to one prompt, piece by piece."""
        pieces = SimpleQueue[str | Reply]()
        reply = self.prepare(prompt, self.defaults.choose(options), pieces.put, pieces.put)
        stream = Stream(self, self.engine(), reply, pieces)
        self.submit([reply])
        return stream

    def score(self, prompts: Any, continuations: Any) -> Array:
        """The summed log-probability of each continuation after its prompt."""
        endings = collection(continuations, "a list of continuations, each a text or a sequence of token ids")
        starts = [prompts] * len(endings) if isinstance(prompts, str) else collection(prompts, "a list of prompts")
        if len(starts) != len(endings):
            raise InputError(f"there are {len(starts):,} prompts and {len(endings):,} continuations; give one for each")
        choices, done = self.defaults.choose({}), SimpleQueue[Request]()
        requests: dict[Request, int] = {}
        for index, (start, ending) in enumerate(zip(starts, endings, strict=True)):
            prompt = self.read(start, choices, index)
            ids = prompt.ids + self._read_continuation(ending, prompt.within, index)
            if len(ids) > self._network.max_tokens:
                raise self._too_long(index, f"{len(ids):,}")
            requests[Request(ids, len(ids), _SCORING, frozenset(), done.put, score_from=len(prompt.ids))] = index
        engine = self.engine()
        try:
            engine.submit(list(requests))
            for _ in requests:
                request = done.get()
                _blame_failure(request, requests[request], "scored")
                require_finished(request)
        except BaseException:
            engine.cancel(list(requests))
            raise
        return np.array([sum(request.logprobs) for request in requests], np.float32)

    def chat_prompt(self, messages: Any, options: Mapping[str, Any]) -> str:
        """The template's text for a conversation."""
        choices = self.defaults.choose(options)
        items = list(collection(messages, "a list of chat messages"))
        if not items:
            raise InputError("messages is empty; give at least one")
        return self._render(items, choices, 0)

    @cached_property
    def detokenizer(self) -> Detokenizer | None:
        """None if there is no tokenizer."""
        return Detokenizer(self._tokenizer, self._network.vocab_size) if self._tokenizer else None

    @cached_property
    def _planner(self) -> "Planner":
        from warpnet.tasks.structured.planner import Planner  # its `regex` is slow to import

        tokenizer, detokenizer = self.require_tokenizer(), self.detokenizer
        assert detokenizer
        return Planner(self.template, tokenizer, detokenizer, self._network.vocab_size, self._chat_end_ids)

    def _stop_ids(self, stops: Sequence[str]) -> frozenset[int]:
        """The stop strings that are special tokens, which a reply's text never shows."""
        tokenizer, detokenizer = self._tokenizer, self.detokenizer
        if not (stops and tokenizer and detokenizer):
            return frozenset()
        ids = map(tokenizer.token_id, stops)
        return frozenset(token for token in ids if token is not None and not detokenizer.decode([token], True))

    def engine(self) -> Engine:
        """The engine, which this starts if need be."""
        with self._starting:
            if self._engine is None:
                engine = self._new_engine()
                weakref.finalize(self, engine.close)
                self._engine = engine
            return self._engine

    def _read(self, prompt: Any, choices: Choices, index: int) -> tuple[list[int], str | None]:
        """A prompt's token ids, and its text if it is a chat. A template writes its own special tokens."""
        if isinstance(prompt, str):
            return self._encode(prompt, index, special_tokens=True), None
        try:
            items = collection(prompt, _PROMPT)
        except InputTypeError:
            raise blame(InputTypeError, index, f"is {prompt!r:.60}, not {_PROMPT}") from None
        if not len(items):
            return [], None
        if isinstance(items, list) and isinstance(items[0], Mapping):
            chat = self._render(items, choices, index)
            return self._encode(chat, index, special_tokens=False), chat
        if not isinstance(items[0], numbers.Number):
            raise blame(InputTypeError, index, f"is {prompt!r:.60}, not {_PROMPT}; generate_batch takes several")
        return self._read_ids(items, index), None

    def _read_continuation(self, continuation: Any, within: bool, index: int) -> list[int]:
        """SentencePiece puts a space before a text. To avoid it within one, a line break is put first and then cut."""
        if not isinstance(continuation, str):
            is_empty = isinstance(continuation, Sized) and not len(continuation)
            return [] if is_empty else self._read_ids(continuation, index)
        ids = self._encode(continuation, index, special_tokens=False)
        if not within:
            return ids
        lead, joined = (self._encode(text, index, special_tokens=False) for text in ("\n", "\n" + continuation))
        return joined[len(lead) :] if joined[: len(lead)] == lead else ids

    def _read_ids(self, items: Any, index: int) -> list[int]:
        try:
            ids: list[int] = read_ids([items], self._network.vocab_size, sys.maxsize)[0].tolist()
        except InputError as error:
            raise blame(type(error), index, vars(error)["reason"]) from None
        return ids

    def _render(self, messages: list[Any], choices: Choices, index: int) -> str:
        variables, continues = choices.template_variables, choices.continue_final_message
        return self._planner.render(messages, variables, choices.structure, index, continues=continues)

    def _too_long(self, index: int, tokens: str) -> InputError:
        context = self._network.max_tokens
        reason = f"has {tokens} tokens, but the model's context is {context:,}, reply included; shorten it"
        return context_length_error(index, reason)

    def _encode(self, text: str, index: int, *, special_tokens: bool) -> list[int]:
        tokenizer, bound = self.require_tokenizer(), 2 * self._network.max_tokens
        long = len(text) > max(_CHARACTERS_PER_TOKEN * self._network.max_tokens, _SHORT_PROMPT)
        if long and tokenizer.count(text, bound, special_tokens=special_tokens, index=index) == bound:
            raise self._too_long(index, f"at least {bound:,}")
        ids = tokenizer.ids(text, special_tokens=special_tokens, index=index)
        if (largest := max(ids, default=0)) >= (size := self._network.vocab_size):
            reason = f"has token id {largest}, outside the model's 0 to {size - 1}"
            raise blame(InputError, index, f"{reason}; the tokenizer has tokens that the weights lack")
        return ids


def _blame_failure(request: Request, index: int, verb: str) -> None:
    """Raise the errors that one input causes, with its index."""
    if isinstance(error := request.error, NumericError | OutOfMemoryError):
        raise blame(type(error), index, f"could not be {verb}: {error}") from error
