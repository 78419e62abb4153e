"""One model on one device."""

import asyncio
import gc
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from warpnet.core.backend import is_cpu
from warpnet.engine import Counters
from warpnet.errors import InputError
from warpnet.serve.runtime.batcher import Batcher, Rows
from warpnet.serve.runtime.templates import GivenTemplate, TemplateFile
from warpnet.serve.settings import Settings
from warpnet.tasks import Model
from warpnet.tasks.encode import scores
from warpnet.tasks.encode.request import Request
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.encode.threads import cores
from warpnet.tasks.generate.generator import Generator
from warpnet.tasks.media.audio import Audio
from warpnet.tasks.model import load_again, parts_of
from warpnet.tasks.speech.settings import Options
from warpnet.tasks.speech.transcriber import Transcriber
from warpnet.tasks.text.tokenizer import Text, Tokenizer
from warpnet.tasks.transcription import Transcription

# A shared batch is a few of the library's own, so that a GPU's work overlaps with tokenising and each CPU core has one.
# A request that arrives meanwhile waits for all of them, so there are no more than that takes.
_GPU_BATCH_TOKENS = 65536
_CPU_BATCH_TOKENS_PER_CORE = 1024
_MAX_CPU_CORES = 8
_ASCII_CHARACTERS_PER_TOKEN = 4  # usual for English; other characters are counted as a token each
_SPECIAL_TOKENS = 2
_HOST_THREADS = 2  # their work mostly holds the GIL, so more would only slow the event loop and the engine
_RECORDING_THREADS = 32  # each mostly waits for the engine, which decodes their windows together
_LARGE_BODY_BYTES = 1 << 17

T = TypeVar("T")


class TokenTask(NamedTuple):
    """One of "tag", "answer" and "fill_mask", with its one option. Equal ones share batches."""

    name: str
    option: str | int


class Instance:
    """A loaded model with its batcher and its threads.

    Making one runs the model once, so that no request pays for its start and a device that cannot run it says so.
    """

    def __init__(self, model: Model, settings: Settings, chat_template: TemplateFile | None = None) -> None:
        self.model = model
        self._parts, self._settings = parts_of(model), settings
        self.users = 0
        """The requests that hold it."""
        self.width = self._parts.width
        self.max_tokens = model.context_length if model.can_generate else model.max_length
        encoder = self._parts.encoder
        self.tokenizer = encoder.tokenizer if isinstance(encoder, TextEncoder) else None
        self.opening_ids, self.closing_ids = _enclosing_ids(self.tokenizer) if self.tokenizer else ([], [])
        self._chat_template = chat_template
        if chat_template:
            self.generator().template = GivenTemplate(chat_template, self.require_tokenizer().options.special_tokens)
        template = self._parts.generator.template.all_text if self._parts.generator else ""
        self.takes_reasoning_effort = "reasoning_effort" in template or "enable_thinking" in template
        abilities = {
            "chat": model.can_chat,
            "generate": model.can_generate,
            "transcribe": model.can_transcribe,
            "rerank": not model.takes_images and len(model.labels) == 1,
            "classify": bool(model.labels),
            "tag": "tag" in self._parts.heads,
            "answer": "answer" in self._parts.heads,
            "embed": "vectors" in self._parts.requests,
            "embed_sparse": "fill_mask" in self._parts.heads or self._parts.layout.is_sparse,
            "fill_mask": "fill_mask" in self._parts.heads,
        }
        self.tasks = tuple(task for task, able in abilities.items() if able)
        """What it can do. The first is what it was made for."""
        cpu_tokens = _CPU_BATCH_TOKENS_PER_CORE * min(cores(), _MAX_CPU_CORES)
        self.batcher = Batcher(self._compute, cpu_tokens if is_cpu(model.device) else _GPU_BATCH_TOKENS)
        self._threads = ThreadPoolExecutor(_HOST_THREADS, "warpnet-inputs")
        self._grammar_threads = ThreadPoolExecutor(_HOST_THREADS, "warpnet-grammars")
        self._large_body_thread = ThreadPoolExecutor(1, "warpnet-large-inputs")
        self._recording_threads = ThreadPoolExecutor(_RECORDING_THREADS, "warpnet-recordings")
        self._warm_up()

    def can(self, task: str) -> bool:
        """Whether it can do one of the `tasks`, or "tokenize", which runs no network and so is not listed."""
        return self.model.takes_texts if task == "tokenize" else task in self.tasks

    def require_tokenizer(self) -> Tokenizer:
        """A text model's tokenizer, or an error that names the files that it lacks."""
        assert isinstance(self._parts.encoder, TextEncoder)
        return self._parts.encoder.require_tokenizer()

    async def in_thread(self, work: Callable[[], T], body_bytes: int, *, compiles: bool = False) -> T:
        """Prepare a request's inputs: render a template, tokenise or decode.

        The threads are this model's own, so slow work delays no other model. Large bodies, which can take seconds and
        a hundred times their size in memory, take turns in a thread apart from the small ones. Work that `compiles`
        a grammar also has threads of its own, since even a small schema can take seconds.
        """
        threads = self._grammar_threads if compiles else self._threads
        if body_bytes > _LARGE_BODY_BYTES:
            threads = self._large_body_thread
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def generator(self) -> Generator:
        """The model's generator. Replies go out as text, so a model without a tokenizer is refused."""
        generator = self._parts.generator
        assert generator
        generator.require_tokenizer()
        return generator

    def transcriber(self) -> Transcriber:
        """That of a speech model."""
        assert self._parts.transcriber
        return self._parts.transcriber

    async def transcribe(self, file: IO[bytes], options: Options) -> Transcription:
        """The words of an audio file. If this is cancelled, the work ends with its present windows."""
        transcriber, left = self.transcriber(), threading.Event()

        def go_on(_: int) -> None:
            if left.is_set():
                raise CancelledError

        def work() -> Transcription:
            return transcriber.transcribe([Audio(file, 0)], options, go_on)[0]

        try:
            return await asyncio.get_running_loop().run_in_executor(self._recording_threads, work)
        finally:
            left.set()

    def counters(self) -> Counters:
        """Those of the engine, or zeros."""
        owner = self._parts.generator or self._parts.transcriber
        return owner.counters() if owner else Counters()

    def activation(self, task: str) -> scores.Activation:
        """What `rerank` or `classify` does to logits."""
        layout, labels = self._parts.layout, len(self.model.labels)
        if task == "rerank":
            return scores.rerank_activation(layout, labels)
        return scores.classify_activation(layout.transformer.config, labels)

    def request(self, output: str, prompt_name: str | None = None) -> Request:
        """How the library computes "vectors", "logits" or "rerank", by default or with one of its named prompts."""
        usual = self._parts.requests[output]
        if prompt_name is None:
            return usual
        return usual._replace(prompt=self.model.prompts[prompt_name], prompt_is_default=False)

    def token_request(self, output: str, prompt_name: str | None) -> Request:
        """As `request`, for "tokens" or "sparse". The first may read weights, so call it from a thread."""
        return self._parts.token_requests[output](None, prompt_name, False, None)

    def estimate_tokens(self, inputs: list[Any]) -> list[int]:
        """About how many tokens each input keeps."""
        limit = self.model.max_length
        return [min(_estimate_tokens(item, limit), limit) for item in inputs]

    async def run(self, request: Request, inputs: list[Any]) -> Rows:
        """The results of inputs that are either all token ids or none. Equal requests share batches."""
        return await self.batcher.run((request, isinstance(inputs[0], list)), inputs, self.estimate_tokens(inputs))

    async def run_task(self, task: TokenTask, inputs: list[Any]) -> Rows:
        """The results of texts or pairs, which are never cut."""
        return await self.batcher.run(task, inputs, [_estimate_tokens(item, sys.maxsize) for item in inputs])

    def on(self, device: str) -> "Instance":
        """Another instance, from the folder that this one was read from."""
        return Instance(load_again(self.model, device), self._settings, self._chat_template)

    def close(self) -> None:
        """Give back the threads and the memory. It waits for them, and nothing works afterwards."""
        self.batcher.close()
        self._threads.shutdown()
        self._grammar_threads.shutdown()
        self._large_body_thread.shutdown()
        self._recording_threads.shutdown()
        del self.model, self._parts
        gc.collect()

    def _compute(self, key: tuple[Request, bool] | TokenTask, inputs: list[Any]) -> Rows:
        if isinstance(key, TokenTask):
            found = getattr(self._parts.token_tasks(key.name), key.name)(inputs, key.option, False, None)
            return Rows(found.rows, found.lengths, [False] * len(inputs))
        request, are_ids = key
        model = self.model
        encoder = self._parts.encoder
        result = encoder.run(inputs, request)
        cut = [False] * len(inputs)
        if are_ids or not (isinstance(encoder, TextEncoder) and result.lengths):
            return Rows(result.rows, [len(item) if are_ids else model.max_length for item in inputs], cut)
        full = [index for index, length in enumerate(result.lengths) if length == model.max_length]
        for index in _which_were_cut(encoder, request, {index: inputs[index] for index in full}, result.cut):
            cut[index] = True
        return Rows(result.rows, result.lengths, cut)

    def _warm_up(self) -> None:
        model = self.model
        if owner := self._parts.generator or self._parts.transcriber:
            engine = owner.engine()
            engine.release_when_idle(self._settings.release_after or None)
            if self._settings.warm_up:
                engine.warm_up()
            if model.can_transcribe:
                model.transcribe(np.sin(np.arange(1000.0)), max_new_tokens=2, progress=False)
            else:
                model.generate([0], max_new_tokens=2, ignore_eos=True)
            return
        sparse = [self.token_request("sparse", None)] if self._parts.layout.is_sparse else []
        for request in (*self._parts.requests.values(), *sparse):
            with suppress(InputError):  # an image model may refuse to resize
                self._compute((request, True), [np.zeros((8, 8, 3), np.uint8) if model.takes_images else [0]])


def _enclosing_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that a tokenizer puts before a text, and those that it puts after."""
    special = tokenizer.ids("", special_tokens=True)
    with_text = tokenizer.ids("a", special_tokens=True)
    before = next((place for place, token in enumerate(special) if token != with_text[place]), len(special))
    return special[:before], special[before:]


def _estimate_tokens(item: object, limit: int) -> int:
    """About how many tokens an input has, without tokenising it. It only sizes batches."""
    if isinstance(item, str):
        start = item[: limit * _ASCII_CHARACTERS_PER_TOKEN]
        plain = len(start.encode("ascii", "ignore"))
        return _SPECIAL_TOKENS + plain // _ASCII_CHARACTERS_PER_TOKEN + len(start) - plain
    if isinstance(item, tuple):
        return sum(_estimate_tokens(text, limit) for text in item)
    return len(item) if isinstance(item, list) else limit  # an image always has that many


def _which_were_cut(encoder: TextEncoder, request: Request, full: dict[int, Text], count: int) -> list[int]:
    """The indices of the `count` inputs that were cut, among the `full` ones, of which the others fit exactly."""
    if count in (0, len(full)):
        return list(full)[:count]
    cut = [index for index, text in full.items() if _is_too_long(encoder, request.prompt, text)]
    if len(cut) == count:
        return cut
    return [index for index, text in full.items() if encoder.run([text], request).cut]  # a template added tokens


def _is_too_long(encoder: TextEncoder, prompt: str, text: Text) -> bool:
    prompted = prompt + text if isinstance(text, str) else (prompt + text[0], text[1])
    return bool(encoder.require_tokenizer().encode([prompted], encoder.max_length).cut)
