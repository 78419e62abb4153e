"""The part of `Model` that generates. It does not import the engine, so that an encoder starts sooner."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warpnet.errors import UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from warpnet.core.dtypes import Array
    from warpnet.tasks.generate.generator import Generator
    from warpnet.tasks.generate.replies import Stream
    from warpnet.tasks.generation import Generation, Options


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

        The options are `max_new_tokens`, `min_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `logit_bias`, `logprobs`, `stop`, `seed`,
        `ignore_eos`, `continue_final_message`, `template_variables`, `tools`, `tool_choice`, `parallel_tool_calls`,
        and one of `json_schema`, `regex` and `choices`. `None` means what generation_config.json says.
        """
        return self._require_generator().generate([prompt], options)[0]

    def generate_batch(self, prompts: Any, **options: Unpack[Options]) -> list[Generation]:
        """What `generate` gives for each of the prompts, computed together."""
        return self._require_generator().generate(prompts, options)

    def stream(self, prompt: Any, **options: Unpack[Options]) -> Stream:
        """An iterator over the pieces of `generate`'s text as they come. Closing or dropping it ends the work."""
        return self._require_generator().stream(prompt, options)

    def score(self, prompts: Any, continuations: Any) -> Array:
        """The summed log-probability of each continuation, a text or token ids, after its prompt: float32 `[n]`.

        `prompts` is a list of what `generate` takes, or one text for all the continuations.
        """
        return self._require_generator().score(prompts, continuations)

    def chat_prompt(self, messages: Any, **options: Unpack[Options]) -> str:
        """The text that `generate` makes of chat messages with these options, special tokens included."""
        return self._require_generator().chat_prompt(messages, options)

    def _require_generator(self) -> Generator:
        if getattr(self, "can_transcribe", False):
            raise UnsupportedError(f"{self!r} is a speech model, so it cannot generate; use transcribe")
        if self._generator is None:
            raise UnsupportedError(
                f"{self!r} has no language-model head, so it cannot generate; load a decoder such as Llama"
            )
        return self._generator
