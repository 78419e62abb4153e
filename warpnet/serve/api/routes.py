"""The table of routes that run a model. A new route is a body, a handler, a response and a line here."""

from functools import partial
from typing import Any

from warpnet.serve.api import audio, completions, encoders, heads, response_types, tei, tokens
from warpnet.serve.api.completion_bodies import ChatRequest, CompletionRequest
from warpnet.serve.api.encoder_bodies import ClassifyRequest, EmbeddingsRequest, RerankRequest
from warpnet.serve.api.responses_bodies import ResponsesRequest
from warpnet.serve.api.tei_bodies import TeiEmbedRequest, TeiPredictRequest, TeiRerankRequest, TeiTokensRequest
from warpnet.serve.http.endpoint import Operation

_Predictions = list[response_types.TeiPrediction] | list[list[response_types.TeiPrediction]]
_SparseVectors = list[list[response_types.TeiSparseValue]]

_EMBED = Operation("/embed", "embed", TeiEmbedRequest, tei.embed, list[list[float]], tei=True)
_RERANK = Operation("/rerank", "rerank", TeiRerankRequest, tei.rerank, list[response_types.TeiRank], tei=True)
_PREDICT = Operation("/predict", "classify", TeiPredictRequest, tei.predict, _Predictions, tei=True)

_audio = partial(Operation, task="transcribe", body=audio.AudioRequest, response=audio.AudioResponse, form=True)

OPERATIONS = (
    Operation("/v1/embeddings", "embed", EmbeddingsRequest, encoders.embeddings, response_types.EmbeddingsResponse),
    Operation("/v1/chat/completions", "chat", ChatRequest, completions.chat, response_types.ChatResponse),
    Operation(
        "/v1/completions", "generate", CompletionRequest, completions.complete, response_types.CompletionResponse
    ),
    Operation("/v1/responses", "chat", ResponsesRequest, completions.respond, response_types.ResponsesResponse),
    _audio("/v1/audio/transcriptions", handler=audio.transcribe),
    _audio("/v1/audio/translations", handler=audio.translate),
    Operation("/v1/rerank", "rerank", RerankRequest, encoders.rerank, response_types.RerankResponse),
    Operation("/v2/rerank", "rerank", RerankRequest, encoders.rerank, response_types.RerankResponse),
    Operation("/classify", "classify", ClassifyRequest, encoders.classify, response_types.ClassifyResponse),
    Operation("/tag", "tag", heads.TagRequest, heads.tag, response_types.TagResponse),
    Operation("/answer", "answer", heads.AnswerRequest, heads.answer, response_types.AnswerResponse),
    Operation("/fill_mask", "fill_mask", heads.FillMaskRequest, heads.fill_mask, response_types.FillMaskResponse),
    Operation("/tokenize", "tokenize", tokens.TokenizeRequest, tokens.tokenize, response_types.TokenizeResponse),
    Operation(
        "/detokenize", "tokenize", tokens.DetokenizeRequest, tokens.detokenize, response_types.DetokenizeResponse
    ),
    _EMBED,
    Operation("/embed_all", "embed", TeiTokensRequest, tei.embed_all, list[list[list[float]]], tei=True),
    Operation("/embed_sparse", "embed_sparse", TeiTokensRequest, tei.embed_sparse, _SparseVectors, tei=True),
    _RERANK,
    _PREDICT,
)


def operation_at_root(values: dict[str, Any]) -> Operation:
    """The TEI route that a body is for. huggingface_hub's `InferenceClient` posts every task to the base URL."""
    if "query" in values:
        return _RERANK
    if "parameters" in values or "raw_scores" in values:
        return _PREDICT
    return _EMBED
