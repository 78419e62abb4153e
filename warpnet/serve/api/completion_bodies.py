"""The bodies of `/v1/completions` and `/v1/chat/completions`, and how they become the arguments of `generate`.

To support one more option, declare its field and pass it on in `generate_options`. `NO_OP_VALUES` is for the routes
that do not declare a field.
"""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import Self

from warpnet.errors import InputError
from warpnet.serve.api.choices import Reasoning
from warpnet.serve.api.inputs import Prompts
from warpnet.serve.api.messages import Messages
from warpnet.serve.errors import invalid, to_api_error
from warpnet.serve.http.schema import Count, Flag, MustBe, OptionalText, Schema, Tag
from warpnet.serve.http.wire import to_json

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


def _check_effort(effort: str | None, info: ValidationInfo) -> str | None:
    assert info.context
    if effort != "none" and not info.context.served.instance.takes_reasoning_effort:
        raise MustBe('"none", since this model\'s chat template has no setting for it')
    return effort


def _check_depth(value: object) -> object:
    try:
        to_json({"response": {"tools": value}})  # as deep as /v1/responses repeats it
    except TypeError:
        raise MustBe("nested less deeply") from None
    return value


_GENERATE_OPTION = WrapValidator(_check_generate_option)
_Number = Annotated[int | float | None, Field(description="a number"), _GENERATE_OPTION]
_Integer = Annotated[int | None, Field(description="an integer"), _GENERATE_OPTION]
_Stop = Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
ReasoningEffort = Annotated[
    _Effort | None, Field(description=f"one of {', '.join(get_args(_Effort))}"), AfterValidator(_check_effort)
]
_Switch = Annotated[bool | None, Field(description="true or false")]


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

    def reasoning_place(self, separate_by_default: bool) -> Reasoning:
        """Where the replies' reasoning goes."""
        return Reasoning.IN_CONTENT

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
    continue_final_message: _Switch = None
    add_generation_prompt: _Switch = None
    reasoning_effort: ReasoningEffort = None
    tools: Annotated[list[dict[str, Any]] | None, AfterValidator(_check_depth)] = Field(
        None, fail_fast=True, description="a list of objects that describe functions"
    )
    tool_choice: Annotated[str | dict[str, Any] | None, AfterValidator(_check_depth)] = Field(
        None, description='"auto", "none", "required" or an object that names a function'
    )

    @property
    def effort(self) -> str | None:
        """How much the model is to reason, if the request says."""
        return self.reasoning_effort

    def template_options(self) -> dict[str, Any]:
        """Those keyword arguments of `generate` that `chat_prompt` also reads."""
        variables = dict(self.chat_template_kwargs)
        if self.effort:
            variables.setdefault("enable_thinking", self.effort != "none")  # the switch of Qwen3's template and others
        if self.effort not in (None, "none"):
            variables.setdefault("reasoning_effort", self.effort)  # gpt-oss's
        if self.add_generation_prompt is not None:
            variables.setdefault("add_generation_prompt", self.add_generation_prompt)
        return {
            "template_variables": variables,
            "continue_final_message": self.continue_final_message or None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
        }


class ConversationRequest(GenerationRequest, ChatTemplateFields):
    """The fields of the routes that answer a conversation."""

    parallel_tool_calls: _Switch = None
    separate_reasoning: _Switch = None
    include_reasoning: _Switch = None

    @property
    def asks_for_reasoning(self) -> bool:
        """Whether the request shows that its client knows of a field for reasoning."""
        return bool(self.include_reasoning) or self.effort not in (None, "none")

    def generate_options(self) -> dict[str, Any]:
        return super().generate_options() | self.template_options() | {"parallel_tool_calls": self.parallel_tool_calls}

    def reasoning_place(self, separate_by_default: bool) -> Reasoning:
        if self.include_reasoning is False:
            return Reasoning.HIDDEN
        separate = self.separate_reasoning
        if separate is None:
            separate = separate_by_default or self.asks_for_reasoning
        must_divide = bool(self.tools) and self.tool_choice != "none"
        return Reasoning.SEPARATE if separate or must_divide else Reasoning.IN_CONTENT


class ChatRequest(ConversationRequest):
    """A conversation to answer."""

    messages: Messages
