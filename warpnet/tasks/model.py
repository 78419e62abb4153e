"""`load` and the `Model` that it returns."""

from __future__ import annotations

import os
import re
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from warpnet import models
from warpnet.backends import get_backend, get_model_backend
from warpnet.backends.numpy.memory import trim_heap
from warpnet.checkpoint import Checkpoint
from warpnet.checkpoint.saved import read_companions, save_folder
from warpnet.core import dtypes
from warpnet.core.backend import Backend, Ranks
from warpnet.core.dtypes import Array
from warpnet.core.ops import Softmax
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError, UnsupportedError
from warpnet.formats import FORMATS
from warpnet.models.registry import check_supported
from warpnet.tasks.arguments import count, flag
from warpnet.tasks.encode import scores
from warpnet.tasks.encode.methods import TokenLevel
from warpnet.tasks.encode.pooling import Pooler, load_pooler, yes_or_no
from warpnet.tasks.encode.request import Request, Result, collection
from warpnet.tasks.encode.texts import TextEncoder
from warpnet.tasks.faults import TruncationWarning, blame
from warpnet.tasks.generate.methods import Generating
from warpnet.tasks.layout import Layout, Prompts
from warpnet.tasks.loading import adapted, default_dtype, load_network
from warpnet.tasks.recipe import Recipe, open_adapter, pinned, read_max_memory, read_speculate
from warpnet.tasks.speech.methods import Transcribing
from warpnet.tasks.text.loading import PendingTokenizer

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from warpnet.models.token_heads import TokenHeads
    from warpnet.tasks.encode.images import ImageEncoder
    from warpnet.tasks.encode.token_tasks import TokenTasks
    from warpnet.tasks.generate.generator import Generator
    from warpnet.tasks.speech.transcriber import Transcriber

# sentence-transformers lets users leave out these owners.
_OWNERS = {
    "sentence-transformers": r"(all|paraphrase|multi-qa|msmarco|distiluse)-[\w.-]+|LaBSE",
    "cross-encoder": r"ms-marco-[\w.-]+",
}

_MANY_LABELS = 100  # from here on, the host would take longer over a softmax than a GPU's extra launch


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | Sequence[str] = "auto",
    dtype: object = None,
    quantize: str | None = None,
    revision: str | None = None,
    *,
    speculate: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    max_memory: int | str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_revision: str | None = None,
    cache_dtype: str | None = None,
) -> Model:
    """The model in a folder or a GGUF file, or of that name on the Hugging Face hub; "owner/model:Q8_0" names a GGUF.

    `device` is "auto", "cpu", "cuda" or "cuda:N". Without a `dtype`, the CPU computes in float32, and a GPU in
    bfloat16 if the checkpoint is stored so and otherwise in float16. `revision` is a hub branch, tag or commit.
    A list of devices, such as ["cuda:0", "cuda:1"], splits a decoder's weights and cache among them.
    `quantize` stores a decoder's matrices as "int8", "int4" or "fp8", and an encoder's as "int8" on the CPU or
    "fp8" on a GPU.
    A folder from `Model.save` needs no such argument.

    `speculate` is "ngram" or a small draft model, either of which guesses tokens for the model to check several at a
    time; `draft_tokens` fixes how many. `max_memory`, in bytes or such as "6GB", bounds weights, cache and scratch.
    `adapter` is a LoRA adapter's hub name or folder, which is merged into the weights before any quantising.
    A `cache_dtype` of "fp8" keeps a decoder's keys and values in 8 bits.
    """
    if quantize is not None and not (isinstance(quantize, str) and quantize in FORMATS):
        raise UnsupportedError(
            f"quantize={quantize!r:.60} is not supported; use {', '.join(map(repr, FORMATS))} or None"
        )
    if cache_dtype is not None and not (isinstance(cache_dtype, str) and cache_dtype == "fp8"):
        raise UnsupportedError(f"cache_dtype={cache_dtype!r:.60} is not supported; use 'fp8' or None")
    asked = None if dtype is None else dtypes.resolve(dtype, dtypes.FLOATS)
    options = *read_speculate(speculate, draft_tokens), read_max_memory(max_memory)
    backend = get_model_backend(device)
    device = device if isinstance(device, str) else backend.name
    name_or_folder = _with_owner(name_or_folder)
    lora = open_adapter(adapter, adapter_revision)
    checkpoint = Checkpoint.open(name_or_folder, revision, vet=partial(check_supported, quantize=quantize))
    name, commit = pinned(name_or_folder, checkpoint)
    recipe = Recipe(name, device, asked, quantize, commit, *options, cache_dtype=cache_dtype)
    if adapter and lora:
        name, commit = pinned(adapter, lora)
        recipe = recipe._replace(adapter=name, adapter_revision=commit)
    return Model(recipe, adapted(checkpoint, lora), backend)


class Model(Generating, TokenLevel, Transcribing):
    """A loaded checkpoint; make one with `warpnet.load`.

    Any number of threads may call one model. It pickles as the arguments that load it, not as its weights.
    An error about one input has its `index`, and a text that is too long is cut with a `TruncationWarning`.
    """

    _always_reranks = False  # a reranker whose logits mean nothing without its chat template

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint, backend: Backend) -> None:
        self._checkpoint, layout = checkpoint, Layout.read(checkpoint)
        self._recipe, self._layout, self._device = recipe, layout, backend.name
        self._dtype = recipe.dtype or default_dtype(layout.transformer, backend)
        self._prompts = Prompts(layout.saved)
        most_bytes, self._is_split = recipe.max_memory, isinstance(backend, Ranks)
        if most_bytes is not None and isinstance(backend, Ranks):
            most_bytes //= backend.sharing
        with PendingTokenizer(layout) as pending:
            network, self._quantize, self._stored = load_network(
                layout.transformer, backend, self._dtype, recipe.quantize, partial(_passages, pending), most_bytes
            )
        spare_bytes = None if most_bytes is None else most_bytes - network.weight_bytes
        # Read now, since the folder may have changed or gone by the time of a save.
        can_save = self._stored and not checkpoint.is_gguf
        self._companions = read_companions(checkpoint, layout.transformer) if can_save else None
        self._pooler = pooler = load_pooler(layout, backend, network)
        self._dimension = min(layout.saved.integer("truncate_dim", pooler.width), pooler.width)
        outputs = _outputs(pooler) | self._token_outputs(network, backend)
        self._labels: tuple[str, ...] = ()
        if pooler.gives_scores:
            outputs["logits"], self._labels = pooler, tuple(f"LABEL_{index}" for index in range(pooler.width))
        elif network.head is not None:
            outputs["logits"], self._labels = network.head, scores.distinct(network.head.labels)
        if self._labels:
            logits = outputs["logits"]
            outputs["probabilities"] = lambda *hidden: Softmax(logits(*hidden)).run()
        self._encoder: ImageEncoder | TextEncoder
        self._takes_images = not isinstance(network, models.TextNetwork)
        if not isinstance(network, models.TextNetwork):
            from warpnet.tasks.encode import images  # which a text model should not wait for

            assert isinstance(network, models.ImageNetwork)
            self._encoder = images.ImageEncoder(layout, network, outputs, backend, self._dtype, spare_bytes)
            if tower := network.text:
                from warpnet.tasks.encode.both import TextAndImageEncoder

                of_texts = _outputs(load_pooler(layout, backend, tower))
                self._encoder = TextAndImageEncoder(
                    layout, pending, tower, of_texts, backend, self._dtype, spare_bytes, self._encoder
                )
        else:
            self._encoder = TextEncoder(layout, pending, network, outputs, backend, self._dtype, spare_bytes)
            if not self._labels and (verdicts := self._encoder.verdict_tokens()):
                outputs["logits"], self._labels = yes_or_no(network, backend, *verdicts), ("LABEL_0",)
                self._always_reranks = True
        if network.hears:
            from warpnet.models.speech import SpeechNetwork
            from warpnet.tasks.speech.transcriber import Transcriber

            assert isinstance(network, SpeechNetwork)
            words = self._text_encoder().require_tokenizer()
            self._transcriber = Transcriber(layout.transformer, network, words, backend, spare_bytes)
        elif network.lm_head:
            from warpnet.tasks.generate.generator import Generator  # which an encoder should not wait for

            assert isinstance(network, models.DecoderNetwork) and isinstance(self._encoder, TextEncoder)
            tokenizer = self._encoder.tokenizer
            self._generator = Generator(layout.transformer, network, tokenizer, backend, recipe, spare_bytes)
            if backend.traits.shares_host_memory:
                trim_heap()  # of what repacking and the tokenizer needed
        if recipe.speculate and not self._generator:
            raise UnsupportedError(f"{recipe.name_or_folder} cannot generate, so it cannot speculate; leave that out")
        if recipe.cache_dtype and not self._generator:
            raise UnsupportedError(f"{recipe.name_or_folder} cannot generate, so it takes no cache_dtype; leave it out")
        self._plain_embedding = self._embedding_request(pooler.normalizes, None, None, None, None)

    @property
    def name(self) -> str:
        """The hub name, or the folder's absolute path."""
        return self._recipe.name_or_folder

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`; or several, as in `"cuda:0,cuda:1"`, if the model is split among them."""
        return self._device

    @property
    def dtype(self) -> str:
        """The dtype of the transformer's weights."""
        return self._dtype

    @property
    def quantize(self) -> str | None:
        """The format's name, or the checkpoint's own types such as `"Q4_K+Q6_K"`, if the weights are quantised."""
        return self._quantize

    @property
    def dimension(self) -> int:
        """The length of the vectors that `embed` gives by default."""
        return self._dimension

    @property
    def max_length(self) -> int:
        """The most tokens that a text keeps by default, special ones included; or the tokens of an image."""
        return self._encoder.max_length

    @property
    def context_length(self) -> int:
        """The most tokens in one sequence: a prompt with its reply, or an input with the largest `max_length`."""
        return self._encoder.positions if isinstance(self._encoder, TextEncoder) else self._encoder.max_length

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes, in the order of `logits`; empty without a classification head."""
        return self._labels

    @property
    def prompts(self) -> dict[str, str]:
        """The prompts that `prompt_name` chooses among."""
        return dict(self._prompts.by_name)

    @property
    def takes_images(self) -> bool:
        """Whether inputs may be images."""
        return self._takes_images

    @property
    def takes_texts(self) -> bool:
        """Whether inputs may be texts. CLIP and SigLIP take both."""
        return isinstance(self._encoder, TextEncoder)

    def forward(self, token_ids: Any) -> Tensor:
        """The last hidden states `[length, hidden]` of one sequence of token ids, or of one text.

        A model that can generate gives float32 logits `[length, vocab]` instead.
        An image model takes normalised float pixels `[channels, height, width]` or an image, or a batch of either.
        """
        hidden, cut = self._encoder.forward(token_ids)
        if cut:
            warnings.warn(TruncationWarning(cut, self.max_length), stacklevel=2)
        return hidden

    def embed(
        self,
        inputs: Any,
        *,
        normalize: bool | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        progress: bool | None = None,
        max_length: int | None = None,
        strings: str = "auto",
    ) -> Array:
        """Float32 vectors: `[d]` for one text, sequence of token ids or image, and `[n, d]` for a collection.

        `None` means what the checkpoint says. `dimensions` keeps the first components, after the checkpoint's own
        normalisation and before that of `normalize=True`. `progress=None` shows a bar for a long job on a terminal.
        To CLIP and SigLIP a string is a text unless it names an image's file; `strings` may say "texts" or "paths".
        """
        if self._pooler.gives_scores:
            raise UnsupportedError(f"{self.name} is a cross-encoder whose modules end in scores; use rerank")
        if self._layout.is_sparse:
            raise UnsupportedError(f"{self.name} is a sparse encoder; use embed_sparse")
        width = self._dimension if dimensions is None else count("dimensions", dimensions, self._pooler.width)
        if normalize is None and prompt is None and prompt_name is None and progress is None and max_length is None:
            request = self._plain_embedding
        else:
            unit = self._pooler.normalizes if normalize is None else flag("normalize", normalize)
            request = self._embedding_request(unit, prompt, prompt_name, progress, max_length)
        if strings != "auto":
            if not {"texts": self.takes_texts, "paths": self.takes_images}.get(str(strings)):
                raise InputError(
                    f"strings must be 'auto', or the 'texts' or 'paths' that the model takes; got {strings!r:.60}"
                )
            request = request._replace(strings=strings)
        rows, single, *_ = self._run(inputs, request)
        if width < request.width:
            rows = rows[:, :width].copy()
            if normalize:
                rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        vectors: Array = rows[0] if single else rows
        return vectors

    def rerank(
        self,
        query: str,
        documents: Any,
        *,
        raw: bool = False,
        progress: bool | None = None,
        max_length: int | None = None,
    ) -> Array:
        """Float32 scores `[n]` of how well each document answers `query`, or `[n, labels]` from a head of several.

        Scores pass through the checkpoint's own activation, unless `raw` asks for logits.
        """
        if self.takes_images:
            raise UnsupportedError(f"{self.name} takes images, so it cannot rerank; load a cross-encoder")
        request = self._logits_request("rerank", progress, max_length)
        activation = None if flag("raw", raw) else scores.rerank_activation(self._layout, request.width)
        logits = self._run(_pairs(query, documents), request).rows
        result = logits if activation is None else activation(logits)
        return result[:, 0] if request.width == 1 else result

    def classify(
        self, inputs: Any, *, top_k: int | None = None, progress: bool | None = None, max_length: int | None = None
    ) -> Any:
        """A dict of label to probability, best first, for one input; a list of them for a collection.

        An input is a text, a pair of texts, token ids or an image. One pair alone is a tuple, not a list.
        """
        request = self._logits_request("classify", progress, max_length)
        top_k = None if top_k is None else count("top_k", top_k)
        activation = scores.classify_activation(self._layout.transformer.config, request.width)
        # Only beside an array of pixels is the host's softmax noticeable, and an array can be run a second time.
        ready = self.takes_images and isinstance(inputs, np.ndarray)
        if on_device := ready and activation is scores.softmax and request.width >= _MANY_LABELS:
            rows, single, *_ = self._run(inputs, request._replace(output="probabilities"))
        if on_device and scores.can_rank(rows, top_k):
            activation = scores.identity
        else:
            rows, single, *_ = self._run(inputs, request)
        results = scores.ranked(rows, activation, self._labels, top_k)
        return results[0] if single else results

    def logits(self, inputs: Any, *, progress: bool | None = None, max_length: int | None = None) -> Array:
        """The float32 logits behind `classify`, in the order of `labels`: `[labels]` or `[n, labels]`."""
        rows, single, *_ = self._run(inputs, self._logits_request("give logits", progress, max_length))
        logits: Array = rows[0] if single else rows
        return logits

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a quantised model, which `load` then opens on any device without calibrating.

        `folder` must be new, empty or an earlier save of this model. A failed save leaves it as it was.
        """
        if self._is_split:
            raise UnsupportedError(f"{self!r} is split among devices; load it on one to save it")
        if self._recipe.quantize and not self._stored:
            raise UnsupportedError(f"{self!r} is an encoder, which is quantised as it loads; keep its checkpoint")
        if self._quantize and not self._companions:
            raise UnsupportedError(f"{self!r} is from a GGUF or another program's quantised checkpoint; keep that")
        if not (self._companions and self._quantize):
            raise UnsupportedError(f"{self!r} is not quantised, so its checkpoint is its save; load it with quantize")
        save_folder(folder, self._companions, self._quantize, self._stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(load, **self._recipe._asdict()), ()

    def __repr__(self) -> str:
        form = f", quantize={self.quantize!r}" if self.quantize else ""
        form += f", adapter={self._recipe.adapter!r}" if self._recipe.adapter else ""
        return f"Model({self.name!r}, device={self.device!r}, dtype={self.dtype!r}{form})"

    def _run(self, inputs: Any, request: Request) -> Result:
        if request.progress is not None:
            flag("progress", request.progress)
        result = self._encoder.run(inputs, request)
        if result.cut:
            warnings.warn(TruncationWarning(result.cut, request.max_length or self.max_length), stacklevel=3)
        return result

    def _embedding_request(
        self, unit: bool, prompt: str | None, prompt_name: str | None, progress: bool | None, max_length: int | None
    ) -> Request:
        default = prompt is None and prompt_name is None
        text = self._prompts.choose(prompt, prompt_name)
        output, pooler = "unit vectors" if unit else "vectors", self._pooler
        return Request(output, pooler.width, progress, self._limit(max_length), text, default, pooler.include_prompt)

    def _logits_request(self, verb: str, progress: bool | None, max_length: int | None) -> Request:
        if not self._labels:
            self._refuse_for_other_head(verb)
            raise UnsupportedError(
                f"{self.name} has no classification head, so it cannot {verb}; "
                "use embed, or load a classifier or a cross-encoder"
            )
        pool_prompt = self._pooler.include_prompt or not self._pooler.gives_scores
        prompt, limit = self._prompts.default, self._limit(max_length)
        request = Request("logits", len(self._labels), progress, limit, prompt, pool_prompt=pool_prompt, pairs=True)
        return request._replace(reranks=verb == "rerank" or self._always_reranks)

    def _limit(self, max_length: int | None) -> int | None:
        if max_length is None:
            return None
        if not self.takes_texts:
            raise InputError("max_length applies to texts, and this model takes images")
        return count("max_length", max_length, self._encoder.positions)


class Parts(NamedTuple):
    """What a server needs of a model, to batch requests itself. It is not public."""

    encoder: TextEncoder | ImageEncoder
    requests: dict[str, Request]
    """The default ones for "vectors", "logits" and "rerank", where the model gives them."""
    width: int
    """Of a vector before any cut."""
    layout: Layout
    generator: Generator | None
    heads: TokenHeads
    token_tasks: Callable[[str], TokenTasks]
    token_requests: Mapping[str, Callable[..., Request]]
    """What makes the requests for "tokens" and "sparse"."""
    transcriber: Transcriber | None


def parts_of(model: Model) -> Parts:
    """The model's own, not copies."""
    dense = not (model._pooler.gives_scores or model._layout.is_sparse or model.can_transcribe)
    requests = {"vectors": model._plain_embedding._replace(progress=False, strings="texts")} if dense else {}
    if model.labels:
        requests["logits"] = model._logits_request("classify", False, None)
        if not model.takes_images:
            requests["rerank"] = model._logits_request("rerank", False, None)
    for_tokens = model._heads, model._tasks_for, {"tokens": model._tokens_request, "sparse": model._sparse_request}
    return Parts(
        model._encoder, requests, model._pooler.width, model._layout, model._generator, *for_tokens, model._transcriber
    )


def load_again(model: Model, device: str) -> Model:
    """Another model, from the folder that this one was read from."""
    return Model(model._recipe._replace(device=device), model._checkpoint, get_backend(device))


def _outputs(pooler: Pooler) -> dict[str, Any]:
    return {"hidden": lambda hidden, _: hidden, "vectors": pooler, "unit vectors": partial(pooler, normalize=True)}


def _with_owner(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    if isinstance(name, str) and "/" not in name and not os.path.exists(name):
        return next((f"{owner}/{name}" for owner, names in _OWNERS.items() if re.fullmatch(names, name)), name)
    return name


def _passages(pending: PendingTokenizer) -> list[list[int]]:
    from warpnet.quantize.passages import PASSAGES

    tokenizer = pending.result()
    return [tokenizer.ids(text, special_tokens=True) for text in PASSAGES] if tokenizer else []


def _pairs(query: object, documents: Any) -> list[tuple[str, str]]:
    if not isinstance(query, str):
        raise InputTypeError(f"query must be a str, got {type(query).__name__}")
    texts = [documents] if isinstance(documents, str) else collection(documents, "a list of texts")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise blame(InputTypeError, index, f"is {text!r:.60}, not a text; convert it or leave it out")
    return [(query, text) for text in texts]
