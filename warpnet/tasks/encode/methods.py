"""The part of `Model` that gives something for each token, or for some of them."""

from __future__ import annotations

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from warpnet.core import ops
from warpnet.core.backend import Backend
from warpnet.core.operands import Sequences
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError, InputTypeError, UnsupportedError
from warpnet.tasks.arguments import flag
from warpnet.tasks.encode.pooling import Pooler, TokenModules
from warpnet.tasks.encode.request import Request, Result, collection
from warpnet.tasks.faults import blame
from warpnet.tasks.layout import Layout
from warpnet.tasks.text.methods import Tokenizing

if TYPE_CHECKING:
    from warpnet.models import Network
    from warpnet.models.token_heads import TokenHeads
    from warpnet.tasks.encode.token_tasks import TokenTasks

# For each task: its head, and the end of the name of transformers' class for it.
_HEADS = {
    "tag": ("a head that labels each token", "ForTokenClassification"),
    "answer": ("a head that answers questions", "ForQuestionAnswering"),
    "fill_mask": ("a masked-language head", "ForMaskedLM"),
}


class TokenLevel(Tokenizing):
    """The methods that read each token's output."""

    _layout: Layout
    _pooler: Pooler
    _dtype: str

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...
        def _run(self, inputs: Any, request: Request) -> Result: ...
        def _limit(self, max_length: int | None) -> int | None: ...

    def tag(
        self, texts: Any, *, aggregation: str = "simple", progress: bool | None = None, max_length: int | None = None
    ) -> Any:
        """A text's entities, each a dict of `label`, `score`, `start`, `end` and `text`; or a list for each of several.

        `aggregation` is transformers' strategy: "simple" joins tokens with one label, and "first", "max" and "average"
        label whole words. A long text goes through in overlapping windows of `max_length` tokens, and is never cut.
        """
        tasks, items = self._tasks_for("tag"), _texts(texts)
        results = tasks.tag(items, aggregation, _progress(progress), self._limit(max_length)).rows.tolist()
        return results[0] if isinstance(texts, str) else results

    def answer(
        self,
        question: Any,
        context: Any,
        *,
        max_answer_tokens: int = 15,
        progress: bool | None = None,
        max_length: int | None = None,
    ) -> Any:
        """The span of `context` that best answers `question`, as a dict of `answer`, `score`, `start` and `end`.

        Either may be a collection, or both if their lengths match, which gives a list. A long context goes through in
        overlapping windows of `max_length` tokens, by default 384, and is never cut.
        """
        tasks, pairs = self._tasks_for("answer"), _question_pairs(question, context)
        results = tasks.answer(pairs, max_answer_tokens, _progress(progress), self._limit(max_length)).rows.tolist()
        return results[0] if isinstance(question, str) and isinstance(context, str) else results

    def fill_mask(
        self, text: Any, *, top_k: int = 5, progress: bool | None = None, max_length: int | None = None
    ) -> Any:
        """A dict of token text to probability, best first, for the mask in a text; a list of them for several masks.

        A collection of texts gives a list of such results. In a long text, a mask sees the `max_length` tokens near it.
        """
        tasks, items = self._tasks_for("fill_mask"), _texts(text)
        rows = tasks.fill_mask(items, top_k, _progress(progress), self._limit(max_length)).rows
        results = [masks[0] if len(masks) == 1 else masks for masks in rows]
        return results[0] if isinstance(text, str) else results

    def embed_tokens(
        self,
        inputs: Any,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: bool | None = None,
        max_length: int | None = None,
    ) -> Any:
        """Float32 `[tokens, d]` for one text or sequence of token ids, and a list of them for a collection.

        Special tokens have rows too. The checkpoint's modules for tokens, such as a Dense one, are applied.
        """
        rows, single, *_ = self._run(inputs, self._tokens_request(prompt, prompt_name, progress, max_length))
        return rows[0] if single else list(rows)

    def embed_sparse(
        self,
        inputs: Any,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: bool | None = None,
        max_length: int | None = None,
    ) -> Any:
        """SPLADE's dict of token id to weight for one text or sequence of token ids, and a list for a collection."""
        rows, single, *_ = self._run(inputs, self._sparse_request(prompt, prompt_name, progress, max_length))
        return rows[0] if single else list(rows)

    def _token_outputs(self, network: Network, backend: Backend) -> dict[str, Any]:
        """Note what these methods need, and give their functions of hidden states by name. Nothing is read yet."""
        self._backend = backend
        self._heads = heads = network.token_heads
        self._token_modules = TokenModules(self._pooler, backend)
        outputs: dict[str, Any] = {task: partial(_head_logits, heads, task) for task in _HEADS}
        return outputs | {"tokens": self._token_modules, "largest logits": partial(_largest_logits, heads)}

    def _tokens_request(self, prompt: object, name: object, progress: bool | None, max_length: int | None) -> Request:
        self._text_encoder()
        if self._layout.is_sparse:
            raise UnsupportedError(f"{self.name} is a sparse encoder; use embed_sparse")
        request = self._prompted("tokens", self._token_modules.width(), prompt, name, progress, max_length)
        return request._replace(finish=np.array, per_token=True)

    def _sparse_request(self, prompt: object, name: object, progress: bool | None, max_length: int | None) -> Request:
        from warpnet.tasks.encode.sparse import Splade

        self._require_head("fill_mask", "embed_sparse")
        splade, width = Splade.read(self._layout), self._heads["fill_mask"].out.weight.shape[0]
        output = "fill_mask" if splade.sums else "largest logits"
        request = self._prompted(output, width, prompt, name, progress, max_length)
        return request._replace(finish=splade, per_token=splade.sums, logits_per_token=width)

    def _prompted(
        self, output: str, width: int, prompt: object, name: object, progress: bool | None, max_length: int | None
    ) -> Request:
        text, default = self._prompts.choose(prompt, name), prompt is None and name is None
        return Request(output, width, progress, self._limit(max_length), text, default)

    def _require_head(self, task: str, method: str) -> None:
        if task not in self._heads:
            head, suffix = _HEADS[task]
            raise UnsupportedError(
                f"{method} needs an encoder with {head}, such as Bert{suffix}; {self.name} is not one"
            )

    def _refuse_for_other_head(self, verb: str) -> None:
        """Point a user who asked for a whole input's labels to the task that the checkpoint's head is for."""
        if getattr(self, "can_transcribe", False):
            raise UnsupportedError(f"{self.name} is a speech model, so it cannot {verb}; use transcribe")
        for task in ("tag", "answer"):
            if task in self._heads:
                raise UnsupportedError(f"{self.name} has {_HEADS[task][0]}, so it cannot {verb}; use {task}")

    def _tasks_for(self, task: str) -> TokenTasks:
        self._require_head(task, task)
        return self._token_tasks

    @cached_property
    def _token_tasks(self) -> TokenTasks:
        from warpnet.tasks.encode.token_tasks import TokenTasks

        return TokenTasks(self._text_encoder(), self._heads, self._backend, self._dtype)


def _question_pairs(question: Any, context: Any) -> list[tuple[str, str]]:
    """Each question with its context. One text goes with every item of the other argument."""
    questions, contexts = _texts(question), _texts(context)
    if isinstance(question, str):
        questions *= len(contexts)
    elif isinstance(context, str):
        contexts *= len(questions)
    if len(questions) != len(contexts):
        raise InputError(f"got {len(questions):,} questions and {len(contexts):,} contexts; give one, or one for each")
    return list(zip(questions, contexts, strict=True))


def _texts(inputs: Any) -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else list(collection(inputs, "a text or a list of texts"))
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise blame(InputTypeError, index, f"is {text!r:.60}, not a text; convert it or leave it out")
    return texts


def _progress(progress: bool | None) -> bool | None:
    return None if progress is None else flag("progress", progress)


def _head_logits(heads: TokenHeads, task: str, hidden: Tensor, _: Sequences) -> Tensor:
    return heads[task](hidden)


def _largest_logits(heads: TokenHeads, hidden: Tensor, sequences: Sequences) -> Tensor:
    return ops.Pool(heads["fill_mask"](hidden), sequences, ("max",)).run()
