"""`/v1/embeddings`, `/v1/rerank` and `/classify`."""

import base64
import os
from functools import partial
from typing import Any

from warpnet.serve.api import encoding
from warpnet.serve.api.documents import cut_documents
from warpnet.serve.api.encoder_bodies import ClassifyRequest, EmbeddingsRequest, RerankRequest
from warpnet.serve.http.endpoint import Call
from warpnet.serve.http.wire import to_json
from warpnet.serve.runtime.batcher import Rows
from warpnet.tasks.encode import scores


async def embeddings(call: Call, body: EmbeddingsRequest) -> bytes:
    """OpenAI's embeddings."""
    instance = call.admit()
    width = body.dimensions or instance.model.dimension
    request = instance.request("vectors", body.prompt_name)
    result = await encoding.run_inputs(call, instance, request, body.input, body.truncate)

    def build() -> object:
        rows: Any = encoding.vectors(result, width, normalize=body.dimensions is not None)
        if body.encoding_format == "base64":
            rows = [base64.b64encode(row).decode() for row in rows]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "model": call.served.name, "data": data, **_usage(result)}

    return await encoding.serialize(build, result)


async def rerank(call: Call, body: RerankRequest) -> bytes:
    """Cohere's rerank."""
    instance = call.admit()
    activation = instance.activation("rerank")
    texts = scored = body.texts()
    if body.max_tokens_per_doc and body.max_tokens_per_doc < instance.model.max_length:
        cut = partial(cut_documents, instance.require_tokenizer(), texts, body.max_tokens_per_doc)
        scored = await instance.in_thread(cut, call.body_bytes)
    result = await encoding.run_rerank(call, instance, body.query, scored, body.truncate)
    order = encoding.best_first(result)[: body.top_n]
    values = activation(result.rows)[:, 0]
    results = [{"index": index, "relevance_score": values[index]} for index in order]
    if body.return_documents:
        for item in results:
            item["document"] = {"text": texts[item["index"]]}
    return to_json({"id": os.urandom(12).hex(), "model": call.served.name, "results": results, **_usage(result)})


async def classify(call: Call, body: ClassifyRequest) -> bytes:
    """Each input's labels, best first."""
    instance = call.admit()
    activation = instance.activation("classify")
    labels = instance.model.labels
    result = await encoding.run_inputs(call, instance, instance.request("logits"), body.input, body.truncate)

    def build() -> object:
        ranked = scores.ranked(result.rows, activation, labels, body.top_k)
        data = [{"index": index, "label": next(iter(row)), "scores": row} for index, row in enumerate(ranked)]
        return {"object": "list", "model": call.served.name, "data": data, **_usage(result)}

    return await encoding.serialize(build, result)


def _usage(result: Rows) -> dict[str, object]:
    """The `usage` field, and `truncated` if any input was cut."""
    tokens = sum(result.lengths)
    fields: dict[str, object] = {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    if any(result.cut):
        fields["truncated"] = [index for index, was_cut in enumerate(result.cut) if was_cut]
    return fields
