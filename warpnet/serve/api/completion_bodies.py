"""The bodies of `/v1/completions` and `/v1/chat/completions`, and how they become the arguments of `generate`.

To support one more option, declare its field, take it out of `no_op_values`, and pass it on in `generate_options`.
"""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
    with_config,
)
from typing_extensions import Self, TypedDict

from warpnet.errors import InputError
from warpnet.serve.api.inputs import WITHIN_MAX_INPUTS, Prompts
from warpnet.serve.errors import invalid, to_api_error
from warpnet.serve.http.schema import Count, Flag, Items, MustBe, OptionalText, Schema, Tag

_MAX_STOPS = 16  # stop strings are searched for in the engine's thread, which every reply shares
_MAX_STOP_LENGTH = 256

NO_OP_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    # Those of vLLM, llama.cpp and their clients:
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "continue_final_message": [False],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "mirostat": [0],
    "priority": [0],
    "repeat_penalty": [1],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "tfs_z": [1],
    "top_a": [0],
    "typical_p": [1],
    "use_beam_search": [False],
}
_MESSAGE_NO_OP_VALUES: dict[str, list[object]] = {
    "annotations": [[]],
    "reasoning": [""],
    "reasoning_content": [""],
    "refusal": [""],
    "tool_calls": [[]],
}


def _check_generate_option(value: Any, check_type: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """`generate` checks each option's range, and its message states it. So a wrong type gets that message too."""
    try:
        return check_type(value)
    except ValidationError:
        assert info.context
        try:
            with suppress(RecursionError):  # the value is nested too deeply to quote
                info.context.served.instance.generator().defaults.choose({info.field_name: value})
        except InputError as error:
            raise to_api_error(error) from None
        raise


def _variables_without_nulls(value: object) -> object:
    if not isinstance(value, dict):
        raise MustBe("an object")
    variables = {name: item for name, item in value.items() if item is not None}
    if not all(isinstance(item, bool | str) for item in variables.values()):
        raise ValueError("a wrong value")  # pydantic would build an error for each, and there may be a million
    return variables


_GENERATE_OPTION = WrapValidator(_check_generate_option)
_Number = Annotated[int | float | None, Field(description="a number"), _GENERATE_OPTION]
_Integer = Annotated[int | None, Field(description="an integer"), _GENERATE_OPTION]
_Stop = Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]
_Role = Literal["system", "developer", "user", "assistant"]
ReasoningEffort = Annotated[Literal["none"] | None, Field(description='"none", the only effort that is supported')]


@with_config(ConfigDict(extra="ignore"))
class TextPart(TypedDict):
    """A part of a message's content. Other keys, such as `cache_control`, are hints that change no reply."""

    type: Literal["text"]
    text: str


class Message(Schema):
    """One turn of a conversation."""

    no_op_values = _MESSAGE_NO_OP_VALUES

    role: _Role = Field(description=f"one of {', '.join(get_args(_Role))}")
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = Field(
        description="a string or a list of text parts"
    )
    name: OptionalText = None

    @model_validator(mode="before")
    @classmethod
    def _report_the_role_first(cls, values: Any) -> Any:
        """An unknown role is the cause of the unknown fields that come with it."""
        if isinstance(values, dict) and values.get("role") not in get_args(_Role):
            return {"role": values.get("role")}
        return values

    def for_template(self) -> dict[str, str]:
        """The message as a chat template reads it."""
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else "".join(part["text"] for part in self.content)
        if self.name is None:
            return {"role": role, "content": content}
        return {"role": role, "content": content, "name": self.name}


Messages = Annotated[
    list[Message],
    Field(min_length=1, fail_fast=True, description="a list of messages"),
    Items("message", "an object with a role and a content"),
    WITHIN_MAX_INPUTS,
]


class StreamOptions(Schema):
    """What a stream holds beside its text."""

    no_op_values = {"continuous_usage_stats": [False], "include_obfuscation": [False]}

    include_usage: Flag = False


class GenerationRequest(Schema):
    """The fields that every route for generating has."""

    no_op_values = NO_OP_VALUES
    length_fields: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens")
    """The names under which a request may give its reply's length."""

    model: OptionalText = None
    stream: Flag = False
    stream_options: StreamOptions | None = Field(None, description="an object")
    max_tokens: Count = None
    max_completion_tokens: Count = None
    temperature: _Number = None
    top_p: _Number = None
    top_k: _Integer = None
    min_p: _Number = None
    repetition_penalty: _Number = None
    seed: _Integer = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MAX_STOPS, fail_fast=True)] | None = Field(
        None, description=f"a string or up to {_MAX_STOPS} of them, each within {_MAX_STOP_LENGTH} characters"
    )
    ignore_eos: Annotated[Flag, _GENERATE_OPTION] = False
    user: Tag = None
    metadata: Tag = None
    safety_identifier: Tag = None
    prompt_cache_key: Tag = None
    prompt_cache_retention: Tag = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        lengths = self._lengths()
        if len(set(lengths.values())) > 1:
            raise invalid(next(iter(lengths)), f"{' and '.join(lengths)} disagree; send one")
        if self.include_usage and not self.stream:
            raise invalid("stream_options", "stream_options applies only when stream is true")
        return self

    @property
    def include_usage(self) -> bool:
        """Whether a stream ends with a chunk of token counts."""
        return self.stream_options is not None and self.stream_options.include_usage

    def generate_options(self) -> dict[str, Any]:
        """The keyword arguments of `generate`, where None leaves one to the checkpoint."""
        options = {
            "max_new_tokens": next(iter(self._lengths().values()), None),
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's value for "off"
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self._stop_strings(),
            "ignore_eos": self.ignore_eos,
        }
        if self.top_p == 0:  # which for OpenAI keeps only the likeliest token
            options.update(top_p=None, top_k=1)
        return options

    def _lengths(self) -> dict[str, int]:
        return {name: length for name in self.length_fields if (length := getattr(self, name))}

    def _stop_strings(self) -> list[str] | None:
        """Forms send an empty string for a box that is left blank. Only an empty list turns off the checkpoint's."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not stops:
            return stops
        return [stop for stop in stops if stop] or None


class CompletionRequest(GenerationRequest):
    """Texts or token ids to continue."""

    no_op_values = NO_OP_VALUES | {"logprobs": []}  # here it is a count, and even 0 asks for the chosen token's

    prompt: Prompts


class ChatTemplateFields(Schema):
    """How the chat template makes a prompt of a conversation."""

    chat_template_kwargs: Annotated[
        dict[str, bool | str],
        Field(default_factory=dict, description="an object of strings and booleans"),
        BeforeValidator(_variables_without_nulls),
    ]
    continue_final_message: bool | None = Field(None, description="true or false")
    add_generation_prompt: bool | None = Field(None, description="true or false")
    reasoning_effort: ReasoningEffort = None

    @property
    def effort(self) -> str | None:
        """How much the model is to reason, if the request says."""
        return self.reasoning_effort

    def template_options(self) -> dict[str, Any]:
        """Those keyword arguments of `generate` that `chat_prompt` also reads."""
        variables = dict(self.chat_template_kwargs)
        if self.effort == "none":
            variables.setdefault("enable_thinking", False)  # the switch of Qwen3's template and others
        if self.add_generation_prompt is not None:
            variables.setdefault("add_generation_prompt", self.add_generation_prompt)
        return {"template_variables": variables, "continue_final_message": self.continue_final_message or None}


class ConversationRequest(GenerationRequest, ChatTemplateFields):
    """The fields of the routes that answer a conversation."""

    def generate_options(self) -> dict[str, Any]:
        return super().generate_options() | self.template_options()


class ChatRequest(ConversationRequest):
    """A conversation to answer."""

    messages: Messages
