"""What `generate` takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `generate_batch` and `stream`."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    ignore_eos: bool | None
    continue_final_message: bool | None
    template_variables: Mapping[str, Any] | None
    tools: Sequence[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run one of the tools. The `tool` message with the result gives `id` as `tool_call_id`."""

    id: str
    name: str
    arguments: dict[str, Any]


class Delta(NamedTuple):
    """What a streamed reply has gained: some content, some reasoning, or a whole call."""

    content: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


@dataclass(frozen=True)
class Generation:
    """One reply. Two are equal if they say the same, however long they took."""

    text: str
    """The new text, without special tokens and up to any stop string; empty if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, with a final EOS or those that spell a stop string."""
    prompt_ids: list[int] = field(repr=False)
    finish_reason: str
    """`"stop"`, `"tool_calls"`, or `"length"` if a limit cut the reply, or a stop string cut a constrained one."""
    reused_tokens: int = field(repr=False, compare=False)
    """How many of the prompt's tokens were still in the cache, and so were not computed again."""
    first_token_seconds: float = field(repr=False, compare=False)
    seconds: float = field(repr=False, compare=False)
    """From the call to the last token, as `first_token_seconds` is to the first."""
    content: str = field(default="", repr=False, compare=False)
    """The text without reasoning and tool calls."""
    reasoning: str | None = field(default=None, repr=False, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False, compare=False)
    logprobs: list[float] | None = field(default=None, repr=False, compare=False)
    """If they were asked for, one for each of `token_ids`, under the model's own distribution."""
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False, compare=False)
    """For each of `token_ids`, the likeliest tokens at its place, best first."""
    drafted_tokens: int = field(default=0, repr=False, compare=False)
    accepted_tokens: int = field(default=0, repr=False, compare=False)
    """How many tokens speculation guessed, and how many of those the reply has."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier version lacks the later fields."""
        vars(self).update(vars(Generation(**{"content": state["text"], **state})))
