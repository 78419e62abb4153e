"""The bodies of `/v1/completions` and `/v1/chat/completions`, and how they become the arguments of `generate`.

To support one more option, declare its field and pass it on in `generate_options`. `NO_OP_VALUES` is for the routes
that do not declare a field.
"""

from contextlib import suppress
from typing import Annotated, Any, ClassVar

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from typing_extensions import Self

from warpnet.core.sampling import MOST_TOP_LOGPROBS
from warpnet.errors import InputError
from warpnet.serve.api.choices import Reasoning
from warpnet.serve.api.inputs import Prompts
from warpnet.serve.api.messages import Messages
from warpnet.serve.api.reply_forms import ResponseFormat
from warpnet.serve.api.template_fields import ChatTemplateFields
from warpnet.serve.errors import invalid, to_api_error
from warpnet.serve.http.schema import Count, Flag, OptionalText, Schema, Switch, Tag

_MAX_STOPS = 16  # stop strings are searched for in the engine's thread, which every reply shares
_MAX_STOP_LENGTH = 256
_MAX_BIASES = 1024  # they travel to the device with every step
_MAX_SAMPLES = 128

NO_OP_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [False, True],
    "reasoning_effort": ["none"],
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


def _check_biases(value: object) -> object:
    """pydantic would build an error for each wrong value, and there may be a million."""
    if isinstance(value, dict) and len(value) > _MAX_BIASES:
        raise ValueError("too many biases")
    return value


_GENERATE_OPTION = WrapValidator(_check_generate_option)
_Number = Annotated[int | float | None, Field(description="a number"), _GENERATE_OPTION]
_Integer = Annotated[int | None, Field(description="an integer"), _GENERATE_OPTION]
_Stop = Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]
_Penalty = Annotated[float | None, Field(ge=-2, le=2, description="a number from -2 to 2")]
_Samples = Annotated[int, Field(ge=1, le=_MAX_SAMPLES, description=f"an integer from 1 to {_MAX_SAMPLES}")]
_Alternatives = Annotated[
    int | None, Field(ge=0, le=MOST_TOP_LOGPROBS, description=f"an integer from 0 to {MOST_TOP_LOGPROBS}")
]
_Biases = Annotated[
    dict[str, Annotated[float, Field(ge=-100, le=100)]] | None,
    Field(description=f"an object of up to {_MAX_BIASES:,} token ids, each with a number from -100 to 100"),
    BeforeValidator(_check_biases),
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
    presence_penalty: _Penalty = None
    frequency_penalty: _Penalty = None
    logit_bias: _Biases = None
    min_tokens: int | None = Field(None, ge=0, le=10**9, description="an integer of at least 0")
    seed: _Integer = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MAX_STOPS, fail_fast=True)] | None = Field(
        None, description=f"a string or up to {_MAX_STOPS} of them, each within {_MAX_STOP_LENGTH} characters"
    )
    ignore_eos: Annotated[Flag, _GENERATE_OPTION] = False
    response_format: ResponseFormat = None
    regex: OptionalText = None
    choices: list[str] | None = Field(None, fail_fast=True, description="a list of strings")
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

    @property
    def samples(self) -> int:
        """How many replies each prompt gets."""
        return 1

    @property
    def echoes(self) -> bool:
        """Whether a reply begins with its prompt."""
        return False

    @property
    def alternatives(self) -> int | None:
        """How many come with each token's log-probability, or None if that is not wanted."""
        return None

    @property
    def reply_schema(self) -> object:
        """The JSON schema that a reply must fit."""
        return self.response_format

    @property
    def is_structured(self) -> bool:
        """Whether a reply has a given form, or may call tools."""
        return any(form is not None for form in (self.reply_schema, self.regex, self.choices))

    def generate_options(self) -> dict[str, Any]:
        """The keyword arguments of `generate`, where None leaves one to the checkpoint."""
        options = {
            "max_new_tokens": next(iter(self._lengths().values()), None),
            "min_new_tokens": self.min_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's value for "off"
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "logprobs": self.alternatives,
            "json_schema": self.reply_schema,
            "regex": self.regex,
            "choices": self.choices,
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
        return {name: length for name in self.length_fields if (length := getattr(self, name)) is not None}

    def _stop_strings(self) -> list[str] | None:
        """Forms send an empty string for a box that is left blank. Only an empty list turns off the checkpoint's."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not stops:
            return stops
        return [stop for stop in stops if stop] or None


class CompletionRequest(GenerationRequest):
    """Texts or token ids to continue."""

    prompt: Prompts
    max_tokens: int | None = Field(None, ge=0, description="an integer of at least 1, or 0 with echo")
    n: _Samples = 1
    echo: Flag = False
    logprobs: _Alternatives = None

    @model_validator(mode="after")
    def _check_a_reply_of_nothing(self) -> Self:
        if self.max_tokens == 0 and (self.min_tokens or not self.echo):
            raise invalid("max_tokens", "max_tokens must be at least 1, or 0 with echo and no min_tokens")
        return self

    @property
    def samples(self) -> int:
        return self.n

    @property
    def echoes(self) -> bool:
        return self.echo

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ConversationRequest(GenerationRequest, ChatTemplateFields):
    """The fields of the routes that answer a conversation."""

    parallel_tool_calls: Switch = None
    separate_reasoning: Switch = None
    include_reasoning: Switch = None
    top_logprobs: _Alternatives = None

    @property
    def asks_for_reasoning(self) -> bool:
        """Whether the request shows that its client knows of a field for reasoning."""
        return bool(self.include_reasoning) or self.effort not in (None, "none")

    @property
    def is_structured(self) -> bool:
        return super().is_structured or (bool(self.tools) and self.tool_choice != "none")

    def generate_options(self) -> dict[str, Any]:
        return super().generate_options() | self.template_options() | {"parallel_tool_calls": self.parallel_tool_calls}

    def reasoning_place(self, separate_by_default: bool) -> Reasoning:
        if self.include_reasoning is False:
            return Reasoning.HIDDEN
        separate = self.separate_reasoning
        if separate is None:
            separate = separate_by_default or self.asks_for_reasoning
        return Reasoning.SEPARATE if separate or self.is_structured else Reasoning.IN_CONTENT


class ChatRequest(ConversationRequest):
    """A conversation to answer."""

    messages: Messages
    n: _Samples = 1
    logprobs: Flag = False

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs applies only when logprobs is true")
        return self

    @property
    def samples(self) -> int:
        return self.n

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None
