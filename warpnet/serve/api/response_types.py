"""The shapes of responses, for the OpenAPI document. Handlers write plain dicts, which the tests hold to these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class _Object(BaseModel):
    model_config = ConfigDict(defer_build=True)  # a server that is never asked for the document does not pay for it


class ErrorDetail(_Object):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(_Object):
    error: ErrorDetail


class Health(_Object):
    status: Literal["ok"]


class ModelCard(_Object):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    tasks: list[str]
    takes_images: bool
    dtype: str
    quantize: str | None
    device: str
    moving_to: str | None
    max_tokens: int


class ModelList(_Object):
    object: Literal["list"]
    data: list[ModelCard]


class Usage(_Object):
    prompt_tokens: int
    total_tokens: int


class _EncoderResponse(_Object):
    model: str
    usage: Usage
    truncated: list[int] = Field([], description="The indices of the inputs that were cut to the model's limit")


class Embedding(_Object):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="Numbers, or little-endian float32 in base64")


class EmbeddingsResponse(_EncoderResponse):
    object: Literal["list"]
    data: list[Embedding]


class RankedDocument(_Object):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] | None = None


class RerankResponse(_EncoderResponse):
    id: str
    results: list[RankedDocument]


class Classification(_Object):
    index: int
    label: str
    scores: dict[str, float]


class ClassifyResponse(_EncoderResponse):
    object: Literal["list"]
    data: list[Classification]


class CompletionUsage(Usage):
    completion_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class _Choice(_Object):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]


class CompletionLogprobs(_Object):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class TopLogprob(_Object):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(_Object):
    content: list[TokenLogprob]
    refusal: None


class ToolCall(_Object):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(_Object):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    reasoning: str = Field("", description="The same as reasoning_content")
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class _GenerationResponse(_Object):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class CompletionResponse(_GenerationResponse):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatResponse(_GenerationResponse):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class OutputText(_Object):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class OutputMessage(_Object):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    status: Literal["completed", "incomplete"]
    content: list[OutputText]


class ReasoningText(_Object):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(_Object):
    id: str
    type: Literal["reasoning"]
    status: Literal["completed"]
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(_Object):
    id: str
    type: Literal["function_call"]
    status: Literal["completed"]
    call_id: str
    name: str
    arguments: str


class ResponsesUsage(_Object):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponsesResponse(_Object):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    error: None
    output: list[OutputReasoning | OutputMessage | OutputFunctionCall]
    usage: ResponsesUsage
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[Any]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    store: Literal[False]


class TokenizeResponse(_Object):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] = Field([], description="Each token as the vocabulary spells it, if that was asked for")


class DetokenizeResponse(_Object):
    prompt: str


class _Span(_Object):
    score: float
    start: int = Field(description="Counted in Unicode code points, as is end")
    end: int


class Entity(_Span):
    label: str
    text: str


class TaggedText(_Object):
    index: int
    entities: list[Entity]


class Answer(_Span):
    index: int
    answer: str


class FilledText(_Object):
    index: int
    masks: list[dict[str, float]] = Field(description="For each mask, the probabilities of its likeliest tokens")


class _HeadResponse(_Object):
    model: str
    usage: Usage


class TagResponse(_HeadResponse):
    data: list[TaggedText]


class AnswerResponse(_HeadResponse):
    data: list[Answer]


class FillMaskResponse(_HeadResponse):
    data: list[FilledText]


class TeiSparseValue(_Object):
    index: int
    value: float


class TeiRank(_Object):
    index: int
    score: float
    text: str | None = None


class TeiPrediction(_Object):
    label: str
    score: float


class TeiInfo(_Object):
    model_id: str
    served_model_name: str
    model_dtype: str
    model_type: dict[Literal["embedding", "classifier", "reranker"], dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    auto_truncate: bool
    version: str
