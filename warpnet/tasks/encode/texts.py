"""Runs a text network on texts, pairs of texts or token ids."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from warpnet.checkpoint import Config
from warpnet.checkpoint.keys import warn
from warpnet.checkpoint.manifest import TEMPLATE_FILES
from warpnet.core.backend import Backend, Ranks
from warpnet.core.batch import Capacity, pack, unpack
from warpnet.core.dtypes import Array
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError
from warpnet.tasks.encode import batching, threads
from warpnet.tasks.encode.pipeline import Job, Pipeline
from warpnet.tasks.encode.request import Outputs, Request, Result, collection
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import Layout
from warpnet.tasks.text.loading import PendingTokenizer
from warpnet.tasks.text.long_texts import LongTexts
from warpnet.tasks.text.token_ids import BoundaryIds, find_out_of_range, in_range, read_ids, refuse_padding
from warpnet.tasks.text.tokenizer import Encoded, Encoding, Text, Tokenizer, join
from warpnet.tasks.text.vocabulary import no_tokenizer

if TYPE_CHECKING:
    from warpnet.models import TextNetwork
    from warpnet.tasks.encode.messages import MessageEncoder

_CHUNK_CHARACTERS = 400_000  # tokenised and sorted together: about five of a GPU's batches
_INPUT_CHARACTERS = 16  # what an input costs beyond its text, which bounds a chunk of empty texts
_QUERY_CHARACTERS = 2000  # the most that a repeated query counts for, since it is tokenised once
_TOKENISING_THREADS = 2  # each call fans out over the cores; a second covers the first one's serial start and end
_EXPECTED = "a text, or a list of texts or of token-id sequences"
_INTEGERS = (int, np.integer)
_VOCABULARY = "vocabulary"  # the output that is a decoder's logits after every token
_PLAIN_TEXTS = (
    "{folder} has a chat template but no modules.json, so texts are embedded as they are, where sentence-transformers "
    "would put them in the template; for its vectors, save the model with sentence-transformers and load that folder"
)


def _forward(network: TextNetwork, outputs: Outputs, settings: tuple[Capacity, str], packed: Tensor) -> Tensor:
    capacity, output = settings
    batch = unpack(capacity, packed)
    if output == _VOCABULARY:
        return network.logits(batch)
    return outputs[output](network.encode(batch), batch.sequences)


class TextEncoder:
    """A text network with its tokenizer."""

    def __init__(
        self,
        layout: Layout,
        tokenizer: PendingTokenizer,
        network: TextNetwork,
        outputs: Outputs,
        backend: Backend,
        dtype: str,
        most_bytes: int | None,
    ) -> None:
        self._checkpoint = layout.transformer
        self.tokenizer, settings = tokenizer.result(), tokenizer.settings
        self.max_length = layout.max_length(settings, network.max_tokens)
        self.positions = network.max_tokens
        # Reranking goes through any chat template, and other tasks only if sentence-transformers saved the folder so.
        self._rerank_messages = _message_encoder(layout, settings, self.tokenizer) if self.tokenizer else None
        self._messages = self._rerank_messages if layout.lists_modules else None
        marked = self.tokenizer if network.needs_special_tokens else None
        self._boundary = marked and _boundary_ids(marked, self._checkpoint.config)
        self._network, self.vocab_size = network, network.vocab_size
        self._backend = backend.first if isinstance(backend, Ranks) else backend
        self._pipeline = Pipeline(backend, partial(_forward, network, outputs), dtype, network, most_bytes)
        self._budget = self._pipeline.budget
        self._forward_output = _VOCABULARY if network.lm_head else "hidden"

    def run(self, inputs: Any, request: Request) -> Result:
        """The requested output of one input or of a collection."""
        if isinstance(inputs, str):
            return self._run_texts([inputs], request, single=True)
        if request.pairs and _is_pair(inputs) and not isinstance(inputs, list):
            return self._run_texts([_as_text(0, inputs, request)], request, single=True)
        items = inputs if type(inputs) is list or _is_integers(inputs) else collection(inputs, _EXPECTED)
        if not len(items):
            return Result(np.empty((0, request.width), np.float32), single=False)
        first = items[0]
        if isinstance(items, list) and (isinstance(first, str) or _is_pair(first)):
            if set(map(type, items)) != {str}:
                items = [_as_text(index, item, request) for index, item in enumerate(items)]
            return self._run_texts(items, request, single=False)
        if request.prompt and not request.prompt_is_default:
            raise InputError("a prompt applies to texts; put its tokens among the token ids instead")
        single = isinstance(first, _INTEGERS)
        return Result(self._run_ids([items] if single else items, request), single)

    def run_rows(self, rows: list[Encoding], request: Request) -> Array:
        """The requested output of inputs that are tokenised already, and short enough."""
        chunks = (Encoded(chunk, list(map(len, chunk)), 0) for chunk in [rows] if chunk)
        jobs = self._jobs(chunks, lambda _: None, self._takes_types(request), request, 0)
        return self._gather(jobs, len(rows), request)

    def forward(self, inputs: Any) -> tuple[Tensor, int]:
        """One sequence's hidden states or a decoder's logits, and whether it was cut."""
        cut = 0
        if isinstance(inputs, str):
            rows, _, cut = self.require_tokenizer(self.max_length).encode([inputs], self.max_length)
            inputs = rows[0].ids
        items = collection(inputs, "one sequence of token ids")
        if len(items) and not np.isscalar(items[0]):
            raise InputError("forward takes one sequence of token ids, not a batch; embed and classify take many")
        ids, lengths = read_ids([items], self.vocab_size, self.positions)
        hidden = self._pipeline.run(*self._pack(ids, lengths, None, self._forward_output, 0), 1, rows_each=len(ids))
        return self._backend.upload(hidden), cut

    def verdict_tokens(self) -> tuple[int, int] | None:
        """The ids of "yes" and "no", if this is a language model that its chat template alone makes a reranker."""
        messages, tokenizer = self._rerank_messages, self.tokenizer
        if self._messages or not (messages and tokenizer and self._network.lm_head and messages.names_pair_roles):
            return None
        yes, no = tokenizer.token_id("yes"), tokenizer.token_id("no")
        return None if yes is None or no is None else (yes, no)

    def embedded_length(self, text: str, prompt: str, bound: int) -> int:
        """The tokens of a text with all that `embed` puts around it, or `bound` if that is less."""
        if self._messages:
            return self.require_tokenizer().count(self._messages.render(text, prompt), bound, special_tokens=False)
        return self.require_tokenizer().count(prompt + text, bound, special_tokens=True)

    def require_tokenizer(self, max_length: int | None = None) -> Tokenizer:
        """The tokenizer, if there is one and `max_length` leaves room for text."""
        if self.tokenizer is None:
            raise no_tokenizer(self._checkpoint)
        if max_length is not None and max_length <= (specials := self.tokenizer.most_special_tokens):
            raise InputError(f"max_length {max_length} leaves no room beside {specials} special tokens; raise it")
        return self.tokenizer

    def _run_ids(self, sequences: Sequence[Any] | Array, request: Request) -> Array:
        ids, lengths = read_ids(sequences, self.vocab_size, request.max_length or self.positions)
        if self._boundary:
            refuse_padding(ids, lengths, self._boundary)
        if self._is_one_batch(lengths, request):
            return self._pipeline.run(*self._pack(ids, lengths, None, request.output, 0), len(lengths))
        rows = np.split(ids, np.cumsum(lengths[:-1], dtype=np.intp))
        jobs = (
            self._job(group, np.concatenate(group.rows), None, request, 0)
            for group in batching.groups([(rows, lengths)], self._pipeline.budget_with(request.logits_per_token))
        )
        return self._gather(jobs, len(rows), request)

    def _gather(self, jobs: Generator[Job, None, None], count: int, request: Request) -> Array:
        if request.finish is None:
            return self._pipeline.gather(jobs, count, request.width, request.progress)
        return self._pipeline.gather_each(jobs, count, request.finish, request.progress)

    def _job(self, group: batching.Group[Any], ids: Array, types: Array | None, request: Request, skip: int) -> Job:
        settings, packed = self._pack(ids, group.lengths, types, request.output, skip)
        return Job(group.indices, settings, packed, group.lengths if request.per_token else ())

    def _takes_types(self, request: Request) -> bool:
        tokenizer = self.require_tokenizer()
        with_types = self._network.type_vocab_size > 1 and tokenizer.options.gives_token_types
        return with_types and (request.pairs or tokenizer.marks_single_texts)

    def _run_texts(self, texts: list[Text], request: Request, *, single: bool) -> Result:
        prompt, limit = request.prompt, request.max_length or self.max_length
        tokenizer = self.require_tokenizer(limit)
        with_types = self._takes_types(request)
        messages = self._rerank_messages if request.reranks else self._messages
        if self._rerank_messages and not messages and not request.pairs:
            warn(_PLAIN_TEXTS.format(folder=self._checkpoint.folder))
        skip = 0 if request.pool_prompt or messages or not prompt else tokenizer.prompt_length(prompt, limit)
        encode = partial(_encode_span, tokenizer, messages, texts, prompt, limit, tokenizer.long_texts(limit))
        spans = [(0, 1)] if len(texts) == 1 else _chunk_spans(texts, len(prompt))
        if len(spans) > 1:
            chunks = threads.ahead(encode, spans, _TOKENISING_THREADS, depth=_TOKENISING_THREADS + 1)
        else:
            encoded = encode(spans[0])
            if self._is_one_batch(encoded.lengths, request):
                ids, types = self._join(encoded.rows, encoded.lengths, with_types, range(len(texts)))
                rows = self._pipeline.run(*self._pack(ids, encoded.lengths, types, request.output, skip), len(texts))
                return Result(rows, single, encoded.cut, encoded.lengths)
            chunks = (chunk for chunk in [encoded])
        tallies: list[tuple[int, list[int]]] = []
        jobs = self._jobs(chunks, tallies.append, with_types, request, skip)
        rows = self._gather(jobs, len(texts), request)
        return Result(rows, single, sum(cut for cut, _ in tallies), [n for _, lengths in tallies for n in lengths])

    def _jobs(
        self,
        chunks: Generator[Encoded, None, None],
        tally: Callable[[tuple[int, list[int]]], None],
        with_types: bool,
        request: Request,
        skip: int,
    ) -> Generator[Job, None, None]:
        """Ids leave the library batch by batch, in this thread, so that the work hides behind the GPU's.

        A thread of their own would hold the GIL for milliseconds each time that this one wanted it for a launch.
        """

        def counted() -> Iterator[tuple[list[Encoding], list[int]]]:
            for chunk in chunks:
                tally((chunk.cut, chunk.lengths))
                yield chunk.rows, chunk.lengths

        with closing(chunks):
            for group in batching.groups(counted(), self._pipeline.budget_with(request.logits_per_token)):
                ids, types = self._join(group.rows, group.lengths, with_types, group.indices)
                yield self._job(group, ids, types, request, skip)

    def _join(
        self, rows: list[Encoding], lengths: list[int], with_types: bool, indices: range | Array
    ) -> tuple[Array, Array | None]:
        ids, types = join(rows, with_types)
        if not in_range(ids, self.vocab_size):
            row, reason = find_out_of_range(ids, lengths, self.vocab_size)
            raise blame(InputError, int(indices[row]), f"{reason}; the tokenizer has tokens that the weights lack")
        if types is not None and not in_range(types, self._network.type_vocab_size):
            row, _ = find_out_of_range(types, lengths, self._network.type_vocab_size)
            raise blame(InputError, int(indices[row]), "has a token type that the weights lack; repair tokenizer.json")
        return ids, types

    def _is_one_batch(self, lengths: list[int], request: Request) -> bool:
        """Whether inputs can go as they are, without sorting or a pipeline."""
        return (
            not request.progress
            and request.finish is None
            and (
                len(lengths) == 1
                or (
                    sum(lengths) <= self._budget and len(lengths) <= batching.most_sequences(max(lengths), self._budget)
                )
            )
        )

    def _pack(
        self, ids: Array, lengths: list[int], types: Array | None, output: str, skip: int
    ) -> tuple[tuple[Capacity, str], Array]:
        network = self._network
        if output == "logits" and network.padding_id is not None:
            ids, lengths = _without_final_padding(ids, lengths, network)
        positions, padded = network.positions(ids, lengths), self._backend.traits.pads_to_buckets
        capacity, packed = pack(ids, lengths, padded=padded, positions=positions, types=types, pool_skip=skip)
        return (capacity, output), packed


def _message_encoder(layout: Layout, settings: Config, tokenizer: Tokenizer) -> MessageEncoder | None:
    """sentence-transformers uses a chat template if it saved the folder with one, or else if the folder has any."""
    if layout.lists_modules:
        wanted = "message" in layout.settings.section("modality_config").values
    else:
        wanted = "chat_template" in settings or any(map(layout.transformer.has, TEMPLATE_FILES))
    if not wanted:
        return None
    from warpnet.tasks.encode.messages import MessageEncoder

    return MessageEncoder(layout, tokenizer)


def _boundary_ids(tokenizer: Tokenizer, config: Config) -> BoundaryIds | None:
    """None unless special tokens enclose every text, since padding cannot be told from text otherwise."""
    named, enclosing = tokenizer.options.special_tokens.get("pad_token"), tokenizer.ids("", special_tokens=True)
    padding = config.values.get("pad_token_id") if named is None else tokenizer.token_id(named)
    if len(enclosing) != 2 or not isinstance(padding, int) or padding in enclosing:
        return None
    return BoundaryIds(enclosing[0], enclosing[1], padding)


def _without_final_padding(ids: Array, lengths: list[int], network: TextNetwork) -> tuple[Array, list[int]]:
    """A decoder classifies at the last token that is not padding, which those after it cannot change."""
    ends = np.cumsum(lengths)
    if not (ids[ends - 1] == network.padding_id).any():
        return ids, lengths
    if not network.causal:
        raise InputError(f"an input ends in the padding token {network.padding_id}, which this model would attend to")
    rows = np.split(ids, ends[:-1])
    rows = [row[: np.flatnonzero(row != network.padding_id).max(initial=0) + 1] for row in rows]
    return np.concatenate(rows), list(map(len, rows))


def _is_integers(inputs: Any) -> bool:
    return type(inputs) is np.ndarray and inputs.ndim > 0 and inputs.dtype.kind in "iu"


def _is_pair(item: Any) -> bool:
    if isinstance(item, dict):
        return item.keys() == {"text", "text_pair"}
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _as_text(index: int, item: Any, request: Request) -> Text:
    if isinstance(item, str):
        return item
    if request.pairs and _is_pair(item):
        first, second = (item["text"], item["text_pair"]) if isinstance(item, dict) else item
        if isinstance(first, str) and isinstance(second, str):
            return first, second
    expected = "a text or a pair of texts" if request.pairs else "a text"
    raise blame(InputTypeError, index, f"is {item!r:.60}, not {expected}; convert it or leave it out")


def _chunk_spans(texts: list[Text], prompt_size: int) -> list[tuple[int, int]]:
    query = texts[0][0] if isinstance(texts[0], tuple) else ""
    query_size = min(len(query), _QUERY_CHARACTERS)
    sizes = [
        len(text) if isinstance(text, str) else len(text[1]) + (query_size if text[0] is query else len(text[0]))
        for text in texts
    ]
    return batching.chunk_spans(np.array(sizes) + (prompt_size + _INPUT_CHARACTERS), _CHUNK_CHARACTERS)


def _encode_span(
    tokenizer: Tokenizer,
    messages: MessageEncoder | None,
    texts: list[Text],
    prompt: str,
    limit: int,
    long_texts: LongTexts,
    span: tuple[int, int],
) -> Encoded:
    chunk = texts[span[0] : span[1]]
    if messages:
        return messages.encode(chunk, prompt, limit, span[0], long_texts)
    if prompt:
        queries = {query: prompt + query for query in {text[0] for text in chunk if not isinstance(text, str)}}
        chunk = [prompt + text if isinstance(text, str) else (queries[text[0]], text[1]) for text in chunk]
    return tokenizer.encode(chunk, limit, span[0], long_texts)
