"""The part of `Model` that generates, and what it returns. Nothing here loads the engine, which encoders never need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from warpnet.errors import UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from warpnet.tasks.generator import Generator
    from warpnet.tasks.replies import Stream


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `generate_batch` and `stream`."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    ignore_eos: bool | None
    template_variables: Mapping[str, Any] | None


@dataclass(frozen=True)
class Generation:
    """One reply. Two are equal if they say the same, however long they took."""

    text: str
    """The new text, without special tokens and up to any stop string; empty if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, with a final EOS or those that spell a stop string."""
    prompt_ids: list[int] = field(repr=False)
    finish_reason: str
    """`"stop"`, or `"length"` at `max_new_tokens` or the end of the context."""
    reused_tokens: int = field(repr=False, compare=False)
    """How many of the prompt's tokens were still in the cache, and so were not computed again."""
    first_token_seconds: float = field(repr=False, compare=False)
    seconds: float = field(repr=False, compare=False)
    """From the call to the last token, as `first_token_seconds` is to the first."""


class Generating:
    """The methods of a model that has a language-model head."""

    _generator: Generator | None = None

    @property
    def can_generate(self) -> bool:
        """Whether the model is a decoder with a language-model head."""
        return self._generator is not None

    @property
    def can_chat(self) -> bool:
        """Whether the model can generate and has a chat template, so that a prompt may be messages."""
        return self._generator is not None and self._generator.template.exists

    def generate(self, prompt: Any, **options: Unpack[Options]) -> Generation:
        """Continue a text or a sequence of token ids, or answer chat messages.

        The options are `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `stop`, `seed`, `ignore_eos` and `template_variables`. `None` means what generation_config.json says.
        """
        return self._require_generator().generate([prompt], options)[0]

    def generate_batch(self, prompts: Any, **options: Unpack[Options]) -> list[Generation]:
        """What `generate` gives for each of the prompts, computed together."""
        return self._require_generator().generate(prompts, options)

    def stream(self, prompt: Any, **options: Unpack[Options]) -> Stream:
        """An iterator over the pieces of `generate`'s text as they come. Closing or dropping it ends the work."""
        return self._require_generator().stream(prompt, options)

    def _require_generator(self) -> Generator:
        if self._generator is None:
            raise UnsupportedError(
                f"{self!r} has no language-model head, so it cannot generate; load a decoder such as Llama"
            )
        return self._generator
