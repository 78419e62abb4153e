"""What `generate` takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict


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
    continue_final_message: bool | None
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
