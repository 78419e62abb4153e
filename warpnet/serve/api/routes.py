"""The table of routes that run a model. A new route is a body, a handler and a line here."""

from warpnet.serve.api import completions, encoders
from warpnet.serve.api.completion_bodies import ChatRequest, CompletionRequest
from warpnet.serve.api.encoder_bodies import ClassifyRequest, EmbeddingsRequest, RerankRequest
from warpnet.serve.http.endpoint import Operation

OPERATIONS = (
    Operation("/v1/embeddings", "embed", EmbeddingsRequest, encoders.embeddings),
    Operation("/v1/chat/completions", "chat", ChatRequest, completions.chat),
    Operation("/v1/completions", "generate", CompletionRequest, completions.complete),
    Operation("/v1/rerank", "rerank", RerankRequest, encoders.rerank),
    Operation("/v2/rerank", "rerank", RerankRequest, encoders.rerank),
    Operation("/classify", "classify", ClassifyRequest, encoders.classify),
)
